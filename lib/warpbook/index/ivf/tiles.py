"""A codec as kernels read it, and the scale at which its rows go into the tensor cores' tiles."""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from warpbook.index.codecs import Codec
from warpbook.index.codecs.pool import PAGE
from warpbook.index.ivf import plan
from warpbook.index.ivf.lists import Lists, finish
from warpbook.index.ivf.structs import MULTIPLY, ROWS, Codes, Scan, padded
from warpbook.index.slabs import SLAB_BYTES
from warpbook.runtime.arrays import Array, to_host
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, ceil_div, kernel, launch
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import chunk_slices

CACHED_VALUES = 1 << 15  # that the host widens at a time
SAMPLED_PAGES = 256  # whose first rows show how long residuals are


class TileScale(NamedTuple):
    """It changes how tight a scan's bounds are, and no result."""

    unit: float
    anchored: bool  # whether queries are taken from one point for all lists; see visits.cuh
    in_bytes: bool  # whether products are in int8
    keeps_terms: bool = False  # whether the rows' terms are found once for a state of the lists


class KernelCodec:
    """It is made once for a codec, and on the host, which has nothing to compile."""

    def __init__(self, codec: Codec) -> None:
        self.origins, tables = padded(codec.origins, codec.kernel_dim), codec.kernel_tables()
        self.tables = None if tables is None else cp.asarray(tables)
        self._row_terms: WeakKeyDictionary[Lists, Array] = WeakKeyDictionary()
        self._samples: dict[int, tuple[float, float]] = {}
        mean, squares = around_mean(to_host(self.origins))
        self.anchor, spread = cp.asarray(mean), math.sqrt(squares.mean())
        # How far the origins lie from where queries are taken: the anchor for L2, and zero for inner products.
        self._spreads = spread, math.hypot(spread, *mean.tolist())
        finish(self.origins)

    def scale(
        self, card: Card, codec: Codec, codes: Codes, lists: Lists, anchor: str, is_dense: bool
    ) -> TileScale | None:
        """It takes an `anchor` "always", "never", or if the lists are "close". None if tiles cannot hold the rows.

        Finding the terms of all rows pays only for a scan that `is_dense`, and floats need those to be rounded to int8.
        """
        length, peak = (0, 0) if codec.by_tables else self._sample(card, codec, codes, lists)
        is_close = self._spreads[codes.inner_product] <= plan.MOST_SPREAD * length
        anchored = codes.dim <= plan.MAX_ANCHORED_DIM and (anchor == "always" or (anchor == "close" and is_close))
        if anchored and is_close:
            keeps_terms = is_dense and plan.keeps_terms(codec, len(lists.ids))
            step = (
                codec.byte_unit()
                if codec.has_tail
                else float(keeps_terms and plan.rounds_well(length, peak, codes.dim))
            )
            if step and plan.in_range(step):
                return TileScale(step, anchored, in_bytes=True, keeps_terms=keeps_terms)
        return TileScale(unit, anchored, in_bytes=False) if plan.in_range(unit := codec.tile_unit(length)) else None

    def row_terms(self, card: Card, codec: Codec, scan: Scan, lists: Lists, scale: TileScale) -> Array | None:
        """By slot, if the scale keeps them. They last as long as this state of the lists."""
        if not scale.keeps_terms:
            return None
        if (terms := self._row_terms.get(lists)) is None:
            terms = cp.empty((len(lists.ids), plan.TERMS_BYTES), np.uint8)
            find, shared = (
                kernel(card, MULTIPLY, f"find_row_terms<{codec.c_name}>"),
                PAGE * SLAB_BYTES + 4 * scan.codes.dim,
            )
            find(len(lists.directory.pages), scan, self.anchor, scale.unit, terms, shared=shared)
            finish(terms)
        return self._row_terms.setdefault(lists, terms)

    def _sample(self, card: Card, codec: Codec, codes: Codes, lists: Lists) -> tuple[float, float]:
        """A residual's usual length, and its largest value. Found again when the index doubles."""
        if (key := lists.stored.bit_length()) not in self._samples:
            step = ceil_div(pages := len(lists.directory.pages), SAMPLED_PAGES)
            sizes = cp.empty((count := ceil_div(pages, step), 2), np.float32)
            launch(
                card, ROWS, f"sample_residuals<{codec.c_name}>", WARP * count, codes, lists.owners, step, count, sizes
            )
            squares, peaks = sizes.get().astype(np.float64).T
            self._samples[key] = math.sqrt(squares.mean()), math.sqrt(np.square(peaks).mean())
        return self._samples[key]


def around_mean(rows: Array) -> tuple[Array, Array]:
    """The float32 mean of rows on the host, and each one's squared distance from it."""
    mean, squares = rows.mean(axis=0, dtype=np.float64).astype(np.float32), np.empty(len(rows))
    for part in chunk_slices(len(rows), max(1, CACHED_VALUES // rows.shape[1])):
        centred = np.subtract(rows[part], mean, dtype=np.float64)
        squares[part] = np.einsum("ij,ij->i", centred, centred)
    return mean, squares
