"""k-means and product quantization in NumPy: the CPU's `Steps`."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpbook.ops.kmeans import steps
from warpbook.ops.kmeans.sampling import CODEBOOK_ITERATIONS, NOT_FINITE, ROWS_PER_CENTRE, draw, sample
from warpbook.ops.kmeans.updating import as_centres, last, moved_centres, until_settled
from warpbook.runtime.kernels import ceil_div
from warpbook.runtime.streaming import chunk_slices

Floats = NDArray[np.float32]
Labels = NDArray[np.int32]

BLOCK_VALUES = 2**18  # Scores are read three times, so a block of them should stay in cache.
MIN_BLOCK_ROWS = 64  # With fewer, BLAS spends its time reading the centres.
MEASURE_COST = 64  # Measuring one candidate takes as long as this many scores of a float64 product.
ORIGIN_ROWS = 32  # Their median is near enough to that of all.


def _blocks(rows: int, width: int) -> Iterator[slice]:
    return chunk_slices(rows, max(MIN_BLOCK_ROWS, BLOCK_VALUES // width))


def _norms(x: Floats) -> NDArray[np.float64]:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64)))


def _costs(x: Floats, centres: Floats, inner_product: bool) -> NDArray[np.float64]:
    """What "nearest" minimises, for each row of `x` and the centre beside it, summed left to right as the GPU does."""
    wide = x.astype(np.float64)
    terms = -wide * centres if inner_product else np.square(wide - centres)
    return np.asarray(terms.cumsum(axis=1)[:, -1])


class Centres:
    """Finds each row's nearest centre: a float32 product finds candidates, and near ties are measured in float64."""

    def __init__(self, values: Floats, inner_product: bool = False) -> None:
        self.values, self.inner_product = values, inner_product
        # Of equal centres only the first can win.
        keys = np.ascontiguousarray(values).view(np.dtype((np.void, values[0].nbytes)))
        self._ids = np.sort(np.unique(keys, return_index=True)[1]).astype(np.int32)
        # The product cancels far from the origin. So we move the origin to a median, which outliers cannot shift.
        self._origin = np.sort(values[:: ceil_div(len(values), ORIGIN_ROWS)], axis=0)
        self._origin = self._origin[len(self._origin) // 2].copy()
        with np.errstate(over="ignore"):
            moved = values[self._ids] - self._origin
            norms = _norms(moved)
            bias = np.zeros_like(norms) if inner_product else norms**2 / 2
            self._weights = np.column_stack([-moved, bias.astype(np.float32)])
        self._smallest, self._largest = norms.min(), norms.max()

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self._weights.nbytes + self._ids.nbytes

    def nearest(self, x: Floats, bad: Labels | None = None) -> Labels:
        labels = np.zeros(len(x), np.int32)
        for block in _blocks(len(x), max(self.values.shape)):
            rows = x[block]
            if np.isfinite(rows).all():
                labels[block] = self._nearest(rows)
                continue
            finite = np.isfinite(rows).all(axis=1)
            labels[block][finite] = self._nearest(rows[finite])
            if bad is not None:
                bad[0] = 1
        return labels

    @np.errstate(all="ignore")  # A row whose scores overflow has an infinite window.
    def _nearest(self, x: Floats) -> Labels:
        moved = np.ones((len(x), x.shape[1] + 1), np.float32)
        moved[:, :-1] = x if self.inner_product else x - self._origin
        scores = moved @ self._weights.T
        each, best = np.arange(len(x)), scores.argmin(axis=1)
        limit = scores[each, best] + self._window(norms := _norms(moved[:, :-1]))
        scores[each, best] = np.inf
        close = np.flatnonzero(~(scores[each, scores.argmin(axis=1)] > limit))
        if len(close):
            scores[each, best] = -np.inf
            kept = ~(scores[close] > limit[close, None])
            if self.inner_product:  # All centres tie for a row of zeros.
                kept[norms[close] == 0] = np.arange(len(self._ids)) == 0
            if np.count_nonzero(kept) * MEASURE_COST > (len(close) + MEASURE_COST) * len(self._ids):
                kept &= self._narrow_in_float64(x[close])
            best[close] = self._measure(x[close], kept)
        return np.asarray(self._ids[best])

    def _narrow_in_float64(self, x: Floats) -> NDArray[np.bool_]:
        """Narrows the candidates by a float64 product, for centres that are close together and far from the origin."""
        origin = 0 if self.inner_product else self._origin.astype(np.float64)
        rows, centres = x.astype(np.float64) - origin, self.values[self._ids].astype(np.float64) - origin
        squares = np.vecdot(centres, centres)
        scores = (0 if self.inner_product else squares / 2) - rows @ centres.T
        errors = (np.vecdot(rows, rows)[:, None] + squares) * ((x.shape[1] + 8) * 2.0**-50)  # with those of measuring
        return np.asarray(scores - errors <= (scores + errors).min(axis=1, keepdims=True))

    def _window(self, norms: NDArray[np.float64]) -> NDArray[np.float64]:
        """How far above the best float32 score the nearest centre's can lie."""
        reach = self._largest
        if not self.inner_product:  # A centre beyond this is farther than the smallest one.
            reach = np.minimum(reach, 2 * norms + self._smallest)
        size = reach * (norms if self.inner_product else norms + reach)
        window = (self.values.shape[1] + 8) * (2.0**-23 * size + 2.0**-120)
        return np.where(self._largest * (norms + self._largest) < 2.0**120, window, np.inf)

    def _measure(self, x: Floats, kept: NDArray[np.bool_]) -> NDArray[np.intp]:
        rows, columns = np.nonzero(kept)
        costs = np.full(kept.shape, np.inf)
        for block in _blocks(len(rows), x.shape[1]):
            centres = self.values[self._ids[columns[block]]]
            costs[rows[block], columns[block]] = _costs(x[rows[block]], centres, self.inner_product)
        return np.asarray(costs.argmin(axis=1))


class Rows:
    def __init__(self, values: Floats, k: int, spherical: bool) -> None:
        if not all(np.isfinite(values[block]).all() for block in _blocks(*values.shape)):
            raise ValueError(NOT_FINITE)
        self.values, self._spherical = values, spherical

    def nearest(self, centres: Floats, exact: bool = True) -> Labels:
        return Centres(centres, self._spherical).nearest(self.values)

    def iterate(self, centres: Floats, probe_starts: Iterable[int]) -> Iterator[Floats]:
        return until_settled(self.moves(centres, probe_starts), centres)

    def moves(self, centres: Floats, probe_starts: Iterable[int]) -> Iterator[Floats]:
        x = self.values

        def probe(numbers: NDArray[np.intp]) -> tuple[Floats, NDArray[np.float64]]:
            return x[numbers], _costs(x[numbers], centres[labels[numbers]], inner_product=False)

        for probe_start in probe_starts:
            labels = self.nearest(centres)
            sums = cluster_sums(x, labels, len(centres), None)
            centres = moved_centres(sums, self._spherical, len(x), probe_start, probe)
            yield centres


def train_centres(
    x: Floats, k: int, *, iterations: int = 10, seed: int = 0, spherical: bool = False, start: Floats | None = None
) -> Floats:
    rows, (first_rows, probe_starts) = Rows(x, k, spherical), draw(len(x), k, iterations, seed)
    start = as_centres(x[first_rows].astype(np.float64), spherical) if start is None else start.copy()
    return np.asarray(last(rows.moves(start, probe_starts), start))


def squared_distances(x: Floats, centres: Floats, labels: Labels | None) -> NDArray[np.float64]:
    squares = np.empty(len(x))
    for block in _blocks(*x.shape):
        differences = np.subtract(x[block], centres if labels is None else centres[labels[block]], dtype=np.float64)
        squares[block] = np.vecdot(differences, differences)
    return squares


def cluster_sums(x: Floats, labels: Labels, k: int, weights: NDArray[np.float64] | None) -> NDArray[np.float64]:
    dim = x.shape[1]
    sums = np.zeros((k, dim + 1))
    for block in _blocks(*x.shape):
        places = labels[block, None] * np.int64(dim + 1) + np.arange(dim)
        terms = x[block].astype(np.float64) if weights is None else x[block] * weights[block, None]
        np.add.at(sums.reshape(-1), places.ravel(), terms.ravel())
    sums[:, dim] = np.bincount(labels, weights, k)
    return sums


def cheapest_partners(
    distances: NDArray[np.float64], near: NDArray[np.int64], weights: NDArray[np.float64]
) -> NDArray[np.float64]:
    each, own, theirs = np.arange(len(near)), weights[:, None], weights[near]
    added_errors = np.where(near == each[:, None], np.inf, distances * own * (theirs / (own + theirs)))
    best = added_errors.argmin(axis=1)
    return np.stack([added_errors[each, best], near[each, best]])


def joined_means(means: NDArray[Any], labels: NDArray[Any], shares: NDArray[np.float64]) -> NDArray[np.float64]:
    return cluster_sums(means, labels, labels.max() + 1, shares)[:, :-1].copy()


def train_codebooks(x: Floats, coarse: steps.Centres, m: int, nbits: int, *, seed: int = 0) -> Floats:
    x = sample(x, ROWS_PER_CENTRE << nbits, seed)
    with np.errstate(over="ignore"):  # `train_centres` reports it.
        residuals = x - coarse.values[coarse.nearest(x)]
    slices = (np.ascontiguousarray(part) for part in np.hsplit(residuals, m))
    return np.stack([train_centres(part, 2**nbits, iterations=CODEBOOK_ITERATIONS, seed=seed) for part in slices])


class Encoder:
    """Replaces each slice of a residual by the number of its nearest codeword."""

    def __init__(self, codebooks: Floats) -> None:
        self.codebooks = codebooks
        self._books = [Centres(book) for book in codebooks]
        self._nbits = codebooks.shape[1].bit_length() - 1
        self.code_size = ceil_div(len(codebooks) * self._nbits, 8)

    @property
    def nbytes(self) -> int:
        return sum(book.nbytes for book in self._books)

    def encode(self, x: Floats, centres: Floats | None, labels: Labels | None) -> NDArray[np.uint8]:
        codes = np.empty((len(x), self.code_size), np.uint8)
        for block in _blocks(len(x), len(self._books)):
            residuals = x[block]
            if centres is not None and labels is not None:
                with np.errstate(over="ignore"):
                    residuals = residuals - centres[labels[block]]
            parts = zip(self._books, np.hsplit(residuals, len(self._books)), strict=True)
            words = np.stack([book.nearest(part) for book, part in parts], axis=1).astype(np.uint8)
            bits = np.unpackbits(words[..., None], axis=2, count=self._nbits, bitorder="little")
            codes[block] = np.packbits(bits.reshape(len(bits), -1), axis=1, bitorder="little")
        return codes
