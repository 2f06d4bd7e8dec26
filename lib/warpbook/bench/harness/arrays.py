"""Hands arrays to implementations in their own library, and keeps stale answers from them."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from warpbook.bench.harness.cases import Wrong


def library_of(value: Any) -> str | None:
    if isinstance(value, np.ndarray):
        return "numpy"
    library = type(value).__module__.partition(".")[0]
    return library if library in ("cupy", "torch") and hasattr(value, "shape") else None


def convert(value: Any, library: str) -> Any:
    """The arrays in `value` as "numpy", "cupy" or "torch" arrays, in the same memory if possible."""
    if isinstance(value, list):
        return [convert(item, library) for item in value]
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(convert(item, library) for item in value)
    source = library_of(value)
    if source in (None, library):
        return value
    if source == "torch":
        value = value.detach()
        if not value.is_cuda:
            return convert(value.numpy(), library)
        return convert(importlib.import_module("cupy").from_dlpack(value), library)
    if library == "numpy":
        return value.get(order="A")
    target = importlib.import_module(library)
    if library == "cupy":
        return target.asarray(value)
    if source == "numpy":
        return target.from_numpy(value if value.flags.writeable else value.copy())
    return target.from_dlpack(value)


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
def kept_whole(inputs: Mapping[str, Any]) -> Iterator[None]:
    """Puts back any of these arrays that the block changes, which would spoil later rows, and then objects to it."""
    copies = {name: value.copy() for name, value in inputs.items() if library_of(value) in ("numpy", "cupy")}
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
