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
FLASHLIB_PROBES = (8, 16, 32, 64, 96, 128, 256)  # with more it compiles for minutes, and its graph is far quicker


def least_effort(efforts: Sequence[int], suffices: Callable[[int], bool]) -> int:
    """The first of the `efforts` that suffices, tried from the cheap end by doubling and then bisecting."""
    low, high = -1, 0
    while not suffices(efforts[high]):
        if high == len(efforts) - 1:
            raise Skip(f"does not reach this recall with an effort of up to {efforts[-1]:,}")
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
        self.library = _flashlib("ivf_flat", metric)
        self.efforts = sorted({min(nprobe, nlist) for nprobe in FLASHLIB_PROBES})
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


class Cuvs:
    """Every call gets one handle, since a call without one makes its own, waits for it and destroys it."""

    def __init__(self, module: str, x: Array, metric: str, **options: Any) -> None:
        import_module("cuvs")
        self.library, self.metric = import_module(f"cuvs.neighbors.{module}"), metric
        self.resources = import_module("cuvs.common").Resources()  # on a stream that the default one waits for
        parameters = self.library.IndexParams(metric="sqeuclidean" if metric == "l2" else metric, **options)
        self.index = self.library.build(parameters, x, resources=self.resources)

    def _search(self, queries: Array, k: int, **options: Any) -> Any:
        parameters = self.library.SearchParams(**options)
        distances, ids = map(
            cp.asarray, self.library.search(parameters, self.index, queries, k, resources=self.resources)
        )
        return 1 - distances if self.metric == "cosine" else distances, ids


class CuvsLists(Cuvs):
    def __init__(self, x: Array, metric: str, nlist: int, training: Array, in_8_bits: bool = False) -> None:
        self.efforts = probe_counts(nlist)
        sample: dict[str, float] = {"kmeans_trainset_fraction": len(training) / len(x)}
        if in_8_bits:
            sample = {"max_train_points_per_cluster": max(1, len(training) // nlist)}
        super().__init__(
            "ivf_sq" if in_8_bits else "ivf_flat", x, metric, n_lists=nlist, kmeans_n_iters=ITERATIONS, **sample
        )

    def search(self, queries: Array, k: int, nprobe: int) -> Any:
        return self._search(queries, k, n_probes=nprobe)


class CuvsGraph(Cuvs):
    efforts = (32, 64, 96, 128, 160, 192, 256, 384, 512)

    def __init__(self, x: Array, metric: str) -> None:
        super().__init__("cagra", x, metric)

    def search(self, queries: Array, k: int, window: int) -> Any:
        return self._search(queries, k, itopk_size=max(k, window))


def _flashlib(module: str, metric: str) -> Any:
    if metric != "l2":
        raise Skip("FlashLib has only L2")
    import_module("flashlib")
    return import_module(f"flashlib.primitives.{module}")
