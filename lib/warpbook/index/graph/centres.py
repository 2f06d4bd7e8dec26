"""The centres of the lists. Where a row's length tells as much as its direction, lists also go by length."""

import math
from typing import NamedTuple

import numpy as np

from warpbook.index.graph import plan
from warpbook.index.graph.search import Search, Truth
from warpbook.index.graph.space import Space, squared_lengths
from warpbook.ops import kmeans
from warpbook.ops.knn import knn
from warpbook.runtime.arrays import Array, array_module, to_host

TRAINING_ROWS_PER_LIST, TRAINING_ITERATIONS = 64, 6  # less than `build_index`, for lists that are used once
ITERATIONS_BY_LENGTH = 14  # These are only trained for a long search.
JUDGED_QUERIES, SIZING_STRIDE, ANGLE_ROWS = 400, 8, 128
LENGTH_WEIGHT = 0.5  # of a length, times the root of the rows' effective dimension
SPREAD_WEIGHT = 0.8  # Below 1, since a list that is farther on average also has more rows that are much nearer.
REPAYING_TRAININGS = 24  # A search that takes as many pairs as these repays one more.


class Centres(NamedTuple):
    """A query probes the lists in the order of its squared distances from `values`, plus `spreads`."""

    values: Array
    spreads: Array
    stretch: float  # of the rows' lengths, which are one more column in k-means unless this is 0
    prepared: kmeans.Centres

    @classmethod
    def trained(cls, training: Array, count: int, stretch: float) -> "Centres":
        steps, dim = kmeans.steps_for(training), training.shape[1]
        iterations = ITERATIONS_BY_LENGTH if stretch else TRAINING_ITERATIONS
        means = steps.train_centres(_with_lengths(training, stretch), count, iterations=iterations)
        xp = array_module(means)
        values, spreads = xp.ascontiguousarray(means[:, :dim]), xp.zeros(count, np.float32)
        if stretch:
            spreads = SPREAD_WEIGHT * xp.maximum((means[:, dim] / stretch) ** 2 - squared_lengths(values), 0)
        return cls(values, spreads, stretch, steps.Centres(means, False))

    def labels(self, rows: Array) -> Array:
        return self.prepared.nearest(_with_lengths(rows, self.stretch))


class Estimate(NamedTuple):
    """What the recall would take if int8 lost nothing."""

    share: float  # of the rows, that a query meets
    probes: int


def cheapest_centres(search: Search, truth: Truth, space: Space) -> tuple[Centres, Estimate]:
    count = plan.list_count(len(search.rows))
    training = space.training_rows(search.rows, count, TRAINING_ROWS_PER_LIST, search.budget)

    def tried(stretch: float) -> tuple[Centres, Estimate]:
        centres = Centres.trained(training, count, stretch)
        return centres, _estimate(search, truth, space, centres, training[::SIZING_STRIDE])

    plain = tried(0)
    pairs = plain[1].share * len(search.rows) * len(search.queries)
    if space.is_unit or pairs < REPAYING_TRAININGS * TRAINING_ITERATIONS * len(training) * count:
        return plain
    return min(plain, tried(_stretch(training)), key=lambda pair: pair[1])


def _stretch(training: Array) -> float:
    """Two rows have a cosine of about one over the root of the effective dimension."""
    some = to_host(kmeans.sample(training, ANGLE_ROWS, 0)).astype(np.float64)
    some /= np.maximum(np.linalg.norm(some, axis=1, keepdims=True), 1e-30)
    cosines = np.einsum("ik,jk->ij", some, some)[np.triu_indices(len(some), 1)]
    return LENGTH_WEIGHT / math.sqrt(max(np.square(cosines).mean(), 1 / some.shape[1]))


def _with_lengths(rows: Array, stretch: float) -> Array:
    return _widened(rows, stretch * array_module(rows).sqrt(squared_lengths(rows))) if stretch else rows


def _widened(rows: Array, column: Array | float) -> Array:
    """By that column, and three of zeros that keep the rows aligned."""
    dim = rows.shape[1]
    wide = array_module(rows).empty((len(rows), dim + 4), np.float32)
    wide[:, :dim], wide[:, dim], wide[:, dim + 1 :] = rows, column, 0
    return wide


def _estimate(search: Search, truth: Truth, space: Space, centres: Centres, some_rows: Array) -> Estimate:
    """From the place of each true neighbour's list among those that its query would probe."""
    xp, count = array_module(some_rows), len(centres.values)
    judged = kmeans.sample_rows(len(truth.ids), min(JUDGED_QUERIES, max(1, len(some_rows) // search.k)), 0)
    queries = space.clipped(search.take(search.queries, truth.numbers[judged]))
    targets, most = _widened(centres.values, xp.sqrt(centres.spreads)), plan.most_probes(count)
    probed = to_host(knn(_widened(queries, 0), targets, most, return_distances=False, max_memory=search.max_memory))
    places = np.full((len(judged), count), most, np.int32)
    np.put_along_axis(places, probed, np.arange(most), axis=1)
    homes = to_host(centres.labels(space(search.take(search.rows, truth.ids[judged].ravel()))))
    needed = np.take_along_axis(places, homes.reshape(len(judged), -1), axis=1)
    probes = int(np.quantile(needed, search.recall)) + 1
    sizes = np.bincount(to_host(centres.labels(some_rows)), minlength=count) / len(some_rows)
    return Estimate(float(sizes[probed[:, :probes]].sum(axis=1).mean()) if probes <= most else 1, probes)
