"""A closer look at rows that a scan could not tell apart, such as a tight cluster far from the centre.

Queries that crowd round the same rows share a neighbourhood: every row that any of them nominates. Packed round a
centre of its own, a neighbourhood rounds as well as if it were the whole database. All share the same launches.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from warpbook.ops.knn import packing, plan
from warpbook.ops.knn.nominating import nominate
from warpbook.ops.knn.packing import Packed
from warpbook.ops.knn.request import QueryBlock
from warpbook.ops.knn.structs import KERNELS, PackedRows
from warpbook.runtime.arrays import Array
from warpbook.runtime.kernels import TILE_ROWS, c_type, ceil_div, kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.matrix import layout
from warpbook.runtime.streaming import upload
from warpbook.runtime.structs import Pointer, Struct, i64

SOURCE = KERNELS / "neighbourhoods.cu"
MOST_NEIGHBOURHOODS = 256  # each pads a tile of queries, so that many cost as much as 32,768 queries
MOST_OVERLAP = 8  # neighbourhoods that hold the rows more often are no small places, and cost too much to pack
WORD = 32


class Marks(Struct, source=SOURCE):
    packed: PackedRows
    marked: Pointer
    copies: Pointer
    anchors: Pointer
    words: i64


class Listing(Struct, source=SOURCE):
    first_word: i64
    last_word: i64
    kept_copies: i64
    counts: Pointer
    starts: Pointer
    numbers: Pointer


class Neighbourhoods(NamedTuple):
    packed: Packed
    slots: Array  # sorted by part
    span: slice  # of the rows that were first packed; for these slots, no other row in it matters


def find(block: QueryBlock, packed: Packed, slots: Array, k: int) -> Iterator[Neighbourhoods] | None:
    """Neighbourhoods for these crowded slots, in as many spans as memory demands, or None if they would not help."""
    (rows,), dim = packed.part_rows, packed.rows.shape[1]
    words, row_bytes = ceil_div(rows, WORD), plan.packed_bytes(dim) + 8
    each = 8 * words + 3 * TILE_ROWS * row_bytes  # two bitmaps, the padding of rows and queries, and a word of rows
    most = min(MOST_NEIGHBOURHOODS, block.spare_bytes // 2 // each)
    if most < 1:
        return None
    slots, anchors = _group(slots, most)
    marks = _mark(block, packed, slots, anchors, k)
    counts = _count(block, marks, slice(0, words), k)
    if counts.sum() > MOST_OVERLAP * rows:
        return None
    room = (block.spare_bytes - len(anchors) * each) // row_bytes

    def within(span: slice, counts: Array) -> Iterator[Neighbourhoods]:
        if counts.sum() > room and span.stop - span.start > 1:
            middle = (span.start + span.stop) // 2
            for half in (slice(span.start, middle), slice(middle, span.stop)):
                yield from within(half, _count(block, marks, half, k))
        elif counts.any():
            here = slots.compress(counts[slots["anchor"]] > 0)
            here["part"] = ((counts > 0).cumsum() - 1)[here["anchor"]]
            numbers = cp.empty(int(counts.sum()), np.int64)
            _list(block, marks, span, k, starts=upload(counts.cumsum() - counts), numbers=numbers)
            parts = packing.pack_parts(
                block.card, packed.rows, numbers, counts[counts > 0], block.queries, here, block.metric
            )
            yield Neighbourhoods(parts, here, slice(span.start * WORD, min(span.stop * WORD, rows)))

    return within(slice(0, words), counts)


def _group(slots: Array, most: int) -> tuple[Array, Array]:
    """The slots in order, with their neighbourhood's number as their `anchor`, and the anchor of each.

    Beyond the `most` that have the most queries, the rest share the last.
    """
    anchors, own, members = np.unique(slots["anchor"], return_inverse=True, return_counts=True)
    by_size = np.argsort(-members, kind="stable")
    numbers = np.minimum(by_size.argsort(), most - 1).astype(np.uint16)[own]  # so few bits sort quickly
    order = numbers.argsort(kind="stable")
    slots = slots.take(order)
    slots["anchor"] = numbers[order]
    return slots, anchors[by_size[:most]]


def _mark(block: QueryBlock, packed: Packed, slots: Array, anchors: Array, k: int) -> Marks:
    words = ceil_div(packed.part_rows[0], WORD)
    marked = cp.zeros((len(anchors), words), np.uint32)
    nominate(block, packed, plan.NO_SAMPLE, 0, slots, marks=marked)
    copies = cp.empty_like(marked) if k else None  # a radius wants every copy
    marks = Marks(packed=packed.struct, marked=marked, copies=copies, anchors=upload(anchors), words=words)
    if k:
        function = kernel(block.card, SOURCE, f"find_copies<{c_type(packed.rows.dtype)}, {layout(packed.rows)}>")
        function((ceil_div(words, function.threads), len(anchors)), marks)
    return marks


def _count(block: QueryBlock, marks: Marks, words: slice, k: int) -> Array:
    counts = cp.empty(len(marks.marked), np.int64)
    _list(block, marks, words, k, counts=counts)
    return counts.get()


def _list(
    block: QueryBlock,
    marks: Marks,
    words: slice,
    k: int,
    counts: Array = None,
    starts: Array = None,
    numbers: Array = None,
) -> None:
    listing = Listing(
        first_word=words.start, last_word=words.stop, kept_copies=k, counts=counts, starts=starts, numbers=numbers
    )
    kernel(block.card, SOURCE, "list_rows")(len(marks.marked), marks, listing)
