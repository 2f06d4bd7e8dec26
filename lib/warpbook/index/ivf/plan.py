"""How a search or an add runs on a card: pure functions of its shapes."""

from dataclasses import dataclass
from functools import lru_cache

from warpbook.index.codecs import Codec
from warpbook.index.codecs.pool import PAGE
from warpbook.index.slabs import MOST_HELD, Slabs, cut_into_slabs
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_BYTES, TILE_K, TILE_ROWS, WARP, ceil_div, round_up

# As in the kernels.
SEGMENT = 512
ROUND_VISITS, TASK_VISITS, TILE_PAGES = 64, 1024, 4
SCORED_ROWS = 64  # that a block of score_rows takes at a time
TERMS_BYTES, TASK_BYTES, VISIT_BYTES = 16, 16, 16
COUNTS_APART = 8
COLLECTED = 128  # entries that a block offers its collector at a time

SHARED_ENTRIES = 4096  # a collector with more keeps them in global memory, since shared memory would limit the blocks
STATIC_BYTES = 2048  # of shared memory beside a scan's own: the rows' terms, and what the driver sets aside
STAGED_SHARES = 12  # eight blocks of select_nearest fill a multiprocessor, and need a third of its memory for the rest
DECODING_ROUNDS = 3  # decoding a tile takes as long as so many rounds of visits
MAX_ANCHORED_DIM = 4096  # the offset from the anchor must fit in shared memory beside the tiles
MOST_SPREAD = 3  # of the origins, over a residual's length. Beyond it, an anchor leaves too many candidates.
MOST_BYTE_ERROR = 0.016  # of a row that is rounded to int8, as a share of its length
FEW_WIDENED = 4  # queries, which share too few lists for tensor cores to pay in a second round
NOMINATING_BLOCKS = 6  # that fill a multiprocessor
USUAL_HITS = 128  # within a radius, by which its candidates get their room
MANY_WIDENED = 32  # queries, whose second round reads a good part of the lists
MOST_TERM_BYTES = 256 << 20  # that are kept beside an index
MOST_MARKED = 1 << 17  # lists, whose marks fit in shared memory
WIDENED_GROUP = 4  # rows to a candidate, whose pieces are read together anyway
MEASURED_ROWS = 2048  # by one block, in the time that a scan takes to start
MOST_SWEPT_K = 512  # each block of a sweep keeps so many rows
# In products of one row and query in an exact search: the same in a scan, and decoding and packing a row.
SCAN_COST, DECODING_COST = 4, 5000
EXACT_SEARCH_VALUES = 1 << 38  # that a card multiplies in the time that Python takes over an exact search
# Up to these, gathering visits by list costs more in launches than it saves.
FEW_TABLE_VALUES = 1 << 20  # visits times dim
FEW_SCORED_VALUES = 1 << 27  # rows visited times dim


def multiplies(dim: int, nlist: int, rows: int, visits: int, by_tables: bool) -> bool:
    """Whether tensor cores are quicker than scoring each visit by itself."""
    list_rows = rows / nlist
    if by_tables:
        # Tables cost about as much to build as 256 rows to decode, and are then cheaper for each row.
        unshared = visits < 2 * nlist and list_rows > 1024
        return visits * dim > FEW_TABLE_VALUES and not unshared
    # With under one visit to a list, each is read once either way.
    return visits * list_rows * dim > FEW_SCORED_VALUES and 2 * visits > nlist


def multiplies_centres(queries: int, nlist: int, dim: int) -> bool:
    """The centres come from L2, one thread a row, so tensor cores pay eight times sooner than for the lists."""
    return 8 * queries * nlist * dim > FEW_SCORED_VALUES


def all_lists_route(queries: int, permitted: int, rows: int, dim: int, k: int, *, on_gpu: bool) -> str:
    """To "sweep" for the permitted rows, list and "measure" them, "decode" them for an exact search, or "scan" all."""
    # A row that lies alone takes about four times its own bytes to read, and a scan as long as reading all three times.
    if on_gpu and k <= MOST_SWEPT_K and queries * (min(4 * permitted, rows) + rows / 32) <= 3.2 * rows:
        return "sweep"
    if permitted <= MEASURED_ROWS and queries * permitted * dim <= (FEW_SCORED_VALUES if on_gpu else 1 << 20):
        return "measure"
    if not on_gpu:
        return "decode" if queries * rows > 4 * permitted > 0 and rows > 100 * k else "scan"  # knn measures k slowly
    saved = queries * (SCAN_COST * rows - permitted) - DECODING_COST * permitted
    return "decode" if permitted and saved * dim > EXACT_SEARCH_VALUES else "scan"


def exact_search_bytes(dim: int, k: int) -> int:
    """With less scratch, decoded rows would come in too many parts, or not fit."""
    return (8 << 20) + 4096 * dim + 1024 * k


def in_range(unit: float) -> bool:
    """Beyond this scale of a tile's values, the terms of a bound leave float32's range."""
    return bool(2.0**-55 <= unit <= 2.0**25)


def keeps_terms(codec: Codec, slots: int) -> bool:
    """Whether the rows' terms are of use and take little room, beside their codes and in all."""
    return codec.copies_bytes and codec.code_size >= 16 * TERMS_BYTES and slots * TERMS_BYTES <= MOST_TERM_BYTES


def kept_bytes(codec: Codec, nlist: int, slots: int) -> int:
    """What searches keep beside an index: the centres as a list, and the rows' terms."""
    return 4 * round_up(nlist, PAGE) * round_up(codec.dim, 8) + keeps_terms(codec, slots) * slots * TERMS_BYTES


def rounds_well(length: float, peak: float, dim: int) -> bool:
    """Whether residuals of this length and largest value gain from being rounded to int8, and are blurred little."""
    return dim > 2 * TILE_K and 2**-8 <= peak <= 2**25 and peak / 127 * (dim / 12) ** 0.5 <= MOST_BYTE_ERROR * length


def select_team(queries: int, k: int, card: Card) -> int:
    """Threads for each query. Selecting mostly waits for memory, so the more queries are under way the better."""
    return 2 * WARP if queries > 8 * card.sm_count and k <= 16 else COLLECTED


def widens(queries: int, nlist: int) -> bool:
    """Whether a second round for all queries at once is quicker than one for each number of probes."""
    return queries <= most_widened(nlist) and nlist <= MOST_MARKED


def most_widened(nlist: int) -> int:
    return min(2**16, 2**31 // nlist - 1)


def candidates_for(k: int) -> int:
    """Room for a query's in a second round. One with more is searched again."""
    return 2048 + 16 * k


def widening_bytes(dim: int, nlist: int, k: int) -> int:
    """For each query: the centres' bounds, marks and visitors; its candidates; and itself, packed."""
    return 4 * (nlist + PAGE) + nlist // 8 + 2 * nlist + 8 * candidates_for(k) + 2 * dim + 256


def widening_tasks(card: Card, most_pages: Array, queries: int) -> tuple[int, int]:
    """The most tasks, and visits to each. A tile is decoded once, unless too few tiles would then share the card."""
    tiles = (int(most_pages[-1]) + (TILE_PAGES - 1) * len(most_pages)) // TILE_PAGES
    visits = max(TASK_VISITS, round_up(ceil_div(queries, ceil_div(24 * card.sm_count, tiles)), ROUND_VISITS))
    return tiles * ceil_div(queries, visits), visits


def nominating(card: Card, most_pages: Array) -> tuple[int, int]:
    """The blocks of a few queries' second round, and the warps to a list: one for each page of all but the longest."""
    splits = min(int(most_pages[0]), 4 * ceil_div(int(most_pages[-1]), len(most_pages)))
    return min(NOMINATING_BLOCKS * card.sm_count, ceil_div(splits * len(most_pages), COLLECTED // WARP)), splits


def group_for(rows: float, k: int) -> int:
    """Of the `rows` that a query scans, how many share a bound: fewer to write and read, but k groups to measure."""
    return next((size for size, least in ((8, 6144), (4, 512), (2, 64)) if least * k <= rows), 1)


def most_work(most_pages: Array, queries: int, nprobe: int) -> tuple[int, int]:
    """The most pages and tasks that a scan can have. `most_pages` is the directory's."""

    def tiles(lists: int) -> int:
        return (int(most_pages[lists - 1]) + (TILE_PAGES - 1) * lists) // TILE_PAGES

    # A tile has a task for each full run of visits, and at most one more.
    tasks = queries * tiles(nprobe) // TASK_VISITS + tiles(min(len(most_pages), queries * nprobe))
    return queries * int(most_pages[nprobe - 1]), tasks


def scan_bytes(pages: int, tasks: int, group: int) -> int:
    return 4 * pages * PAGE // group + TASK_BYTES * tasks


def query_bytes(dim: int, nprobe: int, k: int, rotates: bool) -> int:
    """What a search holds for each query beside its bounds."""
    copies = (2 + rotates + 2 * (dim % WARP > 0)) * 4 * dim  # uploaded, of unit length, turned, and padded twice
    visits = (8 + 4 + 8 + VISIT_BYTES + 8) * nprobe  # a probe, its bounds' start, its arrival and place, and choosing
    return copies + visits + 32 + 48 * k  # a collector has up to three entries for each result


def add_bytes(dim: int, nlist: int, rotates: bool) -> tuple[int, int]:
    """The scratch of an add: for each row, and for the lists' sizes and new pages."""
    copies = (11 if rotates else 6) * 4 * dim  # two uploads, unit length, tiles, residual and code; a float64 rotation
    assigning = 400 + nlist // 32  # its candidate centres, and its share of each segment's counts
    return copies + assigning, 64 * nlist


def splits_for(visits: int, longest: int, rows_a_block: int, card: Card) -> int:
    """Blocks for each visit of a direct scan: enough for the longest list, unless that makes too many idle ones."""
    return max(1, min(ceil_div(longest, rows_a_block), ceil_div(64 * card.sm_count, visits)))


@dataclass(frozen=True)
class Tiling(Slabs):
    """The template arguments of multiply_visits."""

    stored: str  # "__half" or "i8"
    resident: bool
    shared: int

    def kernel(self, codec: str, group: int, nominates: bool = False) -> str:
        shape = f"{self.held}, {self.passes}, {str(self.resident).lower()}"
        return f"multiply_visits<{codec}, {self.stored}, {shape}, {group}{', true' * nominates}>"

    def packer(self, has_tail: bool) -> str:
        return f"pack_queries<{self.stored}{', true' * (has_tail and self.stored == 'i8')}>"


@lru_cache(maxsize=256)
def tiling(card: Card, dim: int, in_bytes: bool, anchored: bool) -> Tiling:
    def cut(most_held: int, resident: bool) -> Tiling:
        held, passes = cut_into_slabs(dim * (1 if in_bytes else 2), most_held)
        floats = dim * (anchored + 2 * (in_bytes and resident))  # the offset from the anchor, and steps and midpoints
        shared = (held * passes if resident else held) * TILE_BYTES + 4 * floats
        return Tiling(held, passes, "i8" if in_bytes else "__half", resident, shared)

    # Past four slabs only two blocks fit on a multiprocessor, and then each has the registers to hold six.
    whole = cut(MOST_HELD, resident=True)
    return whole if whole.shared + STATIC_BYTES <= card.max_shared else cut(2, resident=False)


def blocks_by_registers(held: int) -> int:
    return 4 if held <= 2 else 3 if held <= 4 else 2


@lru_cache(maxsize=256)
def centre_tasks(card: Card, tiling: Tiling, nlist: int, queries: int) -> int:
    """Each decodes a tile of centres for a run of the queries. Decoding is slow, so few waves of long runs are best."""
    tiles, rounds = ceil_div(nlist, TILE_ROWS), ceil_div(queries, ROUND_VISITS)
    by_memory = card.max_shared // (tiling.shared + STATIC_BYTES)
    at_once = card.sm_count * max(1, min(blocks_by_registers(tiling.held), by_memory))

    def duration(runs: int) -> int:
        return ceil_div(tiles * runs, at_once) * (DECODING_ROUNDS + ceil_div(rounds, runs))

    return tiles * min((min(max(1, waves * at_once // tiles), rounds) for waves in (1, 2, 3, 4, 8)), key=duration)


def staged_bytes(card: Card, tables: int, dim: int) -> int:
    """What select_nearest takes for a query and a codec's tables, or 0 if they are better left in global memory."""
    size = (1 + tables) * 4 * dim
    return size if size <= card.max_shared // STAGED_SHARES else 0


def collector_capacity(k: int) -> int:
    """With half as many again as it keeps, a collector seldom sorts."""
    return 1 << (k + max(k // 2, COLLECTED) - 1).bit_length()
