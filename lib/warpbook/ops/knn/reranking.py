"""Cuts a `rerank` into tiles, and fetches the candidates' rows where the device cannot read them in place."""

import numpy as np

from warpbook.ops.knn import cpu
from warpbook.ops.knn.vectors import PREPARING_BYTES, Blocks, Found, needs_preparing, prepare
from warpbook.runtime.arrays import Array, array_module, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.memory import scratch_budget
from warpbook.runtime.streaming import chunk_slices

BYTES_PER_CANDIDATE = 160  # its copies while being sorted, its distance, and its share of selecting and merging
SHORT_ROW = 1024  # of candidates; up to here our own selection sorts several times faster than CuPy


def search(
    call: Call,
    queries: Array,
    database: Array,
    candidates: Array,
    k: int,
    metric: str,
    max_memory: int | None,
    progress: bool,
) -> Blocks:
    width, dim, budget = candidates.shape[1], database.shape[1], scratch_budget(call.card, max_memory)
    prepares = needs_preparing(database.dtype, metric)
    fetches = prepares or not call.holds(database)
    per_query = dim * (queries.itemsize + PREPARING_BYTES) + width * BYTES_PER_CANDIDATE
    per_row = fetches * dim * (database.itemsize + prepares * PREPARING_BYTES)
    tile_queries = max(1, budget // (per_query + width * per_row))
    tile_width = max(1, (budget // tile_queries - per_query) // per_row) if per_row else width
    search_tile = _fetch_and_search if fetches else _search_in_place
    for block in chunk_slices(len(queries), tile_queries, progress=progress):
        vectors = prepare(call.place(queries[block]), metric)
        rows = _distinct(call, to_host(candidates[block]) if fetches else call.place(candidates[block]))
        found = [
            search_tile(call, vectors, database, rows[:, span], k, metric) for span in chunk_slices(width, tile_width)
        ]
        yield block, found[0] if len(found) == 1 else merge(call, found, k, metric)


def merge(call: Call, found: list[Found], k: int, metric: str) -> Found:
    if call.card is None:
        return cpu.merge(found, k, metric)
    from warpbook.ops.knn import exact

    return exact.merge(call.card, found, k, metric)


def _distinct(call: Call, candidates: Array) -> Array:
    """A copy with -1 in place of each repeat within a row."""
    rows = candidates.astype(np.int64, order="C")
    if call.card is not None and is_cupy(rows) and rows.shape[1] <= SHORT_ROW:
        from warpbook.ops.knn import exact

        rows = exact.sort_rows(call.card, rows)
    else:
        rows.sort(axis=1)
    rows[:, 1:] = array_module(rows).where(rows[:, 1:] == rows[:, :-1], -1, rows[:, 1:])
    return rows


def _search_in_place(call: Call, queries: Array, database: Array, rows: Array, k: int, metric: str) -> Found:
    if call.card is None:
        return cpu.rerank(queries, database, rows, k, metric)
    from warpbook.ops.knn import exact

    return exact.rerank(call.card, queries, database, rows, k, metric)


def _fetch_and_search(call: Call, queries: Array, database: Array, rows: Array, k: int, metric: str) -> Found:
    """Each row is fetched once, in ascending order, which keeps the order of ties."""
    listed = rows >= 0
    wanted = np.unique(rows[listed]) if listed.any() else np.zeros(1, np.int64)
    fetched = prepare(call.place(database[array_module(database).asarray(wanted)]), metric)
    places = np.where(listed, np.searchsorted(wanted, rows), -1)
    distances, nearest = _search_in_place(call, queries, fetched, call.place(places), k, metric)
    return distances, call.place(np.append(wanted, -1))[nearest]
