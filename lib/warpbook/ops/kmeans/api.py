"""k-means clustering. Its steps also train and fill the inverted indexes."""

from typing import Any

import numpy as np

from warpbook.ops.kmeans import cpu, gpu
from warpbook.ops.kmeans.seeding import spread_centres
from warpbook.ops.kmeans.steps import Steps
from warpbook.runtime.arrays import Array, ArrayLike, array_module, is_cupy
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.memory import refuse_capture, require_host_memory
from warpbook.search.vectors import as_vectors

INITS = ("random", "k-means++")


def kmeans(
    vectors: ArrayLike,
    k: int,
    *,
    iterations: int = 10,
    seed: int = 0,
    init: str = "random",
    device: str | None = None,
) -> tuple[Any, Any]:
    """Clusters the rows of `vectors` by `iterations` steps of Lloyd's algorithm, in float32.

    Returns the k × dim centroids and, as int64, each row's nearest centroid (the lower one in a tie).

    `init` picks the starting rows: "random", or "k-means++", which takes longer and spreads them so that clusters which
    lie well apart each get one. The same vectors and `seed` give the same bits on every run. `device` is "cpu", "cuda"
    or "cuda:N".

    >>> centroids, labels = wb.kmeans([[0], [2], [10], [12]], 2, init="k-means++")
    >>> centroids[labels].tolist()
    [[1.0], [1.0], [11.0], [11.0]]
    """
    k, iterations = whole_number(k, "k", at_least=1), whole_number(iterations, "iterations")
    seed, init = whole_number(seed, "seed"), one_of(init if isinstance(init, str) else type(init), "init", INITS)
    with Call(device, vectors) as call:
        x = as_vectors(vectors, "vectors")
        if not x.shape[1]:
            raise ValueError(f"vectors has shape {x.shape}; it must be rows × dim, with dim at least 1")
        if k > len(x):
            raise ValueError(f"k is {k}, but vectors has only {len(x)} rows; each centroid needs one")
        if call.card is not None:
            refuse_capture("kmeans")
            gpu.compile_training(call.card, x.shape[1])
        elif x.dtype != np.float32 or not x.flags.c_contiguous:
            require_host_memory(x.shape, np.float32, "vectors as float32")
        x = call.place(x)
        with np.errstate(over="ignore"):  # Training reports the infinity.
            x = array_module(x).ascontiguousarray(x, np.float32)
        steps = steps_for(x)
        start = spread_centres(steps, x, k, seed) if init == "k-means++" else None
        centroids = steps.train_centres(x, k, iterations=iterations, seed=seed, start=start)
        labels = steps.Centres(centroids, False).nearest(x).astype(np.int64)
        return call.result(centroids, constant=True), call.result(labels)


def steps_for(array: Array) -> Steps:
    """Those of the device where `array` lies."""
    return gpu if is_cupy(array) else cpu
