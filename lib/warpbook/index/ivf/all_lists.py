"""Each query's best rows in all lists. Every way gives the same answer."""

from typing import cast

import numpy as np

from warpbook.index.codecs.codec import UNDERFLOW, summing_error
from warpbook.index.ivf import plan
from warpbook.index.ivf.engine import Engine, SearchView
from warpbook.index.ivf.gpu import GpuEngine
from warpbook.index.ivf.lists import beside
from warpbook.ops.knn import StoredRows
from warpbook.runtime.arrays import Array, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.filters import RowFilter
from warpbook.search.merging import extend
from warpbook.search.vectors import Found, NotFiniteError


def recorded_route(view: SearchView, shape: tuple[int, int], k: int) -> str | None:
    """How a GPU searches the codes for queries of this shape, if that is nothing but launches."""
    route = plan.all_lists_route(shape[0], view.permitted, view.lists.stored, shape[1], k, on_gpu=True)
    is_recorded = view.filter.allow is None if route == "scan" else route == "sweep" and not view.filter
    return route if is_recorded else None


def search(call: Call, engine: Engine, view: SearchView, queries: Array, out: Found, budget: int) -> None:
    lists, xp, on_host = view.lists, engine.xp, view.vectors.host_rows is not None
    sizes = len(queries), view.permitted, lists.stored, queries.shape[1], out[1].shape[1]
    route = plan.all_lists_route(*sizes, on_gpu=xp is not np)
    if route == "decode" and budget < plan.exact_search_bytes(queries.shape[1], out[1].shape[1]):
        route = "scan"
    if route == "decode" and view.vectors.codec.has_term:  # which decoded rows lack
        route = "scan"
    route = "decode" if on_host else route
    if isinstance(view.filter.allow, tuple):
        engine.nearest_allowed(view, queries, out)
    elif route == "sweep":
        cast(GpuEngine, engine).sweep(view, queries, out, budget)
    elif route == "scan":
        engine.nearest(view, queries, out, budget)
    elif route == "measure":
        if not xp.isfinite(queries).all():
            raise NotFiniteError
        engine.rescore(view, queries, (None, lists.slots(view.hidden)[None]), out, budget)
    elif len(unsure := _by_exact_search(call, engine, view, queries, out, budget)) and not on_host:
        numbers = call.place(unsure)
        again = out[0][numbers], out[1][numbers]
        engine.nearest(view._replace(filter=view.filter.of(unsure.tolist())), queries[numbers], again, budget)
        out[0][numbers], out[1][numbers] = again


def _by_exact_search(call: Call, engine: Engine, view: SearchView, queries: Array, out: Found, budget: int) -> Array:
    """Decodes the permitted rows, lets `knn` pick a few more than k, and scores those as a scan would.

    The two round differently, so it returns the queries for which a row that `knn` left out could be among the best.
    """
    vectors, turned, lists, xp, metric = (
        view.vectors,
        view.turned(queries),
        view.lists,
        engine.xp,
        view.quantizer.metric,
    )
    every, dim, k = lists.slots(view.hidden), vectors.codec.dim, out[1].shape[1]
    wanted, best, largest = k + 6 + k // 8, None, 0.0
    for part in chunk_slices(len(every), max(1, budget // 2 // (4 * dim))):
        slots = every[part]
        permitted = RowFilter(view.filter, beside(lists.ids_at(slots), slots)) if view.filter else RowFilter()
        rows = engine.decode(vectors, slots)
        if metric != "l2":
            largest = max(largest, float(rows.max()), -float(rows.min()))
        stored = StoredRows.in_place(call.card, rows, metric)
        blocks = [found for _, found in stored.nearest(turned, wanted, permitted, max(1, budget // 2))]
        distances, numbers = map(xp.concatenate, zip(*blocks, strict=True))
        best = extend(best, (distances, numbers), part.start, min(wanted, part.stop), metric)
        del rows, stored  # the next ones take their place
    assert best is not None
    engine.rescore(view, queries, (None, xp.where(best[1] < 0, -1, every[best[1]])), out, budget)
    if len(every) <= wanted:
        return np.arange(0)

    last, kth = (to_host(column.astype(np.float64)) for column in (best[0][:, -1], out[0][:, k - 1]))
    lengths = np.sqrt(to_host(xp.square(turned.astype(np.float64)).sum(axis=1)))
    if metric == "l2":
        gap, sizes = last - kth, last + np.sqrt(last) * (lengths + dim**0.5 * float(abs(vectors.codec.origins).max()))
    else:
        gap, sizes = kth - last, lengths * dim**0.5 * largest
    return np.flatnonzero((to_host(best[1][:, -1]) >= 0) & ~(gap > 2 * summing_error(dim) * (sizes + UNDERFLOW)))
