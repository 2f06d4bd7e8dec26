"""Takes a search to the device a chunk of queries at a time, and keeps its recall up under a filter.

Probed lists hold few of the rows that a filter allows. So the probes are widened until they cover as many allowed rows
as a search without it would read, unless so few are allowed that an exact search among them is quicker.
"""

import math
from collections.abc import Iterator

import numpy as np

from warpbook.index.ivf import plan
from warpbook.index.ivf.engine import SearchView
from warpbook.index.ivf.lists import beside
from warpbook.index.ivf.store import SMALL_BYTES, IVFStore
from warpbook.ops.knn import StoredRows
from warpbook.runtime.arrays import Array, array_module
from warpbook.runtime.call import Call
from warpbook.runtime.memory import scratch_budget
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.filters import Filter, IdSet, RowFilter
from warpbook.search.merging import extend
from warpbook.search.ranges import RangeCollector
from warpbook.search.vectors import Found, padding

SCAN_COST = 4  # of a row in a probed list, in rows of an exact search, which gathers nothing and fills its tiles
FEW_QUERIES = 16  # their scratch is small
OWN_SEARCH_PAIRS = 1 << 22  # queries times allowed ids: from here, measuring each pair costs more than a call does
LIGHT_DENIAL = 1 / 32  # of the rows. A set that denies fewer leaves the probes as they are.


class StoreSearch:
    """One call's search of a trained store."""

    def __init__(
        self, call: Call, store: IVFStore, nprobe: int, refine: float, max_memory: int | None, progress: bool
    ) -> None:
        self.call, self.store, self.engine = call, store, store.engine
        self.quantizer, self.lists = store.parts
        self.nprobe, self.refine, self.max_memory, self.progress = nprobe, refine, max_memory, progress
        self.widens = not store.design.codec.like_faiss  # Faiss's filters only take rows out of the probed lists

    def nearest(self, queries: Array, filter: Filter, out: Found) -> None:
        if not (filter and filter.per_query):
            return self._nearest(queries, filter, out)
        for members, own in self._groups(filter, len(queries)):
            found = array_module(out[0]).empty_like(out[0][: len(members)]), out[1][: len(members)].copy()
            self._nearest(queries[beside(members, queries)], own, found)
            members = self.call.place(members)
            out[0][members], out[1][members] = found

    def within(self, queries: Array, filter: Filter, limit: float, hits: RangeCollector) -> None:
        groups = self._groups(filter, len(queries)) if filter.per_query else [(np.arange(len(queries)), filter)]
        for members, own in groups:
            view, _ = self._view(own)
            if self.widens and isinstance(own.allow, tuple):  # so few rows are allowed that they could be in any list
                view = view._replace(nprobe=self.lists.nlist, closed=None)
            some = queries[beside(members, queries)] if filter.per_query else queries
            for rows, chunk, budget in self._chunks(some, view.nprobe, 0):
                numbers, part = self.call.place(members[rows]), view._replace(filter=view.filter.of(rows))
                for query, distances, ids in self.engine.within(part, chunk, limit, hits, budget):
                    hits.keep(numbers[query], distances, ids)

    def _groups(self, filter: Filter, queries: int) -> Iterator[tuple[Array, Filter]]:
        """Queries that can be searched together. A group's own sets are all small; any large set is shared."""
        sets = [part if isinstance(part, tuple) else None for part in (filter.allow, filter.deny)]
        allowed, denied = (np.zeros(queries) if own is None else np.fromiter(map(len, own), int) for own in sets)
        kinds = sum(_kinds(own) * queries**power for power, own in enumerate(sets) if own is not None)
        _, group_of, group_sizes = np.unique(kinds, return_inverse=True, return_counts=True)
        if sets[0] is None:
            alone = denied > LIGHT_DENIAL * self.lists.count
        else:
            alone = (allowed * group_sizes[group_of] > OWN_SEARCH_PAIRS) | (allowed > OWN_SEARCH_PAIRS // 64)
        for group in np.unique(group_of[alone]):
            members = np.flatnonzero(group_of == group)
            yield members, filter.of(int(members[0]))
        if len(members := np.flatnonzero(~alone)):
            yield members, filter if len(members) == queries else filter.of(members.tolist())

    def _view(self, filter: Filter) -> tuple[SearchView, int]:
        """What the filter leaves, and how many rows its shared part permits."""
        lists = self.lists
        if not filter or not filter.shared or not lists.count:
            return SearchView(
                self.quantizer, lists, self.nprobe, lists.dead, None, filter and filter.per_query
            ), lists.count
        hidden, left = self.engine.hide(lists, filter.shared)
        permitted, open_lists = int(left.sum()), int(np.count_nonzero(left))
        if not (permitted and self.widens):
            return SearchView(self.quantizer, lists, self.nprobe, hidden, None, filter.per_query), permitted
        nprobe = min(round(self.nprobe * lists.count / permitted), open_lists)
        closed = None if open_lists == lists.nlist else self.call.place(left == 0)
        return SearchView(self.quantizer, lists, nprobe, hidden, closed, filter.per_query), permitted

    def _nearest(self, queries: Array, filter: Filter, out: Found) -> None:
        k, (view, permitted) = out[1].shape[1], self._view(filter)
        share, own_allow = permitted / max(1, self.lists.count), self.widens and isinstance(filter.allow, tuple)
        few_permitted = 0 < share < 1 / 2 and share**2 <= SCAN_COST * self.nprobe / self.lists.nlist
        if self.widens and few_permitted and not own_allow:
            return self._exactly(view, queries, out)
        shortlist = min(math.ceil(self.refine * k), self.lists.count)
        for rows, chunk, budget in self._chunks(queries, view.nprobe, max(shortlist, min(k, self.lists.count))):
            whole = len(chunk) == len(queries)
            part = view if whole else view._replace(filter=view.filter.of(rows))
            found = out if whole else (out[0][rows], out[1][rows])
            if own_allow and permitted:
                self.engine.nearest_allowed(part, chunk, found)
            else:
                self.engine.nearest(part, chunk, shortlist, found, budget)

    def _exactly(self, view: SearchView, queries: Array, out: Found) -> None:
        """Decodes the permitted rows, as many at a time as fit in a third of the budget."""
        lists, k, xp = view.lists, out[1].shape[1], array_module(out[0])
        every, metric = lists.slots(view.hidden), self.quantizer.metric
        for rows, chunk, budget in self._chunks(queries, 0, 4 * min(k, len(every))):
            (vectors, chunk), own, best = view.most_exact_storage(chunk), view.filter.of(rows), None
            for part in chunk_slices(len(every), max(1, budget // 3 // (4 * vectors.codec.dim))):
                slots = every[part]
                permitted = RowFilter(own, beside(lists.ids_at(slots), slots)) if own else RowFilter()
                stored = StoredRows.in_place(self.call.card, self.engine.decode(vectors, slots), metric)
                blocks = [found for _, found in stored.nearest(chunk, k, permitted, max(1, budget // 2))]
                distances, numbers = map(xp.concatenate, zip(*blocks, strict=True))
                best = extend(best, (distances, numbers), part.start, min(k, part.stop), metric)
            assert best is not None
            best = best[0], xp.where(best[1] < 0, -1, beside(lists.ids_at(every[best[1]]), every))
            for array, values, missing in zip(out, best, (padding(metric), -1), strict=True):
                array[rows, : values.shape[1]] = values
                array[rows, values.shape[1] :] = missing

    def _chunks(self, queries: Array, nprobe: int, kept: int) -> Iterator[tuple[slice, Array, int]]:
        """Prepared queries, each to have `kept` results, and the bytes that are left for the scan."""
        few = self.max_memory is None and len(queries) <= FEW_QUERIES and nprobe
        budget = SMALL_BYTES if few else scratch_budget(self.call.card, self.max_memory)
        design = self.store.design
        dim, nlist, held = (
            design.codec.dim,
            design.nlist,
            plan.query_bytes(design.codec.dim, nprobe, kept, design.rotates),
        )
        # Its bound for each centre is gone before the scan begins.
        chunk_rows = max(1, min(budget // (2 * held), budget // (held + 4 * nlist + 4 * dim)))
        left = max(1, budget - held * min(chunk_rows, len(queries)))  # alike for all, so that they reuse one block
        for rows in chunk_slices(len(queries), chunk_rows, progress=self.progress):
            chunk = self.store.prepared(self.call.place(queries if chunk_rows >= len(queries) else queries[rows]))
            yield rows, chunk, left


def _kinds(sets: tuple[IdSet, ...]) -> Array:
    """A number for each set, equal where the sets are the same object."""
    return np.unique(np.fromiter(map(id, sets), np.uint64), return_inverse=True)[1]
