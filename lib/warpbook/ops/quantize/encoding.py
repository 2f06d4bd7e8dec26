"""How a row's values turn into codes: FBGEMM's float32 arithmetic, step by step. kernels/encoding.cuh repeats it.

Every function takes a chunk of rows. A value for each row, such as the scale, is a column vector.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from warpbook.ops.quantize.format import FLOAT32, Format
from warpbook.runtime.arrays import Array
from warpbook.runtime.streaming import chunk_slices

SPAN = 1 << 16  # columns at a time, to keep a wide row's temporaries in cache; a multiple of 4, so codes fill bytes
NARROW = 32  # NumPy reduces rows of up to so many columns faster if they are transposed


class Encoding(NamedTuple):
    """The scale and bias as they are stored but in float32, and the factor that turns value − bias into a code."""

    scale: Array
    bias: Array
    inverse: Array

    def steps(self, values: Array) -> Array:
        """The codes in float32, before they are clipped."""
        steps = values - self.bias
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
    """As contiguous float32."""
    if bfloat16:
        return (values.astype(np.uint32, order="C") << 16).view(np.float32)
    return np.ascontiguousarray(values, np.float32)


def as_stored(values: Array, format: Format) -> Array:
    return values.astype(format.scale_dtype, copy=False).astype(np.float32, copy=False)


@np.errstate(all="ignore")
def row_ranges(x: Array, bfloat16: bool) -> tuple[Array, Array]:
    """Each row's least and greatest value. If it holds NaN, so does one of them."""
    lows, highs = zip(*(_span_ranges(widen(x[:, span], bfloat16)) for span in spans(x)), strict=True)
    if len(lows) == 1:
        return lows[0], highs[0]
    return _span_ranges(np.hstack(lows))[0], _span_ranges(np.hstack(highs))[1]


def _span_ranges(values: Array) -> tuple[Array, Array]:
    """Compares the floats' bits as whole numbers, which NumPy does twice as fast. As on a GPU, −0 is then below +0."""
    is_narrow, starts = values.shape[1] <= NARROW, np.arange(0, values.size, values.shape[1])
    bits = np.ascontiguousarray(values.T) if is_narrow else values.ravel()

    def of_each_row(join: np.ufunc, dtype: type) -> Array:
        return (join.reduce(bits.view(dtype)) if is_narrow else join.reduceat(bits.view(dtype), starts)).view(np.int32)

    high = of_each_row(np.maximum, np.int32)  # right for a row with a positive value
    low = of_each_row(np.maximum, np.uint32)  # and this for one with a negative value
    if high.min() < 0 or low.max() >= 0:
        nearest_zero = of_each_row(np.minimum, np.int32)
        low, high = np.where(low < 0, low, nearest_zero), np.where(high < 0, nearest_zero, high)
    return low.view(np.float32)[:, None], high.view(np.float32)[:, None]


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
