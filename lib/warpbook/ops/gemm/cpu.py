"""GEMM in NumPy: summed in float64 and rounded once, a block at a time."""

from itertools import product

import numpy as np

from warpbook.runtime.arrays import Array
from warpbook.runtime.streaming import chunk_slices

BLOCK = 1024  # 8 MB of float64 for each operand, and sums short enough for float64's own error bound


def multiply(a: Array, b: Array, bias: Array | None, c: Array, alpha: complex, beta: complex) -> None:
    bias = np.broadcast_to(-0.0 if bias is None else bias, c.shape)  # adding -0 changes nothing
    if b.ndim == 1:
        b, bias, c = b[:, None], bias[..., None], c[..., None]
    if a.ndim == 1:
        a, bias, c = a[None], bias[..., None, :], c[..., None, :]
    arrays = [np.broadcast_to(x, c.shape[:-2] + x.shape[-2:]) for x in (a, b)] + [bias, c]
    if c.ndim == 2:
        arrays = [x[None] for x in arrays]
    *outer, count, m, n = arrays[-1].shape
    at_once = max(1, BLOCK**2 // max(m * n, (m + n) * a.shape[-1]))  # small matrices go many to a block
    with np.errstate(all="ignore"):  # infinity and NaN are results like any other
        for index, stack in product(np.ndindex(*outer), chunk_slices(count, at_once)):
            a, b, bias, c = (x[index][stack] for x in arrays)
            _multiply_stack(a, b, bias, c, alpha, beta)


def _multiply_stack(a: Array, b: Array, bias: Array, c: Array, alpha: complex, beta: complex) -> None:
    (_, m, n), k, wide = c.shape, a.shape[-1], np.promote_types(c.dtype, np.float64)
    for rows, columns in product(chunk_slices(m, BLOCK), chunk_slices(n, BLOCK)):
        block = c[:, rows, columns]
        total = np.zeros(block.shape, wide)
        for depth in chunk_slices(k, BLOCK):
            total += a[:, rows, depth].astype(wide) @ b[:, depth, columns].astype(wide)
        if k and alpha != 1:
            total *= alpha
        if beta:
            total += beta * block.astype(wide)
        total += bias[:, rows, columns]
        block[...] = total
