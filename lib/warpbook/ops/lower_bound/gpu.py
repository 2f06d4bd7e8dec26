"""Launches the sorted searches."""

import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from warpbook.ops.lower_bound import plan
from warpbook.ops.lower_bound.cpu import ANSWER_TYPES, Question
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.devices import Card, choose_card
from warpbook.runtime.kernels import Kernel, c_type, ceil_div, kernel, record
from warpbook.runtime.memory import refuse_capture

DIRECT = Path(__file__).parent / "kernels/direct.cu"
TREE = Path(__file__).parent / "kernels/tree.cu"

BFLOAT16 = "BFloat16"
C_TYPES = {np.dtype(code): c_type(code) for code in "bBhHiIqQefd"} | {
    np.dtype(bool): "u8",
    np.dtype(np.complex64): "Pair<float>",
    np.dtype(np.complex128): "Pair<double>",
}
NEEDLES_PER_LOOKUP_THREAD = 4
TREE_BLOCKS_PER_SM = 3  # as many as run at once, so that each copies the top only once


class Haystack:
    """Sorted keys on a card, and the guide to them if one has been built."""

    __slots__ = ("_fields", "_guide_argument", "_memory", "card", "guide", "key_type", "keys")

    def __init__(self, card: Card, keys: Array, key_type: str) -> None:
        self.card, self.keys, self.key_type = card, keys, key_type
        self.guide: plan.Guide | None = None
        self._fields = (keys.data.ptr, keys.size, keys.strides[0] // keys.itemsize)

    def first_disorder(self) -> int | None:
        """The first position whose key sorts before its predecessor, if there is one. Waits for the card."""
        import cupy as cp

        size = self.keys.size
        position = cp.full(1, size, np.uint64)
        find = _kernel(self.card, "find_disorder", self.key_type)
        find(min(size // find.threads + 1, 32 * self.card.sm_count), record(*self._fields), position)
        first = int(position.get()[0])
        return first if first < size else None

    def build_guide(self, needles: int, budget: int) -> None:
        """Builds a tree or table of at most `budget` bytes, if so many needles would repay it."""
        guide = plan.plan_guide(self.card, self.keys.size, self.keys.itemsize, needles, budget)
        if guide is None:
            return
        refuse_capture("a search for many needles without a SortedIndex")
        self.guide, self._memory = guide, sys.modules["cupy"].cuda.alloc(guide.nbytes)
        if isinstance(guide, plan.Table):
            lanes = plan.plan_lanes(self.card, guide.entries)
            build, threads = _kernel(self.card, "build_table", self.key_type, lanes), guide.entries * lanes
            self._guide_argument: object = self._memory.ptr
        else:
            build = _kernel(self.card, "build_tree", self.key_type, plan.TOP_LEVELS)
            top, threads = self._memory.ptr, guide.nbytes // guide.key_bytes
            self._guide_argument = record(top, top + guide.top_bytes, guide.fanout, guide.spacing)
        build(ceil_div(threads, build.threads), record(*self._fields), self._guide_argument)

    def search(self, needles: Array, needle_type: str, answers: Array, question: Question) -> None:
        """Fills `answers`, which has the needles' shape. Both may have any strides. Allocates nothing."""
        for count, layout in _batches(needles, answers):
            self.launch(needle_type, question, count, layout)

    def launch(self, needle_type: str, question: Question, count: int, layout: tuple[int, ...]) -> None:
        """One kernel, for needles and answers laid out as `_batches` describes them."""
        card, guide, batch = self.card, self.guide, record(*self._fields, question, count, *layout)
        if guide is None:
            lanes = plan.plan_lanes(card, count)
            search = _kernel(card, "search_directly", self.key_type, needle_type, lanes)
            search(ceil_div(count * lanes, search.threads), batch)
        elif isinstance(guide, plan.Table):
            search = _kernel(card, "search_table", self.key_type, needle_type, NEEDLES_PER_LOOKUP_THREAD)
            search(ceil_div(count, search.threads * NEEDLES_PER_LOOKUP_THREAD), batch, self._guide_argument)
        else:
            search = _kernel(card, "search_tree", self.key_type, needle_type, plan.TOP_LEVELS)
            blocks = min(ceil_div(count, search.threads), TREE_BLOCKS_PER_SM * card.sm_count)
            search(blocks, batch, self._guide_argument)


def plain_haystack(keys: Any) -> Haystack | None:
    """`keys` as a Haystack, if it is a CuPy vector that a kernel can read as it is."""
    if not is_cupy(keys) or keys.ndim != 1:
        return None
    memory = keys.data
    if (memory.ptr | keys.strides[0]) % keys.itemsize:
        return None
    return Haystack(_card(memory.device_id), keys, C_TYPES[keys.dtype])


def search_plainly(haystack: Haystack, needles: Any, out: Any, question: Question, may_build: bool) -> Array | None:
    """The answers for contiguous CuPy needles on the current card. None for any other call, or a wrong one.

    Most searches take the card less time than the general call takes Python, so the commonest gets this short cut.
    """
    cp = sys.modules["cupy"]
    if type(needles) is not cp.ndarray or not (count := needles.size):
        return None
    memory, index, dtype = needles.data, haystack.card.index, ANSWER_TYPES[question]
    if not (memory.device_id == index == cp.cuda.runtime.getDevice() and needles.flags.c_contiguous):
        return None
    if memory.ptr % needles.itemsize:
        return None
    if out is None:
        out = cp.ndarray(needles.shape, dtype)
    elif not (
        type(out) is cp.ndarray
        and (out.shape, out.dtype, out.data.device_id, out.data.ptr % out.itemsize) == (needles.shape, dtype, index, 0)
        and out.flags.c_contiguous
        and not (cp.may_share_memory(out, needles) or cp.may_share_memory(out, haystack.keys))
    ):
        return None
    if may_build and count >= plan.NEEDLES_FOR_A_GUIDE:
        haystack.build_guide(count, plan.NO_LIMIT)
    haystack.launch(C_TYPES[needles.dtype], question, count, (memory.ptr, out.data.ptr, count, 0, 1, 0, 1))
    return out


@cache
def _card(index: int) -> Any:
    """Read once: these kernels are the same whatever WARPBOOK_ARCH says, and reading it is slow."""
    return choose_card(None, index)


@cache
def _kernel(card: Card, name: str, *arguments: object) -> Kernel:
    return kernel(card, TREE if name.endswith("tree") else DIRECT, f"{name}<{', '.join(map(str, arguments))}>")


def _batches(needles: Array, answers: Array) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The size and layout of each launch's needles, in the order of `Batch` in batch.cuh."""
    starts = (needles.data.ptr, answers.data.ptr)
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
