"""Copies between the host and a GPU on several threads.

The bus reads only pinned memory, and is many times faster than one core can fill that. In a long copy, threads take
pieces as they become free, and each fills one pinned buffer while its last is on the bus. In a short copy, waking
the threads takes most of the time, so they only fill one buffer and the caller sends it.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np

from warpbook.runtime.arrays import Array, address
from warpbook.runtime.kernels import ceil_div
from warpbook.runtime.lazy import cp

PIECE_BYTES = 4 << 20  # with less, the threads queue for the GIL; more is no faster
BYTES_PER_THREAD = 2_500_000  # a smaller share is copied before a thread has woken
THREADS = min(12, os.cpu_count() or 1)

Piece = tuple[Array, int]  # rows on the host, and their address on the GPU


def is_short(host: Array) -> bool:
    return 0 < host.nbytes <= THREADS * BYTES_PER_THREAD and not _is_pinned(host)


@contextmanager
def short_upload(host: Array) -> Iterator[Array]:
    """A C-contiguous copy, for use on the current stream. The end of the block waits for that stream."""
    runtime, stream = cp.cuda.runtime, cp.cuda.get_current_stream()
    device = cp.empty(host.shape, host.dtype)
    # Not by cupyx, which loads slowly at its first use, and stays broken if Ctrl-C comes meanwhile.
    pinned = np.frombuffer(cp.cuda.alloc_pinned_memory(host.nbytes), host.dtype, host.size).reshape(host.shape)
    shares = _count_threads(host) + 1  # the calling thread takes two shares, since it starts first
    cuts = [0, *(len(host) * share // shares for share in range(2, shares + 1))]
    parts = [(pinned[first:end], host[first:end]) for first, end in pairwise(cuts) if first < end]
    helpers = [_threads(device.data.device_id).submit(np.copyto, *part) for part in parts[1:]]
    try:
        start, sent = address(pinned), 0
        for (filled, source), helper in zip(parts, [None, *helpers], strict=True):
            if helper is None or helper.cancel():
                np.copyto(filled, source)
            else:
                helper.result()
            runtime.memcpyAsync(device.data.ptr + sent, start + sent, filled.nbytes, runtime.memcpyDefault, stream.ptr)
            sent += filled.nbytes
        yield device
    finally:
        stream.synchronize()  # before `pinned` goes back to its pool


class Copier:
    """Makes one copy at a time in the background, all `upward` or all down, in the current stream's order.

    Both arrays must be left alone from `start` to `finish`, and the host's until the `with` block ends.
    """

    def __init__(self, *, upward: bool) -> None:
        self._runtime, self._compute, self._upward = cp.cuda.runtime, cp.cuda.get_current_stream(), upward
        self._gpu = self._runtime.getDevice()
        self._stream = _stream(self._gpu, upward)
        self._buffers: deque[tuple[Any, Any]] = deque()  # pinned, each with the event that ends its last transfer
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
        if host.dtype == device.dtype and _is_pinned(host):
            self._enqueue(address(host), address(device), host.nbytes)
            return
        rows, threads = len(host), _count_threads(device)
        row_bytes, start = device.nbytes // rows, address(device)
        step = max(1, min(ceil_div(rows, threads), PIECE_BYTES // row_bytes))
        # By address, since a thread that still held the GPU's array would keep its memory from the next chunk.
        self._pieces = [(host[first : first + step], start + first * row_bytes) for first in range(0, rows, step)]
        self._work = partial(self._copy, iter(self._pieces), device.dtype, threads, max(PIECE_BYTES, row_bytes))
        self._helpers.extend(_threads(self._gpu).submit(self._work) for _ in range(threads - 1))

    def finish(self) -> None:
        """Helps with what is left, and makes the current stream wait for all of it."""
        if self._work is not None:
            self._work()
            for helper in self._helpers:
                if not helper.cancel():
                    helper.result()
        self._compute.wait_event(self._stream.record())

    def _copy(self, pieces: Iterator[Piece], dtype: np.dtype[Any], threads: int, buffer_bytes: int) -> None:
        with np.errstate(over="ignore"):  # the kernels report the infinity, with its row
            for part, on_device in pieces:
                if len(self._buffers) > threads:  # so there are at most two for each
                    memory, done = self._buffers.popleft()
                    done.synchronize()
                else:
                    memory = cp.cuda.alloc_pinned_memory(buffer_bytes)  # from CuPy's pool
                pinned = np.ndarray(part.shape, dtype, memory)
                if self._upward:
                    pinned[...] = part  # NumPy releases the GIL here
                self._enqueue(address(pinned), on_device, pinned.nbytes)
                done = self._stream.record()
                if not self._upward:
                    done.synchronize()
                    part[...] = pinned
                self._buffers.append((memory, done))

    def _enqueue(self, on_host: int, on_device: int, count: int) -> None:
        destination, source = (on_device, on_host) if self._upward else (on_host, on_device)
        self._runtime.memcpyAsync(destination, source, count, self._runtime.memcpyDefault, self._stream.ptr)


def _is_pinned(host: Array) -> bool:
    """Whether it is contiguous and pinned, so that the GPU can copy it directly."""
    runtime, start = cp.cuda.runtime, address(host)
    ends = (start, start + host.nbytes - 1)
    return host.flags.c_contiguous and all(runtime.pointerGetAttributes(x).type == runtime.memoryTypeHost for x in ends)


def _count_threads(array: Array) -> int:
    return max(1, min(THREADS, int(array.nbytes) // BYTES_PER_THREAD))


@cache
def _threads(gpu: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "warpbook-copy", cp.cuda.runtime.setDevice, (gpu,))


@cache
def _stream(gpu: int, upward: bool) -> Any:
    """The bus carries both directions at once."""
    return cp.cuda.Stream(non_blocking=True)
