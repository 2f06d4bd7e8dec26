"""An index as one part of a larger one. It searches exactly as it is told, and gives what merging the parts takes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from warpbook.index.ivf.engine import SearchView
from warpbook.index.ivf.inverted import OVERFLOW, InvertedIndex
from warpbook.index.ivf.search import StoreSearch, set_sizes
from warpbook.index.searching import Queries
from warpbook.index.shortlists import in_order_of
from warpbook.index.stopping import Probing, Rule
from warpbook.runtime.arrays import Array, to_host
from warpbook.search.filters import Filter
from warpbook.search.ranges import RangeCollector, Ranges, farthest_within
from warpbook.search.vectors import Found, naming_bad_rows


class Best(NamedTuple):
    """Each query's best rows by their codes, in order and on the host. A missing one has the id -1."""

    scores: Array  # distances, or negated similarities
    ids: Array
    lists: Array  # which break ties
    refined: Array  # the scores of the full rows, or None


class _PartSearch(StoreSearch):
    """How many rows a filter leaves here, or a round finds, says nothing about the whole. So neither widens it."""

    def _start(self, rule: Rule | None, share: float) -> int:
        return self.first

    def _groups(self, filter: Filter, queries: int, k: int | None) -> Iterator[tuple[Array, SearchView, Rule | None]]:
        for members, view, rule in super()._groups(filter, queries, k):
            if k is not None:
                view, rule = (
                    view._replace(gives_slots=True),
                    Rule(self.first) if self.first == self.lists.nlist else None,
                )
            yield members, view, rule

    def best(self, queries: Array, count: int, filter: Filter, refines: bool, exactly: bool) -> Best:
        """By the store's own ids."""
        sign = -1 if self.quantizer.inner_product else 1
        distances, slots = self.best_slots(queries, count, True) if exactly else self.nearest(queries, count, filter)
        present, refined = self.engine.xp.maximum(slots, 0), None
        ids, lists = to_host(self.lists.ids_at(present)), to_host(self.lists.labels_at(present))
        if refines:
            view, out = self._view(Filter(), 1).most_exact._replace(gives_slots=True), self._empty(*slots.shape)
            for rows, chunk, budget in self._chunks(queries, np.arange(len(queries)), 0, count):
                self.engine.rescore(view, chunk, (None, slots[rows]), (out[0][rows], out[1][rows]), budget)
            refined = in_order_of(to_host(slots), to_host(out[1]), sign * to_host(out[0]))
        return Best(sign * to_host(distances), np.where(to_host(slots) < 0, -1, ids), lists, refined)

    def levels(self, queries: Array) -> Array:
        view = self._view(Filter(), self.probing.nprobe)
        chunks = self._chunks(queries, np.arange(len(queries)), view.nprobe, 0)
        return np.concatenate([self.engine.levels(view, chunk, budget) for _, chunk, budget in chunks])


def best(
    index: InvertedIndex, asked: Queries, nprobe: int, count: int, refines: bool, exactly: bool = False, **options: Any
) -> Best:
    """Among just `nprobe` lists, or `exactly` among all full rows. The index must have rows."""
    shape, (store, table) = (len(asked.vectors), count), (index._state.store, index._state.table)
    refined = np.empty(shape, np.float32) if refines else None
    found = Best(np.empty(shape, np.float32), np.empty(shape, np.int64), np.empty(shape, np.int32), refined)
    with index._call("search") as call, naming_bad_rows(OVERFLOW):
        for members, filter in asked._replace(table=table).by_filter(call):
            search = _PartSearch(call, store, Probing(nprobe), 0, **options)
            own = search.best(call.place(asked.vectors[members]), count, filter, refines, exactly)
            for whole, part in zip(found, own, strict=True):
                if whole is not None:
                    whole[members] = part
    return found if table is None else found._replace(ids=table.ids_of(found.ids))


def levels(index: InvertedIndex, queries: Array, first: int) -> Array:
    """As `stopping.levels_of` gives them."""
    with index._call("search") as call:
        return _PartSearch(call, index._store, Probing(first), 0).levels(queries)


def sizes(index: InvertedIndex, asked: Queries) -> Array:
    """How many rows each query is allowed, and how many it is denied."""
    counts, state = np.empty((2, len(asked.vectors)), np.int64), index._state
    with index._call("search") as call:
        for members, filter in asked._replace(table=state.table).by_filter(call):
            counts[:, members] = set_sizes(filter, len(members), len(state.store))
    return counts


def within(
    index: InvertedIndex, asked: Queries, rule: Rule, radius: float, most: int | None, **options: Any
) -> tuple[Array, Array, Array]:
    """What `range_search` gives by this rule, whatever share of these rows the filter leaves."""
    state, limit = index._state, farthest_within(radius, index.metric, np.float32)
    with index._call("range_search") as call, naming_bad_rows(OVERFLOW):

        def search(queries: Array, filter: Filter) -> Ranges:
            hits = RangeCollector(state.store.engine.xp, len(queries), index.metric, np.float32, most)
            _PartSearch(call, state.store, Probing(rule.first, general=rule), 0, **options).within(
                queries, filter, limit, hits
            )
            return hits.finish()

        return asked._replace(table=state.table).within(call, search, index.metric, most, True).result(call)


def ids_in(index: InvertedIndex, lists: Array) -> tuple[Array, Array]:
    """The list and the id of each row in these lists."""
    with index._call("sampling") as call:
        labels, ids = np.repeat(np.arange(index.nlist), index.list_sizes), index._state.ids(call)
        places = np.flatnonzero(np.isin(labels, lists))
        return labels[places], to_host(ids[call.place(places)] if call.holds(ids) else ids[places])


def exact(index: InvertedIndex, queries: Array, k: int) -> tuple[Found, tuple[Array, Array] | None]:
    """Among all rows of the most exact storage, with the codec's rounding of each that is found."""
    with index._call("tune") as call:
        store = index._store
        distances, ids = StoreSearch(call, store, Probing(index.nlist), refine=0).exact(call.place(queries), k)
        return (to_host(distances), to_host(ids)), store.rounding(ids.ravel())
