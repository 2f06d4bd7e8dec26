"""Exact neighbours and quantization of a Dask array."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import dask
import distributed
import numpy as np
from numpy.typing import DTypeLike

import warpbook
from warpbook.cluster import tasks
from warpbook.cluster.workers import Plugin, Workers, surviving_losses
from warpbook.ops.quantize import choose_format
from warpbook.runtime.arrays import Array, ArrayLike, array_module, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.search.merging import extend, merge
from warpbook.search.vectors import EXACT_METRICS, Found


def knn(
    queries: ArrayLike,
    database: Any,
    k: int,
    metric: str = "l2",
    *,
    return_distances: bool = True,
    client: Any = None,
    timeout: float = tasks.DEFAULT_TIMEOUT,
    device: str | None = None,
    max_memory: int | None = None,
) -> Any:
    """What `warpbook.knn` gives for a Dask array, each block of which is searched where it lies.

    A persisted array takes one call to each worker. Any other is computed block by block, and is never held whole.
    `client` defaults to the current one. `timeout` is how many seconds the cluster may be without any worker.
    `device` and `max_memory` apply on each worker.

    >>> import dask.array as da
    >>> from distributed import Client
    >>> from warpbook import cluster
    >>> with Client(processes=False, dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0"):
    ...     cluster.knn([[7.2]], da.arange(10.0, chunks=4)[:, None], 2)[1].tolist()
    [[7, 8]]
    """
    k, metric = whole_number(k, "k", at_least=1), one_of(metric, "metric", EXACT_METRICS)
    database, client = tasks.whole_rows(database, "database"), client or distributed.get_client()
    blocks = tasks.row_blocks(database, "database")
    search = partial(_search, k=k, metric=metric, device=device, max_memory=max_memory)

    def attempt(lost: set[str]) -> Any:
        if (resident := tasks.resident_blocks(client, database, blocks, timeout)) is not None:
            requests = {worker: partial(_search_resident, search, queries, own) for worker, own in resident.items()}
            return merge(Workers.of(client).call(requests), k, metric)
        shared = tasks.shared(client, queries)
        found = [dask.delayed(search)(shared, [(rows, block)]) for rows, block in blocks]
        return tasks.gather(client, [tasks.merge_tree(found, k, metric)], timeout)[0]

    with Call("cpu", queries) as call:
        queries = tasks.host_queries(call, queries, database.shape[1])
        with tasks.naming_the_lost(tasks.labelled(blocks, "database")):
            distances, ids = surviving_losses(attempt)
        return (call.result(distances), call.result(ids)) if return_distances else call.result(ids)


def quantize_rowwise(
    x: Any,
    bits: int = 8,
    *,
    scale_dtype: DTypeLike | None = None,
    layout: str = "fused",
    check: bool = True,
    device: str | None = None,
    max_memory: int | None = None,
) -> Any:
    """The Dask array that `warpbook.quantize_rowwise` makes of each block. Nothing is computed yet.

    The options are that function's, and `device` and `max_memory` apply on each worker.

    >>> import dask.array as da
    >>> from warpbook import cluster
    >>> cluster.quantize_rowwise(da.ones((100, 16), chunks=(50, 16)), 8).shape
    (100, 24)
    """
    x = tasks.whole_rows(x, "x")
    options = {"bits": bits, "scale_dtype": scale_dtype, "layout": layout, "check": check}
    return x.map_blocks(
        _quantize,
        options | {"device": device, "max_memory": max_memory},
        chunks=(*x.chunks[:-1], (choose_format(bits, scale_dtype, layout).row_bytes(x.shape[-1]),)),
        meta=array_module(x._meta).empty((0,) * x.ndim, np.uint8),
    )


def _search_resident(
    search: Callable[..., Found], queries: Array, own: list[tuple[range, Any]], plugin: Plugin
) -> Found:
    return search(queries, ((rows, plugin.block(key)) for rows, key in own))


def _search(
    queries: Array,
    blocks: Iterable[tuple[range, Array]],
    k: int,
    metric: str,
    device: str | None,
    max_memory: int | None,
) -> Found:
    """The queries go to the card once, and the blocks' results are merged there."""
    with Call(device) as call:
        queries, best = call.place(queries), None
        for rows, block in blocks:
            tasks.require_shape(block, rows, queries.shape[1:], "database")
            with tasks.counting_rows_from(rows.start):
                found = warpbook.knn(queries, block, k, metric, device=device, max_memory=max_memory)
            best = extend(best, found, rows.start, k, metric)
        assert best is not None
        return to_host(best[0]), to_host(best[1])


def _quantize(block: Array, options: dict[str, Any], block_info: Any = None) -> Array:
    spans = [range(*span) for span in block_info[0]["array-location"]]
    tasks.require_shape(block, spans[0], tuple(map(len, spans[1:])), "x")
    with tasks.counting_rows_from(spans[0].start):
        return warpbook.quantize_rowwise(block, **options)
