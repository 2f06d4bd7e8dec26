"""k-means with Faiss's settings and statistics."""

import time
from types import SimpleNamespace
from typing import Any

import numpy as np

from warpbook.faiss.base import Found, Index
from warpbook.faiss.conventions import (
    METRIC_L2,
    DefaultOnly,
    Objects,
    Strict,
    Vector,
    as_rows,
    as_seed,
    refusal,
    runtime_errors,
)
from warpbook.faiss.flat import IndexFlatIP, IndexFlatL2
from warpbook.ops.kmeans import sample, steps_for
from warpbook.ops.knn import knn
from warpbook.runtime.arrays import Array, ArrayLike, to_host
from warpbook.runtime.call import Call
from warpbook.search.vectors import require_finite


class ClusteringParameters(Strict):
    """The settings of `Kmeans`, `Clustering` and an IVF index's `cp`."""

    niter = 25
    nredo = 1
    seed = 1234
    spherical = False
    int_centroids = False
    frozen_centroids = False
    max_points_per_centroid = 256
    # These change only what Faiss prints, or how it goes about the same work.
    min_points_per_centroid = 39
    verbose = False
    update_index = False
    decode_block_size = 32768
    use_faster_subsampling = False
    check_input_data_for_NaNs = True
    init_method = DefaultOnly(0, "init_centroids")
    early_stop_threshold = DefaultOnly(0.0, "niter")


def cluster(x: Array, k: int, cp: ClusteringParameters, metric: str, start: Array) -> tuple[Array, list[Any]]:
    """The best of `nredo` runs: its centres, and its statistics before each step. `start` has the first centres."""
    if len(x) < k or len(start) > k:
        raise RuntimeError(f"{k} centroids need {k} training points, and at most as many to start from; x has {len(x)}")
    require_finite(x, "x")
    seed = as_seed(cp.seed)
    with Call(None, x) as call:
        rows = call.place(sample(x, k * max(1, cp.max_points_per_centroid), seed))
        runs = [_run(rows, k, cp, metric, call.place(start), seed + redo) for redo in range(cp.nredo)]
    sign = 1 if metric == "l2" else -1
    return min(runs, key=lambda run: sign * run[1][-1].obj if run[1] else 0)


def _run(x: Array, k: int, cp: ClusteringParameters, metric: str, start: Array, seed: int) -> tuple[Array, list[Any]]:
    train = steps_for(x).train_centres
    began, statistics = time.perf_counter(), []
    centres = train(x, k, iterations=0, seed=seed, spherical=cp.spherical)
    centres[: len(start)] = start
    for step in range(cp.niter):
        distances, labels = (to_host(found)[:, 0] for found in knn(x, centres, 1, metric=metric))
        sizes, seconds = np.bincount(labels, minlength=k), time.perf_counter() - began
        statistics.append(
            SimpleNamespace(
                obj=float(distances.sum(dtype=np.float64)),
                time=seconds,
                time_search=seconds,
                imbalance_factor=imbalance(sizes),
                nsplit=int((sizes == 0).sum()),
            )
        )
        moved = train(x, k, iterations=1, seed=seed + step, spherical=cp.spherical, start=centres)
        if cp.int_centroids:
            moved = moved.round()
        if cp.frozen_centroids:
            moved[: len(start)] = start
        if (moved == centres).all():
            break
        centres = moved
    return to_host(centres), statistics


def imbalance(sizes: Array) -> float:
    """1 for lists of equal sizes, and otherwise how many times more a search scans."""
    return float(len(sizes) * np.square(sizes, dtype=np.float64).sum() / max(1, int(sizes.sum())) ** 2)


class Clustering(ClusteringParameters):
    """Faiss's lower-level k-means, for `k` centres of `d` values. The result is the vector `centroids`."""

    def __init__(self, d: int, k: int, cp: ClusteringParameters | None = None) -> None:
        self._declare(d=d, k=k, centroids=Vector([], np.float32), iteration_stats=Objects(), **vars(cp) if cp else {})

    def train(self, x: ArrayLike, index: Index, weights: None = None) -> None:
        """Clusters the rows of `x`, from any `centroids` that there are, and leaves the new ones in `index`."""
        rows = as_rows(x, self.d)
        if weights is not None:
            raise refusal("weights=", "repeating the rows that should weigh more")
        if index.metric_type != METRIC_L2 and not self.spherical:
            raise refusal("clustering by inner product around centres of any length", "spherical = True")
        metric = "l2" if index.metric_type == METRIC_L2 else "inner_product"
        with runtime_errors:
            start = self.centroids.data().reshape(-1, self.d)
            centres, statistics = cluster(rows, self.k, self, metric, start)
        self.centroids._replace(centres)
        self.iteration_stats.extend(statistics)
        index.reset()
        index.train(centres)
        index.add(centres)


class Kmeans:
    """`k` centres of `d` values. The keywords are those of `ClusteringParameters`; `gpu` is taken and not needed.

    >>> kmeans = faiss.Kmeans(1, 2, niter=5)
    >>> objective = kmeans.train(np.float32([[0], [2], [10], [12]]))
    >>> sorted(kmeans.centroids.tolist()), float(objective)
    ([[1.0], [11.0]], 4.0)
    """

    def __init__(self, d: int, k: int, *, gpu: bool | int = False, **settings: Any) -> None:
        self.d, self.gpu, self.cp = d, gpu, ClusteringParameters()
        for name, value in settings.items():
            setattr(self.cp, name, value)
        self.reset(k)
        self.set_index()

    def set_index(self) -> None:
        """Makes `index`, which training fills with the centres."""
        self.index: Index = IndexFlatIP(self.d) if self.cp.spherical else IndexFlatL2(self.d)

    def reset(self, k: int | None = None) -> None:
        """Forgets the training, and takes a new `k` if one is given."""
        if k is not None:
            self.k = int(k)
        self.centroids: Array | None = None
        self.obj: Array | None = None
        self.iteration_stats: list[dict[str, float]] | None = None

    def train(self, x: ArrayLike, weights: None = None, init_centroids: ArrayLike | None = None) -> Any:
        """Sets `centroids`, and `obj` to the sum of the distances before each step. Returns the last of those."""
        clustering = Clustering(self.d, self.k, self.cp)
        if init_centroids is not None:
            clustering.centroids._replace(as_rows(init_centroids, self.d, "init_centroids"))
        clustering.train(x, self.index, weights)
        self.centroids = clustering.centroids.data().reshape(self.k, self.d).copy()
        self.iteration_stats = [vars(step) for step in clustering.iteration_stats]
        self.obj = np.array([step["obj"] for step in self.iteration_stats])
        return self.obj[-1] if len(self.obj) else 0.0

    def assign(self, x: ArrayLike) -> Found:
        """Each row's distance to its nearest centre, and that centre's number."""
        if self.centroids is None:
            raise AssertionError("there are no centroids; call train() before assign()")
        self.index.reset()
        self.index.add(self.centroids)
        distances, labels = self.index.search(x, 1)
        return distances[:, 0], labels[:, 0]
