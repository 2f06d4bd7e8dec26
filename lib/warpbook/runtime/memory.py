"""How much memory a call may use. Running out on the GPU raises a MemoryError that states the size."""

import math
import sys
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime import tensors
from warpbook.runtime.checks import whole_number
from warpbook.runtime.devices import Card, choose_card
from warpbook.runtime.lazy import cp

DEFAULT_SCRATCH_BYTES = 1_000_000_000
POOL_ROUNDING = 512  # the most that a pool adds to an array


def scratch_budget(card: Card | None, max_memory: int | None) -> int:
    """Bytes of scratch for one call: `max_memory`, or by default 1 GB and at most half of what the card has free."""
    if max_memory is not None:
        return whole_number(max_memory, "max_memory", at_least=1)
    if card is None:
        return DEFAULT_SCRATCH_BYTES
    return min(DEFAULT_SCRATCH_BYTES, available_bytes(2 * DEFAULT_SCRATCH_BYTES) // 2)


def available_bytes(enough: int) -> int:
    """What this call could allocate on the current GPU. It looks no further once it has found `enough`."""
    free = int(cp.get_default_memory_pool().free_bytes())
    if free < enough:  # asking the driver is slow, so only when the pool cannot tell
        free = free_gpu_bytes()
    if free < enough and (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        idle = tensors.idle_bytes()
        if uses_torch_memory():
            free += idle
        elif idle > free:  # CuPy cannot allocate what PyTorch has cached
            torch.cuda.empty_cache()
            free = free_gpu_bytes()
    return free


def free_gpu_bytes() -> int:
    """What CuPy could allocate on the current GPU, from its pool and from the driver."""
    card = choose_card(None, cp.cuda.runtime.getDevice())
    if card is not None and card.shares_host_memory:
        import psutil

        # The driver counts the page cache as used, though Linux gives it up on demand.
        unused = psutil.virtual_memory().available
    else:
        unused = cp.cuda.runtime.memGetInfo()[0]
    return int(unused + cp.get_default_memory_pool().free_bytes())


def uses_torch_memory() -> bool:
    """Whether CuPy is allocating for a PyTorch caller."""
    return cp.cuda.get_allocator() is tensors.allocate


class BudgetError(MemoryError):
    """`max_memory` cannot hold the smallest piece of a call."""

    def __str__(self) -> str:
        return "max_memory is {:,} bytes; this call needs at least {:,}".format(*self.args)


def rows_that_fit(card: Card | None, max_memory: int | None, row_bytes: int, fixed_bytes: int = 0) -> int:
    """How many rows a chunk may have. The default budget always allows one; the caller's own may be too small."""
    rows = (scratch_budget(card, max_memory) - fixed_bytes) // max(1, row_bytes)
    if rows < 1 and max_memory is not None:
        raise BudgetError(int(max_memory), fixed_bytes + row_bytes)
    return max(1, rows)


def require_scratch(what: str) -> None:
    """A CUDA graph keeps the address of scratch memory. PyTorch reserves it for the graph; CuPy would reuse it."""
    if not uses_torch_memory():
        refuse_capture(what)


def refuse_capture(what: str) -> None:
    if is_capturing():
        raise ValueError(f"{what} needs scratch memory or waits for the host, so a CUDA graph cannot capture it")


def is_capturing() -> bool:
    """Whether a CUDA graph is capturing the current stream. The default stream never is, and must not be asked."""
    stream = cp.cuda.get_current_stream()
    return bool(stream.ptr and stream.is_capturing())


def require_host_memory(shape: tuple[int, ...], dtype: DTypeLike, what: str) -> None:
    """Linux grants more memory than it has and kills the process that then uses it, so refuse first."""
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    if needed > DEFAULT_SCRATCH_BYTES and needed > _host_bytes():
        raise MemoryError(f"{what} needs {needed:,} bytes for shape {shape}; this machine has {_host_bytes():,}")


@cache
def _host_bytes() -> int:
    import psutil

    return psutil.virtual_memory().total + psutil.swap_memory().total
