"""Launches one scan: packs the queries, bounds each by a sample, and nominates the rows within its bound."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from warpbook.ops.knn import packing, plan
from warpbook.ops.knn.exact import Scratch
from warpbook.ops.knn.packing import PACKED_PER_BLOCK, STORED, Packed
from warpbook.ops.knn.structs import KERNELS, QUERY_TILE, SLOT, STATUS, Search, download_table
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.flags import host_flag
from warpbook.runtime.kernels import TILE_ROWS, WARP, Kernel, c_type, ceil_div, compile_ahead, kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.matrix import layout, matrix
from warpbook.runtime.streaming import upload_table
from warpbook.search.vectors import NotFiniteError, distance_type, padding

SCAN, BOUNDS = KERNELS / "scan.cu", KERNELS / "bounds.cu"
NO_DOUBTS = np.empty(0, SLOT)


class Job(NamedTuple):
    """A block of queries on the GPU, and the memory that searching a chunk of rows for them may take."""

    card: Card
    queries: Array
    metric: str
    pair_bytes: int
    spare_bytes: int
    scratch: Scratch


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    shared: int = 0


class Nominees(NamedTuple):
    """What a scan has been launched to find. It lies in the job's scratch, until the next."""

    search: Search
    packed: Packed
    memory: Array
    workspace: plan.Workspace
    launches: list[Launch]  # each takes `search`

    def counts(self) -> Array:
        """Waits for the count of each slot. One above the capacity says only that there were more."""
        return download_table(self.memory, self.workspace.counts, self.search.slot_count, np.dtype(np.int32))

    def status(self) -> Any:
        """Waits for a collector, and gives its `Status`."""
        return download_table(self.memory, self.workspace.status, 1, STATUS)[0]

    def doubts(self) -> Array:
        """Waits for a collector, and gives the slots that it left in doubt, in order."""
        cp.cuda.get_current_stream().synchronize()
        if not host_flag.byte[0][0]:
            return NO_DOUBTS
        if (status := self.status())["not_finite"]:
            raise NotFiniteError
        slots = download_table(self.memory, self.workspace.doubts, int(status["doubts"]), SLOT)
        return slots.take(np.lexsort((slots["query"], slots["part"])))  # indexing copies structs field by field


def nominate(
    job: Job,
    packed: Packed,
    sample: plan.Sample,
    capacity: int,
    slots: Array | None = None,
    limit: float = math.inf,
    marks: Array | None = None,
) -> Nominees:
    """Scans for these `slots`, sorted by part, or else for every query within the one `limit`.

    With `marks` it sets bits there, a row of them for each slot's `anchor`, in place of listing nominees.
    """
    card, queries = job.card, job.queries
    count, rows = len(queries if slots is None else slots), max(packed.part_rows)
    tiles_along = plan.k_tiles(queries.shape[1], packed.value_bytes)
    query_tiles = _query_tiles(slots) if slots is not None and len(packed.part_rows) > 1 else None
    scan = plan.plan_scan(card, query_tiles is None and count > TILE_ROWS, tiles_along)
    blocks = ceil_div(count, scan.groups * TILE_ROWS) if query_tiles is None else len(query_tiles)
    # Parts differ in size, so plan for fewer blocks than there are: shorter spans even out their ends.
    planned = blocks if query_tiles is None else ceil_div(blocks, 4)
    sample_spans = plan.sample_spans(card, planned, rows, sample, capacity)
    spans = plan.scan_spans(card, planned, ceil_div(rows, TILE_ROWS), 1, card.sm_count)

    workspace = plan.plan_workspace(count, blocks * scan.groups, tiles_along, count * capacity)
    memory = job.scratch.empty("pairs", (workspace.nbytes,), np.uint8)
    at, dtype = memory.data.ptr, distance_type(queries.dtype, packed.rows.dtype)
    alarm, alarm_address = host_flag.byte
    alarm[0] = False
    search = Search(
        packed=packed.struct,
        queries=matrix(queries),
        largest=padding("l2", dtype),
        slots=None if slots is None else upload_table(slots),
        query_tiles=None if query_tiles is None else upload_table(query_tiles),
        slot_count=count,
        limit=limit,
        halvings=sample.halvings,
        rank=sample.rank,
        sample_spans=sample_spans,
        doubt=sample.doubt,
        spans=spans,
        capacity=capacity if marks is None else marks.shape[1],
        packed_queries=at + workspace.packed_queries,
        terms=at + workspace.terms,
        thresholds=at + workspace.thresholds,
        counts=at + workspace.counts,
        firsts=at + workspace.firsts,
        nominees=at + workspace.nominees if marks is None else marks,
        doubts=at + workspace.doubts,
        status=at + workspace.status,
        alarm=alarm_address,
    )

    kind = queries.dtype, layout(queries), job.metric, dtype, packed.value_bytes
    reader = "Nominator" if marks is None else "Marker"
    pack, sampler, choose_bounds, full = _kernels(
        card, *kind, scan, sample.rank and plan.scores_per_lane(sample.rank), reader
    )
    launches = [
        Launch(pack, blocks * scan.groups * TILE_ROWS // PACKED_PER_BLOCK),
        *([Launch(sampler, blocks * sample_spans, sampler.max_shared)] if sampler else []),
        Launch(choose_bounds, ceil_div(count * WARP, choose_bounds.threads)),
        Launch(full, blocks * spans, full.max_shared),
    ]
    enqueue_all(launches, bytes(search))
    return Nominees(search, packed, memory, workspace, launches)


def enqueue_all(launches: list[Launch], arguments: bytes) -> None:
    stream = cp.cuda.get_current_stream().ptr
    for function, blocks, shared in launches:
        function.enqueue(stream, blocks, arguments, shared)


@lru_cache(maxsize=1024)
def _kernels(
    card: Card,
    query_type: np.dtype[Any],
    query_layout: str,
    metric: str,
    dtype: np.dtype[Any],
    value_bytes: int,
    scan: plan.Scan,
    scores_per_lane: int,
    reader: str,
) -> tuple[Kernel, Kernel | None, Kernel, Kernel]:
    """There is no sampler without `scores_per_lane`."""
    stored = STORED[value_bytes]
    pack = packing.SOURCE, f"pack_queries<{c_type(query_type)}, {query_layout}, {metric.upper()}, {stored}>"
    sampler, full = ((SCAN, f"scan<{name}, {stored}, {scan.groups}, {scan.resident}>") for name in ("Sampler", reader))
    bounds = BOUNDS, f"choose_bounds<{c_type(dtype)}, {stored}, {scores_per_lane or plan.scores_per_lane(1)}>"
    compile_ahead(card, pack, bounds, full, *([sampler] if scores_per_lane else []))
    sampling = kernel(card, *sampler) if scores_per_lane else None
    return kernel(card, *pack), sampling, kernel(card, *bounds), kernel(card, *full)


def _query_tiles(slots: Array) -> Array:
    """Cuts each part's slots into tiles of their own."""
    parts = slots["part"]
    firsts = np.flatnonzero((np.arange(len(parts)) - parts.searchsorted(parts)) % TILE_ROWS == 0)
    tiles = np.empty(len(firsts), QUERY_TILE)
    tiles["part"], tiles["first_slot"], tiles["slots"] = parts[firsts], firsts, np.diff(firsts, append=len(parts))
    return tiles
