"""Launches the sorted searches."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from warpbook.ops.lower_bound import plan
from warpbook.ops.lower_bound.cpu import Question
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import c_type, ceil_div, kernel

DIRECT = Path(__file__).with_name("direct.cu")
TREE = Path(__file__).with_name("tree.cu")

BFLOAT16 = "BFloat16"
C_TYPES = {np.dtype(code): c_type(code) for code in "bBhHiIqQefd"} | {
    np.dtype(bool): "u8",
    np.dtype(np.complex64): "Pair<float>",
    np.dtype(np.complex128): "Pair<double>",
}
NEEDLES_PER_LOOKUP_THREAD = 4
TREE_BLOCKS_PER_SM = 3
MAX_BLOCKS = 1 << 30


class Haystack:
    """Sorted keys on a card, and the guide to them if one has been built."""

    __slots__ = ("_fields", "_memory", "card", "guide", "key_type", "keys")

    def __init__(self, card: Card, keys: Array, key_type: str) -> None:
        self.card, self.keys, self.key_type = card, keys, key_type
        self.guide: plan.Guide | None = None
        self._fields = (keys.data.ptr, keys.size, keys.strides[0] // keys.itemsize)

    def first_disorder(self) -> int | None:
        """The first position whose key sorts before its predecessor, if there is one. Waits for the card."""
        import cupy as cp

        size = self.keys.size
        position = cp.full(1, size, np.uint64)
        find = kernel(self.card, DIRECT, f"find_disorder<{self.key_type}>")
        find(min(size // find.threads + 1, 32 * self.card.sm_count), _struct(*self._fields), position)
        first = int(position.get()[0])
        return first if first < size else None

    def build(self, guide: plan.Guide) -> None:
        import cupy as cp

        self.guide, self._memory = guide, cp.empty(guide.nbytes, np.uint8)
        if isinstance(guide, plan.Table):
            lanes = plan.plan_lanes(self.card, guide.entries)
            build = kernel(self.card, DIRECT, f"build_table<{self.key_type}, {lanes}>")
            build(ceil_div(guide.entries * lanes, build.threads), _struct(*self._fields), self._memory)
        else:
            build = kernel(self.card, TREE, f"build_tree<{self.key_type}>")
            build(ceil_div(guide.nbytes // guide.key_bytes, build.threads), _struct(*self._fields), self._tree(guide))

    def search(self, needles: Array, needle_type: str, answers: Array, question: Question) -> None:
        """Fills `answers`, which has the needles' shape. Both may have any strides. Allocates nothing."""
        card, guide, types = self.card, self.guide, f"{self.key_type}, {needle_type}"
        for count, fields in _batches(needles, answers):
            batch = _struct(*self._fields, question, count, *fields)
            lanes = plan.plan_lanes(card, count)
            if isinstance(guide, plan.Table):
                search = kernel(card, DIRECT, f"search_table<{types}, {NEEDLES_PER_LOOKUP_THREAD}>")
                search(ceil_div(count, search.threads * NEEDLES_PER_LOOKUP_THREAD), batch, self._memory)
            elif guide is not None and lanes < 32:
                width = plan.WINDOW_BYTES // guide.key_bytes if self.keys.flags.c_contiguous else 1
                search = kernel(card, TREE, f"search_tree<{types}, {width}>")
                blocks = min(ceil_div(count, search.threads), TREE_BLOCKS_PER_SM * card.sm_count)
                search(blocks, batch, self._tree(guide), shared=guide.top_bytes)
            else:
                search = kernel(card, DIRECT, f"search_directly<{types}, {lanes}>")
                search(min(ceil_div(count * lanes, search.threads), MAX_BLOCKS), batch)

    def _tree(self, tree: plan.Tree) -> Array:
        top = self._memory.data.ptr
        return _struct(top, top + tree.top_bytes, tree.levels, tree.fanout, tree.spacing, tree.sample_count)


def _struct(*fields: int) -> Array:
    """A kernel's struct of pointers and i64s. One argument is quicker to pass than many."""
    return np.frombuffer(struct.pack(f"{len(fields)}q", *fields), f"V{8 * len(fields)}")


def _batches(needles: Array, answers: Array) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The size and layout of each launch's needles, in the order of `Batch` in batch.cuh."""
    starts = (needles.data.ptr, answers.data.ptr)
    if needles.flags.c_contiguous and answers.flags.c_contiguous:
        yield needles.size, (*starts, needles.size, 0, 1, 0, 1)
        return
    axes = merge_axes(needles.shape, needles.strides, answers.strides)
    if len(axes) > 2:  # a kernel walks rows and columns, so the shortest axis becomes separate launches
        shortest = needles.shape.index(min(size for size in needles.shape if size > 1))
        for pair in zip(needles.swapaxes(0, shortest), answers.swapaxes(0, shortest), strict=True):
            yield from _batches(*pair)
        return
    (_, needle_row, answer_row), (columns, needle_column, answer_column) = [(1, 0, 0), (1, 0, 0), *axes][-2:]
    needle_steps = (needle_row // needles.itemsize, needle_column // needles.itemsize)
    answer_steps = (answer_row // answers.itemsize, answer_column // answers.itemsize)
    yield needles.size, (*starts, columns, *needle_steps, *answer_steps)


def merge_axes(
    shape: tuple[int, ...], needle_strides: tuple[int, ...], answer_strides: tuple[int, ...]
) -> list[tuple[int, int, int]]:
    """The fewest (size, needle stride, answer stride) that visit the same pairs, outermost first."""
    merged: list[tuple[int, int, int]] = []
    axes = (axis for axis in zip(shape, needle_strides, answer_strides, strict=True) if axis[0] > 1)
    for size, needle_stride, answer_stride in sorted(axes, key=lambda axis: -abs(axis[2])):
        whole = (size * needle_stride, size * answer_stride)
        outer_size = merged.pop()[0] if merged and merged[-1][1:] == whole else 1
        merged.append((outer_size * size, needle_stride, answer_stride))
    return merged
