"""Hands a product to cuBLAS's own sgemm or dgemm. `cupy.matmul` would add copies, and has no beta."""

import threading
from array import array
from functools import cached_property
from typing import Any

from warpbook.ops.gemm.geometry import Matrix, Product
from warpbook.runtime.memory import refuse_capture

MAX_SIZE = 2**31 - 1


def leading_dimension(matrix: Matrix) -> int:
    """Its leading dimension if BLAS can read it as column-major, else 0."""
    leading = matrix.column_stride if matrix.columns > 1 else matrix.rows
    return leading if (matrix.row_stride == 1 or matrix.rows == 1) and matrix.rows <= leading <= MAX_SIZE else 0


def can_read(matrix: Matrix) -> bool:
    return max(matrix[:2]) <= MAX_SIZE and bool(leading_dimension(matrix) or leading_dimension(matrix.transposed))


class _PerThread(threading.local):
    def __init__(self, type_code: str) -> None:
        self._scalars = array(type_code, (0, 0))

    @cached_property
    def parts(self) -> tuple[int, Any, int, int]:
        """CuPy's handle for the current GPU, which it keeps on the current stream; alpha and beta; their addresses."""
        from cupy.cuda import device

        at = self._scalars.buffer_info()[0]
        return device.get_cublas_handle(), self._scalars, at, at + self._scalars.itemsize


class CublasLauncher:
    plan, scratch_bytes = None, 0

    def __init__(self, product: Product) -> None:
        from cupy.cuda import cublas

        if not all(map(can_read, product[:3])):
            raise ValueError("route is 'cublas', whose sizes and leading dimensions must be under 2**31; use 'auto'")
        self._swapped = not leading_dimension(product.c)  # BLAS cannot transpose C
        a, b, c, itemsize = product = product.transposed if self._swapped else product
        (transpose_a, lda), (transpose_b, ldb), (_, ldc) = map(_as_blas_reads, (a, b, c))
        self._layout = transpose_a, transpose_b, *product.sizes, lda, ldb, ldc
        self._gemm = cublas.sgemm if itemsize == 4 else cublas.dgemm
        self._thread = _PerThread("f" if itemsize == 4 else "d")

    def __call__(self, a: int, b: int, c: int, alpha: float, beta: float, scratch: int) -> None:
        if self._swapped:
            a, b = b, a
        transpose_a, transpose_b, m, n, k, lda, ldb, ldc = self._layout
        handle, scalars, alpha_at, beta_at = self._thread.parts
        scalars[0], scalars[1] = alpha, beta
        try:
            self._gemm(handle, transpose_a, transpose_b, m, n, k, alpha_at, a, lda, b, ldb, beta_at, c, ldc)
        except NotImplementedError:  # CuPy's answer to a stream that is being captured
            refuse_capture("gemm through cuBLAS")
            raise


def _as_blas_reads(matrix: Matrix) -> tuple[int, int]:
    """Whether it is transposed (CUBLAS_OP_T is 1), and its leading dimension."""
    leading = leading_dimension(matrix)
    return (0, leading) if leading else (1, leading_dimension(matrix.transposed))
