"""The public calls `knn` and `rerank`: they validate once and pick the device."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from warpbook.ops.knn import cpu
from warpbook.ops.knn.results import Results
from warpbook.ops.knn.vectors import (
    METRICS,
    Found,
    NotFiniteError,
    as_vectors,
    distance_type,
    naming_bad_rows,
    needs_preparing,
    prepare,
    require_finite,
)
from warpbook.runtime.arrays import Array, ArrayLike, array_module, as_array, is_cupy
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.memory import refuse_capture, scratch_budget
from warpbook.runtime.streaming import chunk_slices

BYTES_PER_CANDIDATE = 160  # its copies while being sorted, its distance, and its share of selecting and merging


def knn(
    queries: ArrayLike,
    database: ArrayLike,
    k: int,
    *,
    metric: str = "l2",
    return_distances: bool = True,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """The k rows of `database` nearest to each row of `queries`, as (distances, ids) or as ids alone.

    `metric` is "l2" (squared), "inner_product" or "cosine". Each distance is summed in float64 and rounded once, and
    ties go to the lower id. Missing neighbours have id -1. `out` is what would be returned: a pair, or the ids.
    A database on the host streams through the GPU within `max_memory` bytes.
    """
    k, metric = whole_number(k, "k", at_least=1), one_of(metric, "metric", METRICS)
    with Call(device, queries, database) as call:
        budget = start_search(call, "knn", max_memory)
        database = reachable(call, as_vectors(database, "database"))
        queries = reachable(call, as_vectors(queries, "queries", database.shape[1]))
        dtype = distance_type(queries.dtype, database.dtype)
        results = Results(call, (queries, database), k, metric, dtype, return_distances, out)
        k = min(k, len(database))
        if not (k and len(queries)):
            require_finite(queries, "queries")
            require_finite(database, "database")
            return results.collect([])
        with naming_bad_rows(queries=queries, database=database):
            if call.card is None:
                return results.collect(cpu.search_blocks(queries, [database], k, metric, budget, progress=progress))
            from warpbook.ops.knn import gpu

            return results.collect(
                gpu.search_blocks(call.card, queries, database, k, metric, budget, progress=progress)
            )


def rerank(
    queries: ArrayLike,
    database: ArrayLike,
    candidate_rows: ArrayLike,
    k: int,
    *,
    metric: str = "l2",
    return_distances: bool = True,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """`knn`, with each query held to the row numbers in its row of `candidate_rows`.

    -1 is ignored, and a row that is listed twice counts once. No other rows of the database are read.
    """
    k, metric = whole_number(k, "k", at_least=1), one_of(metric, "metric", METRICS)
    with Call(device, queries, database, candidate_rows) as call:
        budget = start_search(call, "rerank", max_memory)
        database = reachable(call, as_vectors(database, "database"))
        queries = reachable(call, as_vectors(queries, "queries", database.shape[1]))
        candidates = reachable(call, _as_candidates(candidate_rows, len(queries), len(database)))
        dtype = distance_type(queries.dtype, database.dtype)
        results = Results(call, (queries, database, candidates), k, metric, dtype, return_distances, out)
        if not (candidates.size and len(database)):
            require_finite(queries, "queries")
            return results.collect([])
        with naming_bad_rows():
            try:
                return results.collect(_rerank_blocks(call, queries, database, candidates, k, metric, budget, progress))
            except NotFiniteError:
                require_finite(queries, "queries")
                used = np.unique(candidates.get() if is_cupy(candidates) else candidates)
                require_finite(database, "database", array_module(database).asarray(used[used >= 0]))
                raise


def merge(distances: Sequence[Array], ids: Sequence[Array], k: int, metric: str) -> Found:
    """The nearest k of several results for the same queries, all NumPy or all CuPy. Their ids are kept as they are."""
    with Call(None if is_cupy(distances[0]) else "cpu", distances[0]) as call:
        found = list(zip(distances, ids, strict=True))
        if call.card is None:
            return cpu.merge(found, k, metric)
        from warpbook.ops.knn import gpu

        return gpu.merge(call.card, found, k, metric)


def start_search(call: Call, name: str, max_memory: int | None) -> int:
    """The scratch budget."""
    if call.card is not None:
        refuse_capture(name)
    return scratch_budget(call.card, max_memory)


def reachable(call: Call, array: Array) -> Array:
    """`array` on the call's device, or left on the host to be streamed."""
    return call.place(array) if is_cupy(array) else array


def _as_candidates(value: ArrayLike, queries: int, rows: int) -> Array:
    candidates = as_array(value, "candidate_rows")
    if candidates.size and candidates.dtype.kind not in "iu":
        raise TypeError(f"candidate_rows holds {candidates.dtype}; it must hold integers")
    if candidates.ndim != 2 or len(candidates) != queries:
        raise ValueError(
            f"candidate_rows has shape {candidates.shape}; it must be 2-D, with {queries} rows, one a query"
        )
    for extreme in (int(candidates.min()), int(candidates.max())) if candidates.size else ():
        if not -1 <= extreme < rows:
            raise IndexError(f"candidate_rows holds {extreme}; each must be -1, or a row of the database below {rows}")
    return candidates


def _rerank_blocks(
    call: Call, queries: Array, database: Array, candidates: Array, k: int, metric: str, budget: int, progress: bool
) -> Iterator[tuple[slice, Found]]:
    width, dim = candidates.shape[1], database.shape[1]
    gathers = call.card is None or not call.holds(database) or needs_preparing(database.dtype, metric)
    gathered_bytes = gathers * dim * (database.itemsize + 16 * needs_preparing(database.dtype, metric))
    per_query = 24 * dim + width * BYTES_PER_CANDIDATE
    block_queries = max(1, budget // (per_query + width * gathered_bytes))
    columns = max(1, (budget // block_queries - per_query) // gathered_bytes) if gathered_bytes else width
    for block in chunk_slices(len(queries), block_queries, progress=progress):
        block_vectors = prepare(call.place(queries[block]), metric)
        rows = _distinct(call, call.place(candidates[block]) if call.holds(database) else candidates[block])
        found = [
            _rerank_tile(call, block_vectors, database, rows[:, span], k, metric, gathers)
            for span in chunk_slices(width, columns)
        ]
        yield (
            block,
            found[0] if len(found) == 1 else merge([part[0] for part in found], [part[1] for part in found], k, metric),
        )


def _distinct(call: Call, candidates: Array) -> Array:
    """Each row in ascending order, with -1 in place of repeats."""
    xp = array_module(candidates)
    rows = candidates.astype(np.int64, order="C")
    if call.card is not None and is_cupy(rows) and rows.shape[1] <= 1024:
        from warpbook.ops.knn import exact

        rows = exact.sort_rows(call.card, rows)
    else:
        rows.sort(axis=1)
    rows[:, 1:] = xp.where(rows[:, 1:] == rows[:, :-1], -1, rows[:, 1:])
    return rows


def _rerank_tile(call: Call, queries: Array, database: Array, rows: Array, k: int, metric: str, gathers: bool) -> Found:
    if gathers:  # fetch each row once, and search among those: their order, and so that of ties, is kept
        rows = rows.get() if is_cupy(rows) else rows
        numbers, places = np.unique(np.append(rows, -1), return_inverse=True)
        rows = places[:-1].reshape(rows.shape) - 1
        numbers = np.roll(numbers, -1)  # -1 goes last, where id -1 finds it
        wanted = numbers[:-1] if len(numbers) > 1 else np.zeros(1, np.int64)
        database = prepare(call.place(database[array_module(database).asarray(wanted)]), metric)
    if call.card is None:
        distances, ids = cpu.rerank(queries, database, rows, k, metric)
    else:
        from warpbook.ops.knn import gpu

        rows = array_module(queries).ascontiguousarray(call.place(rows))
        distances, ids = gpu.rerank(call.card, queries, database, rows, k, metric)
    return distances, call.place(numbers)[ids] if gathers else ids
