"""Makes CuPy work for a PyTorch caller: on PyTorch's stream, and in memory from PyTorch's allocator.

`record_stream`, `empty_cache` and CUDA graphs then treat our results and scratch as they treat any tensor.
"""

import sys
from functools import cache
from types import SimpleNamespace
from typing import Any

from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.lazy import cp
from warpbook.runtime.leftovers import LARGE_BYTES, Leftovers

_requests: set[tuple[int, int]] = set()  # the stream and size of recent large ones
MAX_REQUESTS = 4096


def idle_bytes() -> int:
    """What PyTorch has cached on CuPy's current GPU, which need not be its own."""
    cuda, gpu = sys.modules["torch"].cuda, cp.cuda.runtime.getDevice()
    return int(cuda.memory_reserved(gpu) - cuda.memory_allocated(gpu))


leftovers = Leftovers(idle_bytes, release=lambda: sys.modules["torch"].cuda.empty_cache())


def current_stream(gpu: int) -> Any:
    """PyTorch's current stream on that GPU, as a CuPy stream."""
    return _as_cupy_stream(raw_stream(gpu))


def raw_stream(gpu: int) -> int:
    """As Triton asks for it: `torch.cuda.current_stream` takes several microseconds."""
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu)  # type: ignore[no-any-return]


def allocate(nbytes: int) -> Any:
    """A CuPy allocator, for the current GPU."""
    torch, gpu = sys.modules["torch"], cp.cuda.runtime.getDevice()
    # PyTorch is slow to say how much it holds, so it is asked only about a request that it may not have met yet.
    is_new = nbytes >= LARGE_BYTES and (request := (raw_stream(gpu), nbytes)) not in _requests
    before = torch.cuda.memory_reserved(gpu) if is_new else 0
    tensor = new_tensor((nbytes,), torch.uint8, gpu)
    if is_new:
        if len(_requests) >= MAX_REQUESTS:
            _requests.clear()
        _requests.add(request)
        leftovers.note(request[0], torch.cuda.memory_reserved(gpu) - before)
    memory = _tensor_memory()(tensor.data_ptr(), nbytes, tensor, gpu)
    memory.tensor = tensor
    return cp.cuda.MemoryPointer(memory, 0)


def new_tensor(shape: tuple[int, ...], dtype: Any, gpu: int) -> Any:
    torch = sys.modules["torch"]
    try:
        return torch.empty(shape, dtype=dtype, device=gpu)
    except torch.cuda.OutOfMemoryError as error:
        if (pool := cp.get_default_memory_pool()).free_bytes():
            idle = pool.free_bytes()
            pool.free_all_blocks()
            if pool.free_bytes() < idle:
                return new_tensor(shape, dtype, gpu)
        needed = torch.Size(shape).numel() * dtype.itemsize
        raise _out_of_memory()(f"the GPU has no room for {needed:,} bytes. {error}") from None


def as_tensor(array: Array) -> Any:
    """A tensor over the same memory, which it owns outright if `allocate` gave that."""
    torch = sys.modules["torch"]
    if not is_cupy(array):
        return torch.from_numpy(array)
    if not isinstance(memory := array.data.mem, _tensor_memory()):
        return torch.from_dlpack(array)
    size, block = array.itemsize, memory.tensor
    tensor = block.new_empty(0, dtype=getattr(torch, array.dtype.name))
    strides = [stride // size for stride in array.strides]
    return tensor.set_(block.untyped_storage(), (array.data.ptr - memory.ptr) // size, array.shape, strides)


@cache
def _tensor_memory() -> Any:
    """CuPy's own class does not tell whose the memory is."""
    return type("TensorMemory", (cp.cuda.UnownedMemory,), {})


@cache
def _out_of_memory() -> type[MemoryError]:
    """Callers may catch either our kind of error or PyTorch's."""
    return type("OutOfMemoryError", (MemoryError, sys.modules["torch"].cuda.OutOfMemoryError), {})


@cache  # PyTorch has a fixed set of streams, and never destroys one
def _as_cupy_stream(handle: int) -> Any:
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))  # the CUDA stream protocol, which older PyTorch lacks
    return cp.cuda.Stream.from_external(stream) if handle else cp.cuda.Stream.null
