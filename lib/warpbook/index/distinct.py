"""`distinct=True`: each id once, by its best row."""

from collections.abc import Callable
from typing import Any

import numpy as np

from warpbook.index.searching import Queries
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.call import Call
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.results import Results
from warpbook.search.vectors import Blocks, Found, padding

WIDENING = 4  # how many times as many rows each search asks for as the one before, or at first as k
MOST_FOUND = 1 << 22  # rows at a time, for all queries together


def distinct_blocks(
    call: Call, nearest: Callable[[Queries, int], Blocks], queries: Queries, k: int, rows: int, metric: str, dtype: Any
) -> Blocks:
    """Searches for ever more of the index's `rows`, until each query has k ids or no row is left."""
    waiting, count = np.arange(len(queries.vectors)), WIDENING * k
    while len(waiting):
        count, unfinished = min(count, rows), []
        for span in chunk_slices(len(waiting), max(1, MOST_FOUND // count)):
            numbers = waiting[span]
            on_host = Results(Call("cpu"), (numbers,), count, metric, dtype, True)
            distances, ids = on_host.collect(nearest(queries.some(numbers), count))
            best = first_of_each_id(distances, ids, min(k, rows), metric)
            done = (best[1][:, -1] != -1) | (ids[:, -1] == -1) | (count == rows)
            unfinished.append(numbers[~done])
            if done.any():
                found: Any = tuple(call.place(part[done]) if is_cupy(queries.vectors) else part[done] for part in best)
                yield numbers[done], found
        waiting, count = np.concatenate(unfinished), WIDENING * count


def first_of_each_id(distances: Array, ids: Array, k: int, metric: str) -> Found:
    """In each row, the first k results whose id has not come before."""
    order = np.argsort(ids, axis=1, kind="stable")
    ascending, is_first = np.take_along_axis(ids, order, axis=1), ids != -1
    query, place = np.nonzero(ascending[:, 1:] == ascending[:, :-1])
    is_first[query, order[query, place + 1]] = False
    ranks = is_first.cumsum(axis=1) - 1
    query, place = np.nonzero(is_first & (ranks < k))
    best = np.full((len(ids), k), padding(metric, distances.dtype), distances.dtype), np.full((len(ids), k), -1)
    for kept, found in zip(best, (distances, ids), strict=True):
        kept[query, ranks[query, place]] = found[query, place]
    return best
