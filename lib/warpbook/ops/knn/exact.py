"""Launches exact.cu: float64 distances for all pairs or for given candidates, and selection from them."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from warpbook.ops.knn import plan
from warpbook.ops.knn.plan import WARP
from warpbook.ops.knn.vectors import Found, NotFiniteError, distance_type, padding
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import c_type, ceil_div, kernel, launch, record, round_up
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import chunk_slices

SOURCE = Path(__file__).parent / "kernels/exact.cu"
THREADS = 128
ENTRY_BYTES = 16
SHORT_ROW = 1024  # of candidates; up to here our own selection sorts several times faster than CuPy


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


def matrix(vectors: Array) -> np.void:
    """matrix.cuh's description of `vectors`."""
    (row_stride, column_stride), size = vectors.strides, vectors.itemsize
    return record(vectors.data.ptr, *vectors.shape, row_stride // size, column_stride // size)


def layout(vectors: Array) -> str:
    (row_stride, column_stride), size = vectors.strides, vectors.itemsize
    if column_stride == size and not vectors.shape[1] % 4 and not (vectors.data.ptr | row_stride) % min(16, 4 * size):
        return "ALIGNED_ROWS"
    return "COLUMNS" if abs(row_stride) < abs(column_stride) else "ROWS"


def template(queries: Array, database: Array, metric: str) -> str:
    """The template arguments that every kernel with exact distances starts with."""
    return f"{c_type(queries.dtype)}, {c_type(database.dtype)}, {layout(database)}, {metric.upper()}"


def _require_finite(found: Found) -> Found:
    """Waits for a result, at whose head the kernels have put any distance that is not finite."""
    distances = found[0]
    if not np.isfinite(
        (distances if distances.size <= 4096 else distances[:, 0]).get()
    ).all():  # a slice costs a launch
        raise NotFiniteError
    return found


def select(card: Card, distances: Array, ids: Array | None, k: int, metric: str) -> Found:
    """The nearest k in each row of a C-contiguous matrix, or all of a shorter row. Without `ids`, columns are ids."""
    queries, width = distances.shape
    k, dtype = min(k, width), distances.dtype
    threads, capacity, parts = plan.plan_select(card, queries, width, k)
    spills = capacity * ENTRY_BYTES + 1024 > card.max_shared
    spill = cp.empty(queries * parts * capacity * ENTRY_BYTES, np.uint8) if spills else None
    found = cp.empty((queries, parts * k), dtype), cp.empty((queries, parts * k), np.int64)
    kernel(card, SOURCE, f"select<{c_type(dtype)}, {threads}, {str(spills).lower()}>")(
        queries * parts,
        *(distances, ids, width, parts, k, metric != "l2", padding(metric, dtype), capacity, spill, *found),
        shared=0 if spills else capacity * ENTRY_BYTES,
    )
    return found if parts == 1 else select(card, *found, k, metric)


def merge(card: Card, found: list[Found], k: int, metric: str) -> Found:
    distances, ids = (cp.ascontiguousarray(cp.concatenate(arrays, axis=1)) for arrays in zip(*found, strict=True))
    return select(card, distances, ids, k, metric)


def extend(card: Card, best: Found | None, found: Found, start: int, k: int, metric: str) -> Found:
    """`best`, merged with what was `found` in the rows from `start` on."""
    return found if best is None else merge(card, [best, (found[0], found[1] + start)], k, metric)


def search(card: Card, queries: Array, database: Array, k: int, metric: str, budget: int, scratch: Scratch) -> Found:
    """Measures every pair. That is the fastest way for a few queries, and takes the same time on any data."""
    dtype = distance_type(queries.dtype, database.dtype)
    tile_queries, tile_rows = plan.plan_direct(len(queries), len(database), k, dtype.itemsize, budget)
    blocks, unfinished = [], []
    for _, block in spans(queries, tile_queries):
        best: Any = None
        for start, rows in spans(database, tile_rows):
            distances = scratch.empty("pairs", (len(block), len(rows)), dtype)
            _measure_all(card, block, rows, metric, distances)
            best = extend(card, best, select(card, distances, None, k, metric), start, k, metric)
            # One tile is always queued behind the one that runs, and no more, so that Ctrl-C is not kept waiting.
            unfinished.append(cp.cuda.get_current_stream().record())
            if len(unfinished) > 1:
                unfinished.pop(0).synchronize()
        blocks.append(best)
    return _require_finite(blocks[0] if len(blocks) == 1 else _join(blocks))


def spans(vectors: Array, size: int, *, progress: bool = False) -> Iterable[tuple[int, Array]]:
    """Each run of `size` rows, after the number of its first."""
    if size >= len(vectors) and not progress:
        return [(0, vectors)]  # a small search notices even the cost of slicing
    return ((span.start, vectors[span]) for span in chunk_slices(len(vectors), size, progress=progress))


def _join(blocks: list[Found]) -> Found:
    return cp.concatenate([distances for distances, _ in blocks]), cp.concatenate([ids for _, ids in blocks])


def _measure_all(card: Card, queries: Array, rows: Array, metric: str, distances: Array) -> None:
    group = min(plan.QUERY_GROUP, 1 << (len(queries) - 1).bit_length())
    slab_bytes = WARP * (32 * max(4, rows.itemsize) + 16) + group * 34 * 8  # sizeof(Slab) in exact.cuh
    kernel(card, SOURCE, f"all_distances<{template(queries, rows, metric)}, {group}>")(
        ceil_div(len(queries), group) * ceil_div(len(rows), THREADS),
        *(matrix(queries), matrix(rows), distances),
        shared=THREADS // WARP * slab_bytes,
    )


def rerank(card: Card, queries: Array, database: Array, candidates: Array, k: int, metric: str) -> Found:
    """The nearest k of each query's candidate rows, of which -1 is none and a repeat counts once."""
    (count, width), dtype = candidates.shape, distance_type(queries.dtype, database.dtype)
    rows = _sort_rows(card, candidates)
    measured = cp.empty((count, width), dtype), cp.empty((count, width), np.int64)
    name, threads = f"candidate_distances<{template(queries, database, metric)}>", count * round_up(width, WARP)
    launch(card, SOURCE, name, threads, matrix(queries), matrix(database), rows, width, *measured)
    return _require_finite(select(card, *measured, k, metric))


def _sort_rows(card: Card, candidates: Array) -> Array:
    """A C-contiguous int64 copy, with equal values side by side in each row."""
    rows = cp.ascontiguousarray(candidates, np.int64)
    if rows.shape[1] > SHORT_ROW:
        return cp.sort(rows, axis=1)
    return select(card, cp.zeros(rows.shape, np.float32), rows, rows.shape[1], "l2")[1]
