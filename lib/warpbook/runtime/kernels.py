"""Loads a kernel on first use and launches it on the current stream."""

import struct
import threading
from array import array
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime import compiler
from warpbook.runtime.devices import Card

TILE_ROWS, TILE_K, TILE_BYTES = 128, 64, 16384  # as in cuda/tiles.cuh

_C_TYPES = {"f2": "__half", "f4": "float", "f8": "double", "c8": "float2", "c16": "double2", "b1": "bool"}
# cuLaunchKernel's `extra`: tag 1 and the arguments' address, tag 2 and their size's address, and 0. Then that size.
_EXTRA = struct.Struct("6Q")
_thread = threading.local()


class Kernel:
    """Arguments reach the kernel as: array → pointer, int → i64, float → double, bool → bool, None → null pointer,
    and a NumPy scalar or record by value. The block size defaults to the kernel's __launch_bounds__."""

    def __init__(self, card: Card, source: Path, name: str) -> None:
        import cupy as cp

        self.name, self._cuda, driver = name, cp.cuda, cp.cuda.driver
        cubin, symbol = compiler.cached_kernel(card, source, name)
        self._module = cp.cuda.Module()
        self._module.load(cubin)
        self._function = self._module.get_function(symbol)
        handle = self._handle = self._function.ptr
        self.threads: int = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle)
        static_shared = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
        self.max_shared: int = card.max_shared - static_shared  # the most that `shared=` may be
        driver.funcSetAttribute(handle, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.max_shared)

    def __call__(self, grid: int | tuple[int, ...], *arguments: object, shared: int = 0, threads: int = 0) -> None:
        self._function(grid if isinstance(grid, tuple) else (grid,), (threads or self.threads,), arguments, shared)

    def with_bytes(self, blocks: int, arguments: bytes, shared: int = 0) -> None:
        """Launches with arguments that are already laid out, in half the host time that CuPy takes to do so."""
        cuda = self._cuda
        if not hasattr(_thread, "has_context"):  # the driver does not give a new thread one
            cuda.runtime.setDevice(cuda.runtime.getDevice())
            _thread.has_context = True
        extra = array("B", bytes(_EXTRA.size) + arguments)
        at = extra.buffer_info()[0]
        _EXTRA.pack_into(extra, 0, 1, at + _EXTRA.size, 2, at + _EXTRA.size - 8, 0, len(arguments))
        cuda.driver.launchKernel(
            self._handle, blocks, 1, 1, self.threads, 1, 1, shared, cuda.get_current_stream().ptr, 0, at
        )


@cache
def kernel(card: Card, source: Path, name: str) -> Kernel:
    """The kernel `name`, such as "scan<float, 4>", of the .cu file `source`. Call it with `card` current."""
    return Kernel(card, source, name)


def c_type(dtype: DTypeLike) -> str:
    """The name of a NumPy type in our kernels, for use as a template argument."""
    dtype = np.dtype(dtype)
    return _C_TYPES.get(f"{dtype.kind}{dtype.itemsize}", f"{dtype.kind}{8 * dtype.itemsize}")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
