"""Each row's nearest centre on the GPU: plans and launches pack.cu and nearest.cu."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from warpbook.runtime.arrays import Array, array_module
from warpbook.runtime.devices import Card, choose_card
from warpbook.runtime.kernels import TILE_K, TILE_ROWS, ceil_div, kernel, launch, round_up
from warpbook.runtime.streaming import chunk_slices

PACK, NEAREST = Path(__file__).parent / "kernels/pack.cu", Path(__file__).parent / "kernels/nearest.cu"

WARPGROUP_ROWS = 64  # as in tiles.cuh
MAX_SLICE_TILES = 32  # a nomination has one bit for each
NOMINATION_BYTES = 128  # for a row and a slice
MAX_NOMINATIONS = 2**20  # in one launch: enough to fill any card, in 128 MB
JOB_OVERHEAD_TILES = 2  # loading a band and writing its nominations take about as long as this many tiles


@dataclass(frozen=True)
class Plan:
    kernel: str
    band_rows: int
    bands: int
    slice_tiles: int
    slices: int
    blocks: int
    row_lanes: int  # lanes that `choose` gives each row


@lru_cache(maxsize=256)
def plan(card: Card, rows: int, k: int, dim: int) -> Plan:
    """Rows are cut into bands, and centres into as many slices as it takes to fill the card."""
    groups = 1 if card.arch == 75 else 3  # Turing has no room for two stages of a taller band.
    band_rows, k_tiles, tiles = groups * WARPGROUP_ROWS, ceil_div(dim, TILE_K), ceil_div(k, TILE_ROWS)
    bands = ceil_div(rows, band_rows)
    # A band stays in shared memory if three stages fit beside it. Turing's barriers serve only one ring.
    holds_band = card.arch != 75 and 2 * TILE_K * (k_tiles * band_rows + 3.5 * TILE_ROWS) <= card.max_shared

    def duration(slice_tiles: int) -> int:
        return ceil_div(bands * ceil_div(tiles, slice_tiles), card.sm_count) * (slice_tiles + JOB_OVERHEAD_TILES)

    # Slices that only fill the card may take as much memory as the rows do twice over: callers budget by the row.
    longest = min(tiles, MAX_SLICE_TILES)
    shortest = min(longest, ceil_div(tiles, max(1, 8 * dim // NOMINATION_BYTES)))
    slice_tiles = min(range(longest, shortest - 1, -1), key=duration)
    slices = ceil_div(tiles, slice_tiles)
    name = f"scan<{groups}, {k_tiles if holds_band else 0}>"
    # A warp settles its rows one after another, so a small batch spreads over more warps.
    row_lanes = next((lanes for lanes in (32, 16, 8) if rows * lanes <= 2048 * card.sm_count), 4)
    return Plan(name, band_rows, bands, slice_tiles, slices, min(card.sm_count, bands * slices), row_lanes)


def card_of(array: Array) -> Card:
    card = choose_card(None, array.data.device_id)
    assert card is not None
    return card


def find_origin(x: Array) -> Array:
    origin = array_module(x).empty(x.shape[1], np.float32)
    launch(card_of(x), PACK, "find_origin<>", 32 * x.shape[1], x, *x.shape, origin)
    return origin


def row_chunks(rows: int, k: int) -> list[slice]:
    """Cuts rows so that their nominations stay small, however many centres there are."""
    return list(chunk_slices(rows, max(1, MAX_NOMINATIONS // ceil_div(k, MAX_SLICE_TILES * TILE_ROWS))))


class PackedRows:
    """Rows as float16 tiles. They serve any k centres that share their origin, so training packs once."""

    def __init__(self, card: Card, x: Array, k: int, origin: Array | None, bad: Array | None = None) -> None:
        cp, (rows, dim) = array_module(x), x.shape
        self.values, self.plan = x, plan(card, rows, k, dim)
        height = self.plan.band_rows
        padded = self.plan.bands * height
        self.tiles = cp.empty(padded * round_up(dim, TILE_K), np.float16)
        self.sizes = cp.empty(4 * padded, np.float32)
        launch(card, PACK, "pack_rows<>", 8 * padded, x, rows, dim, origin, height, self.tiles, self.sizes, bad)


class Centres:
    """Finds each row's nearest centre: a float16 product nominates, and float64 settles close calls."""

    def __init__(self, values: Array, inner_product: bool = False, origin: Array | None = None) -> None:
        cp, card, (k, dim) = array_module(values), card_of(values), values.shape
        self.values, self.inner_product, self._card = values, inner_product, card
        # Moving the centres changes all of a row's inner products alike; moving the row would not.
        self._origin = origin = find_origin(values) if origin is None else origin
        padded = round_up(k, TILE_ROWS)
        self._tiles = cp.empty(padded * round_up(dim, TILE_K), np.float16)
        self._biases, self._sizes = cp.empty(padded, np.float32), cp.zeros(4, np.uint32)
        launch(card, PACK, "measure_centres<>", 8 * k, values, k, dim, origin, self._sizes)
        packed = self._tiles, self._biases, self._sizes
        launch(card, PACK, "pack_centres<>", 8 * padded, values, k, dim, origin, inner_product, *packed)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.values, self._origin, self._tiles, self._biases, self._sizes))

    def nearest(self, x: Array, bad: Array | None = None) -> Array:
        """Ties go to the lower id. A row with NaN or infinity gets 0, and sets `bad[0]`."""
        k, origin = len(self.values), None if self.inner_product else self._origin
        labels = array_module(x).empty(len(x), np.int32)
        for chunk in row_chunks(len(x), k):
            self.assign(PackedRows(self._card, x[chunk], k, origin, bad), labels[chunk])
        return labels

    def assign(self, rows: PackedRows, labels: Array, window_share: float = 1.0) -> None:
        """Fills in `labels`. They are sure to be the nearest only with the whole window."""
        card, jobs, (k, dim) = self._card, rows.plan, self.values.shape
        size = jobs.bands * jobs.band_rows * jobs.slices * NOMINATION_BYTES
        nominations = array_module(labels).empty(size, np.uint8)
        kernel(card, NEAREST, jobs.kernel)(
            jobs.blocks,
            *(rows.tiles, rows.sizes, jobs.bands),
            *(self._tiles, self._biases, self._sizes, ceil_div(k, TILE_ROWS), jobs.slice_tiles),
            *(dim, self.inner_product, window_share, nominations),
            shared=card.max_shared,
        )
        problem = rows.values, len(labels), self.values, k, dim, self.inner_product
        nominated = nominations, jobs.slices, jobs.slice_tiles
        launch(card, NEAREST, "choose<>", jobs.row_lanes * len(labels), *problem, *nominated, jobs.row_lanes, labels)
