"""`accelerate`: stands in for PyTorch's own CUDA kernels of `mm`, `addmm`, `bmm` and `baddbmm`.

Every product of a model ends in one of those, whether it began as `@`, `linear` or `einsum`, in the backward pass or in
another thread. They lie below autograd and autocast, so neither needs to know.
"""

import math
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ContextDecorator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from warpbook.ops.gemm import gemm, microseconds_saved
from warpbook.runtime.devices import choose_card, gpu_problem
from warpbook.runtime.forks import released_at_fork

DISPATCH_KEY = "CUDA"
TYPES = {torch.float32: "float32", torch.complex64: "complex64"}
# Each operator, and how many axes its operands have. Inductor calls the `out` forms.
OPERATORS = {
    f"{name}{form}": rank
    for name, rank in {"mm": 2, "addmm": 2, "bmm": 3, "baddbmm": 3}.items()
    for form in ("", ".out", "_")
    if form != "_" or "add" in name
}
# Our call takes the host about this much longer than PyTorch's. A model that is bound by the host must not lose by it.
LEAST_SAVING_US = 25
LEAST_MULTIPLICATIONS = 1 << 24  # fewer take less than that on any card, and are not worth estimating

Shape = tuple[int, ...]


@dataclass
class Tally:
    """How many products went to `gemm` since it was switched on, and how many were left to PyTorch."""

    taken: int = 0
    left: int = 0


class _Switch:
    """PyTorch's table of kernels is one for the whole process, and so is this.

    PyTorch reads that table without a lock, so taking a kernel out can crash a thread that is calling it. While other
    threads exist, our stand-ins therefore stay in the table, and hand every product on.

    Putting them in frees nothing. An entry's functor and boxed function are written first, and its unboxed function is
    cleared last. A product tests that last word, and so runs either the new pair or the old function, which ignores the
    functor.
    """

    def __init__(self) -> None:
        self.lock = released_at_fork(threading.RLock())
        self.enabled, self.blocks = False, 0  # by `enable`, and how many `accelerate` blocks are open
        self.on, self.tally = False, Tally()
        self.library: Any = None
        self.stand_ins: list[Any] = []  # kept beyond their removal, for PyTorch's own threads, which Python cannot list

    def change(self, enabled: bool | None = None, blocks: int = 0) -> Tally:
        with self.lock:
            enabled, blocks = self.enabled if enabled is None else enabled, self.blocks + blocks
            wanted = enabled or blocks > 0
            if wanted and self.library is None and _has_gpu():  # first, so that an error leaves no block open
                self.library = _replace_kernels()
                self.stand_ins = [torch.library.get_kernel(f"aten::{name}", DISPATCH_KEY) for name in OPERATORS]
            if wanted and not self.on:
                self.tally = Tally()
            self.enabled, self.blocks, self.on = enabled, blocks, wanted
            if not wanted and self.library is not None and _is_only_thread():
                self.library._destroy()
                self.library = None
            return self.tally


def _is_only_thread() -> bool:
    """During a backward pass, autograd's threads are at work too."""
    return len(sys._current_frames()) == 1 and torch._C._current_graph_task_id() == -1


def _hide_from_compiler(function: Callable[..., Any]) -> None:
    """As `torch.compiler.disable`, which would add microseconds to each product, and seconds to the import."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


_switch = _Switch()
_hide_from_compiler(_Switch.change)


def enable() -> Tally:
    """From now on, in every thread, float32 and complex64 products on a GPU go to `warpbook.gemm` if that is faster.

    Other types, TF32 and small products stay with PyTorch, and without a GPU nothing changes. Returns a tally whose
    `taken` and `left` count the products that went each way.

    >>> import warpbook.torch as wbt
    >>> tally = wbt.enable()
    >>> wbt.disable()
    >>> tally.taken
    0
    """
    return _switch.change(enabled=True)


def disable() -> None:
    """Undoes `enable`. Products stay with PyTorch once no `accelerate` block is open either.

    >>> import warpbook.torch as wbt
    >>> wbt.disable()
    """
    _switch.change(enabled=False)


class _Block(ContextDecorator):
    """A class, since PyTorch 2.9 cannot break a compiled graph at a generator's `@contextmanager`."""

    def __enter__(self) -> Tally:
        return _switch.change(blocks=1)

    def __exit__(self, *error: object) -> None:
        _switch.change(blocks=-1)


def accelerate() -> _Block:
    """`enable` for a block, or as a decorator. Gives the tally. Keep `backward()` inside it too.

    >>> import torch, warpbook.torch as wbt
    >>> model = torch.nn.Linear(4, 4)
    >>> with wbt.accelerate() as tally:
    ...     model(torch.ones(2, 4)).sum().backward()
    >>> tally.taken  # this model is too small, and not on a GPU
    0
    """
    return _Block()


def _has_gpu() -> bool:
    if torch.cuda.is_available() and (problem := gpu_problem()):
        warnings.warn(f"PyTorch keeps its products, because warpbook cannot use the GPU. {problem}", stacklevel=4)
    return bool(torch.cuda.is_available()) and not gpu_problem()


def _replace_kernels() -> Any:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, rank in OPERATORS.items():
            library.impl(name, _stand_in(name, rank), DISPATCH_KEY, with_keyset=True)
    return library


def _stand_in(name: str, rank: int) -> Callable[..., Tensor]:
    original, in_place = torch.library.get_kernel(f"aten::{name}", DISPATCH_KEY).call_boxed, name.endswith("_")

    def kernel(keys: Any, *operands: Tensor, **options: Any) -> Tensor:
        """A small model runs this for every product and gains nothing, so the way out comes first and is short."""
        if not _switch.on:
            return original(keys, *operands, **options)
        a, b, tally = operands[-2], operands[-1], _switch.tally
        if (dtype := TYPES.get(a.dtype)) and _pays(
            a.shape, a.stride(), b.shape, b.stride(), a.get_device(), rank, dtype
        ):
            result = _multiply(operands, in_place, **options)
            if result is not None:
                tally.taken += 1
                return result
        tally.left += 1
        return original(keys, *operands, **options)

    _hide_from_compiler(kernel)
    return kernel


@lru_cache(maxsize=4096)
def _pays(a_shape: Shape, a_strides: Shape, b_shape: Shape, b_strides: Shape, gpu: int, rank: int, dtype: str) -> bool:
    if not _is_well_formed(a_shape, b_shape, rank) or math.prod(a_shape) * b_shape[-1] < LEAST_MULTIPLICATIONS:
        return False
    card = choose_card(None, gpu)
    return (
        card is not None and microseconds_saved(card, a_shape, a_strides, b_shape, b_strides, dtype) > LEAST_SAVING_US
    )


def _is_well_formed(a_shape: Shape, b_shape: Shape, rank: int) -> bool:
    """`gemm` would broadcast what these operators refuse."""
    return len(a_shape) == len(b_shape) == rank and a_shape[:-2] == b_shape[:-2] and a_shape[-1] == b_shape[-2]


def _multiply(
    operands: tuple[Tensor, ...], in_place: bool, beta: Any = 1, alpha: Any = 1, out: Tensor | None = None
) -> Tensor | None:
    """beta addend + alpha a b. None leaves the product to PyTorch, which then also reports what is wrong with it."""
    a = operands[-2]
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return None
    if any(x.dtype is not a.dtype or x.device != a.device for x in (*operands, a if out is None else out)):
        return None
    *addends, a, b = (x.detach() if x.requires_grad else x for x in operands)
    if out is not None and out.shape != (*a.shape[:-1], b.shape[-1]):  # PyTorch resizes it
        return None
    try:
        if a.is_conj() or b.is_conj():  # as in every complex backward pass; `gemm` would copy them too, but more slowly
            a, b = a.resolve_conj(), b.resolve_conj()
        if in_place or (addends and out is not None and out.is_set_to(addends[0])):
            gemm(a, b, addends[0], alpha=alpha, beta=beta, route="steady")
            return operands[0] if in_place else out
        bias = None if not (addends and beta) else addends[0] if beta == 1 else beta * addends[0]
        return gemm(a, b, out, alpha=alpha, bias=bias, route="steady")
    except (ValueError, TypeError, MemoryError, torch.OutOfMemoryError):
        # Such as operands that overlap `out`, or no room for scratch that cuBLAS does not need. Nothing is written yet.
        return None
