"""Describes a 2-D CuPy array to the kernels that read it where it lies, through cuda/matrix.cuh."""

from warpbook.runtime.arrays import Array
from warpbook.runtime.compiler import SHARED_HEADERS
from warpbook.runtime.structs import Pointer, Struct, i64


class Matrix(Struct, source=SHARED_HEADERS / "matrix.cuh", name="Matrix<float>"):
    data: Pointer
    rows: i64
    dim: i64
    row_stride: i64  # in values
    column_stride: i64


def matrix(array: Array) -> Matrix:
    (rows, dim), (row_bytes, column_bytes), size = array.shape, array.strides, array.itemsize
    return Matrix(data=array, rows=rows, dim=dim, row_stride=row_bytes // size, column_stride=column_bytes // size)


def layout(array: Array) -> str:
    """The `Layout` by which a kernel reads it best."""
    (row_stride, column_stride), size = array.strides, array.itemsize
    if column_stride == size and not array.shape[1] % 4 and not (array.data.ptr | row_stride) % min(16, 4 * size):
        return "ALIGNED_ROWS"
    return "COLUMNS" if abs(row_stride) < abs(column_stride) else "ROWS"
