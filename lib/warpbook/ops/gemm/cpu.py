"""GEMM in NumPy: summed in float64 and rounded once, a block at a time."""

from itertools import product

import numpy as np

from warpbook.runtime.arrays import Array
from warpbook.runtime.streaming import chunk_slices

BLOCK = 1024  # 8 MB of float64 for each operand, and sums short enough for float64's own error bound


def multiply(a: Array, b: Array, c: Array, alpha: float, beta: float) -> None:
    (m, n), k = c.shape, a.shape[1]
    with np.errstate(all="ignore"):  # infinity and NaN are results like any other
        for rows, columns in product(chunk_slices(m, BLOCK), chunk_slices(n, BLOCK)):
            block = c[rows, columns]
            total = np.zeros(block.shape)
            for depth in chunk_slices(k, BLOCK):
                total += a[rows, depth].astype(np.float64) @ b[depth, columns].astype(np.float64)
            if k:
                total *= alpha
            if beta:
                total += beta * block.astype(np.float64)
            block[...] = total
