"""Cuts arrays of any shape and size into matrices that one step can convert, row by row."""

from collections.abc import Callable, Iterator
from itertools import pairwise

from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.cores import on_cores
from warpbook.runtime.devices import Card
from warpbook.runtime.memory import POOL_ROUNDING, rows_that_fit, scratch_budget
from warpbook.runtime.streaming import Chunk, stream_rows

STREAMED_BYTES = 256 << 20  # larger chunks are no faster, and would make the progress bar and Ctrl-C sluggish
FIXED_BYTES = 4 * POOL_ROUNDING  # lost to rounding up three buffers and a flag
CACHED_BYTES = 4 << 20  # of a thread's temporaries: they stay in the cache, yet each NumPy call has enough to do


def gpu_chunks(card: Card, source: Array, out: Array, max_memory: int | None, progress: bool) -> Iterator[Chunk]:
    """Matching rows of `source` and `out` on the card: all of them at once, if they already lie there."""
    if max_memory is not None:
        max_memory = scratch_budget(card, max_memory)
    for matrix, out_matrix in _matrices(source, out):
        if is_cupy(matrix):
            yield Chunk(slice(0, len(matrix)), matrix, out_matrix)
            continue
        dtype = matrix.dtype if matrix.itemsize <= 4 else "float32"  # rounded on the way, which halves the traffic
        row_bytes = 2 * matrix.shape[1] * min(matrix.itemsize, 4) + out.shape[-1] * out.itemsize
        chunk_rows = min(rows_that_fit(card, max_memory, row_bytes, FIXED_BYTES), max(1, STREAMED_BYTES // row_bytes))
        yield from stream_rows(card, matrix, chunk_rows, out=out_matrix, dtype=dtype, progress=progress)


def on_cpu(
    convert: Callable[[Array, Array], bool],
    scratch_per_value: int,
    source: Array,
    out: Array,
    max_memory: int | None,
    progress: bool,
) -> bool:
    """Calls `convert` on matching rows of `source` and `out`. Returns whether it ever reported a bad row."""
    budget, failed = scratch_budget(None, max_memory), False
    for matrix, out_matrix in _matrices(source, out):
        columns = max(matrix.shape[1], out_matrix.shape[1])
        chunk_rows = max(1, min(budget, CACHED_BYTES) // (scratch_per_value * columns))
        chunks = stream_rows(None, matrix, chunk_rows, out=out_matrix, progress=progress)
        threads = min(budget, len(matrix) * columns) // CACHED_BYTES  # with at most a byte of scratch for each value
        failed |= sum(on_cores(lambda chunk: convert(chunk.source, chunk.out), chunks, threads)) > 0
    return failed


def _matrices(source: Array, out: Array) -> Iterator[tuple[Array, Array]]:
    """2-D views, never copies, that cover two arrays with the same leading dimensions."""
    if not out.size:
        return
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
