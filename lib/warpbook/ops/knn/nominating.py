"""Launches the fast path: pack to float16, bound each query by a sample, nominate rows, and measure those."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warpbook.ops.knn import exact, plan
from warpbook.ops.knn.exact import Scratch
from warpbook.ops.knn.plan import WARP
from warpbook.ops.knn.vectors import Found, NotFiniteError, distance_type, padding
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_K, TILE_ROWS, Kernel, c_type, ceil_div, kernel, launch, record, round_up
from warpbook.runtime.lazy import cp

PACK, SCAN, REFINE = (Path(__file__).parent / f"kernels/{name}.cu" for name in ("pack", "scan", "refine"))
PACKED_PER_BLOCK = 32


class Packed(NamedTuple):
    """Database rows, and their float16 tiles in shuffled order."""

    rows: Array
    frame: Array  # the centre, and then the scale
    tiles: Array
    biases: Array


def pack(card: Card, rows: Array, metric: str, dtype: np.dtype[Any], scratch: Scratch, *, copy: bool = False) -> Packed:
    """Packs rows whose distances must fit `dtype`. With `copy` they are also copied into row-major order."""
    count, dim = rows.shape
    frame = cp.empty(dim + 1, np.float64)
    kernel(card, PACK, f"choose_frame<{c_type(rows.dtype)}, {metric.upper()}>")(1, exact.matrix(rows), frame)
    biases = scratch.empty("biases", (round_up(count, TILE_ROWS), 2), np.float32)
    tiles = scratch.empty("tiles", (len(biases), round_up(dim, TILE_K)), np.float16)
    row_major = scratch.empty("rows", (count, round_up(dim, 4)), distance_type(rows.dtype)) if copy else None
    shuffle = pow(plan.golden_step(count), -1, count)
    arguments = exact.matrix(rows), frame, shuffle, padding("l2", dtype), tiles, biases, row_major
    _pack_kernel(card, rows, metric, is_query=False)(len(tiles) // PACKED_PER_BLOCK, *arguments)
    return Packed(rows if row_major is None else row_major[:, :dim], frame, tiles, biases)


def _pack_kernel(card: Card, vectors: Array, metric: str, *, is_query: bool) -> Kernel:
    arguments = c_type(vectors.dtype), exact.layout(vectors), metric.upper(), str(is_query).lower()
    return kernel(card, PACK, f"pack<{', '.join(arguments)}>")


def search(card: Card, queries: Array, packed: Packed, k: int, metric: str, scratch: Scratch) -> tuple[Found, Array]:
    """The nearest k rows, and the numbers of the queries that got no answer and so need the fallback."""
    count, (rows, dim) = len(queries), packed.rows.shape
    dtype, capacity = distance_type(queries.dtype, packed.rows.dtype), plan.nominee_capacity(k)
    groups, resident, query_blocks = plan.plan_scan(card, count, dim)
    padded = query_blocks * groups * TILE_ROWS

    terms, tiles = (
        cp.empty((padded, 3), np.float64),
        scratch.empty("queries", (padded, packed.tiles.shape[1]), np.float16),
    )
    arguments = exact.matrix(queries), packed.frame, 1, padding("l2", dtype), tiles, terms, None
    _pack_kernel(card, queries, metric, is_query=True)(padded // PACKED_PER_BLOCK, *arguments)

    def scan(reader: str, rows: int, spans: int, *reader_arguments: int) -> None:
        function = kernel(card, SCAN, f"scan<{reader}, {groups}, {resident}>")
        operands = tiles, count, packed.tiles, packed.biases, rows, ceil_div(dim, TILE_K), spans
        function(query_blocks * spans, *operands, record(*reader_arguments), shared=function.max_shared)

    sample = plan.plan_sample(rows, k)
    spans = plan.scan_spans(card, query_blocks, sample.tiles, sample.rank)
    scores = nominees = scratch.empty("pairs", (count, capacity), np.uint32)  # one is spent before the other begins
    scan("Sampler", sample.tiles * TILE_ROWS, spans, scores.data.ptr)

    bounds, thresholds = cp.empty(count, dtype), cp.empty(padded, np.float32)
    counts, status = cp.empty(count, np.int32), cp.empty(2 + count, np.int32)
    sampled = scores, WARP * spans, sample.rank, terms, count, dim
    choose_bounds = f"choose_bounds<{c_type(dtype)}, {plan.scores_per_lane(sample.rank)}>"
    launch(card, REFINE, choose_bounds, count * WARP, *sampled, bounds, thresholds, counts, status)

    spans = plan.scan_spans(card, query_blocks, ceil_div(rows, TILE_ROWS))
    scan("Nominator", rows, spans, thresholds.data.ptr, counts.data.ptr, nominees.data.ptr, capacity)

    entry_bytes = 2 * dtype.itemsize
    threads, list_capacity = plan.plan_measuring(card, count, k, entry_bytes)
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
