"""Launches one scan: packs the queries, bounds each by a sample, and nominates the rows within its bound."""

import math
from typing import Any, NamedTuple

import numpy as np

from warpbook.ops.knn import packing, plan
from warpbook.ops.knn.packing import PACKED_PER_BLOCK, Packed
from warpbook.ops.knn.request import QueryBlock
from warpbook.ops.knn.structs import KERNELS, QUERY_TILE, SLOT, STATUS, ScanState
from warpbook.runtime.arrays import Array
from warpbook.runtime.kernels import TILE_ROWS, c_type, ceil_div, compile_ahead, kernel
from warpbook.runtime.matrix import layout, matrix
from warpbook.runtime.streaming import upload
from warpbook.runtime.workspace import alarm_raised
from warpbook.search.vectors import NotFiniteError, distance_type, padding

SCAN, SCAN_UNPACKED, BOUNDS = KERNELS / "scan.cu", KERNELS / "scan_unpacked.cu", KERNELS / "bounds.cu"
BOUNDED_PER_BLOCK = 4  # queries, with a warp each
NO_DOUBTS = np.empty(0, SLOT)


class Candidates(NamedTuple):
    """What a scan has been launched to find. It lies in the block's workspace, until the next."""

    state: ScanState
    packed: Packed
    memory: Array
    offsets: plan.Offsets

    def counts(self) -> Array:
        """Waits for the count of each slot. One above the capacity says only that there were more."""
        return self._download(self.offsets.counts, self.state.slot_count, np.dtype(np.int32))

    def status(self) -> Any:
        """Waits for a collector, and gives its `Status`."""
        return self._download(self.offsets.status, 1, STATUS)[0]

    def doubts(self) -> Array:
        """Waits for a collector, and gives the slots that it left in doubt, in order."""
        if not alarm_raised():
            return NO_DOUBTS
        if (status := self.status())["not_finite"]:
            raise NotFiniteError
        slots = self._download(self.offsets.doubts, int(status["doubts"]), SLOT)
        return slots.take(np.lexsort((slots["query"], slots["part"])))  # indexing copies structs field by field

    def _download(self, offset: int, count: int, dtype: np.dtype[Any]) -> Array:
        return self.memory[offset : offset + count * dtype.itemsize].get().view(dtype)


def nominate(
    block: QueryBlock,
    packed: Packed,
    sample: plan.Sample,
    capacity: int,
    slots: Array | None = None,
    limit: float = math.inf,
    marks: Array | None = None,
) -> Candidates:
    """Scans for these `slots`, sorted by part, or else for every query within the one `limit`.

    With `marks` it sets bits there, a row of them for each slot's `anchor`, in place of listing candidates.
    """
    card, queries = block.card, block.queries
    count, rows = len(queries if slots is None else slots), max(packed.part_rows)
    tiles_along = plan.k_tiles(queries.shape[1], packed.value_bytes)
    query_tiles = _query_tiles(slots) if slots is not None and len(packed.part_rows) > 1 else None
    scan = plan.plan_scan(card, query_tiles is None and count > TILE_ROWS, tiles_along)
    blocks = ceil_div(count, scan.groups * TILE_ROWS) if query_tiles is None else len(query_tiles)
    # Parts differ in size, so plan for fewer blocks than there are: shorter spans even out their ends.
    planned = blocks if query_tiles is None else ceil_div(blocks, 4)
    stored = packing.stored_type(packed.value_bytes, block.metric)
    if packed.struct.tiles is None:
        sample_spans, spans = plan.unpacked_spans(card, rows, sample, capacity)
        source, kind = SCAN_UNPACKED, f"{c_type(packed.rows.dtype)}, {block.metric.upper()}"
        sampler, full = f"scan_unpacked<{kind}, true>", f"scan_unpacked<{kind}, false>"
        shared = [plan.unpacked_shared_bytes(queries.shape[1], samples) for samples in (True, False)]
    else:
        sample_spans = plan.sample_spans(card, planned, rows, sample, capacity)
        spans = plan.scan_spans(card, planned, ceil_div(rows, TILE_ROWS), 1, card.sm_count)
        source, kind, shared = SCAN, f"{stored}, {scan.groups}, {scan.resident}", [card.max_shared] * 2
        sampler, full = f"scan<Sampler, {kind}>", f"scan<{'Nominator' if marks is None else 'Marker'}, {kind}>"

    offsets = plan.plan_offsets(count, blocks * scan.groups, tiles_along, count * capacity)
    memory = block.workspace.empty((offsets.nbytes,), np.uint8, "pairs")
    at, dtype = memory.data.ptr, distance_type(queries.dtype, packed.rows.dtype)
    state = ScanState(
        packed=packed.struct,
        queries=matrix(queries),
        largest=padding("l2", dtype),
        slots=None if slots is None else upload(slots),
        query_tiles=None if query_tiles is None else upload(query_tiles),
        slot_count=count,
        limit=limit,
        halvings=sample.halvings,
        rank=sample.rank,
        sample_spans=sample_spans,
        slack_share=sample.slack_share,
        spans=spans,
        capacity=capacity if marks is None else marks.shape[1],
        packed_queries=at + offsets.packed_queries,
        terms=at + offsets.terms,
        thresholds=at + offsets.thresholds,
        counts=at + offsets.counts,
        firsts=at + offsets.firsts,
        candidates=at + offsets.candidates if marks is None else marks,
        doubts=at + offsets.doubts,
        status=at + offsets.status,
        alarm=block.workspace.alarm(),
    )

    pack = f"pack_queries<{c_type(queries.dtype)}, {layout(queries)}, {block.metric.upper()}, {stored}>"
    if block.metric == "hamming":
        pack = f"pack_bit_queries<{layout(queries)}>"
    bounds = f"choose_bounds<{c_type(dtype)}, {stored}, {plan.scores_per_lane(sample.rank)}>"
    steps = [
        (packing.SOURCE, pack, blocks * scan.groups * TILE_ROWS // PACKED_PER_BLOCK, 0),
        *([(source, sampler, blocks * sample_spans, shared[0])] if sample.rank else []),
        (BOUNDS, bounds, ceil_div(count, BOUNDED_PER_BLOCK), 0),
        (source, full, blocks * spans, shared[1]),
    ]
    compile_ahead(card, *(step[:2] for step in steps))
    for file, name, grid, shared_bytes in steps:
        block.workspace.launch(kernel(card, file, name), grid, state, shared=shared_bytes)
    return Candidates(state, packed, memory, offsets)


def _query_tiles(slots: Array) -> Array:
    """Cuts each part's slots into tiles of their own."""
    parts = slots["part"]
    firsts = np.flatnonzero((np.arange(len(parts)) - parts.searchsorted(parts)) % TILE_ROWS == 0)
    tiles = np.empty(len(firsts), QUERY_TILE)
    tiles["part"], tiles["first_slot"], tiles["slots"] = parts[firsts], firsts, np.diff(firsts, append=len(parts))
    return tiles
