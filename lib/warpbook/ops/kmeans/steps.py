"""What `cpu.py` and `gpu.py` both offer, to `kmeans` and to the inverted indexes.

Arrays are C-contiguous float32, and lie on the module's device. Labels are int32.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from warpbook.runtime.arrays import Array


class Centres(Protocol):
    """Centres that are prepared for finding each row's nearest, by L2 or by inner product."""

    values: Array
    inner_product: bool

    @property
    def nbytes(self) -> int: ...

    def nearest(self, x: Array, bad: Array | None = None) -> Array:
        """Ties go to the lower id. A row with NaN or infinity gets 0, and sets the int32 `bad[0]`."""


class Rows(Protocol):
    """Finite rows that are prepared for meeting many sets of centres."""

    values: Array

    def nearest(self, centres: Array, exact: bool = True) -> Array:
        """Each row's nearest centre. Unless `exact`, a near tie may go to either."""

    def iterate(self, centres: Array, probe_starts: Iterable[int]) -> Iterator[Array]:
        """The centres after each iteration of Lloyd's algorithm. One that moves none is the last.

        Each array is left alone until the second next.
        """


class Encoder(Protocol):
    """Replaces each slice of a residual by the number of its nearest codeword."""

    codebooks: Array
    code_size: int

    @property
    def nbytes(self) -> int: ...

    def encode(self, x: Array, centres: Array | None, labels: Array | None) -> Array:
        """Each row's codes as a little-endian bit stream. Without centres, `x` is the residual."""


class Steps(Protocol):
    @property
    def Centres(self) -> Callable[[Array, bool], Centres]:
        """From the values, and whether rows go by inner product."""

    @property
    def Encoder(self) -> Callable[[Array], Encoder]:
        """From the codebooks."""

    @property
    def Rows(self) -> Callable[[Array, int, bool], Rows]:
        """From the values, the most centres that they will meet, and whether those are spherical."""

    def squared_distances(self, x: Array, centres: Array, labels: Array | None) -> Array:
        """Of each row from its centre, in float64. Without labels, there is one centre."""

    def cluster_sums(self, x: Array, labels: Array, k: int, weights: Array | None) -> Array:
        """k × (dim + 1) in float64: the weighted sum of each cluster's rows, and last its total weight.

        The weights are float64.
        """

    def cheapest_partners(self, distances: Array, near: Array, weights: Array) -> Array:
        """2 × groups in float64: the least squared error that joining one of its `near` others adds, and which that is.

        `distances` and `near` are from `knn` of the groups' float64 means among themselves.
        """

    def joined_means(self, means: Array, labels: Array, shares: Array) -> Array:
        """For each label, the sum of its float64 means times their shares. Labels and shares lie on the host."""

    def train_centres(
        self,
        x: Array,
        k: int,
        *,
        iterations: int = 10,
        seed: int = 0,
        spherical: bool = False,
        start: Array | None = None,
    ) -> Array:
        """Lloyd's algorithm, from the k centres in `start` or else from rows that the seed picks.

        Spherical centres have unit length, and take rows by inner product.
        """

    def train_codebooks(self, x: Array, coarse: "AnyCentres", m: int, nbits: int, *, seed: int = 0) -> Array:
        """An (m, 2**nbits, dim / m) array: the k-means of each slice of the residuals."""


AnyCentres = Centres  # inside `Steps`, the plain name is its property
