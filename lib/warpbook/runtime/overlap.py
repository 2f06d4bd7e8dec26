"""Whether arrays share memory. The tests are exact, so blocks of one matrix may interleave."""

from functools import lru_cache
from types import SimpleNamespace

import numpy as np

from warpbook.runtime.arrays import Array, address


def require_apart(name: str, out: Array, **inputs: Array | None) -> None:
    """The rule for every array that a call writes: it shares no memory with itself or with an input."""
    if _overlaps_itself(out.shape, out.strides, out.itemsize):
        raise ValueError(
            f"{name} has strides {out.strides} for shape {out.shape}; each element must have its own memory"
        )
    for other, array in inputs.items():
        if array is not None and overlap(out, array):
            raise ValueError(f"{name} overlaps {other} in memory; it must have its own memory")


def overlap(a: Array, b: Array) -> bool:
    if not (a.size and b.size):
        return False
    (a_first, a_end), (b_first, b_end) = (extent(x.shape, x.strides, x.itemsize) for x in (a, b))
    if not a_first - b_end < address(b) - address(a) < a_end - b_first:
        return False
    return bool(np.shares_memory(*(_dummy_array(address(x), x.shape, x.strides, x.itemsize) for x in (a, b))))


@lru_cache(maxsize=1024)
def extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """Where an array's memory begins and ends, in bytes from its first element."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize


@lru_cache(maxsize=1024)
def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """If two elements coincide, then along the first axis on which they differ, slice 0 meets a later one."""
    if 0 in shape:
        return False
    start = itemsize - extent(shape, strides, itemsize)[0]
    return any(
        np.shares_memory(
            _dummy_array(start, (1, *shape[axis + 1 :]), strides[axis:], itemsize),
            _dummy_array(start + strides[axis], (size - 1, *shape[axis + 1 :]), strides[axis:], itemsize),
        )
        for axis, size in enumerate(shape)
        if size > 1
    )


def _dummy_array(start: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Array:
    """A NumPy array over these addresses, for NumPy's exact test. It is never read."""
    layout = {"data": (start, True), "shape": shape, "strides": strides, "typestr": f"|V{itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout))
