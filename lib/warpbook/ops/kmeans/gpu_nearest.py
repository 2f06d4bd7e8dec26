"""Each row's nearest centre on the GPU: packs both, and launches the stages that candidates.cuh describes."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from warpbook.ops.kmeans import plan
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card, choose_card
from warpbook.runtime.kernels import TILE_K, TILE_ROWS, WARP, Kernel, ceil_div, kernel, launch, round_up
from warpbook.runtime.lazy import cp
from warpbook.runtime.matrix import Matrix, layout, matrix
from warpbook.runtime.structs import Bool, Pointer, Struct, f32, i32, scratch

KERNELS = Path(__file__).parent / "kernels"
PACK, SCAN, CHOOSE, SETTLE = (KERNELS / f"{name}.cu" for name in ("pack", "scan", "choose", "settle"))


class PackedRows(Struct, source=KERNELS / "packed.cuh"):
    values: Matrix
    origin: Pointer
    tiles: Pointer
    sizes: Pointer
    bad: Pointer
    band_rows: i32


class PackedCentres(Struct, source=KERNELS / "packed.cuh"):
    values: Matrix
    origin: Pointer
    tiles: Pointer
    sizes: Pointer
    keys: Pointer
    ids: Pointer
    biases: Pointer
    lifts: Pointer
    tile_count: i32
    inner_product: Bool


class Assignment(Struct, source=KERNELS / "candidates.cuh"):
    rows: PackedRows
    centres: PackedCentres
    candidates: Pointer
    labels: Pointer
    bands: i32
    slices: i32
    slice_tiles: i32
    row_lanes: i32
    block_rows: i32
    window_share: f32


def card_of(array: Array) -> Card:
    card = choose_card(None, array.data.device_id)
    assert card is not None
    return card


def kernels_for(card: Card, dim: int, inner_product: bool) -> list[tuple[Path, str]]:
    """What finding the nearest centre will ask for, if its arrays are aligned; the slowest to compile first."""
    rows = "ROWS" if dim % 4 else "ALIGNED_ROWS"
    packing = ("find_origin<>", f"pack_rows<{rows}>", f"survey_centres<{rows}>", f"pack_centres<{rows}>")
    return [
        (SETTLE, plan.settle_kernel(rows, inner_product)),
        (SCAN, plan.scan_kernel(card, dim)),
        (CHOOSE, plan.choose_kernel(rows, dim)),
        *((PACK, name) for name in packing),
    ]


def find_origin(x: Array) -> Array:
    origin = cp.empty(x.shape[1], np.float32)
    launch(card_of(x), PACK, "find_origin<>", WARP * x.shape[1], matrix(x), origin)
    return origin


def pack_rows(card: Card, x: Array, origin: Array | None, bad: Array | None = None) -> PackedRows:
    """They serve any centres that share their origin, so training packs once."""
    height = card.generation.kmeans_band_rows
    padded = round_up(len(x), height)
    tile_bytes = 2 * padded * round_up(x.shape[1], TILE_K)
    tiles = scratch(tile_bytes + padded * plan.ROW_SIZES_BYTES)
    sizes = tiles.data.ptr + tile_bytes
    rows = PackedRows(values=matrix(x), origin=origin, tiles=tiles, sizes=sizes, bad=bad, band_rows=height)
    launch(card, PACK, f"pack_rows<{layout(x)}>", plan.OCTET * padded, rows)
    return rows


class Centres:
    """Finds each row's nearest centre: a float16 product finds candidates, and float32 and float64 decide."""

    def __init__(self, values: Array, inner_product: bool = False, origin: Array | None = None) -> None:
        self.values, self.inner_product = values, inner_product
        self._card, self._layout = card_of(values), layout(values)
        slots = round_up(len(values), TILE_ROWS)
        self._packed = PackedCentres(
            values=matrix(values),
            origin=find_origin(values) if origin is None else origin,
            tiles=cp.empty(slots * round_up(values.shape[1], TILE_K), np.float16),
            sizes=cp.zeros(plan.CENTRE_SIZES_BYTES, np.uint8),
            keys=cp.empty(slots, np.uint32),
            ids=cp.empty(slots, np.int32),
            biases=cp.empty(slots, np.float32),
            lifts=cp.empty(slots, np.float32),
            tile_count=slots // TILE_ROWS,
            inner_product=inner_product,
        )
        for name in ("survey_centres", "pack_centres"):
            launch(self._card, PACK, f"{name}<{self._layout}>", plan.OCTET * slots, self._packed)

    @property
    def nbytes(self) -> int:
        own = self._packed
        arrays = self.values, own.origin, own.tiles, own.sizes, own.keys, own.ids, own.biases, own.lifts
        return sum(array.nbytes for array in arrays)

    def nearest(self, x: Array, bad: Array | None = None) -> Array:
        # Moving the centres changes all of a row's inner products alike; moving the row would not.
        origin = None if self.inner_product else self._packed.origin
        labels = cp.empty(len(x), np.int32)
        chunks = plan.row_chunks(len(x), len(self.values))
        for some, own in [(x, labels)] if len(chunks) == 1 else ((x[chunk], labels[chunk]) for chunk in chunks):
            self.assign(pack_rows(self._card, some, origin, bad), own)
        return labels

    def assign(self, rows: PackedRows, labels: Array, window_share: float = 1.0) -> None:
        """Fills in `labels`. They are sure to be the nearest only with the whole window."""
        card, count, (k, dim) = self._card, len(labels), self.values.shape
        jobs = plan.assignment(card, count, k, dim)
        assignment = Assignment(
            rows=rows,
            centres=self._packed,
            candidates=scratch(jobs.bands * jobs.band_rows * jobs.slices * plan.CANDIDATES_BYTES),
            labels=labels,
            bands=jobs.bands,
            slices=jobs.slices,
            slice_tiles=jobs.slice_tiles,
            row_lanes=jobs.row_lanes,
            block_rows=jobs.block_rows,
            window_share=window_share,
        )
        arguments, stream = bytes(assignment), cp.cuda.get_current_stream().ptr
        both = self._layout if self._layout == layout(rows.values.data) else "ROWS"
        for stage, blocks, shared in _stages(card, jobs, count, dim, both, self.inner_product):
            stage.enqueue(stream, blocks, arguments, shared)


@lru_cache(maxsize=256)
def _stages(
    card: Card, jobs: plan.AssignmentPlan, rows: int, dim: int, layout: str, inner_product: bool
) -> list[tuple[Kernel, int, int]]:
    """Each kernel with its blocks and shared memory. For a small add, the card waits while these are worked out."""
    choose = kernel(card, CHOOSE, plan.choose_kernel(layout, dim))
    return [
        (kernel(card, SCAN, plan.scan_kernel(card, dim)), jobs.blocks, card.max_shared),
        (choose, ceil_div(jobs.row_lanes * rows, choose.threads), 0),
        (kernel(card, SETTLE, plan.settle_kernel(layout, inner_product)), ceil_div(rows, jobs.block_rows), 0),
    ]
