"""The exact indexes, over `FlatIndex`."""

from typing import Any, Self

import numpy as np

from warpbook.faiss.base import Found, NativeBacked, Ranges, in_order_of_id, padded
from warpbook.faiss.conventions import METRIC_INNER_PRODUCT, METRIC_L2, Vector, metric_name, runtime_errors
from warpbook.faiss.selectors import IDSelector, SearchParameters
from warpbook.index import FlatIndex, layers
from warpbook.ops.knn import rerank
from warpbook.runtime.arrays import Array, array_module
from warpbook.search.merging import merge


class NumberedRows(NativeBacked):
    """What the flat indexes of floats and of bits share. A vector's id is its row number, also after a removal."""

    def _all_vectors(self) -> Array:
        return self._vectors(self._ids())

    def _add(self, x: Array, ids: Array | None) -> None:
        self._refuse_ids(ids)
        self._append(x, None)

    def _range_search(self, x: Array, radius: float, params: SearchParameters | None) -> Ranges:
        return in_order_of_id(*self._flushed().range_search(x, radius, **self._filter(params)))

    def _ids(self) -> Array:
        return np.arange(self._count)

    def _remove(self, selector: IDSelector, renumber: bool) -> int:
        with self._lock:
            kept, before = np.flatnonzero(~selector._selects(self._ids())), self._count
            if len(kept) < before:
                self._set_native(layers.with_rows(self._flushed(), kept))
            return before - self._count

    def _merge_key(self) -> tuple[Any, ...]:
        return NumberedRows, self._row_type, self.d, self.metric_type

    def _merge(self, other: Self, add_id: int) -> None:
        self._refuse_offset(add_id)
        self._append(other._all_vectors(), None)
        other.reset()


class IndexFlat(NumberedRows):
    """Exact search among vectors of `d` values. A vector's id is its row number, also after a removal.

    >>> index = faiss.IndexFlat(1, faiss.METRIC_L2)
    >>> index.add(np.float32([[5], [6], [7]]))
    >>> index.remove_ids(np.array([0])), index.reconstruct(0).tolist()
    (1, [6.0])
    """

    def __init__(self, d: int, metric: int = METRIC_L2) -> None:
        with runtime_errors:
            super().__init__(d, FlatIndex(d, metric_name(metric)))

    @property
    def code_size(self) -> int:
        return 4 * self.d

    @property
    def codes(self) -> Vector:
        """A copy of the vectors' bytes."""
        return Vector(self._all_vectors().view(np.uint8), np.uint8, copy_of="codes")

    def get_xb(self) -> Array:
        """A read-only copy of the vectors, for `rev_swig_ptr`."""
        return self.codes.data().view(np.float32)

    def _set_metric(self, metric: int) -> None:
        self._set_native(FlatIndex(self.d, metric_name(metric), device=self._native.device))

    def _search(self, x: Array, k: int, params: SearchParameters | None) -> Found:
        if params is None and k <= self._count:
            return self._flushed().search(x, k)  # type: ignore[no-any-return]
        return padded(self._flushed().search(x, k, **self._filter(params)), self.metric_type)

    def _rerank(self, x: Array, candidates: Array, k: int) -> Found:
        """The nearest k of each query's candidate rows, which may lie in several arrays."""
        native, xp, found, start = self._flushed(), array_module(x), [], 0
        for rows in layers.stored_rows(native) or [np.empty((0, self.d), np.float32)]:
            here = xp.where((start <= candidates) & (candidates < start + len(rows)), candidates - start, -1)
            distances, numbers = rerank(x, rows, here, k, metric=native.metric, device=native.device)
            found.append((distances, xp.where(numbers < 0, -1, numbers + start)))
            start += len(rows)
        return padded(found[0] if len(found) == 1 else merge(found, k, native.metric), self.metric_type)


class IndexFlatL2(IndexFlat):
    """An `IndexFlat` of `d` values that gives squared Euclidean distances."""

    def __init__(self, d: int) -> None:
        super().__init__(d, METRIC_L2)


class IndexFlatIP(IndexFlat):
    """An `IndexFlat` of `d` values that gives inner products, the largest first."""

    def __init__(self, d: int) -> None:
        super().__init__(d, METRIC_INNER_PRODUCT)
