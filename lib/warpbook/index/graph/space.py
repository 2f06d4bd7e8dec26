"""Where centres are learnt and met: in float32 and at sizes near 1, whatever the vectors' type, scale and metric."""

from typing import NamedTuple

import numpy as np

from warpbook.ops.kmeans import sample, steps_for
from warpbook.runtime.arrays import Array, array_module, to_host
from warpbook.runtime.call import Call

ORIGIN_ROWS = 101  # Their median is near enough to that of all.
FARTHEST = 1e12  # of a value that is trained on


class Space(NamedTuple):
    call: Call
    origin: Array
    scale: float
    is_unit: bool

    @classmethod
    def around(cls, call: Call, x: Array, is_unit: bool) -> "Space":
        some = to_host(sample(x, ORIGIN_ROWS, 0)).astype(np.float64)
        origin, dtype = np.median(some, axis=0) * (not is_unit), np.result_type(x.dtype, np.float32)
        size = float(np.median(abs(some - origin).max(axis=1))) or 1.0
        return cls(call, call.place(origin.astype(dtype)), min(1 / size, float(np.finfo(dtype).max)), is_unit)

    @np.errstate(all="ignore")  # An outlier that overflows can only lower the recall, which is measured.
    def __call__(self, x: Array) -> Array:
        """A contiguous copy on the device."""
        xp = array_module(x := self.call.place(x))
        moved = xp.subtract(x, self.origin, out=xp.empty(x.shape, self.origin.dtype))
        moved *= self.scale
        moved = moved.astype(np.float32, copy=False)
        if self.is_unit:
            moved /= xp.maximum(xp.sqrt(squared_lengths(moved)), 1e-30)[:, None]
        return moved

    def training_rows(self, x: Array, centres: int, each: int, budget: int) -> Array:
        """So many finite rows for each centre, or as many as the budget has room to train on."""
        return self.clipped(sample(x, max(centres, min(each * centres, budget // ((x.itemsize + 4) * x.shape[1]))), 1))

    def clipped(self, x: Array) -> Array:
        """As a call gives them, but with no distance beyond float32."""
        xp = array_module(rows := self(x))
        return xp.fmin(xp.fmax(rows, -FARTHEST, out=rows), FARTHEST, out=rows)


def squared_lengths(x: Array) -> Array:
    return steps_for(x).squared_distances(x, array_module(x).zeros_like(x[:1]), None).astype(np.float32)
