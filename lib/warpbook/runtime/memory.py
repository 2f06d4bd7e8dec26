"""How much memory a call may use. Running out on the GPU raises CuPy's MemoryError, which states the size."""

import math
import sys
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime.checks import whole_number
from warpbook.runtime.devices import Card

DEFAULT_SCRATCH_BYTES = 1_000_000_000
POOL_ROUNDING = 512  # the most that CuPy's pool adds to an array


def scratch_budget(card: Card | None, max_memory: int | None) -> int:
    """Bytes of scratch for one call: `max_memory`, or by default 1 GB and at most half of what the card has free."""
    if max_memory is not None:
        return whole_number(max_memory, "max_memory", at_least=1)
    if card is None:
        return DEFAULT_SCRATCH_BYTES
    cp = sys.modules["cupy"]
    free = int(cp.get_default_memory_pool().free_bytes())
    if free < 2 * DEFAULT_SCRATCH_BYTES:  # asking the driver is slow, so only when the pool cannot tell
        free += cp.cuda.runtime.memGetInfo()[0]
    return min(DEFAULT_SCRATCH_BYTES, free // 2)


def refuse_capture(what: str) -> None:
    """A CUDA graph would keep the address of scratch memory that is reused once the call returns."""
    stream = sys.modules["cupy"].cuda.get_current_stream()
    if stream.ptr and stream.is_capturing():
        raise ValueError(f"{what} needs scratch memory or waits for the host, so a CUDA graph cannot capture it")


def require_host_memory(shape: tuple[int, ...], dtype: DTypeLike, what: str) -> None:
    """Linux grants more memory than it has and kills the process that then uses it, so refuse first."""
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    if needed > DEFAULT_SCRATCH_BYTES and needed > _host_bytes():
        raise MemoryError(f"{what} needs {needed:,} bytes for shape {shape}; this machine has {_host_bytes():,}")


@cache
def _host_bytes() -> int:
    import psutil

    return psutil.virtual_memory().total + psutil.swap_memory().total
