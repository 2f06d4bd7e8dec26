"""The ways in which our kernels cut a product up, and how they see its operands."""

from typing import NamedTuple

from warpbook.ops.gemm.geometry import Matrix, Product
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_K, TILE_ROWS, ceil_div, round_up

# The compile test holds each of these against the kernels.
SLAB_K = 16  # float32 values of k that a thin kernel's warp takes at a time
SMALL_WARPS = 4  # in a block of multiply_small
PACK_WARPS, PACK_WARP_COLUMNS = 8, 8
RAW_TILE_BYTES, PACKED_TILE_BYTES = 32 << 10, 35 << 10  # of A
STATS_BYTES = 16
WIDE_K = 32  # the depth of a stage in multiply_wide
DOUBT_COUNTS, MAX_PIECES, MOST_PIECES_OF_A_TASK = 514, 128, 16
LEAST_K_TO_CUT = 1024  # of a task in doubt
SCRATCH_ALIGNMENT = 128  # a cache line
LEAST_WORK_AFTER_SAMPLE = 768 * TILE_ROWS  # k x columns on each multiprocessor, beside which one more launch is small


class Tiled(NamedTuple):
    """The float16 split, in tiles of TILE_ROWS x `columns` results. B is packed first."""

    columns: int
    packs_a: bool  # or else it is split as it is read, where its strides allow that
    swapped: bool  # whether it computes Bᵀ Aᵀ
    k_per_split: int = 0
    splits: int = 1

    @property
    def rows(self) -> int:
        return TILE_ROWS

    @property
    def fallback(self) -> "Wide":
        """What computes the tiles that it cannot vouch for."""
        return Wide(self.columns, self.swapped, self.k_per_split, self.splits)


class Wide(NamedTuple):
    """The wide split, in the same tiles. It packs nothing, and takes about as long on any finite values."""

    columns: int
    swapped: bool
    k_per_split: int = 0
    splits: int = 1

    @property
    def rows(self) -> int:
        return TILE_ROWS


class Thin(NamedTuple):
    """Reads the operands straight into registers and sums in float64. thin.cu explains the first four fields."""

    rows: int
    columns: int
    warps: int  # 1 stands for multiply_small
    prefetch: int
    k_per_split: int = 0
    splits: int = 1


class Staged(NamedTuple):
    """Stages square tiles of float64 through shared memory."""

    rows: int = TILE_ROWS
    columns: int = TILE_ROWS
    k_per_split: int = 0
    splits: int = 1


Tiling = Tiled | Wide | Thin | Staged


class Scratch(NamedTuple):
    """Bytes of each part of a launch's scratch, in order."""

    partials: int
    a: int = 0
    b: int = 0
    stats: int = 0
    pieces: int = 0
    doubts: int = 0


def swaps(plan: Tiling, product: Product) -> bool:
    """Whether the kernel sees the product transposed. The thin ones want the long side down."""
    return plan.swapped if isinstance(plan, Tiled | Wide) else product.c.columns > product.c.rows


def as_seen(plan: Tiling, product: Product) -> Product:
    """The functions below take a product in this form."""
    return product.transposed if swaps(plan, product) else product


def count_tiles(plan: Tiling, product: Product) -> int:
    return product.count * ceil_div(product.c.rows, plan.rows) * ceil_div(product.c.columns, plan.columns)


def count_tasks(plan: Tiling, product: Product) -> int:
    return count_tiles(plan, product) * plan.splits


def sample_size(card: Card, plan: Tiled, product: Product) -> int:
    """How many tasks show whether the float16 split suits the values: one wave, or none if no wave could be spared."""
    later_tasks = count_tasks(plan, product) - card.sm_count
    later_work = later_tasks / card.sm_count * plan.k_per_split * plan.columns
    return card.sm_count if 4 * later_tasks >= card.sm_count and later_work >= LEAST_WORK_AFTER_SAMPLE else 0


def a_layout(plan: Tiled, product: Product) -> str:
    """How multiply_tiles reads A. STRIDED means that it is packed first."""
    return "STRIDED" if plan.packs_a else layout(product.a, product.itemsize)


def scratch(plan: Tiling, product: Product) -> Scratch:
    m, n, k = product.sizes
    partials = product.count * plan.splits * m * n * product.itemsize if plan.splits > 1 else 0
    if not isinstance(plan, Tiled):
        return Scratch(partials)
    (a_count, b_count), k_tiles = product.distinct, ceil_div(k, TILE_K)
    a_tiles = a_count * ceil_div(m, TILE_ROWS) * k_tiles if a_layout(plan, product) == "STRIDED" else 0
    columns = b_count * round_up(n, plan.columns)
    packed = a_tiles * PACKED_TILE_BYTES, 4 * columns * k_tiles * TILE_K
    stats, tasks = STATS_BYTES * columns * plan.splits, count_tasks(plan, product)
    pieces = min(MAX_PIECES, MOST_PIECES_OF_A_TASK * tasks) if plan.k_per_split >= LEAST_K_TO_CUT else 0
    for_doubts = 4 * pieces * plan.rows * plan.columns, 4 * (DOUBT_COUNTS + 2 * tasks)  # as doubts.cuh explains
    return Scratch(round_up(partials, SCRATCH_ALIGNMENT), *packed, stats, *for_doubts)


def stage_bytes(columns: int, packs_a: bool) -> int:
    """Shared memory for one tile of k in multiply_tiles."""
    a = PACKED_TILE_BYTES if packs_a else RAW_TILE_BYTES
    return 4 * columns * TILE_K + a + round_up(STATS_BYTES * columns, 1024)


def shared_bytes(card: Card, plan: Tiling) -> int:
    if isinstance(plan, Tiled | Wide):
        return card.max_shared
    if isinstance(plan, Thin):
        return 8 * plan.rows * plan.columns * plan.warps if plan.warps > 1 else 0
    stages, depth = 2 if card.max_shared < 128 << 10 else 3, 8 if card.arch == 75 else 16
    return stages * 8 * (plan.rows + plan.columns) * (depth + 4)


def layout(operand: Matrix, itemsize: int) -> str:
    """How a rows × k operand can be read 16 bytes at a time, without reading past its elements."""
    run = 16 // itemsize
    return "ALONG_K" if in_runs(operand, run) else "ALONG_ROWS" if in_runs(operand.transposed, run) else "STRIDED"


def in_runs(matrix: Matrix, run: int) -> bool:
    """Whether each row is made of contiguous runs that are all aligned."""
    rows, columns, row_stride, column_stride, aligned = matrix
    return aligned and column_stride == 1 and columns % run == 0 and (rows == 1 or row_stride % run == 0)


def warps_along(card: Card, plan: Tiled, product: Product) -> tuple[int, int]:
    """How many of a packing block's warps lie along k, for A and for B. The others take further rows or columns."""

    def of(operand: Matrix, count: int, warp_rows: int) -> int:
        warps = min(PACK_WARPS, 1 << ceil_div(plan.k_per_split, TILE_K).bit_length() - 1)
        if operand.is_column_major:
            # Adjacent rows share lines of memory, so take more of them as long as that leaves two blocks for each SM.
            while (
                warps > 2 and count * plan.splits * operand.rows * warps >= 4 * card.sm_count * PACK_WARPS * warp_rows
            ):
                warps //= 2
        return warps

    least = 2 if plan.columns % (PACK_WARPS * PACK_WARP_COLUMNS) else 1  # a block stays inside one tile
    a_count, b_count = product.distinct
    return of(product.a, a_count, TILE_ROWS // PACK_WARPS), max(
        of(product.b.transposed, b_count, PACK_WARP_COLUMNS), least
    )
