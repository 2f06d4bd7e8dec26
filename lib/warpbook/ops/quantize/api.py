"""The two public calls: they validate, pick the device, and explain what the kernels refused."""

from collections.abc import Hashable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from warpbook.ops.quantize import cpu, gpu
from warpbook.ops.quantize.blocks import blocks
from warpbook.ops.quantize.format import FORMATS, Format, choose_format, float_type
from warpbook.runtime.arrays import Array, ArrayLike, array_module, as_array, as_output, is_bfloat16, is_cupy
from warpbook.runtime.call import Call
from warpbook.runtime.checks import whole_number
from warpbook.runtime.devices import choose_card
from warpbook.runtime.memory import refuse_capture

# A small table takes less time on the card than its call takes to validate. So a call that came down to one launch
# on the caller's own CuPy arrays leaves that launch here, for later calls with the same options and layouts.
_launches: dict[Hashable, gpu.Quantizer] = {}
MOST_LAUNCHES = 1024


def quantize_rowwise(
    x: ArrayLike,
    bits: int = 8,
    *,
    scale_dtype: DTypeLike | None = None,
    check: bool = True,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """Packs each row of `x` (its last axis) into codes of 2, 4 or 8 `bits`, a scale and a bias, as FBGEMM does.

    Returns uint8, with the leading dimensions of `x`. `scale_dtype` is float32 by default at 8 bits, else float16.
    A row that the format cannot hold is a ValueError; with `check=False` it is stored so that it decodes to NaN,
    and a call on GPU arrays never waits. A table on the host streams through the GPU within `max_memory` bytes.
    """
    signature = None if check else _signature(x, out, device, bits, scale_dtype, max_memory)
    if launch := _launches.get(signature):
        launch(x, out, None)
        return out

    format = choose_format(bits, scale_dtype)
    with Call(device, x, out) as call:
        original, bfloat16, x = x, is_bfloat16(x), _place(call, as_array(x, "x", bfloat16_bits=True))
        if x.dtype.kind not in "fiu":
            raise TypeError(f"x holds {x.dtype}; it must hold real numbers")
        if x.ndim == 0 or (x.shape[-1] == 0 and 0 not in x.shape[:-1]):
            raise ValueError(f"x has shape {x.shape}; a row must have at least one column")
        packed = _output(call, out, (*x.shape[:-1], format.row_bytes(x.shape[-1])), np.uint8, x)

        refused = _new_flag(call) if check else None
        for source, target in blocks(call.card, x, packed, max_memory, progress):
            if call.card is None:
                refused = (cpu.quantize(source, target, format, bfloat16) and check) or refused
                continue
            launch = gpu.quantizer(call.card, source, target, format, bfloat16)
            launch(source, target, refused)
            if signature and source is original and target is out:
                if len(_launches) >= MOST_LAUNCHES:
                    _launches.clear()
                _launches[signature] = launch
        if refused:
            _explain_refused_row(x, bfloat16, packed, format)
        return call.result(packed, out)


def dequantize_rowwise(
    packed: ArrayLike,
    bits: int,
    *,
    scale_dtype: DTypeLike | None = None,
    columns: int | None = None,
    rows: ArrayLike | None = None,
    dtype: DTypeLike = "float32",
    check: bool = True,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """Decodes what `quantize_rowwise` packed with the same `bits` and `scale_dtype`, to float32 or float16.

    `columns` is the original width, which drops the padding of a partial last byte. `rows`, of any shape, decodes
    only those rows of a 2-D table. One that it lacks is an IndexError, or a row of NaN with `check=False`.
    """
    format, dtype = choose_format(bits, scale_dtype), float_type(dtype, "dtype")
    with Call(device, packed, rows, out) as call:
        packed = _place(call, as_array(packed, "packed"))
        columns = _width(packed, format, columns)
        if rows is not None:
            rows = _row_numbers(rows, packed)
            if call.card is not None and not is_cupy(packed):  # only the chosen rows need cross the bus
                rows = np.asarray(rows.get() if is_cupy(rows) else rows)
                if check:
                    _require_in_range(rows, len(packed))
                packed, rows = cpu.gather(packed, rows, format), None
        values = _output(call, out, (*(packed.shape[:-1] if rows is None else rows.shape), columns), dtype, packed)

        if rows is not None:
            _look_up(call, packed, rows, values, format, check, max_memory, progress)
        else:
            for source, target in blocks(call.card, packed, values, max_memory, progress):
                if call.card is None:
                    cpu.dequantize(source, target, format)
                else:
                    gpu.dequantize(call.card, source, None, target, format, None)
        return call.result(values, out)


def _signature(x: Array, out: Array, device: str | None, *options: Any) -> Hashable | None:
    """All that validation and planning look at, if `x` and `out` are CuPy arrays, apart and on the current GPU."""
    if not (is_cupy(x) and is_cupy(out)):
        return None
    cp, source, target = array_module(x), x.data, out.data
    if not source.device_id == target.device_id == cp.cuda.runtime.getDevice() or cp.may_share_memory(x, out):
        return None
    layouts = x.shape, x.strides, x.dtype, source.ptr % 32, out.shape, out.strides, out.dtype, target.ptr % 4
    return choose_card(device, source.device_id), options, layouts


def _look_up(
    call: Call,
    table: Array,
    rows: Array,
    out: Array,
    format: Format,
    check: bool,
    max_memory: int | None,
    progress: bool,
) -> None:
    if call.card is not None and not is_cupy(rows):
        refuse_capture("rows on the host")
    rows = call.place(rows)
    refused = _new_flag(call) if check else None
    for chosen, target in blocks(call.card, rows[..., None], out, max_memory, progress):
        if call.card is None:
            cpu.dequantize(cpu.gather(table, chosen[:, 0], format), target, format)
        else:
            gpu.dequantize(call.card, table, chosen, target, format, refused)
    if check and (call.card is None or refused):
        _require_in_range(rows, len(table))


def _place(call: Call, table: Array) -> Array:
    """A table on the host stays there, to be streamed."""
    return call.place(table) if is_cupy(table) else table


def _output(call: Call, out: ArrayLike | None, shape: tuple[int, ...], dtype: DTypeLike, table: Array) -> Array:
    """`out` itself, in any layout, if it lies where it can be written. A streamed result goes back to the host."""
    if out is None:
        return call.output(None, shape, dtype, host=not is_cupy(table))
    view = as_output(out, "out")
    if is_cupy(view) == is_cupy(table) and array_module(table).may_share_memory(table, view):
        raise ValueError("out overlaps the input; it must have its own memory")
    if view.shape == shape and view.dtype == dtype and (call.holds(view) or not (is_cupy(view) or is_cupy(table))):
        return view
    return call.output(out, shape, dtype)


def _new_flag(call: Call) -> Array | None:
    """Where a kernel can report a bad row. Reading it waits for the GPU."""
    if call.card is None:
        return None
    import cupy as cp

    refuse_capture("check=True")
    return cp.zeros((), bool)


def _width(packed: Array, format: Format, columns: int | None) -> int:
    if packed.dtype != np.uint8:
        raise TypeError(f"packed holds {packed.dtype}; it must hold uint8")
    if packed.ndim == 0 or packed.shape[-1] < format.row_bytes(0 if 0 in packed.shape[:-1] else 1):
        raise ValueError(
            f"packed has shape {packed.shape}; with {format} a row has at least {format.row_bytes(1)} bytes"
        )
    most: int = (packed.shape[-1] - format.trailer_bytes) * 8 // format.bits
    if columns is None:
        return most
    columns = whole_number(columns, "columns")
    if format.row_bytes(columns) != packed.shape[-1]:
        allowed = most if format.bits == 8 else f"{most - 8 // format.bits + 1} to {most}"
        raise ValueError(f"columns is {columns}; with {format}, rows of {packed.shape[-1]} bytes hold {allowed}")
    return columns


def _row_numbers(rows: ArrayLike, table: Array) -> Array:
    rows = as_array(rows, "rows")
    if table.ndim != 2:
        raise ValueError(f"packed has shape {table.shape}; with rows= it must be 2-D")
    if rows.dtype.kind not in "iu" and rows.size:
        raise TypeError(f"rows holds {rows.dtype}; it must hold whole numbers")
    return rows if rows.size else rows.astype(np.int64)  # NumPy takes [] for floats


def _require_in_range(rows: Array, count: int) -> None:
    for row in (int(rows.min()), int(rows.max())) if rows.size else ():
        if not 0 <= row < count:
            raise IndexError(f"rows holds {row}; the table has {count} rows, numbered from 0")


def _explain_refused_row(x: Array, bfloat16: bool, packed: Array, format: Format) -> NoReturn:
    xp = array_module(packed)
    marked = (packed[..., -format.trailer_bytes :] == xp.asarray(cpu.nan_trailer(format))).all(axis=-1)
    index = tuple(map(int, np.unravel_index(int(marked.argmax()), marked.shape)))
    row = x[index].get() if is_cupy(x) else x[index]
    low, high = cpu.row_ranges(row[None], bfloat16)
    name = f"row {index if len(index) > 1 else sum(index)} of x"
    if not np.isfinite([low, high]).all():
        held = "NaN" if np.isnan(high) else "infinity, or a value beyond float32"
        raise ValueError(f"{name} holds {held}; no format can store that")
    _, bias, _ = cpu.encoding(low, high, format)
    fault = f"its {'scale' if np.isfinite(bias) else 'bias'} is beyond {format.scale_dtype}"
    roomier = (other for other in FORMATS if np.isfinite(cpu.encoding(low, high, other)[0]))
    advice = next((f"{other} would hold it" for other in roomier), "no format can hold it")
    raise ValueError(f"{name} runs from {low.item():g} to {high.item():g}, so {fault}; {advice}")
