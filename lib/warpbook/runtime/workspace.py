"""Where a computation gets its scratch and launches its kernels: at once, or into a recording for later calls."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime.arrays import Array
from warpbook.runtime.flags import host_flag
from warpbook.runtime.kernels import Kernel, lay_out, round_up
from warpbook.runtime.lazy import cp

ALIGNMENT = 256
# A placeholder's address is this tag, its number and an offset. As a float the tag is a NaN that nothing computes.
TAG, TAG_SHIFT, NUMBER_SHIFT = 0x7FF5, 48, 40


class Workspace:
    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike, name: str = "") -> Array:
        """With a `name`, it takes the place of the last array of that name, which the pool would cut up if freed."""
        if not name:
            return cp.empty(shape, dtype)
        if name in self._buffers and self._buffers[name].nbytes >= math.prod(shape) * np.dtype(dtype).itemsize:
            return cp.ndarray(shape, dtype, self._buffers[name].data)
        self._buffers.pop(name, None)
        self._buffers[name] = cp.empty(shape, dtype)
        return self._buffers[name]

    def release(self, array: Array) -> None:
        """No later launch uses it. Only a recording needs to be told."""

    def launch(self, kernel: Kernel, blocks: int, *arguments: object, shared: int = 0) -> None:
        kernel(blocks, *arguments, shared=shared)

    def alarm(self) -> int:
        """Clears a byte that kernels may set for `alarm_raised`, and gives its address."""
        byte, address = host_flag.byte
        byte[0] = False
        return address


def alarm_raised(stream: int | None = None) -> bool:
    """Waits for a stream, by default the current one."""
    cp.cuda.runtime.streamSynchronize(cp.cuda.get_current_stream().ptr if stream is None else stream)
    return bool(host_flag.byte[0][0])


class Placeholder:
    """Stands for an array in a recording. It has a layout and an address, but no values."""

    def __init__(self, address: int, shape: tuple[int, ...], dtype: DTypeLike, strides: tuple[int, ...] = ()) -> None:
        self.data, self.shape, self.dtype = SimpleNamespace(ptr=address), shape, np.dtype(dtype)
        self.itemsize, self.nbytes = self.dtype.itemsize, math.prod(shape) * self.dtype.itemsize
        self.strides = strides or tuple(math.prod(shape[axis + 1 :]) * self.itemsize for axis in range(len(shape)))

    def __len__(self) -> int:
        return self.shape[0]


class Recording(Workspace):
    """The launches of a computation that takes the card less time than planning it takes Python.

    `compute` gets this workspace and a placeholder for each operand, and returns its results, which it made by `empty`.
    Any other array that it uses must outlive the recording.
    """

    def __init__(self, compute: Callable[..., Sequence[Array]], *operands: Array) -> None:
        self._placeholders = [Placeholder(self._address(0), (), bool)]  # the alarm
        self._launches: list[tuple[Kernel, int, slice, int]] = []
        self._arguments = b""
        self._released: Placeholder | None = None
        for x in operands:
            address = self._address(len(self._placeholders)) + x.data.ptr % ALIGNMENT
            self._placeholders.append(Placeholder(address, x.shape, x.dtype, x.strides))
        results = compute(self, *self._placeholders[1:])
        self.results = [(x.shape, x.dtype) for x in results]

        # Each word of the arguments is a constant plus one of `run`'s addresses, of which the first is 0.
        given, self.scratch_bytes = [*self._placeholders[: 1 + len(operands)], *results], 0
        self._words = np.frombuffer(self._arguments, np.int64).copy()
        self._sources, numbers = np.zeros(len(self._words), np.intp), self._words >> NUMBER_SHIFT
        for x in self._placeholders:
            uses = numbers == x.data.ptr >> NUMBER_SHIFT
            self._words[uses] -= x.data.ptr
            self._sources[uses] = 2 + given.index(x) if x in given else 1
            if x not in given:
                self._words[uses] += self.scratch_bytes
                self.scratch_bytes += round_up(x.nbytes, ALIGNMENT)

    def run(self, *operands: Array | None) -> list[Array]:
        """Launches on arrays with the operands' layouts, and gives the results. None is a null pointer."""
        scratch, results = cp.cuda.alloc(self.scratch_bytes), [cp.ndarray(*result) for result in self.results]
        given = [0 if x is None else x.data.ptr for x in (*operands, *results)]
        self.enqueue(cp.cuda.get_current_stream().ptr, scratch.ptr, given)
        return results

    def enqueue(self, stream: int, scratch: int, given: Sequence[int]) -> None:
        """`run`, given the addresses of the operands and then of the results."""
        arguments = self._filled(scratch, super().alarm(), *given)
        for kernel, blocks, own, shared in self._launches:
            kernel.enqueue(stream, blocks, arguments[own], shared)

    def append_to(self, other: "Recording", scratch: Array, *given: Array) -> None:
        """Adds these launches to a longer recording, on its placeholders for the operands and then the results."""
        arguments = self._filled(scratch.data.ptr, other.alarm(), *(x.data.ptr for x in given))
        for kernel, blocks, own, shared in self._launches:
            other.launch(kernel, blocks, arguments[own], shared=shared)

    def _filled(self, *addresses: int) -> bytes:
        return bytes((self._words + np.array((0, *addresses), np.int64).take(self._sources)).tobytes())

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike, name: str = "") -> Any:
        new = Placeholder(self._address(len(self._placeholders)), shape, dtype)
        if (old := self._released) is not None and new.nbytes >= old.nbytes:
            new, self._released = Placeholder(old.data.ptr, shape, dtype), None
            self._placeholders[self._placeholders.index(old)] = new
        else:
            self._placeholders.append(new)
        return new

    def release(self, array: Array) -> None:
        """The next array that is at least as large takes its place."""
        self._released = array

    def launch(self, kernel: Kernel, blocks: int, *arguments: object, shared: int = 0) -> None:
        start, own = len(self._arguments), lay_out(arguments)
        self._launches.append((kernel, blocks, slice(start, start + len(own)), shared))
        self._arguments += own + bytes(-len(own) % 8)

    def alarm(self) -> int:
        return self._address(0)

    @staticmethod
    def _address(number: int) -> int:
        return TAG << TAG_SHIFT | number << NUMBER_SHIFT
