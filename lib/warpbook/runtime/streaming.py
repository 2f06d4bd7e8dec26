"""Moves host arrays, memory-mapped ones too, through the GPU a chunk at a time.

The bus is several times faster than one core can copy, so several threads fill one pinned buffer while the other is
on the bus. That in turn overlaps the caller's kernels, on a stream of its own.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime.arrays import Array
from warpbook.runtime.kernels import ceil_div

STAGING_BYTES = 32 << 20  # each of two pinned buffers: enough to hide the cost of waking the threads
BYTES_PER_THREAD = 2_500_000  # a smaller share is copied before a thread has woken
COPY_THREADS = min(8, os.cpu_count() or 1)


def chunk_slices(rows: int, chunk_rows: int, *, progress: bool = False) -> Iterator[slice]:
    """Slices that cover range(rows), with a progress bar if asked for."""
    slices = (slice(start, min(start + chunk_rows, rows)) for start in range(0, rows, chunk_rows))
    if not progress:
        yield from slices
        return
    from tqdm.auto import tqdm

    with tqdm(total=rows, unit=" rows", unit_scale=True) as bar:
        for chunk in slices:
            yield chunk
            bar.update(chunk.stop - chunk.start)


def upload_chunks(
    host: Array, chunk_rows: int, *, dtype: DTypeLike | None = None, progress: bool = False
) -> Iterator[tuple[slice, Array]]:
    """Yields each chunk's rows and its C-contiguous copy on the current GPU, converted to `dtype`.

    Takes GPU memory for two chunks. A chunk may be used on the current stream until the next one is asked for.
    """
    import cupy as cp

    rows, compute = len(host), cp.cuda.get_current_stream()
    shape, dtype = (min(rows, chunk_rows), *host.shape[1:]), np.dtype(dtype or host.dtype)
    buffers = [cp.empty(shape, dtype) for _ in range(min(2, ceil_div(rows, chunk_rows)))]
    stream, staging = _copy_stream(cp.cuda.runtime.getDevice()), _Staging()

    def send(number: int) -> tuple[Array, Any]:
        source = host[number * chunk_rows : (number + 1) * chunk_rows]
        chunk = buffers[number % 2][: len(source)]
        stream.wait_event(compute.record())  # kernels may still be reading what the buffer held before
        staging.upload(source, chunk, stream)
        return chunk, stream.record()

    try:
        ahead = send(0) if rows else (None, None)
        for number, chunk_slice in enumerate(chunk_slices(rows, chunk_rows, progress=progress)):
            chunk, arrived = ahead
            if chunk_slice.stop < rows:
                ahead = send(number + 1)
            compute.wait_event(arrived)
            yield chunk_slice, chunk
    finally:
        stream.synchronize()  # the buffers go back to their pools


def upload(host: Array) -> Array:
    """A copy of a whole host array on the current GPU. A column-major matrix stays column-major."""
    import cupy as cp

    if host.nbytes < 2 * BYTES_PER_THREAD:
        return cp.asarray(host, order="F" if np.isfortran(host) else "C")
    if np.isfortran(host):
        return upload(host.T).T
    ((_, whole),) = upload_chunks(host, len(host))
    return whole


def download(chunk: Array, host: Array) -> None:
    """Copies a C-contiguous GPU array into a host array of its shape, once the current stream has computed it."""
    import cupy as cp

    _Staging().download(chunk, host, cp.cuda.get_current_stream())


class _Staging:
    """Two pinned buffers that take turns, each with the event that ends its last transfer."""

    def __init__(self) -> None:
        self._turns: list[tuple[Array, Any]] = []

    def upload(self, host: Array, device: Array, stream: Any) -> None:
        if host.dtype == device.dtype and host.flags.c_contiguous and _is_pinned(host):
            device.data.copy_from_host_async(host.ctypes.data, host.nbytes, stream)
            return
        for piece in self._pieces(device):
            buffer, pinned = self._take(device[piece])
            _copy_on_threads(host[piece], pinned)
            device[piece].data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, stream)
            self._turns.append((buffer, stream.record()))

    def download(self, device: Array, host: Array, stream: Any) -> None:
        arriving = []
        for piece in self._pieces(device):
            buffer, pinned = self._take(device[piece])
            device[piece].data.copy_to_host_async(pinned.ctypes.data, pinned.nbytes, stream)
            self._turns.append((buffer, stream.record()))
            arriving.append((self._turns[-1][1], pinned, host[piece]))
            while len(arriving) > (1 if piece.stop < len(device) else 0):
                arrived, source, destination = arriving.pop(0)
                arrived.synchronize()
                _copy_on_threads(source, destination)

    @staticmethod
    def _pieces(device: Array) -> Iterator[slice]:
        rows = len(device) if device.size else 0
        return chunk_slices(rows, max(1, STAGING_BYTES * rows // max(1, device.nbytes)))

    def _take(self, like: Array) -> tuple[Array, Array]:
        """A buffer that is off the bus, and a view of it shaped as `like`."""
        import cupyx

        if len(self._turns) == 2:
            buffer, done = self._turns.pop(0)
            done.synchronize()
        else:
            buffer = cupyx.empty_pinned(max(STAGING_BYTES, like[:1].nbytes), np.uint8)  # from CuPy's pool
        return buffer, buffer[: like.nbytes].view(like.dtype).reshape(like.shape)


def _is_pinned(host: Array) -> bool:
    import cupy as cp

    runtime = cp.cuda.runtime
    ends = (host.ctypes.data, host.ctypes.data + host.nbytes - 1)
    return host.size > 0 and all(runtime.pointerGetAttributes(end).type == runtime.memoryTypeHost for end in ends)


def _copy_on_threads(source: Array, destination: Array) -> None:
    def copy(rows: slice) -> None:
        with np.errstate(over="ignore"):  # the kernels report the infinity, with its row
            destination[rows] = source[rows]  # NumPy releases the GIL here

    threads = max(1, min(COPY_THREADS, source.nbytes // BYTES_PER_THREAD))
    own, *others = chunk_slices(len(source), ceil_div(len(source), threads))
    copies = [_copy_threads(os.getpid()).submit(copy, rows) for rows in others]
    copy(own)
    for finished in copies:
        finished.result()


@cache
def _copy_threads(process: int) -> ThreadPoolExecutor:
    """One pool per process, since a forked child inherits the pool without its threads."""
    return ThreadPoolExecutor(COPY_THREADS, thread_name_prefix="warpbook-copy")


@cache
def _copy_stream(gpu: int) -> Any:
    import cupy as cp

    return cp.cuda.Stream(non_blocking=True)
