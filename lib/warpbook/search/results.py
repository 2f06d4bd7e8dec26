"""Gathers the neighbours found for each block of queries into what a public call returns."""

from typing import Any

import numpy as np

from warpbook.runtime.arrays import Array, ArrayLike, as_output, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.search.vectors import Blocks, padding

SMALL_RESULT = 1 << 22  # neighbours; so few surely fit, and a search that finds them in one block needs no copy


class Results:
    """Made before the search, so that a wrong `out` or a k beyond memory is refused at once."""

    def __init__(
        self,
        call: Call,
        inputs: tuple[Array, ...],
        k: int,
        metric: str,
        dtype: np.dtype[Any],
        return_distances: bool,
        out: ArrayLike | None = None,
    ) -> None:
        if out is not None and return_distances and not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError(f"out is a {type(out).__name__}; it must be a pair of arrays, (distances, ids)")
        self._call, self._shape, self._on_host = call, (len(inputs[0]), k), not is_cupy(inputs[0])
        self._inputs, self._metric, self._dtypes = inputs, metric, (dtype, np.int64)
        outs = (None, None) if out is None else out if return_distances else (None, out)
        self._outs = {part: outs[part] for part in ((0, 1) if return_distances else (1,))}
        self._arrays: dict[int, Array] = {}
        if out is not None or len(inputs[0]) * k > SMALL_RESULT:
            self._allocate()

    def _allocate(self) -> None:
        if self._arrays:
            return
        others = dict(zip(("queries", "database", "candidate_rows"), self._inputs, strict=False))
        for part, given in self._outs.items():
            dtype = self._dtypes[part]
            self._arrays[part] = self._call.output(given, self._shape, dtype, apart_from=others, host=self._on_host)
            if given is not None:
                others["its own distances"] = as_output(given, "out")

    def collect(self, blocks: Blocks) -> Any:
        """Blocks may have fewer than k columns, and there may be none."""
        width = 0
        for rows, found in blocks:
            width = found[1].shape[1]
            if found[1].shape == self._shape and not self._arrays:
                self._arrays = {part: found[part] for part in self._outs}
                continue
            self._allocate()
            for part, array in self._arrays.items():
                array[rows, :width] = found[part] if is_cupy(array) == is_cupy(found[part]) else to_host(found[part])
        if width < self._shape[1]:
            self._allocate()
            for part, array in self._arrays.items():
                array[:, width:] = (padding(self._metric, self._dtypes[0]), -1)[part]
        results = [self._call.result(array, self._outs[part]) for part, array in self._arrays.items()]
        return tuple(results) if len(results) == 2 else results[0]


def outputs(out: ArrayLike | None) -> tuple[ArrayLike, ...]:
    """The arrays in a search's `out`, for its `Call`."""
    return tuple(out) if isinstance(out, tuple | list) else (out,)
