"""How a row's values turn into codes: FBGEMM's float32 arithmetic, step by step. kernels/encoding.cuh is its twin.

Every function takes a chunk of rows, and whatever a row has one of is a column.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from warpbook.ops.quantize.format import FLOAT32, Format
from warpbook.runtime.arrays import Array
from warpbook.runtime.streaming import chunk_slices

SPAN = 1 << 16  # columns at a time, to keep a wide row's temporaries in cache; a multiple of 4, so codes fill bytes
NARROW = 48  # under this many columns, NumPy spends longer on starting each row than a transposed copy takes


class Encoding(NamedTuple):
    """The scale and bias as they are stored but in float32, and the factor that turns value − bias into a code."""

    scale: Array
    bias: Array
    inverse: Array

    def steps(self, values: Array) -> Array:
        """The codes in float32, before they are clipped."""
        steps = np.subtract(values, self.bias, order="C")
        steps *= self.inverse
        return np.rint(steps, out=steps)

    def codes(self, values: Array, format: Format) -> Array:
        steps = self.steps(values)
        return steps.clip(0, format.top_code, out=steps)

    def where(self, chosen: Array, other: "Encoding") -> "Encoding":
        """This one in the chosen rows, and the other elsewhere."""
        return Encoding(*(np.where(chosen, mine, theirs) for mine, theirs in zip(self, other, strict=True)))


def spans(x: Array) -> Iterator[slice]:
    return chunk_slices(x.shape[1], SPAN)


def widen(values: Array, bfloat16: bool) -> Array:
    return (values.astype(np.uint32) << 16).view(np.float32) if bfloat16 else values.astype(np.float32, copy=False)


def as_stored(values: Array, format: Format) -> Array:
    return values.astype(format.scale_dtype, copy=False).astype(np.float32, copy=False)


@np.errstate(all="ignore")
def row_ranges(x: Array, bfloat16: bool) -> tuple[Array, Array]:
    """Each row's least and greatest value, or NaN if it holds one."""
    lows, highs = zip(*(_span_ranges(widen(x[:, span], bfloat16)) for span in spans(x)), strict=True)
    if len(lows) == 1:
        return lows[0], highs[0]
    return _span_ranges(np.hstack(lows))[0], _span_ranges(np.hstack(highs))[1]


def _span_ranges(values: Array) -> tuple[Array, Array]:
    if values.shape[1] < NARROW or np.isfortran(values):
        columns = np.ascontiguousarray(values.T)
        low, high = columns.min(axis=0), columns.max(axis=0)
    else:  # NumPy finds where a short row's minimum lies in a third of the time that it takes to find its value
        rows = np.arange(len(values))
        low, high = values[rows, values.argmin(axis=1)], values[rows, values.argmax(axis=1)]
    if not low.all():  # as on a GPU, −0 is less than +0; its bits are the least int32
        low[(low == 0) & (values.view(np.int32).min(axis=1) < 0)] = -0.0
    return low[:, None], high[:, None]


@np.errstate(all="ignore")
def full_range_encoding(low: Array, high: Array, format: Format) -> Encoding:
    """Spreads the codes from `low` to `high`. The scale is finite exactly when the format can hold the row."""
    top_code = np.float32(format.top_code)
    bias = as_stored(low, format)
    extent = high - bias + np.float32(0)  # a row of zeros has the extent +0, whatever their signs
    scale = as_stored(extent / top_code, format)
    if format.scale_dtype == FLOAT32:
        return Encoding(scale, bias, top_code / (extent + np.float32(1e-8)))
    scale[scale == 0] = 1
    return Encoding(scale, bias, 1 / scale)


@np.errstate(all="ignore")
def is_plausible(scale: Array, bias: Array, format: Format) -> Array:
    """Whether quantizing to `format` can store this pair. The bytes of other formats soon fail this test.

    A scale is negative only where a float16 bias has rounded up past its row, and then by less than that rounding.
    """
    least = 0 if format.scale_dtype == FLOAT32 else -(abs(bias) * 2.0**-10 + 2.0**-24)
    middle = scale * (format.top_code // 2) + bias  # not the top, which can round past the largest float32
    return (np.isfinite(middle) & (scale >= least)) | (np.isnan(scale) & np.isnan(bias))
