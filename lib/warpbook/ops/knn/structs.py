"""The structs of kernels/search.cuh, which has their fields' meaning."""

from pathlib import Path

import numpy as np

from warpbook.runtime.matrix import Matrix
from warpbook.runtime.structs import Pointer, Struct, f64, i32, i64

KERNELS = Path(__file__).parent / "kernels"
SEARCH = KERNELS / "search.cuh"
BAD_BOUND, ZERO_QUERY = -1, -2  # a slot's `anchor`, if it is not a row
FRAME_BYTES, TERMS_BYTES, CANDIDATE_BYTES, BIAS_BYTES = 56, 48, 8, 8


class Part(Struct, source=SEARCH):
    first_row: i64
    rows: i64
    first_tile: i64
    step: i64
    shuffle: i64
    first_slot: i64
    slots: i64


class PackedRows(Struct, source=SEARCH):
    rows: Matrix
    numbers: Pointer
    whole: Part
    parts: Pointer
    tile_parts: Pointer
    frames: Pointer
    centres: Pointer
    tiles: Pointer
    biases: Pointer


class Slot(Struct, source=SEARCH):
    query: i32
    part: i32
    anchor: i64
    limit: f64


class QueryTile(Struct, source=SEARCH):
    part: i32
    first_slot: i32
    slots: i32


class Status(Struct, source=SEARCH):
    not_finite: i32
    doubts: i32
    hits: i32


class ScanState(Struct, source=SEARCH):
    packed: PackedRows
    queries: Matrix
    largest: f64
    slots: Pointer
    query_tiles: Pointer
    slot_count: i64
    limit: f64
    halvings: i64
    rank: i64
    sample_spans: i64
    slack_share: f64
    spans: i64
    capacity: i64
    packed_queries: Pointer
    terms: Pointer
    thresholds: Pointer
    counts: Pointer
    firsts: Pointer
    candidates: Pointer
    doubts: Pointer
    status: Pointer
    alarm: Pointer


def table_type(kind: type[Struct]) -> np.dtype[np.void]:
    """The NumPy type of an array of these structs."""
    names, formats, offsets = zip(*kind.c_fields, strict=True)
    return np.dtype({"names": list(names), "formats": list(formats), "offsets": list(offsets), "itemsize": kind.c_size})


PART, SLOT, QUERY_TILE, STATUS = map(table_type, (Part, Slot, QueryTile, Status))
