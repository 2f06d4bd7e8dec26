"""Rough microseconds for each route, from the shape and the card alone.

Each formula counts work, and prices it with constants that scripts/fit_gemm_costs.py fitted on Hopper. Another card
scales each price by the rate of the unit that does that work.
"""

import math
from functools import cache
from typing import NamedTuple

from warpbook.ops.gemm import tilings
from warpbook.ops.gemm.arguments import into_partials
from warpbook.ops.gemm.geometry import Product
from warpbook.ops.gemm.tilings import SLAB_K, WIDE_K, Thin, Tiled, Tiling, Wide, count_tasks, in_runs, layout
from warpbook.runtime.cards import GENERATIONS, H100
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
    if card.arch == 75:
        float64 = max(float64, 15)  # without float64 tensor cores, even an H100 is this much slower
    own_part = min(card.sm_count / own.sm_count, 1)  # a MIG slice has its part of the bandwidth
    return Slowness(float32, float16, float64, H100.memory / (own.memory * own_part))


class Prices(NamedTuple):
    """Microseconds on an H100."""

    # cuBLAS: a launch, each megabyte read and written, and each GFLOP
    vector_start: float = 4.7
    vector_read: float = 0.24
    blas_start: float = 6.51
    blas_thin_read: float = 0.545
    blas_read: float = 0.323
    blas_write: float = 0.344
    blas_work: float = 19.4
    blas_matrix: float = 0.1  # each matrix of a batch, on one multiprocessor
    # the float16 split: its launches, each megabyte packed of A and of B, and each round that a packing block waits
    tiled_start: float = 11.0
    pack_a: float = 0.726
    pack_b: float = 0.774
    pack_round: float = 1.47
    sample: float = 4.1  # one more launch
    # each task, and each 128 columns of it, and what is added if they are stored one by one: along rows, or columns
    task: float = 0.942
    store: float = 2.97
    odd_store: float = 8.64
    transposed_store: float = 0.792
    # each tile of k, midway between even and uneven values: its fixed part, each 128 columns, and splitting A
    tile: float = 0.233
    tile_work: float = 1.07
    tile_split: float = 0.501
    tiled_memory: float = 0.369
    # the wide split: a launch, each task, each TILE_K of k, each 128 columns of that, and odd layouts
    wide_start: float = 6.83
    wide_task: float = 0.111
    wide_tile: float = 1.11
    wide_work: float = 1.64
    wide_odd: float = 0.548
    wide_memory: float = 0.506
    # the thin kernels: a launch, each megabyte, each warp, each 256 results of a warp, and those for each slab
    thin_start: float = 4.58
    thin_memory: float = 0.487
    thin_write: float = 0.662
    small_start: float = 0.445  # more, where each warp works alone
    warp: float = 0.0557
    warp_area: float = 0.0788
    small_warp: float = 0.0559
    small_area: float = 0.0391
    slab_area: float = 0.0172
    # each row of a slab, loaded as one value or as four, and each wait for memory
    odd_load: float = 0.00133
    load: float = 0.000361
    latency: float = 1.04
    # adding splits up: a launch, each split, and each megabyte
    add_start: float = 2.54
    add_split: float = 0.0243
    add_memory: float = 0.829


class Portable(NamedTuple):
    """How many times as long as Hopper's own kernels a portable path takes for a tile, on an H100 held to it."""

    packed: float  # the float16 split, where A is packed
    as_read: float
    wide: float


PRICES = Prices()
PATHS = {
    90: Portable(1, 1, 1),
    80: Portable(1.9, 1.48, 1.33),
    86: Portable(1.9, 1.48, 1.4),
    75: Portable(4.99, 2.51, 17.7),
}
MARGIN = 1.2  # on a chip where the prices were not measured, cuBLAS keeps the close calls
BLAS_ELSEWHERE = 0.8  # cuBLAS reaches three quarters of Hopper's float32 peak, but may reach nearly all of another's
TILE_AT_BEST = 1.0  # three products of 128 x 128 x 64 on one multiprocessor, at 85% of the float16 peak


class Estimate(NamedTuple):
    """Only the float16 split's time depends on the values."""

    best: float
    worst: float

    @property
    def expected(self) -> float:
        return self.best + HARD_SHARE * (self.worst - self.best)


HARD_SHARE = 0.03  # of products, whose values need the wide split


def path_of(card: Card) -> int:
    """The WARPBOOK_ARCH that holds an H100 to this card's kernels, or 90."""
    return 86 if card.arch == 80 and card.max_shared < GENERATIONS[80].max_shared else card.arch


def margin(card: Card) -> float:
    return 1 if card.rates.float16 == H100.float16 and card.arch == 90 else MARGIN


def cublas_at_best(card: Card, product: Product, price: Prices = PRICES) -> float:
    """Its time swings widely between similar shapes, so ours are held against the low end."""
    (m, n, k), count, slow = product.sizes, product.count, _slowness(card)
    read, written = (slow.memory * x for x in _traffic(product))
    chip = H100.sm_count / card.sm_count * (1 if card.capability == 90 else BLAS_ELSEWHERE)
    launches = count // product.axes[0].size if product.axes else 1
    extra = price.blas_matrix * (count - 1) / card.sm_count + price.blas_start * (launches - 1)
    if product.bias:
        extra += price.add_start + price.add_memory * written
    if min(m, n) == 1:
        return price.vector_start + price.vector_read * read + price.blas_write * written + extra
    reading = (price.blas_thin_read if min(m, n) <= 16 else price.blas_read) * read
    gflop = 7.4e-9 if product.is_complex else 2e-9  # four times the work, at a slightly better rate
    work = price.blas_work * slow.float32 * chip * gflop * count * m * n * k
    return price.blas_start + reading + price.blas_write * written + work + extra


def native(card: Card, product: Product, plan: Tiled | Wide | Thin, price: Prices = PRICES) -> Estimate:
    seen = tilings.as_seen(plan, product)
    if not isinstance(plan, Tiled):
        time = wide(card, seen, plan, price) if isinstance(plan, Wide) else thin(card, seen, plan, price)
        return Estimate(time, time)
    start, tiles = packing(card, seen, plan, price), tiled(card, seen, plan, price)
    tried = 1.0  # the part of the tiles that hard values send through both splits
    if tilings.sample_size(card, plan, seen):
        start, tried = start + price.sample, 1 / _waves(card, seen, plan)
    best = start + tiles + _add_splits(card, seen, plan, price)
    return Estimate(best, start + tried * tiles + wide(card, seen, plan.fallback, price) - price.wide_start)


def copying(card: Card, megabytes: float, launches: int) -> float:
    return launches * PRICES.add_start + PRICES.pack_a * _slowness(card).memory * megabytes


def packing(card: Card, product: Product, plan: Tiled, price: Prices) -> float:
    """With the launches of all of the float16 split's kernels."""
    scratch, k_tiles = tilings.scratch(plan, product), _depth(product, plan, TILE_K)
    rounds = ceil_div(k_tiles, min(tilings.warps_along(card, plan, product)[not scratch.a :]))
    moving = _slowness(card).memory * 1e-6 * (price.pack_a * scratch.a + price.pack_b * scratch.b)
    return price.tiled_start + math.hypot(moving, price.pack_round * rounds)


def tiled(card: Card, product: Product, plan: Tiled, price: Prices) -> float:
    """The longer of the multiprocessors' work and memory's."""
    width, packs_a = plan.columns / TILE_ROWS, tilings.a_layout(plan, product) == "STRIDED"
    path = PATHS[path_of(card)]
    adding = price.tile + price.tile_work * width + (0 if packs_a else price.tile_split)
    tile = _tile(card, adding * (path.packed if packs_a else path.as_read), width)
    task = price.task + _stores(card, product, plan, price) + _depth(product, plan, TILE_K) * tile
    memory = price.tiled_memory * _slowness(card).memory * sum(_traffic(product))
    return _longest(_waves(card, product, plan) * task, memory)


def wide(card: Card, product: Product, plan: Wide, price: Prices) -> float:
    width, operands = plan.columns / TILE_ROWS, (product.a, product.b.transposed)
    odd = (layout(operands[0], 4) == "STRIDED") + (layout(operands[1], 4) == "STRIDED") * width
    adding = price.wide_tile + price.wide_work * width + price.wide_odd * odd
    stage = _tile(card, adding * PATHS[path_of(card)].wide, 2 * width) * WIDE_K / TILE_K
    task = price.wide_task + _stores(card, product, plan, price) + _depth(product, plan, WIDE_K) * stage
    memory = price.wide_memory * _slowness(card).memory * sum(_traffic(product))
    busy = _waves(card, product, plan) * task
    return price.wide_start + _longest(busy, memory) + _add_splits(card, product, plan, price)


def _tile(card: Card, on_h100: float, products: float) -> float:
    """About half of the instructions beside the tensor cores' own are float32's. `products` counts threes of tiles."""
    slow = _slowness(card)
    return max(on_h100 * (1 + slow.float32) / 2, TILE_AT_BEST * products * slow.float16)


def _stores(card: Card, product: Product, plan: Tiled | Wide, price: Prices) -> float:
    c = into_partials(product, plan.splits).c if plan.splits > 1 else product.c
    one_by_one = price.odd_store if c.column_stride == 1 else price.transposed_store
    return (price.store + (0 if in_runs(c, 4) else one_by_one)) * plan.columns / TILE_ROWS * _slowness(card).float32


def _waves(card: Card, product: Product, plan: Tiling) -> int:
    return ceil_div(count_tasks(plan, product), card.sm_count)


def _depth(product: Product, plan: Tiling, stage_k: int) -> int:
    return ceil_div(min(product.a.columns, plan.k_per_split), stage_k)


def thin(card: Card, product: Product, plan: Thin, price: Prices) -> float:
    """Memory, its latency or the multiprocessors' work may be the limit."""
    n, slow = product.c.columns, _slowness(card)
    warps = _waves(card, product, plan) * plan.warps  # on one multiprocessor
    slabs, area = _depth(product, plan, SLAB_K * plan.warps), plan.rows * plan.columns / 256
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
    size = 8e-6 if product.is_complex else 4e-6
    return size * (a_count * m + b_count * n) * k, size * product.count * m * n
