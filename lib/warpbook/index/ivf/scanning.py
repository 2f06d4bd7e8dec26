"""Launches the second step of a search: bounding the scores of the rows in the probed lists."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warpbook.index.codecs import Codec
from warpbook.index.codecs.pool import PAGE
from warpbook.index.ivf import plan
from warpbook.index.ivf.lists import Lists
from warpbook.index.ivf.probing import Probes, wait_for
from warpbook.index.ivf.structs import DIRECT, MULTIPLY, VISITS, Codes, GroupedVisits, Scan, Slots
from warpbook.index.ivf.tiles import KernelCodec, TileScale
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, ceil_div, kernel, launch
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

    def scans(
        self, workspace: Workspace, queries: Array, probes: Probes, k: int, budget: int, first: int = 0
    ) -> Iterator[tuple[slice, Scan]]:
        """Runs of the queries with their bounds, as many at a time as the budget allows."""
        card, lists, (count, nprobe) = self.card, self.lists, probes.lists.shape
        scale, counts, arrivals, packed_bytes = self._tile_scale(probes), None, None, 0
        if scale:
            counts, arrivals = cp.zeros(lists.nlist, np.int32), cp.empty((count, nprobe, 2), np.int32)
            tiling = plan.tiling(card, self.codes.dim, scale.in_bytes, scale.anchored)
            packed_bytes = count * (1 if scale.anchored else nprobe) * (tiling.packed_bytes + plan.TERMS_BYTES)

        starts, budget = workspace.empty((count, nprobe + 1), np.uint32), min(budget, MOST_BYTES)
        scan, place = self.describe(queries, probes.lists, starts), kernel(card, VISITS, "place_bounds")
        workspace.launch(place, ceil_div(WARP * count, place.threads), scan, probes.totals, counts, arrivals)

        # Room for every query to probe the longest lists saves waiting for a count.
        (pages, tasks), group = plan.most_work(lists.directory.most_pages, count, nprobe), self.group_for(nprobe, k)
        if plan.scan_bytes(pages, tasks, group) + packed_bytes > budget:
            pages, tasks = wait_for(probes.totals)[:2].tolist()
            group = plan.group_for(pages * PAGE / count, k)
            if (size := plan.scan_bytes(pages, tasks, group) + packed_bytes) > budget and count > 1:
                del scan, starts, counts, arrivals
                cp.cuda.alloc(budget)  # leaves the pool one block for all parts, or each larger one would take its own
                for part in chunk_slices(count, ceil_div(count, ceil_div(int(1.1 * size), budget))):
                    # Queries differ, so each part checks again.
                    yield from self.scans(workspace, queries[part], probes.of(part), k, budget, first + part.start)
                return
        scan = self.describe(
            queries, probes.lists, starts, workspace.empty((pages * PAGE // group,), np.float32), group
        )

        if scale and tasks:
            self._multiply(scan, probes, scale, counts, arrivals, tasks)
        elif pages:
            block_rows = self.codec.direct_rows or plan.SCORED_ROWS
            splits = plan.splits_for(count * nprobe, int(lists.directory.most_pages[0]) * PAGE, block_rows, card)
            workspace.launch(kernel(card, *direct_kernel(self.codec)), count * nprobe * splits, scan, splits)
        yield slice(first, first + count), scan

    def _tile_scale(self, probes: Probes) -> TileScale | None:
        """None unless tensor cores are to scan."""
        if not (self.lists.stored and self.multiplies(len(probes.lists) * probes.lists.shape[1])):
            return None
        may_anchor = self.may_anchor and probes.bounds is not None
        scale = self.prepared.scale(self.card, self.codec, self.codes, self.lists, may_anchor)
        return scale if plan.in_range(scale.unit) else None

    def _multiply(
        self, scan: Scan, probes: Probes, scale: TileScale, counts: Array, arrivals: Array, tasks: int
    ) -> None:
        card, nlist, visit_count = self.card, self.lists.nlist, scan.count * scan.nprobe
        tiling = plan.tiling(card, self.codes.dim, scale.in_bytes, scale.anchored)
        packed_rows = scan.count if scale.anchored else visit_count
        visits = GroupedVisits(
            anchor=self.prepared.anchor if scale.anchored else None,
            probe_bounds=probes.bounds,
            packed=cp.empty((packed_rows, tiling.packed_bytes), np.uint8),
            packed_terms=cp.empty((packed_rows, plan.TERMS_BYTES), np.uint8),
            counts=counts,
            arrivals=arrivals,
            group_starts=cp.empty(nlist, np.int32),
            sources=cp.empty(visit_count, np.int32),
            terms=cp.empty((visit_count, plan.TERMS_BYTES), np.uint8),
            tasks=cp.empty((tasks, plan.TASK_BYTES), np.uint8),
            totals=probes.totals,
            slabs=tiling.slabs,
            unit=scale.unit,
        )
        launch(card, VISITS, f"pack_queries<{tiling.stored}>", 8 * packed_rows, scan, visits)
        launch(card, VISITS, "count_queries_per_list", nlist, visits, nlist)
        launch(card, VISITS, "group_queries_by_list", visit_count, scan, visits)
        kernel(card, MULTIPLY, tiling.kernel(self.codec.c_name, scan.group))(tasks, scan, visits, shared=tiling.shared)
