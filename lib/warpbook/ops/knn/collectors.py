"""What becomes of the rows that a search of one chunk turns up: the best k are kept, or those within a radius."""

import math
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np

from warpbook.ops.knn import exact, plan
from warpbook.ops.knn.nominating import Job, Launch, Nominees, enqueue_all
from warpbook.ops.knn.structs import KERNELS
from warpbook.runtime.arrays import Array
from warpbook.runtime.kernels import ceil_div, kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import chunk_slices
from warpbook.runtime.structs import Pointer, Struct, f64, i64
from warpbook.search.merging import merge
from warpbook.search.ranges import are_within
from warpbook.search.vectors import Found, NotFiniteError

SOURCE = KERNELS / "collect.cu"
SCORE_RANGE = {1: 2**28, 2: 2**60}  # by the bytes of a packed value
NOMINEES_PER_BLOCK, MOST_SHARES = 1024, 32  # of a range search: short blocks even out the queries, but empty ones cost

Hits: TypeAlias = Callable[[Array, Array, Array], None]  # takes flat query numbers, distances and row numbers


class Nearest(Struct, source=SOURCE):
    distances: Pointer
    ids: Pointer
    k: i64
    score_range: f64
    capacity: i64
    spill: Pointer


class Within(Struct, source=SOURCE):
    queries: Pointer
    distances: Pointer
    ids: Pointer
    shares: i64


class Collector(Protocol):
    """Each row reaches a query's collector once, by one of these methods. Queries and rows are given by number."""

    k: int  # 0 for no limit
    limit: float  # no farther row is wanted; a similarity is negated

    def take_nominees(self, nominees: Nominees) -> Array:
        """Measures them, and gives the slots that are left in doubt. None of their nominees is kept."""

    def take_all(self, rows: Array, numbers: Array | None, queries: Array | None) -> None:
        """Measures every pair. None stands for all rows, or for all queries."""

    def take_zeros(self, numbers: Array, queries: Array) -> None:
        """Takes pairs whose score is known to be 0."""


class BestK:
    def __init__(self, job: Job, k: int, dtype: np.dtype[Any]) -> None:
        self._job, self._dtype, self.k, self.limit = job, dtype, k, math.inf
        self.found: Any = None  # with k columns, or fewer if there are no more rows

    def take_nominees(self, nominees: Nominees) -> Array:
        launch, out = self.launch_for(nominees)
        enqueue_all([launch], bytes(nominees.search) + bytes(out))
        return nominees.doubts()

    def launch_for(self, nominees: Nominees) -> tuple[Launch, Nearest]:
        """It takes their `search`, and then this struct."""
        (card, queries, metric), rows = self._job[:3], nominees.packed.rows
        if self.found is None:
            self.found = cp.empty((len(queries), self.k), self._dtype), cp.empty((len(queries), self.k), np.int64)
        count, entry_bytes = nominees.search.slot_count, 2 * self._dtype.itemsize
        threads, capacity, spills = plan.plan_collecting(card, count, self.k, rows.itemsize, entry_bytes)
        out = Nearest(
            distances=self.found[0],
            ids=self.found[1],
            k=self.k,
            score_range=SCORE_RANGE[nominees.packed.value_bytes],
            capacity=capacity,
            spill=cp.empty(count * capacity * entry_bytes, np.uint8) if spills else None,
        )
        name = f"collect_nearest<{exact.template(queries, rows, metric)}, {threads}, {str(spills).lower()}>"
        return Launch(kernel(card, SOURCE, name), count, 0 if spills else capacity * entry_bytes), out

    def take_all(self, rows: Array, numbers: Array | None, queries: Array | None) -> None:
        job = self._job
        for some, vectors in _copies(job, queries):
            found = exact.search(job.card, vectors, rows, self.k, job.metric, job.pair_bytes, job.scratch, numbers)
            self._merge(some, found)

    def take_zeros(self, numbers: Array, queries: Array) -> None:
        ids = cp.broadcast_to(numbers[: self.k], (len(queries), min(self.k, len(numbers))))
        self._merge(cp.asarray(queries, np.int64), (cp.zeros(ids.shape, self._dtype), ids))

    def _merge(self, queries: Array | None, found: Found) -> None:
        if queries is None:
            self.found = found
            return
        distances, ids = self.found
        merged = merge([(distances[queries], ids[queries]), found], self.k, self._job.metric)
        distances[queries], ids[queries] = merged


class InRange:
    def __init__(self, job: Job, limit: float, dtype: np.dtype[Any], hits: Hits) -> None:
        """`limit` is the last distance or score that is wanted."""
        self._job, self._dtype, self._hits, self._farthest = job, dtype, hits, limit
        self.k, self.limit = 0, limit if job.metric == "l2" else -limit

    def take_nominees(self, nominees: Nominees) -> Array:
        (card, queries, metric), counts = self._job[:3], nominees.counts()
        counts = np.where(counts > nominees.search.capacity, 0, counts)
        room, shares = int(counts.sum()), min(MOST_SHARES, ceil_div(int(counts.max()) + 1, NOMINEES_PER_BLOCK))
        found = cp.empty(room, np.int32), cp.empty(room, self._dtype), cp.empty(room, np.int64)
        out = Within(queries=found[0], distances=found[1], ids=found[2], shares=shares)
        function = kernel(card, SOURCE, f"collect_within<{exact.template(queries, nominees.packed.rows, metric)}>")
        function((len(counts), shares), nominees.search, out)
        doubts, hits = nominees.doubts(), int(nominees.status()["hits"])
        self._hits(found[0][:hits].astype(np.int64), found[1][:hits].copy(), found[2][:hits].copy())
        return doubts

    def take_all(self, rows: Array, numbers: Array | None, queries: Array | None) -> None:
        job = self._job
        for some, vectors in _copies(job, queries):
            budget = job.pair_bytes // 4  # the rest is for finding the hits
            for first, start, tile in exact.all_distances(
                job.card, vectors, rows, 0, job.metric, budget, job.scratch, numbers
            ):
                if not cp.isfinite(tile).all():
                    raise NotFiniteError
                query, row = cp.nonzero(are_within(tile, self._farthest, job.metric))
                distances, query, row = tile[query, row], query + first, row + start
                self._hits(query if some is None else some[query], distances, row if numbers is None else numbers[row])

    def take_zeros(self, numbers: Array, queries: Array) -> None:
        if self.limit >= 0:
            for query in queries.tolist():
                self._hits(cp.full(len(numbers), query, np.int64), cp.zeros(len(numbers), self._dtype), numbers)


def _copies(job: Job, queries: Array | None) -> Any:
    """The numbers and vectors of these queries, as many at a time as there is memory for."""
    if queries is None:
        yield None, job.queries
        return
    for span in chunk_slices(len(queries), max(1, job.spare_bytes // 4 // job.queries[0].nbytes)):
        some = cp.asarray(queries[span], np.int64)
        yield some, job.queries[some]
