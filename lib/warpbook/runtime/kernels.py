"""Loads a kernel on first use and launches it on the current stream."""

import os
import struct
import threading
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime import compiler
from warpbook.runtime.devices import Card
from warpbook.runtime.lazy import cp
from warpbook.runtime.structs import Struct

WARP = 32
TILE_ROWS, TILE_K, TILE_BYTES = 128, 64, 16384  # as in cuda/tiles.cuh

_C_TYPES = {"f2": "__half", "f4": "float", "f8": "double", "c8": "float2", "c16": "double2", "b1": "bool"}
_NUMBER_CODES = {int: "q", float: "d", bool: "?"}
MAX_ARGUMENT_BYTES = 4096

_compilers = ThreadPoolExecutor(os.cpu_count(), "warpbook-compile")  # NVRTC releases the GIL


class _Arguments(threading.local):
    """Each thread's buffer for a launch's arguments, and the list by which cuLaunchKernel finds them."""

    @cached_property
    def parts(self) -> tuple[int, Any, memoryview]:
        cp.cuda.runtime.setDevice(cp.cuda.runtime.getDevice())  # the driver does not give a new thread a context
        words = array("Q", bytes(48 + MAX_ARGUMENT_BYTES))
        at = words.buffer_info()[0]
        words[:5] = array("Q", (1, at + 48, 2, at + 40, 0))  # the `extra` list: the buffer, its size, and the end
        return at, words, memoryview(words).cast("B")[48:]


class Kernel:
    """Arguments reach the kernel as: array → pointer, int → i64, float → double, bool → bool, None → null pointer,
    and a NumPy scalar, a `Struct` or its bytes by value. The block size defaults to the kernel's __launch_bounds__."""

    def __init__(self, card: Card, source: Path, name: str) -> None:
        self.name, driver = name, cp.cuda.driver
        self._launch = driver.launchKernel
        self._arguments = _Arguments()
        cubin, symbol = _binary(card, source, name).result()
        self._module = cp.cuda.Module()
        self._module.load(cubin)
        self._function = self._module.get_function(symbol)
        handle = self._handle = self._function.ptr
        self.threads: int = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle)
        static_shared = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
        self.max_shared: int = card.max_shared - static_shared  # the most that `shared=` may be
        driver.funcSetAttribute(handle, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.max_shared)

    def start_early(self) -> None:
        """Lets its blocks start while the launch before it ends, which hides the gap between the two."""
        from cuda.bindings import driver

        function = driver.CUfunction(self._handle)

        def launch(*given: int) -> None:
            """Takes the arguments of CuPy's `launchKernel`, which cannot ask for this."""
            (status,) = driver.cuLaunchKernelEx(_early_launch(*given[1:9]), function, 0, given[10])
            if status:
                raise cp.cuda.driver.CUDADriverError(int(status))

        self._launch = launch

    def __call__(self, grid: int | tuple[int, int], *arguments: object, shared: int = 0, threads: int = 0) -> None:
        across, down = grid if isinstance(grid, tuple) else (grid, 1)
        self.enqueue(cp.cuda.get_current_stream().ptr, across, lay_out(arguments), shared, threads, down)

    def enqueue(
        self, stream: int, blocks: int, arguments: bytes, shared: int = 0, threads: int = 0, grid_rows: int = 1
    ) -> None:
        """Launches with arguments that are already laid out, in half the host time that CuPy's own launch takes."""
        at, words, buffer = self._arguments.parts
        words[5] = count = len(arguments)
        buffer[:count] = arguments
        self._launch(self._handle, blocks, grid_rows, 1, threads or self.threads, 1, 1, shared, stream, 0, at)


def lay_out(arguments: tuple[object, ...]) -> bytes:
    """A launch's arguments as the kernel reads them."""
    laid_out = b""
    for argument in arguments:
        own, alignment = _as_bytes(argument)
        laid_out += bytes(-len(laid_out) % alignment) + own
    return laid_out


def _as_bytes(argument: Any) -> tuple[bytes, int]:
    """The argument's bytes and alignment."""
    if isinstance(argument, Struct):
        return bytes(argument), argument.c_alignment
    if isinstance(argument, bytes):
        return argument, 8
    if isinstance(argument, np.generic):
        return argument.tobytes(), argument.dtype.alignment
    if code := _NUMBER_CODES.get(type(argument)):
        return struct.pack(code, argument), struct.calcsize(code)
    return struct.pack("P", 0 if argument is None else argument.data.ptr), 8


@lru_cache(maxsize=4096)
def _early_launch(*launch: int) -> Any:
    """Takes the grid, the block, the shared bytes and the stream."""
    from cuda.bindings import driver

    early, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX, config.blockDimY, config.blockDimZ = launch[:6]
    config.sharedMemBytes, config.hStream = launch[6], driver.CUstream(launch[7])
    config.attrs, config.numAttrs = [early], 1
    return config


@cache
def early_kernel(card: Card, source: Path, name: str) -> Kernel:
    """As `kernel`, for one that begins with `await_earlier_launches`. On Hopper it starts early."""
    found = kernel(card, source, name)
    if card.arch == 90:
        found.start_early()
    return found


@cache
def kernel(card: Card, source: Path, name: str) -> Kernel:
    """The kernel `name`, such as "scan<float, 4>", of the .cu file `source`. Call it with `card` current."""
    return Kernel(card, source, name)


def compile_ahead(card: Card, *wanted: tuple[Path, str]) -> None:
    """Starts on kernels that a call will soon ask for, so that they compile side by side and not one after another."""
    for source, name in wanted:
        _binary(card, source, name)


@cache
def _binary(card: Card, source: Path, name: str) -> Future[tuple[bytes, str]]:
    return _compilers.submit(compiler.cached_kernel, card, source, name)


def launch(card: Card, source: Path, name: str, threads: int, *arguments: object) -> None:
    """Launches as many blocks as hold `threads` threads."""
    function = kernel(card, source, name)
    function.enqueue(cp.cuda.get_current_stream().ptr, -(-threads // function.threads), lay_out(arguments))


def c_type(dtype: DTypeLike) -> str:
    """The name of a NumPy type in our kernels, for use as a template argument."""
    dtype = np.dtype(dtype)
    return _C_TYPES.get(f"{dtype.kind}{dtype.itemsize}", f"{dtype.kind}{8 * dtype.itemsize}")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return count + -count % size
