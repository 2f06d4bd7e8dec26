"""What the cluster's calls share: an array as blocks of rows, a tree of merges, and waiting for the answer."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Set
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any

import dask
import dask.array
import distributed

from warpbook.runtime.arrays import Array, ArrayLike
from warpbook.runtime.call import Call
from warpbook.search.merging import merge
from warpbook.search.vectors import Found, as_vectors, require_finite

DEFAULT_TIMEOUT = 60.0
POLL_SECONDS = 0.25
MERGE_WIDTH = 8  # results that one task merges


class _WorkerLeft(Exception):
    pass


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
    blocks = array.to_delayed(optimize_graph=not distributed.futures_of(array))  # optimizing would lose the futures
    return list(zip(map(range, edges, edges[1:]), blocks[:, 0], strict=True))


def require_shape(block: Array, rows: range, row_shape: tuple[int, ...], name: str) -> None:
    """Dask trusts the shapes that an array declares, and ids are counted from them."""
    if block.shape != (declared := (len(rows), *row_shape)):
        raise ValueError(
            f"the block of {name} that should hold {describe(rows)} has shape {block.shape}, not {declared} "
            "as its chunks declare; call the array's compute_chunk_sizes() first"
        )


def describe(rows: range) -> str:
    return f"rows {rows.start:,} to {rows.stop - 1:,}" if rows else "no rows"


def labelled(blocks: list[tuple[range, Any]], name: str) -> dict[str, Any]:
    """For `naming_the_lost` to say which was lost."""
    return {f"block {number} of {name} ({describe(rows)})": block for number, (rows, block) in enumerate(blocks)}


def search_all(
    client: Any,
    search: Callable[..., Found],
    parts: list[tuple[Any, ...]],
    stored: Any,
    k: int,
    metric: str,
    timeout: float,
) -> Found:
    """The nearest k of `search(*part)` over the parts, each run by the worker that holds its first item.

    Left alone, Dask would as soon bring a block of `stored` to the worker with the queries, if that seems less busy.
    So the tasks are tied to their workers, and only if one of those leaves are they run again, wherever Dask likes.
    """
    holders = client.who_has(distributed.futures_of(stored))
    free, tied, needed = [dask.delayed(search)(*part) for part in parts], [], set()
    for part in parts:
        task = dask.delayed(search)(*part)
        if workers := list(holders.get(part[0].key, ())):  # its arguments are futures, so nothing else is tied
            task = client.compute(task, workers=workers)
        tied.append(dask.delayed(task))
        needed.update(workers)
    try:
        ((distances, ids),) = gather(client, [_merge_tree(tied, k, metric)], timeout, needed)
    except _WorkerLeft:
        ((distances, ids),) = gather(client, [_merge_tree(free, k, metric)], timeout)
    return distances, ids


def host_queries(call: Call, queries: ArrayLike, dim: int) -> Array:
    queries = call.place(as_vectors(queries, "queries", dim))
    require_finite(queries, "queries")
    return queries


def shared(client: Any, value: Any) -> Any:
    """A future for what many tasks take. It is a task's result, since a scattered copy would die with its worker."""
    return client.compute(dask.delayed(value, traverse=False))


@contextmanager
def counting_rows_from(first_row: int) -> Iterator[None]:
    """Makes an error about a block's row name that row of the whole array."""
    try:
        yield
    except ValueError as error:
        message = re.sub(r"(\brow \(?)(\d+)", lambda row: f"{row[1]}{first_row + int(row[2])}", str(error), count=1)
        raise ValueError(message) from None


def _merge_tree(found: list[Any], k: int, metric: str) -> Any:
    """The task that gives the nearest k of all the (distances, ids) that these tasks give."""
    while len(found) > 1:
        groups = (found[start : start + MERGE_WIDTH] for start in range(0, len(found), MERGE_WIDTH))
        found = [dask.delayed(_merge)(group, k, metric) for group in groups]
    return found[0]


def _merge(found: list[tuple[Array, Array]], k: int, metric: str) -> Found:
    return merge(found, k, metric)


@contextmanager
def naming_the_lost(sources: Mapping[str, Any]) -> Iterator[None]:
    """`sources` are the futures or delayed values that some tasks start from, by name."""
    try:
        yield
    except CancelledError as error:
        raise OSError(
            f"{_first_lost(sources)} was lost or cancelled, and Dask has no task that makes it again. That happens to "
            "data placed by client.scatter when its worker dies: scatter it again, or let workers read it from files"
        ) from error


def gather(client: Any, tasks: list[Any], timeout: float, needed: Set[str] = frozenset()) -> list[Any]:
    """All results, or an error. Dask redoes a dead worker's tasks, but with no worker it would wait for ever.

    `needed` are the workers that they are tied to.
    """
    futures, last_worker_seen = [], time.monotonic()
    try:
        futures = client.compute(tasks)
        while waiting := [future for future in futures if not future.done()]:
            with suppress(TimeoutError):
                waiting[0].exception(POLL_SECONDS)  # `distributed.wait` knows only the default client
                continue
            workers = client.nthreads()
            if not needed <= workers.keys():
                raise _WorkerLeft
            if workers:
                last_worker_seen = time.monotonic()
            elif time.monotonic() - last_worker_seen > timeout:
                raise TimeoutError(f"the cluster has had no worker for {timeout:g} s, which is the timeout")
        return [future.result(timeout) for future in futures]
    finally:
        for future in futures:
            future.release()


def _first_lost(sources: Mapping[str, Any]) -> str:
    for name, source in sources.items():
        graph = (
            source
            if isinstance(source, distributed.Future)
            else dask.optimization.cull(dict(source.dask), source.key)[0]
        )
        if any(future.status in ("lost", "cancelled") for future in distributed.futures_of(graph)):
            return name
    return "an input"
