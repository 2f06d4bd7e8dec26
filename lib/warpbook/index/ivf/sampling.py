"""Searches for some of an index's own rows, to learn how many probes a query of some hardness needs.

One deep search of all lists stands for several. With its nearest rows hidden, a row is as hard a query as a question
among documents, or one under a hostile filter. The mean of a few rows stands for a query between topics.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from warpbook.index import stopping
from warpbook.index.ivf.search import StoreSearch
from warpbook.index.ivf.store import IVFStore
from warpbook.index.recall import costs_of, query_rows
from warpbook.index.stopping import WATCHED, Probing, Rule, Sample
from warpbook.runtime.arrays import Array, array_module, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.streaming import chunk_slices

FEWEST_ROWS = 2048  # fewer tell too little, and are all searched in no time
QUERIES = 600
HIDDEN = (0, 20, 100, 500)  # nearest rows
BLENDED = 3  # rows to a mean
BEYOND = 128  # rows after the hidden ones, among which the first round's best nearly always are
RANKED_CENTRES = 1 << 22  # for all queries together, at a time


class Neighbours(NamedTuple):
    """Some stored rows and their `blends` as queries, and their best rows in all lists."""

    queries: Array
    scores: Array  # on the host
    lists: Array
    names: Array  # which tell the rows apart
    is_own: Array  # on the host, for the rows alone


Rules = Callable[[float], Rule]  # from the share of the best rows that may be missed


def rules_for(call: Call, store: IVFStore) -> Rules:
    def deep_search(picked: Array, count: int, exactly: bool) -> Neighbours:
        lists = store.parts[1]
        queries = with_blends(store.rows_at(own := lists.slots(lists.dead)[call.place(picked)]))
        found = StoreSearch(call, store, Probing(lists.nlist), refine=0).best_slots(queries, count, exactly)
        is_own = to_host(found[1][: len(own)] == own[:, None])
        return Neighbours(queries, costs_of(found, store.design.metric), lists.labels_at(found[1]), found[1], is_own)

    return rules_by(deep_search, store, len(store))


def with_blends(rows: Array) -> Array:
    """The rows, and then the means of some that lie far apart among them."""
    parts = rows[: len(rows) // BLENDED * BLENDED].reshape(BLENDED, -1, rows.shape[1])
    return array_module(rows).concatenate([rows, (parts / BLENDED).sum(axis=0, dtype=rows.dtype)])


def rules_by(deep_search: Callable[[Array, int, bool], Neighbours], store: IVFStore, rows: int) -> Rules:
    """For so many `rows` around this store's centres.

    `deep_search` takes the numbers of some, how many to find, and whether by the full rows in place of the codes.
    """
    first = stopping.first_for(nlist := store.design.nlist)
    if rows < FEWEST_ROWS or first == nlist:
        return lambda misses: Rule(nlist)
    quantizer, design, picked = store.parts[0], store.design, query_rows(rows)
    search = partial(deep_search, picked[:: max(1, len(picked) // QUERIES)], HIDDEN[-1] + BEYOND)

    # Product codes draw rows towards their centres, so the best by those lie in nearer lists than the truly best.
    coded = search(False)
    true = search(True) if design.full and not (design.codec.keeps_neighbours or design.codec.has_term) else coded
    levels, needed = _among_centres(
        store, coded.queries, array_module(true.lists).hstack([coded.lists, true.lists]), first
    )
    (coded_needs, true_needs), places = np.hsplit(needed, 2), _places(true)
    coded_places = places if true is coded else _places_in(to_host(true.names), places, to_host(coded.names))

    is_blend, samples = np.arange(len(places)) >= len(true.is_own), []
    for depth, blends in (*((depth, False) for depth in HIDDEN), (BLENDED, True)):
        some = np.flatnonzero((places.max(axis=1) >= depth + WATCHED) & (is_blend == blends))
        seen = ((coded_places[some] > depth) & (coded_needs[some] <= first)).cumsum(axis=1) < WATCHED
        limits = coded.scores[some, np.minimum(seen.sum(axis=1), seen.shape[1] - 1)]
        best = true_needs[some][(places[some] > depth) & (places[some] <= depth + WATCHED)].reshape(-1, WATCHED)
        samples.append((levels[some], limits, best, np.full(len(some), depth == 0), is_blend[some]))

    (levels, limits, *_), scale = samples[0], 1.0
    if quantizer.inner_product and (total := np.abs(limits).sum()):
        scale = float(np.float32(min(np.abs(levels[:, 0]).sum(dtype=np.float64) / total, stopping.HUGE)))
    sample = Sample(*map(np.concatenate, zip(*samples, strict=True)))
    return partial(stopping.fitted, sample, first, nlist, scale=scale)


def _places(found: Neighbours) -> Array:
    """Of each query's rows, from 1. Neither a row nor its copies would be there for a fresh query, so they get 0."""
    counts, own = np.isfinite(found.scores), found.scores[: len(found.is_own)]
    counts[: len(own)] = own != np.where(found.is_own, own, np.inf).min(axis=1, keepdims=True)
    return counts.cumsum(axis=1) * counts


def _places_in(names: Array, places: Array, wanted: Array) -> Array:
    """Those of each query's `wanted` rows. One that is not among its `names` comes after them all."""
    order = names.argsort(axis=1)
    names, places = (np.take_along_axis(x, order, axis=1) for x in (names, places))
    at = np.array([own[:-1].searchsorted(some) for own, some in zip(names, wanted, strict=True)])
    is_there = np.take_along_axis(names, at, axis=1) == wanted
    return np.where(is_there, np.take_along_axis(places, at, axis=1), names.shape[1] + 1)


def _among_centres(store: IVFStore, queries: Array, labels: Array, first: int) -> tuple[Array, Array]:
    """On the host: the queries' levels, and the probes that it takes to reach each of their `labels`."""
    quantizer, xp = store.parts[0], store.engine.xp
    (origin, centred, squares), inner_product = quantizer.centred(), quantizer.coarse.inner_product
    queries, parts = quantizer.rotated(store.prepared(queries)), []
    for rows in chunk_slices(len(queries), max(1, RANKED_CENTRES // len(centred))):
        some = queries[rows].astype(np.float64)
        if inner_product:
            scores = -(some @ centred.T) - (some @ origin)[:, None]
        else:
            scores = xp.square(some - origin).sum(axis=1)[:, None] + squares - 2 * (some - origin) @ centred.T
        order, each = xp.argsort(scores, axis=1), xp.arange(len(some))[:, None]
        ranks = xp.empty(order.shape, np.int32)
        ranks[each, order] = xp.arange(1, len(centred) + 1, dtype=np.int32)
        ends = scores[each, order[:, : first : first - 1]]
        parts.append([to_host(x) for x in (ends, scores.mean(axis=1), ranks[each, labels[rows]])])
    ends, means, needed = map(np.concatenate, zip(*parts, strict=True))
    return stopping.levels_of(ends[:, 0], ends[:, 1], means, to_host(queries), quantizer.centre_length), needed
