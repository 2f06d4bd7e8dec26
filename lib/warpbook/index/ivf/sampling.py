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
    """Some stored rows and their `blends` as queries, and their best rows in all lists, by the codes."""

    queries: Array
    scores: Array  # on the host
    lists: Array
    is_own: Array  # on the host, for the rows alone


Rules = Callable[[float], Rule]  # from the share of the best rows that may be missed


def rules_for(call: Call, store: IVFStore) -> Rules:
    def deep_search(picked: Array, count: int) -> Neighbours:
        lists = store.parts[1]
        queries = with_blends(store.rows_at(own := lists.slots(lists.dead)[call.place(picked)]))
        found = StoreSearch(call, store, Probing(lists.nlist), refine=0).best_slots(queries, count)
        is_own = to_host(found[1][: len(own)] == own[:, None])
        return Neighbours(queries, costs_of(found, store.design.metric), lists.labels_at(found[1]), is_own)

    return rules_by(deep_search, store, len(store))


def with_blends(rows: Array) -> Array:
    """The rows, and then the means of some that lie far apart among them."""
    parts = rows[: len(rows) // BLENDED * BLENDED].reshape(BLENDED, -1, rows.shape[1])
    return array_module(rows).concatenate([rows, (parts / BLENDED).sum(axis=0, dtype=rows.dtype)])


def rules_by(deep_search: Callable[[Array, int], Neighbours], store: IVFStore, rows: int) -> Rules:
    """For so many `rows` around this store's centres. `deep_search` takes the numbers of some, and how many to find."""
    first = stopping.first_for(nlist := store.design.nlist)
    if rows < FEWEST_ROWS or first == nlist:
        return lambda misses: Rule(nlist)
    quantizer, picked = store.parts[0], query_rows(rows)
    queries, scores, labels, is_own = deep_search(picked[:: max(1, len(picked) // QUERIES)], HIDDEN[-1] + BEYOND)
    levels, needed = _among_centres(store, queries, labels, first)

    # Neither a row nor its copies would be there for a fresh query.
    counts, is_blend = np.isfinite(scores), np.arange(len(scores)) >= len(is_own)
    counts[~is_blend] = scores[~is_blend] != np.where(is_own, scores[~is_blend], np.inf).min(axis=1, keepdims=True)
    places, samples = counts.cumsum(axis=1), []
    for depth, blends in (*((depth, False) for depth in HIDDEN), (BLENDED, True)):
        some = np.flatnonzero((places[:, -1] >= depth + WATCHED) & (is_blend == blends))
        left = counts[some] & (places[some] > depth)
        seen = (left & (needed[some] <= first)).cumsum(axis=1) < WATCHED
        limits = scores[some, np.minimum(seen.sum(axis=1), scores.shape[1] - 1)]
        best = needed[some][left & (places[some] <= depth + WATCHED)].reshape(-1, WATCHED)
        samples.append((levels[some], limits, best, np.full(len(some), depth == 0), is_blend[some]))

    (levels, limits, *_), scale = samples[0], 1.0
    if quantizer.inner_product and (total := np.abs(limits).sum()):
        scale = float(np.float32(min(np.abs(levels[:, 0]).sum(dtype=np.float64) / total, stopping.HUGE)))
    sample = Sample(*map(np.concatenate, zip(*samples, strict=True)))
    return partial(stopping.fitted, sample, first, nlist, scale=scale)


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
