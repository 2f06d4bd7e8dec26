"""What an `IndexPreTransform` does to vectors before its index sees them."""

import numpy as np

from warpbook.faiss.conventions import DefaultOnly, Strict, Vector, as_rows, runtime_errors, set_once
from warpbook.faiss.functions import product, scale_to_unit_length
from warpbook.index import IVFPQIndex, layers
from warpbook.ops.kmeans import sample
from warpbook.runtime.arrays import Array, ArrayLike, array_module, to_host
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.vectors import require_finite

SUMMED_ROWS = 1 << 15  # at a time, as float64


class VectorTransform(Strict):
    """Turns vectors of `d_in` values into vectors of `d_out`."""

    d_in: int = set_once()
    d_out: int = set_once()
    is_trained = True
    verbose = False

    def __init__(self, d_in: int, d_out: int) -> None:
        self.d_in, self.d_out = d_in, d_out

    def train(self, x: ArrayLike) -> None:
        """Learns the transform from the rows of `x`, if there is anything to learn."""

    def apply(self, x: ArrayLike) -> Array:
        """The transformed rows of `x`."""
        return self._apply(as_rows(x, self.d_in))

    def apply_py(self, x: ArrayLike) -> Array:
        """An older name for `apply`."""
        return self.apply(x)

    def reverse_transform(self, x: ArrayLike) -> Array:
        """The rows that `apply` would turn into those of `x`, as far as it loses nothing."""
        raise NotImplementedError

    def _apply(self, x: Array) -> Array:
        """On the device of `x`."""
        raise NotImplementedError

    def _merge_key(self) -> tuple[object, ...]:
        return self.d_in, self.d_out


class NormalizationTransform(VectorTransform):
    """Scales vectors of `d` values to unit length, which makes an inner product a cosine."""

    norm = DefaultOnly(2.0)

    def __init__(self, d: int, norm: float = 2.0) -> None:
        super().__init__(d, d)
        self.norm = norm

    def _apply(self, x: Array) -> Array:
        scale_to_unit_length(rows := x.copy())
        return rows

    def reverse_transform(self, x: ArrayLike) -> Array:
        return as_rows(x, self.d_out).copy()


class LinearTransform(VectorTransform):
    """`x @ A.T`, plus `b` if `have_bias`. The vector `A` holds a `d_out` × `d_in` matrix."""

    is_trained = False
    is_orthonormal = False

    def __init__(self, d_in: int, d_out: int, have_bias: bool = False) -> None:
        super().__init__(d_in, d_out)
        self._declare(have_bias=have_bias, A=Vector([], np.float32), b=Vector([], np.float32))

    def set_is_orthonormal(self) -> None:
        """Works out `is_orthonormal`, without which there is no `reverse_transform`."""
        matrix = self._matrix()
        product = matrix @ matrix.T if self.d_out <= self.d_in else matrix.T @ matrix
        self.is_orthonormal = bool(np.allclose(product, np.eye(len(product)), atol=1e-3))

    def _apply(self, x: Array) -> Array:
        xp = array_module(x)
        turned = product(x, xp.asarray(self._matrix()).T)
        return turned + xp.asarray(self.b.data()) if self.have_bias else turned

    def reverse_transform(self, x: ArrayLike) -> Array:
        rows, matrix = as_rows(x, self.d_out), self._matrix()
        if not self.is_orthonormal:
            raise RuntimeError("reverse transform not implemented for non-orthonormal matrices")
        return product(rows - self.b.data() if self.have_bias else rows, matrix)

    def _matrix(self) -> Array:
        if not self.is_trained or self.A.size() != self.d_out * self.d_in:
            raise RuntimeError("the transform is not trained; call train() first")
        return self.A.data().reshape(self.d_out, self.d_in)

    def _merge_key(self) -> tuple[object, ...]:
        return *super()._merge_key(), self.A.data().tobytes(), self.b.data().tobytes()


def principal_axes(centred: Array) -> tuple[Array, Array]:
    """The rows' sum of squares along each of the directions in which they vary, largest first, and those directions."""
    require_finite(centred, "x")
    scatter = np.zeros((centred.shape[1],) * 2)
    for span in chunk_slices(len(centred), SUMMED_ROWS):
        rows = centred[span].astype(np.float64)  # squaring would leave float32 too few digits for the small directions
        scatter += product(rows.T, rows)
    eigenvalues, axes = np.linalg.eigh(scatter)
    return eigenvalues[::-1].clip(0), axes.T[::-1]


class OPQMatrix(LinearTransform):
    """The rotation after which `M` product codes lose least. With `d2`, it keeps that many dimensions of the `d`."""

    M: int = set_once()
    # Our rotation is trained in its own way, so Faiss's counts of steps have no meaning for it.
    niter = DefaultOnly(50)
    niter_pq = DefaultOnly(4)
    niter_pq_0 = DefaultOnly(40)
    max_train_points = 256 * 256

    def __init__(self, d: int, M: int, d2: int = -1) -> None:
        super().__init__(d, d if d2 == -1 else d2)
        if M < 1 or self.d_out % M:
            raise RuntimeError(f"M is {M}; it must divide the output's dimension, which is {self.d_out}")
        self.M = M

    def train(self, x: ArrayLike) -> None:
        rows = sample(to_host(as_rows(x, self.d_in)), self.max_train_points, seed=0)
        with runtime_errors:
            basis = np.eye(self.d_out, self.d_in, dtype=np.float32)
            if self.d_out < self.d_in:
                basis = principal_axes(rows - rows.mean(axis=0))[1][: self.d_out].astype(np.float32)
            learner = IVFPQIndex(self.d_out, 1, self.M, rotate=True)
            learner.train(product(rows, basis.T))
            with layers.contents_of(learner) as contents:
                rotation: Array = contents.rotation
        self.A._replace(rotation @ basis)
        self.is_trained = self.is_orthonormal = True
