"""`clip="best"`: searches for the scale and bias with the least squared error. kernels/clipping.cuh repeats it.

A round takes the row's codes and fits the scale and bias to them. That finds only the nearest minimum, so the search
starts from several ranges. Its sums are over whole numbers, the codes and the values as points on a fine grid, so they
are exact in any order.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from warpbook.ops.quantize.encoding import SPAN, Encoding, as_stored, is_plausible, widen
from warpbook.ops.quantize.format import FLOAT32, Format
from warpbook.runtime.arrays import Array

# The half steps that each start trims from the low and the high end. Rows of a few hundred values need the first
# nine, and rows of thousands, with their longer tails, the last two.
TRIMS = (*((low, high) for low in range(3) for high in range(3)), (4, 4), (6, 6))
MOST_TRIMMED = 0.4  # of the range at each end, so that some is left at 2 bits
# On normal rows of 128, four times as many rounds and starts lower the error by another 0.3%.
ROUNDS_PER_START, LAST_ROUNDS = 2, 4
GRID_POINTS = 1 << 20  # 4,096 to a step at 8 bits
MARGIN = 2.0**-16  # a gain must be larger than the rounding of any sum of errors


@np.errstate(all="ignore")  # a row that the format cannot hold gives NaN throughout, and so keeps `default`
def best_encoding(x: Array, bfloat16: bool, low: Array, high: Array, default: Encoding, format: Format) -> Encoding:
    rows = _Rows(x, bfloat16, low, high, format)
    best, least_error = default, np.full(low.shape, np.inf)

    def improve(encoding: Encoding, rounds: int) -> None:
        nonlocal best, least_error
        for _ in range(rounds):
            error, fitted = rows.error_and_refit(encoding)
            best, least_error = encoding.where(error < least_error, best), np.fmin(error, least_error)
            encoding = fitted

    for trims in TRIMS:
        below, above = (np.float32(min(trim / (2 * format.top_code), MOST_TRIMMED)) * (high - low) for trim in trims)
        bias = as_stored(low + below, format)
        improve(rows.usable((high - above - bias) / np.float32(format.top_code), bias, default), ROUNDS_PER_START)
    improve(best, LAST_ROUNDS)
    return best.where(rows.squared_error(best) < (1 - MARGIN) * rows.squared_error(default), default)


class _Rows:
    """A chunk of rows, each with its grid."""

    def __init__(self, x: Array, bfloat16: bool, low: Array, high: Array, format: Format) -> None:
        self.count, self.format, self.low = x.shape[1], format, low.astype(np.float64)
        density = np.float32(GRID_POINTS) / (high - low)
        density[~np.isfinite(density)] = 0
        self.density = density.astype(np.float64)  # points to one unit of the values

        @lru_cache(1)  # most rows are one span, which is then prepared once
        def span_from(column: int) -> tuple[Array, Array]:
            values = widen(x[:, column : column + SPAN], bfloat16)
            return values, np.rint((values - low) * density).astype(np.float64)

        self._span_from = span_from
        self.points = sum(points.sum(axis=1, keepdims=True) for _, points in self._spans())

    def _spans(self) -> Iterator[tuple[Array, Array]]:
        return map(self._span_from, range(0, self.count, SPAN))

    def usable(self, scale: Array, bias: Array, otherwise: Encoding) -> Encoding:
        scale = as_stored(scale, self.format)
        inverse = 1 / scale
        works = (scale > 0) & np.isfinite(inverse) & is_plausible(scale, bias, self.format)
        return Encoding(scale, bias, inverse).where(works, otherwise)

    def error_and_refit(self, encoding: Encoding) -> tuple[Array, Encoding]:
        """The squared error on the grid, less a constant, and the pair that best fits this one's codes."""
        sums = np.zeros((3, len(self.low)))
        for values, points in self._spans():
            codes = encoding.codes(values, self.format).astype(np.float64)
            sums += np.einsum("ij->i", codes), np.einsum("ij,ij->i", codes, codes), np.einsum("ij,ij->i", codes, points)
        codes, squares, products = sums[..., None]

        step, start = encoding.scale * self.density, (encoding.bias - self.low) * self.density
        error = step * (step * squares + 2 * (start * codes - products)) + start * (
            self.count * start - 2 * self.points
        )

        start = (self.points * squares - codes * products) / (self.count * squares - codes * codes)
        bias = as_stored((self.low + start / self.density).astype(np.float32), self.format)
        step = (products - (bias - self.low) * self.density * codes) / squares  # for the bias as it was rounded
        return error, self.usable((step / self.density).astype(np.float32), bias, encoding)

    def squared_error(self, encoding: Encoding) -> Array:
        """Between the values and what they decode to."""
        wide = np.float64 if self.format.scale_dtype == FLOAT32 else np.float32  # holds the product exactly
        total = np.zeros(self.low.shape)
        for values, _ in self._spans():
            decoded = encoding.codes(values, self.format) * encoding.scale.astype(wide) + encoding.bias
            total += np.square(values.astype(np.float64) - decoded.astype(np.float32)).sum(axis=1, keepdims=True)
        return total
