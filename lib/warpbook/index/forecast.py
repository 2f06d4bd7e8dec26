"""Foretells from a sample of the data how fast and how exact each design would be, so that few need to be built.

It never looks at a clock, so the same data gives the same index. docs/internals/indexes.md derives the formulas.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from warpbook.index.plan import Design
from warpbook.index.recall import Truth, costs_of
from warpbook.ops.kmeans import sample_rows, steps_for
from warpbook.ops.knn import knn
from warpbook.runtime.arrays import Array, array_module, is_cupy, to_host
from warpbook.search.sources import gathered

QUERIES, NEIGHBOURS, BLURS = 500, 10, 16  # that are looked at, of each query, and of the queries' quantiles
ROWS_PER_CENTRE, ITERATIONS = 24, 3  # rough centres show enough
MOST_PROBES = 1024  # a neighbour that lies beyond counts as needing all lists
FACTORS = np.array([1, 1.2, 1.4, 1.6, 1.8, 2, 2.3, 2.6, 3, 3.3, 3.6, 4, 4.5, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64])
FEWER_LISTS = 0.45  # with 1/n as many lists, a query scans n to this power as many rows


class Prices(NamedTuple):
    """In nanoseconds for a query of a large batch. Only their ratios matter."""

    scanning: dict[str, float]  # a value
    shortlisting: float  # a value of a row
    fetching: float  # a byte from the host


GPU = Prices({"flat": 1.5e-6, "int8": 8e-6, "rabitq": 8e-6, "float16": 2e-5, "float32": 3e-5, "pq": 5e-5}, 0.005, 0.018)
CPU = Prices({"flat": 0.03, "float32": 0.3, "float16": 0.6, "int8": 0.6, "rabitq": 1.2, "pq": 1.2}, 5, 0)


@dataclass(frozen=True)
class Forecast:
    rows: int
    dim: int
    k: int
    prices: Prices
    allowed: float  # the share of the true neighbours that may be missed
    nlist: int
    probes: Array  # ascending: how many lists it takes to reach each of some true neighbours
    blurs: Array  # for some queries: what a code with an error of 1 adds to a score, over the spacing of the best
    _misses: dict[float, Array] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, x: Array, truth: Truth, nlist: int, recall: float) -> "Forecast":
        """The `truth` must be of the rows `x`."""
        probes, blurs = _survey(x, truth, nlist) if len(truth.queries) else (np.ones(1), np.zeros(1))
        prices = GPU if is_cupy(truth.queries) else CPU
        return cls(len(x), x.shape[1], truth.k, prices, 1 - recall, nlist, probes, blurs)

    def ranked(self, designs: list[Design]) -> list[Design]:
        """The fastest first. Those that seem unable to reach the recall come last, the most exact first."""

        def rank(design: Design) -> tuple[float, ...]:
            error = design.code_error(self.dim)
            return self._times(design, self._missed(error)).min(), design.error(self.dim), error

        return sorted(designs, key=rank)

    def refine(self, design: Design, recall_with: Callable[[float], float]) -> float:
        """The factor with which a design is fastest. Each one that is tried on its index corrects the forecast."""
        foretold, slight = self._missed(design.code_error(self.dim)), self.allowed / 50
        missed, found, longest, most = foretold, dict[int, float](), 0.0, 0.0
        while (best := self._fastest(design, missed)) not in found:
            if longest < 2 * FACTORS[best]:
                most = max(recall_with(longest := 4 * float(FACTORS[best])), 1e-9)
            found[best] = recall_with(float(FACTORS[best]))
            tried = sorted(found)
            measured = np.maximum(1 - np.array([found[place] for place in tried]) / most, 0)
            errors = np.log((measured + slight) / (foretold[tried] + slight))
            missed = (foretold + slight) * np.exp(np.interp(np.arange(len(FACTORS)), tried, errors)) - slight
        return float(FACTORS[best])

    def _fastest(self, design: Design, unlisted: Array) -> int:
        """Its place among the factors. If none reaches the recall, it is the first that loses little."""
        if np.isfinite((times := self._times(design, unlisted)).min()):
            return int(times.argmin())
        return int(np.append(unlisted[:-1] <= self.allowed / 10, True).argmax())

    def _missed(self, error: float) -> Array:
        if error not in self._misses:
            self._misses[error] = _missed(error * self.blurs, FACTORS)
        return self._misses[error]

    def _times(self, design: Design, unlisted: Array) -> Array:
        """With each factor, given what its shortlist lacks, or infinite where that cannot reach the recall."""
        scanning = self.prices.scanning[design.storage] * self.rows * self.dim
        if design.storage == "flat":
            return np.array([scanning])
        missed, refining, most = self._missed(design.error(self.dim))[:1], 0, self.allowed
        if design.on_host:
            missed = np.where(unlisted <= most, missed + np.maximum(unlisted, 0), np.inf)
            row = self.prices.shortlisting * self.dim + self.prices.fetching * design.host_bytes(1, self.dim)
            refining = FACTORS * self.k * row
        places = (np.clip(1 - most + missed, 0, 1) * (len(self.probes) - 1)).round().astype(int)
        shares = np.minimum(self.probes[places] / self.nlist * (self.nlist / design.nlist) ** FEWER_LISTS, 1)
        return np.where(missed < 0.9 * most, shares * scanning + refining, np.inf)


def _missed(blurs: Array, factors: Array) -> Array:
    """For each factor f, the share of the true k that is not among the best f × k by blurred scores."""

    def above(z: Array) -> Array:
        return np.vectorize(math.erfc)(z / 2**0.5) / 2

    blurs = np.maximum(blurs, 1e-9)[:, None]
    margins = np.log(factors) / blurs - blurs / 2
    return (above(margins) - factors * above(margins + blurs)).mean(axis=0)


def _survey(x: Array, truth: Truth, nlist: int) -> tuple[Array, Array]:
    """A forecast's `probes` and `blurs`."""
    assert truth.nearest is not None
    xp, metric, k, dim = array_module(truth.queries), truth.metric, truth.k, x.shape[1]
    some = slice(None, None, -(-len(truth.queries) // QUERIES))
    costs, numbers = costs_of(truth.nearest, metric)[some], to_host(truth.nearest[1])[some]
    first, each = truth.copies[some, None], np.arange(len(costs))[:, None]
    picked = first + np.linspace(0, truth.neighbours[some] - 1, min(k, NEIGHBOURS), axis=1).round().astype(int)

    def prepared(rows: Array) -> Array:
        rows = xp.ascontiguousarray(rows, np.float32)
        if metric != "cosine":
            return rows
        rows = rows / xp.maximum(abs(rows).max(axis=1, keepdims=True), np.float32(1e-38))
        return rows / xp.maximum(xp.linalg.norm(rows, axis=1, keepdims=True), np.float32(1))

    queries, spherical = prepared(truth.queries[some]), metric != "l2"
    training = prepared(gathered(xp, x, sample_rows(len(x), ROWS_PER_CENTRE * nlist, seed=1)))
    steps, neighbours = steps_for(queries), prepared(gathered(xp, x, numbers[each, picked].ravel()))
    centres = steps.train_centres(training, nlist, iterations=ITERATIONS, spherical=spherical)
    labels = steps.Centres(centres, spherical).nearest(neighbours).reshape(*picked.shape, 1)
    options: Any = {"metric": "inner_product" if spherical else "l2", "device": None if is_cupy(queries) else "cpu"}
    is_probed = to_host(labels) == to_host(knn(queries, centres, min(nlist, MOST_PROBES), **options)[1])[:, None]
    probes = np.where(is_probed.any(axis=2), is_probed.argmax(axis=2) + 1, nlist)

    # A score's error is that of the code, times the residual, along the direction in which the query looks.
    neighbours, origins = neighbours.reshape(*picked.shape, dim).astype(np.float64), centres[labels[..., 0]]
    origins = origins * (neighbours * origins).sum(axis=2, keepdims=True) if spherical else origins
    targets = queries[:, None] - origins * np.float64(metric != "inner_product")
    sizes = to_host((xp.linalg.norm(neighbours - origins, axis=2) * xp.linalg.norm(targets, axis=2)).mean(axis=1))
    last = np.isfinite(costs).sum(axis=1, keepdims=True) - 1
    growth = np.log((last - first + 0.5) / (picked[:, -1:] - first + 0.5))
    spacings = ((costs[each, last] - costs[each, picked[:, -1:]]) / np.maximum(growth, 1e-9))[:, 0]
    blurs = (1 if spherical else 2) * sizes / dim**0.5 / np.where(spacings > 0, spacings, np.inf)  # a tie is no miss
    return np.sort(probes, axis=None), np.quantile(blurs, (np.arange(BLURS) + 0.5) / BLURS)
