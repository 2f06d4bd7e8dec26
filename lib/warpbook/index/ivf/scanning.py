"""Launches the second step of a search: bounding the scores of the rows in the probed lists."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warpbook.index.codecs import Codec
from warpbook.index.codecs.pool import PAGE
from warpbook.index.ivf import plan
from warpbook.index.ivf.lists import Lists
from warpbook.index.ivf.probing import Probes, launch_threads
from warpbook.index.ivf.structs import DIRECT, MULTIPLY, NO_CANDIDATES, VISITS, Codes, GroupedVisits, Scan, Slots
from warpbook.index.ivf.tiles import KernelCodec, TileScale
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, ceil_div, kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import chunk_slices
from warpbook.runtime.workspace import Workspace

MOST_BYTES = 16 << 30  # of bounds in one scan, whose pages are numbered in 32 bits


def direct_kernel(codec: Codec) -> tuple[Path, str]:
    """It scores each visit by itself."""
    return codec.direct_kernel or (DIRECT, f"score_rows<{codec.c_name}>")


class Scanner(NamedTuple):
    """Scans one pool of some lists. Queries are padded to `codes.dim`."""

    card: Card
    codec: Codec
    prepared: KernelCodec
    codes: Codes
    lists: Lists
    slots: Slots
    hidden: Array | None
    may_anchor: bool  # whether the score of a list's centre, which chose it, is also that of its origin

    def multiplies(self, visits: int) -> bool:
        return plan.multiplies(self.codes.dim, self.lists.nlist, self.lists.stored, visits, self.codec.by_tables)

    def group_for(self, nprobe: int, k: int) -> int:
        return plan.group_for(nprobe * self.lists.stored / self.lists.nlist, k)

    def describe(
        self, queries: Array, probes: Array = None, starts: Array = None, bounds: Array = None, group: int = 1
    ) -> Scan:
        return Scan(
            codes=self.codes,
            slots=self.slots,
            directory=self.lists.directory.pages,
            first_page=self.lists.directory.first_page,
            hidden=self.hidden,
            queries=queries,
            probes=probes,
            starts=starts,
            bounds=bounds,
            count=len(queries),
            nprobe=0 if probes is None else probes.shape[1],
            group=group,
        )

    def most_bytes(self, count: int, nprobe: int, k: int, has_bounds: bool) -> int:
        """With so much, a scan has room for every query to probe the longest lists, and need not wait for a count."""
        pages, tasks = plan.most_work(self.lists.directory.most_pages, count, nprobe)
        packed = self._packed_bytes(self._tile_scale(count * nprobe, has_bounds), count, nprobe)
        return plan.scan_bytes(pages, tasks, self.group_for(nprobe, k)) + packed

    def scans(
        self, workspace: Workspace, queries: Array, probes: Probes, k: int, budget: int, first: int = 0
    ) -> Iterator[tuple[slice, Scan]]:
        """Runs of the queries with their bounds, as many at a time as the budget allows."""
        card, lists, (count, nprobe) = self.card, self.lists, probes.lists.shape
        scale = self._tile_scale(count * nprobe, probes.bounds is not None)
        counts, arrivals = (probes.counter(2), workspace.empty((count, nprobe, 2), np.int32)) if scale else (None, None)
        starts, budget = workspace.empty((count, nprobe + 1), np.uint32), min(budget, MOST_BYTES)
        scan, place = self.describe(queries, probes.lists, starts), kernel(card, VISITS, "place_bounds")
        launch_threads(workspace, place, (WARP + nprobe * bool(scale)) * count, scan, probes.counters, counts, arrivals)

        (pages, tasks), group = plan.most_work(lists.directory.most_pages, count, nprobe), self.group_for(nprobe, k)
        if plan.scan_bytes(pages, tasks, group) + (packed_bytes := self._packed_bytes(scale, count, nprobe)) > budget:
            pages, tasks = probes.counters[:2].tolist()
            group = plan.group_for(pages * PAGE / count, k)
            if (size := plan.scan_bytes(pages, tasks, group) + packed_bytes) > budget and count > 1:
                del scan, starts, arrivals
                cp.cuda.alloc(budget)  # leaves the pool one block for all parts, or each larger one would take its own
                for part in chunk_slices(count, ceil_div(count, ceil_div(int(1.1 * size), budget))):
                    # Queries differ, so each part checks again.
                    yield from self.scans(workspace, queries[part], probes.of(part), k, budget, first + part.start)
                return
        scan = self.describe(
            queries, probes.lists, starts, workspace.empty((pages * PAGE // group,), np.float32), group
        )

        if scale and tasks:
            self._multiply(workspace, scan, probes, scale, arrivals, tasks)
        elif pages:
            block_rows = self.codec.direct_rows or plan.SCORED_ROWS
            splits = plan.splits_for(count * nprobe, int(lists.directory.most_pages[0]) * PAGE, block_rows, card)
            workspace.launch(kernel(card, *direct_kernel(self.codec)), count * nprobe * splits, scan, splits)
        yield slice(first, first + count), scan

    def row_terms(self, scale: TileScale) -> Array | None:
        scan = self._replace(hidden=None).describe(self.prepared.anchor)  # it reads no query
        return self.prepared.row_terms(self.card, self.codec, scan, self.lists, scale)

    def tiling(self, scale: TileScale) -> plan.Tiling:
        return plan.tiling(self.card, self.codes.dim, scale.in_bytes, scale.anchored)

    def _tile_scale(self, visits: int, has_bounds: bool) -> TileScale | None:
        """None unless tensor cores are to scan."""
        if not (self.lists.stored and self.multiplies(visits)):
            return None
        anchor = "close" if self.may_anchor and has_bounds and not self.codec.by_tables else "never"
        return self.prepared.scale(self.card, self.codec, self.codes, self.lists, anchor, is_dense=True)

    def _packed_bytes(self, scale: TileScale | None, count: int, nprobe: int) -> int:
        if scale is None:
            return 0
        return count * (1 if scale.anchored else nprobe) * (self.tiling(scale).packed_bytes + plan.TERMS_BYTES)

    def _multiply(
        self, workspace: Workspace, scan: Scan, probes: Probes, scale: TileScale, arrivals: Array, tasks: int
    ) -> None:
        card, nlist, visit_count, tiling = self.card, self.lists.nlist, scan.count * scan.nprobe, self.tiling(scale)
        packed_rows = scan.count if scale.anchored else visit_count
        visits = GroupedVisits(
            anchor=self.prepared.anchor if scale.anchored else None,
            row_terms=self.row_terms(scale),
            probe_bounds=probes.bounds,
            packed=workspace.empty((packed_rows, tiling.packed_bytes), np.uint8),
            packed_terms=workspace.empty((packed_rows, plan.TERMS_BYTES), np.uint8),
            counts=probes.counter(2),
            arrivals=arrivals,
            group_starts=workspace.empty((nlist,), np.int32),
            grouped=workspace.empty((visit_count, plan.VISIT_BYTES), np.uint8),
            tasks=workspace.empty((tasks, plan.TASK_BYTES), np.uint8),
            totals=probes.counters,
            slabs=tiling.slabs,
            unit=scale.unit,
        )
        for name, threads, *arguments in (
            (tiling.packer(self.codec.has_tail), 8 * packed_rows, scan, visits),
            ("count_queries_per_list", nlist, visits, nlist),
            ("group_queries_by_list", visit_count, scan, visits),
        ):
            launch_threads(workspace, kernel(card, VISITS, name), threads, *arguments)
        multiply = kernel(card, MULTIPLY, tiling.kernel(self.codec.c_name, scan.group))
        workspace.launch(multiply, tasks, scan, visits, NO_CANDIDATES, shared=tiling.shared)
