"""Searches packed rows: a scan for every query, and then ever more thorough steps for those that it leaves in doubt.

1. One scan, with a bound estimated from a sample. On ordinary data it settles every query.
2. Queries with too many candidates, which the scan could not tell apart, are scanned again in their neighbourhoods.
3. What is left is scanned with a bound that must hold, and with more room for candidates each time.
4. Only a query that ties with a large share of the rows is measured against them all.
"""

import numpy as np

from warpbook.ops.knn import neighbourhoods, plan
from warpbook.ops.knn.collectors import Collector
from warpbook.ops.knn.nominating import Candidates, nominate
from warpbook.ops.knn.packing import Packed
from warpbook.ops.knn.request import QueryBlock
from warpbook.ops.knn.structs import BAD_BOUND, ZERO_QUERY
from warpbook.runtime.arrays import Array
from warpbook.runtime.kernels import TILE_ROWS, round_up
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import chunk_slices


def search(block: QueryBlock, packed: Packed, collector: Collector) -> None:
    """Gives the collector every packed row that it wants."""
    if not len(doubts := collector.take_candidates(first_candidates(block, packed, collector))):
        return
    (rows,), dim = packed.part_rows, packed.rows.shape[1]
    everything, capacity = slice(0, rows), _first_capacity(block, packed, collector)
    anchors = doubts["anchor"]
    zero, crowded, badly_bounded = map(doubts.compress, (anchors == ZERO_QUERY, anchors >= 0, anchors == BAD_BOUND))
    if len(zero):
        collector.take_zeros(_numbers(packed, everything), zero["query"])
    if len(crowded) and not plan.worth_scanning(block.card, len(crowded), rows, dim, 0):
        collector.take_all(packed.rows, _numbers(packed, everything), crowded["query"])
    elif len(crowded) and (found := neighbourhoods.find(block, packed, crowded, collector.k)):
        for parts, slots, span in found:
            if len(left := _rescan(block, parts, collector, slots, capacity)):
                collector.take_all(packed.rows, _numbers(packed, span), left["query"])
            del parts  # before the next span takes its memory
    else:
        badly_bounded = doubts.compress(anchors != ZERO_QUERY)
    if len(left := _rescan(block, packed, collector, badly_bounded, plan.WIDENING * capacity)):
        collector.take_all(packed.rows, _numbers(packed, everything), left["query"])


def first_candidates(block: QueryBlock, packed: Packed, collector: Collector) -> Candidates:
    (rows,), dim, capacity = packed.part_rows, packed.rows.shape[1], _first_capacity(block, packed, collector)
    sample = plan.plan_sample(rows, dim, collector.k, capacity, packed.value_bytes) if collector.k else plan.NO_SAMPLE
    return nominate(block, packed, sample, capacity, limit=collector.limit)


def _first_capacity(block: QueryBlock, packed: Packed, collector: Collector) -> int:
    queries, dim = block.queries.shape
    wanted = plan.candidate_capacity(queries, packed.part_rows[0], collector.k, packed.value_bytes)
    return min(wanted, plan.capacity_in(block.pair_bytes, queries, dim, collector.k))


def _rescan(block: QueryBlock, packed: Packed, collector: Collector, slots: Array, capacity: int) -> Array:
    """Scans for the slots with more room each time. Gives those for which measuring every row would be quicker."""
    rows, dim, k = max(packed.part_rows), packed.rows.shape[1], collector.k
    most = min(round_up(rows, TILE_ROWS), plan.capacity_in(block.pair_bytes, 1, dim, k))
    while len(slots):
        capacity = min(capacity, most)
        sample = plan.safe_sample(rows, k, capacity) if k else plan.NO_SAMPLE
        batches = chunk_slices(len(slots), plan.slots_in(block.pair_bytes, dim, capacity, k))
        left = [collector.take_candidates(nominate(block, packed, sample, capacity, slots[some])) for some in batches]
        slots = np.concatenate(left) if len(left) > 1 else left[0]
        if capacity == most or plan.too_many_candidates(block.card, capacity, len(packed.rows)):
            break
        capacity *= plan.WIDENING
    return slots


def _numbers(packed: Packed, span: slice) -> Array:
    """Of the permitted rows among a span of those that were packed."""
    if packed.struct.numbers is not None:
        return packed.struct.numbers[span]
    return cp.arange(span.start, span.stop) if packed.mask is None else cp.flatnonzero(packed.mask[span]) + span.start
