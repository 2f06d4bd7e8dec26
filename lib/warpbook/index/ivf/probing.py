"""Launches the first step of a search: choosing each query's probes, by a scan of the centres as one list."""

import math
from typing import NamedTuple

import numpy as np

from warpbook.index.codecs import Float32Codec
from warpbook.index.codecs.codec import unit_for
from warpbook.index.codecs.pool import PAGE, Pool
from warpbook.index.ivf import plan
from warpbook.index.ivf.lists import finish
from warpbook.index.ivf.structs import (
    DIRECT,
    MULTIPLY,
    PROBES,
    VISITS,
    GroupedVisits,
    NearerHalf,
    ProbeChoice,
    Scan,
    Slots,
    codes_of,
)
from warpbook.index.ivf.tiles import around_mean
from warpbook.ops.kmeans import Centres
from warpbook.runtime.arrays import Array, to_host
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import ceil_div, kernel, launch
from warpbook.runtime.lazy import cp
from warpbook.runtime.workspace import Workspace
from warpbook.search.vectors import NotFiniteError

TOTALS = 4  # words in the `Totals` of index.cuh


class Probes(NamedTuple):
    lists: Array  # int32 (queries, nprobe), in no order
    bounds: Array | None  # on their centres' scores, where tensor cores found those
    totals: Array  # see `new_totals`
    nearer: Array | None = None  # likewise the nearer half of `lists`, if rows are watched

    def of(self, rows: slice) -> "Probes":
        return Probes(self.lists[rows], None if self.bounds is None else self.bounds[rows], new_totals())

    def nearer_half(self, first_query: int) -> NearerHalf:
        if self.nearer is None:
            return NearerHalf(lists=None, counts=None, size=0)
        size, counts = self.nearer.shape[1], self.totals.data.ptr + 8 * (TOTALS + first_query)
        return NearerHalf(lists=self.nearer.data.ptr + 4 * size * first_query, counts=counts, size=size)


def new_totals(watching: int = 0) -> Array:
    """`Totals`, and for each of so many queries how many of its best rows lie in the nearer half of its probes."""
    return cp.zeros(TOTALS + watching, np.int64)


def wait_for(totals: Array) -> Array:
    """On the host. They start with the pages and tasks that a scan has."""
    if (totals := totals.get())[TOTALS - 1]:
        raise NotFiniteError
    return totals


def collector_room(workspace: Workspace, queries: int, k: int) -> tuple[int, Array | None, int]:
    """A collector's capacity, and for its entries either global memory or bytes of shared memory."""
    capacity = plan.collector_capacity(k)
    if capacity > plan.SHARED_ENTRIES:
        return capacity, workspace.empty((queries, capacity), np.uint64), 0
    return capacity, None, 8 * capacity


class CentreList:
    """The centres as one list of float32 rows around their mean."""

    def __init__(self, card: Card, coarse: Centres) -> None:
        self.card, self.centres, (self.nlist, dim) = card, coarse.values, coarse.values.shape
        codec, self.pages = Float32Codec(dim), ceil_div(self.nlist, PAGE)
        rows = np.zeros((self.pages * PAGE, codec.kernel_dim), np.float32)
        rows[: self.nlist, :dim] = to_host(self.centres)
        origin, squares = around_mean(rows[: self.nlist])
        longest, self.dim = math.sqrt(squares.max()), codec.kernel_dim
        self.unit = unit_for(longest, 15)
        self.longest = min(1.01 * longest + self.unit * math.sqrt(self.dim) * (longest > 0), 1e38)
        self.can_multiply = longest > 0 and plan.in_range(self.unit)
        pages = rows.view(np.uint8).reshape(self.pages, PAGE, -1, codec.piece_bytes).swapaxes(1, 2).copy()
        self.codes = codes_of(Pool(cp.asarray(pages), codec.code_size), cp.asarray(origin), None, coarse.inner_product)
        self.slots = Slots(ids=None, owners=None, sizes=cp.asarray([self.nlist]), id_bytes=0)
        self.directory, self.first_page = cp.asarray(np.arange(self.pages, dtype=np.int32)), cp.asarray([0, self.pages])
        finish(self.directory)

    def choose(self, workspace: Workspace, queries: Array, nprobe: int, totals: Array, multiplies: bool) -> Probes:
        """`queries` are padded to `dim`. `multiplies` asks for tensor cores even if the centres alone need none."""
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
            self._multiply(scan)
        else:
            splits = plan.splits_for(count, self.nlist, plan.SCORED_ROWS, card)
            workspace.launch(kernel(card, DIRECT, "score_rows<Float32>"), count * splits, scan, splits)

        nearer = workspace.empty((count, nprobe // 2), np.int32) if len(totals) > TOTALS and nprobe > 1 else None
        blocks = count if nearer is None else 2 * count
        capacity, spill, shared = collector_room(workspace, blocks, nprobe)
        choice = ProbeChoice(
            centres=self.centres,
            probes=workspace.empty((count, nprobe), np.int32),
            probe_bounds=workspace.empty((count, nprobe), np.float32),
            nearer=nearer,
            spill=spill,
            totals=totals,
            dim=self.centres.shape[1],
            nprobe=nprobe,
            capacity=capacity,
            longest=self.longest,
        )
        workspace.launch(kernel(card, PROBES, "choose_probes"), blocks, scan, choice, shared=shared)
        return Probes(choice.probes, choice.probe_bounds if multiplies else None, totals, nearer)

    def _multiply(self, scan: Scan) -> None:
        tiling, terms = plan.tiling(self.card, self.dim, False, False), cp.empty((scan.count, 4), np.float32)
        visits = GroupedVisits(
            **dict.fromkeys(
                ("anchor", "probe_bounds", "counts", "arrivals", "group_starts", "sources", "tasks", "totals")
            ),
            packed=cp.empty((scan.count, tiling.packed_bytes), np.uint8),
            packed_terms=terms,
            terms=terms,
            slabs=tiling.slabs,
            unit=self.unit,
        )
        launch(self.card, VISITS, "pack_queries<__half>", 8 * scan.count, scan, visits)
        tasks = plan.centre_tasks(self.card, tiling, self.nlist, scan.count)
        kernel(self.card, MULTIPLY, tiling.kernel("Float32", 1))(tasks, scan, visits, shared=tiling.shared)
