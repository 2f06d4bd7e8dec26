"""Cuts a search on the GPU into blocks of queries and chunks of rows, which it uploads and packs as they are needed."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from warpbook.ops.knn import packing, plan, trial
from warpbook.ops.knn.packing import Packed
from warpbook.ops.knn.request import QueryBlock, Request
from warpbook.ops.knn.structs import BIAS_BYTES
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.kernels import ceil_div
from warpbook.runtime.lazy import cp
from warpbook.runtime.matrix import layout
from warpbook.runtime.memory import scratch_budget
from warpbook.runtime.streaming import chunk_slices, stream_rows, upload
from warpbook.runtime.workspace import Workspace
from warpbook.search.vectors import PREPARING_BYTES, needs_preparing, prepare

MIN_COUNTED_QUERIES = 128  # fewer queries take no longer than reading packed rows does, so those are only masked


class Chunk(NamedTuple):
    start: int  # the number of its first row
    rows: Array
    numbers: Array | None  # of the permitted ones, unless that is all or `packed` has them masked
    packed: Packed | None


def cut_up(request: Request, k: int) -> Iterator[tuple[slice, QueryBlock, Iterable[Chunk]]]:
    """Each block of queries, after its place among them and before the chunks of rows to search for it."""
    card, queries, segments, metric = request[:4]
    if is_small(request, k):
        tiles = plan.Tiles(len(queries), plan.MAX_TILE_ROWS, True, plan.SMALL_BYTES, plan.SMALL_SPARE_BYTES)
        block = QueryBlock(card, queries, metric, Workspace(), tiles.pair_bytes, tiles.spare_bytes)
        yield slice(0, len(queries)), block, _stored_chunks(request, tiles, k)
        return

    budget, dim, query_copy = (
        scratch_budget(card, request.max_memory),
        queries.shape[1],
        _copy_bytes(queries, metric, 1),
    )
    if request.max_memory is None:
        budget = max(budget, 1024 * k)  # a k in the millions must have room for one query's lists
    longest = max(len(segment.rows) for segment in segments)
    chunks: Callable[[], Iterator[Chunk]]
    if is_stored := any(segment.packed for segment in segments):
        budget -= 0 if request.mask is None else min(budget // 2, 2 * BIAS_BYTES * len(request.mask))
        tiles = plan.plan_tiles(card, len(queries), longest, dim, k, budget, query_copy, 0, 0)
        chunks = partial(_stored_chunks, request, tiles, k)
    else:
        tiles, chunks = _plan_stream(request, k, budget, query_copy)
    only_chunk = (
        list(chunks()) if tiles.rows == request.rows and not is_stored else None
    )  # is readied once, for every block
    workspace, bar = Workspace(), request.progress and (tiles.queries < len(queries) or is_stored)
    for span in chunk_slices(len(queries), tiles.queries, progress=bar):
        vectors = prepare(queries[span] if is_cupy(queries) else upload(queries[span]), metric)
        block = QueryBlock(card, vectors, metric, workspace, tiles.pair_bytes, tiles.spare_bytes)
        yield span, block, only_chunk or chunks()


def is_small(request: Request, k: int, unpacked_scan: bool = False) -> bool:
    """Whether a search is so short that planning, and asking the driver for its free memory, would be felt."""
    card, queries, segments, metric = request[:4]
    if request.max_memory is not None or request.progress or not _is_ready(queries, metric):
        return False
    return all(
        (packed or _is_ready(rows, metric))
        and plan.is_small(card, len(queries), *rows.shape, k, unpacked_scan or packed is not None)
        for rows, packed in segments
    )


def _is_ready(vectors: Array, metric: str) -> bool:
    return is_cupy(vectors) and not needs_preparing(vectors.dtype, metric)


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
            packed = packed and _pack_chunk(request, tiles, rows, numbers, k, 2, Workspace())
        yield Chunk(start, rows, numbers, packed)
        start += len(rows)


def _repacks(request: Request, tiles: plan.Tiles, packed: Packed, mask: Array) -> bool:
    if tiles.queries < MIN_COUNTED_QUERIES:
        return False
    permitted = int(cp.count_nonzero(mask))
    fits = permitted * plan.packed_bytes(packed.rows.shape[1]) <= tiles.spare_bytes // 2
    return fits and plan.worth_repacking(tiles.queries, len(mask), permitted * 2 // packed.value_bytes)


def _plan_stream(
    request: Request, k: int, budget: int, query_copy: int
) -> tuple[plan.Tiles, Callable[[], Iterator[Chunk]]]:
    """For segments that are not packed: the tiles, and a function that gives its chunks, each packed as it comes."""
    card, queries, segments, metric, mask = request[:5]
    database = max((segment.rows for segment in segments), key=len)
    rows, dim = database.shape
    permitted = rows if mask is None else min(rows, int(cp.count_nonzero(mask)))
    value_bytes = trial.choose_value_bytes(request, database, len(queries), permitted, k, budget)
    # Each value of a column-major row costs a memory transaction of its own. Past a point, a copy is cheaper.
    by_column = is_cupy(database) and layout(database) == "COLUMNS" and metric != "hamming"
    copy = by_column and 8 * len(queries) * (2 * k + 32) > rows
    row_pack = plan.packed_bytes(dim, value_bytes) + copy * (dim + 3) * max(4, database.itemsize)
    row_copy = _copy_bytes(database, metric, 2) + (0 if mask is None else 16)
    plan_with = partial(plan.plan_tiles, card, len(queries), rows, dim, k, budget, query_copy, row_copy)
    # Only permitted rows are packed. But they may all lie in one chunk, so that counts only if there is no other.
    tiles = plan_with(row_pack if copy else ceil_div(row_pack * max(permitted, 1), rows))
    tiles = tiles if tiles.rows == rows else plan_with(row_pack)
    workspace, bar = Workspace(), request.progress and tiles.queries == len(queries)

    def chunks() -> Iterator[Chunk]:
        start = 0
        for segment in segments:
            for _, chunk, _ in stream_rows(card, segment.rows, tiles.rows, progress=bar):
                numbers = None if mask is None else cp.flatnonzero(mask[start : start + len(chunk)])
                chunk = prepare(chunk, metric)
                packed = _pack_chunk(request, tiles, chunk, numbers, k, value_bytes, workspace, copy)
                yield Chunk(start, packed.rows if packed else chunk, numbers, packed)
                start += len(chunk)

    return tiles, chunks


def _pack_chunk(
    request: Request,
    tiles: plan.Tiles,
    rows: Array,
    numbers: Array | None,
    k: int,
    value_bytes: int,
    workspace: Workspace,
    copy: bool = False,
) -> Packed | None:
    count = len(rows if numbers is None else numbers)
    if not (tiles.scans and plan.worth_scanning(request.card, tiles.queries, count, rows.shape[1], k)):
        return None
    return packing.pack(request.card, rows, request.metric, request.dtype, value_bytes, workspace, numbers, copy=copy)


def _copy_bytes(vectors: Array, metric: str, buffers: int) -> int:
    """The GPU memory that uploading and preparing takes, for each vector."""
    uploaded = 0 if is_cupy(vectors) else buffers * vectors.itemsize
    return int(vectors.shape[1] * (uploaded + PREPARING_BYTES * needs_preparing(vectors.dtype, metric)))
