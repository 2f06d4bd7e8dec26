"""A tiled product in Triton, with each float32 split into two TF32 values. Importing this needs Triton."""

from time import perf_counter
from typing import Any

import torch
import triton
import triton.language as tl
import triton.testing

GROUP = tl.constexpr(8)  # rows of tiles that run together, and so share B in the L2
# A tile's rows, columns and depth, its warps, and the stages of its pipeline.
TILES = [(128, 128, 64, 8, 3), (128, 128, 32, 8, 3), (128, 64, 32, 4, 3), (64, 64, 32, 4, 4), (64, 16, 64, 4, 4)]
CONFIGS = [triton.Config({"ROWS": m, "COLUMNS": n, "DEPTH": k}, warps, stages) for m, n, k, warps, stages in TILES]


def _worth_trying(configs: list[Any], given: dict[str, Any], **_: Any) -> list[Any]:
    """Small tiles only pay where large ones would be partly empty, or too few to fill the card."""
    is_large = min(given["m"], given["n"]) >= 512 and given["batch"] * given["m"] * given["n"] >= 2**23
    return configs[:3] if is_large else configs


_KEY = ["m", "n", "k", "batch", "a_k", "b_k"]


@triton.autotune(CONFIGS, _KEY, {"early_config_prune": _worth_trying}, do_bench=lambda *a, **k: _briefly(*a, **k))
@triton.heuristics({"WHOLE": lambda given: given["k"] % given["DEPTH"] == 0})
@triton.jit
def _product(  # type: ignore[no-untyped-def]
    a, b, c, bias, batch, m, n, k, a_batch, a_m, a_k, b_batch, b_n, b_k,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    which, tile = (tl.program_id(0) // (down * across)).to(tl.int64), tl.program_id(0) % (down * across)
    first = tile // (GROUP * across) * GROUP
    height, place = tl.minimum(down - first, GROUP), tile % (GROUP * across)
    rows = ((first + place % height) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (place // height * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    steps = tl.arange(0, DEPTH)
    # Rows and columns beyond the edge wrap around, and are not stored.
    a += which * a_batch + (rows % m).to(tl.int64) * a_m + steps[None, :] * a_k
    b += which * b_batch + (columns % n).to(tl.int64) * b_n + steps[:, None] * b_k
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, k, DEPTH):
        if WHOLE:
            left, right = tl.load(a), tl.load(b)
        else:
            left, right = tl.load(a, steps[None, :] < k - done, 0.0), tl.load(b, steps[:, None] < k - done, 0.0)
        total = tl.dot(left, right, total, input_precision="tf32x3")
        a += DEPTH * a_k
        b += DEPTH * b_k
    if bias is not None:
        total += tl.load(bias + columns, columns < n)
    tl.store(c + (which * m + rows) * n + columns, total, (rows < m) & (columns < n))


def _briefly(call: Any, quantiles: Any) -> Any:
    """Milliseconds. Triton's own timer makes at least eight calls, which a long product does not need."""
    for _ in range(2):
        start = perf_counter()
        call()
        torch.cuda.synchronize()
    if (milliseconds := 1e3 * (perf_counter() - start)) > 2:
        return [milliseconds] * len(quantiles)
    return triton.testing.do_bench(call, warmup=0, rep=2, quantiles=quantiles)


def product(a: Any, b: Any, bias: Any = None) -> Any:
    """`a @ b + bias` for float32 tensors: two matrices, or two batches of one shape, and a bias for each column."""
    (m, k), n, shape = a.shape[-2:], b.shape[-1], a.shape[:-2]
    a, b = a.reshape(-1, m, k), b.mT.reshape(-1, n, k)
    # Tensor cores read TF32 only along k. A copy pays once each of its values is used by several tiles.
    a, b = (x.contiguous() if x.stride(2) != 1 and uses >= 512 else x for x, uses in ((a, n), (b, m)))
    c = a.new_empty(*shape, m, n)

    def tiles(chosen: dict[str, int]) -> tuple[int]:
        return (len(a) * triton.cdiv(m, chosen["ROWS"]) * triton.cdiv(n, chosen["COLUMNS"]),)

    _product[tiles](a, b, c, bias, len(a), m, n, k, *a.stride(), *b.stride())
    return c
