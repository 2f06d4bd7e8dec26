"""Describes tables to pool.cu, and turns a plan into a launcher."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from warpbook.ops.bags import arguments, plan
from warpbook.ops.quantize import result_c_type
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.shortcuts import Launcher, capacity
from warpbook.runtime.structs import Bool, Pointer, Struct, i32, i64, u32

KERNELS = Path(__file__).parent / "kernels"
POOL, ARGUMENTS = KERNELS / "pool.cu", KERNELS / "arguments.cuh"


class Table(Struct, source=ARGUMENTS):
    data: Pointer
    rows: i64
    row_stride: i64
    columns: i64
    code_bytes: i64
    first_column: i64
    bits: i32
    scale_bytes: i32
    log_lanes: i32
    spans: u32
    earlier_lanes: u32


class Bags(Struct, source=ARGUMENTS):
    ids: Pointer
    offsets: Pointer
    weights: Pointer
    id_count: i64
    offset_count: i64
    length: i64
    per_table: i64
    count: i64
    padding_id: i64
    has_padding: Bool
    wide_ids: Bool
    wide_offsets: Bool
    mean: Bool


class Pieces(Struct, source=ARGUMENTS):
    arrivals: Pointer
    partials: Pointer
    slots: u32
    most_spans: u32
    partial_size: u32
    log_size: i32


class Pooling(Struct, source=ARGUMENTS, name="Pooling<float>"):
    table: Table
    tables: Pointer
    bags: Bags
    pieces: Pieces
    out: Pointer
    out_row_stride: i64
    out_column_stride: i64
    failed: Pointer
    table_count: u32
    bag_warps: u32
    log_ids_per_warp: i32
    log_teams: i32


class TableList:
    """Describes a call's tables to the kernel. A list of several is kept on the card, so no call uploads it."""

    def __init__(self, tables: Sequence[arguments.Table]) -> None:
        self.splits = [plan.split_row(table.columns) for table in tables]
        first_columns = accumulate((table.columns for table in tables), initial=0)
        earlier_lanes = accumulate((split.lanes for split in self.splits), initial=0)
        self.entries = list(map(_entry, tables, self.splits, first_columns, earlier_lanes))
        self.alignment = min(map(_alignment, self.entries))
        self.bits, self.on_card = self.entries[0].bits, None
        if len(tables) > 1:
            self.bits, self.on_card = 0, cp.asarray(np.frombuffer(b"".join(map(bytes, self.entries)), np.uint8))


def launcher(card: Card, listed: TableList, bags: arguments.Bags, out: Array) -> Launcher:
    """Its operands are the first table, ids, offsets, weights and out. Its scalar, if any, is a `Flag`'s address."""
    bag_length = bags.ids.shape[1] if bags.offsets is None else None
    id_count = bags.ids.size
    chosen = plan.plan(
        card, listed.splits, len(out), id_count if bags.offsets is None else capacity(id_count), bag_length
    )
    call = Pooling(
        table=listed.entries[0],
        tables=listed.on_card,
        bags=Bags(
            ids=None,
            offsets=None,
            weights=None,
            id_count=id_count,
            offset_count=0 if bags.offsets is None else len(bags.offsets),
            length=bag_length or 0,
            per_table=len(out),
            count=bags.total,
            padding_id=bags.padding_id or 0,
            has_padding=bags.padding_id is not None,
            wide_ids=bags.ids.itemsize == 8,
            wide_offsets=bags.offsets is not None and bags.offsets.itemsize == 8,
            mean=bags.mode == "mean",
        ),
        pieces=Pieces(
            arrivals=None,
            partials=None,
            slots=chosen.slots,
            most_spans=chosen.most_spans,
            partial_size=chosen.partial_size,
            log_size=chosen.log_piece,
        ),
        out=None,
        out_row_stride=out.strides[0] // out.itemsize,
        out_column_stride=out.strides[1] // out.itemsize,
        failed=None,
        bag_warps=chosen.bag_warps,
        table_count=len(listed.entries),
        log_ids_per_warp=chosen.log_ids_per_warp,
        log_teams=chosen.log_teams,
    )
    operands = "table.data", "bags.ids", "bags.offsets", "bags.weights", "out"
    fill = call.filler(*operands, "pieces.arrivals", "pieces.partials", "failed", "bags.id_count")
    pool = "Maximum" if bags.mode == "max" else "Add"
    enqueue = kernel(card, POOL, f"pool<{listed.bits}, {listed.alignment}, {pool}, {result_c_type(out)}>").enqueue
    blocks, arrivals_bytes, clear = chosen.blocks, chosen.arrivals_bytes, cp.cuda.runtime.memsetAsync

    def run(
        stream: int,
        table: int,
        ids: int,
        offsets: int,
        weights: int,
        out: int,
        scratch: int,
        failed: int = 0,
        length: int = id_count,
    ) -> None:
        if arrivals_bytes:
            clear(scratch, 0, arrivals_bytes, stream)
        enqueue(
            stream, blocks, fill(table, ids, offsets, weights, out, scratch, scratch + arrivals_bytes, failed, length)
        )

    return Launcher(run, chosen.scratch_bytes)


def _entry(table: arguments.Table, split: plan.RowSplit, first_column: int, earlier_lanes: int) -> Table:
    return Table(
        data=table.packed.data.ptr,
        rows=len(table.packed),
        row_stride=table.packed.strides[0],
        columns=table.columns,
        first_column=first_column,
        code_bytes=table.format.code_bytes(table.columns),
        bits=table.format.bits,
        scale_bytes=table.format.scale_dtype.itemsize,
        log_lanes=split.log_lanes,
        spans=split.spans,
        earlier_lanes=earlier_lanes,
    )


def _alignment(table: Table) -> int:
    """What the kernel may assume. Only 8-bit rows are loaded eight bytes at a time, so the others need just 4."""
    places = table.data | table.row_stride | table.code_bytes
    return 1 if places % 4 else 4 if places % 8 and table.bits == 8 else 8
