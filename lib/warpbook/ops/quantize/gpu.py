"""Plans and launches quantize.cu and dequantize.cu."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warpbook.ops.quantize.format import Format
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import c_type, ceil_div, kernel, record

QUANTIZE, DEQUANTIZE = Path(__file__).parent / "kernels/quantize.cu", Path(__file__).parent / "kernels/dequantize.cu"

THREADS, WIDE_THREADS = 128, 512
TILE_BYTES = 44 << 10  # values and codes together: five blocks share a multiprocessor, so some are always loading
BLOCKS_PER_SM = 3  # a small table gets smaller tiles, until there are this many
PIECE_BYTES = 12 << 10  # the codes that a wide row's block gathers before it stores them
PADDING = 64  # each of a block's two buffers may waste 32 bytes on alignment
RESERVED = 512  # shared memory that the kernels declare themselves

Quantizer = Callable[[Array, Array, Array | None], None]


class Plan(NamedTuple):
    """A tile is `rows` rows by `span` columns, in `shared` bytes of shared memory. `spans` of them cover a row."""

    rows: int
    span: int
    spans: int
    shared: int


@lru_cache(1024)
def plan(card: Card, rows: int, columns: int, itemsize: int, format: Format) -> Plan:
    """Narrow rows share a tile, and a wide one is cut into equal spans."""
    spans = ceil_div(columns * itemsize + format.row_bytes(columns), TILE_BYTES)
    span = columns if spans == 1 else 16 * ceil_div(columns, 16 * spans)
    row_bytes = span * itemsize + format.row_bytes(span)
    most_rows = min(THREADS, TILE_BYTES // row_bytes, rows // (BLOCKS_PER_SM * card.sm_count))
    tile_rows = 1 << most_rows.bit_length() - 1 if most_rows and spans == 1 else 1
    return Plan(tile_rows, span, ceil_div(columns, span), tile_rows * row_bytes + PADDING)


def plan_wide(card: Card, columns: int, itemsize: int, format: Format) -> Plan:
    """Quantizing needs a row's range before its first code, so one block keeps as much of the row as it can."""
    overhead = PIECE_BYTES + format.trailer_bytes + PADDING
    span = min(columns, (card.max_shared - RESERVED - overhead) // itemsize // 16 * 16)
    return Plan(1, span, ceil_div(columns, span), span * itemsize + overhead)


def quantizer(card: Card, x: Array, out: Array, format: Format, bfloat16: bool) -> Quantizer:
    """A function that packs any matrix laid out as `x` into one laid out as `out`.

    Its third argument is None, or a flag to set on meeting a row that the format cannot hold.
    """
    rows, columns = x.shape
    tile = plan(card, rows, columns, x.itemsize, format)
    arguments = _template_arguments("__nv_bfloat16" if bfloat16 else c_type(x.dtype), x, out, format)
    name = f"quantize<{arguments}, {THREADS}>"
    if tile.spans > 1:
        tile = plan_wide(card, columns, x.itemsize, format)
        name = f"quantize_wide<{arguments}, {WIDE_THREADS}, {PIECE_BYTES * 8 // format.bits}>"
    launch, grid, job = kernel(card, QUANTIZE, name), ceil_div(rows, tile.rows), _job(tile, x, out)
    return lambda x, out, refused: launch(grid, job, x, out, refused, shared=tile.shared)


def dequantize(
    card: Card, table: Array, chosen: Array | None, out: Array, format: Format, refused: Array | None
) -> None:
    """Decodes a table, or the rows of it that the column `chosen` names. Sets `refused` if one of those is missing."""
    rows, columns = out.shape
    tile = plan(card, rows, columns, out.itemsize, format)
    index_type, stride = ("i64", 0) if chosen is None else (c_type(chosen.dtype), chosen.strides[0] // chosen.itemsize)
    arguments = _template_arguments(c_type(out.dtype), out, table, format)
    launch = kernel(card, DEQUANTIZE, f"dequantize<{arguments}, {THREADS}, {index_type}>")
    grid = ceil_div(rows, tile.rows) * tile.spans
    launch(grid, _job(tile, out, table), table, len(table), chosen, stride, out, refused, shared=tile.shared)


def _template_arguments(value_type: str, values: Array, packed: Array, format: Format) -> str:
    """The last says whether every four columns, and their codes, start at a multiple of their own size."""
    misaligned = (
        values.shape[1] % 4
        or (values.data.ptr | values.strides[0]) % (4 * values.itemsize)
        or (packed.data.ptr | packed.strides[0]) % (format.bits // 2)
    )
    return f"{value_type}, {format.bits}, {c_type(format.scale_dtype)}, {'false' if misaligned else 'true'}"


def _job(tile: Plan, values: Array, packed: Array) -> np.void:
    """`Job` in tile.cuh."""
    log_lanes = (THREADS // tile.rows).bit_length() - 1
    value_strides = (stride // values.itemsize for stride in values.strides)
    return record(*values.shape, log_lanes, tile.span, tile.spans, *value_strides, *packed.strides)
