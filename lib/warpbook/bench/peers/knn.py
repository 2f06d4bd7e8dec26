"""For the knn notebook: its peers, its large host database, and the columns for fallbacks and memory."""

import math
import threading
import weakref
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import psutil

from warpbook.bench.harness.cases import Skip
from warpbook.datasets import blobs
from warpbook.ops.knn import plan
from warpbook.runtime.arrays import Array, array_module, is_cupy
from warpbook.runtime.devices import choose_card
from warpbook.runtime.streaming import chunk_slices, download

TILE_PAIRS = 1 << 30  # multiply-then-select is fastest with few, large tiles: 4 GB of float32


def array_knn(queries: Array, database: Array, k: int, metric: str) -> tuple[Array, Array]:
    """Multiply, then select, in CuPy or NumPy."""
    xp, dtype = array_module(queries), np.result_type(queries.dtype, np.float32)
    q, x = queries.astype(dtype, copy=False), database.astype(dtype, copy=False)
    if metric == "cosine":
        q, x = (v / xp.maximum(xp.linalg.norm(v, axis=1, keepdims=True), 1e-30) for v in (q, x))
    squares = xp.einsum("ij,ij->i", x, x) if metric == "l2" else 0
    found = []
    for block in chunk_slices(len(q), max(1, TILE_PAIRS // 16 // len(x))):
        scores = (q[block] * (-2 if metric == "l2" else -1)) @ x.T
        scores += squares
        ids = xp.argpartition(scores, k - 1, axis=1)[:, :k]
        ids = xp.take_along_axis(ids, xp.argsort(xp.take_along_axis(scores, ids, 1), axis=1), 1)
        found.append((xp.take_along_axis(scores, ids, 1), ids))
    scores, ids = map(xp.concatenate, zip(*found, strict=True))
    return scores + (q * q).sum(axis=1, keepdims=True) if metric == "l2" else -scores, ids


def torch_knn(queries: Any, database: Any, k: int, metric: str) -> tuple[Any, Any]:
    """`addmm`, then `topk`, in the inputs' own floating-point type."""
    torch = import_module("torch")
    q, x = (v if v.is_floating_point() else v.float() for v in (queries, database))
    if metric == "cosine":
        q, x = torch.nn.functional.normalize(q), torch.nn.functional.normalize(x)
    squares = torch.linalg.vector_norm(x, dim=1).square() if metric == "l2" else None
    found = [
        (torch.addmm(squares, block, x.T, alpha=-2) if metric == "l2" else block @ x.T).topk(k, largest=metric != "l2")
        for block in q.split(max(1, TILE_PAIRS // len(x)))
    ]
    scores, ids = (torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*found, strict=True))
    return scores + q.square().sum(1, keepdim=True) if metric == "l2" else scores, ids


def faiss_knn(queries: Array, database: Array, k: int, metric: str) -> Any:
    faiss = import_module("faiss")
    q, x = (np.array(v, np.float32, order="C", copy=metric == "cosine" or None) for v in (queries, database))
    if metric == "cosine":
        faiss.normalize_L2(q)
        faiss.normalize_L2(x)
    return faiss.knn(q, x, k, faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT)


def faiss_gpu_knn(queries: Any, database: Any, k: int, metric: str) -> Any:
    """On PyTorch tensors, which is how Faiss takes data that is already on the GPU."""
    faiss, torch = import_module("faiss"), import_module("torch")
    resources = _faiss_resources()
    q, x = (v if v.dtype == torch.float16 else v.float() for v in (queries, database))
    if metric == "cosine":
        q, x = torch.nn.functional.normalize(q), torch.nn.functional.normalize(x)
    return faiss.knn_gpu(resources, q, x, k, metric=faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT)


@cache
def _faiss_resources() -> Any:
    faiss = import_module("faiss")
    if not hasattr(faiss, "StandardGpuResources"):
        raise Skip("this build of Faiss has no GPU support")
    import_module("faiss.contrib.torch_utils")
    return faiss.StandardGpuResources()


def flashlib_knn(queries: Any, database: Any, k: int, metric: str) -> Any:
    if metric != "l2":
        raise Skip("FlashLib searches by L2 only")
    return import_module("flashlib").flash_knn(queries, database, k)


def fallback(queries: Array, database: Array, k: int, metric: str) -> dict[str, float]:
    """The column `fallback_percent`: the queries that the tensor-core path cannot answer, if it could run at all."""
    card = choose_card(None, database.data.device_id) if is_cupy(database) else None
    if card is None or not plan.worth_filtering(card, plan.MIN_FILTERED_PRODUCTS, len(database), database.shape[1], k):
        return {"fallback_percent": math.nan}
    from warpbook.ops.knn import gpu

    return {"fallback_percent": 100 * gpu.fallback_share(card, queries, database, k, metric)}


def peak_memory(call: Callable[[], Any]) -> dict[str, float]:
    """Calls once more, for the most memory that the call takes on the GPU and adds to the process on the host.

    On the GPU that is all that a fresh pool comes to hold. The host's is polled, with no pinned buffer left to reuse.
    """
    import cupy as cp

    pool, process = cp.cuda.MemoryPool(), psutil.Process()
    cp.get_default_pinned_memory_pool().free_all_blocks()
    resident, done = [process.memory_info().rss], threading.Event()

    def poll() -> None:
        while not done.wait(0.005):
            resident.append(process.memory_info().rss)

    (poller := threading.Thread(target=poll)).start()
    try:
        with cp.cuda.using_allocator(pool.malloc):
            call()
    finally:
        done.set()
        poller.join()
    host = max(*resident, process.memory_info().rss) - resident[0]
    return {"gpu_peak_mb": pool.total_bytes() / 1e6, "host_added_mb": host / 1e6}


class HostBlobs:
    """A database on the host that can be pinned in place, since making a second would take seconds."""

    def __init__(self, rows: int, dim: int) -> None:
        import cupy as cp

        self._rows = np.empty((rows, dim), np.float32)
        self._unpin: Any = None
        for seed, span in enumerate(chunk_slices(rows, max(1, (1 << 27) // dim))):
            download(blobs(span.stop - span.start, dim, seed=2 + seed, xp=cp), self._rows[span])

    def rows(self, pinned: bool) -> Array:
        from cupy.cuda import runtime

        if pinned and not self._unpin:
            runtime.hostRegister(self._rows.ctypes.data, self._rows.nbytes, 0)
            self._unpin = weakref.finalize(self, lambda rows: runtime.hostUnregister(rows.ctypes.data), self._rows)
        elif self._unpin and not pinned:
            self._unpin()
            self._unpin = None
        return self._rows
