"""From arrays with `matmul`'s shapes to a `Product`, and from a product too large for one launch to its pieces."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from warpbook.ops.gemm.geometry import Axis, Matrix, Product
from warpbook.runtime.kernels import TILE_ROWS, round_up

Shape = tuple[int, ...]
Offsets = tuple[int, ...]  # in elements: into A, B, the bias and C


class View(NamedTuple):
    """An array without its values. Strides count elements."""

    shape: Shape
    strides: Shape
    aligned: bool = True  # whether it starts at a multiple of 16 bytes


def result_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b or a[-1] != b[-2:][0]:
        raise ValueError(f"a has shape {a} and b {b}; they must be (..., m, k) or (k,), and (..., k, n) or (k,)")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2]) if len(a) > 2 or len(b) > 2 else ()
    except ValueError:
        raise ValueError(f"a has shape {a} and b {b}; the axes before their last two must broadcast") from None
    return (*batch, *a[-2:-1], *b[1:][-1:])


@lru_cache(maxsize=1024)
def product_of_views(
    a: View, b: View, bias: View | None, c: View, dtype: np.dtype[np.inexact], stacks: bool = True
) -> Product:
    """With as few batch axes as will do, the longest first. `stacks` may leave strides that BLAS cannot read."""
    added = _broadcast(bias or View((), ()), c.shape)
    if len(b.shape) == 1:
        b, added, c = (_with_axis(x, len(x.shape)) for x in (b, added, c))
    if len(a.shape) == 1:
        a, added, c = (_with_axis(x, len(x.shape) - 1) for x in (a, added, c))
    batch = c.shape[:-2]
    views = [_broadcast(x, batch + x.shape[-2:]) for x in (a, b, added, c)]
    axes = _merged([Axis(size, *(x.strides[i] for x in views)) for i, size in enumerate(batch) if size != 1])
    left, right, addend, result = (_matrix(x, dtype.itemsize) for x in views)
    product = Product(left, right, result, dtype, bias and addend, tuple(sorted(axes, key=lambda x: -x.size)))
    return _stack_rows(_stack_rows(product).transposed).transposed if stacks else product


def _broadcast(x: View, shape: Shape) -> View:
    missing = len(shape) - len(x.shape)
    kept = (step if size == full else 0 for size, full, step in zip(x.shape, shape[missing:], x.strides, strict=True))
    return View(shape, (0,) * missing + tuple(kept), x.aligned)


def _with_axis(x: View, at: int) -> View:
    return View((*x.shape[:at], 1, *x.shape[at:]), (*x.strides[:at], 0, *x.strides[at:]), x.aligned)


def _matrix(x: View, itemsize: int) -> Matrix:
    steps = (step for size, step in zip(x.shape[:-2], x.strides, strict=False) if size > 1)
    aligned = x.aligned and not any(step * itemsize % 16 for step in steps)
    return Matrix(x.shape[-2], x.shape[-1], x.strides[-2], x.strides[-1], aligned)


def _merged(axes: list[Axis]) -> list[Axis]:
    """Joins two axes wherever one carries on from the other in every array."""
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda x: abs(x.c)):
        if merged and axis[1:] == tuple(merged[-1].size * step for step in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return merged


def _stack_rows(product: Product) -> Product:
    """Matrices that share one B, and whose rows carry on from each other's, are one tall matrix."""
    m, bias = product.c.rows, product.bias or Matrix(0, 0, 0, 0)
    for axis in product.axes:
        stacked = [(product.a, axis.a), (bias, axis.bias), (product.c, axis.c)]
        if not axis.b and (m == 1 or all(step == m * x.row_stride for x, step in stacked)):
            a, bias, c = (x._replace(rows=m * axis.size, row_stride=step // max(m, 1)) for x, step in stacked)
            others = tuple(x for x in product.axes if x is not axis)
            return _stack_rows(product._replace(a=a, bias=product.bias and bias, c=c, axes=others))
    return product


def pieces(product: Product, most_axes: int, fits: Callable[[Product], bool]) -> Iterator[tuple[Product, Offsets]]:
    """Cuts along the batch, and then into panels of C, until each piece fits or is a single tile."""
    pending: list[tuple[Product, Offsets]] = [(product, (0, 0, 0, 0))]
    while pending:
        piece, start = pending.pop()
        if len(piece.axes) <= most_axes and (fits(piece) or max(piece.count * TILE_ROWS, *piece.c[:2]) <= TILE_ROWS):
            yield piece, start
        else:
            first, second, apart = _halves(piece)
            pending += [(second, tuple(map(sum, zip(start, apart, strict=True)))), (first, start)]


def _halves(product: Product) -> tuple[Product, Product, Offsets]:
    """Two halves, and how far the second lies from the first."""
    if product.axes:
        *others, axis = product.axes
        sizes = (axis.size // 2, axis.size - axis.size // 2)
        first, second = (
            product._replace(axes=(*others, axis._replace(size=size)) if size > 1 else tuple(others)) for size in sizes
        )
        return first, second, tuple(sizes[0] * step for step in axis[1:])
    a, c, bias = product.a, product.c, product.bias
    if c.columns > c.rows:
        first, second, (in_b, in_a, in_bias, in_c) = _halves(product.transposed)
        return first.transposed, second.transposed, (in_a, in_b, in_bias, in_c)
    top = round_up(c.rows // 2, TILE_ROWS)
    first, second = (
        product._replace(a=a._replace(rows=rows), c=c._replace(rows=rows), bias=bias and bias._replace(rows=rows))
        for rows in (top, c.rows - top)
    )
    return first, second, (top * a.row_stride, 0, top * bias.row_stride if bias else 0, top * c.row_stride)
