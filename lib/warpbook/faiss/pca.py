"""Principal components, as a transform."""

import numpy as np

from warpbook.faiss.conventions import DefaultOnly, Vector, as_rows, runtime_errors
from warpbook.faiss.transforms import LinearTransform, principal_axes
from warpbook.ops.kmeans import sample
from warpbook.runtime.arrays import ArrayLike, to_host


class PCAMatrix(LinearTransform):
    """Subtracts the mean, and keeps the `d_out` directions in which vectors of `d_in` values vary most.

    Each direction is scaled by its eigenvalue to the power `eigen_power`, so -0.5 whitens. `random_rotation` then
    spreads the variance over all of the result's values.

    >>> pca = faiss.PCAMatrix(2, 1)
    >>> pca.train(np.float32([[0, 7], [3, 7], [6, 7]]))
    >>> np.abs(pca.apply(np.float32([[5, 7]]))).tolist()
    [[2.0]]
    """

    epsilon = 0.0  # added to each eigenvalue before it is raised to `eigen_power`
    max_points_per_d = 1000
    balanced_bins = DefaultOnly(0, "random_rotation")

    def __init__(self, d_in: int, d_out: int, eigen_power: float = 0, random_rotation: bool = False) -> None:
        super().__init__(d_in, d_out, have_bias=True)
        self._declare(eigen_power=eigen_power, random_rotation=random_rotation)
        self._declare(mean=Vector([], np.float32), eigenvalues=Vector([], np.float32), PCAMat=Vector([], np.float32))

    def train(self, x: ArrayLike) -> None:
        rows = to_host(as_rows(x, self.d_in))
        if self.d_out > min(rows.shape):
            raise RuntimeError(f"x has shape {rows.shape}, which gives fewer than d_out = {self.d_out} directions")
        with runtime_errors:
            rows = sample(rows, self.max_points_per_d * self.d_in, seed=0)
            mean = rows.mean(axis=0, dtype=np.float64) if self.have_bias else np.zeros(self.d_in)
            eigenvalues, axes = principal_axes(rows - mean.astype(np.float32))
        self.mean._replace(mean)
        self.eigenvalues._replace(eigenvalues)
        self.PCAMat._replace(axes[: len(rows)])
        self.prepare_Ab()

    def prepare_Ab(self) -> None:
        """Works out `A` and `b` from `mean`, `eigenvalues` and `PCAMat`."""
        matrix = self.PCAMat.data().reshape(-1, self.d_in)[: self.d_out].astype(np.float64)
        if len(matrix) < self.d_out:
            raise RuntimeError(f"PCAMat holds {len(matrix)} directions, fewer than d_out = {self.d_out}; call train()")
        spread = self.eigenvalues.data()[: self.d_out, None].astype(np.float64) + self.epsilon
        if self.eigen_power < 0 and not spread.all():
            raise RuntimeError("x does not vary in every direction that is to be whitened; lower d_out, or set epsilon")
        matrix *= spread**self.eigen_power
        if self.random_rotation:
            matrix = np.linalg.qr(np.random.default_rng(0).standard_normal((self.d_out, self.d_out)))[0] @ matrix
        self.A._replace(matrix)
        self.b._replace(-self.A.data().reshape(matrix.shape).astype(np.float64) @ self.mean.data())
        self.is_trained, self.is_orthonormal = True, self.eigen_power == 0
