"""Tunes one state of an IVF index, against its original rows or against what it keeps of them."""

from functools import partial

import numpy as np

from warpbook.index import tuning
from warpbook.index.base import IndexCall
from warpbook.index.ivf import sampling
from warpbook.index.ivf.search import StoreSearch
from warpbook.index.ivf.store import IVFStore
from warpbook.index.recall import Truth, query_rows
from warpbook.index.stopping import Probing
from warpbook.runtime.arrays import Array
from warpbook.search.filters import Filter
from warpbook.search.vectors import Found, require_finite


def truth_among(call: IndexCall, x: Array, queries: Array | None, k: int, metric: str) -> Truth:
    asked = call.place(x[query_rows(len(x), k)]) if queries is None else queries
    try:
        return Truth.of_rows(x, asked, k, metric, call.device, stored_rows=queries is None)
    except ValueError:
        require_finite(x, "x")  # for the row's number in all of x
        raise


def truth_within(call: IndexCall, store: IVFStore, queries: Array | None, k: int) -> Truth:
    lists, is_sampled = store.parts[1], queries is None
    if queries is None:
        queries = store.rows_at(lists.slots(lists.dead)[call.place(query_rows(len(store), k))])
    return Truth.of_search(
        StoreSearch(call, store, Probing(lists.nlist), refine=0).exact,
        queries,
        k,
        store.design.metric,
        stored_rows=is_sampled,
        rounding=store.rounding,
    )


class Trials:
    """Searches of one store, judged by a truth. With `ids`, that is of the rows `x`, which have those."""

    def __init__(self, call: IndexCall, store: IVFStore, truth: Truth, x: Array = None, ids: Array = None) -> None:
        self._call, self._store, self._truth, self._order = call, store, truth, None
        self._taken = store.taken
        if ids is not None:
            self._order = store.engine.xp.argsort(ids)
            self._ascending = ids[self._order]
            if (self._ascending[1:] == self._ascending[:-1]).any():  # an id does not tell which row was found
                numbers = store.engine.xp.arange(len(x), dtype=np.int64)
                self._store, self._order = store.emptied().added(call, x, numbers, None, False), None

    def tuned(self, recall: float, refine: float) -> tuning.Tuned:
        store, search = self._store, partial(self._search, refine)
        rule_for = sampling.rules_for(self._call, store)
        tuned = tuning.tuned(search, rule_for, self._truth, store.design.nlist, len(store), recall, refine)
        return tuned._replace(probing=tuned.probing.moved(self._taken))

    def recall_with(self, refine: float) -> float:
        """With some fixed number of probes."""
        probing = Probing(Probing.untuned(self._store.design.nlist).nprobe)
        return float(self._truth.recalls(partial(self._search, refine, probing=probing)).mean())

    def _search(self, refine: float, queries: Array, k: int, probing: Probing) -> Found:
        distances, found = StoreSearch(self._call, self._store, probing, refine).nearest(queries, k, Filter())
        if self._order is None:
            return distances, found
        xp = self._store.engine.xp
        places = xp.searchsorted(self._ascending[:-1], found)
        return distances, xp.where(self._ascending[places] == found, self._order[places], -1)
