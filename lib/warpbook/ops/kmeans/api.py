"""k-means clustering. Its steps also train and fill the inverted indexes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from warpbook.ops.kmeans import cpu, gpu, lloyd
from warpbook.ops.kmeans.dataset import Dataset
from warpbook.ops.kmeans.sampling import sample
from warpbook.ops.kmeans.steps import Steps
from warpbook.runtime.arrays import Array, ArrayLike, array_module, as_array, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.memory import require_host_memory
from warpbook.search.options import check_options
from warpbook.search.vectors import as_vectors, require_finite

INITS = ("k-means++", "random")
METRICS = ("l2", "cosine")
ORIGIN_ROWS = 101  # Their median is near enough to that of all.


def kmeans(
    vectors: ArrayLike,
    k: int,
    *,
    iterations: int = 10,
    seed: int = 0,
    init: str | ArrayLike = "k-means++",
    weights: ArrayLike | None = None,
    metric: str = "l2",
    device: str | None = None,
    max_memory: int | None = None,
) -> tuple[Any, Any]:
    """Clusters the rows of `vectors` by Lloyd's algorithm, in float32.

    Args:
        vectors: rows × dim real numbers. If they do not fit on the device, they stream through it on every pass.
        k: The number of clusters.
        iterations: The most times that the centroids move. It stops earlier once none does.
        seed: Decides every random choice. The same arguments give the same bits on every run.
        init: "k-means++" starts with a centroid in each cluster that lies apart, and "random" at random rows. Or give
            the k × dim starting centroids.
        weights: How much each row counts, from 0 up.
        metric: "l2", or "cosine", which clusters the rows' directions around centroids of unit length.
        device: "cpu", "cuda" or "cuda:N". By default that of a GPU input, else the GPU if there is one.
        max_memory: Bytes of scratch. By default it takes what the card has free.

    Returns:
        The k × dim centroids and, as int64, each row's nearest centroid (the lower one in a tie).

    >>> centroids, labels = wb.kmeans([[0], [2], [10], [12]], 2, weights=[3, 1, 1, 1])
    >>> centroids[labels].tolist()
    [[0.5], [0.5], [11.0], [11.0]]
    """
    iterations, seed = whole_number(iterations, "iterations"), whole_number(seed, "seed")
    spherical = one_of(metric, "metric", METRICS) == "cosine"
    with Call(device, vectors, weights, None if isinstance(init, str) else init) as call:
        x, k = _as_rows(call, vectors, k, max_memory)
        init, (weights, _) = _as_init(call, init, k, x.shape[1]), _as_weights(call, weights, len(x))
        data = Dataset(call, x, weights, k, spherical, max_memory and int(max_memory))
        centroids, labels, _ = lloyd.run(data, k, init, iterations, seed)
        return call.result(centroids, constant=True), call.result(labels.astype(np.int64))


class Clustering(NamedTuple):
    centroids: Any
    labels: Any
    inertia: float  # the weighted sum of the rows' squared distances from their centroids
    iterations: int  # that it took


def best_clustering(
    vectors: ArrayLike,
    k: int,
    starts: Iterable[tuple[str | ArrayLike, int]],
    iterations: int,
    tolerance: float,
    weights: ArrayLike | None,
    device: str | None,
) -> Clustering:
    """`kmeans` for each `init` and `seed` in `starts`, on rows that are prepared once. The least inertia wins.

    A run stops once the squares of the centroids' moves add up to `tolerance` times the columns' mean variance.
    float64 rows are clustered around their median, so that they lose nothing by lying far from the origin.
    """
    with Call(device, vectors, weights) as call:
        x, k = _as_rows(call, vectors, k, None)
        weights, largest_weight = _as_weights(call, weights, len(x))
        origin = call.place(np.median(to_host(sample(x, ORIGIN_ROWS, 0)), axis=0)) if x.dtype == np.float64 else None
        data = Dataset(call, x, weights, k, False, None, origin)
        tolerance = tolerance and tolerance * lloyd.mean_variance(data)
        runs = (
            lloyd.run(data, k, _as_init(call, init, k, data.dim, origin), iterations, seed, tolerance)
            for init, seed in starts
        )
        error, best = min(((lloyd.squared_error(data, *run[:2]), run) for run in runs), key=lambda pair: pair[0])
        centroids = call.result(best.centres if origin is None else best.centres + origin, constant=True)
        return Clustering(centroids, call.result(best.labels), error * largest_weight, best.iterations)


def steps_for(array: Array) -> Steps:
    """Those of the device where `array` lies."""
    return gpu if is_cupy(array) else cpu


def _as_rows(call: Call, vectors: ArrayLike, k: int, max_memory: int | None) -> tuple[Array, int]:
    k, x = whole_number(k, "k", at_least=1), call.reach(as_vectors(vectors, "vectors"))
    if not x.shape[1]:
        raise ValueError(f"vectors has shape {x.shape}; it must be rows × dim, with dim at least 1")
    if k > len(x):
        raise ValueError(f"k is {k}, but vectors has only {len(x)} rows; each centroid needs one")
    check_options(call, "kmeans", max_memory)
    if not is_cupy(x):
        require_host_memory((len(x),), np.int64, "the labels")
    return x, k


def _as_init(call: Call, init: str | ArrayLike, k: int, dim: int, origin: Array | None = None) -> str | Array:
    if isinstance(init, str) or init is None:
        return one_of(init, "init", INITS)
    centres = call.place(as_vectors(init, "init"))
    if centres.shape != (k, dim):
        raise ValueError(f"init has shape {centres.shape}; it must be {(k, dim)}, with a centroid for each cluster")
    with np.errstate(over="ignore"):
        centres = array_module(centres).ascontiguousarray(centres if origin is None else centres - origin, np.float32)
    require_finite(centres, "init")
    return centres


def _as_weights(call: Call, value: ArrayLike | None, rows: int) -> tuple[Array | None, float]:
    """The weights as shares of the largest, or None if they are all equal; and that largest."""
    if value is None:
        return None, 1.0
    weights = call.reach(as_array(value, "weights"))
    if weights.dtype.kind == "c":
        raise TypeError(f"weights holds {weights.dtype}; it must hold real numbers")
    if weights.shape != (rows,):
        raise ValueError(f"weights has shape {weights.shape}; it must be ({rows},), with a weight for each row")
    weights = weights.astype(np.float64)
    lowest, largest = float(weights.min()), float(weights.max())
    if not 0 <= lowest <= largest < np.inf:
        raise ValueError(
            f"weights holds {lowest if lowest < 0 else largest}; every weight must be finite, and at least 0"
        )
    if not largest:
        raise ValueError("weights holds only zeros; at least one row must count")
    return None if lowest == largest else weights / largest, largest
