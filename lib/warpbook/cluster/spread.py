"""Searches the workers' indexes as one. The client makes every choice that one index would, from all their rows.

So an answer does not depend on how the rows are spread. Each round is one call to each worker.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from warpbook.cluster.placement import State
from warpbook.cluster.workers import Plugin, Workers
from warpbook.index import layers, shortlists, stopping
from warpbook.index.distinct import distinct_blocks
from warpbook.index.ivf import parts, sampling
from warpbook.index.ivf.parts import Best
from warpbook.index.ivf.search import set_sizes
from warpbook.index.searching import Queries
from warpbook.index.stopping import Probing, Rule
from warpbook.runtime.arrays import Array
from warpbook.runtime.call import Call
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.ranges import RangeCollector, Ranges
from warpbook.search.results import Results
from warpbook.search.vectors import Blocks, Found, padding

SAMPLED_IDS = 1 << 24  # about so many are on the client at one time

Question = Callable[[Any], Any]  # takes a worker's index


class Group(NamedTuple):
    """Queries whose first round is the same."""

    members: Array
    start: int  # probes
    rule: Rule | None
    length: int = 0  # of the shortlists, or without `refine` of the results
    misses: float = 0  # of the shortlists


class Spread:
    """One state of a sharded index. Any of its methods raises `Lost` if a worker is."""

    def __init__(self, workers: Workers, state: State) -> None:
        self.state, self.empty, self._workers = state, state.empty, workers
        self.holders = [worker for worker, held in state.held.items() if held.rows]
        self.rows, self.nlist, self.metric = state.rows, self.empty.nlist, self.empty.metric

    def ask(self, *questions: Question) -> list[tuple[Any, ...]]:
        """For each question, the answer of every worker that has rows."""
        if not (questions and self.holders):
            return [()] * len(questions)
        requests = {worker: partial(_answers, questions, self.state.held[worker].future.key) for worker in self.holders}
        return list(zip(*self._workers.call(requests), strict=True))

    def probing(self) -> Probing:
        """With a rule for the rows that there are now."""
        return layers.probing_for(self.empty, self.rows, self.rules)

    def rules(self) -> Callable[[float], Rule]:
        def deep_search(picked: Array, count: int, exactly: bool) -> sampling.Neighbours:
            queries, ids, lists = self.sample(picked)
            queries = sampling.with_blends(queries)
            search = partial(parts.best, asked=Queries(queries), nprobe=self.nlist, count=count, refines=False)
            found = _merged(self.ask(partial(search, exactly=exactly))[0])
            is_own = (found.ids[: len(ids)] == ids[:, None]) & (found.lists[: len(ids)] == lists[:, None])
            return sampling.Neighbours(queries, found.scores.astype(np.float64), found.lists, found.ids, is_own)

        return sampling.rules_by(deep_search, self.empty._store, self.rows)

    def sample(self, picked: Array) -> tuple[Array, Array, Array]:
        """The vectors, ids and lists of the rows with these numbers, if all are counted by list and then by id."""
        sizes = np.sum(self.ask(attrgetter("list_sizes"))[0], axis=0)
        lists: Array = np.cumsum(sizes).searchsorted(picked, "right")
        ranks, ids = picked - (np.cumsum(sizes) - sizes)[lists], np.empty(len(picked), np.int64)
        for some in chunk_slices(len(picked), max(1, SAMPLED_IDS * self.nlist // self.rows)):
            labels, held = map(np.concatenate, zip(*self.ask(partial(parts.ids_in, lists=lists[some]))[0], strict=True))
            order = np.lexsort((held, labels))
            ids[some] = held[order[labels[order].searchsorted(lists[some]) + ranks[some]]]
        vectors = np.empty((len(ids), self.empty.dim), np.float32)
        for places, own in self.ask(partial(look_up, "reconstruct", ids))[0]:
            vectors[places] = own
        return vectors, ids, lists

    def search(self, asked: Queries, k: int, probing: Probing, distinct: bool = False, **options: Any) -> Found:
        call, dtype = Call("cpu"), np.dtype(np.float32)
        results, nearest = (
            Results(call, (asked.vectors,), k, self.metric, dtype, True),
            partial(self._nearest, probing, options),
        )
        blocks = (
            distinct_blocks(call, nearest, asked, k, self.rows, self.metric, dtype) if distinct else nearest(asked, k)
        )
        return results.collect(blocks)  # type: ignore[no-any-return]

    def range_search(self, asked: Queries, radius: float, probing: Probing, most: int | None, **options: Any) -> Ranges:
        hits = RangeCollector(np, len(asked.vectors), self.metric, np.float32, most)
        groups, within = (
            list(self._groups(asked, None, probing)),
            partial(parts.within, radius=radius, most=most, **options),
        )
        questions = [
            partial(within, asked=asked.some(own), rule=rule or Rule(start)) for own, start, rule, *_ in groups
        ]
        for (members, *_), answers in zip(groups, self.ask(*questions), strict=True):
            for offsets, distances, ids in answers:
                hits.add(np.repeat(members, np.diff(offsets)), distances, ids)
        return hits.finish()

    def _groups(self, asked: Queries, k: int | None, probing: Probing) -> Iterator[Group]:
        count, where = len(asked.vectors), asked.where
        has_condition = np.array([each is not None for each in where.conditions] if where else [False])
        is_filtered = has_condition[np.zeros(count, int) if not where or where.choices is None else where.choices]
        is_filtered |= bool(asked.filter)
        if not is_filtered.all():
            rule = probing.rule_for(k, is_filtered=False)
            yield Group(np.flatnonzero(~is_filtered), probing.first_by(rule, self.nlist), rule)
        if is_filtered.any():
            if layers.has_attributes(self.empty):  # then a set counts by its rows, which only the workers know
                counting = partial(parts.sizes, asked=asked._replace(vectors=asked.vectors[:, :0]))
                allowed, denied = np.sum(self.ask(counting)[0], axis=0)
            else:
                allowed, denied = set_sizes(asked.filter_by_id(), count, self.rows)
            first = probing.first_by(rule := probing.rule_for(k, is_filtered=True), self.nlist)
            shares = stopping.shares_of(allowed, denied, self.rows).tolist()
            starts = np.array([stopping.start_for(rule, first, self.nlist, share) for share in shares])
            for start in np.unique(starts[is_filtered]).tolist():
                members = np.flatnonzero(is_filtered & (starts == start))
                yield Group(members, start, stopping.rule_from(start, rule))

    def _nearest(self, probing: Probing, options: dict[str, Any], asked: Queries, k: int) -> Blocks:
        """Queries whose shortlists turn out too short are asked again, all at once."""
        refine, waiting = self.empty.refine, []
        for group in self._groups(asked, k, probing):
            misses = shortlists.misses_for(probing, group.rule, self.nlist) if refine else 0
            length = shortlists.first_length(k, refine, misses, self.rows) or min(k, self.rows)
            waiting.append(group._replace(length=length, misses=misses))
        while waiting:
            groups, waiting = waiting, []
            for group, best in self._best(groups, options, asked, k):
                times = np.zeros(len(group.members), np.uint8)
                if group.misses and group.length < self.rows:
                    times = shortlists.growths(best.scores, best.refined, k, group.misses)
                yield group.members[times == 0], self._ranked(_part(best, times == 0), k)
                for own in np.unique(times[times > 0]).tolist():
                    length = shortlists.grown(group.length, own, self.rows)
                    waiting.append(group._replace(members=group.members[times == own], length=length))

    def _best(
        self, groups: list[Group], options: dict[str, Any], asked: Queries, k: int
    ) -> Iterator[tuple[Group, Best]]:
        """For parts of the groups. All first rounds are one call, and all second rounds another."""
        watched = [min(max(k, group.rule.watched if group.rule else 0), self.rows) for group in groups]
        search, first, second = partial(parts.best, refines=bool(self.empty.refine), **options), list[Question](), []
        for (members, start, rule, length, _), rows in zip(groups, watched, strict=True):
            some = asked.some(members)
            first.append(partial(search, asked=some, nprobe=start, count=max(length, rows)))
            first.append(partial(parts.levels, queries=some.vectors, first=start) if rule and rule.steps else _nothing)

        answers, going_on = iter(self.ask(*first)), []
        for group, rows in zip(groups, watched, strict=True):
            members, start, rule, length, _ = group
            best, levels, wanted = _merged(next(answers)), next(answers)[0], np.full(len(members), start)
            if rule is not None:
                wanted = stopping.probes_for(rule, levels, best.scores[:, rows - 1], self.nlist)
            yield group._replace(members=members[wanted == start]), _part(best, (wanted == start, slice(length)))
            for nprobe in np.unique(wanted[wanted > start]).tolist():
                going_on.append(group._replace(members=members[wanted == nprobe]))
                second.append(partial(search, asked=asked.some(going_on[-1].members), nprobe=nprobe, count=length))
        yield from zip(going_on, map(_merged, self.ask(*second)), strict=True)

    def _ranked(self, best: Best, k: int) -> Found:
        if best.refined is not None:
            best = _in_order(best._replace(scores=best.refined), k)
        distances, ids = (best.scores if self.metric == "l2" else 0 - best.scores)[:, :k], best.ids[:, :k]
        return np.where(ids == -1, np.float32(padding(self.metric)), distances), ids


def _merged(each: Sequence[Best]) -> Best:
    joined = Best(*(None if arrays[0] is None else np.hstack(arrays) for arrays in zip(*each, strict=True)))
    return _in_order(joined, each[0].ids.shape[1])


def _in_order(best: Best, count: int) -> Best:
    """The first `count` by score, list and id. A missing row's score becomes infinite."""
    scores = np.where(best.ids == -1, np.inf, best.scores)
    order = scores.argsort()[:, : count + 1]
    ascending = np.take_along_axis(scores, order, axis=1)
    # Sorting by all three is slow, so that is done only where scores tie.
    tied = np.flatnonzero((ascending[:, 1:] == ascending[:, :-1]).any(axis=1))
    order[tied] = np.lexsort((best.ids[tied], best.lists[tied], best.ids[tied] == -1, scores[tied]))[:, : count + 1]
    return _part(best._replace(scores=scores), (np.arange(len(order))[:, None], order[:, :count]))


def _part(best: Best, places: Any) -> Best:
    return Best(*(None if array is None else array[places] for array in best))


def look_up(method: str, ids: Array, index: Any) -> tuple[Array, Any]:
    """The places of the ids that this index has, and what that method gives for them."""
    places = np.flatnonzero(np.isin(ids, index.ids))
    return places, getattr(index, method)(ids[places])


def _answers(questions: Sequence[Question], key: str, plugin: Plugin) -> list[Any]:
    return [question(plugin.get(key)[0]) for question in questions]


def _nothing(index: Any) -> None:
    pass
