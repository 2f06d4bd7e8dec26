"""Finds the row for which a kernel set its flag, and says what is wrong with it."""

from typing import NoReturn

import numpy as np

from warpbook.ops.quantize import cpu
from warpbook.ops.quantize.encoding import full_range_encoding, is_plausible, row_ranges
from warpbook.ops.quantize.format import FORMATS, Format
from warpbook.runtime.arrays import Array, array_module, to_host


def explain_bad_row(x: Array, bfloat16: bool, packed: Array, format: Format) -> NoReturn:
    marker = array_module(packed).asarray(cpu.nan_scale_bias(format))
    index = _first((packed[..., format.pair] == marker).all(axis=-1))
    low, high = row_ranges(to_host(x[index])[None], bfloat16)
    name = f"row {_row_number(index)} of x"
    if not np.isfinite([low, high]).all():
        held = "NaN" if np.isnan([low, high]).any() else "infinity, or a value beyond float32"
        raise ValueError(f"{name} holds {held}; no format can store that")
    fault = "scale" if np.isfinite(full_range_encoding(low, high, format).bias) else "bias"
    roomier = (other for other in FORMATS if np.isfinite(full_range_encoding(low, high, other).scale))
    advice = next((f"{other} would hold it" for other in roomier), "no format can hold it")
    raise ValueError(
        f"{name} runs from {low.item():g} to {high.item():g}, so its {fault} is beyond {format.scale_dtype}; {advice}"
    )


def require_format(packed: Array, rows: Array | None, format: Format, name: str) -> None:
    """Raises if one of these rows, or of all, has a scale and bias that quantizing to `format` never stores."""
    pairs = packed[..., format.pair]
    scale, bias = cpu.read_scales_and_biases(to_host(pairs if rows is None else pairs[rows]), format)
    if not (plausible := is_plausible(scale, bias, format)[..., 0]).all():
        index = _first(~plausible)
        row = _row_number(index) if rows is None else int(rows[index])
        raise ValueError(
            f"row {row} of {name} {'begins with' if format.code_start else 'ends in'} the scale "
            f"{scale[index].item():g} and the bias {bias[index].item():g}, which {format} never stores; "
            "give the bits, scale_dtype and layout that it was packed with"
        )


def _first(marked: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(int(marked.argmax()), marked.shape)))


def _row_number(index: tuple[int, ...]) -> object:
    return index if len(index) > 1 else sum(index)
