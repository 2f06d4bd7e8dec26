"""Moves host arrays, memory-mapped ones too, through the GPU: one chunk arrives while kernels work on the last."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime.arrays import Array
from warpbook.runtime.copier import BYTES_PER_THREAD, Copier, is_short, short_upload
from warpbook.runtime.kernels import ceil_div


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

    rows = len(host)
    shape, dtype = (min(rows, chunk_rows), *host.shape[1:]), np.dtype(dtype or host.dtype)
    if rows <= chunk_rows and dtype == host.dtype and is_short(host):
        for everything in chunk_slices(rows, rows, progress=progress):
            with short_upload(host) as whole:
                yield everything, whole
        return
    buffers = [cp.empty(shape, dtype) for _ in range(min(2, ceil_div(rows, chunk_rows)))]

    def send(number: int) -> Array:
        source = host[number * chunk_rows : (number + 1) * chunk_rows]
        copier.start(source, chunk := buffers[number % 2][: len(source)])
        return chunk

    with Copier(upward=True) as copier:
        ahead = send(0) if rows else None
        for number, chunk_slice in enumerate(chunk_slices(rows, chunk_rows, progress=progress)):
            copier.finish()
            chunk = ahead
            if chunk_slice.stop < rows:
                ahead = send(number + 1)
            yield chunk_slice, chunk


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
    with Copier(upward=False) as copier:
        copier.start(host, chunk)
        copier.finish()
