"""Which kernel multiplies a shape, and how: a fixed rule on the shape and the card."""

import re
from typing import NamedTuple

from warpbook.ops.gemm.cublas import can_read
from warpbook.ops.gemm.geometry import Product
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import ceil_div

TILE, TILE_K, SPAN = 128, 64, 512  # as in tiles.cuh and split.cuh
LONGEST_CHAIN = 16  # float32 additions in a row, of spans or of panels, that the error bound has room for
MAX_SCRATCH = 1_900_000_000


class Tiled(NamedTuple):
    """Splits a panel of the problem into float16 pairs, multiplies its tiles, and goes on to the next panel."""

    panel_m: int
    panel_n: int
    k_per_split: int
    splits: int  # in each panel
    packs_a: bool = True  # or else splits A in registers
    cluster: int = 1
    mode: int = 0

    @property
    def scratch(self) -> tuple[int, int, int, int]:
        """Bytes of tiles, scales, profiles and partial products."""
        rows = self.splits * (self.packs_a * round_up(self.panel_m, self.cluster * TILE) + round_up(self.panel_n, TILE))
        partials = self.splits * self.panel_m * self.panel_n if self.splits > 1 else 0
        return 4 * rows * self.k_per_split, 4 * rows * ceil_div(self.k_per_split, SPAN), 16 * rows, 4 * partials


class Thin(NamedTuple):
    """Reads the operands straight into registers and sums in float64. thin.cu explains the first four fields."""

    rows: int
    columns: int
    deep: int
    ahead: int
    k_per_split: int = 0
    splits: int = 1


class Staged(NamedTuple):
    """Stages square tiles through shared memory and sums in float64."""

    rows: int = TILE
    columns: int = TILE
    k_per_split: int = 0
    splits: int = 1
    mode: int = 0


Direct = Thin | Staged
Plan = Tiled | Direct | None  # None is cuBLAS


def describe(plan: Plan) -> tuple[str, str]:
    """The route's name, and its tiling for a repr."""
    if plan is None:
        return "cublas", ""
    if isinstance(plan, Tiled):
        route, tile = "split-k" if plan.splits > 1 else "tiles", f"{TILE}x{TILE}x{TILE_K}"
    else:
        route = "float64 tiles" if isinstance(plan, Staged) else "vector" if plan.columns == 8 else "thin"
        tile = f"{plan.rows}x{plan.columns}"
    return route, f"tile={tile}, splits={plan.splits}, "


def choose(card: Card, product: Product, route: str) -> Plan:
    if route == "cublas":
        return None
    m, n, k = product.sizes
    native = None
    if product.itemsize == 4 and min(m, n) > 32 and k > 32:
        native = plan_tiled(card, product, packs_a=True)
    return native or plan_direct(card, long_side_down(product))


def rows_contiguous(product: Product) -> Product:
    return product.transposed if abs(product.c.column_stride) > abs(product.c.row_stride) else product


def long_side_down(product: Product) -> Product:
    return product.transposed if product.c.columns > product.c.rows else product


def plan_tiled(card: Card, product: Product, *, packs_a: bool) -> Tiled | None:
    """None if k is so long that even one tile's operands would not fit in the scratch limit."""
    m, n, k = (rows_contiguous(product) if packs_a else long_side_down(product)).sizes
    longest = LONGEST_CHAIN * SPAN

    def cut_k(splits: int) -> Tiled:
        k_per_split = round_up(ceil_div(k, splits * ceil_div(k, splits * longest)), TILE_K)
        return Tiled(m, n, k_per_split, min(splits, ceil_div(k, k_per_split)), packs_a)

    fewest = ceil_div(k, LONGEST_CHAIN * longest)
    most = min(ceil_div(k, TILE_K), 4 * card.sm_count // (ceil_div(m, TILE) * ceil_div(n, TILE)))
    plan = min(map(cut_k, range(fewest, max(fewest, most) + 1)), key=lambda plan: tiled_time(card, plan, k))
    while sum(plan.scratch) > min(MAX_SCRATCH, card.memory_bytes // 8):
        if max(plan.panel_m, plan.panel_n) <= TILE:
            return None
        side = "panel_m" if plan.panel_m > plan.panel_n else "panel_n"
        plan = plan._replace(**{side: round_up(getattr(plan, side) // 2, TILE)})
    return plan


def tiled_time(card: Card, plan: Tiled, k: int) -> float:
    """Microseconds on an H100."""
    shares = ceil_div(plan.panel_m, TILE) * ceil_div(plan.panel_n, TILE) * plan.splits
    multiply = ceil_div(shares, card.sm_count) * (1.0 * plan.k_per_split / TILE_K + 4)
    add = 2.5 + plan.scratch[3] / 2e6 if plan.splits > 1 else 0
    return ceil_div(k, plan.splits * plan.k_per_split) * (8 + multiply + add)


def plan_direct(card: Card, product: Product) -> Direct:
    m, n, k = product.sizes
    plan: Direct = Staged()
    if n <= 64 or count_tiles(plan, m, n) < card.sm_count // 2:
        columns = 8 if n <= 8 else 16 if n <= 16 else 32
        plan = Thin(32 if m >= 32 * card.sm_count else 16, columns, 8 if k > 64 else 2, 2)
    return split_direct(plan, k, min(2 * card.sm_count // count_tiles(plan, m, n), k // 2048))


def count_tiles(plan: Direct, m: int, n: int) -> int:
    return ceil_div(m, plan.rows) * ceil_div(n, plan.columns)


def split_direct(plan: Direct, k: int, splits: int) -> Direct:
    k_per_split = round_up(ceil_div(k, max(splits, ceil_div(k, 2**29))), TILE_K)
    return plan._replace(k_per_split=k_per_split, splits=ceil_div(k, k_per_split))


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
