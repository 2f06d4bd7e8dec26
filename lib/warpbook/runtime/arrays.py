"""Turns what callers pass (NumPy, CuPy, PyTorch, lists) into NumPy or CuPy arrays, without copying."""

import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array; CuPy is optional, so it cannot be named here
ArrayLike: TypeAlias = Any  # an Array, a PyTorch tensor, or numbers in nested lists


def is_cupy(value: object) -> bool:
    # An object cannot be an array of a library that nobody has imported.
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_bfloat16(value: ArrayLike) -> bool:
    return is_torch(value) and value.dtype == sys.modules["torch"].bfloat16


def array_module(array: Array) -> Any:
    """`numpy` or `cupy`, whichever the array belongs to."""
    return sys.modules["cupy"] if is_cupy(array) else np


def gpu_of(value: ArrayLike) -> int | None:
    """The number of the GPU that holds `value`, or None if it is on the host."""
    index: int | None = None
    if is_cupy(value):
        index = value.data.device_id
    elif is_torch(value) and value.is_cuda:
        index = value.device.index
    return index


def as_array(value: ArrayLike, name: str, *, bfloat16_bits: bool = False) -> Array:
    """`value` as an array of numbers where it lies, in native byte order and with its strides kept.

    Neither NumPy nor CuPy has bfloat16: it is widened to float32 or, with `bfloat16_bits`, viewed as uint16.
    """
    if is_torch(value):
        if is_bfloat16(value):
            value = value.detach().view(sys.modules["torch"].uint16) if bfloat16_bits else value.detach().float()
        value = _view_of_tensor(value.resolve_conj().resolve_neg(), name)
    if is_cupy(value):
        if value.data.ptr % value.itemsize:  # a GPU cannot load a value that straddles its own alignment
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
        if array.data.ptr % array.itemsize:
            raise ValueError(f"{name} starts in the middle of a {array.dtype} value; it must be aligned to one")
    elif not isinstance(array, np.ndarray):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a NumPy, CuPy or PyTorch array")
    elif not array.flags.writeable:
        raise ValueError(f"{name} is read-only; it must be writable")
    strides = array.strides
    if 0 in strides and array.size and any(array.shape[axis] > 1 for axis, step in enumerate(strides) if step == 0):
        raise ValueError(f"{name} is broadcast; each of its elements must have its own memory")
    return array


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
