"""The public calls `knn` and `rerank`: they validate once and pick the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from warpbook.ops.knn import cpu, reranking
from warpbook.ops.knn.results import Results
from warpbook.ops.knn.vectors import (
    METRICS,
    Found,
    NotFiniteError,
    as_vectors,
    distance_type,
    naming_bad_rows,
    require_finite,
)
from warpbook.runtime.arrays import Array, ArrayLike, array_module, as_array, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.memory import refuse_capture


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
        check_options(call, "knn", max_memory)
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
                return results.collect(cpu.search(queries, [database], k, metric, max_memory, progress))
            from warpbook.ops.knn import gpu

            return results.collect(gpu.search(call.card, queries, database, k, metric, max_memory, progress))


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
        check_options(call, "rerank", max_memory)
        database = reachable(call, as_vectors(database, "database"))
        queries = reachable(call, as_vectors(queries, "queries", database.shape[1]))
        candidates = reachable(call, _as_candidates(candidate_rows, len(queries)))
        dtype = distance_type(queries.dtype, database.dtype)
        results = Results(call, (queries, database, candidates), k, metric, dtype, return_distances, out)
        empty = not (candidates.size and len(database))
        if empty or not reranking.checks_inputs(call, database, candidates, metric):
            _check_values(queries, candidates, len(database))
        if empty:
            return results.collect([])
        blocks = reranking.search(call, queries, database, candidates, k, metric, max_memory, progress)
        try:
            return results.collect(blocks)
        except NotFiniteError:
            _check_values(queries, candidates, len(database))
            used = np.unique(to_host(candidates))
            require_finite(database, "database", array_module(database).asarray(used[used >= 0]))
            raise


def merge(distances: Sequence[Array], ids: Sequence[Array], k: int, metric: str) -> Found:
    """The nearest k of several results for the same queries, all NumPy or all CuPy. Their ids are kept as they are."""
    with Call(None if is_cupy(distances[0]) else "cpu", distances[0]) as call:
        return reranking.merge(call, list(zip(distances, ids, strict=True)), k, metric)


def check_options(call: Call, name: str, max_memory: int | None) -> None:
    if max_memory is not None:
        whole_number(max_memory, "max_memory", at_least=1)
    if call.card is not None:
        refuse_capture(name)


def reachable(call: Call, array: Array) -> Array:
    """`array` on the call's device, or left on the host to be streamed."""
    return call.place(array) if is_cupy(array) else array


def _as_candidates(value: ArrayLike, queries: int) -> Array:
    candidates = as_array(value, "candidate_rows")
    if candidates.size and candidates.dtype.kind not in "iu":
        raise TypeError(f"candidate_rows holds {candidates.dtype}; it must hold integers")
    if candidates.ndim != 2 or len(candidates) != queries:
        raise ValueError(f"candidate_rows has shape {candidates.shape}; it must be ({queries}, n), a row per query")
    return candidates


def _check_values(queries: Array, candidates: Array, rows: int) -> None:
    for extreme in (int(candidates.min()), int(candidates.max())) if candidates.size else ():
        if not -1 <= extreme < rows:
            raise IndexError(
                f"candidate_rows holds {extreme}; each must be -1, or a row of the database below {rows}"
            ) from None
    require_finite(queries, "queries")
