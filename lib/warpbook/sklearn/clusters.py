"""`KMeans`, on `warpbook.kmeans`."""

import warnings
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from warpbook.ops.kmeans import best_clustering
from warpbook.ops.knn import knn
from warpbook.runtime.arrays import Array, ArrayLike
from warpbook.runtime.checks import one_of, whole_number
from warpbook.sklearn.inputs import later_rows, training_rows


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """scikit-learn's `KMeans`, with its arguments and fitted attributes, on `device`.

    `verbose`, `copy_x` and `algorithm` change nothing: the input is never altered, and Elkan's method would give the
    same answer.

    >>> from warpbook.sklearn import KMeans
    >>> model = KMeans(2, random_state=0).fit([[0], [2], [10], [12]])
    >>> model.cluster_centers_[model.predict([[3], [9]])].tolist(), model.inertia_
    ([[1.0], [11.0]], 4.0)
    """

    cluster_centers_: Array
    _n_features_out: int

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        device: str | None = None,
    ) -> None:
        self.n_clusters, self.init, self.n_init, self.max_iter, self.tol = n_clusters, init, n_init, max_iter, tol
        self.verbose, self.random_state, self.copy_x, self.algorithm = verbose, random_state, copy_x, algorithm
        self.device = device

    def fit(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Clusters the rows of `X` from `n_init` starts, and keeps the clustering with the least inertia."""
        k = whole_number(self.n_clusters, "n_clusters", at_least=1)
        iterations = whole_number(self.max_iter, "max_iter", at_least=1)
        one_of(self.algorithm, "algorithm", ("lloyd", "elkan"))
        if not (isinstance(self.tol, Real) and float(self.tol) >= 0):
            raise ValueError(f"tol is {self.tol!r}; it must be a number, at least 0")
        x, random = training_rows(self, X), check_random_state(self.random_state)
        if len(x) < k:
            raise ValueError(f"n_samples={len(x)} should be >= n_clusters={k}")
        starts = [
            (self.init(x, k, random_state=random) if callable(self.init) else self.init, int(random.randint(2**31 - 1)))
            for _ in range(self._runs())
        ]
        best = best_clustering(x, k, starts, iterations, self.tol, _as_weights(sample_weight, x), self.device)
        self.cluster_centers_, self.labels_ = best.centroids.astype(x.dtype), best.labels
        self.inertia_, self.n_iter_, self._n_features_out = best.inertia, best.iterations, k
        if (found := np.count_nonzero(np.bincount(best.labels))) < k:
            message = f"Only {found} of n_clusters={k} clusters have rows; X may have too few distinct ones."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def predict(self, X: ArrayLike) -> Array:
        """The nearest centre of each row."""
        return self._nearest(X, 1)[1][:, 0].astype(np.int32)

    def transform(self, X: ArrayLike) -> Array:
        """Each row's Euclidean distance from each centre."""
        squares, centres = self._nearest(X, None)
        distances = np.empty_like(squares)
        np.put_along_axis(distances, centres, np.sqrt(squares), axis=1)
        return distances

    def score(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> float:
        """Minus the inertia of these rows."""
        squares = self._nearest(X, 1)[0][:, 0].astype(np.float64)
        return -float(squares.sum() if sample_weight is None else squares @ _as_weights(sample_weight, squares))

    def _runs(self) -> int:
        runs = None if self.n_init == "auto" else whole_number(self.n_init, "n_init", at_least=1)
        if not (callable(self.init) or isinstance(self.init, str)):
            return 1  # from given centres, every run would be the same
        return runs or (1 if self.init == "k-means++" else 10)

    def _nearest(self, X: ArrayLike, count: int | None) -> tuple[Array, Array]:
        x = later_rows(self, X)
        found: tuple[Array, Array] = knn(x, self.cluster_centers_, count or self._n_features_out, device=self.device)
        return found

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _as_weights(sample_weight: ArrayLike | None, rows: Array) -> Array | None:
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, np.float64)
    if weights.ndim and weights.shape != (len(rows),):
        raise ValueError(f"sample_weight has shape {weights.shape}; it must be ({len(rows)},), or one number")
    return np.broadcast_to(weights, len(rows))
