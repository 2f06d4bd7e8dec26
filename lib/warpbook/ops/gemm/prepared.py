"""`GemmPlan`: one product, prepared once and run on flat buffers."""

from collections.abc import Sequence
from typing import Any

from warpbook.ops.gemm import gpu
from warpbook.ops.gemm.api import FLOAT32_MAX, ROUTES, as_operand, as_scalar, multiply
from warpbook.ops.gemm.geometry import Geometry, Matrix, Product, product_of
from warpbook.ops.gemm.plan import Plan, choose, describe, scratch_bytes
from warpbook.ops.gemm.tilings import SCRATCH_ALIGNMENT
from warpbook.runtime.arrays import Array, ArrayLike, address, array_module, as_output
from warpbook.runtime.autograd import refuse_gradient
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.devices import Card, choose_card
from warpbook.runtime.kernels import ceil_div
from warpbook.runtime.overlap import require_apart
from warpbook.runtime.shortcuts import Launcher, Shortcuts


class GemmPlan:
    """A product whose route is chosen once, for one device, and that then runs on flat buffers as BLAS does.

    Args:
        geometry: The sizes, the type, and how each matrix lies in its buffer.
        route, device: As for `gemm`.

    >>> plan = wb.GemmPlan(wb.Geometry(2, 2, 3))
    >>> plan(np.ones(6, "float32"), np.ones(6, "float32"), np.empty(4, "float32"))
    array([3., 3., 3., 3.], dtype=float32)
    """

    def __init__(self, geometry: Geometry, *, route: str = "auto", device: str | None = None) -> None:
        if not isinstance(geometry, Geometry):
            raise TypeError(f"geometry is {geometry!r}; it must be a Geometry, which Geometry.parse makes from text")
        self._geometry, self._asked_route = geometry, one_of(route, "route", ROUTES)
        self._card, self._product = choose_card(device), product_of(geometry)
        self._lengths = [matrix.extent[1] for matrix in self._product[:3]]
        self._route, self._tiling, self._workspace_size = "scale" if self._card else "numpy", "", 0
        self._plan: Plan = None
        self._shortcuts = Shortcuts()
        if self._card and all(self._lengths):
            self._plan = choose(self._card, self._product, route)
            self._route, self._tiling = describe(self._plan, self._product)
            either = (self._product_if(aligned, aligned) for aligned in (False, True))
            if needed := max(scratch_bytes(self._card, product, self._plan) for product in either):
                self._workspace_size = ceil_div(needed + SCRATCH_ALIGNMENT, self._product.itemsize)

    def __getstate__(self) -> dict[str, Any]:
        return {"_geometry": self._geometry, "_asked_route": self._asked_route, "_card": self._card is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A plan for a GPU is made afresh, for the default device of the process that loads it."""
        device = None if state["_card"] else "cpu"
        GemmPlan.__init__(self, state["_geometry"], route=state["_asked_route"], device=device)

    @property
    def geometry(self) -> Geometry:
        """The `Geometry` that it was made for."""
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
        """C = alpha A B + beta C, in place.

        Args:
            a, b, c: Flat buffers of the geometry's type.
            alpha, beta: As for `gemm`.
            offsets: How many elements into its buffer each matrix starts.
            workspace: With `workspace_size` elements on the plan's GPU, the call allocates nothing.

        Returns:
            `c`.

        >>> x = np.array([0, 1, 2, 3, 4, 0], "float32")
        >>> wb.GemmPlan(wb.Geometry(1, 1, 2))(x, x, x, offsets=(1, 3, 5))
        array([ 0.,  1.,  2.,  3.,  4., 11.], dtype=float32)
        """
        if not (type(alpha) is float is type(beta) and abs(alpha) + abs(beta) <= FLOAT32_MAX):
            dtype = self._geometry.dtype
            alpha, beta = as_scalar(alpha, "alpha", dtype).real, as_scalar(beta, "beta", dtype).real
        if not alpha or self._shortcuts.take(offsets, (a, b, workspace, c), alpha, beta) is None:
            refuse_gradient("c", a, b)
            self._check_and_run((a, b, workspace, c), offsets, alpha, beta)
        return c

    def _check_and_run(self, operands: Sequence[ArrayLike], offsets: Any, alpha: float, beta: float) -> None:
        (a, b, workspace, c), dtype = operands, self._geometry.dtype
        with Call(self._card or "cpu", *operands) as call:
            buffers = (as_operand(a, "a", dtype), as_operand(b, "b", dtype), as_output(c, "c"))
            offsets = self._checked_offsets(buffers, offsets)
            workspace = None if workspace is None else as_output(workspace, "workspace")
            a, b, out = map(view, buffers, offsets, self._product[:3])
            require_apart("c", out, a=a, b=b)
            if call.card and alpha and all(self._lengths) and all(_is_flat_on(call, x) for x in buffers):
                arrays = (buffers[0], buffers[1], workspace, buffers[2])
                launcher = self._launcher(call.card, a, b, offsets, _room_in(call, workspace))
                launcher.launch(
                    *(x if x is not None and call.holds(x) else None for x in arrays), scalars=(alpha, beta)
                )
                self._shortcuts.learn(offsets, operands, launcher, arrays, c)
            else:
                multiply(call, a, b, None, out, alpha, beta, self._asked_route)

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

    def _product_if(self, a_aligned: bool, b_aligned: bool) -> Product:
        a, b = self._product[:2]
        return self._product._replace(a=a._replace(aligned=a_aligned), b=b._replace(aligned=b_aligned))

    def _launcher(self, card: Card, a: Array, b: Array, offsets: Sequence[int], room: int) -> Launcher:
        """Takes the addresses of whole buffers, and works in the workspace if its `room` in bytes is enough."""
        run, own_bytes = gpu.launcher(card, self._product_if(address(a) % 16 == 0, address(b) % 16 == 0), self._plan)
        size = self._product.itemsize
        to_a, to_b, to_c = (size * offset for offset in offsets)
        a_bytes, b_bytes, c_bytes = (size * length for length in self._lengths)
        needed = size * self._workspace_size
        uses_workspace = 0 < needed <= room

        def run_at(
            stream: int, a: int, b: int, workspace: int, c: int, scratch: int, alpha: float, beta: float
        ) -> None:
            a, b, c = a + to_a, b + to_b, c + to_c
            if uses_workspace:
                for name, start, length in (("a", a, a_bytes), ("b", b, b_bytes), ("c", c, c_bytes)):
                    if -length < start - workspace < needed:
                        raise ValueError(f"workspace overlaps {name} in memory; it must lie apart, or be None")
                scratch = workspace + -workspace % SCRATCH_ALIGNMENT
            run(stream, a, b, 0, c, scratch, alpha, beta)

        return Launcher(run_at, 0 if uses_workspace else own_bytes)


def _room_in(call: Call, workspace: Array | None) -> int:
    return workspace.nbytes if workspace is not None and call.holds(workspace) and workspace.flags.c_contiguous else 0


def _is_flat_on(call: Call, buffer: Array) -> bool:
    return call.holds(buffer) and buffer.strides == (buffer.itemsize,)


def view(buffer: Array, offset: int, matrix: Matrix) -> Array:
    """The matrix that starts `offset` elements into a flat buffer."""
    step = buffer.strides[0]
    strides = (matrix.row_stride * step, matrix.column_stride * step)
    return array_module(buffer).lib.stride_tricks.as_strided(buffer[offset:], matrix[:2], strides)
