"""Copies between the host and a GPU in the background.

The bus reads only pinned memory, and is many times faster than one core can fill that. So threads take pieces as they
become free, and each fills one pinned buffer while the last is on the bus. None waits for another.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np

from warpbook.runtime.arrays import Array, address
from warpbook.runtime.kernels import ceil_div

PIECE_BYTES = 4 << 20  # with less, the threads queue for the GIL; more is no faster
BYTES_PER_THREAD = 2_500_000  # a smaller share is copied before a thread has woken
THREADS = min(12, os.cpu_count() or 1)

Piece = tuple[Array, int]  # rows on the host, and their address on the GPU


class Copier:
    """Makes one copy at a time, all `upward` to the current GPU or all down from it, in the current stream's order.

    Both arrays must be left alone from `start` to `finish`, and the host's until the `with` block ends.
    """

    def __init__(self, *, upward: bool) -> None:
        import cupy as cp

        self._runtime, self._compute, self._upward = cp.cuda.runtime, cp.cuda.get_current_stream(), upward
        self._gpu = self._runtime.getDevice()
        self._stream = _stream(self._gpu, upward)
        self._buffers: deque[tuple[Any, Any]] = deque()  # pinned, each with the event that ends its last transfer
        self._filled: deque[Piece] = deque()  # pinned, and not yet sent
        self._pieces: list[Piece] = []
        self._helpers: list[Future[None]] = []
        self._work: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pieces.clear()
        wait([helper for helper in self._helpers if not helper.cancel()])
        self._stream.synchronize()
        self._buffers.clear()  # back to their pool
        self._work = None  # which refers to this object

    def start(self, host: Array, device: Array) -> None:
        """The arrays have one shape. `device` is C-contiguous; `host` may have any strides and type."""
        self._work, self._helpers = None, []
        if not device.size:
            return
        self._stream.wait_event(self._compute.record())  # kernels may still be using `device`
        if host.dtype == device.dtype and host.flags.c_contiguous and self._is_pinned(host):
            self._enqueue(address(host), address(device), host.nbytes)
            return
        rows, threads = len(host), max(1, min(THREADS, device.nbytes // BYTES_PER_THREAD))
        row_bytes, start = device.nbytes // rows, address(device)
        cuts = pairwise(cut_rows(rows, row_bytes, threads))
        # By address, since a thread that still held the GPU's array would keep its memory from the next chunk.
        self._pieces = [(host[first:end], start + first * row_bytes) for first, end in cuts]
        copy = self._copy_up if self._upward else self._copy_down
        self._work = partial(copy, iter(self._pieces), partial(self._free_buffer, device.dtype, threads))
        self._helpers.extend(_threads(os.getpid(), self._gpu).submit(self._work) for _ in range(threads - 1))

    def finish(self) -> None:
        """Helps with what is left, and makes the current stream wait for all of it."""
        if self._work is not None:
            self._work()
            for helper in self._helpers:
                self._send_filled()
                if not helper.cancel():
                    helper.result()
            self._send_filled()
        self._compute.wait_event(self._stream.record())

    def _copy_up(self, pieces: Iterator[Piece], buffer_for: Callable[[Array], Array]) -> None:
        """Leaves its last piece for another to send. Threads that meet in the driver put each other to sleep."""
        with np.errstate(over="ignore"):  # the kernels report the infinity, with its row
            for part, on_device in pieces:
                self._send_filled()
                pinned = buffer_for(part)
                pinned[...] = part  # NumPy releases the GIL here
                self._filled.append((pinned, on_device))

    def _send_filled(self) -> None:
        with suppress(IndexError):  # another thread took the last
            while self._filled:
                pinned, on_device = self._filled.popleft()
                self._enqueue(address(pinned), on_device, pinned.nbytes)
                self._buffers.append((pinned.base, self._stream.record()))

    def _copy_down(self, pieces: Iterator[Piece], buffer_for: Callable[[Array], Array]) -> None:
        for part, on_device in pieces:
            pinned = buffer_for(part)
            self._enqueue(address(pinned), on_device, pinned.nbytes)
            (done := self._stream.record()).synchronize()
            part[...] = pinned
            self._buffers.append((pinned.base, done))

    def _free_buffer(self, dtype: np.dtype[Any], threads: int, part: Array) -> Array:
        """Pinned memory in the shape of `part`: the longest on the bus if each thread has two, else new."""
        if len(self._buffers) > threads:
            memory, done = self._buffers.popleft()
            done.synchronize()
        else:
            memory = sys.modules["cupy"].cuda.alloc_pinned_memory(max(PIECE_BYTES, part[:1].size * dtype.itemsize))
        return np.ndarray(part.shape, dtype, memory)

    def _enqueue(self, on_host: int, on_device: int, count: int) -> None:
        destination, source = (on_device, on_host) if self._upward else (on_host, on_device)
        self._runtime.memcpyAsync(destination, source, count, self._runtime.memcpyDefault, self._stream.ptr)

    def _is_pinned(self, host: Array) -> bool:
        ends = (address(host), address(host) + host.nbytes - 1)
        return all(self._runtime.pointerGetAttributes(end).type == self._runtime.memoryTypeHost for end in ends)


def cut_rows(rows: int, row_bytes: int, threads: int) -> list[int]:
    """Where the pieces start and end. Of a short copy the first is the largest, since the caller need not be woken."""
    most = max(1, PIECE_BYTES // row_bytes)
    step = min(most, ceil_div(2 * rows, 2 * threads + 1))
    first = min(most, max(step, rows - (threads - 1) * step))
    return [0, *range(first, rows, step), rows]


@cache
def _threads(process: int, gpu: int) -> ThreadPoolExecutor:
    """One pool per process, since a forked child inherits the pool without its threads."""
    import cupy as cp

    return ThreadPoolExecutor(THREADS, "warpbook-copy", cp.cuda.runtime.setDevice, (gpu,))


@cache
def _stream(gpu: int, upward: bool) -> Any:
    """The bus carries both directions at once."""
    import cupy as cp

    return cp.cuda.Stream(non_blocking=True)
