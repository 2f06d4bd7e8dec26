"""Hands arrays to implementations in their own library, and keeps stale answers from them."""

import contextlib
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import numpy as np

from warpbook.bench.harness.cases import Wrong
from warpbook.runtime.arrays import as_array, is_cupy, is_torch
from warpbook.runtime.lazy import cp
from warpbook.runtime.tensors import as_tensor


def convert(value: Any, library: str) -> Any:
    """The arrays in `value` as "numpy", "cupy" or "torch" arrays, in the same memory if possible."""
    if isinstance(value, list):
        return [convert(item, library) for item in value]
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(convert(item, library) for item in value)
    if is_torch(value):
        return value if library == "torch" else convert(as_array(value, "a tensor"), library)
    if not _is_array(value):
        return value
    if library == "torch":
        import_module("torch")
        return as_tensor(value if is_cupy(value) or value.flags.writeable else value.copy())
    if is_cupy(value):
        return value if library == "cupy" else value.get(order="A")
    return cp.asarray(value) if library == "cupy" else value


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_cupy(value)


def to_numpy(value: Any) -> Any:
    """A CuPy array or PyTorch tensor, or a tuple of them, on the host.

    >>> wb.bench.to_numpy((np.arange(2), 5))
    (array([0, 1]), 5)
    """
    return convert(value, "numpy")


def poison(value: Any) -> None:
    """Fills arrays with values that no check accepts by chance."""
    for array in value if isinstance(value, tuple | list) else [value]:
        kind = array.dtype.kind
        array.fill(np.nan if kind in "fc" else True if kind == "b" else np.iinfo(array.dtype).max - 2)


@contextlib.contextmanager
def inputs_unchanged(inputs: Mapping[str, Any]) -> Iterator[None]:
    """Puts back any of these arrays that the block changes, which would spoil later rows, and then objects to it."""
    copies = {name: value.copy() for name, value in inputs.items() if _is_array(value)}
    try:
        yield
    finally:
        changed = [name for name, copy in copies.items() if not _same(inputs[name], copy)]
        for name in changed:
            inputs[name][...] = copies[name]
    if changed:
        raise Wrong(f"changed its inputs: {', '.join(changed)}")


def _same(a: Any, b: Any) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())


@contextlib.contextmanager
def poisoned_allocations(xp: Any) -> Iterator[None]:
    """CuPy's pool reuses blocks, so an `empty` array could otherwise hold the last right answer."""
    if xp is np:
        yield
        return
    allocate = xp.cuda.get_allocator()

    def allocate_poisoned(size: int) -> Any:
        memory = allocate(size)
        stream = xp.cuda.get_current_stream()
        if size and not stream.is_capturing():
            memory.memset_async(0xFF, size, stream)  # NaN in every float type
            stream.synchronize()
        return memory

    with xp.cuda.using_allocator(allocate_poisoned):
        yield
