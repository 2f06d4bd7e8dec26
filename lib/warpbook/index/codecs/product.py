"""Product quantization: each of `m` slices of a residual is replaced by the number of its nearest codeword."""

from functools import cached_property

import numpy as np

from warpbook.index.codecs.codec import Codec, summing_error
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

    @property
    def nbytes(self) -> int:
        return int(self._encoder.nbytes)

    @property
    def coding(self) -> ProductCoding:
        return ProductCoding(self.m, self.nbits, to_host(self.codebooks))

    @property
    def longest(self) -> float:
        """No residual is longer."""
        return float(self._squares.max(axis=1).sum() ** 0.5)

    def encode(self, x: Array, labels: Array, bad: Array) -> Array:
        return self._encoder.encode(x, self.origins, labels)

    def words(self, codes: Array) -> Array:
        """For each slice, its codeword's number among those of all the codebooks."""
        if self.nbits < 8:
            first, shift = np.divmod(np.arange(self.m) * self.nbits, 8)
            first, second, shift = self.xp.asarray(np.array([first, np.minimum(first + 1, self.code_size - 1), shift]))
            codes = (codes[..., first] + 256 * codes[..., second].astype(np.int32)) >> shift & 2**self.nbits - 1
        return codes + self._first_words

    def residuals(self, codes: Array, labels: Array, dtype: type = np.float32) -> Array:
        slices = self.codebooks.reshape(-1, self.dsub).take(self.words(codes), axis=0)
        return slices.reshape(len(codes), self.dim).astype(dtype, copy=False)

    def estimate(self, pages: Array, labels: Array, query: Array, inner_product: bool) -> tuple[Array, Array]:
        """By a table of each codeword's share of the score: one for each list, or with inner products one in all."""
        words, origins, books = self.words(pages), self.origins[labels], self.codebooks.transpose(0, 2, 1)
        if inner_product:
            tables, bases = -query.reshape(self.m, 1, -1) @ books, -(origins @ query)
            sizes = _lengths(query) * (_lengths(origins) + self.longest)
        else:
            _, firsts, table_of = np.unique(labels, return_index=True, return_inverse=True)
            targets = query - origins[firsts]
            tables = -2 * targets.reshape(len(firsts), self.m, -1).transpose(1, 0, 2) @ books
            tables = np.add(tables.transpose(1, 0, 2), self._squares.astype(np.float32), order="C")
            words += (table_of * tables[0].size)[:, None, None]
            lengths = _lengths(targets)[table_of]
            bases, sizes = np.square(lengths), np.square(lengths + self.longest)
        scores = tables.take(words, mode="wrap") @ np.ones(self.m, np.float32) + bases[:, None]
        return scores, (summing_error(self.dim) * sizes + 2.0**-120)[:, None]


def _lengths(vectors: Array) -> Array:
    return np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=-1))
