"""A plan's usual call, in the least host time: plain CuPy buffers that plainly fit and lie apart.

It raises no errors of its own. Whatever it is unsure of, it leaves to the plan's full checks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from warpbook.ops.gemm import gpu
from warpbook.ops.gemm.geometry import Product
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import round_up

# From the three buffers, their offsets, alpha, beta and the workspace, to whether it has run the product.
Shortcut = Callable[[Any, Any, Any, Any, float, float, Any], bool]


def shortcut(card: Card, product: Product, launcher: gpu.Launcher, workspace_size: int) -> Shortcut:
    """A closure, without loops, because every lookup and every step here is a percent of the call."""
    import cupy as cp

    ndarray, current_gpu, own_gpu = cp.ndarray, cp.cuda.runtime.getDevice, card.index
    size, alignment = product.itemsize, gpu.SCRATCH_ALIGNMENT
    dtype, strides = np.dtype(f"f{size}"), (size,)
    a_bytes, b_bytes, c_bytes = (size * matrix.extent[1] for matrix in product[:3])
    w_bytes = size * workspace_size

    def locate(buffer: Any, offset: Any, needed: int) -> int:
        """The address of the element at `offset`, if `needed` bytes follow it. Else 0."""
        if type(buffer) is ndarray and buffer.strides == strides and buffer.dtype == dtype and type(offset) is int:
            data, skipped = buffer.data, offset * size
            start: int = data.ptr + skipped
            if 0 <= skipped <= buffer.size * size - needed and data.device_id == own_gpu and not start % size:
                return start
        return 0

    def run(a: Any, b: Any, c: Any, offsets: Any, alpha: float, beta: float, workspace: Any) -> bool:
        if type(offsets) is not tuple or len(offsets) != 3 or current_gpu() != own_gpu:
            return False
        a, b, c = locate(a, offsets[0], a_bytes), locate(b, offsets[1], b_bytes), locate(c, offsets[2], c_bytes)
        if not (a and b and c) or -a_bytes < a - c < c_bytes or -b_bytes < b - c < c_bytes:
            return False
        if not alpha:
            gpu.scale(card, product, c, beta)
        elif not w_bytes:
            launcher(a, b, c, alpha, beta, 0)
        elif workspace is None:
            gpu.launch(launcher, a, b, c, alpha, beta, None)
        else:
            w = locate(workspace, 0, w_bytes)
            if not w or -a_bytes < a - w < w_bytes or -b_bytes < b - w < w_bytes or -c_bytes < c - w < w_bytes:
                return False
            launcher(a, b, c, alpha, beta, round_up(w, alignment))
        return True

    return run
