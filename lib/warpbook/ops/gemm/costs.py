"""Rough microseconds for each route, from the shape and the card alone.

Each formula counts work, and prices it with constants that scripts/fit_gemm_costs.py fitted on an H100. Another card
scales each price by the rate of the unit that does that work.
"""

import math
from functools import cache
from typing import NamedTuple

from warpbook.ops.gemm import tilings
from warpbook.ops.gemm.geometry import Product
from warpbook.ops.gemm.tilings import SLAB_K, Thin, Tiled, Tiling, count_tiles, in_runs, layout
from warpbook.runtime.cards import H100
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_K, TILE_ROWS, ceil_div


class Slowness(NamedTuple):
    """How many times as long as on an H100 each kind of work takes: on one multiprocessor, and in all of memory."""

    float32: float
    float16: float
    float64: float
    memory: float


@cache
def _slowness(card: Card) -> Slowness:
    own = card.rates
    float32, float16, float64 = (H100[i] / H100.sm_count / (own[i] / own.sm_count) for i in range(3))
    if card.arch != 90:
        float16 *= 1.5  # mma.sync waits for its operands, where wgmma runs beside the other work
    return Slowness(float32, float16, float64, H100.memory / own.memory)


class Prices(NamedTuple):
    """Microseconds on an H100."""

    # cuBLAS: a launch, each megabyte read and written, and each GFLOP
    vector_start: float = 4.7
    vector_read: float = 0.24
    blas_start: float = 6.91
    blas_thin_read: float = 0.616
    blas_read: float = 0.342
    blas_write: float = 0.368
    blas_work: float = 19.4
    blas_matrix: float = 0.1  # each matrix of a batch, on one multiprocessor
    # the split tiles: both launches, each megabyte packed, and each round that a packing block waits for memory
    tiled_start: float = 11.3
    pack: float = 0.749
    pack_round: float = 0.385
    # each task, and each 128 columns of it, and what is added if they are stored one by one: along rows, or columns
    task: float = 0.387
    store: float = 2.33
    odd_store: float = 8.64
    transposed_store: float = 0.729
    # each tile of k: its fixed part, each 128 columns, and splitting A
    tile: float = 0.271
    tile_work: float = 1.2
    tile_split: float = 0.584
    tiled_memory: float = 0.412
    # the thin kernels: a launch, each megabyte, each warp, each 256 results of a warp, and those for each slab
    thin_start: float = 4.61
    thin_memory: float = 0.552
    thin_write: float = 0.604
    small_start: float = 0.585  # more, where each warp works alone
    warp: float = 0.0552
    warp_area: float = 0.0656
    small_warp: float = 0.0483
    small_area: float = 0.0401
    slab_area: float = 0.0167
    # each row of a slab, loaded as one value or as four, and each wait for memory
    odd_load: float = 0.00138
    load: float = 0.000418
    latency: float = 1.06
    # adding splits up: a launch, each split, and each megabyte
    add_start: float = 3.59
    add_split: float = 0.0245
    add_memory: float = 1.51


PRICES = Prices()
MARGIN = 1.2  # on a chip where the prices were not measured, cuBLAS keeps the close calls
TILE_AT_BEST = 1.0  # three products of 128 x 128 x 64 on one multiprocessor, at 85% of the float16 peak


def cublas_at_best(card: Card, product: Product, price: Prices = PRICES) -> float:
    """Its time swings widely between similar shapes, so ours are held against the low end."""
    (m, n, k), count, slow = product.sizes, product.count, _slowness(card)
    read, written = (slow.memory * x for x in _traffic(product))
    chip = H100.sm_count / card.sm_count
    launches = count // product.axes[0].size if product.axes else 1
    extra = price.blas_matrix * (count - 1) / card.sm_count + price.blas_start * (launches - 1)
    if product.bias:
        extra += price.add_start + price.add_memory * written
    if min(m, n) == 1:
        return price.vector_start + price.vector_read * read + price.blas_write * written + extra
    reading = (price.blas_thin_read if min(m, n) <= 16 else price.blas_read) * read
    work = price.blas_work * slow.float32 * chip * 2e-9 * count * m * n * k
    return price.blas_start + reading + price.blas_write * written + work + extra


def native(card: Card, product: Product, plan: Tiled | Thin, price: Prices = PRICES) -> float:
    seen = tilings.as_seen(plan, product)
    time = tiled(card, seen, plan, price) if isinstance(plan, Tiled) else thin(card, seen, plan, price)
    return time if card.rates.float16 == H100.float16 and card.arch == 90 else MARGIN * time


def tiled(card: Card, product: Product, plan: Tiled, price: Prices) -> float:
    """Packing, and then the longer of the multiprocessors' work and memory's."""
    slow, scratch = _slowness(card), tilings.scratch(plan, product)
    k_tiles, width = ceil_div(min(product.a.columns, plan.k_per_split), TILE_K), plan.columns / TILE_ROWS
    rounds = ceil_div(k_tiles, min(tilings.warps_along(card, plan, product)[not scratch.a :]))
    pack = math.hypot(price.pack * slow.memory * 1e-6 * (scratch.a + scratch.b), price.pack_round * rounds)
    one_by_one = price.odd_store if product.c.column_stride == 1 or plan.splits > 1 else price.transposed_store
    in_fours = product.c.columns % 4 == 0 if plan.splits > 1 else in_runs(product.c, 4)
    stores = price.store + (0 if in_fours else one_by_one)
    adding = price.tile + price.tile_work * width + (0 if scratch.a else price.tile_split)
    tile = max(adding * slow.float32, TILE_AT_BEST * width * slow.float16)
    waves = ceil_div(count_tiles(plan, product) * plan.splits, card.sm_count)
    busy = waves * (price.task + stores * width * slow.float32 + k_tiles * tile)
    memory = price.tiled_memory * slow.memory * sum(_traffic(product))
    return price.tiled_start + pack + _longest(busy, memory) + _add_splits(card, product, plan, price)


def thin(card: Card, product: Product, plan: Thin, price: Prices) -> float:
    """Memory, its latency or the multiprocessors' work may be the limit."""
    (_, n, k), slow = product.sizes, _slowness(card)
    warps = ceil_div(count_tiles(plan, product) * plan.splits, card.sm_count) * plan.warps  # on one multiprocessor
    slabs, area = ceil_div(min(k, plan.k_per_split), SLAB_K * plan.warps), plan.rows * plan.columns / 256
    operands = (product.a, plan.rows), (product.b.transposed, min(n, plan.columns))
    loads = sum(
        rows * (price.odd_load if layout(x, product.itemsize) == "STRIDED" else price.load) for x, rows in operands
    )
    once = price.warp + price.warp_area * area if plan.warps > 1 else price.small_warp + price.small_area * area
    busy = warps * (once + slabs * (price.slab_area * area + loads)) * slow.float64
    turns = max(1, warps * plan.prefetch * (plan.rows + plan.columns) / 1000)  # registers hold only so many loads
    waiting = price.latency * ceil_div(slabs, plan.prefetch) * turns
    read, written = _traffic(product)
    memory = slow.memory * (price.thin_memory * read + price.thin_write * written)
    start = price.thin_start + (price.small_start if plan.warps == 1 else 0)
    return start + _longest(memory, waiting, busy) + _add_splits(card, product, plan, price)


def _longest(*times: float) -> float:
    """A little more than the longest, since work that runs side by side never overlaps fully."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def _add_splits(card: Card, product: Product, plan: Tiling, price: Prices) -> float:
    if plan.splits == 1:
        return 0
    return price.add_start + plan.splits * (
        price.add_split + price.add_memory * _slowness(card).memory * _traffic(product)[1]
    )


def _traffic(product: Product) -> tuple[float, float]:
    """Megabytes that must be read, and written."""
    (m, n, k), (a_count, b_count) = product.sizes, product.distinct
    return 4e-6 * (a_count * m + b_count * n) * k, 4e-6 * product.count * m * n
