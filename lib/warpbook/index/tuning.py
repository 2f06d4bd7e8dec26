"""Finds the fewest probes that reach a recall, by measuring against exact search."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np

from warpbook.index.base import Index, IndexCall, S
from warpbook.ops.kmeans import sample_rows
from warpbook.ops.knn import knn
from warpbook.runtime.arrays import Array, ArrayLike, array_module, to_host
from warpbook.search.merging import merge
from warpbook.search.vectors import Found, require_finite

SAMPLED_QUERIES = 3000  # a query's recall scatters by about 0.15, so their mean is good to 0.003
NOT_WORTH_PROBES = 0.002  # where the recall is out of reach, the last of it is given up for speed
MOST_K = 10_000  # each trial of `nprobe` holds and compares that many results for every query


class Tuned(NamedTuple):
    nprobe: int
    recall: float
    reached: bool


@dataclass(frozen=True)
class Truth:
    """Queries and their true neighbours, all on the index's device."""

    queries: Array
    own_ids: Array | None  # of queries that are stored rows
    neighbours: Array  # (queries, k) ids, and -1 for a place that does not count

    @classmethod
    def of(cls, queries: Array, own_ids: Array | None, exact: Found, k: int) -> "Truth":
        """From at least k + 2 exact results. One that ties with the first left out is no truer, and does not count."""
        distances, ids = exact if own_ids is None else _without_own(exact, own_ids)
        tied = distances[:, :k] == distances[:, k : k + 1]
        return cls(queries, own_ids, array_module(ids).where(tied, -1, ids[:, :k]))

    def measure(self, search: Callable[[Array, int], Found]) -> tuple[float, float]:
        """The share of the neighbours that `search(queries, k)` finds, and what fresh queries can count on."""
        k = self.neighbours.shape[1]
        if self.own_ids is None:
            found = search(self.queries, k)[1]
        else:
            found = _without_own(search(self.queries, k + 1), self.own_ids)[1]
        counted = self.neighbours != -1
        missed, total = to_host((counted & ~_among(self.neighbours, found)).sum(axis=1)), max(1, int(counted.sum()))
        recall = (total - int(missed.sum())) / total
        standard_error = float(missed.std() * np.sqrt(len(missed))) / total
        return recall, recall if self.own_ids is None else recall - standard_error


def _among(wanted: Array, found: Array) -> Array:
    """Whether each id of `wanted` is in the same row of `found`, by a binary search of all rows at once."""
    xp, width = array_module(found), found.shape[1]
    found, places = xp.sort(found, axis=1), xp.zeros(wanted.shape, np.int64)
    for bit in reversed(range((width - 1).bit_length())):
        ahead = xp.minimum(places + (1 << bit), width - 1)
        places = xp.where(xp.take_along_axis(found, ahead, axis=1) <= wanted, ahead, places)
    return xp.take_along_axis(found, places, axis=1) == wanted


def _without_own(found: Found, own_ids: Array) -> Found:
    """One column fewer: each query's own row goes or, where it is not among them, the last."""
    distances, ids = found
    xp = array_module(ids)
    past = (ids[:, :-1] == own_ids[:, None]).cumsum(axis=1) > 0
    return xp.where(past, distances[:, 1:], distances[:, :-1]), xp.where(past, ids[:, 1:], ids[:, :-1])


def require_measurable(k: int) -> None:
    if k > MOST_K:
        raise ValueError(f"k is {k:,}; recall is measured for at most {MOST_K:,} neighbours")


def query_rows(rows: int) -> Array:
    return sample_rows(rows, SAMPLED_QUERIES, seed=0)


def truth_among(call: IndexCall, x: Array, ids: Array | None, metric: str, k: int, queries: Array | None) -> Truth:
    """Among the rows `x`, which may lie on the host. `ids` and `queries` lie on the device."""
    own_rows = None
    if queries is None:
        picked = query_rows(len(x))
        queries, own_rows = call.place(x[picked]), call.place(picked)
    try:
        exact = knn(queries, x, k + 2, metric=metric, device=call.device)
    except ValueError:
        require_finite(x, "x")
        raise
    truth = Truth.of(queries, own_rows, exact, k)
    if ids is None:
        return truth
    neighbours = array_module(ids).where(truth.neighbours == -1, -1, ids[truth.neighbours])
    return Truth(queries, None if own_rows is None else ids[own_rows], neighbours)


def fewest_probes(index: "Tunable[Any]", truth: Truth, recall: float) -> Tuned:
    """Doubles the probes until they are enough, and then bisects."""

    @cache
    def measured(nprobe: int) -> tuple[float, float]:
        return truth.measure(lambda queries, k: index.search(queries, k, nprobe))

    too_few, enough = 0, 1
    while measured(enough)[1] < recall and enough < index.nlist:
        too_few, enough = enough, min(2 * enough, index.nlist)
    best, assured = measured(enough)
    if assured < recall:
        too_few = 0

    def suffices(nprobe: int) -> bool:
        if assured >= recall:
            return measured(nprobe)[1] >= recall
        return measured(nprobe)[0] >= (best if best >= recall else best - NOT_WORTH_PROBES)

    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(middle) else (middle, enough)
    return Tuned(enough, measured(enough)[0], best >= recall)


def warn_of_shortfall(recall: float, tuned: Tuned, advice: str, stacklevel: int) -> None:
    message = f"A recall of {recall:g} cannot be reached: more probes give no more than about {tuned.recall:.3f}."
    warnings.warn(f"{message} {advice}", stacklevel=stacklevel + 1)


class Tunable(Index[S]):
    """An index whose recall depends on how many of its lists a search probes."""

    nlist: int
    nprobe: int

    @abstractmethod
    def search(self, queries: ArrayLike, k: int, nprobe: int | None = None) -> tuple[Any, Any]: ...

    def _tuned(self, call: IndexCall, recall: float, k: int, queries: Array, x: Array, ids: Array) -> float:
        if not len(self):
            raise ValueError("the index is empty; add vectors before tune()")
        require_measurable(k)
        k = min(k, len(self))
        truth = (
            self._truth_within(call, k, queries) if x is None else truth_among(call, x, ids, self.metric, k, queries)
        )
        tuned = fewest_probes(self, truth, recall)
        if not tuned.reached:
            warn_of_shortfall(recall, tuned, "Store the vectors more exactly, or raise refine.", stacklevel=3)
        self.nprobe = tuned.nprobe
        return tuned.recall

    def _truth_within(self, call: IndexCall, k: int, queries: Array | None) -> Truth:
        """From what the index keeps."""
        own_ids, store = None, cast(Any, self._store)
        if queries is None:
            held = store.ids()
            own_ids = call.place(held[query_rows(len(held))])
            queries = call.place(store.vectors(call, own_ids)[0])
        if store.design.keeps_full_rows:
            kept = ((run.vectors, run.ids) for run in store.runs())
            return Truth.of(queries, own_ids, _nearest_in_runs(call, queries, kept, k + 2, self.metric), k)
        if not store.design.codec.keeps_neighbours:
            warnings.warn(
                "Without refine= the index keeps only codes, so this recall is among the decoded vectors, and the true "
                "recall cannot be relied on to reach it. Give tune() the original rows as x=.",
                stacklevel=4,
            )
        found = self.search(queries, 2 * k + 8, self.nlist)  # rounding seldom moves a row by more places
        if rounding := store.rounding(found[1].ravel()):
            found = _before_rounding(call, found, queries, rounding[0], rounding[1], self.metric)
        return Truth.of(queries, own_ids, found, k)


def _nearest_in_runs(
    call: IndexCall, queries: Array, runs: Iterable[tuple[Array, Array]], k: int, metric: str
) -> Found:
    best: Any = None
    for vectors, ids in runs:
        distances, rows = knn(queries, vectors, k, metric=metric, device=call.device)
        found = distances, call.place(np.append(ids, -1))[rows]
        best = found if best is None else merge([best, found], k, metric)
    return best[0], best[1]


def _before_rounding(
    call: IndexCall, found: Found, queries: Array, variances: Array, factors: Array, metric: str
) -> Found:
    """Results among rounded rows, as they might have been among the originals, which are gone.

    Random errors of the rounding's size are added to the distances, which changes about as many neighbours as the
    rounding did. Equal distances get the same error, since copies of a row round alike.
    """
    distances, ids, q = to_host(found[0]).astype(np.float64), to_host(found[1]), to_host(queries).astype(np.float64)
    if metric == "l2":
        scatter = 2 * np.sqrt(np.abs(distances) * variances.mean())
    else:
        lengths = np.linalg.norm(q, axis=1, keepdims=True) if metric == "cosine" else np.ones((1, 1))
        scatter = np.sqrt(np.square(q) @ variances[:, None]) / np.maximum(lengths, 1e-300)
    distinct = (np.diff(distances, axis=1, prepend=distances[:, :1]) != 0).cumsum(axis=1)
    noise = np.take_along_axis(np.random.default_rng(0).standard_normal(ids.shape), distinct, axis=1)
    moved = distances + scatter * np.sqrt(factors).reshape(ids.shape) * noise
    order = np.argsort(moved if metric == "l2" else -moved, axis=1, kind="stable")
    return call.place(np.take_along_axis(moved, order, axis=1)), call.place(np.take_along_axis(ids, order, axis=1))
