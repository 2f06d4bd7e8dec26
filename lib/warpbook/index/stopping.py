"""How many lists a query probes: a fixed number, or more and more until its best rows stop coming from the new ones.

A round is an ordinary search with some number of probes. A row is *late* if it lies in the farther half of those lists.
While many of a query's best rows are late, more such rows lie just beyond, so it goes on, as it does if any is missing.
That needs nothing but the query, and holds for any k, filter or radius.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from warpbook.runtime.arrays import Array

WATCHED = 32  # best rows, at least. With fewer, the share that is late is mostly chance.
LATE_PER_MISS = 1.3  # untuned: the share of late rows at which a query stops, over the share that it may miss
GROWTH = 4  # of the probes, from one round to the next
HOPELESS = 0.2  # a query with more late rows than this, and twice as many as it may have, skips a round
MOST_LATE = 0.4  # of any rule: half are late where the lists tell nothing
ALL_LISTS_COST = 1 / 3  # for each row, beside a round's: it chooses and gathers nothing, and fills its tiles


class Rule(NamedTuple):
    first: int  # probes
    watched: int = 0  # with none, a query goes on only while it has fewer than k rows
    most_late: float = 0


class Probing(NamedTuple):
    """Without a `recall`, `nprobe` is fixed. With one, it is a fixed number that is about as good."""

    nprobe: int
    recall: float | None = None
    k: int = 0
    usual: Rule | None = None  # without a filter, and up to `k`
    general: Rule | None = None

    @classmethod
    def untuned(cls, nlist: int, recall: float = 0.95) -> "Probing":
        first = round(1.5 * math.sqrt(nlist))
        first = nlist if recall == 1 or first > ALL_LISTS_COST * nlist else first
        rule = Rule(first, WATCHED, min(LATE_PER_MISS * (1 - recall), MOST_LATE))
        return cls(first, recall, 0, rule, rule)

    def as_setting(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_setting(cls, setting: Mapping[str, Any]) -> "Probing":
        rules = (setting[name] and Rule(*setting[name]) for name in ("usual", "general"))
        return cls(setting["nprobe"], setting["recall"], setting["k"], *rules)


def first_probes(first: int, shares: Array, nlist: int) -> Array:
    """Where queries start whose filters leave these shares of the rows: they read about as many rows as any other."""
    probes = first * np.exp2(np.rint(-np.log2(np.clip(shares, 1 / nlist, 1))))
    everything = (shares <= 0) | ((probes > first) & (probes > ALL_LISTS_COST * shares * nlist))
    return np.where(everything, nlist, probes).astype(np.int64)


def next_probes(rule: Rule, nprobe: int, late: Array, nlist: int) -> Array:
    """For queries that go on."""
    probes = np.where(late > max(HOPELESS, 2 * rule.most_late), nprobe * GROWTH**2, nprobe * GROWTH)
    return np.where(probes > ALL_LISTS_COST * nlist, nlist, probes)


def in_rounds(rule: Rule, queries: Array, nlist: int, search: Callable[[Array, int], Array]) -> None:
    """Calls `search(numbers of queries, nprobe)`, which gives each one's share of late rows, until all have enough."""
    waiting = {min(rule.first, nlist): queries}
    while waiting:
        nprobe = min(waiting)
        late = search(queries := waiting.pop(nprobe), nprobe)
        if nprobe < nlist and (goes_on := late > rule.most_late).any():
            queries, probes = queries[goes_on], next_probes(rule, nprobe, late[goes_on], nlist)
            for count in np.unique(probes).tolist():
                waiting[count] = np.union1d(waiting.get(count, queries[:0]), queries[probes == count])
