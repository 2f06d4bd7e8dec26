"""What inverted lists ask of a codec."""

from abc import ABC, abstractmethod

import numpy as np

from warpbook.index.files.contents import ProductCoding, ScalarCoding
from warpbook.runtime.arrays import Array, array_module

UNDERFLOW = 2.0**-110  # a size whose summing error covers 2**-150 lost in each term, even times a code squared


def summing_error(dim: int) -> float:
    """How far a float32 sum over a vector can be off, as a share of its terms' sizes."""
    return (dim + 16) * 2.0**-22


class StorageError(ValueError):
    """Rows are finite, but too large or too small for a codec."""


class Codec(ABC):
    """A row is its list's origin plus a *residual*. Codes are rows of bytes as Faiss's files hold them, and any tail.

    Arrays lie on the device of `origins`, which are (nlist, dim) float32.
    """

    code_size: int
    tail_bytes = 0  # at the end of a code: a number for the whole row, for which Faiss's files have no place
    c_name: str  # of its struct in codecs.cuh

    def __init__(self, origins: Array) -> None:
        self.origins, self.dim, self.xp = origins, origins.shape[1], array_module(origins)

    @property
    def nbytes(self) -> int:
        """Of what it has learnt, without the origins."""
        return 0

    @property
    @abstractmethod
    def coding(self) -> ScalarCoding | ProductCoding:
        """What a file needs to make it again."""

    @abstractmethod
    def encode(self, x: Array, labels: Array, bad: Array) -> Array:
        """The codes of C-contiguous float32 rows that go to those lists. One that it cannot hold sets `bad[0]`."""

    def clipping(self) -> "Codec":
        """One that gives Faiss's codes even to rows which leave its ranges."""
        return self

    def widened(self) -> "Codec":
        """One that may hold a row which this one has refused, or else itself."""
        return self

    @abstractmethod
    def residuals(self, codes: Array, labels: Array, dtype: type = np.float32) -> Array:
        """A new (rows, dim) array."""

    def decode(self, codes: Array, labels: Array) -> Array:
        return self.origins[labels] + self.residuals(codes, labels)

    @abstractmethod
    def estimate(self, pages: Array, labels: Array, query: Array, inner_product: bool) -> tuple[Array, Array]:
        """One query's scores in float32, lower being better, and how far each may be off. For the CPU.

        `pages` is (pages, rows, code_size), which it may overwrite, and `labels` holds each page's list.
        """
