"""Which kernel multiplies a shape, and how: a fixed rule on the shape and the card."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import TypeVar

import numpy as np

from warpbook.ops.gemm import costs, tilings
from warpbook.ops.gemm.batches import Offsets, Shape, View, pieces, product_of_views, result_shape
from warpbook.ops.gemm.complex import AsReal, as_real, copies, real_product
from warpbook.ops.gemm.cublas import can_multiply
from warpbook.ops.gemm.geometry import Product
from warpbook.ops.gemm.tilings import Staged, Thin, Tiled, Tiling, Wide, as_seen, count_tasks, count_tiles
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_K, TILE_ROWS, ceil_div, round_up

Plan = Tiling | AsReal | None  # None is cuBLAS
AnyTiling = TypeVar("AnyTiling", Tiled, Wide, Thin, Staged)

# Nothing larger fits in registers. For one that does not, ptxas falls back to 32, too few for the float64 mma.
THIN_TILINGS = [Thin(16, 8, 2, 2), Thin(16, 8, 8, 2), Thin(16, 8, 16, 4), Thin(32, 8, 8, 2)]
THIN_TILINGS += [Thin(16, 16, 8, 2), Thin(32, 16, 8, 4), Thin(32, 32, 4, 2), Thin(32, 32, 8, 2)]
THIN_TILINGS += [Thin(16, 8, 1, 1), Thin(16, 16, 1, 2), Thin(32, 32, 1, 1)]
MAX_SCRATCH = 1_900_000_000  # both operands of a product of 14,000 cubed, where packing again costs next to nothing
MAX_TASKS = 2**31 - 1  # a grid's blocks
MAX_AXES = 3  # in problem.cuh's Shape
SPLIT_AS_K = 250  # storing and adding a partial product takes about as long as so many more values of k
# The most that a plan may take on hard values, over cuBLAS's time. Both are estimates, hence the tenth to spare.
WORST_OVER_CUBLAS = {"auto": 1.5, "steady": 0.9}
LONGEST_SPLIT = 2**22  # up to here, what a compensated sum itself rounds away stays within the error bound


def choose(card: Card, product: Product, route: str) -> Plan:
    may_hand_over = route in ("auto", "steady") and can_multiply(product)
    if route == "cublas" or (may_hand_over and product.dtype.char in "dD"):
        return None
    if may_hand_over:
        return _sooner_than_cublas(card, product, route)[0]
    if product.is_complex:
        return as_real(product)
    m, n, k = product.sizes
    tiles = count_tiles(Staged(), product)
    if product.dtype.char == "d" and min(m, n) > Staged().rows // 2 and tiles >= card.sm_count // 2:
        return with_splits(Staged(), k, min(2 * card.sm_count // tiles, k // 2048))  # whole pieces of float64.cuh's sum
    return min(candidates(card, product), key=lambda plan: costs.native(card, product, plan).expected)


def _sooner_than_cublas(card: Card, product: Product, route: str) -> tuple[Plan, float]:
    """The quickest plan that is not too slow on hard values, and the microseconds that it saves."""
    limit, slack = costs.cublas_at_best(card, product), costs.margin(card)
    allowance = (WORST_OVER_CUBLAS[route] - 1) * limit if slack == 1 else 0  # only measured prices can be so bold
    if product.is_complex:
        plan = as_real(product)
        seen = product.transposed if plan.swapped else product
        real, scratch = real_product(seen), copies(seen)
        time = costs.native(card, real, min(candidates(card, real), key=lambda x: costs.native(card, real, x).expected))
        limit -= costs.copying(card, 1e-6 * sum(scratch), sum(map(bool, scratch)) + bool(product.bias))
        times: dict[Plan, costs.Estimate] = {plan: time}
    else:
        times = {plan: costs.native(card, product, plan) for plan in candidates(card, product)}
    savings = {plan: limit - slack * time.expected for plan, time in times.items() if time.worst <= limit + allowance}
    return max([(None, 0.0), *savings.items()], key=lambda pair: pair[1])


@lru_cache(maxsize=4096)
def microseconds_saved(
    card: Card, a_shape: Shape, a_strides: Shape, b_shape: Shape, b_strides: Shape, dtype: str = "float32"
) -> float:
    """How much sooner than cuBLAS the card finishes a product by the route "steady", or 0 if that is cuBLAS.

    Strides count elements, and the result is contiguous. The estimate errs on the low side.
    """
    shape = result_shape(a_shape, b_shape)
    if 0 in shape or 0 in a_shape:
        return 0
    result = View(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
    product = product_of_views(View(a_shape, a_strides), View(b_shape, b_strides), None, result, np.dtype(dtype))
    return _sooner_than_cublas(card, product, "steady")[1]


def describe(plan: Plan, product: Product) -> tuple[str, str]:
    """The route's name, and its tiling for a repr."""
    if plan is None:
        return "cublas", ""
    if isinstance(plan, AsReal):
        return "complex", ""
    tile = f"{plan.rows}x{plan.columns}"
    if isinstance(plan, Wide):
        route = "wide tiles"
    elif isinstance(plan, Tiled):
        route, tile = "split-k" if plan.splits > 1 else "tiles", f"{tile}x{TILE_K}"
    else:
        route = "float64 tiles" if isinstance(plan, Staged) else "vector" if min(product.sizes[:2]) <= 8 else "thin"
    return route, f"tile={tile}, splits={plan.splits}, "


def candidates(card: Card, product: Product) -> list[Tiled | Wide | Thin]:
    m, n, k = product.sizes
    plans: list[Tiled | Wide | Thin] = [*_thin_plans(card, product)]
    if product.dtype.char == "f" and min(m, n, k) > 16:  # or else most of a tile would be padding
        plans += [*_tiled_plans(card, product, False), *_tiled_plans(card, product, True)]
    return list(dict.fromkeys(plans))


def _thin_plans(card: Card, product: Product) -> Iterator[Thin]:
    """Each tiling whole, and with k split until every multiprocessor has one, two or four blocks."""
    k, seen = product.a.columns, as_seen(THIN_TILINGS[0], product)
    for plan in THIN_TILINGS:
        tiles = count_tiles(plan, seen)
        for blocks in (0, 1, 2, 4) if plan.warps > 1 else (0,):
            yield with_splits(plan, k, min(blocks * card.sm_count // tiles, k // (TILE_K * plan.warps)))


def _tiled_plans(card: Card, product: Product, swapped: bool) -> Iterator[Tiled | Wide]:
    """Likewise, up to three waves. Operands are packed only if those of one tile would fit in the scratch limit."""
    seen = product.transposed if swapped else product
    _, n, k = seen.sizes
    can_pack = ceil_div(k, TILE_K) * tilings.stage_bytes(TILE_ROWS, True) <= _scratch_limit(card) // 2
    can_read_a = tilings.layout(seen.a, 4) != "STRIDED"
    # Only Hopper can hand the loaders' registers to the consumers, and 128 columns need them.
    for columns in (32, 64) if n <= 32 else (64, 128) if n > 64 and card.arch == 90 else (64,):
        tiles = count_tiles(Tiled(columns, True, swapped), seen)
        filling = (half_waves * card.sm_count // 2 // tiles for half_waves in (0, 1, 2, 4, 6))
        for splits in {min(splits, k // TILE_K) for splits in (*filling, _evenest_splits(card, tiles, k))}:
            if card.arch >= 80:
                yield with_splits(Wide(columns, swapped), k, splits)
            for packs_a in () if not can_pack else (False, True) if can_read_a else (True,):
                yield with_splits(Tiled(columns, packs_a, swapped), k, splits)


def _evenest_splits(card: Card, tiles: int, k: int) -> int:
    """As many as leave the least of the last wave idle, for what each one costs."""
    return min(range(1, 13), key=lambda splits: ceil_div(tiles * splits, card.sm_count) * (k / splits + SPLIT_AS_K))


def with_splits(plan: AnyTiling, k: int, splits: int) -> AnyTiling:
    k_per_split = round_up(ceil_div(k, max(splits, ceil_div(k, LONGEST_SPLIT))), TILE_K)
    return plan._replace(k_per_split=k_per_split, splits=ceil_div(k, k_per_split))


def launches(card: Card, product: Product, plan: Tiling | AsReal) -> list[tuple[Product, Offsets]]:
    """The product, as the plan sees it, in as few pieces as the limits on scratch and on a launch allow."""

    def fits(piece: Product) -> bool:
        if isinstance(plan, AsReal):
            return sum(copies(piece)) <= _scratch_limit(card)
        return count_tasks(plan, piece) <= MAX_TASKS and sum(tilings.scratch(plan, piece)) <= _scratch_limit(card)

    return list(pieces(product.transposed if swaps(plan, product) else product, MAX_AXES, fits))


def swaps(plan: Tiling | AsReal, product: Product) -> bool:
    return plan.swapped if isinstance(plan, AsReal) else tilings.swaps(plan, product)


def scratch_bytes(card: Card, product: Product, plan: Plan) -> int:
    def of(piece: Product) -> int:
        if not isinstance(plan, AsReal):
            return sum(tilings.scratch(plan, piece)) if plan else 0
        real = real_product(piece)
        return sum(copies(piece)) + scratch_bytes(card, real, choose(card, real, "native"))

    return 0 if plan is None else max(map(of, {piece for piece, _ in launches(card, product, plan)}))


def _scratch_limit(card: Card) -> int:
    return min(MAX_SCRATCH, card.memory_bytes // 8)
