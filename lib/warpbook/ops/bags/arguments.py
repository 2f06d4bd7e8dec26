"""The tables and the bags of a call, and the checks of their shapes and values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from warpbook.ops.quantize import Format, as_whole_numbers, choose_format, packed_columns, require_format
from warpbook.runtime.arrays import Array, ArrayLike, array_module, as_array, is_bfloat16, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.memory import refuse_capture, require_scratch

MODES = ("sum", "mean", "max")


class Table(NamedTuple):
    packed: Array
    format: Format
    columns: int
    name: str  # in errors

    def placed(self, call: Call) -> "Table":
        """On the call's device. The kernel wants the bytes of each row side by side."""
        return self._replace(packed=_placed(call, self.packed, np.uint8, in_place=self.packed.strides[1] == 1))


class Bags(NamedTuple):
    """`total` bags in all, table after table. Without `offsets`, each is a row of `ids`."""

    ids: Array
    offsets: Array | None
    weights: Array | None
    total: int
    modes: tuple[str, ...]  # one for each table
    padding_id: int | None

    def placed(self, call: Call) -> "Bags":
        """On the call's device, contiguous, and in the types that the kernel reads."""
        ids, offsets = (
            None if x is None else _placed(call, x, np.int32 if x.dtype == np.int32 else np.int64)
            for x in (self.ids, self.offsets)
        )
        weights = None if self.weights is None else _placed(call, self.weights, np.float32)
        return self._replace(ids=ids, offsets=offsets, weights=weights)

    def bounds(self) -> Array:
        """On the host: where each bag begins, and where the last ends."""
        if self.offsets is None:
            return np.arange(self.total + 1) * self.ids.shape[1]
        return np.append(to_host(self.offsets).astype(np.int64), self.ids.size)[: self.total + 1]


def as_table(
    name: str,
    layout: str,
    packed: ArrayLike,
    bits: int,
    scale_dtype: DTypeLike | None = None,
    columns: int | None = None,
) -> Table:
    format, array = choose_format(bits, scale_dtype, layout, (2, 4, 8, 16)), as_array(packed, name)
    if array.ndim != 2:
        raise ValueError(f"{name} has shape {array.shape}; it must be 2-D")
    if format.bits == 16 and array.dtype != np.uint8:
        if array.dtype != np.float16:
            held = "bfloat16" if is_bfloat16(packed) else array.dtype
            raise TypeError(f"{name} holds {held}; with bits=16 it must hold float16, or their bytes as uint8")
        columns = array.shape[1] if columns is None else columns
        array = _as_bytes(array)
    return Table(array, format, packed_columns(array, format, columns, name), name)


def as_bags(
    ids: ArrayLike,
    offsets: ArrayLike | None,
    weights: ArrayLike | None,
    mode: str | Sequence[str],
    padding_id: int | None,
    include_last_offset: bool,
    table_count: int = 1,
) -> Bags:
    ids, modes = as_whole_numbers(ids, "ids"), _modes(mode, table_count)
    if ids.ndim != (2 if offsets is None else 1):
        raise ValueError(f"ids has shape {ids.shape}; it must be 2-D with a bag in each row, or 1-D with offsets")
    count = len(ids)
    if offsets is not None:
        offsets = as_whole_numbers(offsets, "offsets")
        if offsets.ndim != 1 or (count := len(offsets) - bool(include_last_offset)) < 0:
            ending = ", and end with the end of the last bag" if include_last_offset else ""
            raise ValueError(f"offsets has shape {offsets.shape}; it must be 1-D{ending}")
    if weights is not None:
        weights = as_array(weights, "weights")
        if set(modes) != {"sum"}:
            raise ValueError(f"mode is {mode!r}; with weights it must be 'sum'")
        if weights.dtype.kind == "c":
            raise TypeError(f"weights holds {weights.dtype}; it must hold real numbers")
        if weights.shape != ids.shape:
            raise ValueError(f"weights has shape {weights.shape}; it must have that of ids, {ids.shape}")
    if padding_id is not None and (padding_id := whole_number(padding_id, "padding_id", at_least=-(2**63))) >= 2**63:
        raise ValueError(f"padding_id is {padding_id}; it must fit in int64")
    return Bags(ids, offsets, weights, count, modes, padding_id)


def require_valid(tables: Sequence[Table], bags: Bags) -> None:
    """Raises for the first bad offset or id. It is slow, so a GPU calls it only after the kernel has met one."""
    bounds, ids = bags.bounds(), to_host(bags.ids).ravel()
    if bags.total and bounds[0] != 0:
        raise ValueError(f"offsets[0] is {bounds[0]}; it must be 0, where the first bag begins")
    if (bad := (bounds[1:] < bounds[:-1]) | (bounds[1:] > ids.size)).any():
        at = int(bad.argmax()) + 1
        raise ValueError(
            f"offsets[{at}] is {bounds[at]}; it must lie between offsets[{at - 1}], which is {bounds[at - 1]}, "
            f"and the number of ids, {ids.size}"
        )
    for table, own in zip(tables, _ids_of_tables(bags, len(tables)), strict=True):
        if (bad := ((ids[own] < 0) | (ids[own] >= len(table.packed))) & (ids[own] != bags.padding_id)).any():
            at = own.start + int(bad.argmax())
            position = ", ".join(map(str, np.unravel_index(at, bags.ids.shape)))
            raise IndexError(
                f"ids[{position}] is {ids[at]}; {table.name} has {len(table.packed)} rows, numbered from 0"
            )


def require_formats(tables: Sequence[Table], bags: Bags) -> None:
    """Raises for the first row that the bags name and that is not in its table's format."""
    for table, own in zip(tables, _ids_of_tables(bags, len(tables)), strict=True):
        if table.format.bits == 16:  # any bytes are float16
            continue
        ids = array_module(table.packed).asarray(to_host(bags.ids).ravel()[own])
        require_format(
            table.packed, ids if bags.padding_id is None else ids[ids != bags.padding_id], table.format, table.name
        )


def _ids_of_tables(bags: Bags, table_count: int) -> list[slice]:
    bounds, each = bags.bounds(), bags.total // table_count
    return [slice(int(bounds[number * each]), int(bounds[(number + 1) * each])) for number in range(table_count)]


def _modes(mode: str | Sequence[str], table_count: int) -> tuple[str, ...]:
    if not isinstance(mode, list | tuple):
        return (str(one_of(mode, "mode", MODES)),) * table_count
    if len(mode) != table_count:
        raise ValueError(f"mode has {len(mode)} entries; it must be one mode, or one for each of {table_count} tables")
    return tuple(one_of(own, f"mode[{number}]", MODES) for number, own in enumerate(mode))


def _as_bytes(table: Array) -> Array:
    if table.strides[1] != table.itemsize:
        if is_cupy(table):
            require_scratch("a call that must copy an input")
        table = table.copy(order="C")
    return table.view(np.uint8)


def _placed(call: Call, array: Array, dtype: DTypeLike, in_place: bool = False) -> Array:
    if call.card is not None and not is_cupy(array):
        refuse_capture("a call with an array on the host")
    array = call.place(array)
    if array.dtype == dtype and (in_place or call.card is None or array.flags.c_contiguous):
        return array
    if call.card is not None:
        require_scratch("a call that must copy an input")
    return array.astype(dtype, order="C")
