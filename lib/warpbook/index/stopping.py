"""How many lists a query probes: a fixed number, or as many as were enough for queries that were as hard.

A first round probes a few lists. Two numbers then say how hard the query is, and need nothing but the query:

- Its *reach* is how far the k-th score lies beyond the last probed centre's, as a share of the way to the mean one.
  It is large for a question among documents, a large k or radius, or a filter that takes the nearest rows.
- Its *flatness* is the squared distance to the k-th row, over how much the probed centres' scores differ, and more for
  a query that is remote from all centres. It is large for queries and rows that are unlike the training's.

A `Rule` turns them into the probes of the second and last round. It is fitted to the index's own rows.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from warpbook.runtime.arrays import Array

WATCHED = 10  # rows, at least. A nearer one's score is too much a matter of luck.
FEWEST_FIRST = 4  # probes
ALL_LISTS_COST = 1 / 3  # for each row, beside a round's: it chooses and gathers nothing, and fills its tiles
SPARSEST = 1 / 64  # of the rows. A filter that leaves fewer has them all measured, whatever the rule.
UNTUNED_MISSES = 0.9  # of those that the recall allows. The rest are for the codes, and for the sample's luck.
STALE = 0.25  # of the rows that a rule was fitted to: once as many have been added, or a fifth removed
STEP = 2**0.5  # from one number of probes to the next
FLATNESS_POWER = 1.3  # by which the probes rise beyond the sample's flattest
REACH_BINS, FLATNESS_BINS = 12, 8
FLATNESS_MISSES = 1.3  # times the reach's. Flatness only has to catch the queries that their reach makes look easy.
FLATTER = 0.5, 0.75, 0.9  # shares of the sample. The searches that are flatter get a curve of their own.
BIN_SEARCHES = 80  # on such a curve
TINY, HUGE, LEAST = 1e-37, 3e38, 1e38  # a hardness is at least -LEAST, and so beyond -HUGE


class Rule(NamedTuple):
    """A query that finds fewer than the `watched` rows in the `first` lists probes all of them."""

    first: int
    steps: tuple[tuple[float, float, int], ...] = ()  # beyond both this reach and flatness, at least these probes
    scale: float = 1  # brings the rows' scores to the centres', which for inner products may be of another length
    watched: int = 0
    remote: float = 0  # the squared distance from the nearest centre, beyond which few of the rows lie


class Probing(NamedTuple):
    """Without a `recall`, `nprobe` is fixed. With one, it is a fixed number that is about as good."""

    nprobe: int
    recall: float | None = None
    misses: float = 0  # the share of the best stored rows that the `general` rule may miss
    k: int = 0  # that it was tuned for, if it was
    rows: int = 0  # that the rules were fitted to
    general: Rule | None = None
    usual: Rule | None = None  # for the queries that it was tuned on: without a filter, and up to `k`
    taken: int = 0  # the store's count when they were fitted. Outside its index, that less the present one.

    @classmethod
    def untuned(cls, nlist: int, recall: float = 0.95) -> "Probing":
        nprobe = round(1.5 * math.sqrt(nlist))
        nprobe = nlist if recall == 1 or nprobe > ALL_LISTS_COST * nlist else nprobe
        return cls(nprobe, recall, UNTUNED_MISSES * (1 - recall))

    def suits(self, rows: int, taken: int = 0) -> bool:
        """Whether an index of so many rows, whose store has `taken` so many, can search with it as it is."""
        is_fresh = max(rows - self.rows, taken - self.taken) <= STALE * self.rows and self.rows <= (1 + STALE) * rows
        return self.recall is None or (self.general is not None and is_fresh)

    def moved(self, taken: int) -> "Probing":
        """For a store whose count is higher by so much."""
        return self._replace(taken=self.taken + taken) if self.general else self

    def rule_for(self, k: int | None, *, is_filtered: bool) -> Rule | None:
        """None where the probes are fixed. A range search has no `k`."""
        return self.usual if self.usual and not is_filtered and k is not None and k <= self.k else self.general

    def first_by(self, rule: Rule | None, nlist: int) -> int:
        """The probes of a first round without a filter."""
        return min(self.nprobe if rule is None else rule.first, nlist)

    def as_setting(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_setting(cls, setting: Mapping[str, Any]) -> "Probing":
        def rule(first: int, steps: Any, *rest: Any) -> Rule:
            return Rule(first, tuple(map(tuple, steps)), *rest)

        rules = {name: setting[name] and rule(*setting[name]) for name in ("general", "usual")}
        return cls(**{**setting, **rules})


def first_for(nlist: int) -> int:
    """A rule's first probes. With fewer, their centres tell too little about a query."""
    first = max(FEWEST_FIRST, round(0.6 * math.sqrt(nlist)))
    return nlist if first > ALL_LISTS_COST * nlist else first


def shares_of(allowed: Array, denied: Array, rows: int) -> Array:
    """Of the rows, that filters with sets of these sizes are taken to leave."""
    return np.minimum(allowed / rows, 1) * np.maximum(1 - denied / rows, 0)


def start_for(rule: Rule | None, first: int, nlist: int, share: float) -> int:
    """Where a query starts whose filter leaves this share of the rows: it reads about as many rows as any other.

    A rule needs no more than its own first probes, or all.
    """
    if rule and rule.steps and share > SPARSEST:
        return first
    probes = first << round(-math.log2(min(max(share, 1 / nlist), 1)))
    if share <= 0 or probes >= nlist or probes > max(first, ALL_LISTS_COST * share * nlist):
        return nlist
    return probes if rule is None else first


def rule_from(start: int, rule: Rule | None) -> Rule:
    """For a filtered query, which goes on at least until it has k rows."""
    return rule if rule and rule.first == start else Rule(start)


def levels_of(nearest: Array, last: Array, mean: Array, queries: Array, centre_length: float) -> Array:
    """All that a rule needs of the centres: the scores of the nearest and the last in the first round, the mean of
    all, and for inner products the most that a score could be, given the centres' length. For distances that is 0."""
    most = np.linalg.norm(queries.astype(np.float64), axis=1) * centre_length
    return np.column_stack([nearest, last, mean, most]).astype(np.float32)


@np.errstate(all="ignore")
def hardness(levels: Array, limits: Array, scale: float, remote: float) -> tuple[Array, Array]:
    """The reach and flatness of queries whose watched rows end at these scores. select.cu does the same."""
    (nearest, last, mean, most), limits = levels.T, limits.astype(np.float32) * scale
    flatness = (np.maximum(limits, nearest) + most) / np.maximum(last - nearest, TINY)
    if remote:
        flatness *= np.maximum(_from_nearest(levels) / remote, 1)
    return np.fmax((limits - last) / np.maximum(mean - last, TINY), -LEAST), np.fmax(flatness, -LEAST)


def _from_nearest(levels: Array) -> Array:
    """The squared distance to the nearest centre, or for inner products half of that between their directions."""
    nearest, _, _, most = levels.T
    return (nearest + most) / np.where(most > 0, most, 1)


def probes_for(rule: Rule, levels: Array, limits: Array, nlist: int) -> Array:
    """Each query's in all. Its limit is its last watched row's score, and infinite if that is missing."""
    probes = np.full(len(limits), rule.first)
    if rule.steps:
        reach, flatness = hardness(levels, limits, rule.scale, rule.remote)
        most_reach, most_flatness, more = np.array(rule.steps).T
        beyond = (reach[:, None] > most_reach) & (flatness[:, None] > most_flatness)
        probes = np.where(beyond, more, rule.first).max(axis=1).astype(np.int64)
    return np.where(limits < np.inf, probes, nlist)


class Sample(NamedTuple):
    """Searches for which it is known how many probes each of the best WATCHED rows needs."""

    levels: Array
    limits: Array  # after the first round
    needed: Array  # (searches, WATCHED)
    is_plain: Array  # whether the search hid no rows
    is_blend: Array  # whether its query is the mean of some rows


def fitted(sample: Sample, first: int, nlist: int, misses: float, scale: float) -> Rule:
    """The rule by which queries of any one reach miss about that share of their best rows, however flat they are."""
    apart = _from_nearest(sample.levels[~sample.is_blend])
    remote = float(np.quantile(apart, 0.9, method="higher").clip(0)) if len(apart) else 0
    reach, flatness = hardness(sample.levels, sample.limits, scale, remote)
    known = (np.abs(reach) < LEAST) & (np.abs(flatness) < LEAST)
    plain, blends, known = known & sample.is_plain, known & sample.is_blend, known & ~sample.is_blend
    if plain.sum() < 4 * FLATNESS_BINS or misses * known.sum() * WATCHED < REACH_BINS:  # too few to tell
        return Rule(nlist)
    reaches = _curve(reach[known], sample.needed[known], misses, REACH_BINS, first)
    flatnesses = _curve(flatness[plain], sample.needed[plain], min(FLATNESS_MISSES * misses, 0.9), FLATNESS_BINS, first)

    def most_for(probes: Array) -> Array:
        """Beyond the sample's hardest, the probes go on rising: in line with the reach, faster with the flatness."""
        x, y = reaches
        run = min((x[-1] - x[-3]) / (y[-1] - y[-3]), (x[-1] - x[REACH_BINS // 2]) / y[-1])
        most_reach = np.interp(probes, y, x, left=-HUGE) + np.maximum(probes - y[-1], 0) * run
        x, y = flatnesses
        most_flat = np.interp(probes, y, x, left=-HUGE) * np.maximum(probes / y[-1], 1) ** (1 / FLATNESS_POWER)
        return np.clip([most_reach, most_flat], -HUGE, HUGE).astype(np.float32)

    def is_spared(needed: float) -> bool:
        """Whether all that need no more than this, taken together, do well enough without a second round."""
        most_reach, most_flat = most_for(np.array(needed))
        stays = known & (reach <= most_reach) & (flatness <= most_flat)
        return bool(stays.any() and (sample.needed[stays] > first).mean() <= misses)

    # The easiest queries have recall to spare, which lets some others off a second round that would add few probes.
    spared = next((needed for needed in first * STEP ** np.array([2, 1.5, 1, 0.5]) if is_spared(needed)), first * 1.01)
    more = np.rint(first * STEP ** np.arange(1, math.log(nlist, STEP)))
    probes = np.array([*more[(more > spared * 1.05) & (more * STEP**0.5 < nlist)], nlist])
    needs = np.append(spared, probes[:-1] * STEP**0.25)  # one is mostly rounded up
    (most_reach, most_flat), always = most_for(needs), np.full(len(probes), -HUGE)
    steps = [(most_reach, always, probes), (always, most_flat, probes)]

    # A bin's mean would hide a kind of query that is rare in it, such as those among rows unlike the training's.
    edges = [np.quantile(flatness[known], share, method="lower") for share in FLATTER]
    for edge, kind in (-HUGE, blends), *((edge, known & (flatness > edge)) for edge in edges):
        if bins := min(round(kind.sum() / BIN_SEARCHES), FLATNESS_BINS):
            x, y = _curve(reach[kind], sample.needed[kind], min(FLATNESS_MISSES * misses, 0.9), bins, first)
            own = np.interp(np.maximum(needs, 2 * first), y, x, left=-HUGE, right=HUGE)
            if kind is blends:  # which say nothing of queries with less reach than theirs
                own = np.maximum(own, np.quantile(reach[kind], 0.1))
            adds = (own < most_reach) & (edge < most_flat)
            steps.append((own[adds], np.full(adds.sum(), edge), probes[adds]))
    *bounds, probes = (np.concatenate(column).astype(np.float32).tolist() for column in zip(*steps, strict=True))
    return Rule(first, tuple(zip(*bounds, map(int, probes), strict=True)), scale, WATCHED, remote)


def _curve(hardness: Array, needed: Array, misses: float, bins: int, first: int) -> tuple[Array, Array]:
    """The middle of each bin of hardness, and its probes. Both rise."""
    parts = np.array_split(np.argsort(hardness, kind="stable"), bins)
    x = np.array([hardness[part[len(part) // 2]] for part in parts], np.float64)
    ordered = (np.sort(needed[part], axis=None) for part in parts)
    y = np.maximum([own[round((1 - misses) * (len(own) - 1))] for own in ordered], first)
    y = np.sqrt(np.maximum.accumulate(y) * np.minimum.accumulate(y[::-1])[::-1])
    return x, y + 1e-6 * np.arange(bins)
