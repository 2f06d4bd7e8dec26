"""Refuses an output that shares memory with an input or with itself. Blocks of one matrix may interleave."""

from functools import lru_cache
from math import gcd
from types import SimpleNamespace

import numpy as np

from warpbook.ops.gemm.geometry import Matrix
from warpbook.runtime.arrays import Array, address


def require_apart(a: Array, b: Array, c: Array) -> None:
    if not c.size:
        return
    if _repeats_itself(c.shape, c.strides):
        raise ValueError(f"c has strides {c.strides} for shape {c.shape}; each element must have its own memory")
    c_start, c_end = _bounds(c)
    for name, array in (("a", a), ("b", b)):
        start, end = _bounds(array)
        if array.size and start < c_end and c_start < end and np.shares_memory(_stand_in(array), _stand_in(c)):
            raise ValueError(f"c overlaps {name} in memory; it must lie apart, or be None for a new result")


def _repeats_itself(shape: tuple[int, int], strides: tuple[int, int]) -> bool:
    """Whether some steps down land where some steps across do."""
    common = gcd(*strides) or 1
    return min(shape) > 1 and abs(strides[1]) // common < shape[0] and abs(strides[0]) // common < shape[1]


def _bounds(array: Array) -> tuple[int, int]:
    at, (first, past_last) = address(array), _extent(array.shape, array.strides)
    return at + first, at + past_last + array.itemsize - 1


@lru_cache(maxsize=1024)
def _extent(shape: tuple[int, int], strides: tuple[int, int]) -> tuple[int, int]:
    return Matrix(*shape, *strides).extent


def _stand_in(array: Array) -> Array:
    """A NumPy array over the same addresses, for NumPy's exact test. It is never read."""
    layout = {
        "data": (address(array), True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": array.dtype.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "version": 3}))
