"""Each row's nearest centre on the GPU: packs both, and launches the stages that candidates.cuh describes."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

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

Stage: TypeAlias = tuple[Kernel, int, int]  # with its blocks and shared memory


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
        self._last: tuple[object, Callable[..., None]] | None = None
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
        labels, shape = cp.empty(len(x), np.int32), (x.shape, x.strides, x.data.ptr % 16)
        if (last := self._last) and last[0] == shape:  # as in a run of adds, where the card waits for each one's plan
            last[1](x, bad, labels)
            return labels
        # Moving the centres changes all of a row's inner products alike; moving the row would not.
        origin = None if self.inner_product else self._packed.origin
        if len(chunks := plan.row_chunks(len(x), len(self.values))) == 1:
            self._last = shape, _repeater(self._card, *self.assign(pack_rows(self._card, x, origin, bad), labels))
        else:
            for chunk in chunks:
                self.assign(pack_rows(self._card, x[chunk], origin, bad), labels[chunk])
        return labels

    def assign(self, rows: PackedRows, labels: Array, window_share: float = 1.0) -> tuple[Assignment, list[Stage]]:
        """Fills in `labels`, and returns what it launched. They are sure to be nearest only with the whole window."""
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
        both = self._layout if self._layout == layout(rows.values.data) else "ROWS"
        choose = kernel(card, CHOOSE, plan.choose_kernel(both, dim))
        stages = [
            (kernel(card, SCAN, plan.scan_kernel(card, dim)), jobs.blocks, card.max_shared),
            (choose, ceil_div(jobs.row_lanes * count, choose.threads), 0),
            (kernel(card, SETTLE, plan.settle_kernel(both, self.inner_product)), ceil_div(count, jobs.block_rows), 0),
        ]
        arguments, stream = bytes(assignment), cp.cuda.get_current_stream().ptr
        for stage, blocks, shared in stages:
            stage.enqueue(stream, blocks, arguments, shared)
        return assignment, stages


def _repeater(card: Card, done: Assignment, stages: list[Stage]) -> Callable[[Array, Array | None, Array], None]:
    """Packs and assigns other rows that are laid out like those that were `done`. It holds none of their memory."""
    rows, padded = done.rows, done.bands * done.rows.band_rows
    pack = kernel(card, PACK, f"pack_rows<{layout(rows.values.data)}>")
    fill = done.filler("rows.values.data", "rows.bad", "labels", "candidates", "rows.tiles", "rows.sizes")
    tiles = padded * done.slices * plan.CANDIDATES_BYTES
    sizes = tiles + rows.sizes - rows.tiles.data.ptr

    def run(x: Array, bad: Array | None, labels: Array) -> None:
        room, stream = cp.cuda.alloc(sizes + padded * plan.ROW_SIZES_BYTES), cp.cuda.get_current_stream().ptr
        flag = 0 if bad is None else bad if bad.__class__ is int else bad.data.ptr
        arguments = fill(x.data.ptr, flag, labels.data.ptr, room.ptr, room.ptr + tiles, room.ptr + sizes)
        pack.enqueue(stream, ceil_div(plan.OCTET * padded, pack.threads), arguments[: PackedRows.c_size])
        for stage, blocks, shared in stages:
            stage.enqueue(stream, blocks, arguments, shared)

    return run
