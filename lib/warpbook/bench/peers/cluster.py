"""For the `cluster` notebook: worker processes on this machine, and the time that a search spends inside them."""

import statistics
from functools import partial
from time import perf_counter
from typing import Any

from warpbook.bench.harness.cases import Skip
from warpbook.runtime.arrays import Array


def local_client(workers: int) -> Any:
    """Processes that share this machine's device, and listen on loopback alone."""
    try:
        import distributed
    except ModuleNotFoundError:
        raise Skip("Dask is not installed: install warpbook's extra `dask`") from None
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    return distributed.Client(n_workers=workers, threads_per_worker=1, memory_limit=0, **addresses)


def worker_us(index: Any, queries: Array, k: int) -> float:
    """The slowest worker's median time for its own search, from queries on its host to results there."""
    keys = {worker: held.future.key for worker, held in index._state.held.items()}
    requests = {worker: partial(_timed, key, queries, k, index.nprobe) for worker, key in keys.items()}
    return float(statistics.median(max(index._workers.call(requests)) for _ in range(7)))


def _timed(key: str, queries: Array, k: int, nprobe: int, plugin: Any) -> float:
    start = perf_counter()
    plugin.get(key)[0].search(queries, k, nprobe)
    return (perf_counter() - start) * 1e6
