"""Which kernel multiplies a shape, and how: a fixed rule on the shape and the card."""

from typing import TypeVar

from warpbook.ops.gemm import costs
from warpbook.ops.gemm.cublas import can_read
from warpbook.ops.gemm.geometry import Product
from warpbook.ops.gemm.tilings import SPAN, Direct, Staged, Thin, Tiled, count_tiles, long_side_down, rows_contiguous
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_K, TILE_ROWS, ceil_div, round_up

Plan = Tiled | Direct | None  # None is cuBLAS
DirectPlan = TypeVar("DirectPlan", Thin, Staged)

# Nothing larger fits in registers. For one that does not, ptxas falls back to 32, too few for the float64 mma.
THIN_TILINGS = [Thin(16, 8, 2, 2), Thin(16, 8, 8, 2), Thin(16, 8, 16, 4), Thin(32, 8, 8, 2)]
THIN_TILINGS += [Thin(16, 16, 8, 2), Thin(32, 16, 8, 4), Thin(32, 32, 4, 2), Thin(32, 32, 8, 2)]
LONGEST_CHAIN = 16  # float32 additions in a row, of spans or of panels, that the error bound has room for
MAX_SCRATCH = 1_900_000_000


def choose(card: Card, product: Product, route: str) -> Plan:
    may_hand_over = route == "auto" and all(map(can_read, product[:3]))
    # Without fast float16, three products in it cannot beat one in float32.
    if route == "cublas" or (may_hand_over and (product.itemsize == 8 or not card.has_fast_float16)):
        return None
    upright = long_side_down(product)
    m, n, k = upright.sizes
    tiles = count_tiles(Staged(), m, n)
    if product.itemsize == 8 and n > 64 and tiles >= card.sm_count // 2:
        return split_direct(Staged(), k, min(2 * card.sm_count // tiles, k // 2048))
    times: dict[Plan, float] = {plan: costs.thin(card, upright, plan) for plan in thin_plans(card, m, n, k)}
    if product.itemsize == 4 and k > 32 and n > 16:  # a shorter sum could not hide the split's own error
        flat = rows_contiguous(product)
        times |= {plan: costs.tiled(card, flat, plan) for plan in tiled_plans(card, *flat.sizes)}
    if may_hand_over:
        times[None] = costs.cublas_at_best(product)
    return min(times, key=times.__getitem__)


def describe(plan: Plan, product: Product) -> tuple[str, str]:
    """The route's name, and its tiling for a repr."""
    if plan is None:
        return "cublas", ""
    if isinstance(plan, Tiled):
        route, tile = "split-k" if plan.splits > 1 else "tiles", f"{TILE_ROWS}x{TILE_ROWS}x{TILE_K}"
    else:
        route = "float64 tiles" if isinstance(plan, Staged) else "vector" if min(product.sizes[:2]) <= 8 else "thin"
        tile = f"{plan.rows}x{plan.columns}"
    return route, f"tile={tile}, splits={plan.splits}, "


def thin_plans(card: Card, m: int, n: int, k: int) -> list[Thin]:
    """Each tiling whole, and with k split until every multiprocessor has one, two or four blocks."""
    return [
        split_direct(plan, k, min(blocks * card.sm_count // count_tiles(plan, m, n), k // (TILE_K * plan.warps)))
        for plan in THIN_TILINGS
        for blocks in (0, 1, 2, 4)
    ]


def split_direct(plan: DirectPlan, k: int, splits: int) -> DirectPlan:
    k_per_split = round_up(ceil_div(k, max(splits, ceil_div(k, 2**29))), TILE_K)  # a share counts in 32 bits
    return plan._replace(k_per_split=k_per_split, splits=ceil_div(k, k_per_split))


def tiled_plans(card: Card, m: int, n: int, k: int) -> list[Tiled]:
    """Likewise. There are none if k is so long that even one tile's operands would not fit in the scratch limit."""
    longest, tiles, plans = LONGEST_CHAIN * SPAN, ceil_div(m, TILE_ROWS) * ceil_div(n, TILE_ROWS), []
    for half_waves in (0, 1, 2, 4, 6):
        splits = max(min(half_waves * card.sm_count // 2 // tiles, k // TILE_K), ceil_div(k, LONGEST_CHAIN * longest))
        k_per_split = round_up(ceil_div(k, splits * ceil_div(k, splits * longest)), TILE_K)
        if plan := _in_panels(card, Tiled(m, n, k_per_split, min(splits, ceil_div(k, k_per_split)))):
            plans.append(plan)
    return plans


def _in_panels(card: Card, plan: Tiled) -> Tiled | None:
    while sum(plan.scratch) > min(MAX_SCRATCH, card.memory_bytes // 8):
        m, n = plan[:2]
        if max(m, n) <= TILE_ROWS:
            return None
        plan = Tiled(*((round_up(m // 2, TILE_ROWS), n) if m > n else (m, round_up(n // 2, TILE_ROWS))), *plan[2:])
    return plan
