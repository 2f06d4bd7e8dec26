"""Exact neighbours in NumPy. `distances` and `select` define the result; the GPU matches them to the bit."""

import math
from typing import Any

import numpy as np

from warpbook.ops.knn.filters import RowFilter
from warpbook.ops.knn.ranges import RangeCollector
from warpbook.ops.knn.vectors import Blocks, Found, NotFiniteError, Segment, distance_type, padding, prepare
from warpbook.runtime.arrays import Array
from warpbook.runtime.memory import scratch_budget
from warpbook.runtime.streaming import chunk_slices

BYTES_PER_VALUE = 128  # generous for the temporaries that one pair, or one value of a vector, needs
TILE_VALUES = 1 << 21  # larger tiles are no faster
SUMMED_VALUES = 1 << 15  # at a time, so that they stay in cache


def distances(queries: Array, rows: Array, metric: str) -> Array:
    """The distance of each query from the row beside it, summed left to right in float64 and rounded once."""
    q, x = queries.astype(np.float64), rows.astype(np.float64)
    with np.errstate(all="ignore"):
        exact = _sum((q - x) ** 2 if metric == "l2" else q * x)
        if metric == "cosine":
            norms = np.sqrt(_sum(q * q)) * np.sqrt(_sum(x * x))
            exact = np.where(norms == 0, 0, np.clip(exact / norms, -1, 1))
        rounded = exact.astype(distance_type(queries.dtype, rows.dtype)) + 0  # adding 0 turns -0 into 0
    if not np.isfinite(rounded).all():
        raise NotFiniteError
    return rounded


def _sum(terms: Array) -> Array:
    return terms.cumsum(axis=1)[:, -1] if terms.size else np.zeros(len(terms))  # np.sum has an order of its own


def select(values: Array, ids: Array, k: int, metric: str) -> Found:
    """The nearest k in each row, or all of a shorter row. Ties go to the lower id, and id -1 goes last."""
    order = np.lexsort((ids, values if metric == "l2" else -values, ids == -1), axis=1)[:, :k]
    values, ids = np.take_along_axis(values, order, 1), np.take_along_axis(ids, order, 1)
    values[ids == -1] = padding(metric, values.dtype)
    return values, ids


def merge(found: list[Found], k: int, metric: str) -> Found:
    values, ids = (np.concatenate(arrays, axis=1) for arrays in zip(*found, strict=True))
    return select(values, ids, k, metric)


def rerank(queries: Array, database: Array, candidates: Array, k: int, metric: str) -> Found:
    """The nearest k of each query's candidate rows, of which -1 is none."""
    values = np.zeros(candidates.shape, distance_type(queries.dtype, database.dtype))
    query, place = np.nonzero(candidates >= 0)
    for pairs in chunk_slices(len(query), max(1, SUMMED_VALUES // max(1, queries.shape[1]))):
        at = query[pairs], place[pairs]
        values[at] = distances(queries[at[0]], database[candidates[at]], metric)
    return select(values, candidates, k, metric)


def nominate(queries: Array, rows: Array, k: int, metric: str) -> Array:
    """Candidates that include each query's nearest k rows, by a matrix product and a bound on its error."""
    dtype = distance_type(queries.dtype, rows.dtype)
    q, x = queries.astype(np.float64), rows.astype(np.float64)
    with np.errstate(all="ignore"):
        if metric == "l2":
            q, x = q - x[0], x - x[0]
        q_square, x_square = np.vecdot(q, q)[:, None], np.vecdot(x, x)
        estimate, error = -q @ x.T, (q_square + x_square) * ((q.shape[1] + 8) * 2.0**-50)
        if metric == "l2":
            estimate = 2 * estimate + q_square + x_square
        elif metric == "cosine":
            estimate /= np.maximum(np.sqrt(q_square) * np.sqrt(x_square), 1e-300)
            error[:] = (q.shape[1] + 8) * 2.0**-50
        upper = estimate + error
        kth = np.partition(upper, k - 1, axis=1)[:, k - 1 : k]
        # Sums a little above the k-th round to it, and those that might overflow must be seen, to be refused.
        bound = np.nextafter(kth.astype(dtype), np.inf).astype(np.float64) + 1e-300
        lower = estimate - error
        too_far = (lower > bound) & (upper < np.finfo(dtype).max)
    query, row = np.nonzero(~too_far)
    counts = np.bincount(query, minlength=len(q))
    candidates = np.full((len(q), counts.max()), -1)
    candidates[np.arange(counts.max()) < counts[:, None]] = row
    return candidates


def search(
    queries: Array, segments: list[Array], k: int, metric: str, max_memory: int | None, progress: bool
) -> Blocks:
    """The nearest k rows of the `segments`, numbered in turn."""
    values, dim = min(TILE_VALUES, scratch_budget(None, max_memory) // BYTES_PER_VALUE), max(1, queries.shape[1])
    tile_queries = max(1, min(len(queries), math.isqrt(values) // 8, values // max(dim, k)))
    tile_rows = max(1, values // max(dim, tile_queries))
    several = len(queries) > tile_queries
    for block in chunk_slices(len(queries), tile_queries, progress=progress and several):
        block_queries, start = prepare(queries[block], metric), 0
        best: Any = None
        for segment in segments:
            for span in chunk_slices(len(segment), tile_rows, progress=progress and not several):
                rows = prepare(segment[span], metric)
                candidates = nominate(block_queries, rows, min(k, len(rows)), metric)
                nearest, ids = rerank(block_queries, rows, candidates, k, metric)
                found = nearest, ids + start + span.start
                best = merge([best, found], k, metric) if best else found
            start += len(segment)
        yield block, best


def pack(rows: Array, metric: str) -> tuple[Array, ...] | None:
    """What `StoredRows` keeps beside a segment's rows, to search them sooner."""
    return None


def nearest(
    queries: Array,
    segments: list[Segment],
    k: int,
    metric: str,
    permitted: RowFilter,
    max_memory: int | None,
    progress: bool,
) -> Blocks:
    """The nearest k permitted rows of the `segments`, numbered in turn. There are at least k rows, and a query."""
    chunks = [segment.rows for segment in segments]
    if not permitted:
        return search(queries, chunks, k, metric, max_memory, progress)
    rows, dtype = np.concatenate(chunks), distance_type(queries.dtype, *(chunk.dtype for chunk in chunks))
    values, ids = np.full((len(queries), k), padding(metric, dtype), dtype), np.full((len(queries), k), -1)
    for members, shared in permitted.filter.groups(len(queries)):
        mask = RowFilter(shared, permitted.ids, permitted.live).mask(len(rows), np)
        if len(numbers := np.flatnonzero(mask)):
            width = min(k, len(numbers))
            for block, found in search(queries[members], [rows[numbers]], width, metric, max_memory, False):
                values[members[block], :width], ids[members[block], :width] = found[0], numbers[found[1]]
    return [(slice(0, len(queries)), (values, ids))]


def within(
    queries: Array,
    segments: list[Segment],
    limit: float,
    metric: str,
    permitted: RowFilter,
    hits: RangeCollector,
    max_memory: int | None,
    progress: bool,
) -> None:
    """Gives `hits` each permitted row whose rounded distance is `limit` or nearer."""
    rows = sum(len(segment.rows) for segment in segments)
    for block, (values, ids) in nearest(queries, segments, rows, metric, permitted, max_memory, progress):
        inside = (ids >= 0) & (values <= limit if metric == "l2" else values >= limit)
        hits.add(np.nonzero(inside)[0] + block.start, values[inside], ids[inside])
