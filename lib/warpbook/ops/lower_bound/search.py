"""The general search: checks any kind of needles, brings them to the device, and streams what lies on the host."""

import math
from typing import Any, NamedTuple

import numpy as np

from warpbook.ops.lower_bound import cpu, gpu, python_numbers, times
from warpbook.ops.lower_bound.cpu import Question, Values
from warpbook.ops.lower_bound.haystack import NUMBERS, Haystack, Operand, place
from warpbook.ops.lower_bound.plan import NO_LIMIT
from warpbook.runtime.arrays import Array, ArrayLike, as_output, is_cupy
from warpbook.runtime.call import Call
from warpbook.runtime.checks import whole_number
from warpbook.runtime.memory import POOL_ROUNDING, rows_that_fit
from warpbook.runtime.shortcuts import Launcher
from warpbook.runtime.streaming import stream_rows

CPU_CHUNK = 1 << 18  # needles: a fraction of a second's work, so that Ctrl-C is heard
CPU_BYTES_PER_NEEDLE = 128  # the most that cpu.search's temporaries take
GPU_CHUNK = 1 << 24  # needles: larger chunks would leave the bus idle for longer at either end
FEW_TO_STREAM = 1 << 16  # needles: up to here one plain copy is quicker than setting up the pinned buffers
POOL_ROUNDING_BYTES = 4 * POOL_ROUNDING  # the guide, two chunks of needles and one of answers


class Answered(NamedTuple):
    result: Any  # for the caller
    needles: Array
    answers: Array
    launcher: Launcher | None  # if the search was nothing but these launches


class NeedleSearch(NamedTuple):
    """One call's settings. Its needles are searched on the card, streamed through it, or searched on the host."""

    call: Call
    haystack: Haystack
    question: Question
    max_memory: int | None
    progress: bool

    def answer(self, needles: ArrayLike, out: ArrayLike | None) -> Answered:
        return self._of_array(*self._read(needles), out)

    def _of_array(self, needles: Array, needle_type: str, out: ArrayLike | None) -> Answered:
        call, haystack, launcher = self.call, self.haystack, None
        budget = NO_LIMIT if self.max_memory is None else whole_number(self.max_memory, "max_memory", at_least=1)
        converts = self._needs_conversion(needles)
        streams = needles.size > FEW_TO_STREAM or self.max_memory is not None or self.progress
        if not converts and (is_cupy(needles) or not streams):
            needles = place(call, needles)
        inputs = [x for x in (needles, haystack.keys, haystack.sorter) if x is not None]
        dtype = self._answer_type(out)
        answers = call.output(out, needles.shape, dtype, may_replace=inputs, host=not is_cupy(needles), strided=True)
        if not needles.size:
            pass
        elif not haystack.size:
            answers[...] = 0
        elif is_cupy(needles):
            launcher = self._launch(haystack, needles, needle_type, answers, budget)
        elif call.card is None or converts:
            self._on_host(*self._as_rows(needles, answers))
        else:
            self._stream(*self._as_rows(needles, answers), needle_type, budget)
        result = call.result(answers, out)
        is_scalar = out is None and isinstance(result, np.ndarray) and not result.ndim
        return Answered(result[()] if is_scalar else result, needles, answers, launcher)

    def _read(self, given: ArrayLike) -> tuple[Array, str]:
        keys, key_kind, (keys_name, name) = self.haystack.keys, self.haystack.kind, self.haystack.names
        needles, needle_type, kind = Operand.read(self.call, given, name)
        if keys.ndim > 1 and (needles.ndim != keys.ndim or needles.shape[:-1] != keys.shape[:-1]):
            raise ValueError(
                f"{name} has shape {needles.shape}; it must match {keys_name}'s {keys.shape} in all but the last axis"
            )
        comparable = kind == key_kind or (None in (kind, key_kind) and NUMBERS not in (kind, key_kind))
        if not comparable and needles.size and keys.size:  # an empty list has no kind
            raise TypeError(
                f"{name} holds {kind or 'NaT'} and {keys_name} holds {key_kind or 'NaT'}; they must be of one kind"
            )
        return needles, needle_type

    def _answer_type(self, out: ArrayLike | None) -> type[np.generic]:
        if self.question is Question.BINARY_SEARCH:
            return np.bool_
        if out is None or as_output(out, "out", bfloat16_bits=True).dtype != np.int32:
            return np.int64
        if self.haystack.size > np.iinfo(np.int32).max:
            raise ValueError(f"out is int32, which cannot hold position {self.haystack.size:,}; it must be int64")
        return np.int32

    def _launch(self, haystack: Haystack, needles: Array, needle_type: str, answers: Array, budget: int) -> Launcher:
        launcher = gpu.launcher(haystack, needles, needle_type, answers, self.question, budget)
        launcher.launch(needles, haystack.keys, haystack.sorter, answers)
        return launcher

    def _stream(self, needles: Values, answers: Values, needle_type: str, budget: int) -> None:
        haystack = self.haystack.prepared(needles.size, budget // 2)
        fixed_bytes = POOL_ROUNDING_BYTES + haystack.guide_bytes - self.haystack.guide_bytes
        rows = self._chunk_rows(needles, GPU_CHUNK, 2 * needles.itemsize + answers.itemsize, fixed_bytes)
        are_times = needles.dtype.kind in "mM"
        source = needles.view(np.int64) if are_times else needles
        for chunk in stream_rows(self.call.card, source, rows, out=answers, progress=self.progress):
            on_card = gpu.order_ticks(chunk.source) if are_times else chunk.source
            self._launch(haystack.for_rows(chunk.rows), on_card, needle_type, chunk.out, budget)

    def _on_host(self, needles: Values, answers: Values) -> None:
        rows = self._chunk_rows(needles, CPU_CHUNK, CPU_BYTES_PER_NEEDLE)
        for chunk, part, _ in stream_rows(None, needles, rows, progress=self.progress):
            haystack = self.haystack.for_rows(chunk)
            if self._needs_conversion(part):
                answers[chunk] = self._replace(haystack=haystack, progress=False)._search_converted(part)
            else:
                answers[chunk] = cpu.search(haystack.keys, haystack.sorter, haystack.descending, part, self.question)

    def _needs_conversion(self, needles: Array) -> bool:
        """Neither device can compare Python numbers, or times in another unit, with the keys."""
        return bool(needles.dtype.kind in "OmM" and needles.dtype != self.haystack.dtype)

    def _search_converted(self, needles: Values) -> Values:
        """Rounds each needle to the key type. The side on which it lay says which bound of that value is its own."""
        haystack, upper = self.haystack, self.question is Question.UPPER_BOUND
        if needles.dtype == object:
            values, sides = python_numbers.in_type(needles, haystack.dtype)
        else:  # rounded so that, within the unit's range, the bound that was asked for settles them all
            values, sides = times.in_unit(needles, haystack.dtype, round_up=upper == haystack.descending)

        def ask(question: Question) -> Any:
            value_type = gpu.C_TYPES.get(values.dtype, gpu.TICKS)
            return self._replace(question=question)._of_array(values, value_type, None).result

        if self.question is Question.BINARY_SEARCH:
            return np.where(sides == 0, ask(self.question), False)
        follows = (-sides if haystack.descending else sides) + upper > 0
        after = ask(Question.UPPER_BOUND) if follows.any() else 0
        before = 0 if follows.all() else ask(Question.LOWER_BOUND)
        return np.where(follows, after, before)

    def _as_rows(self, needles: Values, answers: Values) -> tuple[Values, Values]:
        """Views with as many rows as their strides allow, to be cut into chunks. A batch keeps its own."""
        if self.haystack.keys.ndim > 1:
            return needles, answers
        if needles.flags.c_contiguous and answers.flags.c_contiguous:
            return needles.reshape(-1), answers.reshape(-1)
        longest = needles.shape.index(max(needles.shape))
        return needles.swapaxes(0, longest), answers.swapaxes(0, longest)

    def _chunk_rows(self, needles: Values, most_needles: int, bytes_per_needle: int, fixed_bytes: int = 0) -> int:
        row = math.prod(needles.shape[1:])
        fitting = rows_that_fit(self.call.card, self.max_memory, row * bytes_per_needle, fixed_bytes)
        return max(1, min(fitting, most_needles // row))
