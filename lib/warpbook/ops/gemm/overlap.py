"""Refuses an output that shares memory with an input or with itself. Blocks of one matrix may interleave."""

from math import gcd
from types import SimpleNamespace

import numpy as np

from warpbook.ops.gemm.geometry import Matrix
from warpbook.runtime.arrays import Array, is_cupy


def address(array: Array) -> int:
    return int(array.data.ptr if is_cupy(array) else array.ctypes.data)


def require_apart(c: Array, **inputs: Array) -> None:
    """Host and GPU memory share one address space, so addresses settle it wherever the arrays lie."""
    if not c.size:
        return
    written = Matrix(*c.shape, *c.strides)  # in bytes, since a NumPy stride need not be whole elements
    common = gcd(*c.strides) or 1
    if (
        all(abs(stride) // common < size for stride, size in zip(c.strides, c.shape[::-1], strict=True))
        and min(c.shape) > 1
    ):
        raise ValueError(f"c has strides {c.strides} for shape {c.shape}; each element must have its own memory")
    for name, array in inputs.items():
        if array.size and _overlap(
            address(c), written, address(array), Matrix(*array.shape, *array.strides), c.itemsize
        ):
            raise ValueError(f"c overlaps {name} in memory; it must lie apart, or be None for a new result")


def _overlap(first_at: int, first: Matrix, second_at: int, second: Matrix, itemsize: int) -> bool:
    (first_low, first_high), (second_low, second_high) = first.extent, second.extent
    distance = second_at - first_at
    if first_high + itemsize - 1 <= distance + second_low or distance + second_high + itemsize - 1 <= first_low:
        return False
    return np.shares_memory(_stand_in(first_at, first, itemsize), _stand_in(second_at, second, itemsize))


def _stand_in(at: int, matrix: Matrix, itemsize: int) -> Array:
    """A NumPy array over those addresses, for NumPy's exact test. It is never read."""
    layout = {"data": (at, True), "shape": matrix[:2], "strides": matrix[2:], "typestr": f"|V{itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout))
