"""For the kmeans notebook: other libraries' k-means, each giving (centres, labels)."""

from importlib import import_module
from typing import Any

from warpbook.bench.peers.knn import KMEANS_ITERATIONS, flashlib_kmeans, torch_kmeans
from warpbook.runtime.arrays import Array

__all__ = ["faiss_kmeans", "flashlib_kmeans", "imported", "sklearn_kmeans", "torch_kmeans"]


def imported(module: str, x: Array, k: int) -> tuple[Array, int]:
    """A `setup` for a peer that is called only once, so that its import is not timed."""
    import_module(module)
    return x, k


def sklearn_kmeans(x: Array, k: int) -> tuple[Array, Array]:
    """With its defaults: greedy k-means++, and up to 300 iterations."""
    model = import_module("sklearn.cluster").KMeans(k, random_state=0).fit(x)
    return model.cluster_centers_, model.labels_


def faiss_kmeans(x: Array, k: int) -> tuple[Any, Any]:
    """From random rows, and on at most 256 rows for each centre, as by default. Labelling all rows is included."""
    model = import_module("faiss").Kmeans(x.shape[1], k, niter=KMEANS_ITERATIONS, min_points_per_centroid=1)
    model.train(x)
    return model.centroids, model.assign(x)[1]
