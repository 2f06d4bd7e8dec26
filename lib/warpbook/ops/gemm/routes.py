"""Which kernel multiplies a shape, and how: a fixed rule on the shape and the card."""

from typing import NamedTuple

from warpbook.ops.gemm.geometry import Matrix, Product
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import ceil_div

TILE, TILE_K, SPAN = 128, 64, 512  # as in tiles.cuh and split.cuh
LONGEST_CHAIN = 16  # float32 additions in a row, of spans or of panels, that the error bound has room for
MAX_SCRATCH = 1_900_000_000
CUBLAS_MAX_SIZE = 2**31 - 1


class Cublas(NamedTuple):
    def __str__(self) -> str:
        return "route=cublas"


class Tiled(NamedTuple):
    """Packs a panel of the problem, multiplies its tiles as float16 pairs, and goes on to the next panel."""

    panel_m: int
    panel_n: int
    k_per_split: int
    splits: int  # in each panel

    @property
    def packed_rows(self) -> int:
        return round_up(self.panel_m, TILE) + round_up(self.panel_n, TILE)

    @property
    def scratch(self) -> tuple[int, int, int, int]:
        """Bytes of tiles, scales, profiles and partial products."""
        rows = self.splits * self.packed_rows
        partials = self.splits * self.panel_m * self.panel_n if self.splits > 1 else 0
        return 4 * rows * self.k_per_split, 4 * rows * ceil_div(self.k_per_split, SPAN), 16 * rows, 4 * partials

    def __str__(self) -> str:
        return f"route={'split-k' if self.splits > 1 else 'tiles'}, tile={TILE}x{TILE}x{TILE_K}, splits={self.splits}"


class Direct(NamedTuple):
    """Reads the operands in place and sums in float64. The first six fields are direct.cu's template arguments."""

    rows: int
    columns: int
    down: int
    across: int
    deep: int
    ahead: int
    k_per_split: int = 0
    splits: int = 1

    def tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.rows * self.down) * ceil_div(n, self.columns * self.across)

    def __str__(self) -> str:
        route = "vector" if self.columns * self.across <= 8 else "direct"
        return f"route={route}, tile={self.rows * self.down}x{self.columns * self.across}, splits={self.splits}"


Route = Cublas | Tiled | Direct


def choose(card: Card, product: Product, route: str) -> Route:
    """Direct plans are for the product with its longer side down, and Tiled ones for C's rows contiguous."""
    if route == "cublas":
        return Cublas()
    m, n, k = product.sizes
    native = None
    if product.itemsize == 4 and min(m, n) > 32 and k > 32:
        native = plan_tiled(card, *rows_contiguous(product).sizes)
    return native or plan_direct(card, long_side_down(product))


def rows_contiguous(product: Product) -> Product:
    return product.transposed if abs(product.c.column_stride) > abs(product.c.row_stride) else product


def long_side_down(product: Product) -> Product:
    return product.transposed if product.c.columns > product.c.rows else product


def plan_tiled(card: Card, m: int, n: int, k: int) -> Tiled | None:
    """None if k is so long that even one tile's operands would not fit in the scratch limit."""
    longest = LONGEST_CHAIN * SPAN
    fewest = ceil_div(k, LONGEST_CHAIN * longest)
    tiles = ceil_div(m, TILE) * ceil_div(n, TILE)
    most = min(ceil_div(k, TILE_K), 4 * card.sm_count // tiles)
    choices = [_cut_k(m, n, k, splits) for splits in range(fewest, max(fewest, most) + 1)]
    plan = min(choices, key=lambda plan: tiled_time(card, plan, k))
    while sum(plan.scratch) > min(MAX_SCRATCH, card.memory_bytes // 8):
        if max(plan.panel_m, plan.panel_n) <= TILE:
            return None
        side = "panel_m" if plan.panel_m > plan.panel_n else "panel_n"
        plan = plan._replace(**{side: round_up(getattr(plan, side) // 2, TILE)})
    return plan


def _cut_k(m: int, n: int, k: int, splits: int) -> Tiled:
    panels = ceil_div(k, splits * LONGEST_CHAIN * SPAN)
    k_per_split = round_up(ceil_div(k, panels * splits), TILE_K)
    return Tiled(m, n, k_per_split, min(splits, ceil_div(k, k_per_split)))


def tiled_time(card: Card, plan: Tiled, k: int) -> float:
    """Microseconds on an H100."""
    shares = ceil_div(plan.panel_m, TILE) * ceil_div(plan.panel_n, TILE) * plan.splits
    multiply = ceil_div(shares, card.sm_count) * (0.87 * plan.k_per_split / TILE_K + 2)
    add = 2.5 + plan.scratch[3] / 2e6 if plan.splits > 1 else 0
    return ceil_div(k, plan.splits * plan.k_per_split) * (8 + multiply + add)


def plan_direct(card: Card, product: Product) -> Direct:
    m, n, k = product.sizes
    columns = 8 if n <= 8 else 16 if n <= 16 else 32
    if n > 64 and ceil_div(m, 128) * ceil_div(n, 128) > card.sm_count // 2:
        plan = Direct(32, 64, 4, 2, 1, 2)
    elif k <= 32:
        plan = Direct(32, columns, 4, 1, 1, 1)
    else:
        plan = Direct(32 if m >= 32 * card.sm_count else 16, columns, 1, 1, 8, 2)
    return split_direct(plan, k, min(2 * card.sm_count // plan.tiles(m, n), k // 2048))


def split_direct(plan: Direct, k: int, splits: int) -> Direct:
    k_per_split = round_up(ceil_div(k, max(splits, ceil_div(k, 2**29))), TILE_K)
    return plan._replace(k_per_split=k_per_split, splits=ceil_div(k, k_per_split))


def leading_dimension(matrix: Matrix) -> int | None:
    """Its leading dimension, if BLAS can read it as column-major."""
    leading = matrix.column_stride if matrix.columns > 1 else matrix.rows
    return (
        leading if (matrix.row_stride == 1 or matrix.rows == 1) and matrix.rows <= leading <= CUBLAS_MAX_SIZE else None
    )


def blas_can_read(matrix: Matrix) -> bool:
    return bool(leading_dimension(matrix) or leading_dimension(matrix.transposed))


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
