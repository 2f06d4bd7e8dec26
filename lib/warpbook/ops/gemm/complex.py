"""A complex product as one real product, on the same kernels.

A row of A, read as real numbers, is a b a b ... So (a + ib)(c + id) is that row times a matrix with twice B's rows:

    [a b] [ c  d]  =  [ac - bd   ad + bc]
          [-d  c]

B is *expanded* into that matrix. A and C are used where they lie if their rows are contiguous, and otherwise copied.
"""

from typing import Literal, NamedTuple

import numpy as np

from warpbook.ops.gemm.geometry import Matrix, Product
from warpbook.ops.gemm.tilings import SCRATCH_ALIGNMENT
from warpbook.runtime.kernels import round_up

COMBINED_SIDE = 16  # of the square that a block of complex.cu takes


class AsReal(NamedTuple):
    """The plan for a complex product on our kernels."""

    swapped: bool  # whether it computes Bᵀ Aᵀ, and so expands A


class Copies(NamedTuple):
    """Bytes of scratch for each matrix, in order. 0 means that it is used where it lies."""

    a: int
    b: int
    c: int


def as_real(product: Product) -> AsReal:
    """Whichever way round copies less."""
    return AsReal(sum(copies(product.transposed)) < sum(copies(product)))


def copies(product: Product) -> Copies:
    (m, n, k), (a_count, b_count) = product.sizes, product.distinct
    a = 0 if _has_contiguous_rows(product.a) else a_count * m * k
    c = 0 if _has_contiguous_rows(product.c) else product.count * m * n
    return Copies(*(round_up(values * product.itemsize, SCRATCH_ALIGNMENT) for values in (a, 2 * b_count * k * n, c)))


def _has_contiguous_rows(matrix: Matrix) -> bool:
    return matrix.column_stride == 1 or matrix.columns == 1


def with_copies(product: Product) -> Product:
    """With each copy in its matrix's place. B's rows lie twice as far apart, to leave room for the expansion."""
    for name, size in copies(product)._asdict().items():
        if size:
            rows, columns = getattr(product, name)[:2]
            row_stride = 2 * columns if name == "b" else columns
            stride, axes = rows * row_stride, []
            dense = Matrix(
                rows, columns, row_stride, 1, aligned=not product.axes or stride * product.itemsize % 16 == 0
            )
            for axis in product.axes:
                axes.append(axis._replace(**{name: stride}) if getattr(axis, name) else axis)
                stride *= axis.size if getattr(axis, name) else 1
            product = product._replace(**{name: dense}, axes=tuple(axes))  # type: ignore[arg-type]
    return product


def real_type(dtype: np.dtype[np.inexact]) -> np.dtype[np.inexact]:
    return np.dtype(dtype.char.lower())


def real_product(product: Product) -> Product:
    """What the real kernels multiply, once the copies are made. It leaves the bias out."""
    a, b, c, dtype, _, axes = with_copies(product)
    a, c = (Matrix(x.rows, 2 * x.columns, 2 * x.row_stride, 1, x.aligned) for x in (a, c))
    b = Matrix(2 * b.rows, 2 * b.columns, b.row_stride, 1, b.aligned)
    axes = tuple(x._replace(a=2 * x.a, b=2 * x.b, bias=0, c=2 * x.c) for x in axes)
    return Product(a, b, c, real_type(dtype), None, axes)


def copy_of(product: Product, name: Literal["a", "b"]) -> Product:
    """For the kernel `combine`, from that operand to its copy. Only its A and C count."""
    copied = with_copies(product)
    axes = (
        x._replace(a=getattr(x, name), b=0, bias=0, c=getattr(y, name))
        for x, y in zip(product.axes, copied.axes, strict=True)
        if getattr(x, name)
    )
    return product._replace(a=getattr(product, name), c=getattr(copied, name), bias=None, axes=tuple(axes))


def copy_back(product: Product) -> Product:
    """Likewise from the copy of C to C."""
    copied = with_copies(product)
    axes = (x._replace(a=y.c) for x, y in zip(product.axes, copied.axes, strict=True))
    return product._replace(a=copied.c, axes=tuple(axes))
