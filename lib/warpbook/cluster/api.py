"""Exact neighbours and quantization, block by block."""

from typing import Any

import distributed
import numpy as np
from numpy.typing import DTypeLike

import warpbook
from warpbook.cluster import tasks
from warpbook.ops.quantize import choose_format
from warpbook.runtime.arrays import Array, ArrayLike, array_module
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.search.vectors import METRICS, Found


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

    `client` defaults to the current one. `timeout` is how many seconds the cluster may be without any worker.
    `device` and `max_memory` apply on each worker.

    >>> import dask.array as da
    >>> from distributed import Client
    >>> from warpbook import cluster
    >>> with Client(processes=False, dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0"):
    ...     cluster.knn([[7.2]], da.arange(10.0, chunks=4)[:, None], 2)[1].tolist()
    [[7, 8]]
    """
    k, metric = whole_number(k, "k", at_least=1), one_of(metric, "metric", METRICS)
    blocks, options = tasks.row_blocks(database, "database"), {"device": device, "max_memory": max_memory}
    with Call("cpu", queries) as call:
        queries, client = tasks.host_queries(call, queries, database.shape[1]), client or distributed.get_client()
        shared = tasks.shared(client, queries)
        parts = [(block, shared, rows, k, metric, options) for rows, block in blocks]
        with tasks.naming_the_lost(tasks.labelled(blocks, "database")):
            distances, ids = tasks.search_all(client, _search, parts, database, k, metric, timeout)
        return (call.result(distances), call.result(ids)) if return_distances else call.result(ids)


def quantize_rowwise(
    x: Any,
    bits: int = 8,
    *,
    scale_dtype: DTypeLike | None = None,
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
    return x.map_blocks(
        _quantize,
        {"bits": bits, "scale_dtype": scale_dtype, "check": check, "device": device, "max_memory": max_memory},
        chunks=(*x.chunks[:-1], (choose_format(bits, scale_dtype).row_bytes(x.shape[-1]),)),
        meta=array_module(x._meta).empty((0,) * x.ndim, np.uint8),
    )


def _search(block: Array, queries: Array, rows: range, k: int, metric: str, options: dict[str, Any]) -> Found:
    tasks.require_shape(block, rows, queries.shape[1:], "database")
    with tasks.counting_rows_from(rows.start):
        distances, ids = warpbook.knn(queries, block, k, metric=metric, **options)
    return distances, np.where(ids < 0, ids, rows.start + ids)


def _quantize(block: Array, options: dict[str, Any], block_info: Any = None) -> Array:
    spans = [range(*span) for span in block_info[0]["array-location"]]
    tasks.require_shape(block, spans[0], tuple(map(len, spans[1:])), "x")
    with tasks.counting_rows_from(spans[0].start):
        return warpbook.quantize_rowwise(block, **options)
