"""Optimized product quantization: a rotation after which the slices of a residual are coded with less error."""

from typing import TYPE_CHECKING

import numpy as np

from warpbook.index.codecs.codec import KERNELS
from warpbook.ops.kmeans import card_of, sample, sample_rows
from warpbook.runtime.arrays import Array, array_module, is_cupy, to_host
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, ceil_div, kernel
from warpbook.runtime.workspace import Workspace

if TYPE_CHECKING:
    from warpbook.index.codecs.product import ProductCodec

SOURCE = KERNELS / "rotation.cu"
ROWS_PER_CODEWORD = 128  # enough to place the codewords roughly; the index trains its own afterwards
FEW_ROWS = 64  # take less time in one plain kernel than in the four calls around cuBLAS
TRIAL_ROUNDS, ROUNDS = 4, 16  # the better start shows after a few rounds, and later ones gain under 0.2% each


def rotated(x: Array, rotation: Array) -> Array:
    """In float64, so that a row's result does not depend on how the product of its batch was summed."""
    if (
        is_cupy(x)
        and 0 < len(x) <= FEW_ROWS
        and all(a.dtype == np.float32 and a.flags.c_contiguous for a in (x, rotation))
    ):
        return launch_rotation(Workspace(), card_of(x), x, rotation)
    with np.errstate(over="ignore", invalid="ignore"):  # rows that are not finite are refused afterwards
        return (x.astype(np.float64) @ rotation.T.astype(np.float64)).astype(np.float32)


def launch_rotation(workspace: Workspace, card: Card, x: Array, rotation: Array) -> Array:
    """`rotated` for up to FEW_ROWS. Both arrays are C-contiguous float32."""
    out, rotate = workspace.empty(x.shape, np.float32), kernel(card, SOURCE, "rotate_rows")
    workspace.launch(rotate, ceil_div(WARP * len(x) * x.shape[1], rotate.threads), x, *x.shape, rotation, out)
    return out


def train_rotation(codec: "ProductCodec", residuals: Array, seed: int) -> Array:
    """An orthonormal (dim, dim) matrix. Whether the given or the principal axes start better depends on the data."""
    x = sample(residuals, ROWS_PER_CODEWORD << codec.nbits, seed)
    starts = np.eye(x.shape[1]), _balanced_principal_axes(x, codec.m)
    trials = [_Trial(codec, x, start, seed) for start in starts]
    best = min(trials, key=lambda trial: trial.improve(TRIAL_ROUNDS))
    best.improve(ROUNDS)
    return best.rotation.astype(np.float32)


def _balanced_principal_axes(x: Array, m: int) -> Array:
    """Dealt out, widest first, so that every slice spans about the same volume."""
    wide = x.astype(np.float64)
    variances, axes = np.linalg.eigh(to_host(wide.T @ wide))
    spreads = np.log(np.maximum(variances, 1e-12 * variances[-1] + 1e-300))
    volumes, owners = np.zeros(m), np.empty(len(axes), np.intp)
    for hand in np.arange(len(axes))[::-1].reshape(-1, m):
        owners[hand] = takers = volumes.argsort(kind="stable")
        volumes[takers] += spreads[hand]
    return axes.T[owners.argsort(kind="stable")]


class _Trial:
    """Takes turns at a k-means step for the codewords, and at the rotation that brings the rows nearest to them."""

    def __init__(self, codec: "ProductCodec", x: Array, rotation: Array, seed: int) -> None:
        self.codec, self.xp, words = codec, array_module(x), 2**codec.nbits
        self.x, self.rotation = x.astype(np.float64), self.xp.asarray(rotation)
        firsts = rotated(x[sample_rows(len(x), words, seed)], self.rotation)
        self.codebooks = self.xp.ascontiguousarray(firsts.reshape(words, codec.m, -1).transpose(1, 0, 2))
        # Whole multiples of this add up exactly, so that the order of a GPU's atomics cannot show.
        self.grain = float(self.xp.abs(x).max()) * 2.0**-24 or 1.0

    def improve(self, rounds: int) -> float:
        """Returns the squared error that is left."""
        xp, origin, labels = self.xp, self.xp.zeros_like(self.x[:1], np.float32), self.xp.zeros(len(self.x), np.int32)
        for _ in range(rounds):
            codec, rows = self.codec.with_learnt(self.codebooks).around(origin), rotated(self.x, self.rotation)
            codes = codec.encode(rows, labels, None)
            self.codebooks = self._means(rows, codec.words(codes))
            decoded = codec.with_learnt(self.codebooks).around(origin).residuals(codes, labels, np.float64)
            left, _, right = np.linalg.svd(to_host(decoded.T @ self.x))
            self.rotation = xp.asarray(left @ right)
        return float(xp.square(decoded - rows).sum())

    def _means(self, rows: Array, words: Array) -> Array:
        """A codeword that no row chose stays where it is."""
        xp, shape, size = self.xp, self.codebooks.shape, self.codebooks.size
        places = (words[..., None] * shape[2] + xp.arange(shape[2])).ravel()
        sums = xp.bincount(places, xp.rint(rows.ravel().astype(np.float64) / self.grain), size).reshape(shape)
        counts = xp.bincount(words.ravel(), minlength=size // shape[2]).reshape(*shape[:2], 1)
        return xp.where(counts > 0, sums * self.grain / xp.maximum(counts, 1), self.codebooks).astype(np.float32)
