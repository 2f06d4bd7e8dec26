"""Exact neighbours on the GPU: cuts a search into tiles, takes each by the best path, and merges their results."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from warpbook.ops.knn import exact, filtered, plan
from warpbook.ops.knn.exact import merge, rerank, select
from warpbook.ops.knn.vectors import Found, distance_type, needs_preparing, prepare
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.devices import Card
from warpbook.runtime.streaming import upload, upload_chunks

__all__ = ["Segment", "fallback_share", "merge", "rerank", "search", "search_blocks", "search_segments", "select"]


class Segment(NamedTuple):
    """Consecutive database rows on the GPU, with their tiles if they may be filtered."""

    rows: Array
    packed: filtered.Packed | None


def search(card: Card, queries: Array, database: Array, k: int, metric: str, budget: int) -> Found:
    """The nearest min(k, len(database)) rows, for inputs that are not empty."""
    blocks = search_blocks(card, queries, database, min(k, len(database)), metric, budget)
    return exact.join([found for _, found in blocks])


def search_blocks(
    card: Card, queries: Array, database: Array, k: int, metric: str, budget: int, *, progress: bool = False
) -> Iterator[tuple[slice, Found]]:
    """The nearest k rows, for one block of queries after another. Either input may lie on the host."""
    (rows, dim), dtype = database.shape, distance_type(queries.dtype, database.dtype)
    # Each value of a column-major row costs a memory transaction of its own. Past a point, a copy is cheaper.
    measured = len(queries) * (2 * k + 160)
    copy = is_cupy(database) and exact.layout(database) == "COLUMNS" and 8 * measured > rows
    row_pack = plan.packed_bytes(dim) + copy * (dim + 3) * max(4, database.itemsize)
    copies = _copy_bytes(queries, metric, 1), _copy_bytes(database, metric, 2)
    tiles = plan.plan_tiles(card, len(queries), rows, dim, k, budget, *copies, row_pack)

    def ready(chunk: Array) -> Segment:
        chunk = prepare(chunk, metric)
        return Segment(chunk, filtered.pack(card, chunk, metric, dtype, copy=copy) if tiles.filtered else None)

    def segments(progress: bool) -> Iterable[Segment]:
        if is_cupy(database):
            return (ready(chunk) for _, chunk in exact.spans(database, tiles.rows, progress=progress))
        return (ready(chunk) for _, chunk in upload_chunks(database, tiles.rows, progress=progress))

    if tiles.rows == rows and (tiles.queries < len(queries) or not progress):  # every block can share one segment
        whole = [ready(database if is_cupy(database) else next(upload_chunks(database, rows))[1])]
        return _search_tiles(card, queries, lambda _: whole, k, metric, tiles, progress)
    return _search_tiles(card, queries, segments, k, metric, tiles, progress)


def search_segments(
    card: Card, queries: Array, segments: list[Segment], k: int, metric: str, budget: int, *, progress: bool = False
) -> Iterator[tuple[slice, Found]]:
    """The same, for rows that are already packed."""
    rows, query_copy = max(len(segment.rows) for segment in segments), _copy_bytes(queries, metric, 1)
    tiles = plan.plan_tiles(card, len(queries), rows, queries.shape[1], k, budget, query_copy, 0, 0)
    return _search_tiles(card, queries, lambda _: segments, k, metric, tiles, progress, rows_show_progress=False)


def fallback_share(card: Card, queries: Array, database: Array, k: int, metric: str) -> float:
    """The share of queries that filtering cannot answer, with the GPU arrays taken as one tile."""
    queries, database = prepare(queries, metric), prepare(database, metric)
    packed = filtered.pack(card, database, metric, distance_type(queries.dtype, database.dtype))
    return len(filtered.search(card, queries, packed, k, metric)[1]) / len(queries)


def _copy_bytes(vectors: Array, metric: str, buffers: int) -> int:
    uploaded = 0 if is_cupy(vectors) else buffers * vectors.itemsize
    return int(vectors.shape[1] * (uploaded + 16 * needs_preparing(vectors.dtype, metric)))


def _search_tiles(
    card: Card,
    queries: Array,
    segments: Callable[[bool], Iterable[Segment]],
    k: int,
    metric: str,
    tiles: plan.Tiles,
    progress: bool,
    rows_show_progress: bool = True,
) -> Iterator[tuple[slice, Found]]:
    by_rows = rows_show_progress and tiles.queries == len(queries)
    for first, block in exact.spans(queries, tiles.queries, progress=progress and not by_rows):
        block_queries = prepare(block if is_cupy(block) else upload(block), metric)
        best: Any = None
        start = 0
        for segment in segments(progress and by_rows):
            found = _search_tile(card, block_queries, segment, min(k, len(segment.rows)), metric, tiles)
            best = exact.extend(card, best, found, start, k, metric)
            start += len(segment.rows)
            del segment, found  # before the next are allocated
        yield slice(first, first + len(block)), best


def _search_tile(card: Card, queries: Array, segment: Segment, k: int, metric: str, tiles: plan.Tiles) -> Found:
    rows, packed = segment
    if packed is None or not (tiles.filtered and plan.worth_filtering(card, len(queries), len(rows), rows.shape[1], k)):
        return exact.search(card, queries, rows, k, metric, tiles.spare)
    (distances, ids), unanswered = filtered.search(card, queries, packed, k, metric)
    if len(unanswered):
        unanswered = unanswered.astype(np.int64)
        again = queries[unanswered]
        distances[unanswered], ids[unanswered] = exact.search(card, again, rows, k, metric, tiles.spare - again.nbytes)
    return distances, ids
