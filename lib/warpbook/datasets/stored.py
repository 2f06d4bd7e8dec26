"""What the reader of each file format returns."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime.arrays import Array
from warpbook.runtime.streaming import chunk_slices

BLOCK_VALUES = 1 << 22


@dataclass(frozen=True)
class Stored:
    """One array of a file, not yet read."""

    blocks: Callable[[], Iterable[Array]]  # its rows in order: one memory map, or pieces of bounded size
    is_matrix: bool  # anything else, such as a column of ids, is read only when it is named or alone
    rows: int | None = None  # if known without reading


def row_blocks(shape: tuple[int, ...]) -> Iterator[slice]:
    return chunk_slices(shape[0], max(1, BLOCK_VALUES // max(1, prod(shape[1:]))))


def map_array(path: Path, dtype: DTypeLike, shape: tuple[int, ...], offset: int, *, fortran: bool = False) -> Array:
    """A read-only memory map, once the file is known to hold what its header claims."""
    needed, held = prod(shape) * np.dtype(dtype).itemsize, path.stat().st_size - offset
    if needed > held:
        raise ValueError(f"it is cut off: {np.dtype(dtype)} {shape} takes {needed:,} bytes, and {held:,} are there")
    if np.dtype(dtype).hasobject:
        raise ValueError("it holds Python objects, which are never unpickled; save an array of numbers")
    if min(shape, default=1) <= 0:
        raise ValueError(f"it is empty: its shape is {shape}")
    return np.memmap(path, dtype, "r", offset, shape, "F" if fortran else "C")
