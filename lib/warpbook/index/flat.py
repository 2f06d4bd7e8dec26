"""`FlatIndex`: a database that is checked and packed once, for any number of exact searches."""

import threading
from typing import Any

import numpy as np

from warpbook.ops.knn import cpu, plan
from warpbook.ops.knn.api import check_options, reachable
from warpbook.ops.knn.results import Results
from warpbook.ops.knn.vectors import METRICS, as_vectors, distance_type, naming_bad_rows, prepare, require_finite
from warpbook.runtime.arrays import Array, ArrayLike, array_module
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.devices import choose_card
from warpbook.runtime.memory import refuse_capture, require_host_memory
from warpbook.runtime.streaming import chunk_slices

JOINED_BYTES = 256 << 20  # each segment costs a search its own launches, so small ones are joined up to this size
_ADDING = threading.Lock()  # shared, since an index with a lock of its own could not be copied or pickled


class FlatIndex:
    """Keeps its own copy of the vectors added. A vector's id is its position among them."""

    def __init__(self, dim: int, *, metric: str = "l2", device: str | None = None) -> None:
        self._dim, self._metric = whole_number(dim, "dim", at_least=1), one_of(metric, "metric", METRICS)
        self._card = choose_card(device)
        self._segments: list[tuple[Array, Any]] = []  # rows and, on a GPU, their tiles; replaced, never changed

    @property
    def dim(self) -> int:
        return self._dim

    @property
    def metric(self) -> str:
        return self._metric

    @property
    def nbytes(self) -> int:
        """The memory that the index holds on its device."""
        return sum(array.nbytes for rows, packed in self._segments for array in packed or [rows])

    def __len__(self) -> int:
        return sum(len(rows) for rows, _ in self._segments)

    def __repr__(self) -> str:
        return f"<FlatIndex of {len(self):,} vectors, dim={self.dim}, metric={self.metric!r}>"

    def add(self, x: ArrayLike) -> None:
        """Appends the rows of `x`. If that fails, the index is as it was."""
        with Call(self._card or "cpu", x) as call, _ADDING:
            if call.card is not None:
                refuse_capture("FlatIndex.add")
            x = as_vectors(x, "x", self.dim)
            if call.card is None:
                require_host_memory(x.shape, x.dtype, "a copy of x")
            placed = call.place(x)
            require_finite(placed, "x")
            segments = list(self._segments)
            for span in chunk_slices(len(x), plan.MAX_TILE_ROWS):
                rows = prepare(placed[span], self.metric)
                rows = rows.copy(order="C") if placed is x or not rows.flags.c_contiguous else rows
                # Joining only segments of like size packs a row a logarithmic number of times.
                while segments and _joinable(segments[-1][0], rows):
                    rows = array_module(rows).concatenate([segments.pop()[0], rows])
                segments.append((rows, self._pack(rows)))
            if call.card is not None:
                array_module(placed).cuda.get_current_stream().synchronize()  # a search may come on another stream
            self._segments = segments

    def _pack(self, rows: Array) -> Any:
        if self._card is None or len(rows) < plan.MIN_FILTERED_ROWS or self.dim > plan.MAX_FILTERED_DIM:
            return None
        from warpbook.ops.knn import exact
        from warpbook.ops.knn import nominating as filtered

        return filtered.pack(self._card, rows, self.metric, distance_type(rows.dtype), exact.Scratch())

    def search(
        self,
        queries: ArrayLike,
        k: int,
        *,
        return_distances: bool = True,
        out: ArrayLike | None = None,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> Any:
        """What `knn` returns for the vectors added so far."""
        k, segments, metric = whole_number(k, "k", at_least=1), self._segments, self.metric
        with Call(self._card or "cpu", queries) as call:
            check_options(call, "FlatIndex.search", max_memory)
            queries = reachable(call, as_vectors(queries, "queries", self.dim))
            types = {distance_type(queries.dtype, rows.dtype) for rows, _ in segments}
            dtype = distance_type(queries.dtype, *types)
            results = Results(call, (queries,), k, metric, dtype, return_distances, out)
            k = min(k, sum(len(rows) for rows, _ in segments))
            if not (k and len(queries)):
                require_finite(queries, "queries")
                return results.collect([])
            if len(types) > 1:  # only some batches were float64, but all distances must be
                queries = queries.astype(np.float64)
            with naming_bad_rows(queries=queries):
                if call.card is None:
                    rows = [rows for rows, _ in segments]
                    return results.collect(cpu.search(queries, rows, k, metric, max_memory, progress))
                from warpbook.ops.knn import gpu

                return results.collect(
                    gpu.search_segments(call.card, queries, segments, k, metric, max_memory, progress)
                )


def _joinable(earlier: Array, later: Array) -> bool:
    small = earlier.nbytes + later.nbytes <= JOINED_BYTES and len(earlier) + len(later) <= plan.MAX_TILE_ROWS
    return bool(small and earlier.dtype == later.dtype and len(earlier) <= 2 * len(later))
