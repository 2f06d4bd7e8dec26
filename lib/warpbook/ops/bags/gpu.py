"""Describes tables to pool.cu, and turns a plan into a launcher."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from warpbook.ops.bags import arguments, plan
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import c_type, kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.shortcuts import Launcher, capacity
from warpbook.runtime.structs import Bool, Pointer, Struct, i32, i64, u32

KERNELS = Path(__file__).parent / "kernels"
POOL, JOB = KERNELS / "pool.cu", KERNELS / "job.cuh"


class Table(Struct, source=JOB):
    data: Pointer
    rows: i64
    row_stride: i64
    columns: i64
    first_column: i64
    code_bytes: i64
    bits: i32
    scale_bytes: i32
    log_lanes: i32
    spans: u32
    earlier_lanes: u32


class Bags(Struct, source=JOB):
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


class Pieces(Struct, source=JOB):
    arrivals: Pointer
    partials: Pointer
    slots: u32
    most_spans: u32
    partial_size: u32
    log_size: i32


class Job(Struct, source=JOB, name="Job<float>"):
    table: Table
    tables: Pointer
    bags: Bags
    pieces: Pieces
    out: Pointer
    out_row_stride: i64
    out_column_stride: i64
    refused: Pointer
    table_count: u32
    bag_warps: u32
    log_ids_per_warp: i32
    log_teams: i32


class Catalogue:
    """What the kernel is told of a call's tables. For several it lies on the card, so that no call need send it."""

    def __init__(self, tables: Sequence[arguments.Table]) -> None:
        self.cuts = [plan.cut(table.columns) for table in tables]
        first_columns = accumulate((table.columns for table in tables), initial=0)
        earlier_lanes = accumulate((cut.lanes for cut in self.cuts), initial=0)
        self.entries = list(map(_entry, tables, self.cuts, first_columns, earlier_lanes))
        self.alignment = min(map(_alignment, self.entries))
        self.bits, self.on_card = self.entries[0].bits, None
        if len(tables) > 1:
            self.bits, self.on_card = 0, cp.asarray(np.frombuffer(b"".join(map(bytes, self.entries)), np.uint8))


def launcher(card: Card, catalogue: Catalogue, bags: arguments.Bags, out: Array) -> Launcher:
    """Its operands are the first table, ids, offsets, weights and out. Its scalar, if any, is a `Flag`'s address."""
    bag_length = bags.ids.shape[1] if bags.offsets is None else None
    id_count = bags.ids.size
    chosen = plan.plan(
        card, catalogue.cuts, len(out), id_count if bags.offsets is None else capacity(id_count), bag_length
    )
    job = Job(
        table=catalogue.entries[0],
        tables=catalogue.on_card,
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
        refused=None,
        bag_warps=chosen.bag_warps,
        table_count=len(catalogue.entries),
        log_ids_per_warp=chosen.log_ids_per_warp,
        log_teams=chosen.log_teams,
    )
    operands = "table.data", "bags.ids", "bags.offsets", "bags.weights", "out"
    fill = job.filler(*operands, "pieces.arrivals", "pieces.partials", "refused", "bags.id_count")
    out_type = "__nv_bfloat16" if out.dtype == np.uint16 else c_type(out.dtype)
    pool = "Greatest" if bags.mode == "max" else "Add"
    enqueue = kernel(card, POOL, f"pool<{catalogue.bits}, {catalogue.alignment}, {pool}, {out_type}>").enqueue
    blocks, arrivals_bytes, clear = chosen.blocks, chosen.arrivals_bytes, cp.cuda.runtime.memsetAsync

    def run(
        stream: int,
        table: int,
        ids: int,
        offsets: int,
        weights: int,
        out: int,
        scratch: int,
        refused: int = 0,
        length: int = id_count,
    ) -> None:
        if arrivals_bytes:
            clear(scratch, 0, arrivals_bytes, stream)
        enqueue(
            stream, blocks, fill(table, ids, offsets, weights, out, scratch, scratch + arrivals_bytes, refused, length)
        )

    return Launcher(run, chosen.scratch_bytes)


def finish_uploads() -> None:
    """So that calls on any other stream find the tables and their catalogue."""
    cp.cuda.get_current_stream().synchronize()


def _entry(table: arguments.Table, cut: plan.Cut, first_column: int, earlier_lanes: int) -> Table:
    return Table(
        data=table.packed.data.ptr,
        rows=len(table.packed),
        row_stride=table.packed.strides[0],
        columns=table.columns,
        first_column=first_column,
        code_bytes=table.format.code_bytes(table.columns),
        bits=table.format.bits,
        scale_bytes=table.format.scale_dtype.itemsize,
        log_lanes=cut.log_lanes,
        spans=cut.spans,
        earlier_lanes=earlier_lanes,
    )


def _alignment(table: Table) -> int:
    """The most that the kernel may assume. It loads eight bytes at once only from 8-bit rows, so others need just 4."""
    places = table.data | table.row_stride | table.code_bytes
    return 1 if places % 4 else 4 if places % 8 and table.bits == 8 else 8
