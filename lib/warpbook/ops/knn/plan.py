"""How a GPU search is cut up: pure functions of shapes, the card and the scratch budget."""

import math
from functools import lru_cache
from typing import NamedTuple

from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_BYTES, TILE_K, TILE_ROWS, ceil_div, round_up

WARP = 32
QUEUE_BYTES = 8 << 10  # a warpgroup's, in readers.cuh
SLAB_BYTES = 40 << 10  # the most that four warps take in exact.cuh
QUERY_GROUP = 16  # the exact kernel measures a row against this many queries at once

# Filtering costs a pass to pack and seven launches, which less work than this does not repay.
MIN_FILTERED_QUERIES = 9
MIN_FILTERED_PRODUCTS = 1 << 29
MIN_FILTERED_ROWS = 1024
MAX_FILTERED_DIM = 1 << 16  # the bound on the tensor cores' error grows with the dimension

SMALL_BYTES = 64 << 20  # scratch that a search takes without asking how much is free
MAX_TILE_QUERIES, MAX_TILE_ROWS = 1 << 15, 1 << 24  # keeps a tile, and so the wait for Ctrl-C, short
MEASURING_COST = 450  # rows that the tensor cores scan in the time that one nominee takes to measure
MAX_RANK, MAX_SPANS = 512, 128  # of the sample; its scores fit a warp's registers, and the nominees' memory
RISK = 1e-5  # a bound on the chance that one threshold proves too low, which sends that query to the fallback


class Tiles(NamedTuple):
    queries: int
    rows: int
    filtered: bool
    direct_bytes: int  # for measuring all of a tile's pairs


class Sample(NamedTuple):
    tiles: int  # the first so many of the shuffled rows
    rank: int  # the distance at this rank among them becomes the bound


class Scan(NamedTuple):
    groups: int  # tiles of queries to a block
    resident: int  # tiles along a query, if shared memory can keep the queries, else 0
    query_blocks: int


def packed_bytes(dim: int) -> int:
    return 2 * round_up(dim, TILE_K) + 16


def nominee_capacity(k: int) -> int:
    """A query nominates up to about 2k rows, or a few hundred. The rest is for duplicates and tight clusters."""
    return max(4096, 4 * k)


def worth_filtering(card: Card, queries: int, rows: int, dim: int, k: int) -> bool:
    """Whether to nominate rows on tensor cores, rather than measure all of them in float64."""
    cost = queries if card.has_fast_float64 else 8 * queries
    return (
        cost >= MIN_FILTERED_QUERIES
        and cost * rows * max(dim, 32) >= MIN_FILTERED_PRODUCTS  # selecting a pair costs about as much as 32 columns
        and rows >= max(MIN_FILTERED_ROWS, 4 * k)
        and 0 < dim <= MAX_FILTERED_DIM
        and 16 * (k + 4 * WARP) + SLAB_BYTES <= card.max_shared  # a query's list fits
    )


def is_small(card: Card, queries: int, rows: int, dim: int, k: int) -> bool:
    return queries * _direct_bytes(k, rows) <= SMALL_BYTES and not worth_filtering(card, queries, rows, dim, k)


@lru_cache(maxsize=256)
def plan_tiles(
    card: Card, queries: int, rows: int, dim: int, k: int, budget: int, query_copy: int, row_copy: int, row_pack: int
) -> Tiles:
    """`query_copy` and `row_copy` are the bytes that readying a vector takes, and `row_pack` what filtering adds."""
    held = query_copy + (80 if k <= 1024 else 128) * k  # two lists of results, joined, and merged
    for filtered in (True, False):
        per_row = row_copy + filtered * row_pack
        per_query = held + filtered * (packed_bytes(dim) + 64)
        pairs = max(_direct_bytes(k, 256), filtered * 4 * nominee_capacity(k))  # a query's distances, or nominees
        room = budget - filtered * 3 * TILE_ROWS * packed_bytes(dim)  # both operands are padded to whole tiles
        for_queries = 3 * room // 4 if filtered and not per_row else room // 2  # an index's rows are packed already
        tile_queries = _even_share(queries, min(MAX_TILE_QUERIES, for_queries // (per_query + pairs)), 2 * TILE_ROWS)
        room -= tile_queries * per_query
        for_rows = room - max(tile_queries * pairs, room // 8)
        tile_rows = _even_share(rows, min(MAX_TILE_ROWS, for_rows // per_row) if per_row else MAX_TILE_ROWS, 1)
        if tile_queries and tile_rows and (not filtered or worth_filtering(card, tile_queries, tile_rows, dim, k)):
            nominees = filtered * tile_queries * pairs  # the fallback takes their memory, or else what they leave
            return Tiles(tile_queries, tile_rows, filtered, max(nominees, room - tile_rows * per_row - nominees))
    needed = 2 * (per_query + pairs + row_copy)
    raise MemoryError(f"max_memory is {budget:,} bytes; k = {k} at dimension {dim} needs {needed:,}")


def _even_share(total: int, most: int, multiple: int) -> int:
    """The size of the fewest, nearly equal parts of `total` that are at most `most`; 0 if there are none."""
    if most >= total or most <= 0:
        return total if most > 0 else 0
    return min(most, round_up(ceil_div(total, ceil_div(total, most)), multiple))


def _direct_bytes(k: int, rows: int, itemsize: int = 8) -> int:
    """For one query: its distances, the lists selected from their parts, and merging those."""
    return rows * (itemsize + 2) + 128 * k


def plan_direct(queries: int, rows: int, k: int, itemsize: int, budget: int) -> tuple[int, int]:
    """The queries and rows of each matrix of exact distances."""
    fit = min(queries, budget // _direct_bytes(k, rows, itemsize))
    if fit >= min(queries, QUERY_GROUP):
        return fit if fit == queries else fit - fit % QUERY_GROUP, rows
    fit = max(1, min(queries, QUERY_GROUP, budget // 2 // _direct_bytes(k, 0)))
    return fit, max(1, (budget // fit - _direct_bytes(k, 0)) // (itemsize + 2))


def plan_select(card: Card, queries: int, width: int, k: int) -> tuple[int, int, int]:
    """Threads to a block, its buffer's capacity, and how many blocks share a row of distances."""
    if width <= 128 or (k <= WARP and queries >= 16 * card.sm_count):
        threads = WARP
    else:  # a large k is bound by sorting, which more threads speed up
        threads = 1024 if k > 256 and queries < card.sm_count and card.max_shared >= 128 << 10 else 256
    parts = max(1, min(width // max(4096, 32 * k), 8 * card.sm_count // queries))
    return threads, min(2 * k + 5 * threads, width + 4 * threads), parts


@lru_cache(maxsize=256)
def plan_sample(rows: int, k: int) -> Sample:
    """A larger sample takes longer to scan, but its tighter bound leaves fewer nominees to measure."""
    sizes = [rows // TILE_ROWS >> halvings for halvings in range((rows // TILE_ROWS).bit_length())]
    samples = [Sample(tiles, safe_rank(k, tiles * TILE_ROWS / rows)) for tiles in sizes]

    def cost(sample: Sample) -> tuple[bool, float]:
        scanned = sample.tiles * TILE_ROWS
        # A count that rests on a low rank varies widely, and must fit its memory even so.
        crowded = (sample.rank + 4 * math.sqrt(sample.rank) + 12) * rows / scanned > nominee_capacity(k)
        return sample.rank > MAX_RANK or crowded, scanned + MEASURING_COST * sample.rank * rows / scanned

    return min(samples, key=cost)


def safe_rank(k: int, share: float) -> int:
    """A rank in a random `share` of the rows that almost surely lies beyond the k-th of all (Chernoff's bound)."""
    mean = k * share
    unlikely = (r for r in range(int(mean) + 1, k) if r - mean + r * math.log(mean / r) < math.log(RISK))
    return next(unlikely, k)


@lru_cache(maxsize=256)
def golden_step(rows: int) -> int:
    """A step whose multiples, modulo `rows`, visit every row and spread evenly from the start."""
    step = round(rows * (math.sqrt(5) - 1) / 2)
    while math.gcd(step, rows) != 1:
        step += 1
    return step


def plan_scan(card: Card, queries: int, dim: int) -> Scan:
    """256 queries to a block halve the traffic from L2. Resident queries must leave room for the pipeline."""
    groups = 2 if queries > TILE_ROWS and card.max_shared >= 6 * TILE_BYTES else 1
    k_tiles, stages = ceil_div(dim, TILE_K), 4 if card.arch == 90 else 1
    needed = (groups * k_tiles + stages) * TILE_BYTES + groups * QUEUE_BYTES
    return Scan(groups, k_tiles if needed < card.max_shared else 0, ceil_div(queries, groups * TILE_ROWS))


@lru_cache(maxsize=1024)
def scan_spans(card: Card, query_blocks: int, tiles: int, rank: int = 0) -> int:
    """Into how many spans to cut the rows, so that the last wave of blocks is nearly full.

    A span of a sample gives 32 scores. With four to each `rank`, few of the best rows hide one another.
    """
    most = min(tiles, MAX_SPANS if rank else card.sm_count)
    least = min(most, max(1, ceil_div(4 * rank, WARP)))

    def duration(spans: int) -> int:
        start_up = 4  # loading the queries and filling the pipeline, in tiles' worth of time
        return ceil_div(query_blocks * spans, card.sm_count) * (ceil_div(tiles, spans) + start_up)

    return min(range(least, most + 1), key=duration)


def scores_per_lane(rank: int) -> int:
    """Four scores to each rank again, in two sizes so that few kernels are compiled."""
    return 8 if 4 * rank <= 8 * WARP else 4 * MAX_RANK // WARP


def plan_measuring(card: Card, queries: int, k: int, entry_bytes: int) -> tuple[int, int]:
    """Threads to a query, and its list's capacity. One warp wastes the fewest lanes, if the queries fill the card."""
    threads = WARP if k <= 128 and queries >= 8 * card.sm_count else 4 * WARP
    return threads, min(2 * k + 2 * threads, (card.max_shared - SLAB_BYTES) // entry_bytes)
