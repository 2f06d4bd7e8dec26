"""Hands a product to cuBLAS's own gemm. `cupy.matmul` would add copies, and has no beta."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np

from warpbook.ops.gemm.geometry import Axis, Matrix, Product
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import require_scratch

MAX_SIZE = 2**31 - 1
LETTERS = {"f": "S", "d": "D", "F": "C", "D": "Z"}  # NumPy's for each type, and BLAS's


def leading_dimension(matrix: Matrix) -> int:
    """Its leading dimension if BLAS can read it as column-major, else 0."""
    leading = matrix.column_stride if matrix.columns > 1 else matrix.rows
    return leading if (matrix.row_stride == 1 or matrix.rows == 1) and matrix.rows <= leading <= MAX_SIZE else 0


def can_read(product: Product, name: str) -> bool:
    """Whether it takes the product's "a", "b" or "c" where that lies."""
    matrix = getattr(product, name)
    if max(matrix[:2]) > MAX_SIZE or any(getattr(axis, name) < 0 for axis in product.axes):
        return False
    return bool(leading_dimension(matrix) or leading_dimension(matrix.transposed))


def can_multiply(product: Product) -> bool:
    return all(can_read(product, name) for name in "abc")


class _PerThread(threading.local):
    def __init__(self, dtype: np.dtype[np.inexact]) -> None:
        self._scalars = np.zeros(2, dtype)

    @cached_property
    def parts(self) -> tuple[int, Any, int, int]:
        """CuPy's handle for the current GPU; alpha and beta; their addresses."""
        at = self._scalars.ctypes.data
        return cp.cuda.device.get_cublas_handle(), self._scalars, at, at + self._scalars.itemsize


def multiplier(product: Product) -> Callable[..., None]:
    """A launcher's `run` for a product with at most one batch axis. It leaves the bias out."""
    if not can_multiply(product):
        raise ValueError("route is 'cublas', whose sizes and leading dimensions must be under 2**31; use 'auto'")
    swapped = not leading_dimension(product.c)  # BLAS cannot transpose C
    product = product.transposed if swapped else product
    (a_op, lda), (b_op, ldb), (_, ldc) = map(_as_blas_reads, product[:3])
    (m, n, k), (count, a_step, b_step, _, c_step) = product.sizes, (*product.axes, Axis(1, 0, 0, 0, 0))[0]
    set_stream, gemm = _entry_points(LETTERS[product.dtype.char])
    current_stream, thread = cp.cuda.get_current_stream, _PerThread(product.dtype)

    def run(stream: int, a: int, b: int, bias: int, c: int, scratch: int, alpha: float, beta: float) -> None:
        if swapped:
            a, b = b, a
        if stream and stream == current_stream().ptr:
            require_scratch("gemm through cuBLAS")
        handle, scalars, alpha_at, beta_at = thread.parts
        scalars[0], scalars[1] = alpha, beta
        if status := set_stream(handle, stream) or gemm(
            handle, a_op, b_op, m, n, k, alpha_at, a, lda, a_step, b, ldb, b_step, beta_at, c, ldc, c_step, count
        ):
            raise RuntimeError(f"cuBLAS failed with status {status}")

    return run


def _as_blas_reads(matrix: Matrix) -> tuple[int, int]:
    """Whether it is transposed (CUBLAS_OP_T is 1), and its leading dimension."""
    leading = leading_dimension(matrix)
    return (0, leading) if leading else (1, leading_dimension(matrix.transposed))


@cache
def _entry_points(letter: str) -> tuple[Any, Any]:
    """CuPy's wrappers work only on its own current stream, and so not on PyTorch's streams or in its graphs."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    set_stream, gemm = library.cublasSetStream_v2, getattr(library, f"cublas{letter}gemmStridedBatched")
    pointer, number = ctypes.c_void_p, ctypes.c_int
    matrix = (pointer, number, ctypes.c_longlong)
    set_stream.argtypes = pointer, pointer
    gemm.argtypes = pointer, *[number] * 5, pointer, *matrix, *matrix, pointer, *matrix, number
    return set_stream, gemm
