"""What the cluster's calls share: an array as blocks of rows, a tree of merges, and waiting for the answer."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any

import dask
import dask.array
import distributed

from warpbook.cluster.workers import POLL_SECONDS, Lost, Workers
from warpbook.runtime.arrays import Array, ArrayLike, array_module, to_host
from warpbook.runtime.call import Call
from warpbook.search.merging import merge
from warpbook.search.vectors import as_vectors, require_finite

DEFAULT_TIMEOUT = 60.0
MERGE_WIDTH = 8  # results that one task merges

Resident = Mapping[str, list[tuple[range, Any]]]  # for each worker, the rows and the key of each block that it holds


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


def resident_blocks(client: Any, array: Any, blocks: list[tuple[range, Any]], timeout: float) -> Resident | None:
    """The blocks of a persisted array by the worker that holds them, or None if the array is not persisted."""
    futures = {future.key: future for future in distributed.futures_of(array)}
    if not all(block.key in futures for _, block in blocks):
        return None
    wait(client, list(futures.values()), timeout)
    holders, resident = client.who_has(list(futures.values())), defaultdict[str, list[tuple[range, Any]]](list)
    for rows, block in blocks:
        if not holders[block.key]:
            time.sleep(POLL_SECONDS)  # for the client to hear that Dask is making it again
            raise Lost
        resident[min(holders[block.key], key=lambda worker: len(resident.get(worker, ())))].append((rows, block.key))
    return resident


def rows_at(blocks: list[tuple[range, Any]], dim: int, chosen: Array) -> list[Any]:
    """A task for each block that gives its share of the `chosen` rows, on the host."""
    shares = (chosen[slice(*chosen.searchsorted([rows.start, rows.stop]))] for rows, _ in blocks)
    return [dask.delayed(_take)(block, rows, dim, share) for (rows, block), share in zip(blocks, shares, strict=True)]


def _take(block: Array, rows: range, dim: int, wanted: Array) -> Array:
    require_shape(block, rows, (dim,), "x")
    numbers = array_module(block).asarray(wanted - rows.start)
    with counting_rows_from(rows.start):
        require_finite(block, "x", numbers)
    return to_host(block[numbers])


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


def merge_tree(found: list[Any], k: int, metric: str) -> Any:
    """The task that gives the nearest k of all the (distances, ids) that these tasks give."""
    while len(found) > 1:
        groups = (found[start : start + MERGE_WIDTH] for start in range(0, len(found), MERGE_WIDTH))
        found = [dask.delayed(merge)(group, k, metric) for group in groups]
    return found[0]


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


def gather(client: Any, tasks: list[Any], timeout: float) -> list[Any]:
    """The results of delayed tasks, which do not outlive the call."""
    futures = client.compute(tasks)
    try:
        return results(client, futures, timeout)
    finally:
        for future in futures:
            future.release()


def results(client: Any, futures: list[Any], timeout: float, needed: Set[str] = frozenset()) -> list[Any]:
    """All results, or an error. `needed` are the workers that the tasks are tied to."""

    async def fetch() -> Any:
        return await client.gather(futures, asynchronous=True)

    seconds = 1
    while True:
        wait(client, futures, timeout, needed)
        with suppress(TimeoutError):
            return list(client.sync(fetch, callback_timeout=seconds))
        seconds *= 2  # the results are large, or their worker has just died, which Dask takes long to give up on


def wait(client: Any, futures: list[Any], timeout: float, needed: Set[str] = frozenset()) -> None:
    """Dask redoes a dead worker's tasks, but without a worker to run them it would wait for ever."""
    for future in futures:
        while future.status != "finished":
            try:
                error = future.exception(POLL_SECONDS)  # `distributed.wait` knows only the default client
            except TimeoutError:
                if needed and (gone := needed - client.nthreads().keys()):
                    raise Lost(*gone) from None
                Workers.of(client).present(timeout)
            else:
                if error is not None:
                    raise error
                if future.status != "finished":
                    future.result(timeout)  # raises, since it was cancelled
                break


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
