"""Plans and launches quantize.cu and dequantize.cu."""

from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warpbook.ops.quantize.format import Format
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import Kernel, c_type, ceil_div, kernel

QUANTIZE, DEQUANTIZE = Path(__file__).with_name("quantize.cu"), Path(__file__).with_name("dequantize.cu")

THREADS = 128
TILE_BYTES = 28 << 10  # values and codes together: eight blocks share a multiprocessor, so some are always loading
ROW_BYTES = 42 << 10  # the widest row that is still faster in one piece
CLUSTER = 8  # the most blocks that a cluster may portably have


class Plan(NamedTuple):
    """A block works on a tile of `rows` rows and `span` columns, in `shared` bytes of shared memory."""

    rows: int
    span: int
    shared: int

    @property
    def log_lanes(self) -> int:
        return (THREADS // self.rows).bit_length() - 1


def plan(columns: int, itemsize: int, format: Format, cluster: int = 1) -> Plan:
    """Narrow rows share a tile. A wide one is cut into equal spans, the same number for each block of a cluster."""

    def row_bytes(width: int) -> int:
        return width * itemsize + format.row_bytes(width)

    rows, span = THREADS, columns
    while rows > 1 and rows * row_bytes(columns) > TILE_BYTES:
        rows //= 2
    if row_bytes(columns) > ROW_BYTES:
        spans = cluster * ceil_div(row_bytes(columns), cluster * ROW_BYTES)
        span = 16 * ceil_div(columns, 16 * spans)
    return Plan(rows, span, rows * row_bytes(span) + 64)  # each of the two buffers may waste 32 bytes on alignment


def quantize(card: Card, x: Array, out: Array, format: Format, bfloat16: bool, refused: Array | None) -> None:
    """Packs a matrix into `out`. Sets the flag `refused`, if given, on meeting a row that the format cannot hold."""
    rows, columns = x.shape
    launch, blocks, shared, division = _quantizer(
        card, rows, columns, x.dtype, bfloat16, format, _is_aligned(x, out, format)
    )
    size, (row_stride, column_stride) = x.itemsize, x.strides
    launch(
        blocks, x, row_stride // size, column_stride // size, out, *out.strides, rows, columns, refused, division,
        shared=shared,
    )  # fmt: skip


def dequantize(
    card: Card, table: Array, chosen: Array | None, out: Array, format: Format, refused: Array | None
) -> None:
    """Decodes a table, or the rows of it that the column `chosen` names. Sets `refused` if one of those is missing."""
    rows, columns = out.shape
    index_type, chosen_stride = (
        (np.int64, 0) if chosen is None else (chosen.dtype, chosen.strides[0] // chosen.itemsize)
    )
    launch, blocks, shared, log_lanes, span = _dequantizer(
        card, rows, columns, out.dtype, index_type, format, _is_aligned(out, table, format)
    )
    size, (row_stride, column_stride) = out.itemsize, out.strides
    launch(
        blocks, table, *table.strides, out, row_stride // size, column_stride // size, rows, columns, log_lanes, span,
        ceil_div(columns, span), chosen, chosen_stride, len(table), refused, shared=shared,
    )  # fmt: skip


def _is_aligned(values: Array, packed: Array, format: Format) -> bool:
    """Whether every four columns, and their codes, start at a multiple of their own size."""
    return not (
        values.shape[1] % 4
        or (values.data.ptr | values.strides[0]) % (4 * values.itemsize)
        or (packed.data.ptr | packed.strides[0]) % (format.bits // 2)
    )


# A small table takes a few microseconds on the card, less than planning does, so launches are remembered by shape.
@lru_cache(1024)
def _quantizer(
    card: Card, rows: int, columns: int, dtype: np.dtype[Any], bfloat16: bool, format: Format, aligned: bool
) -> tuple[Kernel, int, int, int]:
    """The kernel, its grid, its shared memory and its last argument."""
    arguments = _template_arguments("__nv_bfloat16" if bfloat16 else c_type(dtype), format, aligned)
    tile = plan(columns, dtype.itemsize, format)
    if tile.span == columns:
        return kernel(card, QUANTIZE, f"quantize<{arguments}>"), ceil_div(rows, tile.rows), tile.shared, tile.log_lanes
    cluster = CLUSTER if card.arch == 90 else 1
    tile = plan(columns, dtype.itemsize, format, cluster)
    return kernel(card, QUANTIZE, f"quantize_wide<{arguments}, {cluster}>"), rows * cluster, tile.shared, tile.span


@lru_cache(1024)
def _dequantizer(
    card: Card, rows: int, columns: int, dtype: np.dtype[Any], index_type: np.dtype[Any], format: Format, aligned: bool
) -> tuple[Kernel, int, int, int, int]:
    tile = plan(columns, dtype.itemsize, format)
    name = f"dequantize<{_template_arguments(c_type(dtype), format, aligned)}, {c_type(index_type)}>"
    blocks = ceil_div(rows, tile.rows) * ceil_div(columns, tile.span)
    return kernel(card, DEQUANTIZE, name), blocks, tile.shared, tile.log_lanes, tile.span


def _template_arguments(value_type: str, format: Format, aligned: bool) -> str:
    return f"{value_type}, {format.bits}, {c_type(format.scale_dtype)}, {str(aligned).lower()}, {THREADS}"
