"""Launches the fast path: pack to float16, then scan on tensor cores and tighten, in passes of growing size."""

from pathlib import Path
from typing import NamedTuple

import cupy as cp
import numpy as np

from warpbook.ops.knn import exact, plan
from warpbook.ops.knn.plan import TILE_BYTES, TILE_K, TILE_ROWS
from warpbook.ops.knn.vectors import Found, distance_type, padding
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import c_type, ceil_div, kernel

PACK, SCAN, TIGHTEN = (Path(__file__).with_name(f"{name}.cu") for name in ("pack", "scan", "tighten"))
PACKED_PER_BLOCK = 32


class Packed(NamedTuple):
    """Database rows, and their float16 tiles in shuffled order."""

    rows: Array
    frame: Array  # the centre, and then the scale
    tiles: Array
    biases: Array


def pack(card: Card, rows: Array, metric: str, dtype: np.dtype[np.generic], *, copy: bool = False) -> Packed:
    """Packs rows whose distances must fit `dtype`. With `copy` they are also copied into row-major order."""
    count, dim = rows.shape
    frame = cp.empty(dim + 1, np.float64)
    kernel(card, PACK, f"choose_frame<{c_type(rows.dtype)}, {metric.upper()}>")(1, exact.matrix(rows), frame)
    biases = cp.empty(TILE_ROWS * ceil_div(count, TILE_ROWS), np.float32)
    row_major = cp.empty((count, 4 * ceil_div(dim, 4)), distance_type(rows.dtype)) if copy else None
    shuffle = pow(plan.golden_step(count), -1, count)
    tiles = _pack(card, rows, metric, False, frame, shuffle, dtype, biases, row_major)
    return Packed(rows if row_major is None else row_major[:, :dim], frame, tiles, biases)


def _pack(
    card: Card,
    vectors: Array,
    metric: str,
    is_query: bool,
    frame: Array,
    shuffle: int,
    dtype: np.dtype[np.generic],
    terms: Array,
    row_major: Array | None = None,
) -> Array:
    tiles = cp.empty((len(terms) // TILE_ROWS, ceil_div(vectors.shape[1], TILE_K), TILE_BYTES), np.uint8)
    name = f"pack<{c_type(vectors.dtype)}, {exact.layout(vectors)}, {metric.upper()}, {str(is_query).lower()}>"
    kernel(card, PACK, name)(
        len(terms) // PACKED_PER_BLOCK,
        *(exact.matrix(vectors), frame, shuffle, padding("l2", dtype), tiles, terms, row_major),
    )
    return tiles


def search(card: Card, queries: Array, packed: Packed, k: int, metric: str) -> tuple[Found, Array]:
    """The nearest k rows, and the numbers of the queries that got no answer and so need the fallback."""
    count, (rows, dim) = len(queries), packed.rows.shape
    dtype = distance_type(queries.dtype, packed.rows.dtype)
    groups, resident = plan.plan_scan(card, count, dim)
    query_blocks = ceil_div(count, groups * TILE_ROWS)
    terms = cp.empty((query_blocks * groups * TILE_ROWS, 2), np.float64)
    query_tiles = _pack(card, queries, metric, True, packed.frame, 1, dtype, terms)

    capacity, entry_bytes = plan.nominee_capacity(k), 2 * dtype.itemsize
    thresholds, counts, sizes = cp.empty(count, np.float32), cp.empty(count, np.int32), cp.empty(count, np.int32)
    nominees, lists = cp.empty((count, capacity), np.uint32), cp.empty((count, k + 1, entry_bytes), np.uint8)
    status = cp.zeros(2 + count, np.int32)
    found = cp.empty((count, k), dtype), cp.empty((count, k), np.int64)

    # A warp to a query wastes the fewest lanes, once there are enough queries to fill the card.
    threads = 32 if k <= 128 and count >= 8 * card.sm_count else 128
    list_capacity = min(2 * k + 2 * threads, (card.max_shared - (40 << 10)) // entry_bytes)
    scan = kernel(card, SCAN, f"scan<{groups}, {resident}>")
    tighten = kernel(card, TIGHTEN, f"tighten<{exact.template(queries, packed.rows, metric)}, {threads}>")
    operands = query_tiles, thresholds, count, packed.tiles, packed.biases, ceil_div(dim, TILE_K)
    vectors = exact.matrix(queries), exact.matrix(packed.rows), plan.golden_step(rows)
    state = terms, thresholds, counts, nominees, capacity, lists, sizes, list_capacity, k, status

    first = 0
    for last, rank in plan.plan_passes(rows, k):
        if first:
            splits = plan.scan_splits(card, query_blocks, ceil_div(last, TILE_ROWS) - first // TILE_ROWS)
            scan(
                query_blocks * splits,
                *operands,
                first,
                last,
                splits,
                counts,
                nominees,
                capacity,
                shared=scan.max_shared,
            )
        seeds, outputs = 0 if first else last, found if last == rows else (None, None)
        tighten(count, *vectors, *state, seeds, rank, *outputs, shared=list_capacity * entry_bytes)
        first = last

    not_finite, unanswered = status[:2].get().tolist()
    exact.require_clear(not_finite)
    return found, status[2 : 2 + unanswered]
