"""Starting centres by the parallel form of k-means++, on either device.

Each round draws k rows at once, with chances that follow the squared distance from the nearest row drawn so far. That
reaches every cluster, however small or remote, but leaves too many. Each stands for the rows nearest to it, and
such groups are then merged where that adds the least squared error, as in Ward's method, until k are left.
"""

import numpy as np

from warpbook.ops.kmeans.sampling import NOT_FINITE, spread_rows
from warpbook.ops.kmeans.steps import Steps
from warpbook.ops.knn import knn_graph
from warpbook.runtime.arrays import Array, array_module, is_cupy, to_host
from warpbook.runtime.kernels import ceil_div
from warpbook.runtime.streaming import chunk_slices

ROUNDS = 4  # after the first k rows. Of k equal clusters one is missed for every 3, then 40, then millions.
MIN_DRAWS = 128  # in a round. They fill one tile, so fewer would be no quicker.
REPEAT_WEIGHT = 2.0**-60  # A row that repeats another stands for none, and is the first to go.
CHANCE_UNITS = 2**30  # Chances are whole numbers, whose running sum is the same in any order.
BLOCK_VALUES = 2**24  # of float64 differences at a time


def spread_centres(steps: Steps, x: Array, k: int, seed: int) -> Array:
    """k rows of `x`."""
    drawn, counts = _draw(steps, x, k, np.random.default_rng([seed, 2]))
    means, weights = to_host(x[drawn]).astype(np.float64), np.maximum(counts, REPEAT_WEIGHT)
    while len(drawn) > k:
        rows = x[drawn].astype(np.float64)  # in which no scale overflows
        neighbours = to_host(knn_graph(rows, 1, return_distances=False, device=None if is_cupy(x) else "cpu"))[:, 0]
        # Only half of the excess goes at once, since each merger makes others dearer.
        kept = _merge(means, weights, neighbours, ceil_div(len(drawn) - k, 2))
        drawn, means, weights = drawn[kept], means[kept], weights[kept]
    return x[drawn]


def _draw(steps: Steps, x: Array, k: int, random: "np.random.Generator") -> tuple[Array, Array]:
    """The numbers of at least k rows, and how many rows each is the nearest of; both on the host."""
    xp, drawn = array_module(x), spread_rows(len(x), k, random)
    labels, costs = _nearest(steps, x, x[drawn])
    for _ in range(ROUNDS):
        if not (highest := float(costs.max())):
            break
        chances = (costs / highest * CHANCE_UNITS).astype(np.int64).cumsum()
        tickets = (random.random(max(k, MIN_DRAWS)) * int(chances[-1])).astype(np.int64)
        new = np.unique(to_host(xp.searchsorted(chances, xp.asarray(tickets), side="right")))
        new_labels, new_costs = _nearest(steps, x, x[new])
        labels, costs = xp.where(new_costs < costs, new_labels + len(drawn), labels), xp.minimum(new_costs, costs)
        drawn = np.concatenate([drawn, new])
    return drawn, to_host(xp.bincount(labels, minlength=len(drawn)))


def _nearest(steps: Steps, x: Array, centres: Array) -> tuple[Array, Array]:
    """Each row's nearest centre, and its squared distance in float64, where no scale overflows."""
    xp = array_module(x)
    bad, costs = xp.zeros(1, np.int32), xp.empty(len(x), np.float64)
    if not xp.isfinite(centres).all():
        raise ValueError(NOT_FINITE)
    labels = steps.Centres(centres, False).nearest(x, bad)
    if bad[0]:
        raise ValueError(NOT_FINITE)
    for block in chunk_slices(len(x), max(1, BLOCK_VALUES // x.shape[1])):
        differences = xp.subtract(x[block], centres[labels[block]], dtype=np.float64)
        costs[block] = xp.square(differences, out=differences).sum(axis=1)
    return labels, costs


def _merge(means: Array, weights: Array, neighbours: Array, most: int) -> Array:
    """Merges between 1 and `most` groups into their neighbours, in place. Returns a mask of those that are left."""
    differences = means - means[neighbours]
    added_errors = np.vecdot(differences, differences) / (1 / weights + 1 / weights[neighbours])
    kept, has_grown = np.ones(len(means), bool), np.zeros(len(means), bool)
    for group in np.argsort(added_errors, kind="stable")[:most].tolist():
        if kept[other := neighbours[group]] and not has_grown[group]:  # or else its figure is out of date
            kept[group], has_grown[other] = False, True
            weights[other] += weights[group]
            means[other] += (means[group] - means[other]) * (weights[group] / weights[other])
    return kept
