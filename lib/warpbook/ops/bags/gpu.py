"""Describes tables to pool.cu, and turns a plan into a launcher."""

from collections.abc import Sequence
from itertools import accumulate, count
from pathlib import Path

import numpy as np

from warpbook.ops.bags import arguments, plan
from warpbook.ops.quantize import result_c_type
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import refuse_capture
from warpbook.runtime.shortcuts import Launcher, capacity
from warpbook.runtime.structs import Bool, Pointer, Struct, i32, i64, u32, u64

KERNELS = Path(__file__).parent / "kernels"
POOL, ARGUMENTS = KERNELS / "pool.cu", KERNELS / "arguments.cuh"

TAG_STEP = 0x9E3779B97F4A7D << 8  # leaves the low byte for a count, and gives tags that look like no data
_tags = count(TAG_STEP, TAG_STEP)


class Table(Struct, source=ARGUMENTS):
    data: Pointer
    rows: i64
    row_stride: i64
    columns: i64
    code_bytes: i64
    first_column: i64
    code_start: i32
    bits: i32
    scale_bytes: i32
    log_lanes: i32
    spans: u32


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


class Pieces(Struct, source=ARGUMENTS):
    arrivals: Pointer
    partials: Pointer
    tag: u64
    blocks: u32
    first_block: u32
    most_spans: u32
    partial_size: u32
    log_size: i32


class Pooling(Struct, source=ARGUMENTS, name="Pooling<float>"):
    table: Table
    tables: Pointer
    earlier_warps: Pointer
    set_warps: Pointer
    modes: Pointer
    bags: Bags
    pieces: Pieces
    out: Pointer
    out_row_stride: i64
    out_column_stride: i64
    failed: Pointer
    table_count: u32
    warps_per_set: u32
    mode: i32
    log_rounds: i32
    log_ids_per_warp: i32
    log_teams: i32


class TableList:
    """Describes a call's tables to the kernel. A list of several is kept on the card, so no call uploads it."""

    def __init__(self, tables: Sequence[arguments.Table]) -> None:
        self.splits = [plan.split_row(table.columns) for table in tables]
        first_columns = accumulate((table.columns for table in tables), initial=0)
        self.entries = list(map(_entry, tables, self.splits, first_columns))
        self.alignment = min(map(_alignment, tables))
        self.bits = self.entries[0].bits if len({entry.bits for entry in self.entries}) == 1 else 0
        self.on_card = None
        self.earlier_warps: list[Array] = [None] * (plan.MOST_LOG_ROUNDS + 1)  # for each `log_rounds`
        self.set_warps = self.earlier_warps.copy()
        if len(tables) > 1:
            self.on_card = cp.asarray(np.frombuffer(b"".join(map(bytes, self.entries)), np.uint8))
            warps = [[0, *(split.warps(n) for split in self.splits)] for n in range(len(self.earlier_warps))]
            self.earlier_warps = list(cp.asarray(np.cumsum(warps, axis=1, dtype=np.uint32)))
            places = ([(table, n) for table, count in enumerate(own[1:]) for n in range(count)] for own in warps)
            self.set_warps = [cp.asarray(np.array(own, np.uint32)) for own in places]
        self._modes: dict[tuple[str, ...], Array] = {}

    def modes_on_card(self, modes: tuple[str, ...]) -> Array:
        """Uploaded on first use, and kept for as long as a launcher may hold its address."""
        if modes not in self._modes:
            refuse_capture("the first call with a list of modes")
            uploaded = cp.asarray([arguments.MODES.index(mode) for mode in modes], np.uint8)
            cp.cuda.get_current_stream().synchronize()  # so that calls on other streams find it
            self._modes.setdefault(modes, uploaded)
        return self._modes[modes]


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
        earlier_warps=listed.earlier_warps[chosen.log_rounds],
        set_warps=listed.set_warps[chosen.log_rounds],
        modes=listed.modes_on_card(bags.modes) if len(set(bags.modes)) > 1 else None,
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
        ),
        pieces=Pieces(
            arrivals=None,
            partials=None,
            tag=0,
            blocks=0,
            first_block=plan.WARPS_PER_SM * card.sm_count // plan.WARPS,
            most_spans=chosen.most_spans,
            partial_size=chosen.partial_size,
            log_size=chosen.log_piece,
        ),
        out=None,
        out_row_stride=out.strides[0] // out.itemsize,
        out_column_stride=out.strides[1] // out.itemsize,
        failed=None,
        mode=arguments.MODES.index(bags.modes[0]),
        log_rounds=chosen.log_rounds,
        table_count=len(listed.entries),
        warps_per_set=0,
        log_ids_per_warp=chosen.log_ids_per_warp,
        log_teams=0,
    )
    operands = "table.data", "bags.ids", "bags.offsets", "bags.weights", "out"
    pieces = "pieces.arrivals", "pieces.partials", "pieces.tag", "pieces.blocks"
    fill = call.filler(*operands, *pieces, "log_teams", "warps_per_set", "failed", "bags.id_count")
    pools = sorted({"Maximum" if mode == "max" else "Add" for mode in bags.modes})  # each skips the other's tables
    tables = f"{str(len(listed.entries) > 1).lower()}, {listed.bits}, {listed.alignment}"
    kernels = [kernel(card, POOL, f"pool<{tables}, {pool}, {result_c_type(out)}>") for pool in pools]
    launch_for, arrivals_bytes, runtime = chosen.launch, chosen.arrivals_bytes, cp.cuda.runtime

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
        if arrivals_bytes and stream and runtime.streamIsCapturing(stream):  # every replay will have the same tag
            runtime.memsetAsync(scratch, 0, arrivals_bytes, stream)
        bag_blocks, piece_blocks, log_teams, warps_per_set = launch_for(length)
        pieces = scratch, scratch + arrivals_bytes, next(_tags) % 2**64, piece_blocks
        filled = fill(table, ids, offsets, weights, out, *pieces, log_teams, warps_per_set, failed, length)
        for function in kernels:
            function.enqueue(stream, bag_blocks + piece_blocks, filled)

    return Launcher(run, chosen.scratch_bytes)


def _entry(table: arguments.Table, split: plan.RowSplit, first_column: int) -> Table:
    return Table(
        data=table.packed.data.ptr,
        rows=len(table.packed),
        row_stride=table.packed.strides[0],
        columns=table.columns,
        first_column=first_column,
        code_bytes=table.format.code_bytes(table.columns),
        code_start=table.format.code_start,
        bits=table.format.bits,
        scale_bytes=table.format.scale_dtype.itemsize,
        log_lanes=split.log_lanes,
        spans=split.spans,
    )


def _alignment(table: arguments.Table) -> int:
    """What the kernel may assume. Rows of under 8 bits are loaded four bytes at a time, so they need no more."""
    packed, format = table.packed, table.format
    last_part = format.code_bytes(table.columns) if format.layout == "fused" else packed.shape[1]
    places = packed.data.ptr | packed.strides[0] | format.code_start | last_part
    return 1 if places % 4 else 4 if places % 8 and format.bits >= 8 else 8
