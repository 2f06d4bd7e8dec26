"""Launches the sorted searches."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from warpbook.ops.lower_bound import plan
from warpbook.ops.lower_bound.cpu import Question
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import Kernel, c_type, ceil_div, kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.shortcuts import Launcher
from warpbook.runtime.structs import Bool, Pointer, Struct, i32, i64

KERNELS = Path(__file__).parent / "kernels"
DIRECT, RESIDENT, TREE = KERNELS / "direct.cu", KERNELS / "resident.cu", KERNELS / "tree.cu"

BFLOAT16, TICKS = "BFloat16", "i64"
C_TYPES = {np.dtype(code): c_type(code) for code in "bBhHiIqQefd"} | {
    np.dtype(bool): "u8",
    np.dtype(np.complex64): "Pair<float>",
    np.dtype(np.complex128): "Pair<double>",
}
CHECK_BLOCKS_PER_SM = 32  # enough to keep the memory busy, and few enough that an unsorted haystack makes few atomics


class Guide(Struct, source=KERNELS / "batch.cuh"):
    memory: Pointer
    fanout: i32
    spacing: i32


class Haystack(Struct, source=KERNELS / "batch.cuh", name="Haystack<float>"):
    keys: Pointer
    sorter: Pointer
    size: i64
    step: i64
    sorter_step: i64
    next_keys: i64
    next_sorter: i64
    guide: Guide


class Strides(Struct, source=KERNELS / "batch.cuh"):
    row: i64
    column: i64


class Batch(Struct, source=KERNELS / "batch.cuh", name="Batch<Haystack<float>, float>"):
    haystack: Haystack
    haystacks: i64
    needles: Pointer
    answers: Pointer
    size: i64
    needles_each: i64
    columns: i64
    needle_steps: Strides
    answer_steps: Strides
    answer_bytes: i32
    upper: Bool
    descending: Bool


class Check(Struct, source=DIRECT, name="Check<Haystack<float>>"):
    haystack: Haystack
    count: i64
    first: Pointer
    descending: Bool


class BuiltGuide(NamedTuple):
    """A table or tree that outlives the launch which built it."""

    guide: plan.Guide
    memory: Array


class Keys(NamedTuple):
    """One haystack, or a batch of them, as the kernels see it."""

    card: Card
    keys: Array
    key_type: str
    sorter: Array | None
    descending: bool

    @property
    def c_type(self) -> str:
        return f"Haystack<{self.key_type}, {'void' if self.sorter is None else C_TYPES[self.sorter.dtype]}>"

    @property
    def size(self) -> int:
        return int(self.keys.shape[-1])

    def struct(
        self, route: plan.Route | None, row_strides: tuple[int, int], keys: int = 0, sorter: int = 0, memory: int = 0
    ) -> Haystack:
        """The haystack at these addresses, in ascending order: a descending one is read from its far end."""
        step, sorter_step = (0 if x is None else x.strides[-1] // x.itemsize for x in (self.keys, self.sorter))
        if self.descending and self.sorter is None:
            keys, step = keys + (self.size - 1) * self.keys.strides[-1], -step
        elif self.descending and self.sorter is not None:
            sorter, sorter_step = sorter + (self.size - 1) * self.sorter.strides[-1], -sorter_step
        fanout = route.fanout if isinstance(route, plan.Tree) else 0
        spacing = route.spacing if isinstance(route, plan.Tree | plan.Resident) else 0
        return Haystack(
            keys=keys,
            sorter=sorter,
            size=self.size,
            step=step,
            sorter_step=sorter_step,
            next_keys=row_strides[0] // self.keys.itemsize,
            next_sorter=0 if self.sorter is None else row_strides[1] // self.sorter.itemsize,
            guide=Guide(memory=memory, fanout=fanout, spacing=spacing),
        )

    def addresses(self) -> tuple[int, int]:
        return self.keys.data.ptr, 0 if self.sorter is None else self.sorter.data.ptr


def order_ticks(ticks: Array) -> Array:
    """Makes NaT sort last, in our own copy of the times. It is the least int64, so subtracting 1 wraps it around."""
    ticks -= 1
    return ticks


def build(keys: Keys, needles: int, budget: int) -> BuiltGuide | None:
    """A guide of at most `budget` bytes to one haystack, if so many needles would repay it."""
    guide = plan.plan_guide(keys.card, keys.size, keys.keys.itemsize, needles, budget)
    if guide is None:
        return None
    memory = cp.empty(guide.nbytes, np.uint8)
    builder, blocks = _builder(keys, guide)
    builder(blocks, keys.struct(guide, (0, 0), *keys.addresses(), memory.data.ptr))
    return BuiltGuide(guide, memory)


def first_disorder(keys: Keys) -> int | None:
    """The first key that is out of order, if there is one, counting through all haystacks. Waits for the card."""
    if keys.keys.ndim > 2:
        rows, sorter = (None if x is None else x.reshape(-1, keys.size) for x in (keys.keys, keys.sorter))
        keys = keys._replace(keys=rows, sorter=sorter)
    count, row_strides = keys.keys.size, (keys.keys.strides[0], 0 if keys.sorter is None else keys.sorter.strides[0])
    first = cp.full(1, count, np.uint64)
    find = kernel(keys.card, DIRECT, f"find_disorder<{keys.c_type}>")
    check = Check(
        haystack=keys.struct(None, row_strides, *keys.addresses()),
        count=count,
        first=first,
        descending=keys.descending,
    )
    find(min(ceil_div(count, find.threads), CHECK_BLOCKS_PER_SM * keys.card.sm_count), check)
    position = int(first.get()[0])
    return position if position < count else None


def launcher(
    keys: Keys,
    built: BuiltGuide | None,
    needles: Array,
    needle_type: str,
    answers: Array,
    question: Question,
    budget: int,
) -> Launcher:
    """Takes the needles, the keys, the sorter and the answers, in any layout. It may build a guide within `budget`."""
    card, size, key_bytes = keys.card, keys.size, keys.keys.itemsize
    if keys.keys.ndim == 1:
        guide = built.guide if built else plan.plan_guide(card, size, key_bytes, needles.size, budget)
    else:
        guide = plan.plan_guide(card, size, key_bytes, needles.shape[-1], budget)
    batch, launches, route = _lay_out(keys, guide, needles, answers, question)
    search, blocks = _searcher(keys, route, needle_type, batch)
    shared, threads = (route.shared_bytes, route.threads) if isinstance(route, plan.Resident) else (0, 0)
    builder, build_blocks = _builder(keys, guide) if guide and not built else (None, 0)
    own_guide = built.memory.data.ptr if built else 0
    builds_each = keys.keys.ndim > 1  # each launch of a batch has another haystack
    fill = batch.filler("needles", "answers", "haystack.keys", "haystack.sorter", "haystack.guide.memory")
    first_key, first_index = batch.haystack.keys, batch.haystack.sorter
    launches = [(n, a, k + first_key, s + first_index) for n, a, k, s in launches]

    def run(stream: int, needles: int, keys: int, sorter: int, answers: int, scratch: int) -> None:
        builds = True
        for to_needles, to_answers, to_keys, to_sorter in launches:
            arguments = fill(
                needles + to_needles, answers + to_answers, keys + to_keys, sorter + to_sorter, own_guide or scratch
            )
            if builder and builds:
                builder.enqueue(stream, build_blocks, arguments[: Haystack.c_size])  # a batch begins with its haystack
                builds = builds_each
            search.enqueue(stream, blocks, arguments, shared, threads)

    return Launcher(run, guide.nbytes if guide and builder else 0)


def _lay_out(
    keys: Keys, guide: plan.Guide | None, needles: Array, answers: Array, question: Question
) -> tuple[Batch, list[tuple[int, ...]], plan.Route]:
    """The kernel's argument, each launch's offsets into the needles, answers, keys and sorter, and the route."""
    nowhere, is_batch = (0,) * needles.ndim, keys.keys.ndim > 1
    if is_batch:
        strides = needles.strides, answers.strides, keys.keys.strides, getattr(keys.sorter, "strides", nowhere)
        axes = plan.merge_axes(needles.shape[:-1], *(steps[:-1] for steps in strides))
        launches, walked = plan.split_axes(axes, 0 if guide else 1, arrays=4)  # a guide serves one haystack at a time
        walked = [*(walked or [(1, 0, 0, 0, 0)]), (needles.shape[-1], needles.strides[-1], answers.strides[-1], 0, 0)]
    else:
        axes = plan.merge_axes(needles.shape, needles.strides, answers.strides, nowhere, nowhere)
        launches, walked = plan.split_axes(axes, 2, arrays=4)
    (rows, needle_row, answer_row, next_keys, next_sorter), (columns, needle_column, answer_column, _, _) = walked
    is_flat = (needle_row, answer_row) == (columns * needle_column, columns * answer_column)
    haystacks, needles_each = (rows, columns) if is_batch else (1, rows * columns)
    route = guide or plan.plan_unguided(keys.card, keys.size, keys.keys.itemsize, haystacks, needles_each)
    batch = Batch(
        haystack=keys.struct(route, (next_keys, next_sorter)),
        haystacks=haystacks,
        needles=0,
        answers=0,
        size=rows * columns,
        needles_each=needles_each,
        columns=rows * columns if is_flat else columns,  # one long row spares the kernel a division
        needle_steps=Strides(row=needle_row // needles.itemsize, column=needle_column // needles.itemsize),
        answer_steps=Strides(row=answer_row // answers.itemsize, column=answer_column // answers.itemsize),
        answer_bytes=answers.itemsize,
        upper=question is not Question.BINARY_SEARCH and (question is Question.UPPER_BOUND) != keys.descending,
        descending=keys.descending,
    )
    return batch, launches, route


def _searcher(keys: Keys, route: plan.Route, needle_type: str, batch: Batch) -> tuple[Kernel, int]:
    """The kernel, and its blocks."""
    card, types = keys.card, f"{keys.c_type}, {needle_type}"
    match route:
        case plan.Direct(lanes):
            search = kernel(card, DIRECT, f"search_directly<{types}, {lanes}>")
            return search, ceil_div(batch.size * lanes, search.threads)
        case plan.Resident(blocks_each, spacing=spacing):
            search = kernel(card, RESIDENT, f"search_resident<{types}, {str(spacing > 1).lower()}>")
            return search, batch.haystacks * blocks_each
        case plan.Table():
            search = kernel(card, DIRECT, f"search_table<{types}>")
            return search, ceil_div(batch.size, search.threads * plan.NEEDLES_PER_THREAD)
        case plan.Tree():
            search = kernel(card, TREE, f"search_tree<{types}>")
            return search, min(ceil_div(batch.size, search.threads), card.generation.tree_blocks_per_sm * card.sm_count)


def _builder(keys: Keys, guide: plan.Guide) -> tuple[Kernel, int]:
    if isinstance(guide, plan.Tree):
        return kernel(keys.card, TREE, f"build_tree<{keys.c_type}>"), plan.SPANS
    lanes = plan.plan_direct(keys.card, guide.entries).lanes
    builder = kernel(keys.card, DIRECT, f"build_table<{keys.c_type}, {lanes}>")
    return builder, guide.entries * lanes // builder.threads
