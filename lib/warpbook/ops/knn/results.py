"""Gathers the neighbours found for each block of queries into what a public call returns."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from warpbook.ops.knn.vectors import Found, padding
from warpbook.runtime.arrays import Array, ArrayLike, array_module, is_cupy
from warpbook.runtime.call import Call


class Results:
    """Made before the search, so that a wrong `out` or a k beyond memory is refused at once."""

    def __init__(
        self,
        call: Call,
        inputs: tuple[Array, ...],
        k: int,
        metric: str,
        dtype: DTypeLike,
        return_distances: bool,
        out: ArrayLike | None = None,
    ) -> None:
        if out is not None and return_distances and not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError(f"out is a {type(out).__name__}; it must be a pair of arrays, (distances, ids)")
        self._call, self._shape = call, (len(inputs[0]), k)
        self._padding = (padding(metric, dtype), -1)
        outs = (None, None) if out is None else out if return_distances else (None, out)
        self._outs = {part: outs[part] for part in ((0, 1) if return_distances else (1,))}
        self._arrays = {
            part: call.output(given, self._shape, (dtype, np.int64)[part], host=not is_cupy(inputs[0]))
            for part, given in self._outs.items()
        }
        if out is not None:
            _require_apart([*self._arrays.values()], inputs)

    def collect(self, blocks: Iterable[tuple[slice, Found]]) -> Any:
        """Blocks may have fewer than k columns, and there may be none."""
        width = 0
        for rows, found in blocks:
            width = found[1].shape[1]
            for part, array in self._arrays.items():
                if found[part].shape == self._shape and self._outs[part] is None:
                    self._arrays[part] = found[part]
                else:
                    array[rows, :width] = found[part] if is_cupy(array) == is_cupy(found[part]) else found[part].get()
        if width < self._shape[1]:
            for part, array in self._arrays.items():
                array[:, width:] = self._padding[part]
        results = tuple(self._call.result(array, self._outs[part]) for part, array in self._arrays.items())
        return results if len(results) == 2 else results[0]


def _require_apart(outputs: list[Array], inputs: tuple[Array, ...]) -> None:
    for number, output in enumerate(outputs):
        for other in (*inputs, *outputs[:number]):
            if is_cupy(output) == is_cupy(other) and array_module(output).may_share_memory(output, other):
                raise ValueError("out overlaps another argument; each array in it must have its own memory")
