"""From shapes and a card to launches. The compile test holds the constants here against the kernels' own."""

from functools import lru_cache
from typing import NamedTuple

from warpbook.runtime.cards import MAX_THREADS_PER_SM
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_BYTES, TILE_K, TILE_ROWS, WARP, ceil_div, round_up

OCTET = 8  # the lanes that pack a vector
ROW_SIZES_BYTES, CENTRE_SIZES_BYTES = 16, 24
CANDIDATES_BYTES = 128  # for a row and a slice
MAX_SLICE_TILES = 32  # a lane's candidates have one bit for each
MAX_CANDIDATE_SETS = 2**20  # in one launch: enough to fill any card, in 128 MB
JOB_OVERHEAD_TILES = 2  # loading a band and writing its candidates take about as long as this many tiles
MAX_SHORT_DIM = 16  # a row that would leave most of an octet idle, and that mostly has several candidates
SETTLE_BLOCKS = 2  # to an SM, by their registers
MIN_BLOCK_ROWS = 128  # among fewer, `settle` finds too few rows with the same candidates
MAX_BLOCK_ROWS = 2048  # what it can sort in shared memory

MAX_NARROW_WIDTH = 40  # The codebook of a wider piece outgrows static shared memory; it takes tensor cores.
SPREAD_SUMS = 2**15  # Atomics on fewer addresses than this wait for each other.
MAX_COPIES = 64  # Moving a centre reads every copy.
WARP_VALUES = 512  # A warp that adds more than this is the last to finish.

DISTANCE_LANES, SUM_SPAN = 8, 128  # as in clusters.cu

SEEDING_ROUNDS = 3  # after the first k rows. Of k equal clusters one is missed for every 3, then 40, then millions.
MIN_DRAWS = 128  # in a round. They fill one tile, so fewer would be no quicker.
JOINED_SHARE = 0.8  # of the groups, at most, in one step
PARTNERS = 63  # the nearest groups among which each picks one to join. In many dimensions the first dozens are heavy.
BOOKKEEPING_BYTES = 96  # for a row: labels, distances, chances, and sorting by label
FIXED_SCRATCH_BYTES = 8 << 20  # for padding, a block of the CPU's scores, and probed rows


class AssignmentPlan(NamedTuple):
    """How rows find their nearest centres; candidates.cuh explains the stages."""

    band_rows: int
    bands: int
    slice_tiles: int
    slices: int
    blocks: int  # of `scan`
    row_lanes: int  # that `choose` gives each row
    block_rows: int  # that `settle` gives each block


def max_held_tiles(card: Card) -> int:
    """The depth of the deepest band that stays in shared memory."""
    stage, barriers, band_tile = TILE_BYTES + 1024, 2048, card.generation.kmeans_band_rows * TILE_K * 2
    return 0 if card.arch == 75 else (card.max_shared - 3 * stage - barriers) // band_tile


def scan_kernel(card: Card, dim: int) -> str:
    depth = ceil_div(dim, TILE_K)
    return f"scan<{depth if depth <= max_held_tiles(card) else 0}>"


def choose_kernel(layout: str, dim: int) -> str:
    return f"choose<{layout}, {'true' if dim <= MAX_SHORT_DIM else 'false'}>"


def settle_kernel(layout: str, inner_product: bool) -> str:
    return f"settle<{'INNER_PRODUCT' if inner_product else 'L2'}, {layout}>"


@lru_cache(maxsize=256)
def assignment(card: Card, rows: int, k: int, dim: int) -> AssignmentPlan:
    """Rows are cut into bands, and centres into as many slices as it takes to fill the card."""
    band_rows = card.generation.kmeans_band_rows
    bands, tiles = ceil_div(rows, band_rows), ceil_div(k, TILE_ROWS)

    def duration(slice_tiles: int) -> int:
        return ceil_div(bands * ceil_div(tiles, slice_tiles), card.sm_count) * (slice_tiles + JOB_OVERHEAD_TILES)

    # Each slice adds a set of candidates for each row. Callers' budgets allow for twice the row's own size.
    longest = min(tiles, MAX_SLICE_TILES)
    shortest = min(longest, ceil_div(tiles, max(1, 8 * dim // CANDIDATES_BYTES)))
    slice_tiles = min(range(longest, shortest - 1, -1), key=duration)
    slices = ceil_div(tiles, slice_tiles)
    # A warp takes its rows one after another, so a small batch spreads over more warps.
    row_lanes = next((lanes for lanes in (32, 16, 8) if rows * lanes <= 2 * MAX_THREADS_PER_SM * card.sm_count), 4)
    wave = SETTLE_BLOCKS * card.sm_count
    block_rows = max(MIN_BLOCK_ROWS, ceil_div(rows, wave * ceil_div(rows, wave * MAX_BLOCK_ROWS)))
    return AssignmentPlan(
        band_rows, bands, slice_tiles, slices, min(card.sm_count, bands * slices), row_lanes, block_rows
    )


def row_chunks(rows: int, k: int) -> list[slice]:
    """Cuts rows so that their candidates stay small, however many centres there are."""
    step = max(1, MAX_CANDIDATE_SETS // ceil_div(k, MAX_SLICE_TILES * TILE_ROWS))
    return [slice(start, start + step) for start in range(0, rows, step)]


def scratch_bytes(card: Card | None, rows: int, k: int, dim: int) -> int:
    """The most that `kmeans` needs for so many float32 rows, besides themselves."""
    if card is None:
        return rows * BOOKKEEPING_BYTES
    tiles, partial_sums = 2 * round_up(dim, TILE_K) + ROW_SIZES_BYTES, ceil_div(8 * (dim + 1), SUM_SPAN)
    slices = max(ceil_div(k, MAX_SLICE_TILES * TILE_ROWS), min(8 * dim // CANDIDATES_BYTES, ceil_div(k, TILE_ROWS)))
    candidates = min(rows * slices, 4 * MAX_CANDIDATE_SETS) * CANDIDATES_BYTES
    return rows * (tiles + partial_sums + BOOKKEEPING_BYTES) + candidates


def centre_bytes(k: int, dim: int) -> int:
    """The most that `kmeans` needs for its centres. That is while it starts, with float64 sums of several times k."""
    groups = k + SEEDING_ROUNDS * max(k, MIN_DRAWS)
    return FIXED_SCRATCH_BYTES + 8 * groups * (4 * (dim + 1) + 6 * PARTNERS) + graph_bytes(groups, dim)


def graph_bytes(groups: int, dim: int) -> int:
    """The budget for finding each group's nearest others."""
    return FIXED_SCRATCH_BYTES + 8 * groups * dim


class Sums(NamedTuple):
    """How the clusters' sums are kept; update.cu explains it."""

    copies: int
    bins: int
    span: int
    warp_pieces: int


def sums(rows: int, parts: int, width: int, k: int, lowest_exponent: int, top_exponent: int) -> Sums:
    span = 64 - 24 - rows.bit_length()  # What 64 bits leave beside a mantissa and the carries of every row.
    copies = min(MAX_COPIES, ceil_div(SPREAD_SUMS, k * parts * width))
    return Sums(copies, (top_exponent - lowest_exponent) // span + 1, span, min(WARP, ceil_div(WARP_VALUES, width)))


def encoded_rows(width: int) -> int:
    """The rows that a thread encodes. More share each read of a codeword, as long as they fit in registers."""
    return 2 if width <= 16 else 1


def encode_kernel(width: int) -> str:
    return f"encode<{width}, {encoded_rows(width)}>"
