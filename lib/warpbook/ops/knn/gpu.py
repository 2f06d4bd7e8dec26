"""Exact searches on the GPU. Each chunk of rows is scanned if that pays, and otherwise measured in full."""

from dataclasses import replace

import numpy as np

from warpbook.ops.knn import gpu_filters, packing, plan, recorded, scanning, trial
from warpbook.ops.knn.chunks import Chunk, cut_up
from warpbook.ops.knn.collectors import BestK, Collector, Hits, InRange
from warpbook.ops.knn.packing import Packed
from warpbook.ops.knn.request import QueryBlock, Request
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.lazy import cp
from warpbook.runtime.workspace import Workspace
from warpbook.search.filters import RowFilter
from warpbook.search.gpu_select import select
from warpbook.search.merging import extend
from warpbook.search.ranges import RangeCollector, are_within
from warpbook.search.vectors import Blocks, Found, Segment, padding, prepare


def pack(card: Card, rows: Array, metric: str) -> Packed | None:
    """What `StoredRows` keeps beside a segment's rows. Bits are packed for each search, since that is only a copy."""
    if metric == "hamming" or not plan.can_scan(len(rows), rows.shape[1], 0):
        return None
    request = Request(card, rows, [Segment(rows)], metric)
    value_bytes = trial.choose_value_bytes(
        request, rows, plan.TYPICAL_QUERIES, len(rows), plan.TYPICAL_K, plan.SMALL_BYTES
    )
    return packing.pack(card, prepare(rows, metric), metric, request.dtype, value_bytes, Workspace())


def nearest(request: Request, k: int, permitted: RowFilter) -> Blocks:
    """Each query's nearest k permitted rows, padded to k."""
    if not permitted and (found := recorded.nearest(request, k)):
        return [(slice(0, len(request.queries)), found)]
    request = gpu_filters.with_mask(request, permitted)
    if not permitted.filter.per_query:
        return _nearest(request, k)
    distances, ids = _missing(request, len(request.queries), k)
    for batch in gpu_filters.batches(request, permitted, k):
        for span, found in _nearest_in_batch(batch, k):
            some, width = batch.members[span], found[1].shape[1]
            distances[some, :width], ids[some, :width] = found
    return [(slice(0, len(ids)), (distances, ids))]


def _nearest_in_batch(batch: gpu_filters.Batch, k: int) -> Blocks:
    _, request, own, longest = batch
    if own.filter.allow is not None:
        yield from gpu_filters.measure_allowed(batch, k)
        return
    for span, found in _nearest(request, min(k + longest, request.rows)):
        if own:
            replace(own, filter=own.filter.of(span)).drop_denied(request.card, found[1])
            found = select(request.card, Workspace(), *found, k, request.metric)
        yield span, found


def _nearest(request: Request, k: int) -> Blocks:
    for span, block, chunks in cut_up(request, k):
        best: Found | None = None
        for chunk in chunks:
            collector = BestK(block, min(k, len(chunk.rows if chunk.numbers is None else chunk.numbers)), request.dtype)
            _search_chunk(block, chunk, collector)
            if collector.found is not None:
                best = extend(best, collector.found, chunk.start, k, request.metric)
            del chunk  # lets go of the upload buffers before the next block takes its own
        if best is None or best[1].shape[1] < k:
            fewer, best = best, _missing(request, len(block.queries), k)
            for padded, found in zip(best, fewer or (), strict=False):
                padded[:, : found.shape[1]] = found
        yield span, best


def _missing(request: Request, queries: int, k: int) -> Found:
    dtype = request.dtype
    return cp.full((queries, k), padding(request.metric, dtype), dtype), cp.full((queries, k), -1, np.int64)


def within(request: Request, limit: float, permitted: RowFilter, ranges: RangeCollector) -> None:
    """Gives `ranges` each permitted pair whose rounded distance is `limit` or nearer."""
    request = gpu_filters.with_mask(request, permitted)
    if not permitted.filter.per_query:
        _within(request, limit, Hits(ranges))
        return
    for batch in gpu_filters.batches(request, permitted, 0):
        if batch.own.filter.allow is None:
            _within(batch.request, limit, Hits(ranges, batch.members, batch.own))
            continue
        for span, (distances, rows) in gpu_filters.measure_allowed(batch, batch.longest):
            inside = (rows >= 0) & are_within(distances, limit, request.metric)
            ranges.add(batch.members[span][cp.nonzero(inside)[0]], distances[inside], rows[inside])


def _within(request: Request, limit: float, hits: Hits) -> None:
    for span, block, chunks in cut_up(request, 0):
        for chunk in chunks:
            here = hits._replace(first_query=span.start, first_row=chunk.start)
            _search_chunk(block, chunk, InRange(block, limit, request.dtype, here))
            del chunk


def _search_chunk(block: QueryBlock, chunk: Chunk, collector: Collector) -> None:
    packed, numbers = chunk.packed, chunk.numbers
    if packed and plan.worth_scanning(block.card, len(block.queries), *packed.shape, collector.k, packed=True):
        scanning.search(block, packed, collector)
        return
    if packed and packed.mask is not None:
        numbers = cp.flatnonzero(packed.mask)
    if numbers is None or len(numbers):
        collector.take_all(chunk.rows, numbers, None)


def fallback_share(card: Card, queries: Array, database: Array, k: int, metric: str) -> float:
    """The share of queries that a first scan leaves in doubt, or NaN if none can run. Both arrays are on the GPU."""
    if not plan.can_scan(len(database), database.shape[1], k):
        return float("nan")
    queries, database, budget = prepare(queries, metric), prepare(database, metric), 1 << 40
    request = Request(card, queries, [Segment(database)], metric)
    block = QueryBlock(card, queries, metric, Workspace(), budget)
    value_bytes = trial.choose_value_bytes(request, database, len(queries), len(database), k, budget)
    packed = packing.pack(card, database, metric, request.dtype, value_bytes, block.workspace)
    best = BestK(block, k, request.dtype)
    return len(best.take_candidates(scanning.first_candidates(block, packed, best))) / len(queries)
