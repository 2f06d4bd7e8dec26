"""The public calls: `gemm` on matrices, and `GemmPlan` on flat buffers."""

import sys
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from warpbook.ops.gemm import cpu, gpu, routes
from warpbook.ops.gemm.geometry import Geometry, Matrix, Product, product_of
from warpbook.ops.gemm.overlap import address, require_apart
from warpbook.runtime.arrays import Array, ArrayLike, array_module, as_array, as_output, gpu_of
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.devices import Card, choose_card
from warpbook.runtime.kernels import ceil_div
from warpbook.runtime.memory import refuse_capture

ROUTES = ("auto", "native", "cublas")
SCRATCH_ALIGNMENT = 128  # a cache line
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
        alpha, beta = _scalar(alpha, "alpha", a.itemsize), _scalar(beta, "beta", a.itemsize)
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
            require_apart(out, a=a, b=b)
        _multiply(call, a, b, out, alpha, beta, route)
        return call.result(out) if c is None else c


class GemmPlan:
    """A product whose route is chosen once, for one device, and that then runs on flat buffers as BLAS does.

    `workspace_size` is the number of elements of scratch that it can use, and `route` names the kernel.
    """

    def __init__(self, geometry: Geometry, *, route: str = "auto", device: str | None = None) -> None:
        if not isinstance(geometry, Geometry):
            raise TypeError(f"geometry is {geometry!r}; it must be a Geometry, which Geometry.parse makes from text")
        self._geometry, self._asked_route = geometry, one_of(route, "route", ROUTES)
        self._card, self._product = choose_card(device), product_of(geometry)
        self._lengths = [matrix.extent[1] for matrix in self._product[:3]]
        self._launcher = gpu.prepare(self._card, self._product, route) if self._card and all(self._lengths) else None
        self._summary = str(self._launcher.plan) if self._launcher else "route=scale" if self._card else "route=numpy"

    @property
    def geometry(self) -> Geometry:
        return self._geometry

    @property
    def route(self) -> str:
        return self._summary.removeprefix("route=").partition(",")[0]

    @property
    def workspace_size(self) -> int:
        needed = self._launcher.scratch_bytes if self._launcher else 0
        return ceil_div(needed + SCRATCH_ALIGNMENT, self._product.itemsize) if needed else 0

    def __repr__(self) -> str:
        return f"GemmPlan({self._geometry}, {self._summary}, workspace_size={self.workspace_size})"

    def __call__(
        self,
        a: ArrayLike,
        b: ArrayLike,
        c: ArrayLike,
        *,
        alpha: float = 1.0,
        beta: float = 0.0,
        offsets: Sequence[int] = (0, 0, 0),
        workspace: ArrayLike | None = None,
    ) -> Any:
        """C = alpha A B + beta C, where each matrix starts `offsets` elements into its buffer. Returns `c`."""
        card, launcher, size = self._card, self._launcher, self._product.itemsize
        alpha, beta = _scalar(alpha, "alpha", size), _scalar(beta, "beta", size)
        with Call(card or "cpu", a, b, c) as call:
            buffers = (
                _operand(a, "a", self._geometry.dtype),
                _operand(b, "b", self._geometry.dtype),
                as_output(c, "c"),
            )
            offsets = self._check(buffers, offsets)
            spare = None if workspace is None else self._usable(call, workspace, buffers, offsets)
            if card and launcher and alpha and (starts := self._starts(card, buffers, offsets)):
                _launch(launcher, *starts, alpha, beta, spare)
            else:
                a, b, out = self._views(buffers, offsets)
                require_apart(out, a=a, b=b)
                _multiply(call, a, b, out, alpha, beta, self._asked_route, spare)
        return c

    def _check(self, buffers: Sequence[Array], offsets: Sequence[int]) -> Sequence[int]:
        if not hasattr(offsets, "__len__") or len(offsets) != 3:
            raise ValueError(f"offsets is {offsets!r}; it must hold three numbers, for a, b and c")
        offsets = [at if type(at) is int and at >= 0 else whole_number(at, "an offset") for at in offsets]
        dtype = self._geometry.dtype
        for name, buffer, offset, length in zip("abc", buffers, offsets, self._lengths, strict=True):
            if buffer.dtype.char != dtype.char:
                raise TypeError(f"{name} holds {buffer.dtype}; this plan takes {dtype}")
            if buffer.ndim != 1 or (length and buffer.size < offset + length):
                raise ValueError(
                    f"{name} has shape {buffer.shape}; it must be a flat buffer of at least {offset + length} elements "
                    f"for {self._geometry} at offset {offset}"
                )
        return offsets

    def _starts(self, card: Card, buffers: Sequence[Array], offsets: Sequence[int]) -> tuple[int, int, int] | None:
        """The matrices' addresses in the usual case: plain buffers on the card, with C plainly apart."""
        size, starts = self._product.itemsize, []
        for buffer, offset in zip(buffers, offsets, strict=True):
            if gpu_of(buffer) != card.index or buffer.strides[0] != size:
                return None
            starts.append(buffer.data.ptr + offset * size)
        (a, b, c), (a_length, b_length, c_length) = starts, self._lengths
        if -c_length * size < c - a < a_length * size or -c_length * size < c - b < b_length * size:
            return None
        return a, b, c

    def _views(self, buffers: Sequence[Array], offsets: Sequence[int]) -> list[Array]:
        return [view(*layout) for layout in zip(buffers, offsets, self._product[:3], strict=True)]

    def _usable(self, call: Call, workspace: ArrayLike, buffers: Sequence[Array], offsets: Sequence[int]) -> Array:
        """The caller's workspace if the plan can work in it, else None."""
        workspace, needed = as_output(workspace, "workspace"), self.workspace_size * self._product.itemsize
        if not needed or workspace.nbytes < needed or not call.holds(workspace) or not workspace.flags.c_contiguous:
            return None
        start = workspace.data.ptr
        for name, buffer, offset, length in zip("abc", buffers, offsets, self._lengths, strict=True):
            first = address(buffer) + offset * buffer.strides[0]
            last = first + (length - 1) * buffer.strides[0]
            if start <= max(first, last) and min(first, last) < start + needed:
                raise ValueError(f"workspace overlaps {name} in memory; it must lie apart, or be None")
        return workspace


def view(buffer: Array, offset: int, matrix: Matrix) -> Array:
    """The matrix that starts `offset` elements into a flat buffer."""
    step = buffer.strides[0]
    strides = (matrix.row_stride * step, matrix.column_stride * step)
    return array_module(buffer).lib.stride_tricks.as_strided(buffer[offset:], matrix[:2], strides)


def _operand(value: ArrayLike, name: str, list_dtype: Any) -> Array:
    """Python's own numbers have no width, so a list takes the type of the arrays beside it."""
    array = as_array(value, name)
    return array.astype(list_dtype) if isinstance(value, list | tuple) and array.dtype.kind != "c" else array


def _operands(a: ArrayLike, b: ArrayLike, c: Array | None) -> tuple[Array, Array]:
    arrays = {name: as_array(x, name) for name, x in (("a", a), ("b", b)) if not isinstance(x, list | tuple)}
    types = [x.dtype.char for x in (*arrays.values(), c) if x is not None] or ["d"]
    a = arrays["a"] if "a" in arrays else _operand(a, "a", types[0])
    b = arrays["b"] if "b" in arrays else _operand(b, "b", types[0])
    if {*types, a.dtype.char, b.dtype.char} not in ({"f"}, {"d"}):
        held = ", ".join(f"{name} holds {x.dtype}" for name, x in zip("abc", (a, b, c), strict=True) if x is not None)
        raise TypeError(f"{held}; they must be all float32 or all float64")
    return a, b


def _scalar(value: Any, name: str, itemsize: int) -> float:
    if not isinstance(value, float | int | Real):
        raise TypeError(f"{name} is {value!r}; it must be a real number on the host")
    if itemsize == 4 and FLOAT32_MAX < abs(value) < float("inf"):
        raise ValueError(f"{name} is {value!r}; it must lie within float32's range, as the matrices do")
    return float(value)


def _multiply(
    call: Call, a: Array, b: Array, out: Array, alpha: float, beta: float, route: str, workspace: Array = None
) -> None:
    """Multiplies on the call's device, by way of copies for whatever lies elsewhere or cannot be read in place."""
    if not out.size:
        return
    if not alpha:
        a, b = a[:, :0], b[:0]

    def in_place(array: Array) -> bool:
        return call.holds(array) and (call.card is None or route != "cublas" or routes.blas_can_read(_matrix(array)))

    def readable(array: Array) -> Array:
        array = call.place(array)
        return array if in_place(array) else array.copy()

    c = as_array(out, "c")
    if not in_place(c):
        c = readable(c) if beta else call.output(None, c.shape, c.dtype)
    a, b = readable(a), readable(b)
    if call.card is None:
        cpu.multiply(a, b, c, alpha, beta)
    else:
        product = Product(_matrix(a), _matrix(b), _matrix(c), c.itemsize)
        if a.size:
            _launch(gpu.prepare(call.card, product, route), a.data.ptr, b.data.ptr, c.data.ptr, alpha, beta, workspace)
        else:
            gpu.scale(call.card, product, c.data.ptr, beta)
    if c is not out:
        call.result(c, out)


def _matrix(array: Array) -> Matrix:
    (rows, columns), (down, across), size = array.shape, array.strides, array.itemsize
    return Matrix(rows, columns, down // size, across // size)


def _launch(launcher: gpu.Launcher, a: int, b: int, c: int, alpha: float, beta: float, workspace: Array) -> None:
    scratch = 0
    if needed := launcher.scratch_bytes:
        if workspace is not None and workspace.nbytes >= needed + SCRATCH_ALIGNMENT:
            scratch = routes.round_up(workspace.data.ptr, SCRATCH_ALIGNMENT)
        else:
            refuse_capture("this product, unless a GemmPlan is given a workspace,")
            memory = sys.modules["cupy"].cuda.alloc(needed)  # the pool keeps it for this stream once it is dropped
            scratch = memory.ptr
    launcher(a, b, c, alpha, beta, scratch)
