"""The quickest way, on a GPU: each query probes the lists nearest to it in int8, and its best rows are measured."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warpbook.index.graph import plan
from warpbook.index.graph.centres import Centres, cheapest_centres
from warpbook.index.graph.search import Answers, Search, Truth, on_host
from warpbook.index.graph.space import Space
from warpbook.ops.kmeans import sample
from warpbook.ops.knn import nearest_among, rerank_prepared
from warpbook.runtime.arrays import Array, is_cupy, to_host
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_ROWS, WARP, ceil_div, compile_ahead, kernel, launch
from warpbook.runtime.lazy import cp
from warpbook.runtime.matrix import Matrix, matrix
from warpbook.runtime.memory import available_bytes
from warpbook.runtime.streaming import chunk_slices, stream_rows, upload
from warpbook.runtime.structs import Pointer, Struct, f32, i32
from warpbook.search.vectors import PREPARING_BYTES, Found, needs_preparing, prepare

SOURCE = Path(__file__).parent / "kernels" / "lists.cu"
SCALING_ROWS, UNCLIPPED_SHARE = 256, 0.95
TRIAL_SAMPLES = 15  # Trying some number of probes takes as long as the search does for so many samples.
MOST_FAILED = 0.05  # of the queries, that have too many candidates and so are searched exactly


class Rounding(Struct, source=SOURCE):
    vectors: Matrix
    origin: Pointer
    packed: Pointer
    biases: Pointer
    slabs: i32
    factor: f32


class Join(Struct, source=SOURCE):
    tasks: Pointer
    queries: Pointer
    rows: Pointer
    biases: Pointer
    order: Pointer
    visitors: Pointer
    maxima: Pointer
    thresholds: Pointer
    marks: Pointer
    counts: Pointer
    candidates: Pointer
    query_count: i32
    capacity: i32
    bucket_shift: i32


class Packed(NamedTuple):
    vectors: Array  # int8
    biases: Array


class Probing(NamedTuple):
    """The lists that some queries visit. Each pair has the nearest of them first, and then all."""

    join: Join
    marks: list[Array]  # a bit for each query and list
    visits: Array  # for each list


def search_lists(search: Search, truth: Truth) -> Answers | None:
    """None if lists cannot serve this search, or do not reach its recall with few enough probes."""
    card, (rows, dim) = search.call.card, search.rows.shape
    if card is None or not (tiling := plan.tiling(card, dim)):
        return None
    copies = is_cupy(search.rows) and needs_preparing(search.rows.dtype, search.metric)
    needed = rows * (tiling.packed_bytes + plan.ROW_BYTES + copies * PREPARING_BYTES * dim) + 2 * search.budget
    if not plan.suits_lists(rows, search.k, search.metric) or available_bytes(needed) < needed:
        return None
    compile_ahead(card, *((SOURCE, name) for name in tiling.kernels))
    space = Space.around(search.call, search.rows, search.metric == "cosine")
    centres, estimate = cheapest_centres(search, truth, space)
    if estimate.share > plan.MOST_PROBED_SHARE:
        return None
    lists = Lists(search, card, tiling, space, centres)

    def suffices(probes: int) -> bool:
        distances, ids = on_host(lists.answers(truth.numbers, probes))
        failed, limit = ids[:, -1:] < 0, truth.distances[:, -1:]  # by distance, so that ties and copies count rightly
        are_near = distances <= limit if search.metric == "l2" else distances >= limit
        return failed.mean() <= MOST_FAILED and search.has_recall(are_near | failed)

    most = min(2 * estimate.probes + plan.LEAST_NEAREST, plan.most_probes(lists.count))
    closeness = min(TRIAL_SAMPLES * len(truth.numbers) / len(search.queries), 1 / 8)
    if (enough := plan.fewest_probes(suffices, estimate.probes, most, closeness)) is None:
        return None
    # Queries from one list probe much the same others, so a block of them reads fewer.
    return lists.answers(to_host(lists.order) if search.is_graph else np.arange(len(search.queries)), enough)


class Lists:
    """The rows in int8, each in the list of its nearest of `count` centres."""

    def __init__(self, search: Search, card: Card, tiling: plan.Tiling, space: Space, centres: Centres) -> None:
        self._search, self._card, self._tiling, self._space, rows = search, card, tiling, space, search.rows
        self.count, self._full = len(centres.values), prepare(rows, search.metric) if is_cupy(rows) else rows
        origin = np.median(some := to_host(space.clipped(sample(rows, SCALING_ROWS, 0))), axis=0)
        peak = float(np.quantile(abs(some - origin).max(axis=1), UNCLIPPED_SHARE))
        self._origin, self._factor = upload(origin), 127 / max(peak, 1e-15)
        self._centres, self._rows, labels = self._packed(centres.values), self._empty(len(rows)), []
        self._centres.biases[:] -= cp.fmin(centres.spreads * (self._factor**2 / 2), -plan.NO_SCORE / 4).astype(np.int32)
        for span, chunk, _ in stream_rows(card, rows, max(1, search.budget // (4 * (rows[0].nbytes + some[0].nbytes)))):
            labels.append(centres.labels(chunk := space(chunk)))
            self._packed(chunk, Packed(*(array[span] for array in self._rows)))
        self.order = cp.argsort(joined := cp.concatenate(labels)).astype(np.int32)
        self._spans = plan.spans(to_host(cp.bincount(joined, minlength=self.count)), tiling)

    def answers(self, numbers: Array, probes: int) -> Answers:
        """A query with too many candidates gets no neighbours.

        Measuring waits for the card, so a block is measured only once the next one's probing is under way.
        """
        search = self._search
        waiting: list[tuple[Array, Array, Array]] = []
        size = plan.block_queries(search.budget, search.queries[0].nbytes, self._tiling, self.count, probes, search.k)
        for block in chunk_slices(len(numbers), size):
            probing = self.probing(queries := search.take(search.queries, numbers[block]), probes)
            measured = [self._measured(*earlier) for earlier in waiting]
            waiting = [(numbers[block], queries, self.candidates(probing, probes))]
            del probing
            yield from measured
        yield from (self._measured(*last) for last in waiting)

    def probing(self, queries: Array, probes: int) -> Probing:
        count, stride = len(queries), plan.centre_stride(probes)
        join = Join(
            tasks=self._centre_tasks(self.count, count),
            queries=self._packed(self._space(queries)).vectors,
            rows=self._centres.vectors,
            biases=self._centres.biases,
            order=None,
            visitors=None,
            maxima=cp.full((count, plan.BUCKETS), plan.NO_SCORE, np.int32),
            thresholds=cp.empty(count, np.int32),
            marks=None,
            counts=None,
            candidates=None,
            query_count=count,
            capacity=0,
            bucket_shift=plan.bucket_shift(self.count // stride // TILE_ROWS, 1),
        )
        sampled = cp.arange(0, self.count, stride, dtype=np.int32)
        self._launch("MAXIMA", join.replaced(tasks=self._centre_tasks(len(sampled), count), order=sampled))
        marks, visits = [], cp.empty((2, self.count), np.int32)
        for wanted, counts in zip((plan.nearest_probes(probes), probes), visits, strict=True):
            self._find_thresholds(join, plan.bucket_rank(wanted / stride, len(sampled)))
            marks.append(cp.empty((self.count // WARP, count), np.uint32))
            self._launch("MARKS", join.replaced(marks=marks[-1]))
            self._list_visitors(marks[-1], counts)
        return Probing(join, marks, visits)

    def candidates(self, probing: Probing, probes: int) -> Array:
        """The numbers of each query's best rows by their int8 scores."""
        (join, marks, visits), k = probing, self._search.k + self._search.is_graph
        count, capacity, (nearest, all_visits) = join.query_count, plan.capacity(k), to_host(visits)
        tiles = plan.nearest_probes(probes) * ceil_div(len(self.order), self.count * TILE_ROWS)
        join = join.replaced(
            rows=self._rows.vectors,
            biases=self._rows.biases,
            order=self.order,
            counts=cp.zeros(count, np.int32),
            candidates=cp.empty((count, capacity, 2), np.int32),
            capacity=capacity,
            bucket_shift=plan.bucket_shift(tiles, plan.LEAST_ROUNDS),
        )
        join.maxima.fill(plan.NO_SCORE)
        self._launch("MAXIMA", self._visiting(join, marks[0], visits[0], nearest))
        self._find_thresholds(join, k)
        self._launch("CANDIDATES", self._visiting(join, marks[1], visits[1], all_visits))
        ids = cp.full((count, k + math.ceil(plan.SPARE_CANDIDATES * k)), -1, np.int64)
        launch(self._card, SOURCE, "keep_best<>", WARP * count, join, ids, ids.shape[1])
        return ids

    def _measured(self, numbers: Array, queries: Array, ids: Array) -> tuple[Array, Found]:
        search, metric = self._search, self._search.metric
        if search.is_graph:
            ids = cp.where(ids == upload(numbers)[:, None], -1, ids)
        if is_cupy(self._full):
            return numbers, rerank_prepared(self._card, prepare(queries, metric), self._full, ids, search.k, metric)
        return numbers, nearest_among(search.call, queries, self._full, ids, search.k, metric, search.max_memory)

    def _centre_tasks(self, centres: int, queries: int) -> Array:
        return upload(plan.centre_tasks(self._card, self._tiling, centres, queries))

    def _empty(self, count: int) -> Packed:
        return Packed(cp.empty((count, self._tiling.packed_bytes), np.int8), cp.empty(count, np.int32))

    def _packed(self, vectors: Array, out: Packed | None = None) -> Packed:
        out = out or self._empty(len(vectors))
        rounding = Rounding(
            vectors=matrix(vectors),
            origin=self._origin,
            packed=out.vectors,
            biases=out.biases,
            slabs=self._tiling.slabs,
            factor=self._factor,
        )
        launch(self._card, SOURCE, "round_vectors<>", WARP * len(vectors), rounding)
        return out

    def _launch(self, reading: str, join: Join) -> None:
        if len(join.tasks):
            function = kernel(self._card, SOURCE, self._tiling.kernel(reading))
            function(len(join.tasks), join, shared=self._tiling.shared)

    def _find_thresholds(self, join: Join, rank: int) -> None:
        count = join.query_count
        launch(self._card, SOURCE, "find_thresholds<>", WARP * count, join.maxima, join.thresholds, count, rank)

    def _list_visitors(self, marks: Array, counts: Array, ends: Array = None, visitors: Array = None) -> None:
        kernel(self._card, SOURCE, "list_visitors<>")(len(marks), marks, marks.shape[1], counts, ends, visitors)

    def _visiting(self, join: Join, marks: Array, counts: Array, counts_on_host: Array) -> Join:
        """The join of each list with the queries that have marked its centre."""
        ends = counts_on_host.cumsum(dtype=np.int32)
        self._list_visitors(marks, counts, upload(ends), visitors := cp.empty(int(ends[-1]), np.int32))
        return join.replaced(tasks=upload(plan.tasks(self._spans, counts_on_host, plan.TASK_VISITS)), visitors=visitors)
