"""`knn_graph`: exact, or through a temporary IVF index whose recall is measured on a sample of the rows."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from warpbook.index.base import IndexCall, as_recall
from warpbook.index.codecs.codec import StorageError
from warpbook.index.ivf.api import IVFIndex
from warpbook.index.plan import LISTS_PER_ROOT
from warpbook.ops import knn as exact
from warpbook.ops.kmeans import sample, sample_rows
from warpbook.runtime.arrays import Array, ArrayLike, array_module, is_cupy, to_host
from warpbook.runtime.checks import whole_number
from warpbook.runtime.memory import available_bytes, scratch_budget
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.results import Results, outputs
from warpbook.search.vectors import METRICS, Found, as_vectors, distance_type, require_finite

SAMPLED_ROWS = 2000
STANDARD_ERRORS = 2  # by which the sample's recall must exceed the one asked for
TRAINING_ROWS_PER_LIST, TRAINING_ITERATIONS = 128, 10  # less than `build_index`, for an index that is used once
SPARE_CANDIDATES = 0.25  # as a share of k; measuring these too makes up for the index's rounding
CANDIDATE_BYTES = 64  # its id and distance from the index, and from measuring it, with their copies


class Limits(NamedTuple):
    """Beyond these, exact search is quicker."""

    min_rows: int
    max_probed_share: float  # of the lists
    storages: tuple[str, ...]  # to try, quickest first


ON_GPU, ON_CPU = Limits(600_000, 1 / 16, ("int8", "float16")), Limits(60_000, 1 / 8, ("float32",))


def knn_graph(
    x: ArrayLike,
    k: int,
    metric: str = "l2",
    recall: float = 1.0,
    *,
    return_distances: bool = True,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """The k other rows of `x` nearest to each of its rows, as (distances, ids) or as ids alone.

    A row is never its own neighbour, but its duplicates are. With a `recall` below 1, at least that share of the
    neighbours are true ones, as measured on a sample, and the rest are a little farther. Distances are always exact.
    The other arguments are as in `knn`.

    >>> wb.knn_graph(np.float32([[0], [0], [5]]), 1)[1].tolist()
    [[1], [0], [0]]
    """
    if as_recall(recall) < 1 and metric in METRICS:
        k = whole_number(k, "k", at_least=1)
        with IndexCall("knn_graph", device, x, *outputs(out)) as call:
            rows = call.reach(as_vectors(x, "x"))
            if (search := _approximate_search(call, rows, k, metric, recall, max_memory)) is not None:
                results = Results(call, (rows,), k, metric, distance_type(rows.dtype), return_distances, out)
                blocks = chunk_slices(len(rows), search.block_rows, progress=progress)
                return results.collect((block, search.neighbours(block)) for block in blocks)
    return exact.knn_graph(
        x,
        k,
        metric,
        return_distances=return_distances,
        out=out,
        device=device,
        max_memory=max_memory,
        progress=progress,
    )


class GraphSearch(NamedTuple):
    """Finds the neighbours of rows of `x`: the index lists candidates, and those are measured exactly."""

    call: IndexCall
    x: Array
    k: int
    metric: str
    budget: int  # bytes, for each search; and as much for a block of rows and their candidates
    lists: IVFIndex | None = None  # without it, every row is a candidate
    nprobe: int = 1

    @property
    def candidates(self) -> int:
        return 1 + self.k + math.ceil(SPARE_CANDIDATES * self.k)

    @property
    def block_rows(self) -> int:
        uploaded = 0 if self.call.holds(self.x) else self.x[0].nbytes
        return max(1, self.budget // (uploaded + CANDIDATE_BYTES * self.candidates))

    def neighbours(self, rows: slice | Array) -> Found:
        """Of the rows in a slice, or with these numbers. A row whose lists hold too few is searched exactly."""
        numbers = self.call.place(np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows)
        queries = self.call.place(self.x[rows])
        distances, ids = self._search(queries, numbers)
        if len(short := array_module(ids).flatnonzero(ids[:, -1] < 0)):
            distances[short], ids[short] = self._replace(lists=None)._search(queries[short], numbers[short])
        return distances, ids

    def _search(self, queries: Array, numbers: Array) -> Found:
        options: dict[str, Any] = {"metric": self.metric, "device": self.call.device, "max_memory": self.budget}
        if self.lists is None:
            candidates = exact.knn(queries, self.x, self.k + 1, return_distances=False, **options)
        else:
            candidates = self.lists.search(queries, self.candidates, self.nprobe, max_memory=self.budget)[1]
        others = array_module(candidates).where(candidates == numbers[:, None], -1, candidates)
        found: Found = exact.rerank(queries, self.x, others, self.k, **options)
        return found


def _approximate_search(
    call: IndexCall, x: Array, k: int, metric: str, recall: float, max_memory: int | None
) -> GraphSearch | None:
    """One that reaches the recall, or None where exact search would be as quick, or no index fits."""
    limits, nlist = (
        ON_CPU if call.card is None else ON_GPU,
        1 << round(math.log2(LISTS_PER_ROOT * max(1, len(x)) ** 0.5)),
    )
    most_probes = int(limits.max_probed_share * nlist)
    if len(x) < limits.min_rows or not x.size or 4 * k > limits.max_probed_share * len(x):
        return None
    if (
        call.card is not None
        and not is_cupy(x)
        and max_memory is None
        and 2 * x.nbytes <= available_bytes(2 * x.nbytes)
    ):
        x = call.place(x)
    budget = scratch_budget(call.card, max_memory) // (1 if max_memory is None else 2)
    search, sampled = GraphSearch(call, x, k, metric, budget), sample_rows(len(x), SAMPLED_ROWS, seed=0)
    try:
        limit = search.neighbours(sampled)[0][:, -1:]
    except ValueError:
        require_finite(x, "x")
        raise

    for storage in limits.storages:
        with suppress(StorageError, MemoryError):
            index = IVFIndex(x.shape[1], nlist, metric, storage, device=call.device)
            index._train(sample(x, TRAINING_ROWS_PER_LIST * nlist, seed=1), iterations=TRAINING_ITERATIONS)
            index.add(x, max_memory=max_memory)
            if tuned := _with_fewest_probes(search._replace(lists=index), sampled, limit, recall, most_probes):
                return tuned
    return None


def _with_fewest_probes(
    search: GraphSearch, sampled: Array, limit: Array, recall: float, most_probes: int
) -> GraphSearch | None:
    """A neighbour is a true one if it is no farther than `limit`, the true k-th. So ties and copies count rightly."""

    def suffices(nprobe: int) -> bool:
        distances, ids = search._replace(nprobe=nprobe)._search(queries, numbers)
        is_near = distances <= limit if search.metric == "l2" else distances >= limit
        recalls = to_host((is_near & (ids >= 0)).sum(axis=1)) / search.k
        return bool(recalls.mean() - STANDARD_ERRORS * recalls.std() / math.sqrt(len(recalls)) >= recall)

    queries, numbers = search.call.place(search.x[sampled]), search.call.place(sampled)
    too_few, enough = 0, max(1, most_probes // 16)
    while not suffices(enough):
        if enough >= most_probes:
            return None
        too_few, enough = enough, min(2 * enough, most_probes)
    while enough - too_few > max(1, enough // 16):
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffices(middle) else (middle, enough)
    return search._replace(nprobe=enough)
