"""Product quantization: each of `m` slices of a residual is replaced by the number of its nearest codeword."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from warpbook.index.codecs.codec import KERNELS, UNDERFLOW, Codec, summing_error, unit_for
from warpbook.index.codecs.rotation import train_rotation
from warpbook.index.files.fields import Header, Reader, Writer
from warpbook.ops.kmeans import Centres, steps_for
from warpbook.runtime.arrays import Array, to_host


class ProductCodec(Codec):
    """`codebooks` is (m, 2**nbits, dim / m), and a code is a little-endian stream of m × nbits bits."""

    storage, index_class, tag, piece_bytes = "pq", "IVFPQIndex", b"IwPQ", 1
    by_tables, direct_rows, keeps_neighbours = True, 2048, False
    unlisted_tag = b"IxPq"
    _encoder: Any

    def __init__(self, dim: int, m: int, nbits: int, codebooks: Array = None) -> None:
        super().__init__(dim)
        self.m, self.nbits, self.dsub, self.codebooks = m, nbits, dim // m, codebooks
        self.code_size, self.kernel_dim, self.training_rows, self.slices = (m * nbits + 7) // 8, dim, 2**nbits, m
        self.c_name = f"ProductCodes<{self.dsub}, {nbits}>"
        self.direct_kernel = KERNELS / "product.cu", f"score_by_tables<{self.dsub}, {nbits}>"

    @property
    def learnt(self) -> tuple[Array, ...]:
        return () if self.codebooks is None else (self.codebooks,)

    def with_learnt(self, *learnt: Array) -> Self:
        return type(self)(self.dim, self.m, self.nbits, *map(to_host, learnt))

    def trained(self, x: Array, coarse: Centres, seed: int) -> Self:
        return self.with_learnt(steps_for(x).train_codebooks(x, coarse, self.m, self.nbits, seed=seed))

    def rotation_for(self, residuals: Array, seed: int) -> Array:
        return train_rotation(self, residuals, seed)

    def around(self, origins: Array) -> Self:
        placed = super().around(origins)
        placed._encoder = steps_for(origins).Encoder(placed.xp.asarray(self.codebooks))
        return placed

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

    @cached_property
    def longest(self) -> float:
        """No residual is longer."""
        return float(self._squares.max(axis=1).sum() ** 0.5)

    def encode(self, x: Array, labels: Array, bad: Array) -> Array:
        return self._encoder.encode(x, self.origins, labels)

    def words(self, codes: Array) -> Array:
        """For each slice, its codeword's number among those of all the codebooks."""
        return self._unpacked(codes) + (self.xp.arange(self.m) << self.nbits)

    def _unpacked(self, codes: Array) -> Array:
        if self.nbits < 8:
            first, shift = np.divmod(np.arange(self.m) * self.nbits, 8)
            first, second, shift = self.xp.asarray(np.array([first, np.minimum(first + 1, self.code_size - 1), shift]))
            codes = (codes[..., first] + 256 * codes[..., second].astype(np.int32)) >> shift & 2**self.nbits - 1
        return codes

    def residuals(self, codes: Array, labels: Array, dtype: type = np.float32) -> Array:
        slices = self._encoder.codebooks.reshape(-1, self.dsub).take(self.words(codes), axis=0)
        return slices.reshape(len(codes), self.dim).astype(dtype, copy=False)

    def estimate(self, pages: Array, labels: Array, query: Array, inner_product: bool) -> tuple[Array, Array]:
        """By a table of each codeword's share of the score: one for each list, or with inner products one in all."""
        origins, starts = self.origins[labels], np.arange(self.m) << self.nbits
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

    def tile_unit(self, length: float) -> float:
        return unit_for(float(np.abs(self.codebooks).max()), 15)

    def kernel_tables(self) -> Array:
        halves = (self.codebooks / np.float64(self.tile_unit(0))).astype(np.float16)
        return np.concatenate([self.codebooks.ravel().view(np.uint8), halves.ravel().view(np.uint8)])

    @classmethod
    def read(cls, file: Reader, header: Header) -> tuple[Self, bool]:
        by_residual, code_size = file.fields("<?Q", "the codebooks")
        codec = cls.read_quantizer(file, header)
        file.require(code_size == codec.code_size, f"{codec.m} x {codec.nbits} bits are not {code_size} bytes")
        return codec, by_residual

    @classmethod
    def read_quantizer(cls, file: Reader, header: Header) -> Self:
        dim, m, nbits = file.fields("<QQQ", "the codebooks")
        file.require(1 <= nbits <= 8, f"its codes have {nbits} bits, and at most 8 are supported")
        file.require(dim == header.dim, f"the codebooks have dimension {dim}, the index {header.dim}")
        file.require(m > 0 and dim % m == 0, f"m = {m} does not divide the dimension {dim}")
        codebooks = file.floats((m, 2**nbits, dim // m), "the codebooks")
        return cls(dim, m, nbits, np.array(codebooks, np.float32) if header.trained else None)

    def write(self, file: Writer, by_residual: bool) -> None:
        file.fields("<?Q", by_residual, self.code_size)
        self.write_quantizer(file)

    def write_quantizer(self, file: Writer) -> None:
        file.fields("<QQQ", self.dim, self.m, self.nbits)
        file.vector(np.zeros(self.dim << self.nbits) if self.codebooks is None else self.codebooks, "<f4")


def _lengths(vectors: Array) -> Array:
    return np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=-1))
