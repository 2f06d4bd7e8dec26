"""Starting centres by the parallel form of k-means++, on either device.

Each round draws k rows at once, with chances that follow the squared distance from the nearest row drawn so far. That
reaches every cluster, however small or remote, but draws too many. The rows nearest to each drawn row form a group, and
groups are then merged where that adds the least squared error, as in Ward's method, until k are left.

Every step that reads vectors runs on the device. The host sees a few numbers for each group, and picks the mergers.
"""

from typing import NamedTuple

import numpy as np

from warpbook.ops.kmeans import plan
from warpbook.ops.kmeans.dataset import Dataset
from warpbook.ops.kmeans.sampling import spread_rows
from warpbook.ops.kmeans.updating import as_centres, means_of
from warpbook.ops.knn import knn
from warpbook.runtime.arrays import Array, array_module, to_host

CHANCE_UNITS = 2**30  # Chances are whole numbers, whose running sum is the same in any order.
PRICE_MARGIN = 1.1  # Two groups may pick each other, so without it each step would only halve the excess.


class Groups(NamedTuple):
    drawn: Array  # the number of a row in each, on the host
    weights: Array  # on the host
    means: Array  # float64, on the device


def random_rows(data: Dataset, k: int, random: "np.random.Generator") -> Array:
    """The number of one row from each of k stretches of equal weight."""
    if data.weights is None:
        return spread_rows(len(data), k, random)
    return _rows_at(data.weights, data.beside_rows((np.arange(k) + random.random(k)) / k))


def spread_centres(data: Dataset, k: int, random: "np.random.Generator") -> tuple[Array, Array]:
    """k centres on the device, and the numbers of k rows: one from each centre's group."""
    drawn, labels = _draw(data, k, random)
    sums = data.sums(labels, len(drawn))
    means, drawn = means_of(sums), to_host(drawn)
    groups = Groups(drawn, to_host(sums[:, -1]), means)
    del sums, means
    # A row that repeats another has an empty group. Those are kept only if there are fewer than k distinct rows.
    kept = np.sort(np.argsort(groups.weights == 0, kind="stable")[: max(k, np.count_nonzero(groups.weights))])
    if len(kept) < len(drawn):
        groups = Groups(drawn[kept], groups.weights[kept], groups.means.take(data.call.place(kept), axis=0))
    if len(empty := np.flatnonzero(groups.weights == 0)):
        groups.means[data.call.place(empty)] = data.take(groups.drawn[empty])
    while len(groups.drawn) > k:
        groups = _merged(data, groups, k)
    return as_centres(groups.means, data.spherical), groups.drawn


def _draw(data: Dataset, k: int, random: "np.random.Generator") -> tuple[Array, Array]:
    """The numbers of more than k rows, and for every row the place among them of its nearest.

    Nothing here waits for the card, so the host's work is hidden.
    """
    xp, drawn = data.xp, [data.beside_rows(random_rows(data, k, random))]
    fractions = data.beside_rows(np.sort(random.random((plan.SEEDING_ROUNDS, max(k, plan.MIN_DRAWS)))))
    labels, distances = xp.zeros(len(data), np.int32), xp.full(len(data), np.inf)
    for number in range(plan.SEEDING_ROUNDS + 1):
        centres, earlier = data.take(drawn[-1]), sum(map(len, drawn[:-1]))
        for numbers, rows, _ in data.chunks():
            nearest = rows.nearest(centres, exact=False)
            new_distances = data.beside_rows(data.steps.squared_distances(rows.values, centres, nearest))
            xp.copyto(labels[numbers], data.beside_rows(nearest) + earlier, where=new_distances < distances[numbers])
            xp.minimum(distances[numbers], new_distances, out=distances[numbers])
        if number < plan.SEEDING_ROUNDS:
            drawn.append(_rows_at(distances if data.weights is None else distances * data.weights, fractions[number]))
    return xp.concatenate(drawn), labels


def _rows_at(chances: Array, fractions: Array) -> Array:
    """The rows at these fractions of the running sum of `chances`; or the first row, if all are 0."""
    xp = array_module(chances)
    running = (chances / xp.maximum(chances.max(), np.finfo(np.float64).tiny) * CHANCE_UNITS).astype(np.int64).cumsum()
    tickets = xp.minimum((fractions * running[-1]).astype(np.int64) + 1, running[-1])
    return xp.searchsorted(running, tickets)


def _cheapest_partners(data: Dataset, groups: Groups) -> tuple[Array, Array]:
    """For each group, the least error that joining a near one adds, and which that is. They lie on the host.

    The very nearest would not do: in many dimensions, that is the same heavy group for all.
    """
    count, weights = len(groups.drawn), data.call.place(groups.weights)
    budget = None if data.max_memory is None else plan.graph_bytes(count, data.dim)
    device = None if data.call.card else "cpu"
    distances, near = knn(groups.means, groups.means, min(plan.PARTNERS + 1, count), device=device, max_memory=budget)
    added_errors, partners = to_host(data.steps.cheapest_partners(distances, near, weights))
    return added_errors, partners.astype(np.int64)


def _merged(data: Dataset, groups: Groups, k: int) -> Groups:
    """Joins the groups that cost least to join with their partners. At least k are left.

    While a cluster that lies apart has g > 1 groups, all g are cheap to join, and g - 1 of them are too many. So there
    are always more cheap groups than there are too many, and a price that only so many reach never joins two clusters.
    """
    count, weights, roots = len(groups.drawn), groups.weights, np.arange(len(groups.drawn))
    added_errors, partners = _cheapest_partners(data, groups)
    rank = min(count - k, int(plan.JOINED_SHARE * count)) - 1
    price = np.partition(added_errors, rank)[rank] * (PRICE_MARGIN if rank == count - k - 1 else 1)
    is_repeat = (partners[partners] == roots) & (partners < roots) & (added_errors[partners] <= price)
    cheap = np.flatnonzero((added_errors <= price) & ~is_repeat)
    cheapest = cheap[np.argsort(added_errors[cheap], kind="stable")[: count - k]][::-1]

    # The lighter of each pair points to the heavier, so there is no cycle. Of several pairs the cheapest comes last.
    others = partners[cheapest]
    is_lighter = np.where(weights[cheapest] == weights[others], cheapest > others, weights[cheapest] < weights[others])
    roots[np.where(is_lighter, cheapest, others)] = np.where(is_lighter, others, cheapest)
    while (roots != (next_roots := roots[roots])).any():
        roots = next_roots

    is_root = roots == np.arange(count)
    labels = (is_root.cumsum() - 1)[roots]
    totals = np.bincount(labels, weights)
    means = data.steps.joined_means(groups.means, labels, weights / totals[labels])
    return Groups(groups.drawn[is_root], totals, means)
