"""Copies between the host and a GPU in the background.

The bus reads only pinned memory, and is many times faster than one core can fill that. So threads take pieces as they
become free, and each fills one pinned buffer while the last is on the bus. None waits for another.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from typing import Any, Self

import numpy as np

from warpbook.runtime.arrays import Array, address
from warpbook.runtime.kernels import ceil_div

PIECE_BYTES = 4 << 20  # with less, the threads queue for the GIL; with more, their buffers leave the cache
BYTES_PER_THREAD = 2_500_000  # a smaller share is copied before a thread has woken
THREADS = min(12, os.cpu_count() or 1)


class Copier:
    """Makes one copy at a time, all `upward` to the current GPU or all down from it, in the current stream's order.

    Both arrays must be left alone from `start` to `finish`, and the host's until the `with` block ends.
    """

    def __init__(self, *, upward: bool) -> None:
        import cupy as cp

        self._runtime, self._compute, self._upward = cp.cuda.runtime, cp.cuda.get_current_stream(), upward
        self._gpu = self._runtime.getDevice()
        self._stream = _stream(self._gpu, upward)
        self._buffers: deque[tuple[Array, Any]] = deque()  # each with the event that ends its last transfer
        self._pieces: list[slice] = []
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
        self._work = None
        if not device.size:
            return
        self._stream.wait_event(self._compute.record())  # kernels may still be using `device`
        if host.dtype == device.dtype and host.flags.c_contiguous and self._is_pinned(host):
            self._enqueue(address(host), address(device), host.nbytes)
            return
        rows, threads = len(host), max(1, min(THREADS, device.nbytes // BYTES_PER_THREAD))
        step = max(1, min(ceil_div(rows, threads), PIECE_BYTES * rows // device.nbytes))
        self._pieces = [slice(first, first + step) for first in range(0, rows, step)]
        # By address, since a thread that still held the array would keep its memory from the next chunk.
        self._work = partial(self._copy_pieces, host, address(device), device.dtype, iter(self._pieces), threads)
        self._helpers = [_threads(os.getpid()).submit(self._work) for _ in range(threads - 1)]

    def finish(self) -> None:
        """Helps with what is left, and makes the current stream wait for all of it."""
        if self._work is not None:
            self._work()
            for helper in self._helpers:
                if not helper.cancel():
                    helper.result()
        self._compute.wait_event(self._stream.record())

    def _copy_pieces(self, host: Array, on_device: int, dtype: Any, pieces: Iterator[slice], threads: int) -> None:
        self._runtime.setDevice(self._gpu)
        row_bytes = host.size // len(host) * dtype.itemsize
        with np.errstate(over="ignore"):  # the kernels report the infinity, with its row
            for piece in pieces:
                part = host[piece]
                buffer = self._free_buffer(threads, row_bytes)
                pinned = np.ndarray(part.shape, dtype, buffer)
                if self._upward:
                    pinned[...] = part  # NumPy releases the GIL here
                self._enqueue(address(pinned), on_device + piece.start * row_bytes, pinned.nbytes)
                done = self._stream.record()
                if not self._upward:
                    done.synchronize()
                    part[...] = pinned
                self._buffers.append((buffer, done))

    def _free_buffer(self, threads: int, row_bytes: int) -> Array:
        """The one that has been on the bus longest, or a new one. That makes at most two for each thread."""
        if len(self._buffers) > threads:
            buffer, done = self._buffers.popleft()
            done.synchronize()
            return buffer
        import cupy as cp

        return cp.cuda.alloc_pinned_memory(max(PIECE_BYTES, row_bytes))  # from CuPy's pool

    def _enqueue(self, on_host: int, on_device: int, count: int) -> None:
        destination, source = (on_device, on_host) if self._upward else (on_host, on_device)
        self._runtime.memcpyAsync(destination, source, count, self._runtime.memcpyDefault, self._stream.ptr)

    def _is_pinned(self, host: Array) -> bool:
        ends = (address(host), address(host) + host.nbytes - 1)
        return all(self._runtime.pointerGetAttributes(end).type == self._runtime.memoryTypeHost for end in ends)


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool per process, since a forked child inherits the pool without its threads."""
    return ThreadPoolExecutor(THREADS, thread_name_prefix="warpbook-copy")


@cache
def _stream(gpu: int, upward: bool) -> Any:
    """The bus carries both directions at once."""
    import cupy as cp

    return cp.cuda.Stream(non_blocking=True)
