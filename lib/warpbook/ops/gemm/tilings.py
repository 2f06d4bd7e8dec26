"""The ways in which our kernels cut a product up, and how they see its operands."""

from typing import NamedTuple

from warpbook.ops.gemm.geometry import Matrix, Product
from warpbook.runtime.kernels import TILE_ROWS, ceil_div, round_up

SPAN, STRIP_ROWS, SLAB_K = 512, 16, 16  # as in split.cuh, pack.cu and wide.cuh


class Tiled(NamedTuple):
    """Splits a panel of the problem into float16 pairs, multiplies its tiles, and goes on to the next panel."""

    panel_m: int
    panel_n: int
    k_per_split: int
    splits: int  # in each panel

    @property
    def scratch(self) -> tuple[int, int, int, int]:
        """Bytes of tiles, scales, profiles and partial products."""
        rows = self.splits * (round_up(self.panel_m, TILE_ROWS) + round_up(self.panel_n, TILE_ROWS))
        partials = self.splits * self.panel_m * self.panel_n if self.splits > 1 else 0
        return 4 * rows * self.k_per_split, 4 * rows * ceil_div(self.k_per_split, SPAN), 16 * rows, 4 * partials


class Thin(NamedTuple):
    """Reads the operands straight into registers and sums in float64. thin.cu explains the first four fields."""

    rows: int
    columns: int
    warps: int
    ahead: int
    k_per_split: int = 0
    splits: int = 1


class Staged(NamedTuple):
    """Stages square tiles of float64 through shared memory."""

    rows: int = TILE_ROWS
    columns: int = TILE_ROWS
    k_per_split: int = 0
    splits: int = 1


Direct = Thin | Staged


def rows_contiguous(product: Product) -> Product:
    """The product as a Tiled plan sees it."""
    return product.transposed if abs(product.c.column_stride) > abs(product.c.row_stride) else product


def long_side_down(product: Product) -> Product:
    """The product as a Direct plan sees it."""
    return product.transposed if product.c.columns > product.c.rows else product


def layout(operand: Matrix, itemsize: int) -> str:
    """How an aligned rows × k operand can be read 16 bytes at a time, without reading past its elements."""
    run = 16 // itemsize
    return "ALONG_K" if in_runs(operand, run) else "ALONG_ROWS" if in_runs(operand.transposed, run) else "STRIDED"


def in_runs(matrix: Matrix, run: int) -> bool:
    """Whether each row is made of contiguous runs that are as well aligned as the first."""
    rows, columns, row_stride, column_stride = matrix
    return column_stride == 1 and columns % run == 0 and (rows == 1 or row_stride % run == 0)


def count_tiles(plan: Direct, m: int, n: int) -> int:
    return ceil_div(m, plan.rows) * ceil_div(n, plan.columns)
