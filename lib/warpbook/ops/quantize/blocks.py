"""Cuts arrays of any shape and size into matrices that one step can convert, row by row."""

from collections.abc import Iterator
from itertools import pairwise

from warpbook.ops.quantize import cpu
from warpbook.runtime import streaming
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.devices import Card
from warpbook.runtime.memory import POOL_ROUNDING, refuse_capture, scratch_budget

STREAMED_BYTES = 256 << 20  # larger chunks are no faster, and would make the progress bar and Ctrl-C sluggish
SLACK = 4 * POOL_ROUNDING  # three buffers and a flag


def blocks(
    card: Card | None, source: Array, out: Array, max_memory: int | None, progress: bool
) -> Iterator[tuple[Array, Array]]:
    """Matching rows of `source` and `out`, both on the device that computes. The caller fills each block of `out`."""
    if max_memory is not None:
        max_memory = scratch_budget(card, max_memory)
    for matrix, out_matrix in _matrices(source, out) if out.size else ():
        if card is None:
            values = min(cpu.BLOCK_VALUES, scratch_budget(card, max_memory) // cpu.SCRATCH_PER_VALUE)
            block_rows = max(1, values // max(matrix.shape[1], out_matrix.shape[1]))
            for rows in streaming.chunk_slices(len(matrix), block_rows, progress=progress):
                yield matrix[rows], out_matrix[rows]
        elif is_cupy(matrix):
            yield matrix, out_matrix
        else:
            yield from _streamed(card, matrix, out_matrix, max_memory, progress)


def _streamed(
    card: Card, host: Array, out: Array, max_memory: int | None, progress: bool
) -> Iterator[tuple[Array, Array]]:
    import cupy as cp

    refuse_capture("a table on the host")
    dtype = host.dtype if host.itemsize <= 4 else "float32"  # rounded on the way, which halves the traffic
    row_bytes = 2 * host.shape[1] * min(host.itemsize, 4) + out.shape[1] * out.itemsize
    budget = scratch_budget(card, max_memory) - SLACK
    if max_memory is not None and budget < row_bytes:
        raise ValueError(f"max_memory is {max_memory:,}; rows this wide need at least {row_bytes + SLACK:,}")
    chunk_rows = min(len(host), max(1, min(budget, STREAMED_BYTES) // row_bytes))
    staged = None if is_cupy(out) else cp.empty((chunk_rows, out.shape[1]), out.dtype)
    for rows, chunk in streaming.upload_chunks(host, chunk_rows, dtype=dtype, progress=progress):
        if staged is None:
            yield chunk, out[rows]
        else:
            yield chunk, staged[: len(chunk)]
            streaming.download(staged[: len(chunk)], out[rows])


def _matrices(source: Array, out: Array) -> Iterator[tuple[Array, Array]]:
    """2-D views, never copies, that cover two arrays with the same leading dimensions."""
    if source.ndim == 2:
        yield source, out
    elif _has_even_rows(source) and _has_even_rows(out):
        yield source.reshape(-1, source.shape[-1]), out.reshape(-1, out.shape[-1])
    else:
        shortest = source.shape.index(min(source.shape[:-1]))
        for pair in zip(source.swapaxes(0, shortest), out.swapaxes(0, shortest), strict=True):
            yield from _matrices(*pair)


def _has_even_rows(array: Array) -> bool:
    """Whether one stride leads from each row to the next, across all the leading dimensions."""
    axes = [(size, stride) for size, stride in zip(array.shape[:-1], array.strides, strict=False) if size > 1]
    return all(outer == size * stride for (_, outer), (size, stride) in pairwise(axes))
