"""What the cluster's calls share: an array as blocks of rows, a tree of merges, and waiting for the answer."""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import accumulate
from typing import Any

import dask
import dask.array
import distributed

from warpbook.ops.knn.api import merge
from warpbook.ops.knn.vectors import Found, as_vectors, require_finite
from warpbook.runtime.arrays import Array, ArrayLike
from warpbook.runtime.call import Call

DEFAULT_TIMEOUT = 60.0
POLL_SECONDS = 0.25
MERGE_WIDTH = 8  # results that one task merges


def whole_rows(array: Any, name: str) -> Any:
    """A Dask array with no row split between blocks."""
    if not isinstance(array, dask.array.Array):
        raise TypeError(f"{name} is a {type(array).__name__}; it must be a Dask array, so that workers read it")
    if any(map(math.isnan, array.shape)):
        raise ValueError(f"{name} has blocks of unknown size; call its compute_chunk_sizes() first")
    if not array.ndim:
        raise ValueError(f"{name} has shape (); it must have rows")
    return array.rechunk({array.ndim - 1: -1})


def row_blocks(array: Any, name: str, dim: int | None = None) -> list[tuple[range, Any]]:
    """The row numbers of each block of a Dask matrix, and the task that gives the block."""
    array = whole_rows(array, name)
    if array.ndim != 2 or dim not in (None, array.shape[1]):
        raise ValueError(f"{name} has shape {array.shape}; it must be rows × {dim or 'dim'}")
    edges = [0, *accumulate(array.chunks[0])]
    return list(zip(map(range, edges, edges[1:]), array.to_delayed()[:, 0], strict=True))


def search_each(client: Any, search: Callable[..., Found], parts: list[tuple[Any, ...]], stored: Any) -> list[Any]:
    """A task `search(*part)` for each part, on the worker that holds its first item for as long as that worker lives.

    Left alone, Dask would as soon bring a block of `stored` to the worker with the queries, if that seems less busy.
    """
    holders, found = client.who_has(distributed.futures_of(stored)), []
    for part in parts:
        workers = list(holders.get(part[0].key, ()))
        with dask.annotate(workers=workers, allow_other_workers=True) if workers else nullcontext():
            found.append(dask.delayed(search)(*part))
    return found


def host_queries(call: Call, queries: ArrayLike, dim: int) -> Any:
    """The checked queries, as one node of the graph: a scattered copy would die with its worker."""
    queries = call.place(as_vectors(queries, "queries", dim))
    require_finite(queries, "queries")
    return dask.delayed(queries)


@contextmanager
def counting_rows_from(first_row: int) -> Iterator[None]:
    """Makes an error about a block's row name that row of the whole array."""
    try:
        yield
    except ValueError as error:
        message = re.sub(r"(\brow \(?)(\d+)", lambda row: f"{row[1]}{first_row + int(row[2])}", str(error), count=1)
        raise ValueError(message) from None


def merge_tree(found: list[Any], k: int, metric: str) -> Any:
    """The task that gives the nearest k of all the (distances, ids) that these tasks give."""
    while len(found) > 1:
        groups = (found[start : start + MERGE_WIDTH] for start in range(0, len(found), MERGE_WIDTH))
        found = [dask.delayed(_merge)(group, k, metric) for group in groups]
    return found[0]


def _merge(found: list[tuple[Array, Array]], k: int, metric: str) -> Found:
    return merge([part[0] for part in found], [part[1] for part in found], k, metric)


def gather(client: Any, tasks: list[Any], timeout: float) -> list[Any]:
    """All results, or an error. Dask redoes a dead worker's tasks, but with no worker it would wait for ever."""
    futures, last_worker_seen = client.compute(tasks), time.monotonic()
    try:
        while not all(future.done() for future in futures):
            with suppress(TimeoutError):
                distributed.wait(futures, timeout=POLL_SECONDS)
            if client.nthreads():
                last_worker_seen = time.monotonic()
            elif time.monotonic() - last_worker_seen > timeout:
                raise TimeoutError(f"the cluster has had no worker for {timeout:g} s, which is the timeout")
        return [future.result(timeout) for future in futures]
    finally:
        for future in futures:
            future.release()
