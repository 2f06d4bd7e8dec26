"""Rough microseconds for each route, from the shape and the card alone.

The constants are an H100's. They were fitted to random shapes, and other cards are held to them with a margin.
"""

import math

from warpbook.ops.gemm.geometry import Product
from warpbook.ops.gemm.tilings import SLAB_K, SPAN, STRIP_ROWS, Thin, Tiled, count_tiles, in_runs, layout
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_K, TILE_ROWS, ceil_div


def cublas_at_best(product: Product) -> float:
    """Its time swings widely between similar shapes, so ours are held against the low end."""
    m, n, k = product.sizes
    read, written = _megabytes((m + n) * k), _megabytes(m * n)
    if min(m, n) == 1:
        return 4.7 + 0.24 * read + 0.2 * written
    return 6.4 + (0.4 if min(m, n) <= 16 else 0.28) * read + 0.2 * written + 2 * m * n * k / 55e6


def tiled(card: Card, product: Product, plan: Tiled) -> float:
    """`product` has its rows contiguous."""
    m, n, k = product.sizes
    tiles_m, tiles_n = ceil_div(m, TILE_ROWS), ceil_div(n, TILE_ROWS)
    rows = (tiles_m + tiles_n) * TILE_ROWS * plan.splits
    pack = 1.7 * ceil_div(rows // STRIP_ROWS, 3 * card.sm_count) * ceil_div(plan.k_per_split, SPAN)
    pack += 0.6 * _megabytes(rows * plan.k_per_split)
    each_tile = 5.2 + (0.85 if card.arch == 90 else 2.2) * plan.k_per_split / TILE_K
    multiply = ceil_div(tiles_m * tiles_n * plan.splits, card.sm_count) * each_tile
    odd_stores = 0 if in_runs(product.c, 2) else 0.8 * _megabytes(m * n * plan.splits)
    panel = 7.4 + pack + multiply + odd_stores + _add_splits(m, n, plan.splits)
    return ceil_div(k, plan.splits * plan.k_per_split) * panel


def thin(card: Card, product: Product, plan: Thin) -> float:
    """`product` has its long side down. Memory, its latency or the multiprocessors' work may be the limit."""
    m, n, k = product.sizes
    warps = ceil_div(count_tiles(plan, m, n) * plan.splits, card.sm_count) * plan.warps  # on one multiprocessor
    slabs, area = ceil_div(min(k, plan.k_per_split), SLAB_K * plan.warps), plan.rows * plan.columns / 256
    operands = (product.a, plan.rows), (product.b.transposed, min(n, plan.columns))
    loads = sum(rows * (8e-4 if layout(x, product.itemsize) == "STRIDED" else 1.4e-4) for x, rows in operands)
    busy = warps * (0.037 + 0.036 * area + slabs * (0.023 * area + loads)) * (1 if card.has_fast_float64 else 30)
    turns = max(1, warps * plan.ahead * (plan.rows + plan.columns) / 1000)  # registers hold only so many loads
    waiting = 0.87 * ceil_div(slabs, plan.ahead) * turns
    return 4.1 + math.hypot(0.29 * _megabytes((m + n) * k), waiting, busy) + 1.8 * _add_splits(m, n, plan.splits)


def _add_splits(m: int, n: int, splits: int) -> float:
    return 1.7 + splits * (0.05 + 0.7 * _megabytes(m * n)) if splits > 1 else 0


def _megabytes(floats: int) -> float:
    return 4e-6 * floats
