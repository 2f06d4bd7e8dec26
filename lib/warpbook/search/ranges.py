"""The flat result of a range search, and the error when it is too large."""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from warpbook.runtime.arrays import Array, array_module
from warpbook.runtime.call import Call
from warpbook.runtime.checks import whole_number
from warpbook.runtime.memory import DEFAULT_SCRATCH_BYTES, free_gpu_bytes, require_host_memory
from warpbook.search.vectors import descends

BYTES_PER_RESULT = 80  # its query, distance and id: as found, joined and sorted, and what sorting takes


class Ranges(NamedTuple):
    """Query i owns offsets[i]:offsets[i + 1] of the others, nearest first."""

    offsets: Array
    distances: Array
    ids: Array

    def result(self, call: Call) -> tuple[Any, Any, Any]:
        """As a public call returns it."""
        return call.result(self.offsets), call.result(self.distances), call.result(self.ids)


def as_radius(radius: Any) -> float:
    if getattr(radius, "shape", None) == ():
        radius = radius.item()
    if isinstance(radius, bool) or not isinstance(radius, Real):
        raise TypeError(f"radius is a {type(radius).__name__}; it must be one number")
    if math.isnan(radius):
        raise ValueError("radius is nan; it must be a number")
    return float(radius)


def farthest_within(radius: float, metric: str, dtype: Any) -> float:
    """The last value of `dtype` strictly within the radius: below it for a distance, and above it for a score."""
    sign = -1 if descends(metric) else 1
    with np.errstate(over="ignore"):
        rounded = np.dtype(dtype).type(sign * radius)
        return sign * float(rounded if float(rounded) < sign * radius else np.nextafter(rounded, -np.inf))


def keys(distances: Array, metric: str) -> Array:
    """Integers that rise with the distance, or fall with the score. CuPy would take subnormal floats for 0."""
    bits = distances.view(f"i{distances.itemsize}")
    magnitudes = bits & np.iinfo(bits.dtype).max
    return array_module(bits).where(bits >= 0 if descends(metric) else bits < 0, -magnitudes, magnitudes)


def are_within(distances: Array, limit: float, metric: str) -> Array:
    """Which of them are at `limit`, from `farthest_within`, or nearer."""
    return keys(distances, metric) <= keys(np.array([limit], distances.dtype), metric)[0]


class RangeCollector:
    """Takes the hits of a range search in any order, on the host or the current GPU, and sorts them at the end.

    Once there are too many it only counts, so that the error can say how many there are.
    """

    def __init__(self, xp: Any, queries: int, metric: str, dtype: Any, max_results: int | None) -> None:
        self._most = None if max_results is None else whole_number(max_results, "max_results")
        self._xp, self._queries, self._metric, self._dtype = xp, queries, metric, dtype
        self._parts: list[tuple[Array, Array, Array]] = []
        self._count, self._fits = 0, True

    def reserve(self, count: int) -> bool:
        """Counts that many more hits. If it returns True they must then be given to `keep`."""
        self._count += count
        self._fits = self._fits and self._has_memory()
        keeps = self._fits and (self._most is None or self._count <= self._most)
        if not keeps:
            self._parts.clear()
        return keeps

    def keep(self, queries: Array, distances: Array, ids: Array) -> None:
        """Three flat arrays: each hit's query number, distance and id."""
        self._parts.append((queries, distances, ids))

    def add(self, queries: Array, distances: Array, ids: Array) -> None:
        if self.reserve(len(ids)):
            self.keep(queries, distances, ids)

    def finish(self) -> Ranges:
        """Ties go to the lower id."""
        if self._most is not None and self._count > self._most:
            raise ValueError(f"the radius holds {self._count:,} results, but max_results is {self._most:,}")
        if not self._fits:
            needed = self._count * BYTES_PER_RESULT
            raise MemoryError(f"the radius holds {self._count:,} results, which need {needed:,} bytes; narrow it")
        xp = self._xp
        parts = self._parts or [(xp.empty(0, np.int64), xp.empty(0, self._dtype), xp.empty(0, np.int64))]
        queries, distances, ids = (xp.concatenate(arrays) for arrays in zip(*parts, strict=True))
        ranks = keys(distances, self._metric)
        distances[ranks == 0] = 0  # and not -0
        order = _order(queries, ranks, ids)
        offsets = xp.searchsorted(queries[order], xp.arange(self._queries + 1)).astype(np.int64)
        return Ranges(offsets, distances[order], ids[order].astype(np.int64, copy=False))

    def _has_memory(self) -> bool:
        needed = self._count * BYTES_PER_RESULT
        if needed <= DEFAULT_SCRATCH_BYTES:  # asking the driver is slow
            return True
        if self._xp is not np:
            held = sum(array.nbytes for part in self._parts for array in part)
            return bool(needed - held <= free_gpu_bytes())
        try:
            require_host_memory((needed,), np.uint8, "the result")
        except MemoryError:
            return False
        return True


def _order(queries: Array, ranks: Array, ids: Array) -> Array:
    """By query, then distance, then id. CuPy's lexsort wants one type for all keys, so this is three stable sorts."""
    xp = array_module(ids)
    order = xp.argsort(ids, kind="stable")
    for key in (ranks, queries):
        order = order[xp.argsort(key[order], kind="stable")]
    return order
