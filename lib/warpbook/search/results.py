"""Gathers the neighbours found for each block of queries into what a public call returns."""

from typing import Any

import numpy as np

from warpbook.runtime.arrays import Array, ArrayLike, as_output, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import download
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
        self._outs = (out or (None, None)) if return_distances else (out,)
        self._skipped = 2 - len(self._outs)  # of the pair (distances, ids)
        self._arrays: list[Array] = []
        if out is not None or len(inputs[0]) * k > SMALL_RESULT:
            self._allocate()

    def _allocate(self) -> list[Array]:
        others = dict(zip(("queries", "database", "candidate_rows"), self._inputs, strict=False))
        for given, dtype in zip(self._outs, self._dtypes[self._skipped :], strict=True):
            self._arrays.append(self._call.output(given, self._shape, dtype, apart_from=others, host=self._on_host))
            if given is not None:
                others["its own distances"] = as_output(given, "out")
        return self._arrays

    def collect(self, blocks: Blocks) -> Any:
        """Blocks may have fewer than k columns, and there may be none."""
        width = 0
        for rows, found in blocks:
            width, parts = found[1].shape[1], list(found[self._skipped :])
            if found[1].shape == self._shape and not self._arrays and isinstance(rows, slice):
                self._arrays = parts
                continue
            for array, part in zip(self._arrays or self._allocate(), parts, strict=True):
                if is_cupy(part) and not is_cupy(array) and isinstance(rows, slice) and part.size > SMALL_RESULT:
                    download(cp.ascontiguousarray(part), array[rows, :width])
                else:
                    array[rows, :width] = part if is_cupy(array) == is_cupy(part) else to_host(part)
        if width < self._shape[1]:
            missing = (padding(self._metric, self._dtypes[0]), -1)[self._skipped :]
            for array, value in zip(self._arrays or self._allocate(), missing, strict=True):
                array[:, width:] = value
        results = tuple(map(self._call.result, self._arrays, self._outs))
        return results[0] if self._skipped else results


def outputs(out: ArrayLike | None) -> tuple[ArrayLike, ...]:
    """The arrays in a search's `out`, for its `Call`."""
    return tuple(out) if isinstance(out, tuple | list) else (out,)
