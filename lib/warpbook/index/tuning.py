"""Finds the cheapest way of probing that reaches a recall.

First comes the lowest fixed `nprobe` that truly does. It shows what share of the best *stored* rows a search must find.
A few searches, each with twice the probes of the last, then tell from their distances alone what any rule would find.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from warpbook.index import stopping
from warpbook.index.recall import Truth, assured, costs_of
from warpbook.index.stopping import WATCHED, Probing, Rule
from warpbook.runtime.arrays import Array
from warpbook.search.vectors import Found

NOT_WORTH_PROBES = 0.002  # where the recall is out of reach, the last of it is given up for speed
TRACED_QUERIES = 1000
HIDDEN = 100  # nearest rows. Without them a query is a hard one, like a question among documents.
MOST_LATE_PER_MISS = 2.4  # for queries that it has not seen, however well a laxer rule does on those that it has
LARGE_K = 100  # beyond it, the same rule finds about the same share
HARD_MISSES, LARGE_K_MISSES = (
    1.6,
    1.2,
)  # allowed, for each miss of a plain query. Hiding rows is harder than questions are.
# What a query of a large batch costs, as shares of probing all lists: a round, watching in it, and an exact search,
# for which the batch first decodes all rows.
ROUND_COST, WATCHING_COST, EXACT_COST, DECODING_COST = 1 / 40, 1 / 100, 1 / 5, 1 / 12


class Tuned(NamedTuple):
    probing: Probing
    recall: float
    reached: bool


# By number of probes: each query's share of late rows, and the share of its best stored rows that it finds.
Trace: TypeAlias = dict[int, tuple[Array, Array]]


def tuned(
    search: Callable[[Array, int, Probing], Found],
    scan: Callable[[Array, int, int], Found],
    truth: Truth,
    nlist: int,
    recall: float,
) -> Tuned:
    """`search` is the index's, and `scan` the same with fixed probes and without `refine`.

    Where the queries are stored rows, the real ones may be harder, and the rule must hold for those too.
    """
    k, untuned = truth.k, Probing.untuned(nlist, recall)
    if not len(truth.queries):  # all rows are the same
        return Tuned(untuned, 1.0, True)

    @cache
    def recalls(probing: Probing) -> Array:
        return truth.recalls(lambda queries, width: search(queries, width, _with_room(probing, width - k)))

    nprobe, is_sure = _fewest_probes(lambda nprobe: recalls(Probing(nprobe)), k, recall, untuned.nprobe, nlist)
    fixed = recalls(Probing(nprobe))
    reached = bool(fixed.mean() >= recall)
    if reached and not is_sure:  # too few queries to tell, or a recall that only the exact answer has
        return Tuned(untuned._replace(k=k), float(recalls(untuned).mean()), True)

    step = -(-len(fixed) // TRACED_QUERIES)
    trace = _tracer(scan, truth, step, nprobe, nlist)
    plain, hard, large = trace(k, 0), trace(k, HIDDEN), trace(max(k, LARGE_K), 0)
    spare = assured(fixed, k, recall) - recall if reached else 0
    aim = min(1, plain[nprobe][1].mean() * (fixed.mean() - spare) / max(fixed[::step].mean(), 1e-9))
    demands = [(plain, aim), (hard, 1 - HARD_MISSES * (1 - aim))]
    rules = [*_rules(nprobe, nlist)]
    wary = [rule for rule in rules if rule.most_late <= max(MOST_LATE_PER_MISS * (1 - recall), 1 / WATCHED)]
    general = _cheapest(wary, [*demands, (large, 1 - LARGE_K_MISSES * (1 - aim))], nlist)
    if truth.own_costs is None:
        usual = _cheapest([Rule(nprobe), *rules], [(plain, min(aim, plain[nprobe][1].mean()))], nlist)
    else:
        usual = _cheapest(wary, demands, nlist)

    probing = Probing(nprobe, recall, k, usual, general)
    while reached and assured(recalls(probing), k, recall) < recall and usual.first < nlist:
        usual = _stricter(usual, nlist)
        probing = probing._replace(usual=usual)
    return Tuned(probing, float(recalls(probing).mean()), reached)


def warn_of_shortfall(recall: float, tuned: Tuned, advice: str, stacklevel: int) -> None:
    message = f"A recall of {recall:g} cannot be reached: more probes give no more than about {tuned.recall:.3f}."
    warnings.warn(f"{message} {advice}", stacklevel=stacklevel + 1)


def _with_room(probing: Probing, copies: int) -> Probing:
    """The same for queries that first find so many copies of themselves."""
    if (rule := probing.usual) is None:
        return probing
    watched = max(rule.watched, probing.k)
    wider = rule._replace(
        watched=rule.watched and watched + copies, most_late=rule.most_late * watched / (watched + copies)
    )
    return probing._replace(k=probing.k + copies, usual=wider)


def _fewest_probes(recalls: Callable[[int], Array], k: int, recall: float, start: int, nlist: int) -> tuple[int, bool]:
    """Doubles them until they are enough, and then bisects. The flag says whether fresh queries can count on it."""
    too_few, enough = 0, start
    while not (is_sure := assured(recalls(enough), k, recall) >= recall) and enough < nlist:
        too_few, enough = enough, min(2 * enough, nlist)
    best, too_few = recalls(enough).mean(), too_few * is_sure

    def suffices(nprobe: int) -> bool:
        if is_sure:
            return assured(recalls(nprobe), k, recall) >= recall
        return bool(recalls(nprobe).mean() >= (best if best >= recall else best - NOT_WORTH_PROBES))

    while enough - too_few > 1 + enough // 50:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(middle) else (middle, enough)
    return enough, is_sure


def _ladder(nprobe: int, nlist: int) -> list[int]:
    """Numbers of probes that double, from an eighth of `nprobe` for as long as a round could have them."""
    first, most = max(1, round(nprobe / 8)), max(1.5 * nprobe, stopping.ALL_LISTS_COST * nlist)
    return [first << step for step in range(32) if first << step <= min(most, nlist - 1)]


def _rules(nprobe: int, nlist: int) -> Iterator[Rule]:
    yield Rule(nlist)
    for first in _ladder(nprobe, nlist)[1:]:
        if first <= max(4 * nprobe, 8):
            for late in range(int(stopping.MOST_LATE * WATCHED)):
                yield Rule(first, WATCHED, (late + 0.5) / WATCHED)


def _stricter(rule: Rule, nlist: int) -> Rule:
    if rule.most_late > 1 / WATCHED:
        return rule._replace(most_late=rule.most_late - 1 / WATCHED)
    return rule._replace(first=min(2 * rule.first, nlist))


def _tracer(
    scan: Callable[[Array, int, int], Found], truth: Truth, step: int, nprobe: int, nlist: int
) -> Callable[[int, int], Trace]:
    """A function from k, and how many nearest rows to hide, to the trace of every `step`-th query."""
    queries, copies = truth.queries[::step], truth.copies[::step]
    width = truth.most_copies + max(HIDDEN + max(truth.k, WATCHED), LARGE_K) + 8
    costs = {
        probes: costs_of(scan(queries, width, probes), truth.metric).astype(np.float32)
        for probes in {*_ladder(nprobe, nlist), nprobe, nlist}
    }

    def at(probes: int, counts: Array) -> Array:
        """The cost of the last of so many rows."""
        last = np.take_along_axis(costs[probes], np.clip(counts, 1, width)[:, None] - 1, axis=1)
        return np.where(counts[:, None] > 0, np.minimum(last, np.finfo(np.float32).max), -np.inf)

    def count(probes: int, limits: Array) -> Array:
        return np.count_nonzero(costs[probes] <= limits, axis=1)

    def trace(k: int, hidden: int) -> Trace:
        cut, watched = at(nlist, copies + hidden), max(k, WATCHED)
        gone = {probes: count(probes, cut) for probes in costs}
        limits = at(nlist, gone[nlist] + k)
        wanted, result = np.minimum(count(nlist, limits) - gone[nlist], k), {}
        for probes in costs:
            found = np.where(
                wanted > 0, np.minimum((count(probes, limits) - gone[probes]) / np.maximum(wanted, 1), 1), 1
            )
            late = np.zeros(len(found))
            if (half := probes // 2) in costs:
                seen = np.clip(width - gone[probes], 1, watched)
                late = 1 - np.minimum((count(half, at(probes, gone[probes] + seen)) - gone[half]) / seen, 1)
            result[probes] = late, found
        return result

    return trace


def _cheapest(rules: list[Rule], demands: list[tuple[Trace, float]], nlist: int) -> Rule:
    """On the first trace, of those that reach each trace's aim."""

    def outcome(rule: Rule, trace: Trace) -> tuple[float, float]:
        found, cost = np.empty(len(trace[nlist][1])), 0.0

        def search(queries: Array, nprobe: int) -> Array:
            nonlocal cost
            found[queries], share = trace[nprobe][1][queries], len(queries) / len(found)
            if nprobe == nlist:
                cost += min(share, DECODING_COST + EXACT_COST * share)
            else:
                cost += share * (nprobe / nlist + ROUND_COST + WATCHING_COST * bool(rule.watched))
            return trace[nprobe][0][queries] * bool(rule.watched)

        stopping.in_rounds(rule, np.arange(len(found)), nlist, search)
        return cost, float(found.mean())

    by_cost = sorted(rules, key=lambda rule: outcome(rule, demands[0][0])[0])
    return next(rule for rule in by_cost if all(outcome(rule, trace)[1] >= aim for trace, aim in demands))
