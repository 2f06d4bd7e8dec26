"""Launches exact.cu: float64 distances for all pairs or for given candidates, and selection from them."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from warpbook.ops.knn import plan
from warpbook.ops.knn.structs import KERNELS
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, c_type, ceil_div, kernel, round_up
from warpbook.runtime.lazy import cp
from warpbook.runtime.matrix import Matrix, layout, matrix
from warpbook.runtime.streaming import chunk_slices
from warpbook.runtime.structs import Pointer, Struct, i64
from warpbook.search.filters import DeviceFilter, RowFilter
from warpbook.search.gpu_select import select
from warpbook.search.merging import merge
from warpbook.search.vectors import Found, NotFiniteError, distance_type

SOURCE = KERNELS / "exact.cu"
THREADS = 128
SHORT_ROW = 1024  # of candidates; up to here our own selection sorts several times faster than CuPy


class Pairs(Struct, source=SOURCE):
    queries: Matrix
    database: Matrix
    numbers: Pointer
    width: i64
    distances: Pointer
    ids: Pointer


class Denial(Struct, source=SOURCE):
    filter: DeviceFilter
    ids: Pointer
    queries: Pointer
    rows: Pointer
    count: i64
    width: i64


class Scratch:
    """The large buffers of one search. Freed between tiles, they would be cut up for small arrays, and replaced."""

    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}

    def empty(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """An array in place of the last one of that name."""
        if name in self._buffers and self._buffers[name].nbytes >= math.prod(shape) * np.dtype(dtype).itemsize:
            return cp.ndarray(shape, dtype, self._buffers[name].data)
        self._buffers.pop(name, None)
        self._buffers[name] = cp.empty(shape, dtype)
        return self._buffers[name]


def template(queries: Array, database: Array, metric: str) -> str:
    """The template arguments that every kernel with exact distances starts with."""
    return _template(queries.dtype, database.dtype, layout(database), metric)


@lru_cache(maxsize=256)
def _template(query_type: np.dtype[Any], row_type: np.dtype[Any], row_layout: str, metric: str) -> str:
    return f"{c_type(query_type)}, {c_type(row_type)}, {row_layout}, {metric.upper()}"


def _require_finite(found: Found) -> Found:
    """Waits for a result, at whose head the kernels have put any distance that is not finite."""
    heads = found[0] if found[0].size <= 4096 else found[0][:, 0]  # a slice costs a launch
    if not np.isfinite(heads.get()).all():
        raise NotFiniteError
    return found


def extend(card: Card, best: Found | None, found: Found, start: int, k: int, metric: str) -> Found:
    """`best`, merged with what was `found` in the rows from `start` on."""
    if start:
        found = found[0], cp.where(found[1] < 0, -1, found[1] + start)
    return found if best is None else merge([best, found], k, metric)


def search(
    card: Card,
    queries: Array,
    database: Array,
    k: int,
    metric: str,
    budget: int,
    scratch: Scratch,
    numbers: Array | None = None,
) -> Found:
    """Measures all rows, or those with these ascending `numbers`, which takes the same time on any data."""
    best: dict[int, Found] = {}
    for first, start, distances in all_distances(card, queries, database, k, metric, budget, scratch, numbers):
        best[first] = extend(card, best.get(first), select(card, distances, None, k, metric), start, k, metric)
    distances, ids = _require_finite(best[0] if len(best) == 1 else _join(list(best.values())))
    return distances, ids if numbers is None else numbers[ids]


def all_distances(
    card: Card,
    queries: Array,
    database: Array,
    k: int,
    metric: str,
    budget: int,
    scratch: Scratch,
    numbers: Array | None,
) -> Iterator[tuple[int, int, Array]]:
    """Tiles of the distance matrix, each after its first query and its first place among the rows or `numbers`."""
    dtype, listed = distance_type(queries.dtype, database.dtype), database if numbers is None else numbers
    tile_queries, tile_rows = plan.plan_direct(len(queries), len(listed), k, dtype.itemsize, budget)
    unfinished = []
    for first, block in spans(queries, tile_queries):
        for start, some in spans(listed, tile_rows):
            distances = scratch.empty("pairs", (len(block), len(some)), dtype)
            rows, places = (some, None) if numbers is None else (database, some)
            _measure_all(card, block, rows, places, metric, distances)
            yield first, start, distances
            if (len(block), len(some)) != (len(queries), len(listed)):
                # One tile is always queued behind the one that runs, and no more, so that Ctrl-C is not kept waiting.
                unfinished.append(cp.cuda.get_current_stream().record())
                if len(unfinished) > 1:
                    unfinished.pop(0).synchronize()


def spans(vectors: Array, size: int, *, progress: bool = False) -> Iterable[tuple[int, Array]]:
    """Each run of `size` rows, after the number of its first."""
    if size >= len(vectors) and not progress:
        return [(0, vectors)]  # a small search notices even the cost of slicing
    return ((span.start, vectors[span]) for span in chunk_slices(len(vectors), size, progress=progress))


def _join(blocks: list[Found]) -> Found:
    return cp.concatenate([distances for distances, _ in blocks]), cp.concatenate([ids for _, ids in blocks])


def _measure_all(card: Card, queries: Array, rows: Array, numbers: Array | None, metric: str, distances: Array) -> None:
    group, width = min(plan.QUERY_GROUP, 1 << (len(queries) - 1).bit_length()), distances.shape[1]
    pairs = Pairs(
        queries=matrix(queries), database=matrix(rows), numbers=numbers, width=width, distances=distances, ids=None
    )
    function = kernel(card, SOURCE, f"all_distances<{template(queries, rows, metric)}, {group}>")
    blocks = ceil_div(len(queries), group) * ceil_div(width, THREADS)
    function(blocks, pairs, shared=THREADS // WARP * plan.slab_bytes(rows.itemsize, group))


def rerank(card: Card, queries: Array, database: Array, candidates: Array, k: int, metric: str) -> Found:
    """The nearest k of each query's candidate rows, of which -1 is none and a repeat counts once."""
    (count, width), dtype = candidates.shape, distance_type(queries.dtype, database.dtype)
    rows = _sort_rows(card, candidates)
    distances, ids = cp.empty((count, width), dtype), cp.empty((count, width), np.int64)
    pairs = Pairs(
        queries=matrix(queries), database=matrix(database), numbers=rows, width=width, distances=distances, ids=ids
    )
    function = kernel(card, SOURCE, f"candidate_distances<{template(queries, database, metric)}>")
    function(ceil_div(count * round_up(width, WARP), THREADS), pairs)
    return _require_finite(select(card, distances, ids, k, metric))


def drop_denied(card: Card, permitted: RowFilter, rows: Array, queries: Array | None = None) -> None:
    """Writes -1 over the `rows` that a query may not have. They lie in a row for each, or flat beside `queries`."""
    if rows.size:
        on_card, ids = permitted.filter.on_card(card.index), permitted.ids
        job = Denial(filter=on_card, ids=ids, queries=queries, rows=rows, count=rows.size, width=rows.shape[-1])
        kernel(card, SOURCE, "drop_denied")(ceil_div(rows.size, THREADS), job)


def _sort_rows(card: Card, candidates: Array) -> Array:
    """A C-contiguous int64 copy, with equal values side by side in each row."""
    rows = cp.ascontiguousarray(candidates, np.int64)
    if rows.shape[1] > SHORT_ROW:
        return cp.sort(rows, axis=1)
    return select(card, cp.zeros(rows.shape, np.float32), rows, rows.shape[1], "l2")[1]
