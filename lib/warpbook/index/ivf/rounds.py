"""Launches a search for the best rows: the first round, and where it can the second, without waiting between them."""

from typing import NamedTuple

import numpy as np

from warpbook.index.codecs import Codec
from warpbook.index.ivf import plan
from warpbook.index.ivf.engine import SearchView
from warpbook.index.ivf.probing import CentreList, Probes, collector_room, launch_threads, ungrouped
from warpbook.index.ivf.scanning import Scanner
from warpbook.index.ivf.structs import (
    MULTIPLY,
    NO_CANDIDATES,
    SELECT,
    VISITS,
    WIDENING,
    BestRows,
    Candidates,
    Scan,
    Stopping,
    Widening,
)
from warpbook.index.ivf.tiles import TileScale
from warpbook.index.stopping import Rule
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, ceil_div, kernel
from warpbook.runtime.streaming import upload
from warpbook.runtime.workspace import Workspace
from warpbook.search.filters import DeviceFilter
from warpbook.search.vectors import Found

NO_FILTER = DeviceFilter(allow=None, deny=None, allow_step=0, deny_step=0, marks=None)
STEP = np.dtype([("reach", np.float32), ("flatness", np.float32), ("probes", np.int32)])  # as in select.cu


class Rounds(NamedTuple):
    """The arguments of `Engine.nearest`, and what the engine has prepared for them."""

    view: SearchView
    centres: CentreList
    scanner: Scanner
    rule: Rule | None
    steps: Array | None  # the rule's, on the card
    kept: int  # rows that it gives each query
    budget: int

    @property
    def k(self) -> int:
        """The rows that the first round finds."""
        return max(self.kept, self.rule.watched if self.rule else 1)

    def most_bytes(self, count: int) -> int:
        """With such a budget, `launch` never waits, and so it can be recorded."""
        has_bounds = self._widened_scale(count) is not None or self._anchors(count)
        return self.scanner.most_bytes(count, self.view.nprobe, self.k, has_bounds and self.centres.can_multiply)

    def probes(self, workspace: Workspace, queries: Array, widens: bool = False) -> Probes:
        count, nprobe = len(queries), self.view.nprobe
        multiplies = self._anchors(count) or (widens and count > plan.FEW_WIDENED)
        probes = self.centres.choose(workspace, queries, nprobe, multiplies, self.scanner.multiplies(count * nprobe))
        if widens or probes.centres is None:
            return probes
        workspace.release(probes.centres.bounds)
        return probes._replace(centres=None)

    def launch(
        self,
        workspace: Workspace,
        for_centres: Array,
        for_lists: Array,
        found: Found,
        hidden: Array,
        filter: bytes | None = None,
    ) -> Array:
        """Gives the probes that each query still wants. A recording has its own stand-in for the view's `filter`."""
        distances, ids = found
        scanner, rule, count = self.scanner._replace(hidden=hidden), self.rule or Rule(0), len(ids)
        alarm, widens = workspace.alarm(), self._widens(count)
        probes, limits = self.probes(workspace, for_centres, widens), workspace.empty((count,), np.float32)
        for rows, scan in scanner.scans(workspace, for_lists, probes, self.k, self.budget):
            *out, levels, wanted, own_limits = (
                x if scan.count == count else x[rows] for x in (distances, ids, probes.levels, probes.wanted, limits)
            )
            stopping = Stopping(
                steps=self.steps,
                levels=levels,
                wanted=wanted,
                limits=own_limits,
                alarm=None if widens else alarm,
                step_count=len(rule.steps),
                nlist=scanner.lists.nlist,
                watched=rule.watched,
                kept=self.kept,
                scale=rule.scale,
                remote=rule.remote,
            )
            own = filter or filter_of(scanner.card, self.view, rows)
            self._select(workspace, scan, own, (out[0], out[1]), self.k, stopping, NO_CANDIDATES)
            del scan  # the next one takes its place
        if widens:
            whole = own if rows.stop - rows.start == count else filter_of(scanner.card, self.view, slice(None))
            scan, candidates = self._widen(workspace, scanner, for_lists, probes, limits, self.kept)
            stopping = stopping.replaced(wanted=probes.wanted, limits=limits, alarm=alarm)
            self._select(workspace, scan, whole, found, self.kept, stopping, candidates)
        return probes.wanted

    def candidates_within(
        self, for_centres: Array, for_lists: Array, wanted: Array, limit: float
    ) -> tuple[Scan, Candidates] | None:
        """A second round alone, for queries that want these probes. None if it is left to the caller."""
        if not self._widens(len(wanted)):
            return None
        workspace = Workspace()
        probes = self.probes(workspace, for_centres, widens=True)._replace(wanted=upload(wanted.astype(np.int32)))
        limits = upload(np.full(len(wanted), limit, np.float32))
        return self._widen(workspace, self.scanner, for_lists, probes, limits, self.kept)

    def _anchors(self, count: int) -> bool:
        """Whether the scan would like bounds on the centres' scores."""
        return not self.scanner.codec.by_tables and self.scanner.multiplies(count * self.view.nprobe)

    def _widens(self, count: int) -> bool:
        """If not, a second round is left to the caller."""
        if self.steps is None or not plan.widens(count, self.centres.nlist):
            return False
        return count <= plan.FEW_WIDENED or self._widened_scale(count) is not None

    def _widened_scale(self, count: int) -> TileScale | None:
        """None unless tensor cores can scan a second round."""
        scanner, lists = self.scanner, self.scanner.lists
        if self.steps is None or count <= plan.FEW_WIDENED or not (scanner.may_anchor and self.centres.can_multiply):
            return None
        is_dense = count >= plan.MANY_WIDENED
        scale = scanner.prepared.scale(scanner.card, scanner.codec, scanner.codes, lists, "always", is_dense)
        return scale if scale and scale.anchored else None

    def _widen(
        self, workspace: Workspace, scanner: Scanner, queries: Array, probes: Probes, limits: Array, k: int
    ) -> tuple[Scan, Candidates]:
        """Scans each query's lists for the groups of rows that may be within its limit."""
        (card, codec, prepared), count, nlist = scanner[:3], len(queries), self.centres.nlist
        assert probes.centres is not None
        scale, capacity, words = self._widened_scale(count), plan.candidates_for(k), ceil_div(nlist, WARP)
        scan = scanner.describe(queries, group=plan.WIDENED_GROUP if scale else 1)
        tasks, task_visits = plan.widening_tasks(card, scanner.lists.directory.most_pages, count)
        widening = Widening(
            centres=self.centres.rows,
            wanted=probes.wanted,
            limits=limits,
            lists=None if scale else workspace.empty((count, nlist), np.int32),
            terms=scale and workspace.empty((count, plan.TERMS_BYTES), np.uint8),
            marks=scale and workspace.empty((words, count), np.uint32),
            visitors=scale and workspace.empty((nlist, count), np.uint16),
            words=words,
            capacity=min(plan.collector_capacity(max(512, nlist // 16)), plan.SHARED_ENTRIES),
            task_visits=task_visits,
        )
        candidates = Candidates(
            centre_bounds=probes.centres.bounds,
            visitors=widening.visitors,
            counts=workspace.empty((count,), np.int32),
            bounds=workspace.empty((count, capacity), np.float32),
            addresses=workspace.empty((count, capacity), np.uint32),
            centres=probes.centres.bounds.shape[1],
            capacity=capacity,
        )
        mark, shared = kernel(card, WIDENING, "mark_lists"), 8 * widening.capacity + 4 * words
        if scale is None:
            workspace.launch(mark, count, probes.centres, widening, candidates, shared=shared)
            nominate = kernel(card, WIDENING, f"nominate_rows<{codec.c_name}>")
            blocks, splits = plan.nominating(card, scanner.lists.directory.most_pages)
            workspace.launch(nominate, blocks, scan, widening, candidates, nlist, splits)
            return scan, candidates

        tiling = scanner.tiling(scale)
        packed = workspace.empty((count, tiling.packed_bytes), np.uint8)
        visits = ungrouped(packed, widening.terms, tiling.slabs, scale.unit).replaced(
            anchor=prepared.anchor,
            row_terms=scanner.row_terms(scale),
            tasks=workspace.empty((tasks, plan.TASK_BYTES), np.uint8),
            totals=probes.counter(1),
        )
        launch_threads(workspace, kernel(card, VISITS, tiling.packer(codec.has_tail)), 8 * count, scan, visits)
        workspace.launch(mark, count, probes.centres, widening, candidates, shared=shared)
        gather = kernel(card, WIDENING, "gather_visitors")
        launch_threads(workspace, gather, WARP * nlist, scan, widening, visits, nlist)
        multiply = kernel(card, MULTIPLY, tiling.kernel(codec.c_name, scan.group, nominates=True))
        workspace.launch(multiply, tasks, scan, visits, candidates, shared=tiling.shared)
        return scan, candidates

    def _select(
        self, workspace: Workspace, scan: Scan, filter: object, out: Found, k: int, *arguments: Stopping | Candidates
    ) -> None:
        card, (best, shared) = self.scanner.card, best_rows(workspace, self.view, out, k)
        name, staged = select_kernel(card, self.scanner.codec, plan.select_team(scan.count, k, card))
        workspace.launch(kernel(card, SELECT, name), scan.count, scan, filter, best, *arguments, shared=shared + staged)


def select_kernel(card: Card, codec: Codec, team: int) -> tuple[str, int]:
    """It finds each query's nearest from its bounds. With its shared memory beside the collector's."""
    staged = plan.staged_bytes(card, codec.staged_tables, codec.kernel_dim)
    return f"select_nearest<{codec.c_name}, {team}{', true' * bool(staged)}>", staged


def filter_of(card: Card, view: SearchView, rows: slice) -> DeviceFilter:
    return view.filter.of(rows).on_card(card.index) if view.filter else NO_FILTER


def best_rows(workspace: Workspace, view: SearchView, out: Found, k: int) -> tuple[BestRows, int]:
    """With the bytes of shared memory that its collector takes."""
    (distances, ids), (capacity, spill, shared) = out, collector_room(workspace, len(out[1]), k)
    width, gives_slots = ids.shape[1], view.gives_slots or not is_cupy(view.lists.ids)
    return BestRows(
        spill=spill, distances=distances, ids=ids, k=k, capacity=capacity, width=width, gives_slots=gives_slots
    ), shared
