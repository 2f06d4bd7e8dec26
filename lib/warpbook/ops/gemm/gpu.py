"""Launches what routes.py chose. A launcher holds all that can be worked out before the addresses are known."""

import math
import struct
import sys
from functools import lru_cache
from itertools import accumulate
from itertools import product as combinations
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from warpbook.ops.gemm import routes
from warpbook.ops.gemm.cublas import CublasLauncher
from warpbook.ops.gemm.geometry import Matrix, Product
from warpbook.ops.gemm.routes import SPAN, TILE, TILE_K, Direct, Staged, Tiled, round_up
from warpbook.runtime.arrays import Array
from warpbook.runtime.memory import refuse_capture
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import Kernel, ceil_div, kernel

PACK, STAGED, THIN, TILED = (Path(__file__).with_name(f"{name}.cu") for name in ("pack", "staged", "thin", "tiled"))
PROBLEM, PACKED = struct.Struct("14q2d"), struct.Struct("7q")  # as in problem.cuh and split.cuh
RECORD_TYPES = {record.size: np.dtype((np.void, record.size)) for record in (PROBLEM, PACKED)}
STRIP_ROWS = 16  # as in pack.cu
RAW_SHARED = 97 << 10  # three stages of B, which leaves L1 room for A
STAGED_SHARED = 80 << 10  # the most that staged.cu takes
SCRATCH_ALIGNMENT = 128  # a cache line
C_TYPES = {4: "float", 8: "double"}


class Launcher(Protocol):
    """Called with the addresses of each matrix's first element, and of `scratch_bytes` of aligned scratch."""

    scratch_bytes: int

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
        product = routes.rows_contiguous(product)
        _add_splits(card, product, _problem(product, 0, 0, c, 0, 0.0, beta), 0, 0)


class DirectLauncher:
    def __init__(self, card: Card, product: Product, plan: Direct) -> None:
        self.card, self.plan, self.product = card, plan, routes.long_side_down(product)
        self.swapped = self.product is not product
        m, n, _ = self.product.sizes
        self.scratch_bytes = plan.splits * m * n * product.itemsize if plan.splits > 1 else 0
        self.blocks = routes.count_tiles(plan, m, n) * plan.splits
        self.shared = min(STAGED_SHARED, card.max_shared) if isinstance(plan, Staged) else 8 * math.prod(plan[:3])
        self.kernels: dict[tuple[bool, bool], Kernel] = {}  # by whether A and B are aligned

    def __call__(self, a: int, b: int, c: int, alpha: float, beta: float, scratch: int) -> None:
        if self.swapped:
            a, b = b, a
        plan, product, aligned = self.plan, self.product, (a % 16 == 0, b % 16 == 0)
        multiply = self.kernels.get(aligned) or self.kernels.setdefault(aligned, self._kernel(*aligned))
        whole = _problem(product, a, b, c, plan.k_per_split, alpha, beta)
        if plan.splits == 1:
            multiply(self.blocks, whole, shared=self.shared)
        else:
            multiply(self.blocks, _partial_problem(product, a, b, scratch, plan.k_per_split), shared=self.shared)
            _add_splits(self.card, product, whole, scratch, plan.splits)

    def _kernel(self, a_aligned: bool, b_aligned: bool) -> Kernel:
        a, b, _, itemsize = self.product
        if isinstance(self.plan, Staged):
            along_k = (str(abs(x.column_stride) <= abs(x.row_stride)).lower() for x in (a, b.transposed))
            return kernel(self.card, STAGED, f"multiply_staged<{', '.join((C_TYPES[itemsize], *along_k))}, {self.plan.mode}>")
        layouts = _layout(a, itemsize, a_aligned), _layout(b.transposed, itemsize, b_aligned)
        arguments = ", ".join(map(str, (C_TYPES[itemsize], *self.plan[:4], *layouts)))
        return kernel(self.card, THIN, f"multiply_thin<{arguments}>")


class Panel(NamedTuple):
    product: Product
    offsets: tuple[int, int, int]  # in bytes, into A, B and C
    first_along_k: bool
    splits: int
    shares: int
    first_b_row: int
    packed_rows: int


class TiledLauncher:
    def __init__(self, card: Card, product: Product, plan: Tiled) -> None:
        oriented = routes.rows_contiguous(product) if plan.packs_a else routes.long_side_down(product)
        self.card, self.plan, self.swapped = card, plan, oriented is not product
        *self.starts, self.scratch_bytes = accumulate(plan.scratch, initial=0)
        self.a_in_pairs = _in_runs(oriented.a, 2)
        self.shared = card.max_shared if plan.packs_a else RAW_SHARED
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
        splits, m, n = ceil_div(k, plan.k_per_split), round_up(m, plan.cluster * TILE), round_up(n, TILE)
        first_b_row = m if plan.packs_a else 0
        return Panel(part, offsets, front == 0, splits, splits * m * n // TILE**2, first_b_row, first_b_row + n)

    def __call__(self, a: int, b: int, c: int, alpha: float, beta: float, scratch: int) -> None:
        if self.swapped:
            a, b = b, a
        card, k_per_split = self.card, self.plan.k_per_split
        source = f"PackedA<{self.plan.mode}>" if self.plan.packs_a else "RawA<true>" if self.a_in_pairs and a % 8 == 0 else "RawA<false>"
        pack, multiply = kernel(card, PACK, "pack"), kernel(card, TILED, f"multiply_tiles<{source}, {self.plan.cluster}, {self.plan.mode}>")
        pairs, scales, profiles, partials = [scratch + start for start in self.starts]
        k_tiles, spans = self.plan.splits * k_per_split // TILE_K, ceil_div(k_per_split, SPAN)
        for product, (in_a, in_b, in_c), first, splits, shares, first_b_row, rows in self.panels:
            whole = _problem(product, a + in_a, b + in_b, c + in_c, k_per_split, alpha, beta if first else 1.0)
            problem = _partial_problem(product, a + in_a, b + in_b, partials, k_per_split) if splits > 1 else whole
            packed = _record(PACKED.pack(pairs, scales, profiles, first_b_row, rows, k_tiles, spans))
            pack(splits * rows // STRIP_ROWS, problem, packed)
            multiply(min(shares, card.sm_count), problem, packed, shares, shared=self.shared)
            if splits > 1:
                _add_splits(card, product, whole, partials, splits)


def _offset(matrix: Matrix, row: int, column: int) -> int:
    return 4 * (row * matrix.row_stride + column * matrix.column_stride)


def _layout(operand: Matrix, itemsize: int, aligned: bool) -> str:
    """How a rows × k operand can be read 16 bytes at a time, without reading past its elements."""
    for name, matrix in (("ALONG_K", operand), ("ALONG_ROWS", operand.transposed)):
        if aligned and _in_runs(matrix, 16 // itemsize):
            return name
    return "STRIDED"


def _in_runs(matrix: Matrix, run: int) -> bool:
    """Whether each row is made of contiguous runs that are as well aligned as the first."""
    return matrix.column_stride == 1 and matrix.columns % run == 0 and (matrix.rows == 1 or matrix.row_stride % run == 0)


def _record(fields: bytes) -> Any:
    """CuPy passes an array of one element by value."""
    return np.frombuffer(fields, RECORD_TYPES[len(fields)])


def _problem(product: Product, a: int, b: int, c: int, k_per_split: int, alpha: float, beta: float, dense: bool = False) -> Any:
    (m, k, a_row, a_k), (_, n, b_k, b_row), (_, _, c_row, c_column), _ = product
    if dense:
        c_row, c_column = n, 1
    return _record(PROBLEM.pack(a, m, a_row, a_k, b, n, b_row, b_k, c, c_row, c_column, m * n, k, k_per_split, alpha, beta))


def _partial_problem(product: Product, a: int, b: int, partials: int, k_per_split: int) -> Any:
    """The same sums, with each split's written to a dense matrix of its own."""
    return _problem(product, a, b, partials, k_per_split, 1.0, 0.0, dense=True)


def _add_splits(card: Card, product: Product, problem: Any, partials: int, splits: int) -> None:
    add = kernel(card, THIN, f"add_splits<{C_TYPES[product.itemsize]}>")
    add(ceil_div(product.c.rows * product.c.columns, add.threads), problem, partials, splits)
