"""Searches packed rows: a scan for every query, and then ever more thorough steps for those that it leaves in doubt.

1. One scan, with a bold bound from a sample. On ordinary data it settles every query.
2. Queries with too many nominees, which the scan could not tell apart, are scanned again in their neighbourhoods.
3. What is left is scanned with a bound that must hold, and with more room for nominees each time.
4. Only a query that ties with a large share of the rows is measured against them all.
"""

import numpy as np

from warpbook.ops.knn import neighbourhoods, packing, plan
from warpbook.ops.knn.collectors import Collector
from warpbook.ops.knn.exact import Scratch
from warpbook.ops.knn.nominating import Job, Nominees, nominate
from warpbook.ops.knn.packing import Packed
from warpbook.ops.knn.structs import BLANK, LOOSE
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_ROWS, round_up
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import chunk_slices, upload
from warpbook.search.vectors import PREPARING_BYTES, distance_type, prepare


def search(job: Job, packed: Packed, collector: Collector) -> None:
    """Gives the collector every packed row that it wants."""
    if not len(doubts := first_scan(job, packed, collector)):
        return
    (rows,), dim = packed.part_rows, packed.rows.shape[1]
    everything, capacity = slice(0, rows), _first_capacity(job, packed, collector)
    anchors = doubts["anchor"]
    blank, crowded, loose = map(doubts.compress, (anchors == BLANK, anchors >= 0, anchors == LOOSE))
    if len(blank):
        collector.take_zeros(_numbers(packed, everything), blank["query"])
    if len(crowded) and not plan.worth_scanning(job.card, len(crowded), rows, dim, 0):
        collector.take_all(packed.rows, _numbers(packed, everything), crowded["query"])
    elif len(crowded) and (found := neighbourhoods.find(job, packed, crowded, collector.k)):
        for parts, slots, span in found:
            if len(left := _widen(job, parts, collector, slots, capacity)):
                collector.take_all(packed.rows, _numbers(packed, span), left["query"])
            del parts  # before the next span takes its memory
    else:
        loose = doubts.compress(anchors != BLANK)
    if len(left := _widen(job, packed, collector, loose, plan.WIDENING * capacity)):
        collector.take_all(packed.rows, _numbers(packed, everything), left["query"])


def first_scan(job: Job, packed: Packed, collector: Collector) -> Array:
    """Gives the slots that it leaves in doubt."""
    return collector.take_nominees(first_nominees(job, packed, collector))


def first_nominees(job: Job, packed: Packed, collector: Collector) -> Nominees:
    (rows,), dim, capacity = packed.part_rows, packed.rows.shape[1], _first_capacity(job, packed, collector)
    sample = plan.plan_sample(rows, dim, collector.k, capacity, packed.value_bytes) if collector.k else plan.NO_SAMPLE
    return nominate(job, packed, sample, capacity, limit=collector.limit)


def _first_capacity(job: Job, packed: Packed, collector: Collector) -> int:
    queries, dim = job.queries.shape
    wanted = plan.nominee_capacity(queries, packed.part_rows[0], collector.k, packed.value_bytes)
    return min(wanted, plan.capacity_in(job.pair_bytes, queries, dim, collector.k))


def _widen(job: Job, packed: Packed, collector: Collector, slots: Array, capacity: int) -> Array:
    """Scans for the slots with more room each time. Gives those for which measuring every row would be quicker."""
    rows, dim, k = max(packed.part_rows), packed.rows.shape[1], collector.k
    most = min(round_up(rows, TILE_ROWS), plan.capacity_in(job.pair_bytes, 1, dim, k))
    while len(slots):
        capacity = min(capacity, most)
        sample = plan.careful_sample(rows, k, capacity) if k else plan.NO_SAMPLE
        batches = chunk_slices(len(slots), plan.slots_in(job.pair_bytes, dim, capacity, k))
        left = [collector.take_nominees(nominate(job, packed, sample, capacity, slots[some])) for some in batches]
        slots = np.concatenate(left) if len(left) > 1 else left[0]
        if capacity == most or plan.too_many_nominees(job.card, capacity, len(packed.rows)):
            break
        capacity *= plan.WIDENING
    return slots


def _numbers(packed: Packed, span: slice) -> Array:
    """Of the permitted rows among a span of those that were packed."""
    if packed.struct.numbers is not None:
        return packed.struct.numbers[span]
    return cp.arange(span.start, span.stop) if packed.mask is None else cp.flatnonzero(packed.mask[span]) + span.start


def choose_value_bytes(card: Card, queries: Array, database: Array, rows: int, k: int, metric: str, budget: int) -> int:
    """1 if a trial on a sample shows that int8 pays for a search of `rows` of the database, or else 2 for float16."""
    dim = database.shape[1]
    fit = budget // 4 // (dim * PREPARING_BYTES) if not is_cupy(database) else budget // 4 // plan.packed_bytes(dim, 1)
    count = min(max(len(database) // plan.TRIAL_SHARE, plan.MIN_SCANNED_ROWS), plan.MAX_TRIAL_ROWS, len(database), fit)
    capacity = plan.MAX_SPANS * plan.SPAN_NOMINEES
    if count < plan.MIN_SCANNED_ROWS or plan.capacity_in(budget // 2, plan.TRIAL_QUERIES, dim, 0) < capacity:
        return 2
    # The queries start one row on, so that a database that is searched with its own rows does not find them.
    some = (
        queries[len(queries) > 1 :: plan.trial_step(len(queries), plan.TRIAL_QUERIES)][: plan.TRIAL_QUERIES],
        database[:: plan.trial_step(len(database), count)][:count],
    )
    queries, sampled = (prepare(x if is_cupy(x) else upload(x), metric) for x in some)
    job = Job(card, queries, metric, budget // 2, 0, Scratch())
    packed = packing.pack(card, sampled, metric, distance_type(queries.dtype, sampled.dtype), 1, job.scratch)
    sample = plan.Sample(0, plan.TRIAL_RANK, plan.int8_doubt(dim))
    growth = float(np.median(nominate(job, packed, sample, capacity).counts())) / plan.TRIAL_RANK
    return 1 if plan.int8_pays(growth, rows, k) else 2
