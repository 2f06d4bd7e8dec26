"""Faiss's functions on plain arrays."""

import os

import numpy as np

from warpbook.faiss.base import Found, padded
from warpbook.faiss.conventions import METRIC_L2, as_rows, metric_name, runtime_errors
from warpbook.ops.knn import knn as exact_knn
from warpbook.runtime.arrays import Array, ArrayLike

_threads = [os.cpu_count() or 1]


def knn(xq: ArrayLike, xb: ArrayLike, k: int, metric: int = METRIC_L2, metric_arg: float = 0.0) -> Found:
    """The distances and row numbers of each query's `k` nearest rows of `xb`, without an index.

    >>> faiss.knn(np.float32([[4]]), np.float32([[0], [5]]), 1)[1].tolist()
    [[1]]
    """
    queries = as_rows(xq, None, "xq")
    rows = as_rows(xb, queries.shape[1], "xb")
    with runtime_errors:
        return padded(exact_knn(queries, rows, k, metric=metric_name(metric)), metric)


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
    lengths = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64))[:, None]
    np.divide(x, lengths, out=x, where=lengths > 0)


def eval_intersection(I1: Array, I2: Array) -> int:
    """How many ids two search results have in common, row by row."""
    return sum(len(np.intersect1d(first, second)) for first, second in zip(I1, I2, strict=True))


def rand(n: int | tuple[int, ...], seed: int = 12345) -> Array:
    """A float32 array of shape `n`, uniform from 0 to 1. The numbers are NumPy's, not Faiss's."""
    return np.random.default_rng(seed).random(n, np.float32)


def randn(n: int | tuple[int, ...], seed: int = 12345) -> Array:
    """A float32 array of shape `n` from the standard normal distribution. The numbers are NumPy's, not Faiss's."""
    return np.random.default_rng(seed).standard_normal(n, np.float32)


def omp_set_num_threads(num_threads: int) -> None:
    """Is only remembered for `omp_get_max_threads`. On a CPU, NumPy's BLAS chooses the threads."""
    _threads[0] = num_threads


def omp_get_max_threads() -> int:
    """The last number given to `omp_set_num_threads`, and at first the number of cores."""
    return _threads[0]
