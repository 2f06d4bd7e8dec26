"""The general search: checks any kind of array, brings it to the device, and streams what lies on the host."""

import math
from typing import Any, NamedTuple

import numpy as np

from warpbook.ops.lower_bound import cpu, gpu
from warpbook.ops.lower_bound.cpu import Question
from warpbook.ops.lower_bound.plan import NO_LIMIT
from warpbook.runtime import streaming
from warpbook.runtime.arrays import Array, ArrayLike, array_module, as_array, as_output, gpu_of, is_bfloat16, is_cupy
from warpbook.runtime.call import Call
from warpbook.runtime.memory import POOL_ROUNDING, refuse_capture, scratch_budget

CPU_CHUNK = 1 << 18  # needles: a fraction of a second's work, so that Ctrl-C is heard
CPU_BYTES_PER_NEEDLE = 128  # the most that cpu.search's temporaries take
GPU_CHUNK = 1 << 24  # needles: larger chunks would leave the bus idle for longer at either end
FEW_TO_STREAM = 1 << 16  # needles: up to here one plain copy is quicker than setting up the pinned buffers
SLACK = 4 * POOL_ROUNDING  # the guide, two chunks of needles and one of answers


class Search(NamedTuple):
    """One call's settings, and the routes that its needles can take."""

    call: Call
    haystack: gpu.Haystack | cpu.Values
    question: Question
    budget: int
    progress: bool
    may_build: bool

    def answer(self, needles: ArrayLike, out: ArrayLike | None) -> Any:
        numbers = None if hasattr(needles, "dtype") else cpu.too_precise_for_numpy(needles)
        answers = self._of_array(needles, out) if numbers is None else self._of_python_numbers(numbers, out)
        result = self.call.result(answers, out)
        return result[()] if out is None and isinstance(result, np.ndarray) and not result.ndim else result

    def _of_array(self, needles: ArrayLike, out: ArrayLike | None) -> Array:
        call, haystack = self.call, self.haystack
        needles, needle_type = _operand(call, needles, "needles")
        streamed = call.card is not None and not is_cupy(needles)
        streamed = streamed and (needles.size > FEW_TO_STREAM or self.budget < NO_LIMIT or self.progress)
        if not streamed:
            needles = _place(call, needles)
        answers = self._room_for_answers(needles, out)
        if not needles.size:
            return answers
        if not isinstance(haystack, gpu.Haystack):
            self._on_cpu(haystack, *_as_rows(needles, answers))
            return answers
        if self.may_build:
            haystack.build_guide(needles.size, self.budget // 2 if streamed else self.budget)
        if streamed:
            self._stream(haystack, needle_type, *_as_rows(needles, answers))
        else:
            haystack.search(needles, needle_type, answers, self.question)
        return answers

    def _on_cpu(self, haystack: cpu.Values, needles: Array, answers: Array) -> None:
        rows = _chunk_rows(needles, CPU_BYTES_PER_NEEDLE, CPU_CHUNK, self.budget)
        for chunk in streaming.chunk_slices(len(needles), rows, progress=self.progress):
            answers[chunk] = cpu.search(haystack, needles[chunk].ravel(), self.question).reshape(answers[chunk].shape)

    def _stream(self, haystack: gpu.Haystack, needle_type: str, needles: Array, answers: Array) -> None:
        refuse_capture("a search for needles on the host")
        budget = scratch_budget(haystack.card, None) if self.budget == NO_LIMIT else self.budget
        budget = max(0, budget - SLACK - (guide_bytes(haystack) if self.may_build else 0))
        rows = _chunk_rows(needles, 2 * needles.itemsize + answers.itemsize, GPU_CHUNK, budget)
        found = self.call.output(None, answers[:rows].shape, answers.dtype)
        for chunk, on_card in streaming.upload_chunks(needles, rows, progress=self.progress):
            haystack.search(on_card, needle_type, found[: len(on_card)], self.question)
            streaming.download(found[: len(on_card)], answers[chunk])

    def _of_python_numbers(self, numbers: cpu.Values, out: ArrayLike | None) -> Array:
        """No array type holds these needles. Each lies beside some key value, so both bounds of that settle it."""
        keys = keys_of(self.haystack)
        is_bits = isinstance(self.haystack, gpu.Haystack) and self.haystack.key_type == gpu.BFLOAT16
        nearby, side = cpu.place_python_numbers(numbers, np.dtype(np.float32) if is_bits else keys.dtype)
        bounds = (Question.LOWER_BOUND, Question.UPPER_BOUND)
        lower, upper = (self._replace(question=bound).answer(nearby, None) for bound in bounds)
        answers = self._room_for_answers(nearby, out)
        if self.question is Question.BINARY_SEARCH:
            answers[...] = (side == 0) & (lower < upper)
        else:
            answers[...] = np.where(side + (self.question is Question.UPPER_BOUND) > 0, upper, lower)
        return answers

    def _room_for_answers(self, needles: Array, out: ArrayLike | None) -> Array:
        """`out` itself, whatever its strides, if it lies with the needles and overlaps no input."""
        dtype = cpu.ANSWER_TYPES[self.question]
        if out is not None:
            view = as_output(out, "out")
            if view.shape != needles.shape or view.dtype != dtype:
                raise ValueError(f"out is {view.dtype} {view.shape}; it must be {dtype} {needles.shape}")
            overlaps = _overlap(view, needles) or _overlap(view, keys_of(self.haystack))
            if gpu_of(view) == gpu_of(needles) and not overlaps:
                return view
            if self.call.card is not None:
                refuse_capture("a search whose out overlaps an input or lies on another device")
        return self.call.output(None, needles.shape, dtype, host=not is_cupy(needles))


def _operand(call: Call, value: ArrayLike, name: str) -> tuple[Array, str]:
    """`value` as an array where it lies, and its type's name in the kernels."""
    if call.card is not None and is_bfloat16(value):
        return as_array(value, name, bfloat16_bits=True), gpu.BFLOAT16
    array = as_array(value, name)
    if (c_type := gpu.C_TYPES.get(array.dtype)) is None:
        raise TypeError(f"{name} holds {array.dtype}; it must hold integers or floats of up to 64 bits, or complex128")
    return array.view(np.uint8) if array.dtype.kind == "b" else array, c_type


def _place(call: Call, array: Array) -> Array:
    if call.holds(array):
        return array
    if call.card is not None:
        refuse_capture("a search with an input on another device")
    return call.place(array)


def place_haystack(call: Call, haystack: ArrayLike) -> gpu.Haystack | cpu.Values:
    keys, key_type = _operand(call, haystack, "haystack")
    if keys.ndim != 1:
        raise ValueError(f"haystack has shape {keys.shape}; it must be 1-D")
    keys = _place(call, keys)
    return keys if call.card is None else gpu.Haystack(call.card, keys, key_type)


def require_sorted(haystack: gpu.Haystack | cpu.Values) -> None:
    if isinstance(haystack, gpu.Haystack):
        refuse_capture("checking that a haystack is sorted")
        position = haystack.first_disorder()
    else:
        position = cpu.first_disorder(haystack)
    if position is not None:
        raise ValueError(
            f"haystack is not sorted: the key at position {position} is less than the one before it; "
            "it must be in ascending order, with any NaN last"
        )


def keys_of(haystack: gpu.Haystack | cpu.Values) -> Array:
    return haystack.keys if isinstance(haystack, gpu.Haystack) else haystack


def guide_bytes(haystack: gpu.Haystack | cpu.Values) -> int:
    return haystack.guide.nbytes if isinstance(haystack, gpu.Haystack) and haystack.guide else 0


def _overlap(a: Array, b: Array) -> bool:
    return is_cupy(a) == is_cupy(b) and bool(array_module(a).may_share_memory(a, b))


def _as_rows(needles: Array, answers: Array) -> tuple[Array, Array]:
    """Views of two host arrays with as many rows as their strides allow, to be cut into chunks."""
    if needles.flags.c_contiguous and answers.flags.c_contiguous:
        return needles.reshape(-1), answers.reshape(-1)
    longest = needles.shape.index(max(needles.shape))
    return needles.swapaxes(0, longest), answers.swapaxes(0, longest)


def _chunk_rows(needles: Array, bytes_per_needle: int, most_needles: int, budget: int) -> int:
    row = math.prod(needles.shape[1:])
    if row * bytes_per_needle > budget:
        raise MemoryError(f"a chunk of needles needs {row * bytes_per_needle:,} bytes; max_memory leaves {budget:,}")
    return max(1, min(most_needles, budget // bytes_per_needle) // row)
