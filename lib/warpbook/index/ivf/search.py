"""Takes a search to the device in the rounds of `stopping.py`, a chunk of queries at a time.

A query's rounds depend only on the query and the sizes of its filter's sets. How queries are grouped, and which way a
round is computed, changes only the time.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import numpy as np

from warpbook.index import shortlists
from warpbook.index.ivf import all_lists, plan, replay
from warpbook.index.ivf.engine import SearchView
from warpbook.index.ivf.fetching import fetched
from warpbook.index.ivf.gpu import GpuEngine
from warpbook.index.ivf.lists import Batch, Lists, beside
from warpbook.index.ivf.store import SMALL_BYTES, IVFStore
from warpbook.index.ivf.structs import padded
from warpbook.index.stopping import Probing, Rule, probes_for, rule_from, shares_of, start_for
from warpbook.runtime.arrays import Array, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.kernels import ceil_div
from warpbook.runtime.memory import scratch_budget
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.filters import Filter, IdSet, Marked, OwnSets
from warpbook.search.ranges import RangeCollector
from warpbook.search.vectors import Found

FEW_QUERIES = 16  # their scratch is small
OWN_SEARCH_PAIRS = 1 << 22  # queries times allowed ids: from here, measuring each pair costs more than a call does
LIGHT_DENIAL = 1 / 32  # of the rows. A set that denies fewer is not worth a mask of its own.


class StoreSearch:
    """One call's search of a trained store."""

    def __init__(
        self,
        call: Call,
        store: IVFStore,
        probing: Probing,
        refine: float,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> None:
        self.call, self.store, self.engine, (self.quantizer, self.lists) = call, store, store.engine, store.parts
        self.probing, self.refine, self.max_memory, self.progress = probing, refine, max_memory, progress
        self.first = 0  # the probes of a first round without a filter, once they are known
        self._has_room = False  # whether the results go to pinned memory
        self._begun: replay.Begun | None = None
        self._is_first = True
        # The first that ran on the caller's own queries, and the rows that it was permitted.
        self.replayed: tuple[replay.Replay, int] | None = None

    def nearest(self, queries: Array, k: int, filter: Filter, begun: replay.Begun | None = None) -> Found:
        """The results of a few queries on the host may lie there too. It finishes what a shortcut has `begun`."""
        shape, card = (len(queries), k), self.call.card
        if card and 0 < len(queries) * k <= replay.MOST_RESULTS and not is_cupy(queries) and is_cupy(self.lists.ids):
            self._has_room, out = True, replay.room.for_results(card.index, shape)
        else:
            self._has_room = False
            out = (
                begun.out
                if begun
                else (self.call.output(None, shape, np.float32), self.call.output(None, shape, np.int64))
            )
        self._begun = begun
        for members, view, rule in self._groups(filter, len(queries), k):
            self._fill(view, rule, queries, members, out)
        return replay.room.results() if self._has_room else out

    def within(self, queries: Array, filter: Filter, limit: float, hits: RangeCollector) -> None:
        """The radius stands in for a first round's limit."""
        nlist, score = self.lists.nlist, -limit if self.quantizer.inner_product else limit
        for members, view, rule in self._groups(filter, len(queries), None):
            probes = np.full(len(members), view.nprobe)
            if rule and rule.steps:
                more = sorted({step[2] for step in rule.steps})
                coarser = np.array([rule.first, *more[1::2], nlist])  # each may be a search
                for rows, chunk, budget in self._chunks(queries, members, view.nprobe, plan.USUAL_HITS, widens=True):
                    wanted = probes_for(
                        rule, self.engine.levels(view, chunk, budget), np.full(len(chunk), score), nlist
                    )
                    probes[rows] = coarser[coarser.searchsorted(wanted)]
                    if self.call.card and not view.most_exact.of_full_rows:
                        part = view._replace(filter=_filter_of(view.filter, members[rows], len(queries)))
                        engine, numbers = cast(GpuEngine, self.engine), self.call.place(members[rows])
                        for query, distances, ids in engine.within_each(part, chunk, rule, probes[rows], limit, hits):
                            hits.keep(numbers[query], distances, ids)
            for nprobe in np.unique(probes[probes > 0]).tolist():
                some = members[probes == nprobe]
                for rows, chunk, budget in self._chunks(queries, some, nprobe, 0):
                    part = view._replace(nprobe=nprobe, filter=_filter_of(view.filter, some[rows], len(queries)))
                    for own in self._on_device(part.most_exact, chunk, budget):
                        for query, distances, ids in self.engine.within(own, chunk, limit, hits, budget):
                            hits.keep(self.call.place(some[rows])[query], distances, ids)

    def exact(self, queries: Array, k: int) -> Found:
        """Among all rows of the most exact storage."""
        return self._in_all_lists(self._view(Filter(), self.lists.nlist).most_exact, queries, k)

    def best_slots(self, queries: Array, k: int, exactly: bool) -> Found:
        """Among all rows, by their codes or `exactly`."""
        view = self._view(Filter(), self.lists.nlist)._replace(gives_slots=True)
        return self._in_all_lists(view.most_exact if exactly else view, queries, k)

    def _in_all_lists(self, view: SearchView, queries: Array, k: int) -> Found:
        out = self._empty(len(queries), k)
        for rows, chunk, budget in self._chunks(queries, np.arange(len(queries)), view.nprobe, k):
            all_lists.search(self.call, self.engine, view, chunk, (out[0][rows], out[1][rows]), budget)
        return out

    def _fill(self, view: SearchView, rule: Rule | None, queries: Array, members: Array, out: Found) -> None:
        """The members' rows of `out`."""
        k, (rows, nlist) = out[1].shape[1], (self.lists.count, self.lists.nlist)
        misses = shortlists.misses_for(self.probing, rule, nlist) if self.refine else 0
        if rule and not k <= rule.watched <= rows:
            rule = rule._replace(watched=min(max(k, rule.watched), rows))
        length = shortlists.first_length(k, self.refine, misses, rows)
        shortlists.lengthen(partial(self._fill_once, view, rule, misses, queries, out), members, length, rows)

    def _fill_once(
        self,
        view: SearchView,
        rule: Rule | None,
        misses: float,
        queries: Array,
        out: Found,
        members: Array,
        length: int,
    ) -> Array | None:
        """From shortlists of this `length`, unless that is 0. With `misses` it gives their `growths`."""
        k, in_all = out[1].shape[1], rule is not None and view.nprobe == self.lists.nlist
        kept = max(length or min(k, self.lists.count), rule.watched if rule else 0)
        is_plain = self.call.card and self.max_memory is None and not self.progress and len(members) == len(queries)
        route = all_lists.recorded_route(view, queries.shape, kept) if in_all and is_plain else "scan"
        repeat = partial(self._repeated, view, None if in_all else rule, misses, queries, out, length, kept)
        if not (is_plain and kept and len(queries) and route and (left := repeat(route == "sweep"))):
            return self._fill_chunks(view, rule, misses, queries, out, members, length, kept)
        wanted, growths = left
        if wanted is not None and length:
            again = self._fill_chunks(view, rule, misses, queries, out, late := np.flatnonzero(wanted), length, kept)
            if again is not None:
                growths[late] = again
        elif wanted is not None:
            budget = SMALL_BYTES if len(queries) <= FEW_QUERIES else scratch_budget(self.call.card, None)
            self._second_rounds(view, self.store.prepared(self.call.place(queries)), wanted, out, budget)
        return growths

    def _repeated(
        self,
        view: SearchView,
        rule: Rule | None,
        misses: float,
        queries: Array,
        out: Found,
        length: int,
        kept: int,
        sweeps: bool,
    ) -> tuple[Array, Array] | None:
        """What `Replay.run` gives, if the GPU has one."""
        if begun := self._begun:
            self._begun, self._is_first = None, False
            return begun.wanted, begun.growths
        engine, is_cosine = cast(GpuEngine, self.engine), self.store.design.metric == "cosine"
        is_pinned = self._has_room and queries.dtype == np.float32 and queries.size <= replay.MOST_VALUES
        source = replay.Source(queries.shape, is_pinned, is_cosine and is_pinned)
        is_first, self._is_first = self._is_first, False  # a later one has longer shortlists
        if not (known := engine.replay(view, rule, source, out[1].shape[1], length, misses, sweeps)):
            return None
        rows = queries if is_pinned else padded(self.store.prepared(self.call.place(queries)), queries.shape[1])
        if rows is queries and is_first:
            self.replayed = known, view.permitted
        return engine.repeat(known, view, replay.room.holding(queries) if is_pinned else rows.data.ptr, out, kept)

    def _fill_chunks(
        self,
        view: SearchView,
        rule: Rule | None,
        misses: float,
        queries: Array,
        out: Found,
        members: Array,
        length: int,
        kept: int,
    ) -> Array | None:
        k, in_all, growths = out[1].shape[1], rule is not None and view.nprobe == self.lists.nlist, []
        probes = 0 if in_all and isinstance(view.filter.allow, tuple) else view.nprobe  # those visit no list
        for rows, chunk, budget in self._chunks(queries, members, probes, kept, bool(rule and rule.steps)):
            found = out if len(chunk) == len(queries) else self._empty(len(chunk), k)
            part = view._replace(filter=_filter_of(view.filter, members[rows], len(queries))) if view.filter else view
            if length:
                growths.append(self._refined(part, rule, chunk, found, budget, length, misses))
            else:
                self._find(part, rule, chunk, found, budget)
            if found is not out:
                numbers = rows if len(members) == len(queries) else self.call.place(members[rows])
                out[0][numbers], out[1][numbers] = found
        return np.concatenate([to_host(own) for own in growths]) if misses and growths else None

    def _find(
        self,
        view: SearchView,
        rule: Rule | None,
        queries: Array,
        out: Found,
        budget: int,
        meanwhile: Callable[[], None] | None = None,
    ) -> Array | None:
        """By the codes. It gives the probes of any second rounds that came after `meanwhile`."""
        if rule is not None and view.nprobe == self.lists.nlist:
            all_lists.search(self.call, self.engine, view, queries, out, budget)
            return None
        if (wanted := self.engine.nearest(view, queries, out, budget, rule, meanwhile)) is not None:
            self._second_rounds(view, queries, wanted, out, budget)
        return wanted

    def _refined(
        self, view: SearchView, rule: Rule | None, queries: Array, out: Found, budget: int, length: int, misses: float
    ) -> Array | None:
        """A GPU refines without waiting to hear of second rounds that are left, and then does those queries again."""
        listed, growths = self._empty(len(queries), length), list[Array]()
        rescore = partial(self.engine.rescore, view.most_exact._replace(filter=Filter()), budget=budget, misses=misses)

        def refine() -> None:
            growths.append(rescore(queries, listed, out))

        late = self._find(view._replace(gives_slots=True), rule, queries, listed, budget, refine)
        if not growths:
            refine()
        elif late is not None:
            some = self.call.place(np.flatnonzero(late))
            found = self._empty(len(some), out[1].shape[1])
            if (again := rescore(queries[some], (listed[0][some], listed[1][some]), found)) is not None:
                growths[0][some] = again
            out[0][some], out[1][some] = found
        return growths[0]

    def _second_rounds(self, view: SearchView, queries: Array, wanted: Array, out: Found, budget: int) -> None:
        """For prepared queries that the engine has left wanting, as it would have done it."""
        width = out[1].shape[1]
        for nprobe in sorted(set(wanted.tolist()) - {0}):
            members = np.flatnonzero(wanted == nprobe)
            for rows, chunk, left in self._chunks(
                queries, members, nprobe, min(width, self.lists.count), budget=budget
            ):
                found = out if len(chunk) == len(queries) else self._empty(len(chunk), width)
                part = view._replace(nprobe=nprobe, filter=_filter_of(view.filter, members[rows], len(queries)))
                if nprobe == self.lists.nlist:
                    all_lists.search(self.call, self.engine, part, chunk, found, left)
                else:
                    self.engine.nearest(part, chunk, found, left)
                if found is not out:
                    numbers = self.call.place(members[rows])
                    out[0][numbers], out[1][numbers] = found

    def _empty(self, queries: int, k: int) -> Found:
        return self.engine.xp.empty((queries, k), np.float32), self.engine.xp.empty((queries, k), np.int64)

    def _on_device(self, view: SearchView, queries: Array, budget: int) -> Iterator[SearchView]:
        """Views that together have the probed rows. Those on the host come a part at a time, as lists of their own."""
        vectors, lists, xp = view.vectors, view.lists, self.engine.xp
        if vectors.host_rows is None:
            yield view
            return
        is_probed, slots = xp.zeros(lists.nlist, bool), lists.slots(view.hidden)
        is_probed[self.engine.probed_lists(view, queries, budget)] = True
        slots = slots[is_probed[lists.labels_at(slots)]]
        for part in chunk_slices(len(slots), max(1, budget // 4 // vectors.host_rows.codes.shape[1])):
            some, card = slots[part], self.call.card
            codes = (
                vectors.codes_at(some) if card is None else fetched(card, vectors, some).rows_at(xp.arange(len(some)))
            )
            batch = Batch(lists.labels_at(some), (codes,), lists.ids_at(some))
            own = Lists.empty(lists.nlist, (vectors.codec.empty_pool(xp),), "int64").with_room(len(some))
            yield view._replace(lists=self.engine.append(own, batch), hidden=None, permitted=len(some))

    def _groups(self, filter: Filter, queries: int, k: int | None) -> Iterator[tuple[Array, SearchView, Rule | None]]:
        """Queries that can be searched together, with their rule unless their probes are fixed."""
        probing, lists = self.probing, self.lists
        rule = probing.rule_for(k, is_filtered=bool(filter))
        first = self.first = probing.first_by(rule, lists.nlist)
        if not (queries and lists.count) or self.store.design.codec.like_faiss:
            yield np.arange(queries), self._view(filter, first), None
        elif not filter:
            yield np.arange(queries), self._view(filter, first), rule
        elif isinstance(filter.allow, Marked) and filter.deny is None:  # hiding the others counts them
            view = self._view(filter, first)
            start = self._start(rule, view.permitted / lists.count)
            yield np.arange(queries), view._replace(nprobe=start), rule_from(start, rule)
        else:
            allowed, denied = set_sizes(filter, queries, lists.count)
            shares = shares_of(allowed, denied, lists.count)
            starts = np.full(queries, self._start(rule, float(shares.min())))
            if starts[0] != self._start(rule, float(shares.max())):  # they only fall as the share rises
                distinct, places = np.unique(shares, return_inverse=True)
                starts = np.array([self._start(rule, share) for share in distinct.tolist()])[places]
            for members, own in _by_sets(filter, allowed, denied > LIGHT_DENIAL * lists.count):
                view = self._view(own, first)
                for start in np.flatnonzero(np.bincount(starts[members])).tolist():
                    yield members[starts[members] == start], view._replace(nprobe=start), rule_from(start, rule)

    def _start(self, rule: Rule | None, share: float) -> int:
        return start_for(rule, self.first, self.lists.nlist, share)

    def _view(self, filter: Filter, nprobe: int) -> SearchView:
        lists, shared = self.lists, filter.shared
        hidden, permitted = self.engine.hide(lists, shared) if shared and lists.count else (lists.dead, lists.count)
        return SearchView(self.quantizer, lists, nprobe, hidden, permitted, filter.per_query)

    def _chunks(
        self, queries: Array, members: Array, nprobe: int, kept: int, widens: bool = False, budget: int = 0
    ) -> Iterator[tuple[slice, Array, int]]:
        """Prepared members, each to have `kept` results, and the bytes that are left for the scan.

        With a `budget`, the queries are themselves such a chunk.
        """
        count, design, card, is_prepared = len(members), self.store.design, self.call.card, budget > 0
        if not is_prepared:
            few = self.max_memory is None and count <= FEW_QUERIES
            budget = SMALL_BYTES if few else scratch_budget(card, self.max_memory)
        dim, nlist = design.codec.dim, design.nlist
        held = plan.query_bytes(dim, nprobe, kept, design.rotates)
        if widens and card:
            more, chunk_rows = plan.widening_bytes(dim, nlist, kept), plan.most_widened(nlist)
            chunk_rows, held = min(chunk_rows, budget // (3 * held + more)), held + more
        else:  # its bound for each centre is gone before the scan begins
            chunk_rows = min(budget // (2 * held), budget // (held + 4 * nlist + 4 * dim))
        chunk_rows = ceil_div(count, ceil_div(count, max(1, chunk_rows))) if count else 1
        left = max(1, budget - held * chunk_rows)  # alike for all, so that they reuse one block
        progress, self.progress = self.progress, False  # the first round stands for all
        for rows in chunk_slices(count, chunk_rows, progress=progress):
            if count < len(queries):
                some = queries[beside(members[rows], queries)]
            else:
                some = queries if chunk_rows == count else queries[rows]
            yield rows, some if is_prepared else self.store.prepared(self.call.place(some)), left


def _filter_of(filter: Filter, members: Array, queries: int) -> Filter:
    return filter.of(members.tolist()) if filter and len(members) < queries else filter


def set_sizes(filter: Filter, queries: int, rows: int) -> tuple[Array, Array]:
    """Of each query's `allow` and `deny`."""
    return _sizes(filter.allow, queries, rows), _sizes(filter.deny, queries, 0)


def _sizes(sets: IdSet | tuple[IdSet, ...] | None, queries: int, default: int) -> Array:
    if isinstance(sets, tuple):
        return OwnSets.of(sets).sizes
    return np.full(queries, default if sets is None else len(sets))


def _by_sets(filter: Filter, allowed: Array, denies_many: Array) -> Iterator[tuple[Array, Filter]]:
    """Queries with the same large sets, which become a mask, and then all the others with the whole filter."""
    alone = np.zeros(len(allowed), bool)
    if filter.per_query:
        group_of, *others = (OwnSets.of(sets).places for sets in (filter.allow, filter.deny) if isinstance(sets, tuple))
        for places in others:
            group_of = np.unique(group_of * (places.max() + 1) + places, return_inverse=True)[1]
        group_sizes = np.bincount(group_of)
        if isinstance(filter.allow, tuple):
            alone = (allowed * group_sizes[group_of] > OWN_SEARCH_PAIRS) | (allowed > OWN_SEARCH_PAIRS // 64)
            alone &= not isinstance(filter.allow[0], Marked)
        else:
            alone = denies_many
        for group in np.unique(group_of[alone]):
            members = np.flatnonzero(group_of == group)
            yield members, filter.of(int(members[0]))
    if not alone.all():
        yield np.flatnonzero(~alone), filter
