"""Tensors in and tensors out. Inside the layer, a tensor is a NumPy or CuPy array over the same memory."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from warpbook.runtime.arrays import gpu_of, is_cupy, is_torch
from warpbook.runtime.call import Call

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

torch_utils_imported = False  # until then Faiss gives NumPy arrays for tensors on the CPU, and programs rely on that


def keeps_kind(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Given a tensor or a CuPy array, `function` runs on that library's stream, and its results are of that kind."""

    @wraps(function)
    def on_their_device(*arguments: Arguments.args, **options: Arguments.kwargs) -> Any:
        if not (given := list(filter(_sets_the_kind, (*arguments, *options.values())))):
            return function(*arguments, **options)
        with Call("cpu" if gpu_of(given[0]) is None else None, *given) as call:
            return _as_given(call, function(*arguments, **options))

    return on_their_device


def _sets_the_kind(value: object) -> bool:
    if type(value) in (np.ndarray, int):
        return False
    return is_cupy(value) or (is_torch(value) and (torch_utils_imported or gpu_of(value) is not None))


def _as_given(call: Call, result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(_as_given(call, part) for part in result)
    if not (isinstance(result, np.ndarray) or is_cupy(result)):
        return result
    signed = result.view(np.int64) if result.dtype == np.uint64 else result  # PyTorch cannot slice with uint64
    return call.result(signed, constant=True)


def new_tensor(shape: tuple[int, ...], device: str) -> Any:
    return sys.modules["torch"].empty(shape, dtype=sys.modules["torch"].float32, device=device)
