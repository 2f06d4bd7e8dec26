"""Finds the cheapest way of probing that reaches a recall: the fewest fixed probes, and the laxest rule."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from warpbook.index import stopping
from warpbook.index.recall import Truth, assured
from warpbook.index.stopping import Probing, Rule
from warpbook.runtime.arrays import Array
from warpbook.search.vectors import Found

NOT_WORTH_PROBES = 0.002  # where the recall is out of reach, the last of it is given up for speed
ROUND_COST = 1 / 40  # of a large batch's second round, as a share of the lists that the first could probe instead
STRICTER = 0.88  # from one rule's misses to the next one's
LAXER_RULES, STRICTER_RULES = 8, 32  # than the one that misses just what the recall allows


class Tuned(NamedTuple):
    probing: Probing
    recall: float
    reached: bool


def tuned(
    search: Callable[[Array, int, Probing], Found],
    rule_for: Callable[[float], Rule],
    truth: Truth,
    nlist: int,
    rows: int,
    recall: float,
    refine: float,
) -> Tuned:
    """`search` is the index's. `rule_for` gives the rule that misses some share of the best stored rows."""
    k, untuned = truth.k, Probing.untuned(nlist, recall)._replace(k=truth.k, rows=rows)
    if not len(truth.queries):  # all rows are the same
        return Tuned(untuned._replace(general=Rule(nlist)), 1.0, True)

    @cache
    def recalls(probing: Probing) -> Array:
        return truth.recalls(lambda queries, width: search(queries, width, _with_room(probing, k, width - k)))

    nprobe, is_sure = _fewest_probes(lambda nprobe: recalls(Probing(nprobe)), k, recall, untuned.nprobe, nlist)
    fixed = recalls(Probing(nprobe))
    reached = bool(fixed.mean() >= recall)

    @cache
    def by_rule(number: int) -> Probing:
        misses = (1 - recall) * STRICTER**number if number < STRICTER_RULES else 0
        return untuned._replace(nprobe=nprobe, misses=misses, general=rule_for(misses))

    def suffices(number: int) -> bool:
        own = recalls(by_rule(number))
        return assured(own, k, recall) >= recall if is_sure else bool(own.mean() >= fixed.mean() - NOT_WORTH_PROBES)

    # Shortlists grow only with a rule, so one may reach what fixed probes cannot.
    if needs_rule := bool(refine) and not is_sure and assured(recalls(by_rule(STRICTER_RULES)), k, recall) >= recall:
        reached = is_sure = True
    if reached and not is_sure:  # too few queries to tell, or a recall that only the exact answer has
        probing = by_rule(1)._replace(nprobe=max(nprobe, untuned.nprobe))
        probing = probing if recalls(probing).mean() >= recall else by_rule(STRICTER_RULES)
    else:
        # Only the user's own queries can show that a laxer rule will do, and only for those.
        knows_queries = truth.own_costs is None
        number = _first_that(suffices, -LAXER_RULES if knows_queries and recall > 0.7 else 0, STRICTER_RULES)
        probing = by_rule(max(number, 0))
        if knows_queries:
            # With a rule, shortlists grow too.
            is_quicker = nprobe <= stopping.first_for(nlist) + ROUND_COST * (1 + refine) * nlist
            probing = probing._replace(usual=Rule(nprobe) if is_quicker and not needs_rule else by_rule(number).general)
    return Tuned(probing, measured := float(recalls(probing).mean()), reached or measured >= recall)


def warn_of_shortfall(recall: float, tuned: Tuned, advice: str, stacklevel: int) -> None:
    message = f"A recall of {recall:g} cannot be reached: more probes give no more than about {tuned.recall:.3f}."
    warnings.warn(f"{message} {advice}", stacklevel=stacklevel + 1)


def _with_room(probing: Probing, k: int, copies: int) -> Probing:
    """The same for queries that first find so many copies of themselves."""
    if (rule := probing.usual or probing.general) is None:
        return probing
    return probing._replace(k=k + copies, usual=rule._replace(watched=max(rule.watched, k) + copies))


def _first_that(holds: Callable[[int], bool], lowest: int, highest: int) -> int:
    """The first number for which it does, or `highest`. It is usually near 0."""
    below, step, number = lowest - 1, 1, 0
    while number < highest and not holds(number):
        below, number, step = number, min(number + step, highest), 2 * step
    while number - below > 1:
        middle = (below + number) // 2
        below, number = (below, middle) if holds(middle) else (middle, number)
    return number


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
