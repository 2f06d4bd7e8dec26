"""Launches what routes.py chose. A launcher holds all that can be worked out before the addresses are known."""

import math
import struct
import sys
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from itertools import product as combinations
from pathlib import Path
from typing import NamedTuple, Protocol

from warpbook.ops.gemm import plan as routes
from warpbook.ops.gemm import tilings
from warpbook.ops.gemm.cublas import CublasLauncher
from warpbook.ops.gemm.geometry import Matrix, Product
from warpbook.ops.gemm.tilings import SPAN, STRIP_ROWS, Direct, Staged, Tiled
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_K, TILE_ROWS, Kernel, ceil_div, kernel, round_up
from warpbook.runtime.memory import refuse_capture

PACK, STAGED, THIN, TILED = (
    Path(__file__).parent / f"kernels/{name}.cu" for name in ("pack", "staged", "thin", "tiled")
)
PROBLEM, PACKED = struct.Struct("14q2d"), struct.Struct("7q")  # as in problem.cuh and split.cuh
SHARES, PARTIALS = struct.Struct("q"), struct.Struct("2q")  # the last arguments of multiply_tiles and of add_splits
STAGED_SHARED = 120 << 10  # the most that staged.cu takes
SCRATCH_ALIGNMENT = 128  # a cache line
C_TYPES = {4: "float", 8: "double"}

Problem = Callable[[int, int, int, float, float], bytes]  # from the addresses of A, B and C, alpha and beta


class Launcher(Protocol):
    """Called with the addresses of each matrix's first element, and of `scratch_bytes` of aligned scratch."""

    scratch_bytes: int

    @property
    def plan(self) -> routes.Plan: ...

    def __call__(self, a: int, b: int, c: int, alpha: float, beta: float, scratch: int) -> None: ...


@lru_cache(maxsize=1024)
def prepare(card: Card, product: Product, route: str) -> Launcher:
    plan = routes.choose(card, product, route)
    if isinstance(plan, Tiled):
        return TiledLauncher(card, product, plan)
    return CublasLauncher(product) if plan is None else DirectLauncher(card, product, plan)


def launch(launcher: Launcher, a: int, b: int, c: int, alpha: float, beta: float, workspace: Array) -> None:
    """Works in `workspace` if that is large enough, and otherwise in scratch of its own."""
    scratch = 0
    if needed := launcher.scratch_bytes:
        if workspace is not None and workspace.nbytes >= needed + SCRATCH_ALIGNMENT:
            scratch = round_up(workspace.data.ptr, SCRATCH_ALIGNMENT)
        else:
            refuse_capture("this product, unless a GemmPlan is given a workspace,")
            memory = sys.modules["cupy"].cuda.alloc(needed)  # once dropped, the pool reuses it on this stream alone
            scratch = memory.ptr
    launcher(a, b, c, alpha, beta, scratch)


def scale(card: Card, product: Product, c: int, beta: float) -> None:
    """C = beta C, which is a sum of no partial products."""
    if beta != 1:
        problem, add, blocks = _scaler(card, product)
        add.with_bytes(blocks, problem(0, 0, c, 0.0, beta) + PARTIALS.pack(0, 0))


@lru_cache(maxsize=1024)
def _scaler(card: Card, product: Product) -> tuple[Problem, Kernel, int]:
    product = tilings.rows_contiguous(product)
    return _problem(product, 0), *_adder(card, product)


class DirectLauncher:
    def __init__(self, card: Card, product: Product, plan: Direct) -> None:
        self.card, self.plan, self.product = card, plan, tilings.long_side_down(product)
        self.swapped = self.product is not product
        m, n, _ = self.product.sizes
        self.scratch_bytes = plan.splits * m * n * product.itemsize if plan.splits > 1 else 0
        self.blocks = tilings.count_tiles(plan, m, n) * plan.splits
        self.shared = min(STAGED_SHARED, card.max_shared) if isinstance(plan, Staged) else 8 * math.prod(plan[:3])
        self.whole, self.partial = _problems(self.product, plan.k_per_split)
        self.kernels: dict[tuple[bool, bool], Kernel] = {}  # by whether A and B are aligned

    def __call__(self, a: int, b: int, c: int, alpha: float, beta: float, scratch: int) -> None:
        if self.swapped:
            a, b = b, a
        aligned = (a % 16 == 0, b % 16 == 0)
        multiply = self.kernels.get(aligned) or self.kernels.setdefault(aligned, self._kernel(*aligned))
        whole = self.whole(a, b, c, alpha, beta)
        if not self.scratch_bytes:
            multiply.with_bytes(self.blocks, whole, self.shared)
            return
        multiply.with_bytes(self.blocks, self.partial(a, b, scratch, 1.0, 0.0), self.shared)
        add, blocks = _adder(self.card, self.product)
        add.with_bytes(blocks, whole + PARTIALS.pack(scratch, self.plan.splits))

    def _kernel(self, a_aligned: bool, b_aligned: bool) -> Kernel:
        a, b, _, itemsize = self.product
        operands = (a, a_aligned), (b.transposed, b_aligned)
        if isinstance(self.plan, Staged):
            along_k = (str(abs(x.column_stride) <= abs(x.row_stride)).lower() for x, _ in operands)
            return kernel(self.card, STAGED, f"multiply_staged<{', '.join(along_k)}>")
        layouts = (tilings.layout(x, itemsize) if aligned else "STRIDED" for x, aligned in operands)
        arguments = ", ".join(map(str, (C_TYPES[itemsize], *self.plan[:4], *layouts)))
        return kernel(self.card, THIN, f"multiply_thin<{arguments}>")


class Panel(NamedTuple):
    product: Product
    problems: tuple[Problem, Problem]
    offsets: tuple[int, int, int]  # in bytes, into A, B and C
    first_along_k: bool
    splits: int
    shares: int
    first_b_row: int
    packed_rows: int


class TiledLauncher:
    def __init__(self, card: Card, product: Product, plan: Tiled) -> None:
        oriented = tilings.rows_contiguous(product)
        self.card, self.plan, self.swapped = card, plan, oriented is not product
        *self.starts, self.scratch_bytes = accumulate(plan.scratch, initial=0)
        m, n, k = oriented.sizes
        corners = combinations(
            range(0, m, plan.panel_m), range(0, n, plan.panel_n), range(0, k, plan.splits * plan.k_per_split)
        )
        self.panels = [self._panel(oriented, *corner) for corner in corners]

    def _panel(self, whole: Product, top: int, left: int, front: int) -> Panel:
        (a, b, c, _), plan = whole, self.plan
        m, n = min(plan.panel_m, c.rows - top), min(plan.panel_n, c.columns - left)
        k = min(plan.splits * plan.k_per_split, a.columns - front)
        part = Product(Matrix(m, k, *a[2:]), Matrix(k, n, *b[2:]), Matrix(m, n, *c[2:]), 4)
        offsets = (_offset(a, top, front), _offset(b, front, left), _offset(c, top, left))
        splits, m, n = ceil_div(k, plan.k_per_split), round_up(m, TILE_ROWS), round_up(n, TILE_ROWS)
        problems = _problems(part, plan.k_per_split)
        return Panel(part, problems, offsets, front == 0, splits, splits * m * n // TILE_ROWS**2, m, m + n)

    def __call__(self, a: int, b: int, c: int, alpha: float, beta: float, scratch: int) -> None:
        if self.swapped:
            a, b = b, a
        card, k_per_split = self.card, self.plan.k_per_split
        pack, multiply = kernel(card, PACK, "pack"), kernel(card, TILED, "multiply_tiles")
        pairs, scales, profiles, partials = [scratch + start for start in self.starts]
        k_tiles, spans = self.plan.splits * k_per_split // TILE_K, ceil_div(k_per_split, SPAN)
        for product, (whole_of, partial_of), (in_a, in_b, in_c), first, splits, shares, b_row, rows in self.panels:
            whole = whole_of(a + in_a, b + in_b, c + in_c, alpha, beta if first else 1.0)
            problem = partial_of(a + in_a, b + in_b, partials, 1.0, 0.0) if splits > 1 else whole
            arguments = problem + PACKED.pack(pairs, scales, profiles, b_row, rows, k_tiles, spans)
            pack.with_bytes(splits * rows // STRIP_ROWS, arguments)
            multiply.with_bytes(min(shares, card.sm_count), arguments + SHARES.pack(shares), card.max_shared)
            if splits > 1:
                add, blocks = _adder(card, product)
                add.with_bytes(blocks, whole + PARTIALS.pack(partials, splits))


def _offset(matrix: Matrix, row: int, column: int) -> int:
    return 4 * (row * matrix.row_stride + column * matrix.column_stride)


def _problem(product: Product, k_per_split: int) -> Problem:
    (m, k, a_row, a_k), (_, n, b_k, b_row), (_, _, c_row, c_column), _ = product
    return lambda a, b, c, alpha, beta: PROBLEM.pack(
        a, m, a_row, a_k, b, n, b_row, b_k, c, c_row, c_column, m * n, k, k_per_split, alpha, beta
    )


def _problems(product: Product, k_per_split: int) -> tuple[Problem, Problem]:
    """The product itself, and the same sums with each split's written to a dense matrix of its own."""
    m, n, _ = product.sizes
    return _problem(product, k_per_split), _problem(product._replace(c=Matrix(m, n, n, 1)), k_per_split)


@lru_cache(maxsize=1024)
def _adder(card: Card, product: Product) -> tuple[Kernel, int]:
    """The kernel that adds up the splits, and its number of blocks."""
    add = kernel(card, THIN, f"add_splits<{C_TYPES[product.itemsize]}>")
    return add, ceil_div(product.c.rows * product.c.columns, add.threads)
