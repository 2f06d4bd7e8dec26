"""Fits the prices in warpbook/ops/gemm/costs.py. Run it on an H100 or H200 after changing a GEMM kernel:

python scripts/fit_gemm_costs.py measure times.jsonl     # on the GPU; adds to the file
WARPBOOK_ARCH=80 python scripts/fit_gemm_costs.py measure times.jsonl --shapes 60     # likewise with 86 and 75
python scripts/fit_gemm_costs.py fit times.jsonl         # anywhere; prints the prices, and how well they choose
"""

import json
import math
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import typer

from warpbook.bench.harness.timing import DeviceTimer
from warpbook.ops.gemm import costs, gpu
from warpbook.ops.gemm.batches import View, product_of_views
from warpbook.ops.gemm.geometry import Product
from warpbook.ops.gemm.plan import candidates
from warpbook.ops.gemm.tilings import Thin, Tiled, Wide
from warpbook.runtime.cards import GENERATIONS
from warpbook.runtime.devices import Card, choose_card
from warpbook.runtime.lazy import cp

H100 = Card(0, "NVIDIA H100", 90, 90, 132, 227 << 10, 50 << 20, 80 << 30)
MOST_VALUES = 1 << 27  # in one array
MOST_FLOPS = 1.5e11  # beyond that, time is in proportion to work
PLANS_OF_A_KIND = 3
CUBLAS_QUANTILE = 0.25  # its formula should lie above only this share of its times
# Random shapes are too small to show these: cuBLAS's rate at 4096 cubed, and its least time for 100,000 tiny matrices.
KEPT = {"blas_work": 19.4, "blas_matrix": 0.1}

Plan = Tiled | Wide | Thin | None
KINDS = {kind.__name__: kind for kind in (Tiled, Wide, Thin)}
app = typer.Typer(help=__doc__)


class Case(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    transpose_a: bool
    transpose_b: bool

    def product(self) -> Product:
        def view(rows: int, columns: int, transposed: bool) -> View:
            return View((self.batch, rows, columns), (rows * columns, *((1, rows) if transposed else (columns, 1))))

        a, b = view(self.m, self.k, self.transpose_a), view(self.k, self.n, self.transpose_b)
        return product_of_views(a, b, None, view(self.m, self.n, False), np.dtype("float32"))


def random_cases(seed: int) -> Iterator[Case]:
    """Sizes spread evenly over their logarithms, most of them multiples of 4 as real ones are. A third are batches."""
    rng = random.Random(seed)
    while True:
        batch = round(2 ** rng.uniform(2, 14)) if rng.random() < 1 / 3 else 1
        step = rng.choice([1, 4, 4, 32, 32])
        m, n, k = (math.ceil(2 ** rng.uniform(low, 10 if batch > 1 else 16) / step) * step for low in (4, 0, 3))
        m, n = rng.sample([m, n], 2)
        if 1 << 16 <= batch * max(m * k, k * n, m * n) <= MOST_VALUES and 2 * batch * m * n * k <= MOST_FLOPS:
            yield Case(batch, m, n, k, rng.random() < 0.5, rng.random() < 0.5)


def layer_cases(seed: int) -> Iterator[Case]:
    """A dense layer's products: forwards, backwards, and for its weights."""
    rng = random.Random(seed)
    while True:
        inputs, outputs, rows = (128 * round(2 ** rng.uniform(*bits)) for bits in ((1, 5), (1, 5), (3, 9)))
        if 2 * inputs * outputs * rows <= MOST_FLOPS:
            yield Case(1, rows, outputs, inputs, False, rng.random() < 0.5)
            yield Case(1, outputs, inputs, rows, True, False)


def cases(count: int, seed: int) -> list[Case]:
    return [*islice(random_cases(seed), count - count // 4), *islice(layer_cases(seed), count // 4)]


def plans_to_time(card: Card, case: Case) -> list[Plan]:
    """cuBLAS, and the most promising of each kind of ours: prices matter only where a choice is close."""
    product = case.product()
    times = {plan: costs.native(card, product, plan).best for plan in candidates(card, product)}
    if card.arch != 90:  # only the tiles have portable paths of their own, and each form of them has a price
        tiles = sorted((plan for plan in times if not isinstance(plan, Thin)), key=times.__getitem__, reverse=True)
        tiles[:0] = [plan.fallback for plan in tiles if isinstance(plan, Tiled)]  # Turing's is never a candidate
        return list({(type(plan), getattr(plan, "packs_a", None)): plan for plan in tiles}.values())
    close = sorted((plan for plan in times if times[plan] < 3 * min(times.values())), key=times.__getitem__)
    kinds = ([plan for plan in close if isinstance(plan, kind)] for kind in KINDS.values())
    return [None, *(plan for kind in kinds for plan in kind[:PLANS_OF_A_KIND])]


def calls(card: Card, count: int, seed: int) -> Iterator[tuple[Case, Plan, Callable[[], None]]]:
    """Each has run once, so it is compiled."""
    even, uneven = cp.random.default_rng(0).standard_normal((2, 2, MOST_VALUES), dtype="float32")
    c = even[0].copy()
    uneven *= cp.exp(0.75 * c)  # long tails take the slower chain and a second packing
    for number, case in enumerate(cases(count, seed)):
        a, b = even if number // 2 % 2 else uneven
        for plan in plans_to_time(card, case):
            call = partial(gpu.launcher(card, case.product(), plan).launch, a, b, None, c, scalars=(1.0, 0.0))
            call()
            yield case, plan, call


def timed(timer: DeviceTimer, card: Card, case: Case, plan: Plan, call: Callable[[], None]) -> str:
    time = statistics.median(timer.cold_us(call, 1, enqueue_us=40) for _ in range(3))
    row = {"case": case, "kind": type(plan).__name__, "plan": plan, "us": round(time, 2)}
    return json.dumps(row | {"card": card.name, "path": costs.path_of(card)})


@app.command()
def measure(file: Path, shapes: int = 500, seed: int = 0) -> None:
    card = choose_card("cuda")
    assert card is not None
    timer = DeviceTimer(cp, card)
    with file.open("a") as lines:
        for call in calls(card, shapes, seed):
            print(timed(timer, card, *call), file=lines, flush=True)


class Timings:
    """The rows of one path."""

    def __init__(self, rows: list[dict[str, Any]], path: int) -> None:
        rows, held = [row for row in rows if row["path"] == path], GENERATIONS[path]
        card = cache(lambda name: replace(H100, name=name, arch=held.arch, max_shared=held.max_shared))
        self.cards, self.products = [card(row["card"]) for row in rows], [Case(*row["case"]).product() for row in rows]
        self.plans: list[Plan] = [row["plan"] and KINDS[row["kind"]](*row["plan"]) for row in rows]
        self.times, self.is_cublas = np.array([row["us"] for row in rows]), np.array([not x for x in self.plans], bool)

    def estimates(self, prices: costs.Prices) -> np.ndarray:
        return np.array(
            [
                costs.native(card, x, plan, prices).best if plan else costs.cublas_at_best(card, x, prices)
                for card, x, plan in zip(self.cards, self.products, self.plans, strict=True)
            ]
        )

    def fitted(self, start: Any, prices_from: Callable[[Any], costs.Prices]) -> Any:
        """The numbers of the named tuple `start` that explain the times best, to three digits."""

        def errors(logarithms: np.ndarray) -> np.ndarray:
            return np.log(self.estimates(prices_from(start._make(np.exp(logarithms).tolist()))) / self.times)

        best = _least_relative_error(errors, np.log(start), self.is_cublas)
        return start._make(float(f"{x:.3g}") for x in np.exp(best))


@app.command()
def fit(file: Path) -> None:
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    hopper = Timings(rows, 90)
    prices = hopper.fitted(costs.PRICES, lambda prices: prices._replace(**KEPT))._replace(**KEPT)
    for name, price in prices._asdict().items():
        print(f"    {name}: float = {price}")
    for title, each in (("before", costs.PRICES), ("after", prices)):
        print(title, _report(hopper.products, hopper.times, hopper.estimates(each), hopper.is_cublas))

    def with_factors(path: int, factors: costs.Portable) -> costs.Prices:
        costs.PATHS[path] = factors
        return prices

    for path in sorted({row["path"] for row in rows} - {90}):
        print(f"{path}: {Timings(rows, path).fitted(costs.PATHS[path], partial(with_factors, path))}")


def _least_relative_error(
    errors: Callable[[np.ndarray], np.ndarray], start: np.ndarray, is_cublas: np.ndarray
) -> np.ndarray:
    """Damped Gauss-Newton steps on the prices' logarithms, weighted so that an outlier pulls no harder than others."""
    x, identity = start, np.eye(len(start))
    for _ in range(10):
        error = errors(x)
        slopes = np.stack([(errors(x + 1e-4 * step) - error) / 1e-4 for step in identity], axis=1)
        lean = np.where(is_cublas, np.where(error > 0, 1 - CUBLAS_QUANTILE, CUBLAS_QUANTILE), 0.5)
        weighted = slopes.T * lean / np.maximum(abs(error), 0.03)
        x = x - np.clip(np.linalg.solve(weighted @ slopes + identity, weighted @ error), -0.5, 0.5)
    return x


def _report(products: list[Product], times: np.ndarray, estimates: np.ndarray, is_cublas: np.ndarray) -> str:
    regrets, speedups = [], []
    for product in set(products):
        own = np.array([x == product for x in products])
        chosen = times[own][estimates[own].argmin()]
        regrets.append(chosen / times[own].min())
        speedups.append(times[own & is_cublas].min() / chosen)
    return (
        f"median error {np.median(abs(estimates / times - 1)[~is_cublas]):.1%}; the choice takes "
        f"{statistics.geometric_mean(regrets):.3f} of the best plan's time, and {max(regrets):.2f} at worst; "
        f"over cuBLAS {statistics.geometric_mean(speedups):.2f}, and {min(speedups):.2f} at worst"
    )


if __name__ == "__main__":
    app()
