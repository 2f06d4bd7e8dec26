"""One interface to CuPy's and PyTorch's GPU arrays, memory and streams, for the shortcuts."""

import sys
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, TypeAlias

from warpbook.runtime import tensors
from warpbook.runtime.arrays import ArrayLike, is_cupy, is_torch
from warpbook.runtime.autograd import is_forward_mode, needs_gradient
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import require_scratch

ALIGNMENT = 32  # bytes: no kernel asks more of an operand's address


class _CuPy:
    def describe(self, operands: Sequence[ArrayLike]) -> tuple[tuple[Hashable, ...], list[int]]:
        """Each operand's layout, which is all that checks and plans may look at, and its address (0 for None)."""
        layouts: list[Hashable] = []
        addresses = []
        for x in operands:
            if x is None:
                layouts.append(None)
                addresses.append(0)
            else:
                memory = x.data
                addresses.append(start := memory.ptr)
                layouts.append((x.shape, x.strides, x.dtype, memory.device_id, start % ALIGNMENT))
        return tuple(layouts), addresses

    def stream(self, gpu: int) -> int:
        return cp.cuda.get_current_stream().ptr  # type: ignore[no-any-return]

    def empty(self, gpu: int, shape: tuple[int, ...], dtype: Any) -> tuple[ArrayLike, int]:
        """A new array on the current GPU, and its address. `dtype` is this library's own."""
        array = cp.ndarray(shape, dtype)
        return array, array.data.ptr

    def scratch(self, gpu: int, nbytes: int) -> tuple[object, int]:
        """Memory and its address. Once dropped, it is reused only by later work on the current stream."""
        require_scratch("this call")
        memory = cp.cuda.alloc(nbytes)
        return memory, memory.ptr

    def mark_changed(self, array: ArrayLike) -> None:
        """CuPy keeps no record of changes."""


class _Torch:
    def __init__(self) -> None:
        torch = sys.modules["torch"]
        self._uint8, self.mark_changed = torch.uint8, torch.autograd.graph.increment_version
        self._is_tracing, self.stream = torch._C._is_tracing, tensors.raw_stream

    def describe(self, operands: Sequence[ArrayLike]) -> tuple[tuple[Hashable, ...], list[int]]:
        layouts: list[Hashable] = []
        addresses, tracing, forward_mode = [], self._is_tracing(), is_forward_mode()
        for x in operands:
            if x is None:
                layouts.append(None)
                addresses.append(0)
            else:
                addresses.append(start := x.data_ptr())
                flags = (forward_mode or x.requires_grad) and needs_gradient(x), tracing, x.is_neg(), x.is_conj()
                layouts.append((x.shape, x.stride(), x.dtype, x.get_device(), start % ALIGNMENT, flags))
        return tuple(layouts), addresses

    def empty(self, gpu: int, shape: tuple[int, ...], dtype: Any) -> tuple[ArrayLike, int]:
        tensor = tensors.new_tensor(shape, dtype, gpu)
        return tensor, tensor.data_ptr()

    def scratch(self, gpu: int, nbytes: int) -> tuple[object, int]:
        return self.empty(gpu, (nbytes,), self._uint8)


Owner: TypeAlias = _CuPy | _Torch
CUPY = _CuPy()
_torch = cache(_Torch)


def owner_of(value: ArrayLike) -> Owner | None:
    """The library that owns `value`, if it is a CuPy array or a tensor on a GPU."""
    if is_cupy(value):
        return CUPY
    return _torch() if is_torch(value) and value.is_cuda else None
