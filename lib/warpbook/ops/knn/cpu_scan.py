"""Nominates rows on the CPU: a matrix product and a bound on its error rule out nearly all.

A float32 product reads the rows where they lie. If it leaves a crowd, ties are dropped, and a float64 product narrows
the rest. Here a cost is a distance or a negated score, so that smaller is always nearer.
"""

from typing import NamedTuple

import numpy as np

from warpbook.runtime.arrays import Array
from warpbook.runtime.kernels import ceil_div
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.vectors import NotFiniteError, distance_type, prepare

ORIGIN_ROWS = 32  # their median is near enough to that of all, and no outlier can move it
WIDENED_VALUES = 1 << 16  # at a time, so that they stay in cache
MEASURE_COST = 64  # measuring a candidate takes as long as this many scores of a float64 product
GATHER_SHARE = 0.25  # copying a row takes about three times as long as multiplying it by one query
SAFE_LENGTH = 2.0**60  # no float32 product of vectors this long overflows


class RowTerms(NamedTuple):
    """What the float32 product needs to know of its rows.

    The product cancels where vectors share a large part. So that part, the origin, is taken from each query, and its
    product with each row goes into the row's bias instead, which is worked out in float64.
    """

    origin: Array
    biases: Array
    lengths: Array  # for cosines, 1 in place of 0

    def of(self, rows: slice | Array) -> "RowTerms":
        return RowTerms(self.origin, self.biases[rows], self.lengths[rows])


class Tile(NamedTuple):
    """Consecutive rows of a database, from the one numbered `start`."""

    start: int
    rows: Array
    terms: RowTerms | None
    permitted: Array | None  # positions in `rows`, or None for all


@np.errstate(all="ignore")  # rows that are not finite get lengths that send them to float64
def find_terms(rows: Array, metric: str) -> RowTerms:
    sample = np.sort(_unit_if_cosine(rows[:: ceil_div(len(rows), ORIGIN_ROWS)], metric), axis=0)
    origin = sample[len(sample) // 2].copy()
    squares, along = np.empty(len(rows)), np.empty(len(rows))
    for block in chunk_slices(len(rows), max(1, WIDENED_VALUES // max(1, rows.shape[1]))):
        wide = rows[block].astype(np.float64)
        squares[block], along[block] = np.vecdot(wide, wide), wide @ origin
    lengths = np.sqrt(squares)
    if metric == "cosine":
        lengths[lengths == 0] = 1
        along /= lengths
    biases = origin @ origin + (squares - 2 * along if metric == "l2" else -along)
    return RowTerms(origin, biases.astype(np.float32), lengths.astype(np.float32))


def _unit_if_cosine(vectors: Array, metric: str) -> Array:
    wide = vectors.astype(np.float64)
    if metric == "cosine":
        wide /= np.maximum(np.sqrt(np.vecdot(wide, wide)), 1e-300)[:, None]
    return wide


@np.errstate(all="ignore")  # every comparison keeps a pair whose bound is NaN
def nominate(queries: Array, tile: Tile, metric: str, ceilings: Array, k: int | None) -> tuple[Array, Array]:
    """Pairs of a query and a position in the tile, in ascending order.

    They include each permitted row that costs its query no more than that query's ceiling, unless k others beat it.
    """
    positions = np.arange(len(tile.rows)) if tile.permitted is None else tile.permitted
    if metric == "hamming":
        rows = tile.rows if tile.permitted is None else tile.rows[positions]
        return _nominate_bits(queries, rows, positions, ceilings, k)
    marks = None
    if distance_type(queries.dtype, tile.rows.dtype) == np.float32:
        marks = _scan_float32(queries, tile, metric, ceilings, k)
    rough = marks is not None
    if marks is None:
        marks = _scan_float64(queries, prepare(tile.rows[positions], metric), metric, ceilings, k)
    if k is not None and _crowded(marks, k):
        _drop_ties(marks, queries, tile.rows, positions, metric, k)
    if rough and _crowded(marks, k or 0):
        wanted = np.flatnonzero(marks.any(axis=0))
        positions = positions[wanted]
        marks = marks.take(wanted, axis=1) & _scan_float64(queries, tile.rows[positions], metric, ceilings, k)
    query, column = np.divmod(np.flatnonzero(marks), marks.shape[1])
    return query, positions[column]


def _nominate_bits(
    queries: Array, rows: Array, positions: Array, ceilings: Array, k: int | None
) -> tuple[Array, Array]:
    """Counting the bits that differ, 64 at a time, is exact and quicker than a product."""
    columns, found = np.ascontiguousarray(_as_words(rows).T), []
    for words, ceiling in zip(_as_words(queries), ceilings, strict=True):
        counts = np.bitwise_count(columns ^ words[:, None]).sum(axis=0, dtype=np.uint32).astype(np.float32)
        near = np.flatnonzero(counts <= ceiling)
        if k is not None and len(near) > k:  # ties go to the lower id
            near = np.sort(near[np.argpartition(counts[near].astype(np.int64) * len(rows) + near, k - 1)[:k]])
        found.append(near)
    return np.repeat(np.arange(len(queries)), list(map(len, found))), positions[np.concatenate(found)]


def _as_words(rows: Array) -> Array:
    spare = -rows.shape[1] % 8
    return np.ascontiguousarray(np.pad(rows, ((0, 0), (0, spare))) if spare else rows).view(np.uint64)


def _crowded(marks: Array, k: int) -> bool:
    """Whether measuring the candidates beyond k a query would take longer than another product."""
    return bool((np.count_nonzero(marks) - k * len(marks)) * MEASURE_COST > marks.size)


def _scan_float32(queries: Array, tile: Tile, metric: str, ceilings: Array, k: int | None) -> Array | None:
    """A mark for each query and permitted row; or None if float32 might overflow."""
    _, rows, terms, permitted = tile
    if terms is not None and permitted is not None:
        terms = terms.of(permitted)
    if permitted is not None and (terms is None or len(permitted) < GATHER_SHARE * len(rows)):
        rows, permitted = rows[permitted], None
    rows = np.ascontiguousarray(rows, np.float32)
    origin, biases, lengths = terms or find_terms(rows, metric)

    wide = _unit_if_cosine(queries, metric)
    moved = (wide - origin) * (2 if metric == "l2" else 1)
    squares, moved_lengths, longest = np.vecdot(wide, wide), np.sqrt(np.vecdot(moved, moved)), float(lengths.max())
    if not np.sqrt(squares.max()) + np.sqrt(origin @ origin) + longest < SAFE_LENGTH:
        return None
    scores = moved.astype(np.float32) @ rows.T
    if permitted is not None:
        scores = scores.take(permitted, axis=1)
    floor = 2.0**-120  # for products that underflow
    if metric == "cosine":
        scores /= lengths
        longest, floor = 1, floor * (1 + 1 / float(lengths.min()))
    np.subtract(biases, scores, out=scores)

    offsets = (squares if metric == "l2" else 0 * squares) - origin @ origin  # a cost is its score plus this
    per_term = 2.0**-23 * (moved_lengths + floor) * longest + 2.0**-48 * (squares + origin @ origin + longest**2)
    slack = (rows.shape[1] + 8) * (per_term + floor) + 2.0**-22 * float(np.abs(biases).max())

    def mark(ceilings: Array) -> Array:
        limits = (_rounding_to(ceilings, np.float32) - offsets + slack).astype(np.float32)
        return ~(scores > np.nextafter(limits, np.inf)[:, None])

    if k is None or k >= len(biases):
        return mark(ceilings)
    # After the first tile, ceilings mostly leave so few that a selection would not pay.
    if np.isfinite(ceilings).all() and np.count_nonzero(marks := mark(ceilings)) <= 2 * k * len(marks):
        return marks
    return mark(np.minimum(ceilings, _kth(scores, k) + offsets + slack))


def _scan_float64(queries: Array, rows: Array, metric: str, ceilings: Array, k: int | None) -> Array:
    """A mark for each query and row. Each pair has a bound of its own, which no outlier widens."""
    if not np.isfinite(rows).all():
        raise NotFiniteError
    dtype = distance_type(queries.dtype, rows.dtype)
    q, x = _unit_if_cosine(queries, metric), _unit_if_cosine(rows, metric)
    if metric == "l2":
        q, x = q - x[0], x - x[0]
    q_squares, x_squares, error = np.vecdot(q, q), np.vecdot(x, x), (q.shape[1] + 8) * 2.0**-50
    # A cost lies within error * (q_square + x_square) of the product plus `own` times that sum.
    own, factor = (1, -2) if metric == "l2" else (0, -1)
    upper = (factor * q) @ x.T
    upper += (own + error) * x_squares
    if k is not None and k < len(x):
        ceilings = np.minimum(ceilings, _kth(upper, k) + (own + error) * q_squares)
    limits = _rounding_to(ceilings, dtype) - (own - error) * q_squares
    marks = ~(upper - 2 * error * x_squares > limits[:, None])
    if not 4 * (q_squares.max() + x_squares.max()) < (largest := np.finfo(dtype).max):
        marks |= ~(upper + (own + error) * q_squares[:, None] < largest)  # what overflows must be seen, to be refused
    return marks


def _kth(values: Array, k: int) -> Array:
    return np.partition(values, k - 1, axis=1)[:, k - 1]


def _rounding_to(ceilings: Array, dtype: type | np.dtype[np.floating]) -> Array:
    """A little higher, for the sums that only rounding brings down to a ceiling."""
    return np.nextafter(ceilings.astype(dtype), np.inf).astype(np.float64) + 1e-300


def _drop_ties(marks: Array, queries: Array, rows: Array, positions: Array, metric: str, k: int) -> None:
    """Ties go to the lower id. So only the first k copies of a row can win, and the first k rows for a zero query."""
    if metric != "l2":
        marks[~queries.any(axis=1), k:] = False
    wanted = np.flatnonzero(marks.any(axis=0))
    candidates = rows[positions[wanted]]
    keys = np.einsum("ij,j->i", candidates, np.cos(np.arange(rows.shape[1])))  # any direction brings copies together
    order = np.argsort(keys, kind="stable")
    pairs = np.flatnonzero(keys[order[1:]] == keys[order[:-1]])
    repeats = np.zeros(len(order), bool)
    repeats[pairs + 1] = (candidates[order[pairs]] == candidates[order[pairs + 1]]).all(axis=1)
    each = np.arange(len(order))
    earlier_copies = each - np.maximum.accumulate(np.where(repeats, 0, each))
    kept = np.ones(marks.shape[1], bool)
    kept[wanted[order[earlier_copies >= k]]] = False
    marks &= kept
