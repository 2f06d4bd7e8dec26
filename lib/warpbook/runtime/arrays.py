"""Turns what callers pass (NumPy, CuPy, PyTorch, lists) into NumPy or CuPy arrays, without copying."""

import math
import sys
from functools import cache
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array; CuPy is optional, so it cannot be named here
ArrayLike: TypeAlias = Any  # an Array, a PyTorch tensor, or numbers in nested lists


@cache
def _library_of(kind: type) -> str | None:
    """Cached, because a call that takes microseconds asks many times. Imports nothing: the caller already has."""
    for library, name in (("cupy", "ndarray"), ("torch", "Tensor")):
        if issubclass(kind, getattr(sys.modules.get(library), name, ())):
            return library
    return None


def is_cupy(value: ArrayLike) -> bool:
    return _library_of(value.__class__) == "cupy"


def is_torch(value: ArrayLike) -> bool:
    return _library_of(value.__class__) == "torch"


def is_bfloat16(value: ArrayLike) -> bool:
    return is_torch(value) and value.dtype == sys.modules["torch"].bfloat16


def array_module(array: Array) -> Any:
    """`numpy` or `cupy`, whichever the array belongs to."""
    return sys.modules["cupy"] if is_cupy(array) else np


def to_host(array: Array) -> Array:
    """A NumPy array as it is, or a copy of a CuPy array."""
    return array.get() if is_cupy(array) else array


def address(array: Array) -> int:
    """Where its first element lies. The host and the GPUs share one address space."""
    return int(array.data.ptr if is_cupy(array) else array.ctypes.data)


def gpu_of(value: ArrayLike) -> int | None:
    """The number of the GPU that holds `value`, or None if it is on the host."""
    library = _library_of(value.__class__)
    if library == "cupy":
        return int(value.data.device_id)
    return value.device.index if library == "torch" and value.is_cuda else None


def as_array(value: ArrayLike, name: str, *, bfloat16_bits: bool = False) -> Array:
    """`value` as an array of numbers where it lies, in native byte order and with its strides kept.

    Neither NumPy nor CuPy has bfloat16: it is widened to float32 or, with `bfloat16_bits`, viewed as uint16.
    """
    if is_torch(value):
        if is_bfloat16(value):
            value = value.detach().view(sys.modules["torch"].uint16) if bfloat16_bits else value.detach().float()
        value = _view_of_tensor(value.resolve_conj().resolve_neg(), name)
    if is_cupy(value):
        if _is_misaligned(value):
            return value[..., None].view(np.uint8).copy().view(value.dtype)[..., 0]
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} holds {array.dtype} ({type(value).__name__}); it must be an array of numbers")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_output(value: ArrayLike, name: str) -> Array:
    """A view through which `value` can be written in place."""
    array = _view_of_tensor(value, name) if is_torch(value) else value
    if is_cupy(array):
        if _is_misaligned(array):
            raise ValueError(f"{name}'s address and strides must be multiples of its {array.itemsize}-byte values")
    elif not isinstance(array, np.ndarray):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a NumPy, CuPy or PyTorch array")
    elif not array.flags.writeable:
        raise ValueError(f"{name} is read-only; it must be writable")
    strides = array.strides
    if 0 in strides and array.size and any(array.shape[axis] > 1 for axis, step in enumerate(strides) if step == 0):
        raise ValueError(f"{name} is broadcast; each of its elements must have its own memory")
    return array


def _is_misaligned(array: Array) -> bool:
    """A GPU cannot load a value that straddles its own alignment."""
    return bool(math.gcd(array.data.ptr, *array.strides) % array.itemsize and array.size)


def _view_of_tensor(tensor: Any, name: str) -> Array:
    try:
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        if not tensor.is_cuda:
            return tensor.detach().numpy()
    except TypeError:
        raise TypeError(f"{name} is a {tensor.dtype} tensor on {tensor.device}, which NumPy cannot view") from None
    import cupy as cp

    # By address rather than through DLPack, which is slower and may make one stream wait for another.
    storage = tensor.untyped_storage()
    memory = cp.cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), tensor, tensor.device.index)
    start = cp.cuda.MemoryPointer(memory, tensor.storage_offset() * dtype.itemsize if tensor.numel() else 0)
    return cp.ndarray(tuple(tensor.shape), dtype, start, tuple(step * dtype.itemsize for step in tensor.stride()))
