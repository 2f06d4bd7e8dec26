"""Turns plans into launchers of quantize.cu, split.cu and dequantize.cu."""

from pathlib import Path

import numpy as np

from warpbook.ops.quantize import plan
from warpbook.ops.quantize.format import Format
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import c_type, ceil_div, kernel
from warpbook.runtime.matrix import Matrix, matrix
from warpbook.runtime.shortcuts import Launcher
from warpbook.runtime.structs import Pointer, Struct, i64

KERNELS = Path(__file__).parent / "kernels"
QUANTIZE, SPLIT, DEQUANTIZE = KERNELS / "quantize.cu", KERNELS / "split.cu", KERNELS / "dequantize.cu"


class Conversion(Struct, source=KERNELS / "tile.cuh", name="Conversion<float>"):
    values: Matrix
    packed: Matrix
    log_lanes: i64
    span: i64
    spans: i64
    code_start: i64
    tail_bytes: i64
    failed: Pointer
    rows: Pointer
    rows_stride: i64


def quantizer(card: Card, x: Array, out: Array, format: Format, bfloat16: bool, search: bool) -> Launcher:
    """Packs any matrix laid out as `x` into one laid out as `out`. Its scalar, if any, is the address of a `Flag`."""
    rows, columns = x.shape
    way, tile = plan.quantizing(card, rows, columns, x.itemsize, format, search)
    value_type = "__nv_bfloat16" if bfloat16 else c_type(x.dtype)
    types, aligned = f"{value_type}, {_format(format)}", _is_aligned(x, out, format)
    if way == "tiles":
        name = f"quantize<{types}, {aligned}, {str(search).lower()}>"
        steps = [(kernel(card, QUANTIZE, name), ceil_div(rows, tile.rows), tile.shared)]
    elif way == "wide":
        steps = [(kernel(card, QUANTIZE, f"quantize_wide<{types}, {aligned}>"), rows, tile.shared)]
    else:
        steps = [
            (kernel(card, SPLIT, f"measure_spans<{types}, {aligned}>"), rows * tile.spans, tile.shared),
            (kernel(card, SPLIT, f"choose_encodings<{types}, {str(search).lower()}>"), rows, 0),
            (kernel(card, SPLIT, f"encode_spans<{types}, {aligned}>"), rows * tile.spans, tile.shared),
        ]
    fill = _task(tile, x, out, format).filler("values.data", "packed.data", "failed")

    def run(stream: int, x: int, out: int, scratch: int, failed: int = 0) -> None:
        task = fill(x, out, failed)
        for function, blocks, shared in steps:
            function.enqueue(stream, blocks, task, shared)

    return Launcher(run)


def dequantizer(card: Card, table: Array, rows: Array | None, out: Array, format: Format) -> Launcher:
    """Decodes a table, or the rows of it that the column `rows` names. Its scalar is as for `quantizer`."""
    tile = plan.tiles(card, len(out), out.shape[1], out.itemsize, format)
    index_type, stride = ("i64", 0) if rows is None else (c_type(rows.dtype), rows.strides[0] // rows.itemsize)
    name = f"dequantize<{result_c_type(out)}, {_format(format)}, {_is_aligned(out, table, format)}, {index_type}>"
    enqueue, blocks = kernel(card, DEQUANTIZE, name).enqueue, ceil_div(len(out), tile.rows) * tile.spans
    fill = _task(tile, out, table, format, stride).filler("packed.data", "rows", "values.data", "failed")

    def run(stream: int, table: int, rows: int, out: int, scratch: int, failed: int = 0) -> None:
        enqueue(stream, blocks, fill(table, rows, out, failed), tile.shared)

    return Launcher(run)


def result_c_type(out: Array) -> str:
    return "__nv_bfloat16" if out.dtype == np.uint16 else c_type(out.dtype)


def _format(format: Format) -> str:
    return f"{format.bits}, {c_type(format.scale_dtype)}"


def _is_aligned(values: Array, packed: Array, format: Format) -> str:
    """Whether every four columns, and their codes, start at a multiple of their own size."""
    misaligned = (
        values.shape[1] % 4
        or (values.data.ptr | values.strides[0]) % (4 * values.itemsize)
        or (packed.data.ptr | packed.strides[0]) % (format.bits // 2)
    )
    return "false" if misaligned else "true"


def _task(tile: plan.Plan, values: Array, packed: Array, format: Format, rows_stride: int = 0) -> Conversion:
    return Conversion(
        values=matrix(values),
        packed=matrix(packed),
        log_lanes=tile.log_lanes,
        span=tile.span,
        spans=tile.spans,
        code_start=format.code_start,
        tail_bytes=packed.shape[1] - format.code_start - format.code_bytes(values.shape[1]),
        failed=None,
        rows=None,
        rows_stride=rows_stride,
    )
