"""Takes a search from the caller's ids and conditions to a store, and its results back."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from warpbook.index.attributes.conditions import Where
from warpbook.index.attributes.key_sets import filters_by_key
from warpbook.index.attributes.matching import no_attributes
from warpbook.index.attributes.table import Table
from warpbook.runtime.arrays import Array, array_module, is_cupy
from warpbook.runtime.call import Call
from warpbook.runtime.lazy import cp
from warpbook.search.filters import Filter
from warpbook.search.ranges import RangeCollector, Ranges
from warpbook.search.vectors import Blocks

FEWEST_STAGED, MOST_STAGED = 4 << 20, 64 << 20  # bytes


class Queries(NamedTuple):
    """Queries with their filters, and the table of the rows among which they search."""

    vectors: Array
    filter: Filter = Filter()
    where: Where | None = None
    table: Table | None = None
    joins_marks: bool = True  # whether the store can search together queries that each have `Marked` keys
    max_memory: int | None = None
    staged: Callable[[], Array] | None = None  # gives the vectors in pinned memory

    def some(self, numbers: Array) -> "Queries":
        """Those with these ascending numbers."""
        if len(numbers) == len(self.vectors):
            return self
        where, listed = self.where, numbers.tolist()
        if where is not None and where.choices is not None:
            where = Where.of_each(where.conditions[where.choices[number]] for number in listed)
        return self._replace(
            vectors=_rows(self.vectors, numbers), filter=self.filter.of(listed), where=where, staged=None
        )

    def by_filter(self, call: Call) -> Iterable[tuple[Array, Filter]]:
        """The ascending numbers of some queries, with their filter as the store takes it."""
        if self.table is None:
            return [(np.arange(len(self.vectors)), self.filter_by_id())]
        asked = self.filter, self.where, len(self.vectors), self.joins_marks, self.max_memory
        return filters_by_key(call.card, self.table, *asked)

    def nearest(self, call: Call, search: Callable[[Array, Filter], Blocks]) -> Blocks:
        """`search` is the store's."""
        if self.table is None:
            return search(self.vectors, self.filter_by_id())
        table = self.table
        if self.where is None and not self.filter:
            return ((rows, (found[0], table.ids_of(found[1]))) for rows, found in search(self.vectors, self.filter))
        return self._nearest_by_key(call, table, search)

    def _nearest_by_key(self, call: Call, table: Table, search: Callable[[Array, Filter], Blocks]) -> Blocks:
        for members, filter in self.by_filter(call):
            whole = len(members) == len(self.vectors)
            vectors = self.staged() if whole and self.staged else _rows(self.vectors, members)
            for rows, (distances, keys) in search(vectors, filter):
                yield rows if whole else members[rows], (distances, table.ids_of(keys))

    def within(
        self, call: Call, search: Callable[[Array, Filter], Ranges], metric: str, most: int | None, ties_by_id: bool
    ) -> Ranges:
        """`search` is the store's, which may order equal distances by what it takes for ids."""
        if self.table is None:
            return search(self.vectors, self.filter_by_id())
        xp, hits = array_module(self.table.ids), None
        for members, filter in self.by_filter(call):
            offsets, distances, keys = map(call.place, search(_rows(self.vectors, members), filter))
            ids = self.table.ids.take(keys)
            if len(members) == len(self.vectors) and not ties_by_id:
                return Ranges(offsets, distances, ids)
            hits = hits or RangeCollector(xp, len(self.vectors), metric, distances.dtype, most)
            hits.add(call.place(members)[xp.searchsorted(offsets[1:], xp.arange(len(ids)), "right")], distances, ids)
        assert hits is not None
        return hits.finish()

    def filter_by_id(self) -> Filter:
        if self.where is not None and any(condition is not None for condition in self.where.conditions):
            raise no_attributes()
        return self.filter


def staging(vectors: Array) -> Callable[[], Array] | None:
    """Starts to copy many queries to pinned memory, which takes about as long as working out their conditions."""
    if is_cupy(vectors) or not FEWEST_STAGED <= vectors.nbytes <= MOST_STAGED:
        return None
    pinned = np.ndarray(vectors.shape, vectors.dtype, cp.cuda.alloc_pinned_memory(vectors.nbytes))
    copier = ThreadPoolExecutor(1)
    copying = copier.submit(np.copyto, pinned, vectors)
    copier.shutdown(wait=False)
    return lambda: copying.result() or pinned


def _rows(vectors: Array, numbers: Array) -> Array:
    return vectors if len(numbers) == len(vectors) else vectors[array_module(vectors).asarray(numbers, np.int64)]
