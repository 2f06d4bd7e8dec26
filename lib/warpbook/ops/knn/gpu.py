"""Exact searches on the GPU: cuts one into tiles of queries and rows, and takes each by the best path."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from warpbook.ops.knn import exact, packing, plan, scanning
from warpbook.ops.knn.collectors import BestK, Collector, Hits, InRange
from warpbook.ops.knn.exact import Scratch
from warpbook.ops.knn.nominating import Job
from warpbook.ops.knn.packing import Packed
from warpbook.ops.knn.structs import BIAS_BYTES
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import ceil_div
from warpbook.runtime.lazy import cp
from warpbook.runtime.matrix import layout
from warpbook.runtime.memory import scratch_budget
from warpbook.runtime.streaming import stream_rows, upload
from warpbook.search.vectors import (
    PREPARING_BYTES,
    Blocks,
    Found,
    Segment,
    distance_type,
    needs_preparing,
    padding,
    prepare,
)

TYPICAL_QUERIES, TYPICAL_K = 4096, 10  # for choosing how to pack rows before any search is known
MIN_COUNTED_QUERIES = 128  # fewer queries take no longer than reading packed rows does, so those are only masked


class Request(NamedTuple):
    """The queries, and a single segment that is not packed, may lie on the host."""

    card: Card
    queries: Array
    segments: list[Segment]
    metric: str
    mask: Array | None = None  # a boolean for each row, on the GPU
    max_memory: int | None = None
    progress: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return distance_type(self.queries.dtype, *{segment.rows.dtype for segment in self.segments})


class Chunk(NamedTuple):
    start: int  # the number of its first row
    rows: Array
    numbers: Array | None  # of the permitted ones, unless that is all or `packed` has them masked
    packed: Packed | None


def pack(card: Card, rows: Array, metric: str) -> Packed | None:
    """What `StoredRows` keeps beside a segment's rows."""
    if not plan.can_scan(len(rows), rows.shape[1], 0):
        return None
    value_bytes = 2
    if plan.worth_trying_int8(TYPICAL_QUERIES, *rows.shape):
        value_bytes = scanning.choose_value_bytes(card, rows, rows, len(rows), TYPICAL_K, metric, plan.SMALL_BYTES)
    return packing.pack(card, prepare(rows, metric), metric, distance_type(rows.dtype), value_bytes, Scratch())


def search(
    card: Card, queries: Array, database: Array, k: int, metric: str, max_memory: int | None, progress: bool
) -> Blocks:
    """The nearest k of at least k rows. Either input may lie on the host."""
    return nearest(Request(card, queries, [Segment(database)], metric, None, max_memory, progress), k)


def nearest(request: Request, k: int) -> Blocks:
    """Each query's nearest k rows, padded to k."""
    card, dtype = request.card, request.dtype
    for block, job, chunks in _tiles(request, k):
        best: Found | None = None
        for chunk in chunks:
            collector = BestK(job, min(k, len(chunk.rows if chunk.numbers is None else chunk.numbers)), dtype)
            _search_chunk(job, chunk, collector)
            if collector.found is not None:
                best = exact.extend(card, best, collector.found, chunk.start, k, request.metric)
            del chunk  # lets go of the upload buffers before the next block takes its own
        yield block, _padded(job, best, k, dtype)


def within(request: Request, limit: float, hits: Hits) -> None:
    """Gives `hits` each pair whose rounded distance is `limit` or nearer."""
    for block, job, chunks in _tiles(request, 0):
        for chunk in chunks:

            def take(queries: Array, distances: Array, rows: Array, at: Any = (block.start, chunk.start)) -> None:
                hits(queries + at[0], distances, rows + at[1])

            _search_chunk(job, chunk, InRange(job, limit, request.dtype, take))
            del chunk


def fallback_share(card: Card, queries: Array, database: Array, k: int, metric: str) -> float:
    """The share of queries that a first scan leaves in doubt, or NaN if none can run. Both arrays are on the GPU."""
    if not plan.can_scan(len(database), database.shape[1], k):
        return float("nan")
    queries, database, budget = prepare(queries, metric), prepare(database, metric), 1 << 40
    job, dtype = Job(card, queries, metric, budget, 0, Scratch()), distance_type(queries.dtype, database.dtype)
    value_bytes = _value_bytes(Request(card, queries, [], metric), database, len(database), k, budget)
    packed = packing.pack(card, database, metric, dtype, value_bytes, job.scratch)
    return len(scanning.first_scan(job, packed, BestK(job, k, dtype))) / len(queries)


def _search_chunk(job: Job, chunk: Chunk, collector: Collector) -> None:
    packed, numbers = chunk.packed, chunk.numbers
    if packed and plan.worth_scanning(job.card, len(job.queries), *packed.shape, collector.k, packed=True):
        scanning.search(job, packed, collector)
        return
    if packed and packed.mask is not None:
        numbers = cp.flatnonzero(packed.mask)
    if numbers is None or len(numbers):
        collector.take_all(chunk.rows, numbers, None)


def _padded(job: Job, found: Found | None, k: int, dtype: np.dtype[Any]) -> Found:
    if found is not None and found[1].shape[1] == k:
        return found
    shape = len(job.queries), k
    distances, ids = cp.full(shape, padding(job.metric, dtype), dtype), cp.full(shape, -1, np.int64)
    if found is not None:
        distances[:, : found[1].shape[1]], ids[:, : found[1].shape[1]] = found
    return distances, ids


def _tiles(request: Request, k: int) -> Iterator[tuple[slice, Job, Iterable[Chunk]]]:
    """Each block of queries, with the chunks of rows to search for it."""
    card, queries, segments, metric = request[:4]
    if small := _small_plan(request, k):
        chunks: Any = _stored_chunks(request, small, k)
        yield slice(0, len(queries)), Job(card, queries, metric, *small[3:], Scratch()), chunks
        return

    budget, dim, query_copy = _budget(card, request.max_memory, k), queries.shape[1], _copy_bytes(queries, metric, 1)
    longest = max(len(segment.rows) for segment in segments)
    if len(segments) > 1 or segments[0].packed:
        budget -= 0 if request.mask is None else min(budget // 2, 2 * BIAS_BYTES * len(request.mask))
        tiles = plan.plan_tiles(card, len(queries), longest, dim, k, budget, query_copy, 0, 0)
        chunks, one_chunk = (lambda: _stored_chunks(request, tiles, k)), False
    else:
        tiles, chunks = _plan_stream(request, k, budget, query_copy)
        one_chunk = tiles.rows == longest
    bar = request.progress and (tiles.queries < len(queries) or len(segments) > 1 or bool(segments[0].packed))
    shared = list(chunks()) if one_chunk else None  # the only chunk is readied once, for every block
    scratch = Scratch()
    for first, block in exact.spans(queries, tiles.queries, progress=bar):
        block = prepare(block if is_cupy(block) else upload(block), metric)
        job = Job(card, block, metric, tiles.pair_bytes, tiles.spare_bytes, scratch)
        yield slice(first, first + len(block)), job, chunks() if shared is None else shared


def _small_plan(request: Request, k: int) -> plan.Tiles | None:
    """One tile, for a search so short that planning, and asking the driver for its free memory, would be felt."""
    card, queries, segments, metric = request[:4]
    if (
        request.max_memory is not None
        or request.progress
        or not is_cupy(queries)
        or needs_preparing(queries.dtype, metric)
    ):
        return None
    for rows, packed in segments:
        if not is_cupy(rows) or needs_preparing(rows.dtype, metric):
            return None
        if not plan.is_small(card, len(queries), *rows.shape, k, packed is not None):
            return None
    return plan.Tiles(len(queries), plan.MAX_TILE_ROWS, True, plan.SMALL_BYTES, plan.SMALL_SPARE_BYTES)


def _stored_chunks(request: Request, tiles: plan.Tiles, k: int) -> Iterator[Chunk]:
    """Whole segments, with the tiles that they have."""
    start = 0
    for rows, packed in request.segments:
        mask, numbers = None if request.mask is None else request.mask[start : start + len(rows)], None
        rows = packed.rows if packed else prepare(rows, request.metric)
        packed = packed if tiles.scans else None
        if mask is not None and packed and not _repacks(request, tiles, packed, mask):
            packed = packing.masked(request.card, packed, mask)
        elif mask is not None:
            numbers = cp.flatnonzero(mask)
            packed = packed and _pack_chunk(request, tiles, rows, numbers, k, 2, Scratch())
        yield Chunk(start, rows, numbers, packed)
        start += len(rows)


def _repacks(request: Request, tiles: plan.Tiles, packed: Packed, mask: Array) -> bool:
    if tiles.queries < MIN_COUNTED_QUERIES:
        return False
    permitted = int(cp.count_nonzero(mask))
    fits = permitted * plan.packed_bytes(packed.rows.shape[1]) <= tiles.spare_bytes // 2
    return fits and plan.worth_repacking(tiles.queries, len(mask), permitted * 2 // packed.value_bytes)


def _plan_stream(request: Request, k: int, budget: int, query_copy: int) -> tuple[plan.Tiles, Any]:
    """For a database that is not packed: the tiles, and a function that gives its chunks, each packed as it comes."""
    card, queries, ((database, _),), metric, mask = request[:5]
    rows, dim = database.shape
    permitted = rows if mask is None else int(cp.count_nonzero(mask))
    value_bytes = _value_bytes(request, database, permitted, k, budget)
    # Each value of a column-major row costs a memory transaction of its own. Past a point, a copy is cheaper.
    copy = is_cupy(database) and layout(database) == "COLUMNS" and 8 * len(queries) * (2 * k + 32) > rows
    row_pack = plan.packed_bytes(dim, value_bytes) + copy * (dim + 3) * max(4, database.itemsize)
    row_copy = _copy_bytes(database, metric, 2) + (0 if mask is None else 16)
    plan_with = partial(plan.plan_tiles, card, len(queries), rows, dim, k, budget, query_copy, row_copy)
    # Only permitted rows are packed. But they may all lie in one chunk, so that counts only if there is no other.
    tiles = plan_with(row_pack if copy else ceil_div(row_pack * max(permitted, 1), rows))
    tiles = tiles if tiles.rows == rows else plan_with(row_pack)
    scratch, bar = Scratch(), request.progress and tiles.queries == len(queries)

    def chunks() -> Iterator[Chunk]:
        for span, chunk, _ in stream_rows(card, database, tiles.rows, progress=bar):
            chunk, numbers = prepare(chunk, metric), None if mask is None else cp.flatnonzero(mask[span])
            packed = _pack_chunk(request, tiles, chunk, numbers, k, value_bytes, scratch, copy)
            yield Chunk(span.start, packed.rows if packed else chunk, numbers, packed)

    return tiles, chunks


def _pack_chunk(
    request: Request,
    tiles: plan.Tiles,
    rows: Array,
    numbers: Array | None,
    k: int,
    value_bytes: int,
    scratch: Scratch,
    copy: bool = False,
) -> Packed | None:
    count = len(rows if numbers is None else numbers)
    if not (tiles.scans and plan.worth_scanning(request.card, tiles.queries, count, rows.shape[1], k)):
        return None
    return packing.pack(request.card, rows, request.metric, request.dtype, value_bytes, scratch, numbers, copy=copy)


def _value_bytes(request: Request, database: Array, rows: int, k: int, budget: int) -> int:
    if not plan.worth_trying_int8(len(request.queries), rows, database.shape[1]):
        return 2
    return scanning.choose_value_bytes(
        request.card, request.queries, database, rows, k or TYPICAL_K, request.metric, budget
    )


def _budget(card: Card, max_memory: int | None, k: int) -> int:
    """The default grows for a k in the millions, which must have room for one query's lists."""
    return max(scratch_budget(card, None), 1024 * k) if max_memory is None else scratch_budget(card, max_memory)


def _copy_bytes(vectors: Array, metric: str, buffers: int) -> int:
    """The GPU memory that uploading and preparing takes, for each vector."""
    uploaded = 0 if is_cupy(vectors) else buffers * vectors.itemsize
    return int(vectors.shape[1] * (uploaded + PREPARING_BYTES * needs_preparing(vectors.dtype, metric)))
