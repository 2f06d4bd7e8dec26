"""Which device a call runs on, and what a launch plan needs to know about it."""

import os
import re
import shutil
import warnings
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module

from warpbook.runtime.cards import GENERATIONS, Generation, Rates, rates_of
from warpbook.runtime.lazy import cp

OLDEST_CAPABILITY = min(GENERATIONS)
NO_GPU = "CUDA finds no GPU"
FORKED = (
    "this process was forked after its parent started CUDA, and so cannot use a GPU; "
    "start it with multiprocessing's 'spawn' or 'forkserver', or work on the CPU"
)
INITIALIZATION_ERROR = 3  # cudaErrorInitializationError

_is_forked = False


@dataclass(frozen=True, eq=False)
class Card:
    """A GPU. There is one object per card and WARPBOOK_ARCH, so it is a cheap cache key."""

    index: int
    name: str
    capability: int  # what the hardware is: 75, 86, 90, 120…
    arch: int  # which instructions our kernels use on it; see Generation
    sm_count: int
    max_shared: int  # bytes of shared memory that one block may use
    l2_bytes: int
    memory_bytes: int
    shares_host_memory: bool = False  # as a GB10 or a Jetson does

    @property
    def generation(self) -> Generation:
        return GENERATIONS[self.arch]

    @cached_property
    def rates(self) -> Rates:
        return rates_of(self.capability, self.name)

    @cached_property
    def has_fast_float64(self) -> bool:
        """Whether it has half its float32 rate, rather than 1/32 or less."""
        return self.rates.float64 >= self.rates.float32 / 4


@cache
def gpu_problem() -> str | None:
    """Why no GPU can be used, or None if one can."""
    from multiprocessing import parent_process

    from warpbook.runtime import install  # here, since these would slow `import warpbook` by a tenth

    try:
        version = import_module("cupy").__version__
    except ImportError:
        return f"CuPy cannot be imported: {install.hint()}"
    if problem := install.outdated(version):
        return problem
    try:
        if count := cp.cuda.runtime.getDeviceCount():
            cp.cuda.runtime.getDevice()  # a forked child may remember the count, but this goes to the driver
    except RuntimeError as error:
        if getattr(error, "status", None) == INITIALIZATION_ERROR and (_is_forked or parent_process()):
            return FORKED
        return f"CUDA finds no GPU ({error}): check the NVIDIA driver, and {install.hint()}"
    if count and (mismatch := install.mismatch()):
        warnings.warn(mismatch, stacklevel=5)
    return None if count else NO_GPU


def choose_card(device: str | None, input_gpu: int | None = None) -> Card | None:
    """The card that `device` names, or None for the CPU. `input_gpu` is where the call's GPU input lies, if any."""
    index = input_gpu
    if device is not None or input_gpu is None:
        origin = "device" if device is not None else "WARPBOOK_DEVICE"
        name = str(device) if device is not None else os.environ.get(origin)
        if name == "cpu":
            return None
        if device is None and not name:
            if gpu_problem():
                _warn_of_unused_gpu()
                return None
        elif not (match := re.fullmatch(r"cuda(?::([0-9]+))?", name or "")):
            raise ValueError(f"{origin} is {name!r}; it must be 'cpu', 'cuda' or 'cuda:N'")
        elif problem := gpu_problem():
            raise ValueError(f"{origin} is {name!r}, but {problem}")
        elif match[1]:
            index = int(match[1])
    if index is None:
        index = cp.cuda.runtime.getDevice()
    return _describe(index, held_arch())


def require_cuda(card: Card) -> None:
    """A forked child inherits indexes and plans whose card it cannot reach."""
    if _is_forked and gpu_problem() == FORKED:
        raise ValueError(f"this object lies on cuda:{card.index}, but {FORKED}")


class OnGpu:
    """Makes a GPU current for a `with` block.

    CuPy's `Device` would go back with `cudaSetDevice`, which makes a context of several hundred megabytes on a GPU
    that has none. In a job with a process for each GPU, every process would leave one on GPU 0.
    """

    __slots__ = ("_gpu", "_previous")

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu

    def __enter__(self) -> None:
        self._previous = cp.cuda.runtime.getDevice()
        if self._previous != self._gpu:
            cp.cuda.runtime.setDevice(self._gpu)

    def __exit__(self, *exception: object) -> None:
        if self._previous == self._gpu:
            return
        driver = import_module("cuda.bindings.driver")
        _, _, has_context = driver.cuDevicePrimaryCtxGetState(self._previous)
        if has_context:
            cp.cuda.runtime.setDevice(self._previous)
        else:
            driver.cuCtxSetCurrent(0)  # as the thread was


def held_arch() -> str | None:
    """The generation to which newer cards are held, for testing."""
    return os.environ.get("WARPBOOK_ARCH")


@cache
def _warn_of_unused_gpu() -> None:
    """Warns of a broken installation, but not of a GPU that the user has hidden from CUDA or left with a parent."""
    if shutil.which("nvidia-smi") and (problem := gpu_problem()) not in (NO_GPU, FORKED):
        warnings.warn(f"This machine has an NVIDIA driver, but warpbook runs on the CPU. {problem}", stacklevel=5)


@cache
def _describe(index: int, held: str | None) -> Card:
    if problem := gpu_problem():
        raise ValueError(f"an input is on a GPU, but {problem}")
    if index >= (count := cp.cuda.runtime.getDeviceCount()):
        raise ValueError(f"device is 'cuda:{index}', but the GPUs here are numbered 0 to {count - 1}")
    properties = cp.cuda.runtime.getDeviceProperties(index)
    name, capability = properties["name"].decode(), 10 * properties["major"] + properties["minor"]
    if capability < OLDEST_CAPABILITY:
        raise ValueError(f"{name} is sm_{capability}, and warpbook needs sm_{OLDEST_CAPABILITY}; use device='cpu'")
    arch = 90 if capability == 90 else 80 if capability >= 80 else 75
    max_shared = properties["sharedMemPerBlockOptin"]
    if held:
        if held not in ("75", "80", "86"):
            raise ValueError(f"WARPBOOK_ARCH is {held!r}; it must be 75, 80 or 86, or not set")
        older = GENERATIONS[int(held)]
        arch, max_shared = min(arch, older.arch), min(max_shared, older.max_shared)
    return Card(
        index=index,
        name=name,
        capability=capability,
        arch=arch,
        sm_count=properties["multiProcessorCount"],
        max_shared=max_shared,
        l2_bytes=properties["l2CacheSize"],
        memory_bytes=properties["totalGlobalMem"],
        shares_host_memory=bool(properties["integrated"]),
    )


def _forget_gpus() -> None:
    """CUDA does not survive a fork, whichever library started it. So a child asks it again."""
    global _is_forked
    _is_forked = True
    gpu_problem.cache_clear()
    _describe.cache_clear()


os.register_at_fork(after_in_child=_forget_gpus)
