"""Rows that are checked and packed once, for any number of exact searches on either device."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from warpbook.ops.knn import cpu, gpu, plan
from warpbook.ops.knn.request import Request
from warpbook.runtime.arrays import Array, array_module, is_cupy
from warpbook.runtime.devices import Card
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.filters import RowFilter
from warpbook.search.ranges import RangeCollector, Ranges, farthest_within
from warpbook.search.vectors import Blocks, Segment, distance_type, require_finite

JOINED_BYTES = 256 << 20  # each segment costs a search its own launches, so small ones are joined up to this size
WIDENED_BYTES = 4 << 20  # the same for segments of different types, since a type that holds both takes more memory
# Packing this much again takes no longer than the rest of an add does, and less than a further segment costs a search.
SLIGHT_BYTES, SLIGHT_BYTES_ON_GPU = 128 << 10, 64 << 20
UNFILTERED = RowFilter()


@dataclass(frozen=True)
class StoredRows:
    """Numbered from 0 in the order given. It never changes, so searches may run while another thread appends.

    Call its methods inside a `Call` on its device. To pickle it, keep `chunks`, and append them again.
    """

    card: Card | None
    dim: int
    metric: str
    segments: tuple[Segment, ...] = ()

    @classmethod
    def in_place(cls, card: Card | None, rows: Array, metric: str) -> "StoredRows":
        """For one search, with nothing copied or packed ahead. The rows may lie on the host."""
        return cls(card, rows.shape[1], metric, (Segment(rows),))

    def __len__(self) -> int:
        return sum(len(segment.rows) for segment in self.segments)

    @property
    def chunks(self) -> list[Array]:
        """The rows in order, in arrays that may differ in type and must not be changed."""
        return [segment.rows for segment in self.segments]

    @property
    def nbytes(self) -> int:
        arrays = {id(x): x for rows, packed in self.segments for x in (rows, *(packed or ()))}
        return sum(array.nbytes for array in arrays.values())

    def distance_type(self, queries: Array) -> np.dtype[Any]:
        return distance_type(queries.dtype, *{segment.rows.dtype for segment in self.segments})

    def appended(self, x: Array, *, copy: bool = True) -> "StoredRows":
        """With the rows of `x` too, which are finite and lie on the device. Without `copy` it may keep `x` itself."""
        segments, xp = list(self.segments), array_module(x)
        for span in chunk_slices(len(x), plan.MAX_TILE_ROWS):
            rows = x[span].copy(order="C") if copy or not x.flags.c_contiguous else x[span]
            # Joining only segments of like size packs a row a logarithmic number of times.
            while segments and _joinable(segments[-1].rows, rows):
                earlier = segments.pop().rows
                dtype = _type_for_both(earlier, rows)
                rows = xp.concatenate([earlier.astype(dtype, copy=False), rows.astype(dtype, copy=False)])
            packed = cpu.pack(rows, self.metric) if self.card is None else gpu.pack(self.card, rows, self.metric)
            segments.append(Segment(rows, packed))
        if self.card is not None:
            cp.cuda.get_current_stream().synchronize()  # a search may come on another stream
        return replace(self, segments=tuple(segments))

    def take(self, numbers: Array) -> Array:
        """The rows with these numbers, in a type that holds them all. Few numbers are best given on the host."""
        xp, own, chunks = cp if self.card else np, array_module(numbers), self.chunks
        if len(chunks) == 1:
            return chunks[0][xp.asarray(numbers)]
        dtype = np.result_type(*(rows.dtype for rows in chunks)) if chunks else np.float32
        taken, start = xp.empty((len(numbers), self.dim), dtype), 0
        for rows in chunks:
            if len(here := own.flatnonzero((numbers >= start) & (numbers < start + len(rows)))):
                taken[xp.asarray(here)] = rows[xp.asarray(numbers[here] - start)]
            start += len(rows)
        return taken

    def nearest(
        self,
        queries: Array,
        k: int,
        permitted: RowFilter = UNFILTERED,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> Blocks:
        """Distances and row numbers, for `Results.collect`. Needs a query and a row. Raises NotFiniteError."""
        queries, segments, k = self._widened(queries), list(self.segments), min(k, len(self))
        if self.card is None:
            return cpu.nearest(queries, segments, k, self.metric, permitted, max_memory, progress)
        request = Request(self.card, queries, segments, self.metric, None, max_memory, progress)
        return gpu.nearest(request, k, permitted)

    def within(
        self,
        queries: Array,
        radius: float,
        permitted: RowFilter = UNFILTERED,
        max_results: int | None = None,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> Ranges:
        """The row numbers within a radius from `as_radius`, on the device. Raises NotFiniteError."""
        dtype = self.distance_type(queries)
        hits = RangeCollector(cp if self.card else np, len(queries), self.metric, dtype, max_results)
        limit = farthest_within(radius, self.metric, dtype)
        queries, segments = self._widened(queries), list(self.segments)
        if not (len(self) and len(queries)):
            require_finite(queries, "queries")
        elif self.card is None:
            cpu.within(queries, segments, limit, self.metric, permitted, hits, max_memory, progress)
        else:
            request = Request(self.card, queries, segments, self.metric, None, max_memory, progress)
            gpu.within(request, limit, permitted, hits)
        return hits.finish()

    def _widened(self, queries: Array) -> Array:
        """If only some batches were float64, all distances must be."""
        mixed = len({distance_type(queries.dtype, segment.rows.dtype) for segment in self.segments}) > 1
        return queries.astype(np.float64) if mixed else queries


def _type_for_both(earlier: Array, later: Array) -> np.dtype[Any]:
    return earlier.dtype if earlier.dtype == later.dtype else distance_type(earlier.dtype, later.dtype)


def _joinable(earlier: Array, later: Array) -> bool:
    most = JOINED_BYTES if earlier.dtype == later.dtype else WIDENED_BYTES
    joined_bytes = (earlier.size + later.size) * _type_for_both(earlier, later).itemsize
    small = joined_bytes <= most and len(earlier) + len(later) <= plan.MAX_TILE_ROWS
    slight = earlier.nbytes <= (SLIGHT_BYTES_ON_GPU if is_cupy(earlier) else SLIGHT_BYTES)
    return bool(small and (slight or len(earlier) <= 2 * len(later)))
