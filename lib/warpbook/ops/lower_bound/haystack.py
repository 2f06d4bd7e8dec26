"""Reads a caller's keys and needles, and holds a haystack on its device."""

from typing import NamedTuple, Self

import numpy as np

from warpbook.ops.lower_bound import cpu, gpu
from warpbook.ops.lower_bound.python_numbers import as_exact_numbers
from warpbook.ops.lower_bound.times import as_times
from warpbook.runtime.arrays import Array, ArrayLike, as_array, is_bfloat16, is_cupy
from warpbook.runtime.call import Call
from warpbook.runtime.devices import Card
from warpbook.runtime.memory import refuse_capture

NUMBERS = "numbers"


class Operand(NamedTuple):
    array: Array  # where the caller has it; of Python objects if no array type holds the numbers
    c_type: str
    kind: str | None  # NUMBERS, or that of `Times`

    @classmethod
    def read(cls, call: Call, value: ArrayLike, name: str) -> Self:
        if call.card is not None and is_bfloat16(value):
            return cls(as_array(value, name, bfloat16_bits=True), gpu.BFLOAT16, NUMBERS)
        if (times := as_times(value, name)) is not None:
            native = times.values.astype(times.values.dtype.newbyteorder("="), copy=False)
            return cls(as_array(native.view(np.int64), name).view(native.dtype), gpu.TICKS, times.kind)
        if (numbers := as_exact_numbers(value, name)) is not None:
            return cls(numbers, gpu.C_TYPES.get(numbers.dtype, ""), NUMBERS)
        array = as_array(value, name)
        if (c_type := gpu.C_TYPES.get(array.dtype)) is None:
            raise TypeError(f"{name} holds {array.dtype}; it must hold numbers of up to 64 bits, or complex128")
        return cls(array.view(np.uint8) if array.dtype.kind == "b" else array, c_type, NUMBERS)


class Haystack(NamedTuple):
    """Sorted keys, or a batch of them along the last axis, on the device that will search them."""

    card: Card | None
    keys: Array
    key_type: str
    sorter: Array | None
    descending: bool
    dtype: np.dtype[np.generic]  # which holds every key; a GPU has times as integers, and bfloat16 as bits
    kind: str | None
    names: tuple[str, str]  # of the haystack and the needles, in the caller's call
    built: gpu.BuiltGuide | None = None
    may_build: bool = True

    @classmethod
    def place(
        cls, call: Call, value: ArrayLike, sorter: ArrayLike | None, descending: bool, *, batches: bool = False
    ) -> Self:
        name, _ = names = ("a", "v") if batches else ("haystack", "needles")
        if descending not in (False, True):
            raise TypeError(f"descending is {descending!r}; it must be True or False")
        keys, key_type, kind = Operand.read(call, value, name)
        if keys.ndim != 1 and not (batches and keys.ndim):
            allowed = "have at least one axis" if batches else "be 1-D (searchsorted takes a batch)"
            raise ValueError(f"{name} has shape {keys.shape}; it must {allowed}")
        if keys.dtype == object:
            largest = max((x for x in keys.flat if isinstance(x, int)), key=abs)
            raise ValueError(
                f"{name} holds {largest} among other numbers or missing values, and no array type holds them all "
                "without rounding; it must fit float64, or int64 or uint64 with no value missing"
            )
        dtype = np.dtype(np.float32) if key_type == gpu.BFLOAT16 else keys.dtype
        order = None if sorter is None else place(call, _read_sorter(call, sorter, keys.shape))
        return cls(call.card, place(call, keys), key_type, order, bool(descending), dtype, kind, names)

    @property
    def size(self) -> int:
        return int(self.keys.shape[-1])

    @property
    def guide_bytes(self) -> int:
        return self.built.guide.nbytes if self.built else 0

    def prepared(self, needles: int, budget: int) -> Self:
        """Builds a table or tree, if so many needles repay one and it fits in `budget`. Later searches build none."""
        if self.card is None or not self.may_build or self.keys.ndim > 1:
            return self._replace(may_build=False)
        return self._replace(built=gpu.build(self.card, self, needles, budget), may_build=False)

    def for_rows(self, rows: slice) -> Self:
        """The haystacks for these rows of needles."""
        if self.keys.ndim == 1:
            return self
        return self._replace(keys=self.keys[rows], sorter=None if self.sorter is None else self.sorter[rows])

    def require_sorted(self) -> None:
        if self.card is not None:
            refuse_capture("checking that a haystack is sorted")
        if not self.keys.size:
            return
        if self.card is None:
            first = cpu.first_disorder(self.keys, self.sorter, self.descending)
        else:
            if self.sorter is not None:
                _require_in_range(self.sorter)
            first = gpu.first_disorder(self.card, self)
        if first is not None:
            where = ", ".join(map(str, np.unravel_index(first, self.keys.shape)))
            wrong, order, end = ("greater", "descending", "first") if self.descending else ("less", "ascending", "last")
            where += "" if self.sorter is None else " of sorter"
            raise ValueError(
                f"{self.names[0]} is not sorted: the key at position {where} is {wrong} than the one before it; "
                f"it must be in {order} order, with any NaN or NaT {end}"
            )


def place(call: Call, array: Array) -> Array:
    """`array` on the call's device."""
    if call.holds(array):
        return array
    if call.card is not None:
        refuse_capture("a search with an input on another device")
    if array.dtype.kind in "mM":
        return gpu.order_ticks(call.place(array.view(np.int64)))
    return call.place(array)


def _read_sorter(call: Call, sorter: ArrayLike, shape: tuple[int, ...]) -> Array:
    order = as_array(sorter, "sorter")
    if order.dtype.kind not in "iu" and order.size:
        raise TypeError(f"sorter holds {order.dtype}; it must hold integers")
    if order.shape != shape:
        raise ValueError(f"sorter has shape {order.shape}; it must have the haystack's, {shape}")
    if not order.size:
        return np.empty(shape, np.int64)
    if call.card is None or not is_cupy(order):  # on a GPU that would wait, so there only `check` does it
        _require_in_range(order)
    return order if call.card is not None else call.place(order).astype(np.intp, copy=False)


def _require_in_range(sorter: Array) -> None:
    size = sorter.shape[-1]
    for position in (int(sorter.min()), int(sorter.max())):
        if not 0 <= position < size:
            raise ValueError(f"sorter holds {position}; its positions must be from 0 to {size - 1}")
