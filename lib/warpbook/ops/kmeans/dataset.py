"""The rows that `kmeans` clusters: kept on the device if they fit, and otherwise streamed through it on every pass."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from warpbook.ops.kmeans import cpu, gpu, plan
from warpbook.ops.kmeans.steps import Rows, Steps
from warpbook.runtime.arrays import Array, array_module, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.memory import available_bytes, rows_that_fit, scratch_budget
from warpbook.runtime.streaming import stream_rows


class Chunk(NamedTuple):
    numbers: slice
    rows: Rows
    weights: Array | None


class Dataset:
    """Rows as float32, at unit length if `spherical`, with their weights.

    An array with a value for each row, such as the labels, belongs to `xp`: it stays on the host if the rows do.
    """

    def __init__(
        self,
        call: Call,
        x: Array,
        weights: Array | None,
        k: int,
        spherical: bool,
        max_memory: int | None,
        origin: Array | None = None,
    ) -> None:
        """`weights` are float64, of which the largest is 1. An `origin` is subtracted before rounding to float32."""
        self.steps: Steps = cpu if call.card is None else gpu
        self.call, self.spherical, self.max_memory, self._k = call, spherical, max_memory, k
        self._origin = origin
        if call.card is not None:
            gpu.compile_clustering(call.card, x.shape[1], spherical)
        self._chunk_rows = self._rows_at_a_time(x)
        self.whole: Rows | None = None  # all rows, if they stay on the device
        if self._chunk_rows >= len(x):
            x = self._converted(call.place(x))
            self.whole = self.steps.Rows(x, k, spherical)
        self._x, self.xp = x, array_module(x)
        self.weights = None if weights is None else self.beside_rows(weights)
        if spherical:
            self._ignore_zero_rows()

    def __len__(self) -> int:
        return len(self._x)

    @property
    def dim(self) -> int:
        return int(self._x.shape[1])

    def chunks(self) -> Iterator[Chunk]:
        """One pass over the rows. A chunk lies on the device, and serves until the next one is asked for."""
        if self.whole is not None:
            yield Chunk(slice(None), self.whole, self.weights)
            return
        for numbers, values, _ in stream_rows(self.call.card, self._x, self._chunk_rows):
            weights = None if self.weights is None else self.call.place(self.weights[numbers])
            yield Chunk(numbers, self.steps.Rows(self._converted(values), self._k, self.spherical), weights)

    def take(self, numbers: Array) -> Array:
        """The rows with these numbers, on the device."""
        rows = self._x[self.beside_rows(numbers)]
        return rows if self.whole else self._converted(self.call.place(rows))

    def beside_rows(self, array: Array) -> Array:
        """`array` as one of `xp`'s."""
        return to_host(array) if self.xp is np else self.call.place(array)

    def sums(self, labels: Array, k: int) -> Array:
        """`cluster_sums` of all rows, on the device."""
        return sum(
            self.steps.cluster_sums(rows.values, self.call.place(labels[numbers]), k, weights)
            for numbers, rows, weights in self.chunks()
        )

    def _converted(self, x: Array) -> Array:
        xp = array_module(x)
        with np.errstate(over="ignore", invalid="ignore"):  # `Rows` refuses what is not finite
            if self._origin is not None:
                x = xp.subtract(x, self._origin, out=xp.empty(x.shape, np.float32))
            x = xp.ascontiguousarray(x, np.float32)
            if self.spherical:
                lengths = xp.sqrt(self._squared_lengths(x))
                x = xp.multiply(x, 1 / xp.where(lengths > 0, lengths, 1)[:, None], out=xp.empty_like(x))
        return x

    def _squared_lengths(self, x: Array) -> Array:
        return self.steps.squared_distances(x, array_module(x).zeros_like(x[:1]), None)

    def _ignore_zero_rows(self) -> None:
        """They have no direction, and so must not attract a centre."""
        lengths = [self.beside_rows(self._squared_lengths(chunk.rows.values)) for chunk in self.chunks()]
        has_direction = self.xp.concatenate(lengths) > 0
        if not has_direction.all():
            weights = has_direction.astype(np.float64) * (1 if self.weights is None else self.weights)
            self.weights = weights if weights.any() else self.weights

    def _rows_at_a_time(self, x: Array) -> int:
        card, (rows, dim) = self.call.card, x.shape
        uploaded = x.itemsize * dim if card is not None and not is_cupy(x) else 0
        copies = int(x.dtype != np.float32 or not x.flags.c_contiguous) + self.spherical
        row_bytes, centre_bytes = uploaded + 4 * dim * copies, plan.centre_bytes(self._k, dim)
        needed = centre_bytes + rows * row_bytes + plan.scratch_bytes(card, rows, self._k, dim)
        if self.max_memory is not None:
            fits = needed <= self.max_memory
        elif card is None:
            fits = rows * row_bytes <= scratch_budget(None, None)
        else:
            fits = needed <= available_bytes(needed)
        if fits:
            return int(rows)
        # A chunk's arrays are still held while the next one's are made. The default budget is for chunks alone.
        chunk_row_bytes = 2 * (row_bytes + plan.scratch_bytes(card, 1, self._k, dim))
        fitting = rows_that_fit(card, self.max_memory, chunk_row_bytes, centre_bytes if self.max_memory else 0)
        return int(min(fitting, max(1, rows - 1)))
