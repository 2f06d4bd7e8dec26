"""k-means clustering. Its parts also train and fill an IVF-PQ index."""

from typing import Any

import numpy as np

from warpbook.ops.kmeans import cpu, gpu
from warpbook.runtime.arrays import ArrayLike, array_module, as_array
from warpbook.runtime.call import Call
from warpbook.runtime.checks import whole_number
from warpbook.runtime.memory import refuse_capture, require_host_memory


def kmeans(
    vectors: ArrayLike, k: int, *, iterations: int = 10, seed: int = 0, device: str | None = None
) -> tuple[Any, Any]:
    """Clusters the rows of `vectors` by Lloyd's algorithm, in float32.

    Returns the k × dim centroids and, as int64, each row's nearest centroid (the lower one in a tie).
    The same vectors and seed give the same bits on every run.
    """
    k = whole_number(k, "k", at_least=1)
    iterations, seed = whole_number(iterations, "iterations"), whole_number(seed, "seed")
    with Call(device, vectors) as call:
        x = as_array(vectors, "vectors")
        if x.dtype.kind == "c":
            raise TypeError(f"vectors holds {x.dtype}; it must hold real numbers")
        if x.ndim != 2 or not x.shape[1]:
            raise ValueError(f"vectors has shape {x.shape}; it must be rows × dim, with dim at least 1")
        if k > len(x):
            raise ValueError(f"k is {k}, but vectors has only {len(x)} rows; each centroid needs one")
        if call.card is not None:
            refuse_capture("kmeans")
        elif x.dtype != np.float32 or not x.flags.c_contiguous:
            require_host_memory(x.shape, np.float32, "vectors as float32")
        x = call.place(x)
        with np.errstate(over="ignore"):  # Training reports the infinity.
            x = array_module(x).ascontiguousarray(x, np.float32)
        path: Any = cpu if call.card is None else gpu
        centroids = path.train_centres(x, k, iterations=iterations, seed=seed)
        labels = path.Centres(centroids).nearest(x).astype(np.int64)
        return call.result(centroids), call.result(labels)
