"""`gemm`, and the checks and copies that it shares with `GemmPlan`."""

import math
from numbers import Complex, Real
from typing import Any

import numpy as np

from warpbook.ops.gemm import cpu, cublas, gpu
from warpbook.ops.gemm.batches import View, product_of_views, result_shape
from warpbook.ops.gemm.geometry import Product
from warpbook.ops.gemm.plan import choose, describe
from warpbook.runtime.arrays import Array, ArrayLike, as_array, as_output, gpu_of, is_cupy, is_torch
from warpbook.runtime.autograd import is_tracing, needs_gradient, refuse_gradient
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of
from warpbook.runtime.devices import choose_card, held_arch
from warpbook.runtime.overlap import require_apart
from warpbook.runtime.shortcuts import Launcher, Shortcuts

ROUTES = ("auto", "steady", "native", "cublas")
FLOAT32_MAX = float(np.finfo(np.float32).max)
PLAIN_NUMBERS = (float, int)

_shortcuts = Shortcuts()


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    alpha: complex = 1.0,
    beta: complex = 0.0,
    out: ArrayLike | None = None,
    route: str = "auto",
    device: str | None = None,
) -> Any:
    """C = alpha A B + beta C + bias, for float32, float64, complex64 or complex128 arrays of any strides.

    Args:
        a, b: Matrices, batches of them, or vectors, with the shapes that `matmul` takes. Batch axes broadcast.
        c: An array of the result's shape, which is updated in place.
        bias: Added to the result, over which it broadcasts.
        alpha, beta: Numbers, which may be complex if the arrays are. With alpha = 0, A and B are never read; with
            beta = 0, C is never read.
        out: Another name for `c`, where beta is 0.
        route: On a GPU, "native" insists on warpbook's kernels and "cublas" on cuBLAS. "auto" takes whichever is
            faster for the shape and the card. "steady" also keeps clear of kernels that hard values would make
            slower than cuBLAS.
        device: "cpu", "cuda" or "cuda:N". By default that of a GPU input, else the GPU if there is one.

    Returns:
        `c` or `out` if given, and otherwise a new array of the same kind as `a`. A new tensor passes gradients.

    >>> wb.gemm([[1, 2], [3, 4]], [[1, 0], [0, 1]], bias=[10, 20], alpha=2)
    array([[12., 24.],
           [16., 28.]])
    >>> wb.gemm(np.ones((8, 1, 5, 3)), np.ones((4, 3, 2))).shape
    (8, 4, 5, 2)
    """
    name = "c"
    if out is not None:
        if c is not None or beta:
            raise ValueError("out is given together with c or beta; to add to an array, pass it as c alone")
        name, c = "out", out
    operands = (a, b, bias, c)
    if type(alpha) in PLAIN_NUMBERS and type(beta) in PLAIN_NUMBERS and abs(alpha) + abs(beta) <= FLOAT32_MAX:
        result = _shortcuts.take((route, device, not alpha, not beta, held_arch()), operands, alpha, beta)
        if result is not None:
            return result

    one_of(route, "route", ROUTES)
    if c is not None:
        refuse_gradient(name, a, b, bias)
    elif not beta and is_torch(a) and (is_tracing() or any(map(needs_gradient, operands))):
        return _through_pytorch(a, b, bias, alpha, route, device)
    with Call(device, *operands) as call:
        target = None if c is None else as_output(c, name)
        a, b, bias = _of_one_type({"a": a, "b": b, "bias": bias, name: target})[:3]
        alpha, beta = as_scalar(alpha, "alpha", a.dtype), as_scalar(beta, "beta", a.dtype)
        shape = result_shape(a.shape, b.shape)
        if bias is not None and not _broadcasts_to(bias.shape, shape):
            raise ValueError(f"bias has shape {bias.shape}; it must broadcast to the result's, {shape}")
        if target is None:
            if beta:
                raise ValueError(f"beta is {beta}, but there is no c for it to scale; pass c, or leave beta at 0")
            target = call.output(None, shape, a.dtype)
        elif target.shape != shape:
            raise ValueError(f"{name} has shape {target.shape}; for a {a.shape} and b {b.shape} it must be {shape}")
        else:
            require_apart(name, target, a=a, b=b, bias=bias)
        launcher = multiply(call, a, b, bias, target, alpha, beta, route)
        result = call.result(target) if c is None else c
        if launcher:
            options = (route, device, not alpha, not beta, held_arch())
            _shortcuts.learn(options, operands, launcher, (a, b, bias, target), result)
        return result


def _through_pytorch(a: Any, b: ArrayLike, bias: ArrayLike | None, alpha: Any, route: str, device: str | None) -> Any:
    from warpbook.ops.gemm.autograd import as_tensor_beside, differentiable_gemm  # it imports PyTorch

    if device is None and not a.is_cuda and (card := choose_card(None)):
        device = f"cuda:{card.index}"
    bias = None if bias is None else as_tensor_beside(a, bias)
    alpha = as_scalar(alpha, "alpha", np.dtype(f"{'c' if a.is_complex() else 'f'}{max(a.itemsize, 4)}"))
    if not alpha.imag:
        return differentiable_gemm(a, as_tensor_beside(a, b), bias, alpha.real, route, device)
    return differentiable_gemm(a, alpha * as_tensor_beside(a, b), bias, 1.0, route, device)


def as_operand(value: ArrayLike, name: str, list_dtype: Any) -> Array:
    """Python's own numbers have no width, so they take the type of the arrays beside them."""
    array = as_array(value, name)
    fits = array.dtype.kind != "c" or list_dtype.kind == "c"
    return array.astype(list_dtype) if _is_plain(value) and fits else array


def _is_plain(value: ArrayLike) -> bool:
    return isinstance(value, (list, tuple)) or type(value) in (*PLAIN_NUMBERS, complex)


def _of_one_type(given: dict[str, ArrayLike]) -> list[Array]:
    given_too = {name: x for name, x in given.items() if x is not None or name in ("a", "b")}
    typed = {name: as_array(x, name) for name, x in given_too.items() if not _is_plain(x)}
    if typed:
        dtype = next(iter(typed.values())).dtype
    else:
        dtype = np.dtype(
            complex if any(as_array(x, name).dtype.kind == "c" for name, x in given_too.items()) else float
        )
    arrays = {name: typed[name] if name in typed else as_operand(x, name, dtype) for name, x in given_too.items()}
    if dtype.char not in "fdFD" or any(x.dtype.char != dtype.char for x in arrays.values()):
        held = ", ".join(f"{name} holds {x.dtype}" for name, x in arrays.items())
        raise TypeError(f"{held}; they must be all float32 or all float64, or all complex64 or all complex128")
    return [arrays.get(name) for name in given]


def _broadcasts_to(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    return len(shape) <= len(full) and all(x in (1, y) for x, y in zip(shape[::-1], full[::-1], strict=False))


def as_scalar(value: Any, name: str, dtype: np.dtype[Any]) -> complex:
    """A float, unless the matrices are complex."""
    if isinstance(value, (float, int, Real)):  # the plain types first, since Real is slow to test
        number: complex = float(value)
    elif dtype.kind == "c" and isinstance(value, Complex):
        number = complex(value)
    else:
        kind = "a number" if dtype.kind == "c" else "a real number, as the matrices are, and"
        raise TypeError(f"{name} is {value!r}; it must be {kind} on the host")
    if dtype.char in "fF" and FLOAT32_MAX < max(abs(number.real), abs(number.imag)) < math.inf:
        raise ValueError(f"{name} is {number!r}; it must lie within float32's range, as the matrices do")
    return number


def multiply(
    call: Call, a: Array, b: Array, bias: Array | None, out: Array, alpha: complex, beta: complex, route: str
) -> Launcher | None:
    """Multiplies on the call's device, by way of copies for whatever lies elsewhere or cannot be read in place.

    Returns the launcher, if that alone did it.
    """
    if not out.size:
        return None
    given = (a, b, bias, out)
    if not alpha:
        a, b = a[..., :0], b[:0] if b.ndim == 1 else b[..., :0, :]
    if call.holds(out):
        c = out
    elif beta:
        c = call.place(as_array(out, "c"))
    else:
        c = call.output(None, out.shape, a.dtype)
    a, b, bias = call.place(a), call.place(b), None if bias is None else call.place(bias)
    launcher = None
    if call.card is None:
        cpu.multiply(a, b, bias, c, alpha, beta)
    else:
        product = product_of_arrays(a, b, bias, c)
        if route == "cublas" and a.size and not cublas.can_multiply(product):
            product = product_of_arrays(a, b, bias, c, stacks=False)
            a, b, c = (
                x if cublas.can_read(product, name) else x.copy() for name, x in zip("abc", (a, b, c), strict=True)
            )
            product = product_of_arrays(a, b, bias, c, stacks=False)
        launcher = gpu.prepare(call.card, product, route)
        launcher.launch(a, b, bias, c, scalars=(alpha, beta))
    if c is not out:
        call.result(c, out)
    return launcher if all(x is y for x, y in zip(given, (a, b, bias, c), strict=True)) else None


def route_of(a: Array, b: Array, c: Array, bias: Array = None) -> str:
    """The route that `gemm` took by default to give `c`."""
    if (card := choose_card(None, gpu_of(a)) if is_cupy(a) else None) is None:
        return "numpy"
    product = product_of_arrays(a, b, bias, c)
    return describe(choose(card, product, "auto"), product)[0]


def product_of_arrays(a: Array, b: Array, bias: Array | None, c: Array, *, stacks: bool = True) -> Product:
    return product_of_views(_view(a), _view(b), None if bias is None else _view(bias), _view(c), c.dtype, stacks)


def _view(x: Array) -> View:
    return View(x.shape, tuple([step // x.itemsize for step in x.strides]), x.data.ptr % 16 == 0)
