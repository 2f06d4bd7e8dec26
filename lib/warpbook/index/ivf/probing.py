"""Launches the first step of a search: choosing each query's probes, by a scan of the centres as one list."""

import math
from typing import NamedTuple

import numpy as np

from warpbook.index.codecs import Float32Codec
from warpbook.index.codecs.codec import unit_for
from warpbook.index.codecs.pool import PAGE, Pool
from warpbook.index.ivf import plan
from warpbook.index.ivf.lists import finish
from warpbook.index.ivf.quantizer import Quantizer
from warpbook.index.ivf.structs import (
    DIRECT,
    MULTIPLY,
    NO_CANDIDATES,
    PROBES,
    VISITS,
    CentreRows,
    GroupedVisits,
    ProbeChoice,
    Scan,
    Slots,
    codes_of,
)
from warpbook.index.ivf.tiles import around_mean
from warpbook.runtime.arrays import Array, to_host
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import Kernel, ceil_div, kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.workspace import Workspace, alarm_raised
from warpbook.search.vectors import NotFiniteError

TOTALS = 3  # words in the `Totals` of index.cuh


class Probes(NamedTuple):
    lists: Array  # int32 (queries, nprobe), in no order
    bounds: Array | None  # on their centres' scores, where tensor cores found those
    levels: Array  # as `stopping.levels_of` gives them
    wanted: Array  # int32 by query: 0, or negative where it is not finite. The first round puts its probes here.
    counters: Array  # zeros: each round's `Totals`, and for a scan on tensor cores each list's count
    centres: Scan | None = None  # with the bounds of all, if they are kept for a second round

    def of(self, rows: slice) -> "Probes":
        bounds = None if self.bounds is None else self.bounds[rows]
        return Probes(self.lists[rows], bounds, self.levels[rows], self.wanted[rows], cp.zeros_like(self.counters))

    def counter(self, number: int) -> int:
        """The address of a round's `Totals`, or for 2 of the lists' counts."""
        return int(self.counters.data.ptr) + 8 * TOTALS * number


def wait_for(wanted: Array) -> Array | None:
    """On the host, if a kernel has raised the alarm."""
    if not alarm_raised():
        return None
    if (wanted := wanted.get()).min() < 0:
        raise NotFiniteError
    return wanted


def collector_room(workspace: Workspace, queries: int, k: int) -> tuple[int, Array | None, int]:
    """A collector's capacity, and for its entries either global memory or bytes of shared memory."""
    capacity = plan.collector_capacity(k)
    if capacity > plan.SHARED_ENTRIES:
        return capacity, workspace.empty((queries, capacity), np.uint64), 0
    return capacity, None, 8 * capacity


class CentreList:
    """The centres as one list of float32 rows around their mean."""

    def __init__(self, card: Card, quantizer: Quantizer) -> None:
        coarse = quantizer.coarse
        self.card, self.centres, (self.nlist, dim) = card, coarse.values, coarse.values.shape
        codec, self.pages = Float32Codec(dim), ceil_div(self.nlist, PAGE)
        rows = np.zeros((self.pages * PAGE, codec.kernel_dim), np.float32)
        rows[: self.nlist, :dim] = to_host(self.centres)
        origin, squares = around_mean(rows[: self.nlist])
        longest, self.dim = math.sqrt(squares.max()), codec.kernel_dim
        self.unit = unit_for(longest, 15)
        self.rows = CentreRows(
            values=self.centres,
            dim=dim,
            longest=min(1.01 * longest + self.unit * math.sqrt(self.dim) * (longest > 0), 1e38),
            mean_square=min(float(squares.mean()), 1e38),
            length=min(quantizer.centre_length, 1e38),
        )
        self.can_multiply = longest > 0 and plan.in_range(self.unit)
        pages = rows.view(np.uint8).reshape(self.pages, PAGE, -1, codec.piece_bytes).swapaxes(1, 2).copy()
        self.codes = codes_of(Pool(cp.asarray(pages), codec.code_size), cp.asarray(origin), None, coarse.inner_product)
        self.slots = Slots(ids=None, owners=None, sizes=cp.asarray([self.nlist]), id_bytes=0)
        self.directory, self.first_page = cp.asarray(np.arange(self.pages, dtype=np.int32)), cp.asarray([0, self.pages])
        finish(self.directory)

    def choose(
        self, workspace: Workspace, queries: Array, nprobe: int, multiplies: bool = False, counts: bool = False
    ) -> Probes:
        """`queries` are padded to `dim`. `multiplies` asks for tensor cores even if the centres alone need none, and
        `counts` for the lists' counts. It clears the alarm."""
        card, count = self.card, len(queries)
        scan = Scan(
            codes=self.codes,
            slots=self.slots,
            directory=self.directory,
            first_page=self.first_page,
            hidden=None,
            queries=queries,
            probes=None,
            starts=None,
            bounds=workspace.empty((count, self.pages * PAGE), np.float32),
            count=count,
            nprobe=1,
            group=1,
        )
        multiplies = self.can_multiply and (multiplies or plan.multiplies_centres(count, *self.centres.shape))
        if multiplies:
            self._multiply(workspace, scan)
        else:
            splits = plan.splits_for(count, self.nlist, plan.SCORED_ROWS, card)
            workspace.launch(kernel(card, DIRECT, "score_rows<Float32>"), count * splits, scan, splits)

        capacity, spill, shared = collector_room(workspace, count, nprobe)
        counters = workspace.empty((2 * TOTALS + counts * self.nlist * plan.COUNTS_APART // 2,), np.int64)
        choice = ProbeChoice(
            centres=self.rows,
            probes=workspace.empty((count, nprobe), np.int32),
            probe_bounds=workspace.empty((count, nprobe), np.float32),
            levels=workspace.empty((count, 4), np.float32),
            wanted=workspace.empty((count,), np.int32),
            alarm=workspace.alarm(),
            spill=spill,
            counters=counters,
            counter_words=len(counters),
            nprobe=nprobe,
            capacity=capacity,
        )
        workspace.launch(kernel(card, PROBES, "choose_probes"), count, scan, choice, shared=shared)
        bounds = choice.probe_bounds if multiplies else None
        return Probes(choice.probes, bounds, choice.levels, choice.wanted, counters, scan)

    def _multiply(self, workspace: Workspace, scan: Scan) -> None:
        tiling, terms = plan.tiling(self.card, self.dim, False, False), workspace.empty((scan.count, 4), np.float32)
        visits = ungrouped(workspace.empty((scan.count, tiling.packed_bytes), np.uint8), terms, tiling.slabs, self.unit)
        visits = visits.replaced(grouped=workspace.empty((scan.count, plan.VISIT_BYTES), np.uint8))
        launch_threads(workspace, kernel(self.card, VISITS, "pack_queries<__half>"), 8 * scan.count, scan, visits)
        tasks = plan.centre_tasks(self.card, tiling, self.nlist, scan.count)
        multiply = kernel(self.card, MULTIPLY, tiling.kernel("Float32", 1))
        workspace.launch(multiply, tasks, scan, visits, NO_CANDIDATES, shared=tiling.shared)


def ungrouped(packed: Array, terms: Array, slabs: int, unit: float) -> GroupedVisits:
    """Room for queries that are packed once, and not gathered by list."""
    nothing = dict.fromkeys(
        ("anchor", "row_terms", "probe_bounds", "counts", "arrivals", "group_starts", "grouped", "tasks", "totals")
    )
    return GroupedVisits(**nothing, packed=packed, packed_terms=terms, slabs=slabs, unit=unit)


def launch_threads(workspace: Workspace, function: Kernel, threads: int, *arguments: object) -> None:
    workspace.launch(function, ceil_div(threads, function.threads), *arguments)
