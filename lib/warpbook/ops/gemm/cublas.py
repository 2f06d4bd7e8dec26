"""Hands a product to cuBLAS's own sgemm or dgemm. `cupy.matmul` would add copies, and has no beta."""

from array import array

from warpbook.ops.gemm.geometry import Matrix, Product
from warpbook.runtime.memory import refuse_capture

MAX_SIZE = 2**31 - 1


def leading_dimension(matrix: Matrix) -> int:
    """Its leading dimension if BLAS can read it as column-major, else 0."""
    leading = matrix.column_stride if matrix.columns > 1 else matrix.rows
    return leading if (matrix.row_stride == 1 or matrix.rows == 1) and matrix.rows <= leading <= MAX_SIZE else 0


def can_read(matrix: Matrix) -> bool:
    return max(matrix[:2]) <= MAX_SIZE and bool(leading_dimension(matrix) or leading_dimension(matrix.transposed))


class CublasLauncher:
    scratch_bytes = 0

    def __init__(self, product: Product) -> None:
        from cupy.cuda import cublas, device

        if not all(map(can_read, product[:3])):
            raise ValueError("route is 'cublas', whose sizes and leading dimensions must be under 2**31; use 'auto'")
        self._swapped = not leading_dimension(product.c)  # BLAS cannot transpose C
        a, b, c, itemsize = product = product.transposed if self._swapped else product
        (transpose_a, lda), (transpose_b, ldb), (_, ldc) = map(_as_blas_reads, (a, b, c))
        self._shape, self._leading = (transpose_a, transpose_b, *product.sizes), (lda, ldb, ldc)
        self._gemm, self._type_code = (cublas.sgemm, "f") if itemsize == 4 else (cublas.dgemm, "d")
        self._handle = device.get_cublas_handle  # one for each thread, which CuPy keeps on the current stream

    def __call__(self, a: int, b: int, c: int, alpha: float, beta: float, scratch: int) -> None:
        refuse_capture("gemm through cuBLAS")
        if self._swapped:
            a, b = b, a
        lda, ldb, ldc = self._leading
        scalars = array(self._type_code, (alpha, beta))
        at = scalars.buffer_info()[0]
        self._gemm(self._handle(), *self._shape, at, a, lda, b, ldb, at + scalars.itemsize, c, ldc)


def _as_blas_reads(matrix: Matrix) -> tuple[int, int]:
    """Whether it is transposed (CUBLAS_OP_T is 1), and its leading dimension."""
    leading = leading_dimension(matrix)
    return (0, leading) if leading else (1, leading_dimension(matrix.transposed))
