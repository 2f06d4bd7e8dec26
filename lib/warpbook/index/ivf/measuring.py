"""Tunes one state of an IVF index, against its original rows or against what it keeps of them."""

import numpy as np

from warpbook.index import tuning
from warpbook.index.base import IndexCall
from warpbook.index.ivf.search import StoreSearch
from warpbook.index.ivf.store import IVFStore
from warpbook.index.recall import Truth, query_rows
from warpbook.index.stopping import Probing
from warpbook.runtime.arrays import Array, array_module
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


def tuned(
    call: IndexCall, store: IVFStore, refine: float, truth: Truth, recall: float, x: Array = None, ids: Array = None
) -> tuning.Tuned:
    """With `ids`, the truth is that of the rows `x`, which have those."""
    if ids is not None:
        xp = array_module(ids)
        order = xp.argsort(ids)
        ascending = ids[order]
        if (ascending[1:] == ascending[:-1]).any():  # an id does not tell which row was found
            store = store.emptied().added(call, x, xp.arange(len(x), dtype=np.int64), None, False)
            ids = None

    def search(queries: Array, k: int, probing: Probing) -> Found:
        distances, found = StoreSearch(call, store, probing, refine).nearest(queries, k, Filter())
        if ids is None:
            return distances, found
        places = xp.searchsorted(ascending[:-1], found)
        return distances, xp.where(ascending[places] == found, order[places], -1)

    def scan(queries: Array, k: int, nprobe: int) -> Found:
        is_all = nprobe == store.design.nlist  # which has a quicker way
        return StoreSearch(
            call, store, Probing.untuned(nprobe, recall=1) if is_all else Probing(nprobe), refine=0
        ).nearest(queries, k, Filter())

    return tuning.tuned(search, scan, truth, store.design.nlist, recall)
