"""From a table's shape and the card to the tiles of a launch."""

from functools import lru_cache
from typing import NamedTuple

from warpbook.ops.quantize.format import Format
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import ceil_div

THREADS = 128  # few enough that five blocks share a multiprocessor, so that some are always loading
WIDE_THREADS = 512  # for a block that has its multiprocessor to itself
TILE_BYTES = 44 << 10  # values and codes together: a fifth of an H100's shared memory
BLOCKS_PER_SM = 3  # a small table gets smaller tiles, until there are this many
PIECE_BYTES = 12 << 10  # the codes that a wide row's block gathers before it stores them; more would crowd out values
STATIC_SHARED = 128  # what `quantize_wide` declares itself
SHORTEST_SPAN = 128  # columns whose codes, even at 2 bits, have room for split.cu's partial results
MOST_WIDE_SPANS = 2  # one block would read most of a longer row twice, so that is split


class Plan(NamedTuple):
    """A tile is `rows` rows by `span` columns, in `shared` bytes of shared memory. `spans` of them cover a row."""

    rows: int
    span: int
    spans: int
    shared: int

    @property
    def log_lanes(self) -> int:
        """Of the team of threads that each row of a tile has."""
        return (THREADS // self.rows).bit_length() - 1


def buffer_bytes(content: int) -> int:
    """A buffer's content may start and end anywhere within 16 bytes."""
    return 16 * (content // 16 + 2)


def tile_bytes(rows: int, columns: int, itemsize: int, format: Format) -> int:
    return buffer_bytes(rows * columns * itemsize) + buffer_bytes(rows * format.row_bytes(columns))


@lru_cache(1024)
def tiles(card: Card, rows: int, columns: int, itemsize: int, format: Format) -> Plan:
    """Narrow rows share a tile, and a wide one is cut into equal spans."""
    spans = ceil_div(columns * itemsize + format.row_bytes(columns), TILE_BYTES)
    span = columns if spans == 1 else 16 * ceil_div(columns, 16 * spans)
    row_bytes = span * itemsize + format.row_bytes(span)
    most_rows = min(THREADS, TILE_BYTES // row_bytes, rows // (BLOCKS_PER_SM * card.sm_count))
    tile_rows = 1 << most_rows.bit_length() - 1 if most_rows and spans == 1 else 1
    return Plan(tile_rows, span, ceil_div(columns, span), tile_bytes(tile_rows, span, itemsize, format))


def wide_tiles(card: Card, columns: int, itemsize: int, format: Format) -> Plan:
    """Quantizing needs a row's range before its first code, so one block keeps as much of the row as it can."""
    piece = buffer_bytes(PIECE_BYTES + format.pair_bytes)
    span = min(columns, (card.max_shared - STATIC_SHARED - piece - buffer_bytes(0)) // itemsize // 16 * 16)
    return Plan(1, span, ceil_div(columns, span), buffer_bytes(span * itemsize) + piece)


def split_tiles(card: Card, columns: int, itemsize: int, format: Format) -> Plan:
    """A block for each span of a row. The last span takes in a remainder that is too short to stand alone."""
    span = tiles(card, 1, columns, itemsize, format).span
    spans = max(1, ceil_div(columns - SHORTEST_SPAN, span))
    return Plan(1, span, spans, tile_bytes(1, span + SHORTEST_SPAN, itemsize, format))


def quantizing(card: Card, rows: int, columns: int, itemsize: int, format: Format, search: bool) -> tuple[str, Plan]:
    """How a table is quantized: by "tiles" of whole rows, by a block for each "wide" row, or "split" among blocks."""
    if (narrow := tiles(card, rows, columns, itemsize, format)).spans == 1:
        return "tiles", narrow
    wide = wide_tiles(card, columns, itemsize, format)
    if not search and wide.spans <= (MOST_WIDE_SPANS if rows >= card.sm_count else 1):
        return "wide", wide
    return "split", split_tiles(card, columns, itemsize, format)
