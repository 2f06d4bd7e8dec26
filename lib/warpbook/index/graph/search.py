"""What a search at a recall is asked, the exact searches that it is built on, and how its recall is judged."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from warpbook.index.base import IndexCall
from warpbook.ops.kmeans import sample_rows
from warpbook.ops.knn import StoredRows, without_self
from warpbook.runtime.arrays import Array, array_module, to_host
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import chunk_slices, counting_rows
from warpbook.search.filters import RowFilter
from warpbook.search.sources import gathered
from warpbook.search.vectors import Found

SAMPLED_QUERIES = 4000
STANDARD_ERRORS = 2  # by which the sample's recall must exceed the one asked for

Answers: TypeAlias = Iterator[tuple[Array, Found]]  # the numbers of some queries, on the host, and their neighbours


class Truth(NamedTuple):
    """The true neighbours of a sample of the queries, on the host."""

    numbers: Array
    distances: Array
    ids: Array


class Search(NamedTuple):
    """The queries and the rows each lie on the call's device or on the host."""

    call: IndexCall
    queries: Array
    rows: Array
    k: int
    metric: str
    is_graph: bool  # if so, the queries are the rows, and none may find itself
    recall: float
    budget: int  # bytes for each step, beside an exact search's own
    max_memory: int | None  # for an exact search

    def take(self, x: Array, numbers: Array) -> Array:
        """Of the queries or the rows, on the device."""
        return gathered(np if self.call.card is None else cp, x, numbers)

    def exactly(self, numbers: Array, mask: Array | None = None) -> Answers:
        """Among the rows in the mask, or all."""
        rows = StoredRows.in_place(self.call.card, self.rows, self.metric)
        for block in chunk_slices(len(numbers), max(1, self.budget // self.queries[0].nbytes)):
            queries, k = self.take(self.queries, numbers[block]), self.k + self.is_graph
            for span, found in rows.nearest(queries, k, RowFilter(live=mask), self.max_memory):
                some = numbers[block][span]
                yield some, without_self(found, self.call.place(some)) if self.is_graph else found

    def completed(self, answers: Answers, progress: bool) -> Answers:
        """The same, and then exact ones for the queries that they left with too few neighbours."""
        given, short = [], []
        with counting_rows(len(self.queries), progress) as count:
            for numbers, found in answers:
                given.append(numbers)
                short.append(found[1][:, -1] < 0)  # read only at the end, so that the card stays busy
                yield numbers, found
                count(len(numbers))
        yield from self.exactly(np.concatenate(given)[to_host(array_module(short[0]).concatenate(short))])

    def truth(self) -> Truth:
        numbers = sample_rows(len(self.queries), SAMPLED_QUERIES, seed=0)
        return Truth(numbers, *on_host(self.exactly(numbers)))

    def has_recall(self, are_found: Array) -> bool:
        """From a row of booleans for each sampled query. The margin also allows for one more that finds nothing."""
        recalls = np.count_nonzero(are_found, axis=1) / are_found.shape[1]
        margin = STANDARD_ERRORS * recalls.std() / math.sqrt(len(recalls)) + 1 / len(recalls)
        return bool(recalls.mean() - margin >= self.recall)


def on_host(answers: Answers) -> Found:
    distances, ids = map(np.concatenate, zip(*(map(to_host, found) for _, found in answers), strict=True))
    return distances, ids
