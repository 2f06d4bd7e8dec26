"""Faiss's functions on plain arrays."""

import os

import numpy as np

from warpbook.faiss.base import Found, padded
from warpbook.faiss.conventions import METRIC_L2, as_placed_rows, as_seed, metric_name, runtime_errors
from warpbook.faiss.tensors import keeps_kind
from warpbook.ops.gemm import gemm
from warpbook.ops.knn import knn as exact_knn
from warpbook.runtime.arrays import Array, ArrayLike, array_module, is_cupy

HOST_PRODUCTS = 1 << 22  # NumPy does so many in about the time of a trip to the GPU

_threads = [os.cpu_count() or 1]


@keeps_kind
def knn(xq: ArrayLike, xb: ArrayLike, k: int, metric: int = METRIC_L2, metric_arg: float = 0.0) -> Found:
    """The distances and row numbers of each query's `k` nearest rows of `xb`, without an index.

    >>> faiss.knn(np.float32([[4]]), np.float32([[0], [5]]), 1)[1].tolist()
    [[1]]
    """
    queries = as_placed_rows(xq, None, "xq")
    rows = as_placed_rows(xb, queries.shape[1], "xb")
    with runtime_errors:
        return padded(exact_knn(queries, rows, k, metric=metric_name(metric)), metric)


@keeps_kind
def pairwise_distances(xq: ArrayLike, xb: ArrayLike, metric: int = METRIC_L2, metric_arg: float = 0.0) -> Array:
    """The squared distance, or the inner product, of each row of `xq` with each row of `xb`.

    >>> faiss.pairwise_distances(np.float32([[4]]), np.float32([[0], [6]])).tolist()
    [[16.0, 4.0]]
    """
    queries = as_placed_rows(xq, None, "xq")
    rows = as_placed_rows(xb, queries.shape[1], "xb")
    xp = array_module(rows if is_cupy(rows) else queries)
    queries, rows = xp.asarray(queries), xp.asarray(rows)
    if metric_name(metric) != "l2" or not len(rows):
        return product(queries, rows.T)
    # Far from the origin, the squared lengths would cancel all but a few digits of a distance.
    centre = xp.nan_to_num(rows.mean(axis=0), nan=0.0, posinf=0.0, neginf=0.0)
    queries, rows = queries - centre, rows - centre
    distances = product(-2 * queries, rows.T)
    distances += _squared_lengths(queries).astype(np.float32)[:, None]
    distances += _squared_lengths(rows).astype(np.float32)
    return xp.maximum(distances, 0, out=distances)


def normalize_L2(x: Array) -> None:
    """Scales each row of the float32 matrix `x` to unit length, in place. A row of zeros stays as it is.

    >>> x = np.float32([[0, 4], [0, 0]])
    >>> faiss.normalize_L2(x)
    >>> x.tolist()
    [[0.0, 1.0], [0.0, 0.0]]
    """
    if not isinstance(x, np.ndarray) or x.dtype != np.float32:
        raise TypeError(f"x holds {getattr(x, 'dtype', type(x).__name__)}; it must be a NumPy array of float32")
    if x.ndim != 2:
        raise IndexError(f"x has shape {x.shape}; it must be n × d")
    scale_to_unit_length(x)


def scale_to_unit_length(x: Array) -> None:
    lengths = _squared_lengths(x)[:, None] ** 0.5
    x /= lengths + (lengths == 0)


def _squared_lengths(x: Array) -> Array:
    if is_cupy(x):
        return array_module(x).square(x, dtype=np.float64).sum(axis=1)
    return np.einsum("ij,ij->i", x, x, dtype=np.float64)  # which needs no copy of x


def product(x: Array, matrix: Array) -> Array:
    return gemm(x, matrix) if is_cupy(x) or len(x) * matrix.size >= HOST_PRODUCTS else x @ matrix


def eval_intersection(I1: Array, I2: Array) -> int:
    """How many ids two search results have in common, row by row."""
    return sum(len(np.intersect1d(first, second)) for first, second in zip(I1, I2, strict=True))


def rand(n: int | tuple[int, ...], seed: int = 12345) -> Array:
    """A float32 array of shape `n`, uniform from 0 to 1. The numbers are NumPy's, not Faiss's."""
    return np.random.default_rng(as_seed(seed)).random(n, np.float32)


def randn(n: int | tuple[int, ...], seed: int = 12345) -> Array:
    """A float32 array of shape `n` from the standard normal distribution. The numbers are NumPy's, not Faiss's."""
    return np.random.default_rng(as_seed(seed)).standard_normal(n, np.float32)


def omp_set_num_threads(num_threads: int) -> None:
    """Is only remembered for `omp_get_max_threads`. On a CPU, NumPy's BLAS chooses the threads."""
    _threads[0] = num_threads


def omp_get_max_threads() -> int:
    """The last number given to `omp_set_num_threads`, and at first the number of cores."""
    return _threads[0]
