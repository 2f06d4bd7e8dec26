"""Hands a product to cuBLAS's own sgemm or dgemm. `cupy.matmul` would add copies, and has no beta."""

import numpy as np

from warpbook.ops.gemm.geometry import Matrix, Product
from warpbook.ops.gemm.routes import CUBLAS_MAX_SIZE, Cublas, blas_can_read, leading_dimension
from warpbook.runtime.memory import refuse_capture


class CublasLauncher:
    plan, scratch_bytes = Cublas(), 0

    def __init__(self, product: Product) -> None:
        from cupy.cuda import cublas, device

        if max(product.sizes) > CUBLAS_MAX_SIZE or not all(map(blas_can_read, product[:3])):
            raise ValueError("route is 'cublas', whose sizes and leading dimensions must be under 2**31; use 'auto'")
        self._swapped = leading_dimension(product.c) is None  # BLAS cannot transpose C
        a, b, c, itemsize = product = product.transposed if self._swapped else product
        (transpose_a, lda), (transpose_b, ldb), (_, ldc) = map(_as_blas_reads, (a, b, c))
        self._shape, self._leading = (transpose_a, transpose_b, *product.sizes), (lda, ldb, ldc)
        self._gemm, self._dtype = (cublas.sgemm, np.float32) if itemsize == 4 else (cublas.dgemm, np.float64)
        self._handle = device.get_cublas_handle  # one for each thread, which CuPy keeps on the current stream

    def __call__(self, a: int, b: int, c: int, alpha: float, beta: float, scratch: int) -> None:
        refuse_capture("gemm through cuBLAS")
        if self._swapped:
            a, b = b, a
        lda, ldb, ldc = self._leading
        scalars = np.array((alpha, beta), self._dtype)
        at = scalars.ctypes.data
        self._gemm(self._handle(), *self._shape, at, a, lda, b, ldb, at + scalars.itemsize, c, ldc)


def _as_blas_reads(matrix: Matrix) -> tuple[int, int | None]:
    """Whether it is transposed (CUBLAS_OP_T is 1), and its leading dimension."""
    leading = leading_dimension(matrix)
    return (0, leading) if leading else (1, leading_dimension(matrix.transposed))
