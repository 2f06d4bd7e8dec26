"""Launches the fast path: pack to float16, bound each query by a sample, nominate rows, and measure those."""

from pathlib import Path
from typing import NamedTuple

import cupy as cp
import numpy as np
from numpy.typing import DTypeLike

from warpbook.ops.knn import exact, plan
from warpbook.ops.knn.exact import Scratch
from warpbook.ops.knn.plan import TILE_K, TILE_ROWS, WARP
from warpbook.ops.knn.vectors import Found, NotFiniteError, distance_type, padding
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import Kernel, c_type, ceil_div, kernel

PACK, SCAN, REFINE = (Path(__file__).with_name(f"{name}.cu") for name in ("pack", "scan", "refine"))
PACKED_PER_BLOCK = 32


class Packed(NamedTuple):
    """Database rows, and their float16 tiles in shuffled order."""

    rows: Array
    frame: Array  # the centre, and then the scale
    tiles: Array
    biases: Array


def pack(card: Card, rows: Array, metric: str, dtype: DTypeLike, scratch: Scratch, *, copy: bool = False) -> Packed:
    """Packs rows whose distances must fit `dtype`. With `copy` they are also copied into row-major order."""
    count, dim = rows.shape
    frame = cp.empty(dim + 1, np.float64)
    kernel(card, PACK, f"choose_frame<{c_type(rows.dtype)}, {metric.upper()}>")(1, exact.matrix(rows), frame)
    biases = scratch.empty("biases", (TILE_ROWS * ceil_div(count, TILE_ROWS), 2), np.float32)
    tiles = scratch.empty("tiles", (len(biases), TILE_K * ceil_div(dim, TILE_K)), np.float16)
    row_major = scratch.empty("rows", (count, 4 * ceil_div(dim, 4)), distance_type(rows.dtype)) if copy else None
    shuffle = pow(plan.golden_step(count), -1, count)
    _pack_kernel(card, rows, metric, is_query=False)(
        len(tiles) // PACKED_PER_BLOCK,
        exact.matrix(rows),
        frame,
        shuffle,
        padding("l2", dtype),
        tiles,
        biases,
        row_major,
    )
    return Packed(rows if row_major is None else row_major[:, :dim], frame, tiles, biases)


def _pack_kernel(card: Card, vectors: Array, metric: str, *, is_query: bool) -> Kernel:
    arguments = c_type(vectors.dtype), exact.layout(vectors), metric.upper(), str(is_query).lower()
    return kernel(card, PACK, f"pack<{', '.join(arguments)}>")


def search(card: Card, queries: Array, packed: Packed, k: int, metric: str, scratch: Scratch) -> tuple[Found, Array]:
    """The nearest k rows, and the numbers of the queries that got no answer and so need the fallback."""
    count, (rows, dim) = len(queries), packed.rows.shape
    dtype = distance_type(queries.dtype, packed.rows.dtype)
    groups, resident = plan.plan_scan(card, count, dim)
    query_blocks = ceil_div(count, groups * TILE_ROWS)
    terms = cp.empty((query_blocks * groups * TILE_ROWS, 3), np.float64)
    query_tiles = scratch.empty("queries", (len(terms), packed.tiles.shape[1]), np.float16)
    _pack_kernel(card, queries, metric, is_query=True)(
        len(terms) // PACKED_PER_BLOCK,
        exact.matrix(queries),
        packed.frame,
        1,
        padding("l2", dtype),
        query_tiles,
        terms,
        None,
    )

    capacity = plan.nominee_capacity(k)
    nominees = scores = scratch.empty("pairs", (count, capacity), np.uint32)  # one is spent before the other begins
    bounds, thresholds = cp.empty(count, dtype), cp.empty(count, np.float32)
    counts, status = cp.empty(count, np.int32), cp.empty(2 + count, np.int32)

    def scan(sampling: bool, rows: int, *splits_between: int) -> int:
        splits = plan.scan_splits(card, query_blocks, ceil_div(rows, TILE_ROWS), *splits_between)
        launch = kernel(card, SCAN, f"scan<{groups}, {resident}, {str(sampling).lower()}>")
        operands = query_tiles, count, packed.tiles, packed.biases, ceil_div(dim, TILE_K), rows, splits
        launch(
            query_blocks * splits, *operands, scores, thresholds, counts, nominees, capacity, shared=launch.max_shared
        )
        return splits

    # A span of the sample gives 32 scores. With four to each rank, few of the best rows hide one another.
    sample = plan.plan_sample(rows, k)
    splits = scan(
        True, sample.tiles * TILE_ROWS, min(plan.MAX_SPLITS, ceil_div(4 * sample.rank, WARP)), plan.MAX_SPLITS
    )
    kernel(card, REFINE, f"choose_bounds<{c_type(dtype)}, {8 if sample.rank <= 64 else 64}>")(
        ceil_div(count, 4), scores, WARP * splits, sample.rank, terms, count, dim, bounds, thresholds, counts, status
    )
    scan(False, rows, 1, card.sm_count)

    # A warp to a query wastes the fewest lanes, once there are enough queries to fill the card.
    threads, entry_bytes = 32 if k <= 128 and count >= 8 * card.sm_count else 128, 2 * dtype.itemsize
    list_capacity = min(2 * k + 2 * threads, (card.max_shared - (40 << 10)) // entry_bytes)
    found = cp.empty((count, k), dtype), cp.empty((count, k), np.int64)
    kernel(card, REFINE, f"measure_nominees<{exact.template(queries, packed.rows, metric)}, {threads}>")(
        count,
        *(exact.matrix(queries), exact.matrix(packed.rows), plan.golden_step(rows), bounds, counts, nominees, capacity),
        *(list_capacity, k, *found, status),
        shared=list_capacity * entry_bytes,
    )
    not_finite, unanswered = status[:2].get().tolist()
    if not_finite:
        raise NotFiniteError
    return found, status[2 : 2 + unanswered]
