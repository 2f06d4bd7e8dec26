"""Turns a plan into a `Launcher`, which holds all that can be worked out before the addresses are known."""

import math
import struct
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import accumulate
from typing import Any

from warpbook.ops.gemm import cublas, tilings
from warpbook.ops.gemm.arguments import KERNELS, Doubts, Packed, arguments, into_partials, shape
from warpbook.ops.gemm.batches import Offsets, pieces
from warpbook.ops.gemm.complex import COMBINED_SIDE, AsReal, copies, copy_back, copy_of, real_product, real_type
from warpbook.ops.gemm.geometry import Product
from warpbook.ops.gemm.plan import MAX_AXES, MAX_TASKS, Plan, choose, launches, scratch_bytes, swaps
from warpbook.ops.gemm.tilings import PACK_WARP_COLUMNS, PACK_WARPS, Staged, Thin, Tiled, Tiling, Wide
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_K, c_type, ceil_div, compile_ahead, early_kernel, kernel, round_up
from warpbook.runtime.shortcuts import Launcher

COMPLEX, PACK, STAGED, THIN, TILED, WIDE = (
    KERNELS / f"{name}.cu" for name in ("complex", "pack", "staged", "thin", "tiled", "wide")
)

# Takes the stream; the addresses of A, B, the bias, C and the scratch; alpha and beta, complex or real.
Run = Callable[[int, int, int, int, int, int, Any, Any], None]


@lru_cache(maxsize=1024)
def prepare(card: Card, product: Product, route: str) -> Launcher:
    return launcher(card, product, choose(card, product, route)) if product.a.columns else scaler(card, product)


@lru_cache(maxsize=1024)
def launcher(card: Card, product: Product, plan: Plan) -> Launcher:
    if plan is None:
        return Launcher(_through_cublas(card, product))
    run = _in_pieces(launches(card, product, plan), lambda piece: _multiplier(card, piece, plan))
    needed = scratch_bytes(card, product, plan)
    if not swaps(plan, product):
        return Launcher(run, needed)
    return Launcher(lambda stream, a, b, *others: run(stream, b, a, *others), needed)


def scaler(card: Card, product: Product) -> Launcher:
    """C = beta C + bias, which is a sum of no partial products."""
    if product.c.is_column_major:
        product = product.transposed
    parts = pieces(product, MAX_AXES, lambda piece: piece.count <= MAX_TASKS)
    add = _in_pieces(parts, lambda piece: _combiner(card, piece) if piece.is_complex else _adder(card, piece, 0))

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: float, beta: float) -> None:
        if beta != 1 or bias:
            add(stream, 0, 0, bias, c, 0, 0.0, beta)

    return Launcher(run)


def _in_pieces(parts: Iterable[tuple[Product, Offsets]], make: Callable[[Product], Run]) -> Run:
    make = lru_cache(make)  # most pieces are alike
    runs = [(make(piece), [piece.itemsize * offset for offset in offsets]) for piece, offsets in parts]

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: float, beta: float) -> None:
        for one, (in_a, in_b, in_bias, in_c) in runs:
            one(stream, a + in_a, b + in_b, bias + in_bias, c + in_c, scratch, alpha, beta)

    return run if len(runs) > 1 else runs[0][0]


def _through_cublas(card: Card, product: Product) -> Run:
    multiply = _in_pieces(pieces(product, 1, lambda piece: piece.count <= cublas.MAX_SIZE), cublas.multiplier)
    if product.bias is None:
        return multiply
    start_from_bias = scaler(card, product).run

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: float, beta: float) -> None:
        start_from_bias(stream, a, b, bias, c, scratch, alpha, beta)
        multiply(stream, a, b, bias, c, scratch, alpha, 1.0)

    return run


def _multiplier(card: Card, product: Product, plan: Tiling | AsReal) -> Run:
    if isinstance(plan, AsReal):
        return _as_real(card, product)
    target = into_partials(product, plan.splits) if plan.splits > 1 else product
    if isinstance(plan, Tiled):
        multiply = _tiled(card, target, plan)
    else:
        multiply = _wide(card, target, plan) if isinstance(plan, Wide) else _direct(card, target, plan)
    if plan.splits == 1:
        return multiply
    add = _adder(card, product.transposed if product.c.is_column_major else product, plan.splits)

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: float, beta: float) -> None:
        multiply(stream, a, b, 0, scratch, scratch, 1.0, 0.0)  # the partial products come first in the scratch
        add(stream, a, b, bias, c, scratch, alpha, beta)

    return run


def _adder(card: Card, product: Product, splits: int) -> Run:
    add = early_kernel(card, THIN, f"add_splits<{c_type(product.dtype)}>")
    blocks = ceil_div(product.count * product.c.rows * product.c.columns, add.threads)
    fixed = shape(product, Staged(splits=splits))

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: float, beta: float) -> None:
        add.enqueue(stream, blocks, arguments(scratch, 0, bias, c, alpha, beta) + fixed)

    return run


def _direct(card: Card, product: Product, plan: Thin | Staged) -> Run:
    operands, blocks = (product.a, product.b.transposed), tilings.count_tasks(plan, product)
    if isinstance(plan, Staged):
        along_k = ", ".join(str(not x.is_column_major).lower() for x in operands)
        multiply = kernel(card, STAGED, f"multiply_staged<{along_k}>")
    else:
        tile = f"{c_type(product.dtype)}, {plan.rows}, {plan.columns}"
        layouts = ", ".join(tilings.layout(x, product.itemsize) for x in operands)
        if plan.warps > 1:
            multiply = kernel(card, THIN, f"multiply_thin<{tile}, {plan.warps}, {plan.prefetch}, {layouts}>")
        else:
            multiply = kernel(card, THIN, f"multiply_small<{tile}, {plan.prefetch}, {layouts}>")
            blocks = ceil_div(blocks, tilings.SMALL_WARPS)
    fixed, shared = shape(product, plan), tilings.shared_bytes(card, plan)

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: float, beta: float) -> None:
        multiply.enqueue(stream, blocks, arguments(a, b, bias, c, alpha, beta) + fixed, shared)

    return run


def _wide_kernel(card: Card, product: Product, plan: Wide) -> str:
    flags = [not product.a.is_column_major, not product.b.transposed.is_column_major]
    flags.append(card.has_fast_float64 and card.arch >= 80)
    return f"multiply_wide<{plan.columns}, {', '.join(str(flag).lower() for flag in flags)}>"


def _wide(card: Card, product: Product, plan: Wide) -> Run:
    multiply = early_kernel(card, WIDE, _wide_kernel(card, product, plan))
    blocks, shared = min(tilings.count_tasks(plan, product), card.sm_count), card.max_shared
    fixed = shape(product, plan) + bytes(Doubts(words=None, pieces=None, sample_size=0, is_sample=False))

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: float, beta: float) -> None:
        multiply.enqueue(stream, blocks, arguments(a, b, bias, c, alpha, beta) + fixed, shared)

    return run


def _tiled(card: Card, product: Product, plan: Tiled) -> Run:
    """Packs, multiplies the sample if there is one and then the rest, and leaves what is in doubt to the wide split."""
    name = f"multiply_tiles<{plan.columns}, {tilings.a_layout(plan, product)}>"
    wanted = (PACK, "pack"), (TILED, name), (WIDE, _wide_kernel(card, product, plan.fallback))
    compile_ahead(card, *wanted)
    pack, multiply, multiply_wide = (early_kernel(card, *each) for each in wanted)

    sizes, (a_warps, b_warps) = tilings.scratch(plan, product), tilings.warps_along(card, plan, product)
    (a_count, b_count), (m, n, k) = product.distinct, product.sizes
    a_blocks = a_count * plan.splits * ceil_div(m, plan.rows) * a_warps if sizes.a else 0
    b_blocks = b_count * plan.splits * round_up(n, plan.columns) // (PACK_WARPS // b_warps * PACK_WARP_COLUMNS)
    blocks, shared = min(tilings.count_tasks(plan, product), card.sm_count), card.max_shared
    fixed, pack_blocks = shape(product, plan), a_blocks + b_blocks
    packed = Packed(
        a=0,
        b=0,
        stats=0,
        columns=plan.columns,
        k_tiles=ceil_div(k, TILE_K),
        a_blocks=a_blocks,
        a_warps=a_warps,
        b_warps=b_warps,
    ).filler("a", "b", "stats")
    to_a, to_b, to_stats, to_pieces, to_doubts = accumulate(sizes[:-1])
    sample_size = tilings.sample_size(card, plan, product)
    doubts = Doubts(words=0, pieces=0, sample_size=sample_size, is_sample=False).filler("words", "pieces", "is_sample")
    cuts = sizes.pieces > 0 and card.arch >= 80  # Turing has no wide split
    wide_blocks = min(tilings.count_tasks(plan, product) * tilings.MOST_PIECES_OF_A_TASK**cuts, card.sm_count)

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: float, beta: float) -> None:
        given = arguments(a, b, bias, c, alpha, beta) + fixed
        own_doubts = doubts(scratch + to_doubts, scratch + to_pieces if cuts else 0, False)
        with_packed = given + packed(scratch + to_a, scratch + to_b, scratch + to_stats)
        pack.enqueue(stream, pack_blocks, with_packed + own_doubts)
        if sample_size:
            multiply.enqueue(stream, blocks, with_packed + doubts(scratch + to_doubts, 0, True), shared)
        multiply.enqueue(stream, blocks, with_packed + own_doubts, shared)
        multiply_wide.enqueue(stream, wide_blocks, given + own_doubts, shared)

    return run


def _combiner(card: Card, product: Product, expands: bool = False) -> Run:
    """C = alpha A + beta C + bias, for complex matrices of C's shape."""
    combine = kernel(card, COMPLEX, f"combine<{c_type(real_type(product.dtype))}, {str(expands).lower()}>")
    squares = Staged(COMBINED_SIDE, COMBINED_SIDE)
    blocks, fixed = tilings.count_tasks(squares, product), shape(product, squares)

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: complex, beta: complex) -> None:
        given = arguments(a, 0, bias, c, alpha.real, beta.real)
        combine.enqueue(stream, blocks, given + fixed + struct.pack("dd", alpha.imag, beta.imag))

    return run


def _as_real(card: Card, product: Product) -> Run:
    sizes, multiply = copies(product), prepare(card, real_product(product), "native").run
    expand, to_b, to_c, to_rest = _combiner(card, copy_of(product, "b"), expands=True), *accumulate(sizes)
    copy_a, finish = _combiner(card, copy_of(product, "a")), _combiner(card, copy_back(product))

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: complex, beta: complex) -> None:
        # A complex alpha goes into B, all but a power of two, so that it is rounded only once and B keeps its range.
        real_alpha = 2.0 ** (math.frexp(max(abs(alpha.real), abs(alpha.imag)))[1] - 1) if alpha.imag else alpha.real
        expand(stream, b, 0, 0, scratch + to_b, 0, alpha / real_alpha if alpha.imag else 1, 0)
        if sizes.a:
            copy_a(stream, a, 0, 0, scratch, 0, 1, 0)
            a = scratch
        if sizes.c:
            multiply(stream, a, scratch + to_b, 0, scratch + to_c, scratch + to_rest, real_alpha, 0.0)
            finish(stream, scratch + to_c, 0, bias, c, 0, 1, beta)
            return
        if bias or beta.imag:
            finish(stream, 0, 0, bias, c, 0, 0, beta)
            beta = 1
        multiply(stream, a, scratch + to_b, 0, c, scratch + to_rest, real_alpha, beta.real)

    return run
