"""`GemmPlan`: one product, prepared once and run on flat buffers."""

from collections.abc import Sequence
from typing import Any

from warpbook.ops.gemm import gpu
from warpbook.ops.gemm import plan as routes
from warpbook.ops.gemm.api import FLOAT32_MAX, ROUTES, as_operand, as_scalar, multiply
from warpbook.ops.gemm.geometry import Geometry, Matrix, product_of
from warpbook.ops.gemm.shortcut import Shortcut, shortcut
from warpbook.runtime.arrays import Array, ArrayLike, address, array_module, as_output
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.devices import choose_card
from warpbook.runtime.kernels import ceil_div
from warpbook.runtime.overlap import require_apart


class GemmPlan:
    """A product whose route is chosen once, for one device, and that then runs on flat buffers as BLAS does."""

    def __init__(self, geometry: Geometry, *, route: str = "auto", device: str | None = None) -> None:
        if not isinstance(geometry, Geometry):
            raise TypeError(f"geometry is {geometry!r}; it must be a Geometry, which Geometry.parse makes from text")
        self._geometry, self._asked_route = geometry, one_of(route, "route", ROUTES)
        self._card, self._product = choose_card(device), product_of(geometry)
        self._lengths = [matrix.extent[1] for matrix in self._product[:3]]
        self._route, self._tiling, self._workspace_size = "scale" if self._card else "numpy", "", 0
        self._shortcut: Shortcut | None = None
        if self._card and all(self._lengths):
            launcher = gpu.prepare(self._card, self._product, route)
            self._route, self._tiling = routes.describe(launcher.plan, self._product)
            if launcher.scratch_bytes:
                self._workspace_size = ceil_div(launcher.scratch_bytes + gpu.SCRATCH_ALIGNMENT, self._product.itemsize)
            self._shortcut = shortcut(self._card, self._product, launcher, self._workspace_size)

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
        if not (type(alpha) is float is type(beta) and abs(alpha) + abs(beta) <= FLOAT32_MAX):
            itemsize = self._product.itemsize
            alpha, beta = as_scalar(alpha, "alpha", itemsize), as_scalar(beta, "beta", itemsize)
        if not (self._shortcut and self._shortcut(a, b, c, offsets, alpha, beta, workspace)):
            self._check_and_run(a, b, c, offsets, alpha, beta, workspace)
        return c

    def _check_and_run(
        self, a: ArrayLike, b: ArrayLike, c: ArrayLike, offsets: Any, alpha: float, beta: float, workspace: ArrayLike
    ) -> None:
        dtype = self._geometry.dtype
        with Call(self._card or "cpu", a, b, c) as call:
            buffers = (as_operand(a, "a", dtype), as_operand(b, "b", dtype), as_output(c, "c"))
            offsets = self._checked_offsets(buffers, offsets)
            workspace = None if workspace is None else self._usable(call, workspace, buffers, offsets)
            if not (self._shortcut and self._shortcut(*buffers, offsets, alpha, beta, workspace)):
                a, b, out = map(view, buffers, offsets, self._product[:3])
                require_apart("c", out, a=a, b=b)
                multiply(call, a, b, out, alpha, beta, self._asked_route, workspace)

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
            if start < last + buffer.itemsize and first < start + needed:
                raise ValueError(f"workspace overlaps {name} in memory; it must lie apart, or be None")
        return workspace


def view(buffer: Array, offset: int, matrix: Matrix) -> Array:
    """The matrix that starts `offset` elements into a flat buffer."""
    step = buffer.strides[0]
    strides = (matrix.row_stride * step, matrix.column_stride * step)
    return array_module(buffer).lib.stride_tricks.as_strided(buffer[offset:], matrix[:2], strides)
