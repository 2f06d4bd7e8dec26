"""Exact neighbours in NumPy. `distances` defines the result; the GPU matches them to the bit."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from warpbook.ops.knn.cpu_scan import RowTerms, Tile, find_terms, nominate
from warpbook.runtime.arrays import Array
from warpbook.runtime.memory import scratch_budget
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.filters import RowFilter
from warpbook.search.merging import merge, select
from warpbook.search.ranges import RangeCollector
from warpbook.search.vectors import (
    Blocks,
    Found,
    NotFiniteError,
    Segment,
    descends,
    distance_type,
    padding,
    prepare,
    require_finite,
)

BYTES_PER_VALUE = 128  # generous for the temporaries that one pair, or one value of a vector, needs
TILE_VALUES = 1 << 21  # larger tiles are no faster
SUMMED_VALUES = 1 << 15  # at a time, so that they stay in cache


def distances(queries: Array, rows: Array, metric: str) -> Array:
    """The distance of each query from the row beside it, summed left to right in float64 and rounded once."""
    if metric == "hamming":
        return np.bitwise_count(queries ^ rows).sum(axis=1).astype(np.float32)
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


def rerank(queries: Array, database: Array, candidates: Array, k: int, metric: str) -> Found:
    """The nearest k of each query's candidate rows, of which -1 is none."""
    values = np.zeros(candidates.shape, distance_type(queries.dtype, database.dtype))
    query, place = np.nonzero(candidates >= 0)
    values[query, place] = _measure(queries, database, query, candidates[query, place], metric)
    return select(values, candidates, k, metric)


def _measure(queries: Array, rows: Array, query: Array, row: Array, metric: str) -> Array:
    """The distances of the pairs that have these numbers."""
    values = np.empty(len(query), distance_type(queries.dtype, rows.dtype))
    for pairs in chunk_slices(len(query), max(1, SUMMED_VALUES // max(1, queries.shape[1]))):
        values[pairs] = distances(queries[query[pairs]], prepare(rows[row[pairs]], metric), metric)
    return values


def pack(rows: Array, metric: str) -> RowTerms | None:
    """What `StoredRows` keeps beside a segment's rows, to search them sooner: 8 bytes for each."""
    return find_terms(rows, metric) if distance_type(rows.dtype) == np.float32 and metric != "hamming" else None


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
    dtype = distance_type(queries.dtype, *(segment.rows.dtype for segment in segments))
    for block, groups in _walk(queries, segments, k, permitted, max_memory, progress):
        shape = block.stop - block.start, k
        values, ids = np.full(shape, padding(metric, dtype), dtype), np.full(shape, -1)
        for members, tiles in groups:
            own, best = prepare(queries[block][members], metric), (values[members], ids[members])
            for tile in tiles:
                best = _improve(best, own, tile, metric)
            values[members], ids[members] = best
        yield block, (values, ids)


def _improve(best: Found, queries: Array, tile: Tile, metric: str) -> Found:
    """The nearest k of those in `best` and those in a later tile."""
    (values, ids), k = best, best[1].shape[1]
    ceilings = np.where(ids[:, -1] == -1, np.inf, _cost(values[:, -1].astype(np.float64), metric))
    query, row = nominate(queries, tile, metric, ceilings, k)
    if not len(query):
        return best
    counts = np.bincount(query, minlength=len(queries))
    filled = np.arange(counts.max()) < counts[:, None]
    new_values, new_ids = np.zeros(filled.shape, values.dtype), np.full(filled.shape, -1)
    new_values[filled], new_ids[filled] = _measure(queries, tile.rows, query, row, metric), row + tile.start
    return merge([best, (new_values, new_ids)], k, metric)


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
    ceiling = _cost(limit, metric)
    for block, groups in _walk(queries, segments, 1, permitted, max_memory, progress):
        for members, tiles in groups:
            own = prepare(queries[block][members], metric)
            for tile in tiles:
                query, row = nominate(own, tile, metric, np.full(len(own), ceiling), None)
                values = _measure(own, tile.rows, query, row, metric)
                inside = _cost(values, metric) <= ceiling
                hits.add(members[query[inside]] + block.start, values[inside], row[inside] + tile.start)


def _cost(values: Array, metric: str) -> Array:
    return -values if descends(metric) else values


def _walk(
    queries: Array, segments: list[Segment], k: int, permitted: RowFilter, max_memory: int | None, progress: bool
) -> Iterator[tuple[slice, list[tuple[Array, Iterator[Tile]]]]]:
    """Blocks of queries. In each, those that have the same filter, as positions in the block, and their tiles."""
    budget, dim = scratch_budget(None, max_memory) // BYTES_PER_VALUE, max(1, queries.shape[1])
    values = min(TILE_VALUES, budget)
    # Flat tiles suit selection, which works along a query's scores.
    block_queries = max(1, min(len(queries), math.isqrt(values) // 8, values // max(dim, k)))
    # Rows that were packed ahead are read only once, so they need not stay in cache.
    packed = all(segment.packed for segment in segments)
    tile_rows = max(1, min(values // block_queries, (budget if packed else values) // dim))
    several = len(queries) > block_queries or bool(permitted.filter.per_query)
    for block in chunk_slices(len(queries), block_queries, progress=progress and several):
        require_finite(queries, "queries", np.arange(block.start, block.stop))  # a filter may leave them no row
        groups = []
        for members, shared in permitted.filter.of(block).groups(block.stop - block.start):
            tiles = _tiles(segments, tile_rows, replace(permitted, filter=shared), progress and not several)
            groups.append((np.array(members), tiles))
        yield block, groups


def _tiles(segments: list[Segment], tile_rows: int, permitted: RowFilter, progress: bool) -> Iterator[Tile]:
    """Those that have a permitted row."""
    start = 0
    for rows, terms in segments:
        for span in chunk_slices(len(rows), tile_rows, progress=progress):
            mask = permitted.mask(slice(start + span.start, start + span.stop), np)
            positions = None if mask is None or mask.all() else np.flatnonzero(mask)
            if positions is None or len(positions):
                yield Tile(start + span.start, rows[span], terms and terms.of(span), positions)
        start += len(rows)
