"""Turns a plan into a `Launcher`, which holds all that can be worked out before the addresses are known."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import accumulate

from warpbook.ops.gemm import cublas, tilings
from warpbook.ops.gemm.arguments import KERNELS, Packed, arguments, into_partials, shape
from warpbook.ops.gemm.batches import Offsets, pieces
from warpbook.ops.gemm.geometry import Product
from warpbook.ops.gemm.plan import MAX_AXES, MAX_TASKS, Plan, choose, launches, scratch_bytes
from warpbook.ops.gemm.tilings import PACK_WARP_COLUMNS, PACK_WARPS, Staged, Thin, Tiled, Tiling
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_K, ceil_div, compile_ahead, kernel, round_up
from warpbook.runtime.shortcuts import Launcher

PACK, STAGED, THIN, TILED = (KERNELS / f"{name}.cu" for name in ("pack", "staged", "thin", "tiled"))
C_TYPES = {4: "float", 8: "double"}

# Takes the stream; the addresses of A, B, the bias, C and the scratch; alpha and beta.
Run = Callable[[int, int, int, int, int, int, float, float], None]


@lru_cache(maxsize=1024)
def prepare(card: Card, product: Product, route: str) -> Launcher:
    return launcher(card, product, choose(card, product, route)) if product.a.columns else scaler(card, product)


@lru_cache(maxsize=1024)
def launcher(card: Card, product: Product, plan: Plan) -> Launcher:
    if plan is None:
        return Launcher(_through_cublas(card, product))
    run = _in_pieces(launches(card, product, plan), lambda piece: _multiplier(card, piece, plan))
    needed = scratch_bytes(card, product, plan)
    if not tilings.swaps(plan, product):
        return Launcher(run, needed)
    return Launcher(lambda stream, a, b, *others: run(stream, b, a, *others), needed)


def scaler(card: Card, product: Product) -> Launcher:
    """C = beta C + bias, which is a sum of no partial products."""
    if abs(product.c.column_stride) > abs(product.c.row_stride):
        product = product.transposed
    parts = pieces(product, MAX_AXES, lambda piece: piece.count <= MAX_TASKS)
    add = _in_pieces(parts, lambda piece: _adder(card, piece, 0))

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


def _multiplier(card: Card, product: Product, plan: Tiling) -> Run:
    target = into_partials(product, plan.splits) if plan.splits > 1 else product
    multiply = _tiled(card, target, plan) if isinstance(plan, Tiled) else _direct(card, target, plan)
    if plan.splits == 1:
        return multiply
    add = _adder(card, product, plan.splits)

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: float, beta: float) -> None:
        multiply(stream, a, b, 0, scratch, scratch, 1.0, 0.0)  # the partial products come first in the scratch
        add(stream, a, b, bias, c, scratch, alpha, beta)

    return run


def _adder(card: Card, product: Product, splits: int) -> Run:
    add = kernel(card, THIN, f"add_splits<{C_TYPES[product.itemsize]}>")
    blocks = ceil_div(product.count * product.c.rows * product.c.columns, add.threads)
    fixed = shape(product, Staged(splits=splits))

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: float, beta: float) -> None:
        add.enqueue(stream, blocks, arguments(scratch, 0, bias, c, alpha, beta) + fixed)

    return run


def _direct(card: Card, product: Product, plan: Thin | Staged) -> Run:
    operands, blocks = (product.a, product.b.transposed), tilings.count_tiles(plan, product) * plan.splits
    if isinstance(plan, Staged):
        along_k = ", ".join(str(abs(x.column_stride) <= abs(x.row_stride)).lower() for x in operands)
        multiply = kernel(card, STAGED, f"multiply_staged<{along_k}>")
    else:
        tile = f"{C_TYPES[product.itemsize]}, {plan.rows}, {plan.columns}"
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


def _tiled(card: Card, product: Product, plan: Tiled) -> Run:
    fast_float64 = str(card.has_fast_float64).lower()
    name = f"multiply_tiles<{plan.columns}, {tilings.a_layout(plan, product)}, {fast_float64}>"
    compile_ahead(card, (TILED, name))
    pack, multiply = kernel(card, PACK, "pack"), kernel(card, TILED, name)

    sizes, (a_warps, b_warps) = tilings.scratch(plan, product), tilings.warps_along(card, plan, product)
    (a_count, b_count), (m, n, k) = product.distinct, product.sizes
    a_blocks = a_count * plan.splits * ceil_div(m, plan.rows) * a_warps if sizes.a else 0
    b_blocks = b_count * plan.splits * round_up(n, plan.columns) // (PACK_WARPS // b_warps * PACK_WARP_COLUMNS)
    blocks, shared = min(tilings.count_tiles(plan, product) * plan.splits, card.sm_count), card.max_shared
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
    to_a, to_b, to_stats = accumulate(sizes[:-1])

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: float, beta: float) -> None:
        places = packed(scratch + to_a, scratch + to_b, scratch + to_stats)
        given = arguments(a, b, bias, c, alpha, beta) + fixed + places
        pack.enqueue(stream, pack_blocks, given)
        multiply.enqueue(stream, blocks, given, shared)

    return run
