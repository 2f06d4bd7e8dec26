"""`gemm`, and the checks and copies that it shares with `GemmPlan`."""

import math
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from warpbook.ops.gemm import cpu, gpu
from warpbook.ops.gemm.cublas import can_read
from warpbook.ops.gemm.geometry import Matrix, Product
from warpbook.runtime.arrays import Array, ArrayLike, as_array, as_output
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of
from warpbook.runtime.overlap import require_apart

ROUTES = ("auto", "native", "cublas")
FLOAT32_MAX = float(np.finfo(np.float32).max)


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    route: str = "auto",
    device: str | None = None,
) -> Any:
    """C = alpha A B + beta C for float32 or float64 matrices of any strides: in place in `c`, or into a new array.

    With beta = 0, C is never read; with alpha = 0, A and B are never read. On a GPU, `route="native"` insists on
    warpbook's kernels and `"cublas"` on cuBLAS; the default takes whichever is faster for the shape and the card.
    """
    one_of(route, "route", ROUTES)
    with Call(device, a, b, c) as call:
        out = None if c is None else as_output(c, "c")
        a, b = _operands(a, b, out)
        alpha, beta = as_scalar(alpha, "alpha", a.itemsize), as_scalar(beta, "beta", a.itemsize)
        if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
            raise ValueError(f"a has shape {a.shape} and b {b.shape}; they must be (m, k) and (k, n)")
        shape = (a.shape[0], b.shape[1])
        if out is None:
            if beta:
                raise ValueError(f"beta is {beta}, but there is no c for it to scale; pass c, or leave beta at 0")
            out = call.output(None, shape, a.dtype)
        elif out.shape != shape:
            raise ValueError(f"c has shape {out.shape}; for a {a.shape} and b {b.shape} it must be {shape}")
        else:
            require_apart("c", out, a=a, b=b)
        multiply(call, a, b, out, alpha, beta, route)
        return call.result(out) if c is None else c


def as_operand(value: ArrayLike, name: str, list_dtype: Any) -> Array:
    """Python's own numbers have no width, so a list takes the type of the arrays beside it."""
    array = as_array(value, name)
    return array.astype(list_dtype) if isinstance(value, (list, tuple)) and array.dtype.kind != "c" else array


def _operands(a: ArrayLike, b: ArrayLike, c: Array | None) -> tuple[Array, Array]:
    list_dtype = np.float64 if c is None else c.dtype.char
    if isinstance(a, (list, tuple)):
        b = as_operand(b, "b", list_dtype)
        a = as_operand(a, "a", b.dtype)
    else:
        a = as_array(a, "a")
        b = as_operand(b, "b", a.dtype)
    kind = a.dtype.char
    if kind not in "fd" or b.dtype.char != kind or (c is not None and c.dtype.char != kind):
        held = ", ".join(f"{name} holds {x.dtype}" for name, x in zip("abc", (a, b, c), strict=True) if x is not None)
        raise TypeError(f"{held}; they must be all float32 or all float64")
    return a, b


def as_scalar(value: Any, name: str, itemsize: int) -> float:
    if not isinstance(value, (float, int, Real)):  # the plain types first, since Real is slow to test
        raise TypeError(f"{name} is {value!r}; it must be a real number on the host")
    number = float(value)
    if FLOAT32_MAX < abs(number) < math.inf and itemsize == 4:
        raise ValueError(f"{name} is {number!r}; it must lie within float32's range, as the matrices do")
    return number


def multiply(
    call: Call, a: Array, b: Array, out: Array, alpha: float, beta: float, route: str, workspace: Array = None
) -> None:
    """Multiplies on the call's device, by way of copies for whatever lies elsewhere or cannot be read in place."""
    if not out.size:
        return
    if not alpha:
        a, b = a[:, :0], b[:0]
    if call.holds(out):
        c = out
    elif beta:
        c = call.place(as_array(out, "c"))
    else:
        c = call.output(None, out.shape, a.dtype)
    a, b = call.place(a), call.place(b)
    if call.card is None:
        cpu.multiply(a, b, c, alpha, beta)
    elif not a.size:
        gpu.scale(call.card, _product(a, b, c), c.data.ptr, beta)
    else:
        if route == "cublas":
            layouts = _product(a, b, c)[:3]
            a, b, c = (x if can_read(layout) else x.copy() for x, layout in zip((a, b, c), layouts, strict=True))
        launcher = gpu.prepare(call.card, _product(a, b, c), route)
        gpu.launch(launcher, a.data.ptr, b.data.ptr, c.data.ptr, alpha, beta, workspace)
    if c is not out:
        call.result(c, out)


def _product(a: Array, b: Array, c: Array) -> Product:
    return _in_elements((a.shape, b.shape, c.shape), (a.strides, b.strides, c.strides), c.itemsize)


@lru_cache(maxsize=1024)
def _in_elements(shapes: tuple[tuple[int, int], ...], strides: tuple[tuple[int, int], ...], itemsize: int) -> Product:
    a, b, c = (Matrix(*shape, x // itemsize, y // itemsize) for shape, (x, y) in zip(shapes, strides, strict=True))
    return Product(a, b, c, itemsize)
