"""For the search notebook: the peers' indexes, each built by its constructor and searched as ours are.

The last argument of `search` is the peer's own knob for recall, and `efforts` are the values worth trying.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from warpbook.bench.harness.arrays import convert
from warpbook.bench.harness.cases import Skip
from warpbook.bench.peers.ivfpq import FAISS_GPU_MOST, ITERATIONS, Faiss
from warpbook.runtime.arrays import Array
from warpbook.runtime.lazy import cp

WINDOWS = (32, 64, 128, 256)  # of a graph search; FlashLib compiles anew for each


def least_effort(efforts: Sequence[int], suffices: Callable[[int], bool]) -> int:
    """The first of the `efforts` that suffices, tried from the cheap end by doubling and then bisecting."""
    low, high = -1, 0
    while not suffices(efforts[high]):
        if high == len(efforts) - 1:
            raise Skip("does not reach this recall")
        low, high = high, min(max(1, 2 * high), len(efforts) - 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(efforts[middle]) else (middle, high)
    return efforts[high]


def probe_counts(nlist: int) -> list[int]:
    """At most about 6% apart, and the same for everyone."""
    return sorted(set(np.geomspace(1, min(nlist, FAISS_GPU_MOST), 128).round().astype(int).tolist()))


class FaissLists:
    """`IndexIVFFlat`, or `GpuIndexIVFFlat`."""

    def __init__(self, x: Array, metric: str, nlist: int, training: Array, on_gpu: bool) -> None:
        faiss = import_module("faiss")

        code = faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT
        index = faiss.index_factory(x.shape[1], f"IVF{nlist},Flat", code)
        index.cp.min_points_per_centroid = 1  # no warnings
        self.faiss, self.efforts = Faiss(index, metric, on_gpu), probe_counts(nlist)
        self.faiss.train(training)
        self.faiss.add(x)

    def search(self, queries: Array, k: int, nprobe: int) -> Any:
        return self.faiss.search(queries, k, nprobe)


class FlashLibLists:
    def __init__(self, x: Array, metric: str, nlist: int, training: Array) -> None:
        self.library, self.efforts = _flashlib("ivf_flat", metric), [8, 16, 32, 64, 96, 128, 192, 256, 384, 512]
        self.efforts = sorted({min(nprobe, nlist) for nprobe in self.efforts})
        options = {"niter": ITERATIONS, "train_size": len(training)}
        self.index = self.library.flash_ivf_flat_build(convert(x, "torch"), nlist, **options)

    def search(self, queries: Array, k: int, nprobe: int) -> Any:
        return self.library.flash_ivf_flat_search(self.index, convert(queries, "torch"), k, nprobe=nprobe)


class FlashLibGraph:
    efforts = WINDOWS

    def __init__(self, x: Array, metric: str) -> None:
        self.library = _flashlib("cagra", metric)
        self.index = self.library.flash_cagra_build(convert(x, "torch"))

    def search(self, queries: Array, k: int, window: int) -> Any:
        return self.library.flash_cagra_search(self.index, convert(queries, "torch"), k, itopk_size=max(k, window))


class CuvsLists:
    def __init__(self, x: Array, metric: str, nlist: int, training: Array) -> None:
        self.library, self.efforts = _cuvs("ivf_flat", metric), probe_counts(nlist)
        options = {"kmeans_n_iters": ITERATIONS, "kmeans_trainset_fraction": len(training) / len(x)}
        self.index = self.library.build(self.library.IndexParams(n_lists=nlist, **options), x)

    def search(self, queries: Array, k: int, nprobe: int) -> Any:
        found = self.library.search(self.library.SearchParams(n_probes=nprobe), self.index, queries, k)
        return tuple(map(cp.asarray, found))


class CuvsGraph:
    efforts = (32, 64, 96, 128, 160, 192, 256, 384, 512)

    def __init__(self, x: Array, metric: str) -> None:
        self.library = _cuvs("cagra", metric)
        self.index = self.library.build(self.library.IndexParams(), x)

    def search(self, queries: Array, k: int, window: int) -> Any:
        found = self.library.search(self.library.SearchParams(itopk_size=max(k, window)), self.index, queries, k)
        return tuple(map(cp.asarray, found))


def _flashlib(module: str, metric: str) -> Any:
    if metric != "l2":
        raise Skip("FlashLib has only L2")
    import_module("flashlib")
    return import_module(f"flashlib.primitives.{module}")


def _cuvs(module: str, metric: str) -> Any:
    if metric != "l2":
        raise Skip("cuVS is run with L2 only")
    import_module("cuvs")
    return import_module(f"cuvs.neighbors.{module}")
