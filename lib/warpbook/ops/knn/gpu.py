"""Exact neighbours on the GPU: cuts a search into tiles, takes each by the best path, and merges their results."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from warpbook.ops.knn import exact, plan
from warpbook.ops.knn import nominating as filtered
from warpbook.ops.knn.exact import Scratch
from warpbook.ops.knn.filters import RowFilter
from warpbook.ops.knn.ranges import RangeCollector
from warpbook.ops.knn.vectors import PREPARING_BYTES, Blocks, Found, distance_type, needs_preparing, padding, prepare
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.devices import Card
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import scratch_budget
from warpbook.runtime.streaming import chunk_slices, upload, upload_chunks

Segment: TypeAlias = tuple[Array, filtered.Packed | None]  # consecutive rows on the GPU, and their tiles if any


def search(
    card: Card, queries: Array, database: Array, k: int, metric: str, max_memory: int | None, progress: bool
) -> Blocks:
    """The nearest k rows. Either input may lie on the host."""
    if max_memory is None and not progress and _is_small(card, queries, database, k, metric):
        return [(slice(None), exact.search(card, queries, database, k, metric, plan.SMALL_BYTES, Scratch()))]

    (rows, dim), budget = database.shape, _budget(card, max_memory, k)
    # Each value of a column-major row costs a memory transaction of its own. Past a point, a copy is cheaper.
    nominees = len(queries) * (2 * k + 160)
    copy = is_cupy(database) and exact.layout(database) == "COLUMNS" and 8 * nominees > rows
    row_pack = plan.packed_bytes(dim) + copy * (dim + 3) * max(4, database.itemsize)
    query_copy, row_copy = _copy_bytes(queries, metric, buffers=1), _copy_bytes(database, metric, buffers=2)
    tiles = plan.plan_tiles(card, len(queries), rows, dim, k, budget, query_copy, row_copy, row_pack)
    one_block, scratch = tiles.queries == len(queries), Scratch()

    def segments() -> Iterator[Segment]:
        chunks = exact.spans if is_cupy(database) else upload_chunks
        for _, chunk in chunks(database, tiles.rows, progress=progress and one_block):
            chunk = prepare(chunk, metric)
            if tiles.filtered:
                packed = filtered.pack(
                    card, chunk, metric, distance_type(queries.dtype, chunk.dtype), scratch, copy=copy
                )
                yield packed.rows, packed
            else:
                yield chunk, None

    shared = list(segments()) if tiles.rows == rows else None  # the only segment is readied once, for every block
    return _search_tiles(card, queries, lambda: shared or segments(), k, metric, tiles, progress and not one_block)


def search_segments(
    card: Card, queries: Array, segments: list[Segment], k: int, metric: str, max_memory: int | None, progress: bool
) -> Blocks:
    """The same, for rows that are already packed."""
    if len(segments) == 1 and max_memory is None and _is_small(card, queries, segments[0][0], k, metric):
        return search(card, queries, segments[0][0], k, metric, max_memory, progress)
    rows, budget = max(len(rows) for rows, _ in segments), _budget(card, max_memory, k)
    query_copy = _copy_bytes(queries, metric, buffers=1)
    tiles = plan.plan_tiles(card, len(queries), rows, queries.shape[1], k, budget, query_copy, 0, 0)
    return _search_tiles(card, queries, lambda: segments, k, metric, tiles, progress)


def fallback_share(card: Card, queries: Array, database: Array, k: int, metric: str) -> float:
    """The share of queries that filtering cannot answer, with the GPU arrays taken as one tile."""
    queries, database, scratch = prepare(queries, metric), prepare(database, metric), Scratch()
    packed = filtered.pack(card, database, metric, distance_type(queries.dtype, database.dtype), scratch)
    _, unanswered = filtered.search(card, queries, packed, k, metric, scratch)
    return len(unanswered) / len(queries)


def _is_small(card: Card, queries: Array, rows: Array, k: int, metric: str) -> bool:
    """Whether one direct tile will do. Planning, and asking the driver for its free memory, would be felt."""
    in_place = all(is_cupy(vectors) and not needs_preparing(vectors.dtype, metric) for vectors in (queries, rows))
    return in_place and plan.is_small(card, len(queries), len(rows), rows.shape[1], k)


def _budget(card: Card, max_memory: int | None, k: int) -> int:
    """The default grows for a k in the millions, which must have room for one query's lists."""
    return max(scratch_budget(card, None), 1024 * k) if max_memory is None else scratch_budget(card, max_memory)


def _copy_bytes(vectors: Array, metric: str, *, buffers: int) -> int:
    """The GPU memory that uploading and preparing takes, for each vector."""
    uploaded = 0 if is_cupy(vectors) else buffers * vectors.itemsize
    return int(vectors.shape[1] * (uploaded + PREPARING_BYTES * needs_preparing(vectors.dtype, metric)))


def _search_tiles(
    card: Card,
    queries: Array,
    segments: Callable[[], Iterable[Segment]],
    k: int,
    metric: str,
    tiles: plan.Tiles,
    progress: bool,
) -> Blocks:
    scratch = Scratch()
    for first, block in exact.spans(queries, tiles.queries, progress=progress):
        block = prepare(block if is_cupy(block) else upload(block), metric)
        best: Any = None
        start = 0
        for rows, packed in segments():
            count = min(k, len(rows))
            if packed and tiles.filtered and plan.worth_filtering(card, len(block), len(rows), rows.shape[1], count):
                found = _filter_or_fall_back(card, block, packed, count, metric, tiles.direct_bytes, scratch)
            else:
                found = exact.search(card, block, rows, count, metric, tiles.direct_bytes, scratch)
            best = exact.extend(card, best, found, start, k, metric)
            start += len(rows)
            del rows, packed  # lets go of the upload buffers before the next block takes its own
        yield slice(first, first + len(block)), best


def _filter_or_fall_back(
    card: Card, queries: Array, packed: filtered.Packed, k: int, metric: str, budget: int, scratch: Scratch
) -> Found:
    (distances, ids), unanswered = filtered.search(card, queries, packed, k, metric, scratch)
    for_copies = budget // 8
    for span in chunk_slices(len(unanswered), max(1, for_copies // (queries.shape[1] * queries.itemsize))):
        again = unanswered[span].astype(np.int64)
        found = exact.search(card, queries[again], packed.rows, k, metric, budget - for_copies, scratch)
        distances[again], ids[again] = found
    return distances, ids


def pack(card: Card, rows: Array, metric: str) -> filtered.Packed | None:
    if len(rows) < plan.MIN_FILTERED_ROWS or rows.shape[1] > plan.MAX_FILTERED_DIM:
        return None
    return filtered.pack(card, prepare(rows, metric), metric, distance_type(rows.dtype), Scratch())


def nearest(
    card: Card,
    queries: Array,
    segments: list[Any],
    k: int,
    metric: str,
    permitted: RowFilter,
    max_memory: int | None,
    progress: bool,
) -> Blocks:
    if not permitted and len(segments) == 1 and segments[0].packed is None:
        return search(card, queries, segments[0].rows, k, metric, max_memory, progress)
    if not permitted:
        ready = [(prepare(rows, metric), packed) for rows, packed in segments]
        return search_segments(card, queries, ready, k, metric, max_memory, progress)
    rows = cp.concatenate([cp.asarray(segment.rows) for segment in segments])
    dtype = distance_type(queries.dtype, rows.dtype)
    values, ids = cp.full((len(queries), k), padding(metric, dtype), dtype), cp.full((len(queries), k), -1)
    for members, shared in permitted.filter.groups(len(queries)):
        mask = RowFilter(shared, permitted.ids, permitted.live).mask(len(rows), cp)
        if len(numbers := cp.flatnonzero(mask)):
            width = min(k, len(numbers))
            for block, found in search(card, queries[members], rows[numbers], width, metric, max_memory, False):
                values[members[block], :width], ids[members[block], :width] = found[0], numbers[found[1]]
    return [(slice(0, len(queries)), (values, ids))]


def within(
    card: Card,
    queries: Array,
    segments: list[Any],
    limit: float,
    metric: str,
    permitted: RowFilter,
    hits: RangeCollector,
    max_memory: int | None,
    progress: bool,
) -> None:
    rows = sum(len(segment.rows) for segment in segments)
    for block, (values, ids) in nearest(card, queries, segments, rows, metric, permitted, max_memory, progress):
        inside = (ids >= 0) & (values <= limit if metric == "l2" else values >= limit)
        hits.add(cp.nonzero(inside)[0] + (block.start or 0), values[inside], ids[inside])
