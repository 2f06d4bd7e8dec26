"""What training produces: the centres and codebooks, and the ways between vectors and codes."""

from typing import Any

import numpy as np

from warpbook.index.flat import FlatIndex
from warpbook.index.ivf.lists import finish, made_once
from warpbook.ops.kmeans import cpu as kmeans_cpu
from warpbook.ops.kmeans import gpu as kmeans_gpu
from warpbook.runtime.arrays import Array, array_module, is_cupy, to_host


def kmeans_for(array: Array) -> Any:
    return kmeans_gpu if is_cupy(array) else kmeans_cpu


class Quantizer:
    """`inner_product` is the metric of scores. In a Faiss file, the one that picks lists may differ."""

    def __init__(self, coarse: Any, codebooks: Array, inner_product: bool, by_residual: bool = True) -> None:
        self.coarse, self.codebooks = coarse, codebooks
        self.inner_product, self.by_residual = inner_product, by_residual
        self.encoder = kmeans_for(codebooks).Encoder(codebooks)
        self.origins = coarse.values if by_residual else array_module(codebooks).zeros_like(coarse.values)
        self.m, words, self.dsub = codebooks.shape
        self.dim, self.nbits = self.m * self.dsub, words.bit_length() - 1

    @property
    def nbytes(self) -> int:
        return int(self.coarse.nbytes + self.encoder.nbytes + (0 if self.by_residual else self.origins.nbytes))

    def encode(self, x: Array, bad: Array) -> tuple[Array, Array]:
        """Each row's list and code. A row with NaN or infinity sets `bad[0]`."""
        labels = self.coarse.nearest(x, bad)
        return labels, self.encoder.encode(x, self.origins, labels)

    def residuals(self, codes: Array) -> Array:
        """Decodes (rows, code_size) bytes, a little-endian bit stream, to (rows, dim) floats."""
        xp, subs = array_module(codes), np.arange(self.m)
        if self.nbits < 8:
            first, shift = np.divmod(subs * self.nbits, 8)
            second = np.minimum(first + 1, codes.shape[1] - 1)
            pairs = codes[:, xp.asarray(first)] + 256 * codes[:, xp.asarray(second)].astype(np.int32)
            codes = pairs >> xp.asarray(shift) & 2**self.nbits - 1
        words = self.codebooks.reshape(-1, self.dsub).take(codes + xp.asarray(subs << self.nbits), axis=0)
        return words.reshape(len(codes), self.dim)

    def probes(self, queries: Array, nprobe: int, budget: int) -> Array:
        """The lists that each query visits, nearest first."""
        return self._flat_centres.search(queries, nprobe, return_distances=False, max_memory=max(1, budget))

    @made_once
    def _flat_centres(self) -> FlatIndex:
        centres, metric = self.coarse.values, "inner_product" if self.coarse.inner_product else "l2"
        flat = FlatIndex(self.dim, metric=metric, device=f"cuda:{centres.device.id}" if is_cupy(centres) else "cpu")
        flat.add(centres)
        finish(centres)
        return flat

    @made_once
    def half_codebooks(self) -> tuple[Array, float, float]:
        """The codebooks in float16, the power of two that restores them, and the length of the longest decoded row."""
        books = to_host(self.codebooks).astype(np.float64)
        unit = 2.0 ** (int(np.frexp(np.abs(books).max())[1]) - 15)
        scaled = array_module(self.codebooks).asarray((books / unit).astype(np.float16))
        finish(scaled)
        return scaled, unit, float(np.sqrt(np.square(books).sum(axis=2).max(axis=1).sum()))
