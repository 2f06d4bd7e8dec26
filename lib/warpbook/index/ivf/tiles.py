"""A codec as kernels read it, and the scale at which its rows go into the tensor cores' tiles."""

import math
from typing import NamedTuple

import numpy as np

from warpbook.index.codecs import Codec
from warpbook.index.ivf import plan
from warpbook.index.ivf.lists import Lists, finish
from warpbook.index.ivf.structs import ROWS, Codes, padded
from warpbook.runtime.arrays import Array, to_host
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import ceil_div, launch
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import chunk_slices

CACHED_VALUES = 1 << 15  # that the host widens at a time
SAMPLED_PAGES = 256  # whose first rows show how long residuals are


class TileScale(NamedTuple):
    """It changes how tight a scan's bounds are, and no result."""

    unit: float
    anchored: bool  # whether queries are taken from one point for all lists; see visits.cuh
    in_bytes: bool  # whether products are in int8


class KernelCodec:
    """It is made once for a codec, and on the host, which has nothing to compile."""

    def __init__(self, codec: Codec) -> None:
        self.origins, tables = padded(codec.origins, codec.kernel_dim), codec.kernel_tables()
        self.tables, self.anchor = None if tables is None else cp.asarray(tables), None
        self._scales: dict[tuple[int, int], TileScale] = {}
        if not codec.by_tables:
            origins = to_host(self.origins)
            mean, squares = around_mean(origins)
            self.anchor, spread = cp.asarray(mean), math.sqrt(squares.mean())
            # How far the origins lie from where queries are taken: the anchor for L2, and zero for inner products.
            self._spreads = spread, math.hypot(spread, *mean.tolist())
        finish(self.origins)

    def scale(self, card: Card, codec: Codec, codes: Codes, lists: Lists, may_anchor: bool) -> TileScale:
        """From a sample of the rows, which is taken again whenever the index has doubled."""
        may_anchor = may_anchor and self.anchor is not None and codes.dim <= plan.MAX_ANCHORED_DIM
        if (scale := self._scales.get(key := (lists.stored.bit_length(), may_anchor))) is None:
            length = 0 if codec.by_tables else _residual_length(card, codec, codes, lists)
            anchored = may_anchor and self._spreads[codes.inner_product] <= plan.MOST_SPREAD * length
            step = codec.byte_unit() if anchored else None
            in_bytes = step is not None and plan.in_range(step)
            scale = self._scales[key] = TileScale(
                step if step and in_bytes else codec.tile_unit(length), anchored, in_bytes
            )
        return scale


def _residual_length(card: Card, codec: Codec, codes: Codes, lists: Lists) -> float:
    step = ceil_div(pages := len(lists.directory.pages), SAMPLED_PAGES)
    squares = cp.empty(ceil_div(pages, step), np.float32)
    launch(
        card, ROWS, f"sample_residuals<{codec.c_name}>", len(squares), codes, lists.owners, step, len(squares), squares
    )
    return math.sqrt(squares.get().mean(dtype=np.float64))


def around_mean(rows: Array) -> tuple[Array, Array]:
    """The float32 mean of rows on the host, and each one's squared distance from it."""
    mean, squares = rows.mean(axis=0, dtype=np.float64).astype(np.float32), np.empty(len(rows))
    for part in chunk_slices(len(rows), max(1, CACHED_VALUES // rows.shape[1])):
        centred = np.subtract(rows[part], mean, dtype=np.float64)
        squares[part] = np.einsum("ij,ij->i", centred, centred)
    return mean, squares
