"""Measures recall by distance: a result is right if it is truly no farther than the true k-th neighbour.

So neither ties nor repeated ids can mislead it. A *cost* is a distance or a negated similarity, on the host, and
infinite for a missing result.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from warpbook.ops.kmeans import sample_rows
from warpbook.ops.knn import knn, rerank
from warpbook.runtime.arrays import Array, array_module, to_host
from warpbook.search.vectors import Found

SAMPLED_QUERIES = 3000  # a query's recall scatters by about 0.15, so their mean is good to 0.003
SAMPLED_RESULTS = 300_000  # with a large k it scatters less, and fewer queries will do
MOST_K = 10_000
MOST_COPIES = 2000  # of a sampled row. One with more is not used as a query.
ROUNDING = 1e-6  # costs that differ by this share are equal

SearchCall: TypeAlias = Callable[[Array, int], Found]  # from queries and k


def require_measurable(k: int) -> None:
    if k > MOST_K:
        raise ValueError(f"k is {k:,}; recall is measured for at most {MOST_K:,} neighbours")


def query_rows(rows: int, k: int = 1) -> Array:
    """The rows that serve as queries. A larger k takes some of the same."""
    return sample_rows(rows, SAMPLED_QUERIES, seed=0)[:: max(1, min(SAMPLED_QUERIES * k // SAMPLED_RESULTS, 15))]


def costs_of(found: Found, metric: str) -> Array:
    distances = to_host(found[0]).astype(np.float64)
    return np.where(to_host(found[1]) == -1, np.inf, distances if metric == "l2" else -distances)


@dataclass(frozen=True)
class Truth:
    """Queries, and what is needed to judge their results.

    A query that is a stored row stands for a fresh one, so neither that row nor its copies count as its neighbours.
    """

    queries: Array  # on the index's device
    k: int
    metric: str
    own_costs: Array | None  # (queries, 2) if they are stored rows: the range of a copy's cost
    copies: Array  # how many each query has
    neighbours: Array  # how many each has, up to k
    limits: Array  # the cost of the last of those
    true_costs: Callable[["Truth", Found], Array]  # or anything above the limit, where they are
    errors: Callable[["Truth", Array], Array] | None = None  # of the costs, where those are only estimated
    nearest: Found | None = None  # if it is of rows: each query's, well beyond k

    @classmethod
    def of_search(
        cls,
        exact: SearchCall,
        queries: Array,
        k: int,
        metric: str,
        *,
        stored_rows: bool,
        rounding: Callable[[Array], tuple[Array, Array] | None] | None = None,
    ) -> "Truth":
        """For an index whose distances are true, or true but for the codec's `rounding` of the rows with some ids."""
        own = _own_costs(queries, metric, as_given=False) if stored_rows else None
        truth, found = cls._settled(exact, queries, k, metric, own)
        if rounding is None or not len(truth.queries) or (rounded := rounding(found[1].ravel())) is None:
            return truth
        variances, factors = rounded[0], np.median(rounded[1].reshape(found[1].shape), axis=1, keepdims=True)
        truth = replace(truth, errors=lambda truth, costs: _rounding_errors(truth, costs, variances, factors))
        return truth._with_limits(found)

    @classmethod
    def of_rows(cls, x: Array, queries: Array, k: int, metric: str, device: str, *, stored_rows: bool) -> "Truth":
        """For results that are row numbers of `x`, which may lie on the host."""
        return cls.of_originals(
            lambda q, k: knn(q, x, k, metric, device=device),
            lambda q, rows: rerank(q, x, rows, 1, metric, device=device),
            len(x),
            queries,
            k,
            metric,
            stored_rows=stored_rows,
        )

    @classmethod
    def of_originals(
        cls,
        exact: SearchCall,
        measure: Callable[[Array, Array], Found],
        count: int,
        queries: Array,
        k: int,
        metric: str,
        *,
        stored_rows: bool,
    ) -> "Truth":
        """Likewise for `count` rows that lie anywhere. `measure` takes queries, and a column with a row for each."""
        own = _own_costs(queries, metric, as_given=True) if stored_rows else None
        truth, found = cls._settled(exact, queries, k, metric, own)
        offsets, known = (count + 1) * np.arange(len(found[1]))[:, None], costs_of(found, metric)
        order = np.argsort(pairs := (to_host(found[1]) + offsets).ravel())
        pairs, ends_in_tie = pairs[order], known[:, -1:] <= _just_above(truth.limits)

        def true_costs(truth: Truth, found: Found) -> Array:
            rows = to_host(found[1])
            places = pairs[:-1].searchsorted(rows + offsets)
            is_known = pairs[places] == rows + offsets
            costs = np.where(is_known, known.ravel()[order[places]], np.inf)
            query, place = np.nonzero(~is_known & ends_in_tie & (rows >= 0))  # a tie may go on beyond the known rows
            if len(query):
                asked = truth.queries[array_module(truth.queries).asarray(query)]
                costs[query, place] = costs_of(measure(asked, rows[query, place, None]), metric)[:, 0]
            return costs

        return replace(truth, true_costs=true_costs, nearest=found)

    @classmethod
    def _settled(
        cls, exact: SearchCall, queries: Array, k: int, metric: str, own: Array | None
    ) -> tuple["Truth", Found]:
        """With exact results that reach well beyond k. They must have room for the most copies that any query
        has, so the twentieth with the most are left out."""
        width, none = 2 * k + 8, np.zeros(len(queries), np.int64)
        truth = cls(queries, k, metric, own, none, none, none, lambda truth, found: costs_of(found, truth.metric))
        while True:
            costs = costs_of(found := exact(queries, width), metric)
            copies = truth._are_copies(costs).sum(axis=1)
            if (most := np.quantile(copies, 0.95, method="higher")) + k + 4 <= width or width > MOST_COPIES + 2 * k:
                break
            width *= 4
        kept = np.flatnonzero((copies <= min(most, width - k)) & (np.isfinite(costs).sum(axis=1) > copies))
        on_device = array_module(queries).asarray(kept)
        own, found = None if own is None else own[kept], (found[0][on_device], found[1][on_device])
        return replace(truth, queries=queries[on_device], own_costs=own, copies=copies[kept])._with_limits(found), found

    def _with_limits(self, exact: Found) -> "Truth":
        costs = np.sort(self._judged(exact)[0], axis=1)[:, : self.k]
        neighbours = np.isfinite(costs).sum(axis=1)
        return replace(self, neighbours=neighbours, limits=np.take_along_axis(costs, neighbours[:, None] - 1, axis=1))

    def _are_copies(self, costs: Array) -> Array:
        own = self.own_costs
        return np.zeros(costs.shape, bool) if own is None else (own[:, :1] <= costs) & (costs <= own[:, 1:])

    def _judged(self, found: Found) -> tuple[Array, Array]:
        """The true costs, infinite for a query's copies, and which those are."""
        costs = self.true_costs(self, found)
        are_copies = self._are_copies(costs)
        costs = costs if self.errors is None else costs + self.errors(self, costs)
        return np.where(are_copies, np.inf, costs), are_copies

    def recalls(self, search: SearchCall) -> Array:
        """Each query's. Those with about as many copies are searched together, with room for them."""
        room = np.minimum(np.exp2(np.ceil(np.log2(np.maximum(self.copies, 1)))), self.copies.max()).astype(np.int64)
        if (room == room[0]).all():
            found = search(self.queries, self.k + int(room[0]))
        else:
            xp, shape = array_module(self.queries), (len(room), self.k + int(room.max()))
            found = xp.zeros(shape, np.float32), xp.full(shape, -1, np.int64)
            for own in np.unique(room).tolist():
                some = xp.asarray(np.flatnonzero(room == own))
                found[0][some, : self.k + own], found[1][some, : self.k + own] = search(
                    self.queries[some], self.k + own
                )
        costs, are_copies = self._judged(found)
        right = (costs <= _just_above(self.limits)) & ((~are_copies).cumsum(axis=1) <= self.k)
        return np.minimum(right.sum(axis=1) / self.neighbours, 1)


def assured(recalls: Array, k: int, aim: float) -> float:
    """What fresh queries can count on: the mean less two standard errors, and more of those for few queries."""
    scatter = max(float(recalls.std()), (aim * (1 - aim) / k) ** 0.5)  # a few queries may be all right by luck
    return float(recalls.mean() - (2 + 5 / len(recalls) ** 0.5) * scatter / len(recalls) ** 0.5)


def _just_above(costs: Array) -> Array:
    return costs + ROUNDING * np.abs(costs)


def _own_costs(rows: Array, metric: str, *, as_given: bool) -> Array:
    """A cosine index scales the query to unit length, and takes a rounded row as it is."""
    squares = np.square(to_host(rows), dtype=np.float64).sum(axis=1, keepdims=True)
    if metric == "l2":
        return squares * [0, ROUNDING**2]
    own = squares if metric == "inner_product" else squares > 0 if as_given else np.sqrt(squares)
    return own * [-1 - ROUNDING, -1 + ROUNDING]


def _rounding_errors(truth: Truth, costs: Array, variances: Array, factors: Array) -> Array:
    """Random errors of the rounding's size, which change about as many neighbours as the rounding did.

    They follow from a cost's bits, so a row gets the same one in every search, and so do its copies.
    """
    finite = np.where(np.isfinite(costs), costs, 0)
    if truth.metric == "l2":
        variance = 4 * finite * variances.mean()
    else:
        squares = np.square(to_host(truth.queries), dtype=np.float64)
        lengths = squares.sum(axis=1, keepdims=True) + 1e-300 if truth.metric == "cosine" else 1
        variance = squares @ variances[:, None] / lengths
    normal = np.random.default_rng(0).standard_normal(65_521)
    return np.sqrt(variance * factors) * normal[finite.astype(np.float32).view(np.uint32) % len(normal)]
