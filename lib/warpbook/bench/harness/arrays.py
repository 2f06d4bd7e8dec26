"""Hands arrays to implementations in their own library, and keeps stale answers from them."""

import contextlib
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import numpy as np

from warpbook.bench.harness.cases import Wrong
from warpbook.runtime.arrays import Array, array_module, as_array, is_cupy, is_torch
from warpbook.runtime.lazy import cp
from warpbook.runtime.tensors import as_tensor

_RANDOM = np.random.default_rng(0)
SHUFFLED_ON_HOST = 2**17  # rows, from which a GPU is quicker at drawing an order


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


def shuffled(x: Array) -> Array:
    """A copy of `x` in which every row has moved, in a new way each time. It is for a suite's `vary`.

    >>> wb.bench.shuffled(np.array([1, 2]))
    array([2, 1])
    """
    xp = array_module(x)
    if xp is np or len(x) < SHUFFLED_ON_HOST:
        ring = xp.asarray(_RANDOM.permutation(len(x)))
    else:
        ring = xp.random.default_rng(int(_RANDOM.integers(2**32))).random(len(x)).argsort()
    order = xp.empty_like(ring)
    order[ring] = xp.roll(ring, 1)
    return x[order]


def scaled(inputs: Mapping[str, Any]) -> dict[str, Array]:
    """The floating-point arrays, each times a factor of its own. That keeps their order, signs and zeros."""
    chosen = [name for name, value in inputs.items() if _is_writable(value) and value.dtype.kind in "fc"]
    return {name: inputs[name] * 0.75**number for number, name in enumerate(chosen, 1)}


def _is_writable(value: Any) -> bool:
    return is_cupy(value) or (isinstance(value, np.ndarray) and value.flags.writeable)


def copied(value: Any, most_bytes: int | None) -> Any:
    """`value` with copies of its arrays, up to a size. On a GPU they are queued, and not waited for."""
    if type(value) is dict:
        return {key: copied(item, most_bytes) for key, item in value.items()}
    if type(value) is list or isinstance(value, tuple):
        return getattr(value, "_make", type(value))([copied(item, most_bytes) for item in value])
    if not (is_torch(value) or _is_array(value)) or (most_bytes is not None and value.nbytes > most_bytes):
        return value
    return value.clone() if is_torch(value) else value.copy(order="K")


def same(a: Any, b: Any) -> bool:
    """Whether the arrays in a value and in its copy still agree."""
    if type(a) is dict:
        return same(list(a.values()), list(b.values()))
    if type(a) is list or isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a is b or bool(((a == b) | ((a != a) & (b != b))).all())


def poison(value: Any) -> None:
    """Fills arrays with values that no check accepts by chance."""
    for array in value if isinstance(value, tuple | list) else [value]:
        kind = array.dtype.kind
        array.fill(np.nan if kind in "fc" else True if kind == "b" else np.iinfo(array.dtype).max - 2)


@contextlib.contextmanager
def inputs_unchanged(inputs: Mapping[str, Any]) -> Iterator[None]:
    """Puts back any of these arrays that the block changes, which would spoil later rows, and then objects to it."""
    wrong = None
    copies = {name: value.copy() for name, value in inputs.items() if _is_writable(value)}
    try:
        yield
    except Wrong as error:
        wrong = error
    finally:
        changed = [name for name, copy in copies.items() if not same(inputs[name], copy)]
        for name in changed:
            inputs[name][...] = copies[name]
    if changed:
        raise Wrong(f"changed its inputs: {', '.join(changed)}")
    if wrong:
        raise wrong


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
