"""`GemmPlan`: one product, prepared once and run on flat buffers."""

import sys
from collections.abc import Sequence
from typing import Any

from warpbook.ops.gemm import gpu, routes
from warpbook.ops.gemm.calls import ROUTES, as_operand, as_scalar, multiply
from warpbook.ops.gemm.geometry import Geometry, Matrix, product_of
from warpbook.ops.gemm.overlap import require_apart
from warpbook.runtime.arrays import Array, ArrayLike, address, array_module, as_output
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.devices import choose_card
from warpbook.runtime.kernels import ceil_div


class GemmPlan:
    """A product whose route is chosen once, for one device, and that then runs on flat buffers as BLAS does."""

    def __init__(self, geometry: Geometry, *, route: str = "auto", device: str | None = None) -> None:
        if not isinstance(geometry, Geometry):
            raise TypeError(f"geometry is {geometry!r}; it must be a Geometry, which Geometry.parse makes from text")
        self._geometry, self._asked_route = geometry, one_of(route, "route", ROUTES)
        self._card, self._product = choose_card(device), product_of(geometry)
        self._lengths = [matrix.extent[1] for matrix in self._product[:3]]
        self._launcher, self._route, self._tiling = None, "scale" if self._card else "numpy", ""
        if self._card and all(self._lengths):
            self._launcher = gpu.prepare(self._card, self._product, route)
            self._route, self._tiling = routes.describe(routes.choose(self._card, self._product, route), self._product)
        scratch = self._launcher.scratch_bytes if self._launcher else 0
        self._workspace_size = ceil_div(scratch + gpu.SCRATCH_ALIGNMENT, self._product.itemsize) if scratch else 0

    @property
    def geometry(self) -> Geometry:
        return self._geometry

    @property
    def route(self) -> str:
        """The name of the kernel or library that does the work."""
        return self._route

    @property
    def workspace_size(self) -> int:
        """How many elements of scratch it can use."""
        return self._workspace_size

    def __repr__(self) -> str:
        return f"GemmPlan({self._geometry}, route={self.route}, {self._tiling}workspace_size={self.workspace_size})"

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
        itemsize, dtype = self._product.itemsize, self._geometry.dtype
        alpha, beta = as_scalar(alpha, "alpha", itemsize), as_scalar(beta, "beta", itemsize)
        if self._run_at_once((a, b, c), offsets, alpha, beta, workspace):
            return c
        with Call(self._card or "cpu", a, b, c) as call:
            buffers = (as_operand(a, "a", dtype), as_operand(b, "b", dtype), as_output(c, "c"))
            offsets = self._checked_offsets(buffers, offsets)
            workspace = None if workspace is None else self._usable(call, workspace, buffers, offsets)
            if not self._run_at_once(buffers, offsets, alpha, beta, workspace):
                a, b, out = map(view, buffers, offsets, self._product[:3])
                require_apart(a, b, out)
                multiply(call, a, b, out, alpha, beta, self._asked_route, workspace)
        return c

    def _run_at_once(self, buffers: Sequence[Any], offsets: Any, alpha: float, beta: float, workspace: Any) -> bool:
        """The usual case, in the least host time: plain CuPy buffers that plainly fit and lie apart. Else False."""
        launcher, card = self._launcher, self._card
        if not (launcher and card and type(offsets) is tuple and len(offsets) == 3):
            return False
        cp, dtype, size = sys.modules["cupy"], self._geometry.dtype, self._product.itemsize
        ndarray, strides, lengths = cp.ndarray, (size,), self._lengths
        if workspace is not None and self._workspace_size:
            buffers, offsets, lengths = (*buffers, workspace), (*offsets, 0), [*lengths, self._workspace_size]
        spans: list[tuple[int, int]] = []
        for buffer, offset, length in zip(buffers, offsets, lengths, strict=True):
            if type(buffer) is not ndarray or buffer.strides != strides or buffer.dtype != dtype:
                return False
            data = buffer.data
            if type(offset) is not int or not 0 <= offset <= buffer.size - length or data.device_id != card.index:
                return False
            start = data.ptr + offset * size
            end = start + length * size
            if start % size or (len(spans) >= 2 and _meets(start, end, spans)):
                return False
            spans.append((start, end))
        if cp.cuda.runtime.getDevice() != card.index:
            return False
        if alpha:
            gpu.launch(launcher, spans[0][0], spans[1][0], spans[2][0], alpha, beta, workspace)
        else:
            gpu.scale(card, self._product, spans[2][0], beta)
        return True

    def _checked_offsets(self, buffers: Sequence[Array], offsets: Sequence[int]) -> tuple[int, ...]:
        if not hasattr(offsets, "__len__") or len(offsets) != 3:
            raise ValueError(f"offsets is {offsets!r}; it must hold three numbers, for a, b and c")
        offsets, dtype = tuple(whole_number(offset, "one of the offsets") for offset in offsets), self._geometry.dtype
        for name, buffer, offset, length in zip("abc", buffers, offsets, self._lengths, strict=True):
            if buffer.dtype.char != dtype.char:
                raise TypeError(f"{name} holds {buffer.dtype}; this plan takes {dtype}")
            if buffer.ndim != 1 or (length and buffer.size < offset + length):
                raise ValueError(
                    f"{name} has shape {buffer.shape}; it must be a flat buffer of at least {offset + length} elements "
                    f"for {self._geometry} at offset {offset}"
                )
        return offsets

    def _usable(self, call: Call, workspace: ArrayLike, buffers: Sequence[Array], offsets: Sequence[int]) -> Array:
        """The caller's workspace if the plan can work in it, else None."""
        workspace, needed = as_output(workspace, "workspace"), self._workspace_size * self._product.itemsize
        if not needed or workspace.nbytes < needed or not call.holds(workspace) or not workspace.flags.c_contiguous:
            return None
        start = address(workspace)
        for name, buffer, offset, length in zip("abc", buffers, offsets, self._lengths, strict=True):
            first, last = sorted(address(buffer) + at * buffer.strides[0] for at in (offset, offset + length - 1))
            if _meets(start, start + needed, [(first, last + buffer.itemsize)]):
                raise ValueError(f"workspace overlaps {name} in memory; it must lie apart, or be None")
        return workspace


def _meets(start: int, end: int, spans: list[tuple[int, int]]) -> bool:
    for other_start, other_end in spans:  # noqa: SIM110 - a generator would take longer than the test
        if start < other_end and other_start < end:
            return True
    return False


def view(buffer: Array, offset: int, matrix: Matrix) -> Array:
    """The matrix that starts `offset` elements into a flat buffer."""
    step = buffer.strides[0]
    strides = (matrix.row_stride * step, matrix.column_stride * step)
    return array_module(buffer).lib.stride_tricks.as_strided(buffer[offset:], matrix[:2], strides)
