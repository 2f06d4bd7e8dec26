"""Launches the sorted searches."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from warpbook.ops.lower_bound import plan
from warpbook.ops.lower_bound.cpu import Question
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import Kernel, c_type, ceil_div, kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.shortcuts import Launcher
from warpbook.runtime.structs import Bool, Pointer, Struct, i32, i64

if TYPE_CHECKING:
    from warpbook.ops.lower_bound.haystack import Haystack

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


class HaystackStruct(Struct, source=KERNELS / "batch.cuh", name="Haystack<float>"):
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
    haystack: HaystackStruct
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
    haystack: HaystackStruct
    count: i64
    first: Pointer
    descending: Bool


class BuiltGuide(NamedTuple):
    """A table or tree that outlives the launch which built it."""

    guide: plan.Guide
    memory: Array


def _c_type(haystack: "Haystack") -> str:
    return f"Haystack<{haystack.key_type}, {'void' if haystack.sorter is None else C_TYPES[haystack.sorter.dtype]}>"


def _struct(
    haystack: "Haystack", route: plan.Route | None, row_strides: tuple[int, int], guide: Array = None
) -> HaystackStruct:
    """The haystack in ascending order: a descending one is read from its far end."""
    arrays: tuple[Array, ...] = haystack.keys, haystack.sorter
    starts = [0 if x is None else x.data.ptr for x in arrays]
    steps = [0 if x is None else x.strides[-1] // x.itemsize for x in arrays]
    if haystack.descending:
        ordered = int(haystack.sorter is not None)
        starts[ordered] += (haystack.size - 1) * arrays[ordered].strides[-1]
        steps[ordered] = -steps[ordered]
    next_keys, next_sorter = (
        0 if x is None else stride // x.itemsize for x, stride in zip(arrays, row_strides, strict=True)
    )
    return HaystackStruct(
        keys=starts[0],
        sorter=starts[1],
        size=haystack.size,
        step=steps[0],
        sorter_step=steps[1],
        next_keys=next_keys,
        next_sorter=next_sorter,
        guide=Guide(memory=guide, fanout=getattr(route, "fanout", 0), spacing=getattr(route, "spacing", 0)),
    )


def order_ticks(ticks: Array) -> Array:
    """Makes NaT sort last, in our own copy of the times. It is the least int64, so subtracting 1 wraps it around."""
    ticks -= 1
    return ticks


def build(card: Card, haystack: "Haystack", needles: int, budget: int) -> BuiltGuide | None:
    """A guide of at most `budget` bytes to one haystack, if so many needles would repay it."""
    guide = plan.plan_guide(card, haystack.size, haystack.keys.itemsize, needles, budget)
    if guide is None:
        return None
    memory = cp.empty(guide.nbytes, np.uint8)
    builder, blocks = _builder(card, haystack, guide)
    builder(blocks, _struct(haystack, guide, (0, 0), memory))
    return BuiltGuide(guide, memory)


def first_disorder(card: Card, haystack: "Haystack") -> int | None:
    """The first key that is out of order, if there is one, counting through all haystacks. Waits for the card."""
    if haystack.keys.ndim > 2:
        rows, sorter = (None if x is None else x.reshape(-1, haystack.size) for x in (haystack.keys, haystack.sorter))
        haystack = haystack._replace(keys=rows, sorter=sorter)
    keys, sorter, count = haystack.keys, haystack.sorter, haystack.keys.size
    first = cp.full(1, count, np.uint64)
    find = kernel(card, DIRECT, f"find_disorder<{_c_type(haystack)}>")
    in_rows = _struct(haystack, None, (keys.strides[0], 0 if sorter is None else sorter.strides[0]))
    check = Check(haystack=in_rows, count=count, first=first, descending=haystack.descending)
    find(min(ceil_div(count, find.threads), CHECK_BLOCKS_PER_SM * card.sm_count), check)
    position = int(first.get()[0])
    return position if position < count else None


def launcher(
    haystack: "Haystack",
    needles: Array,
    needle_type: str,
    answers: Array,
    question: Question,
    budget: int,
) -> Launcher:
    """Takes the needles, the keys, the sorter and the answers, in any layout. It may build a guide within `budget`."""
    card, built, needles_each = (
        haystack.card,
        haystack.built,
        needles.size if haystack.keys.ndim == 1 else needles.shape[-1],
    )
    assert card is not None
    budget = budget if haystack.may_build else 0
    guide = built.guide if built else plan.plan_guide(card, haystack.size, haystack.keys.itemsize, needles_each, budget)
    batch, launches, route = _lay_out(card, haystack, guide, needles, answers, question)
    search, blocks = _searcher(card, haystack, route, needle_type, batch)
    shared, threads = (route.shared_bytes, route.threads) if isinstance(route, plan.Resident) else (0, 0)
    builder, build_blocks = _builder(card, haystack, guide) if guide and not built else (None, 0)
    own_guide = built.memory.data.ptr if built else 0
    builds_each = haystack.keys.ndim > 1  # each launch of a batch has another haystack
    fill = batch.filler("needles", "answers", "haystack.keys", "haystack.sorter", "haystack.guide.memory")
    first_key = batch.haystack.keys - haystack.keys.data.ptr
    first_index = 0 if haystack.sorter is None else batch.haystack.sorter - haystack.sorter.data.ptr
    launches = [(n, a, k + first_key, s + first_index) for n, a, k, s in launches]

    def run(stream: int, needles: int, keys: int, sorter: int, answers: int, scratch: int) -> None:
        builds = True
        for to_needles, to_answers, to_keys, to_sorter in launches:
            arguments = fill(
                needles + to_needles, answers + to_answers, keys + to_keys, sorter + to_sorter, own_guide or scratch
            )
            if builder and builds:
                builder.enqueue(stream, build_blocks, arguments[: HaystackStruct.c_size])  # a Batch begins with it
                builds = builds_each
            search.enqueue(stream, blocks, arguments, shared, threads)

    return Launcher(run, guide.nbytes if guide and builder else 0)


def _lay_out(
    card: Card, haystack: "Haystack", guide: plan.Guide | None, needles: Array, answers: Array, question: Question
) -> tuple[Batch, list[tuple[int, ...]], plan.Route]:
    """The kernel's argument, each launch's offsets into the needles, answers, keys and sorter, and the route."""
    nowhere, is_batch = (0,) * needles.ndim, haystack.keys.ndim > 1
    if is_batch:
        strides = needles.strides, answers.strides, haystack.keys.strides, getattr(haystack.sorter, "strides", nowhere)
        axes = plan.merge_axes(needles.shape[:-1], *(steps[:-1] for steps in strides))
        launches, walked = plan.split_axes(axes, 0 if guide else 1, arrays=4)  # a guide serves one haystack at a time
        walked = [*(walked or [(1, 0, 0, 0, 0)]), (needles.shape[-1], needles.strides[-1], answers.strides[-1], 0, 0)]
    else:
        axes = plan.merge_axes(needles.shape, needles.strides, answers.strides, nowhere, nowhere)
        launches, walked = plan.split_axes(axes, 2, arrays=4)
    (rows, needle_row, answer_row, next_keys, next_sorter), (columns, needle_column, answer_column, _, _) = walked
    is_flat = (needle_row, answer_row) == (columns * needle_column, columns * answer_column)
    haystacks, needles_each = (rows, columns) if is_batch else (1, rows * columns)
    route = guide or plan.plan_unguided(card, haystack.size, haystack.keys.itemsize, haystacks, needles_each)
    batch = Batch(
        haystack=_struct(haystack, route, (next_keys, next_sorter)),
        haystacks=haystacks,
        needles=0,
        answers=0,
        size=rows * columns,
        needles_each=needles_each,
        columns=rows * columns if is_flat else columns,  # one long row spares the kernel a division
        needle_steps=Strides(row=needle_row // needles.itemsize, column=needle_column // needles.itemsize),
        answer_steps=Strides(row=answer_row // answers.itemsize, column=answer_column // answers.itemsize),
        answer_bytes=answers.itemsize,
        upper=question is not Question.BINARY_SEARCH and (question is Question.UPPER_BOUND) != haystack.descending,
        descending=haystack.descending,
    )
    return batch, launches, route


def _searcher(
    card: Card, haystack: "Haystack", route: plan.Route, needle_type: str, batch: Batch
) -> tuple[Kernel, int]:
    """The kernel, and its blocks."""
    types = f"{_c_type(haystack)}, {needle_type}"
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


def _builder(card: Card, haystack: "Haystack", guide: plan.Guide) -> tuple[Kernel, int]:
    if isinstance(guide, plan.Tree):
        return kernel(card, TREE, f"build_tree<{_c_type(haystack)}>"), plan.SPANS
    lanes = plan.plan_direct(card, guide.entries).lanes
    builder = kernel(card, DIRECT, f"build_table<{_c_type(haystack)}, {lanes}>")
    return builder, guide.entries * lanes // builder.threads
