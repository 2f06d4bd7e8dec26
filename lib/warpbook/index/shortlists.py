"""How many rows `refine` measures for a query: a fixed number, or as many as its codes' errors call for.

The rows that are measured show how far off the codes are for this query, and how closely the scores follow each other.
From those two, `growths` foretells how many better rows lie beyond the shortlist. A query with too many is searched
again with a longer one. That needs nothing but the query, and holds for any codec, k and filter.
"""

import math
from collections.abc import Callable

import numpy as np

from warpbook.index.stopping import Probing, Rule
from warpbook.runtime.arrays import Array

SHORTEST = 24  # rows. Fewer tell too little about the errors.
MISSES, FEWEST_MISSES = 0.5, 1e-4  # times the probes', and at least, since no shortlist can rule out all

# As in shortlists.cu.
GROWTH, FAR_TOO_SHORT = 4, 0.5  # one that seems to lack this share of the best grows twice
LONG, LONG_FACTOR = 2048, 8  # with so many rows, and so many times k, it grows no more: selecting would take too long
FEWEST_SCORES = 16  # copies share one error, so a list of them grows until it shows others


def misses_for(probing: Probing, rule: Rule | None, nlist: int) -> float:
    """The share of the best rows that a shortlist may lack, or 0 where it is as fixed as the probes."""
    is_fixed = rule is None or (rule is probing.usual and not rule.steps and rule.first < nlist)
    return 0 if is_fixed or probing.recall is None else max(MISSES * probing.misses, FEWEST_MISSES)


def first_length(k: int, refine: float, misses: float, rows: int) -> int:
    return min(max(math.ceil(refine * k), SHORTEST * bool(misses)), rows)


def grown(length: int, times: int, rows: int) -> int:
    return int(min(length * GROWTH**times, rows))


def lengthen(search: Callable[[Array, int], Array | None], members: Array, length: int, rows: int) -> None:
    """`search` answers some of the members with shortlists of a length, and gives any `growths` of those."""
    waiting = {length: [members]}
    while waiting:
        parts = waiting.pop(length := min(waiting))
        some = parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts))
        if (times := search(some, length)) is not None and length < rows:
            for own in np.unique(times[times > 0]).tolist():
                waiting.setdefault(grown(length, own, rows), []).append(some[times == own])


@np.errstate(all="ignore")
def growths(by_codes: Array, refined: Array, k: int, misses: float) -> Array:
    """How often each shortlist must grow, from its rows' ascending scores and their true ones.

    One with a missing row, whose true score is infinite, has all that there are.
    docs/internals/ivf.md derives the formula, and shortlists.cu does the same.
    """
    if (length := by_codes.shape[1]) < k:
        return np.zeros(len(by_codes), np.uint8)
    by_codes = by_codes.astype(np.float64)
    errors, last = refined - by_codes, by_codes[:, -1]
    scatter = errors.std(axis=1)
    margin = (last + errors.mean(axis=1) - np.partition(refined, k - 1)[:, k - 1]) / scatter
    blur = scatter / (last - by_codes.mean(axis=1))
    density = np.exp(-(np.maximum(margin, 0) ** 2) / 2) / math.sqrt(2 * math.pi)
    lacking = length / k * density * (_tail_ratio(margin - blur) - _tail_ratio(margin))
    times = np.uint8(lacking > misses) + np.uint8(lacking > max(misses, FAR_TOO_SHORT))
    are_copies = 1 + (by_codes[:, 1:] != by_codes[:, :-1]).sum(axis=1) < FEWEST_SCORES
    most = sum(own < max(LONG, LONG_FACTOR * k) for own in (length, GROWTH * length))
    return np.minimum(np.where(are_copies, 1, times), most) * np.isfinite(refined).all(axis=1)


def in_order_of(listed: Array, found: Array, scores: Array) -> Array:
    """The `scores` of the `found` rows, each where that row is `listed`."""
    moved = np.empty(scores.shape, np.float32)
    np.put_along_axis(moved, listed.argsort(), np.take_along_axis(scores, found.argsort(), axis=1), axis=1)
    return moved


def _tail_ratio(x: Array) -> Array:
    """About the normal distribution's tail beyond x, over its density there."""
    return (np.sqrt(x * x + 8 / math.pi) - x) * (math.pi / 4)
