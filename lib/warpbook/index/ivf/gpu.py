"""Appending and searching on a GPU: plans, then launches."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from warpbook.index.codecs.quantizer import Quantizer
from warpbook.index.ivf.lists import PAGE, Lists, beside
from warpbook.runtime.arrays import Array, array_module, is_cupy
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_BYTES, TILE_K, c_type, ceil_div, kernel, launch, record, round_up
from warpbook.runtime.streaming import chunk_slices

APPEND, VISITS, TABLES, MULTIPLY, SELECT = (
    Path(__file__).parent / f"kernels/{stem}.cu" for stem in ("append", "visits", "tables", "multiply", "select")
)

SEGMENT = 512  # as in append.cu
MAX_COUNTS = 1 << 24  # entries in one launch's table of segments by lists
TABLE_ROWS = 2048  # rows that a block of tables.cu scores with one set of tables
RESIDENT_SLABS = 4  # with more, too few blocks fit on a multiprocessor to hide each other's loads
SELECT_THREADS, SHARED_ENTRIES = 128, 4096  # more entries than that are kept in global memory
FEW_VISITS = 1 << 20  # visits times dim: up to here, gathering them by list costs more in launches than it saves


def wait() -> None:
    import cupy as cp

    cp.cuda.get_current_stream().synchronize()


def unit_rows(card: Card, x: Array) -> Array:
    out = array_module(x).empty_like(x)
    launch(card, APPEND, "unit_rows", 32 * len(x), x, *x.shape, out)
    return out


def append(card: Card, lists: Lists, labels: Array, codes: Array, ids: Array) -> Lists:
    """Puts each row at the end of its list. The pool must have room. Only ids on the host make it wait."""
    cp, nlist = array_module(codes), lists.nlist
    scatter = f"scatter_rows<{c_type(lists.ids.dtype)}>"
    for part in chunk_slices(len(labels), SEGMENT * max(1, MAX_COUNTS // nlist)):
        rows = part.stop - part.start
        segments = ceil_div(rows, SEGMENT)
        ranks, counts = cp.empty(rows, np.int32), cp.zeros((segments, nlist), np.int32)
        ledger, first_new = cp.empty(2 * nlist + 1, np.int64), cp.empty(nlist, np.int64)
        slots = None if is_cupy(lists.ids) else cp.empty(rows, np.int64)
        new_ids = beside(ids[part], lists.ids)
        source_ids, pool_ids = (new_ids, lists.ids) if slots is None else (None, None)

        launch(card, APPEND, "rank_rows", rows, labels[part], rows, nlist, ranks, counts, lists.ledger, ledger)
        launch(card, APPEND, "allot_pages", nlist, counts, segments, nlist, lists.ledger, ledger, first_new)
        placement = (labels[part], ranks, counts, lists.ledger, first_new)
        batch = (codes[part], source_ids, rows, nlist, codes.shape[1])
        launch(card, APPEND, scatter, rows, *placement, *batch, lists.codes, lists.owners, pool_ids, slots)
        if slots is not None:
            lists.ids[slots.get()] = new_ids
        lists = replace(lists, ledger=ledger, count=lists.count + rows)
    return lists


@dataclass(frozen=True)
class Plan:
    tensor_cores: bool  # or lookup tables
    group: int  # rows that share one bound
    resident: bool  # whether a decoded tile stays in shared memory for all its visitors
    shared: int  # bytes for multiply_visits
    capacity: int  # entries in each query's selection buffer


def plan_search(card: Card, dim: int, nlist: int, rows: int, queries: int, nprobe: int, k: int, unit: float) -> Plan:
    """`unit` scales the float16 codebooks."""
    visits, list_rows = queries * nprobe, rows / nlist
    # Tables cost about as much to build as 256 rows to decode, and are then cheaper for each row.
    unshared = visits < 2 * nlist and list_rows > TABLE_ROWS / 2
    in_range = 2.0**-55 <= unit <= 2.0**25  # beyond this, the terms of a bound leave float32's range
    # Larger groups mean fewer bounds to write and read, but k whole groups to score again.
    group = next((size for size in (8, 4, 2) if 16 * k * size**2 <= nprobe * list_rows), 1)
    slabs = ceil_div(dim, TILE_K)
    resident = slabs <= RESIDENT_SLABS and (slabs + 1) * TILE_BYTES <= card.max_shared
    shared = TILE_BYTES // 2 + (slabs if resident else 1) * TILE_BYTES
    capacity = 1 << (k + max(k // 2, SELECT_THREADS) - 1).bit_length()
    return Plan(visits * dim > FEW_VISITS and not unshared and in_range, group, resident, shared, capacity)


def search(
    card: Card,
    quantizer: Quantizer,
    lists: Lists,
    queries: Array,
    probes: Array,
    out: tuple[Array, Array],
    budget: int,
    is_part: bool = False,
) -> None:
    """Fills `out` with the distances and ids of the best rows in the lists that each query probes."""
    cp, (count, nprobe), (distances, ids) = array_module(queries), probes.shape, out
    k = min(ids.shape[1], lists.count)
    plan = plan_search(card, quantizer.dim, lists.nlist, lists.count, count, nprobe, k, quantizer.half_codebooks[1])
    index, shape = _describe(quantizer, lists), f"{quantizer.dsub}, {quantizer.nbits}"
    if queries.data.ptr % 16 and quantizer.dim % 2 == 0:
        queries = queries.copy()  # the kernels read it in vectors

    totals, starts = cp.zeros(3, np.int64), cp.empty((count, nprobe + 1), np.int64)
    visitors = cp.zeros(lists.nlist, np.int32) if plan.tensor_cores else None
    turns = cp.empty((count, nprobe, 2), np.int32) if plan.tensor_cores else None
    launch(card, VISITS, "lay_out", 32 * count, index, probes, count, nprobe, totals, starts, visitors, turns)
    pages, task_count, _ = totals.get().tolist()

    # Only now is it known how many rows these queries visit.
    width, spilled = round_up(quantizer.dim, TILE_K), plan.capacity > SHARED_ENTRIES
    needed = 4 * pages * PAGE // plan.group + 16 * task_count + 8 * count * plan.capacity * spilled
    needed += probes.size * (2 * width + 16) * plan.tensor_cores
    if needed > budget and count > 1:  # queries differ, so each part checks again
        del starts, visitors, turns
        if not is_part:  # leaves the pool one block for all parts, or each larger one would take its own
            cp.cuda.alloc(budget)
        for part in chunk_slices(count, max(1, int(0.9 * count * budget / needed))):
            search(card, quantizer, lists, queries[part], probes[part], (distances[part], ids[part]), budget, True)
        return

    bounds = cp.empty(pages * PAGE // plan.group, np.float32)
    visits = (index, queries, probes, starts)
    if task_count:
        first_visit, tasks = cp.empty(lists.nlist, np.int32), cp.empty((task_count, 4), np.int32)
        packed, terms = cp.empty((probes.size, width), np.float16), cp.empty((probes.size, 4), np.float32)
        launch(card, VISITS, "seat_visitors", lists.nlist, visitors, lists.nlist, totals, first_visit)
        seating = (visitors, turns, first_visit, probes.size, nprobe, *quantizer.half_codebooks[1:])
        launch(card, VISITS, "pack_visits", 8 * probes.size, *visits, *seating, packed, terms, tasks)
        multiply = kernel(card, MULTIPLY, f"multiply_visits<{shape}, {plan.group}, {str(plan.resident).lower()}>")
        multiply(task_count, index, tasks, packed, terms, bounds, shared=plan.shared)
    elif pages:
        splits = ceil_div(pages * PAGE, probes.size * TABLE_ROWS)
        kernel(card, TABLES, f"look_up<{shape}>")(probes.size * splits, *visits, nprobe, splits, plan.group, bounds)

    spill = cp.empty((count, plan.capacity), np.uint64) if spilled else None
    selection = (bounds, nprobe, plan.group, k, plan.capacity, spill, ids.shape[1], distances, ids)
    kernel(card, SELECT, f"select_nearest<{shape}>")(
        count, *visits, *selection, shared=8 * plan.capacity * (not spilled)
    )
    if not is_cupy(lists.ids):
        slots = ids.get()
        ids.set(np.where(slots < 0, -1, lists.ids[slots]))


def _describe(quantizer: Quantizer, lists: Lists) -> np.void:
    """`Index` in index.cuh."""
    books = (quantizer.origins, quantizer.codebooks, quantizer.half_codebooks[0])
    arrays = (*books, lists.codes, lists.ids, lists.owners, *lists.directory, lists.ledger)
    sizes = (quantizer.dim, quantizer.m, lists.codes.shape[1], lists.ids.itemsize, quantizer.inner_product)
    addresses = [array.data.ptr if is_cupy(array) else 0 for array in arrays]
    return record(*addresses, *sizes)
