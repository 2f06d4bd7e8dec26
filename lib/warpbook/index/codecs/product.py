"""Product quantization: each of `m` slices of a residual is replaced by the number of its nearest codeword."""

from functools import cached_property

import numpy as np

from warpbook.index.codecs.codec import UNDERFLOW, Codec, summing_error
from warpbook.index.files.contents import ProductCoding
from warpbook.ops.kmeans.api import steps_for
from warpbook.runtime.arrays import Array, to_host


class Product(Codec):
    """`codebooks` is (m, 2**nbits, dim / m), and a code is a little-endian stream of m × nbits bits."""

    def __init__(self, origins: Array, codebooks: Array) -> None:
        super().__init__(origins)
        self.codebooks, self._encoder = codebooks, steps_for(codebooks).Encoder(codebooks)
        self.m, words, self.dsub = codebooks.shape
        self.nbits = words.bit_length() - 1
        self.code_size, self.c_name = (self.m * self.nbits + 7) // 8, f"Product<{self.dsub}, {self.nbits}>"
        self._first_words = self.xp.asarray(np.arange(0, self.m * words, words))

    @cached_property
    def _squares(self) -> Array:
        return np.square(self.codebooks, dtype=np.float64).sum(axis=2)

    @cached_property
    def _factors(self) -> Array:
        """Each codeword as a column, with its squared length below it, so that one product makes a table."""
        return np.dstack([self.codebooks, self._squares]).transpose(0, 2, 1).astype(np.float32, order="C")

    @property
    def nbytes(self) -> int:
        return int(self._encoder.nbytes)

    @property
    def coding(self) -> ProductCoding:
        return ProductCoding(self.m, self.nbits, to_host(self.codebooks))

    @cached_property
    def longest(self) -> float:
        """No residual is longer."""
        return float(self._squares.max(axis=1).sum() ** 0.5)

    def encode(self, x: Array, labels: Array, bad: Array) -> Array:
        return self._encoder.encode(x, self.origins, labels)

    def words(self, codes: Array) -> Array:
        """For each slice, its codeword's number among those of all the codebooks."""
        return self._unpacked(codes) + self._first_words

    def _unpacked(self, codes: Array) -> Array:
        if self.nbits < 8:
            first, shift = np.divmod(np.arange(self.m) * self.nbits, 8)
            first, second, shift = self.xp.asarray(np.array([first, np.minimum(first + 1, self.code_size - 1), shift]))
            codes = (codes[..., first] + 256 * codes[..., second].astype(np.int32)) >> shift & 2**self.nbits - 1
        return codes

    def residuals(self, codes: Array, labels: Array, dtype: type = np.float32) -> Array:
        slices = self.codebooks.reshape(-1, self.dsub).take(self.words(codes), axis=0)
        return slices.reshape(len(codes), self.dim).astype(dtype, copy=False)

    def estimate(self, pages: Array, labels: Array, query: Array, inner_product: bool) -> tuple[Array, Array]:
        """By a table of each codeword's share of the score: one for each list, or with inner products one in all."""
        origins, starts = self.origins[labels], self._first_words
        if inner_product:
            tables, bases = -query.reshape(self.m, 1, -1) @ self._factors[:, :-1], -(origins @ query)
            sizes = _lengths(query) * (_lengths(origins) + self.longest)
        else:
            _, firsts, table_of = np.unique(labels, return_index=True, return_inverse=True)
            targets, weights = query - origins[firsts], np.ones((len(firsts), self.m, self.dsub + 1), np.float32)
            weights[:, :, :-1] = -2 * targets.reshape(len(firsts), self.m, -1)
            tables = weights.transpose(1, 0, 2) @ self._factors  # (m, lists, codewords)
            starts = starts * len(firsts) + (table_of << self.nbits)[:, None, None]
            lengths = _lengths(targets)[table_of]
            bases, sizes = np.square(lengths), np.square(lengths + self.longest)
        shares = tables.take(self._unpacked(pages) + starts, mode="wrap")
        scores = shares @ np.ones(self.m, np.float32) + bases[:, None]
        # In float32 a size overflows wherever its scores can.
        return scores, summing_error(self.dim) * (sizes.astype(np.float32) + UNDERFLOW)[:, None]


def _lengths(vectors: Array) -> Array:
    return np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=-1))
