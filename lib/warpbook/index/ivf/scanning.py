"""Launches a search's first steps: choosing each query's probes, and bounding the scores of the rows in them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from warpbook.index.ivf import plan
from warpbook.index.ivf.lists import PAGE, Lists, Pool
from warpbook.index.ivf.views import KERNELS, CentresView, CodecView, Scan, Slots, Visitors, padded
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, Kernel, ceil_div, kernel, launch
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.vectors import NotFiniteError

PROBES, VISITS, DIRECT, MULTIPLY, SELECT = (
    KERNELS / f"{stem}.cu" for stem in ("probes", "visits", "direct", "multiply", "select")
)
SLAB_BYTES = 128  # of a packed visitor
MOST_BYTES = 16 << 30  # of bounds in one scan, whose pages are numbered in 32 bits


class Totals:
    """As in index.cuh."""

    def __init__(self) -> None:
        self.counters = cp.zeros(4, np.int64)

    def wait(self) -> tuple[int, int]:
        """The pages and tasks that have been laid out."""
        pages, tasks, _, not_finite = self.counters.get().tolist()
        if not_finite:
            raise NotFiniteError
        return pages, tasks


class Probes(NamedTuple):
    lists: Array  # int32 (queries, nprobe), in no order
    bounds: Array | None  # on their centres' scores, where tensor cores found those
    totals: Totals

    def of(self, rows: slice) -> "Probes":
        return Probes(self.lists[rows], None if self.bounds is None else self.bounds[rows], Totals())


def collector_room(queries: int, k: int) -> tuple[int, Array | None, int]:
    """A collector's capacity, and for its entries either global memory or bytes of shared memory."""
    capacity = plan.collector_capacity(k)
    if capacity > plan.SHARED_ENTRIES:
        return capacity, cp.empty((queries, capacity), np.uint64), 0
    return capacity, None, 8 * capacity


def multiply_name(codec: str, tiling: plan.Tiling, group: int) -> str:
    shape = f"{tiling.held}, {tiling.passes}, {str(tiling.resident).lower()}"
    return f"multiply_visits<{codec}, {tiling.stored}, {shape}, {group}>"


def select_name(codec: str, staged_bytes: int) -> str:
    return f"select_nearest<{codec}{', true' * bool(staged_bytes)}>"


def direct_name(codec: str) -> str:
    return codec.replace("Product", "look_up") if codec.startswith("Product") else f"score_rows<{codec}>"


def choose_probes(
    card: Card, centres: CentresView, queries: Array, nprobe: int, closed: Array | None, multiplies: bool
) -> Probes:
    """`multiplies` asks for tensor cores even where the centres alone would not need them."""
    count, dim = queries.shape
    scan = centres.describe(
        count, padded(queries, centres.dim), cp.empty((count, centres.pages * PAGE), np.float32), closed
    )
    multiplies = centres.multiplies and (multiplies or plan.multiplies_centres(count, centres.nlist, dim))
    if multiplies:
        tiling = plan.tiling(card, centres.dim, in_bytes=False, anchored=False)
        terms, packed = cp.empty((count, 4), np.float32), cp.empty(count * tiling.slabs * SLAB_BYTES, np.uint8)
        visitors = Visitors(
            anchor=None,
            probe_bounds=None,
            packed=packed,
            packed_terms=terms,
            counts=None,
            turns=None,
            first_seats=None,
            sources=None,
            terms=terms,
            tasks=None,
            totals=None,
            slabs=tiling.slabs,
            unit=centres.unit,
        )
        launch(card, VISITS, "pack_visitors<__half>", 8 * count, scan, visitors)
        tasks = plan.centre_tasks(card, tiling, centres.nlist, count)
        kernel(card, MULTIPLY, multiply_name("Float32", tiling, 1))(tasks, scan, visitors, shared=tiling.shared)
    else:
        splits = plan.splits_for(count, centres.nlist, plan.SCORED_ROWS, card)
        kernel(card, DIRECT, "score_rows<Float32>")(count * splits, scan, splits)

    lists, bounds = cp.empty((count, nprobe), np.int32), cp.empty((count, nprobe), np.float32)
    (_, spill, shared), totals = collector_room(count, nprobe), Totals()
    choice = centres.choice(nprobe, lists, bounds, spill, totals.counters)
    kernel(card, PROBES, "choose_probes")(count, scan, choice, shared=shared)
    return Probes(lists, bounds if multiplies else None, totals)


class Scanner(NamedTuple):
    """Scans one pool of some lists."""

    card: Card
    view: CodecView
    inner_product: bool
    pool: Pool
    lists: Lists
    slots: Slots
    hidden: Array | None

    def multiplies(self, visits: int) -> bool:
        lists = self.lists
        return plan.multiplies(plan.Shape(self.view.dim, lists.nlist, lists.stored, visits, self.view.by_tables))

    def group_for(self, nprobe: int, k: int) -> int:
        return plan.group_for(nprobe * self.lists.stored / self.lists.nlist, k)

    def direct(self, visits: int) -> tuple[Kernel, int]:
        """The kernel that scores each visit by itself, and its blocks for each."""
        rows_a_block = plan.TABLE_ROWS if self.view.by_tables else plan.SCORED_ROWS
        splits = plan.splits_for(visits, int(self.lists.directory.most_pages[0]) * PAGE, rows_a_block, self.card)
        return kernel(self.card, DIRECT, direct_name(self.view.name)), splits

    def select(self) -> tuple[Kernel, int]:
        """The kernel that finds each query's nearest from its bounds, and its shared memory beside the collector's."""
        staged = plan.staged_bytes(self.card, self.view.name, self.view.dim)
        return kernel(self.card, SELECT, select_name(self.view.name, staged)), staged

    def describe(
        self,
        count: int,
        queries: Array | None,
        probes: Array = None,
        starts: Array = None,
        bounds: Array = None,
        *,
        nprobe: int = 0,
        group: int = 1,
    ) -> Scan:
        return Scan(
            codes=self.view.codes(self.pool, self.inner_product),
            slots=self.slots,
            directory=self.lists.directory.pages,
            first_page=self.lists.directory.first_page,
            hidden=self.hidden,
            queries=None if queries is None else padded(queries, self.view.dim),
            probes=probes,
            starts=starts,
            bounds=bounds,
            count=count,
            nprobe=nprobe,
            group=group,
        )

    def scans(
        self, queries: Array, probes: Probes, k: int, may_anchor: bool, budget: int, first: int = 0
    ) -> Iterator[tuple[slice, Scan]]:
        """Runs of the queries with their bounds, as many at a time as the budget allows."""
        card, lists, (count, nprobe) = self.card, self.lists, probes.lists.shape
        queries, tiling, counts, turns = padded(queries, self.view.dim), None, None, None
        if lists.stored and self.multiplies(count * nprobe):
            may_anchor = may_anchor and probes.bounds is not None
            unit, anchored, in_bytes = self.view.scales(card, self.pool, lists, self.inner_product, may_anchor)
            if plan.in_range(unit):
                tiling = plan.tiling(card, self.view.dim, in_bytes, anchored)
                counts, turns = cp.zeros(lists.nlist, np.int32), cp.empty((count, nprobe, 2), np.int32)

        packed_rows = 0 if tiling is None else count * (1 if anchored else nprobe)

        def needed(pages: int, tasks: int, group: int) -> int:
            packed = 0 if tiling is None else packed_rows * (tiling.slabs * SLAB_BYTES + 16)
            return 4 * pages * PAGE // group + 16 * tasks + packed

        starts, budget = cp.empty((count, nprobe + 1), np.uint32), min(budget, MOST_BYTES)
        scan = self.describe(count, queries, probes.lists, starts, nprobe=nprobe)
        launch(card, VISITS, "lay_out", WARP * count, scan, probes.totals.counters, counts, turns)

        # Room for every query to probe the longest lists saves waiting for a count.
        (pages, tasks), group = plan.most_work(lists.directory.most_pages, count, nprobe), self.group_for(nprobe, k)
        if needed(pages, tasks, group) > budget:
            pages, tasks = probes.totals.wait()
            group = plan.group_for(pages * PAGE / count, k)
            if (size := needed(pages, tasks, group)) > budget and count > 1:
                del scan, starts, counts, turns
                cp.cuda.alloc(budget)  # leaves the pool one block for all parts, or each larger one would take its own
                for part in chunk_slices(count, ceil_div(count, ceil_div(int(1.1 * size), budget))):
                    # Queries differ, so each part checks again.
                    yield from self.scans(queries[part], probes.of(part), k, may_anchor, budget, first + part.start)
                return
        bounds = cp.empty(pages * PAGE // group, np.float32)
        scan = self.describe(count, queries, probes.lists, starts, bounds, nprobe=nprobe, group=group)

        if tiling is not None and tasks:
            visitors = Visitors(
                anchor=self.view.anchor if anchored else None,
                probe_bounds=probes.bounds,
                packed=cp.empty(packed_rows * tiling.slabs * SLAB_BYTES, np.uint8),
                packed_terms=cp.empty((packed_rows, 4), np.float32),
                counts=counts,
                turns=turns,
                first_seats=cp.empty(lists.nlist, np.int32),
                sources=cp.empty(count * nprobe, np.int32),
                terms=cp.empty((count * nprobe, 4), np.float32),
                tasks=cp.empty((tasks, 4), np.int32),
                totals=probes.totals.counters,
                slabs=tiling.slabs,
                unit=unit,
            )
            launch(card, VISITS, f"pack_visitors<{tiling.stored}>", 8 * packed_rows, scan, visitors)
            launch(card, VISITS, "allot_seats", lists.nlist, visitors, lists.nlist)
            launch(card, VISITS, "seat_visits", count * nprobe, scan, visitors)
            multiply = kernel(card, MULTIPLY, multiply_name(self.view.name, tiling, group))
            multiply(tasks, scan, visitors, shared=tiling.shared)
            del visitors
        elif pages:
            direct, splits = self.direct(count * nprobe)
            direct(count * nprobe * splits, scan, splits)
        yield slice(first, first + count), scan
