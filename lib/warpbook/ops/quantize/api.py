"""The two public calls: they validate, pick the device, and explain bad rows."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from warpbook.ops.quantize import cpu, errors, gpu
from warpbook.ops.quantize.chunks import gpu_chunks, on_cpu
from warpbook.ops.quantize.flags import Flag, take_shortcut
from warpbook.ops.quantize.format import Format, choose_format, packed_columns, result_type
from warpbook.runtime.arrays import Array, ArrayLike, as_array, gpu_of, is_bfloat16, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of
from warpbook.runtime.devices import held_arch
from warpbook.runtime.memory import is_capturing, refuse_capture
from warpbook.runtime.shortcuts import Shortcuts

_quantize_shortcuts, _dequantize_shortcuts = Shortcuts(), Shortcuts()


def quantize_rowwise(
    x: ArrayLike,
    bits: int = 8,
    *,
    scale_dtype: DTypeLike | None = None,
    layout: str = "fused",
    clip: str = "none",
    check: bool = True,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """Packs each row of a table into small codes, a scale and a bias, as FBGEMM does.

    Args:
        x: Real numbers. The last axis is the row.
        bits: 2, 4 or 8 for each value.
        scale_dtype: "float16", or at 8 bits "float32", which is the default there.
        layout: "fused" puts the scale and bias after the codes, as PyTorch does. "tbe" puts them first, as float16, and
            pads each row to 16 bytes, as FBGEMM's GPU module and TorchRec do.
        clip: "none" spreads the codes over each row's whole range. "best" searches for the range with the least
            squared error, and is never worse.
        check: Whether a row that the format cannot hold is a ValueError. If not, it is stored so that it decodes to
            NaN, and a call on GPU arrays never waits.
        out: Where to write the result.
        device: "cpu", "cuda" or "cuda:N". By default that of a GPU input, else the GPU if there is one.
        max_memory, progress: The bytes of scratch with which a table on the host is streamed, and a progress bar.

    Returns:
        uint8, with the leading axes of `x` and then the bytes of a packed row.

    >>> wb.quantize_rowwise([0, 1, 2, 3], bits=4).tobytes().hex(" ")  # codes 0, 5, 10 and 15, scale 0.2, bias 0
    '50 fa 66 32 00 00'
    """
    options, operands = (bits, scale_dtype, layout, clip, device, max_memory, held_arch()), (x, out)
    if not progress and (result := take_shortcut(_quantize_shortcuts, options, operands, check)) is not None:
        return result

    format, search = choose_format(bits, scale_dtype, layout), one_of(clip, "clip", ("none", "best")) == "best"
    with Call(device, x, out) as call:
        bfloat16, x = is_bfloat16(x), call.reach(as_array(x, "x", bfloat16_bits=True))
        if x.dtype.kind not in "fiu":
            raise TypeError(f"x holds {x.dtype}; it must hold real numbers")
        if x.ndim == 0 or (x.shape[-1] == 0 and 0 not in x.shape[:-1]):
            raise ValueError(f"x has shape {x.shape}; a row must have at least one column")
        packed = _output(call, out, (*x.shape[:-1], format.row_bytes(x.shape[-1])), np.uint8, x=x)

        whole = None  # the launcher, if one did the whole call
        failed: bool | Flag
        if call.card is None:
            convert = partial(cpu.quantize, format=format, bfloat16=bfloat16, search=search)
            scratch = cpu.SEARCH_SCRATCH if search else cpu.QUANTIZE_SCRATCH
            failed = on_cpu(convert, scratch, x, packed, max_memory, progress)
        else:
            failed = Flag(check)
            for _, source, target in gpu_chunks(call.card, x, packed, max_memory, progress):
                launcher = gpu.quantizer(call.card, source, target, format, bfloat16, search)
                launcher.launch(source, target, scalars=[failed.address])
                whole = launcher if target.size == packed.size else None
        if check and failed:
            errors.explain_bad_row(x, bfloat16, packed, format)
        result = call.result(packed, out)
        if whole:
            _quantize_shortcuts.learn(options, operands, whole, (x, packed), result)
        return result


def dequantize_rowwise(
    packed: ArrayLike,
    bits: int,
    *,
    scale_dtype: DTypeLike | None = None,
    layout: str = "fused",
    columns: int | None = None,
    rows: ArrayLike | None = None,
    dtype: DTypeLike = "float32",
    check: bool = True,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """Decodes a packed table, or chosen rows of it.

    Args:
        packed: What `quantize_rowwise` returned.
        bits, scale_dtype, layout: Those that it was packed with. The bytes do not record them.
        columns: The original width, which drops the padding of a partial last byte. The layout "tbe" needs it.
        rows: Row numbers of a 2-D table, in any shape.
        dtype: "float32", or "float16" or "bfloat16" rounded from it.
        check: Whether a row that the table lacks is an IndexError, and a scale or bias that betrays another format a
            ValueError. If not, a missing row is NaN, and a call on GPU arrays never waits.
        out, device, max_memory, progress: As for `quantize_rowwise`.

    Returns:
        The values, with the leading axes of `packed` or the shape of `rows`, and then the columns.

    >>> packed = wb.quantize_rowwise([[0, 1, 2, 3], [8, 6, 4, 2]], bits=2)
    >>> wb.dequantize_rowwise(packed, bits=2, rows=[1])
    array([[8., 6., 4., 2.]], dtype=float32)
    """
    options, operands = (
        (bits, scale_dtype, layout, columns, dtype, device, max_memory, held_arch()),
        (packed, rows, out),
    )
    if not progress and (result := take_shortcut(_dequantize_shortcuts, options, operands, check)) is not None:
        return result

    format, dtype = choose_format(bits, scale_dtype, layout), result_type(dtype)
    with Call(device, packed, rows, out) as call:
        packed = call.reach(as_array(packed, "packed"))
        columns = packed_columns(packed, format, columns)
        rows = None if rows is None else _row_numbers(call, rows, packed)
        shape = (*(packed.shape[:-1] if rows is None else rows.shape), columns)
        values = _output(call, out, shape, dtype, packed=packed, rows=rows)

        # What is read row by row: packed rows, or the numbers of rows in `table`.
        table, source = (None, packed) if rows is None else (packed, rows[..., None])
        whole = None
        failed: bool | Flag
        if call.card is None:
            convert = partial(cpu.dequantize, format=format, table=table)
            scratch = cpu.DEQUANTIZE_SCRATCH[format.scale_dtype.name]
            failed = on_cpu(convert, scratch, source, values, max_memory, progress)
        else:
            if rows is not None and not is_cupy(packed):  # upload only the chosen rows
                table, source = None, cpu.gather(packed, rows)
            # A graph cannot wait for the check, which a whole table does not depend on.
            failed = Flag(check and not (rows is None and is_capturing()))
            for _, chunk, target in gpu_chunks(call.card, source, values, max_memory, progress):
                held, numbers = (chunk, None) if table is None else (table, chunk)
                launcher = gpu.dequantizer(call.card, held, numbers, target, format)
                launcher.launch(held, numbers, target, scalars=[failed.address])
                whole = launcher if target.size == values.size else None
        if check and (failed or not is_cupy(packed)):
            _explain(packed, rows, format, bool(failed))
        result = call.result(values, out, bfloat16=dtype == "bfloat16")
        if whole:
            _dequantize_shortcuts.learn(options, operands, whole, (packed, rows, values), result)
        return result


def _output(call: Call, out: ArrayLike | None, shape: tuple[int, ...], dtype: DTypeLike, **inputs: Array) -> Array:
    """A table on the host is streamed back to the host, unless `out` says otherwise."""
    host = not any(map(is_cupy, inputs.values())) and gpu_of(out) is None
    return call.output(out, shape, dtype, apart_from=inputs, host=host, strided=True)


def as_whole_numbers(value: ArrayLike, name: str) -> Array:
    array = as_array(value, name)
    if array.dtype.kind in "iu":
        return array
    if array.size:
        raise TypeError(f"{name} holds {array.dtype}; it must hold whole numbers")
    return array.astype(np.int64)  # NumPy takes [] for floats


def _row_numbers(call: Call, rows: ArrayLike, table: Array) -> Array:
    """`rows` as whole numbers, beside the table."""
    rows = as_whole_numbers(rows, "rows")
    if table.ndim != 2:
        raise ValueError(f"packed has shape {table.shape}; with rows= it must be 2-D")
    if is_cupy(table) and not is_cupy(rows):
        refuse_capture("rows on the host")
    return call.place(rows) if is_cupy(table) else to_host(rows)


def _explain(packed: Array, rows: Array | None, format: Format, failed: bool) -> None:
    for row in (int(rows.min()), int(rows.max())) if rows is not None and rows.size else ():
        if not 0 <= row < len(packed):
            raise IndexError(f"rows holds {row}; the table has {len(packed)} rows, numbered from 0")
    if failed:
        errors.require_format(packed, rows, format, "packed")
