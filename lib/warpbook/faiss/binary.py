"""The indexes of packed bits, over a `FlatIndex` with the metric "hamming"."""

from typing import Any

import numpy as np

from warpbook.faiss.base import Found, Index
from warpbook.faiss.conventions import Vector, as_placed, refusal, runtime_errors
from warpbook.faiss.flat import NumberedRows
from warpbook.faiss.selectors import SearchParameters
from warpbook.faiss.tensors import keeps_kind
from warpbook.faiss.wrappers import IndexIDMap, IndexIDMap2
from warpbook.index import FlatIndex
from warpbook.ops.knn import knn
from warpbook.runtime.arrays import Array, ArrayLike, array_module

MISSING_DISTANCE = np.iinfo(np.int32).max  # beside the id -1


class IndexBinary(Index):
    """An index of vectors of `d` bits, packed into `code_size` bytes of uint8. Distances count the bits that differ."""

    _row_type = np.uint8

    @property
    def code_size(self) -> int:
        return self.d // 8

    def _as_rows(self, x: ArrayLike) -> Array:
        return as_codes(x, self.code_size, "x")

    def _set_metric(self, metric: int) -> None:
        raise refusal("another metric_type for a binary index", "IndexFlatIP over np.unpackbits of the vectors")


class IndexBinaryFlat(IndexBinary, NumberedRows):
    """Exact search among vectors of `d` bits, a multiple of 8.

    >>> index = faiss.IndexBinaryFlat(8)
    >>> index.add(np.uint8([[0b0001], [0b0111]]))
    >>> [part.tolist() for part in index.search(np.uint8([[0b1111]]), 2)]
    [[[1, 3]], [[1, 0]]]
    """

    # These change only how Faiss goes about the same search.
    use_heap = True
    query_batch_size = 32

    def __init__(self, d: int) -> None:
        if d % 8:
            raise RuntimeError(f"d is {d}; it counts bits, and must be a multiple of 8")
        with runtime_errors:
            super().__init__(d, FlatIndex(d // 8, "hamming"))

    @property
    def xb(self) -> Vector:
        """A copy of the vectors' bytes."""
        return Vector(self._all_vectors(), np.uint8, copy_of="xb")

    def _search(self, x: Array, k: int, params: SearchParameters | None) -> Found:
        return _as_counts(self._flushed().search(x, k, **self._filter(params)))


class IndexBinaryIDMap(IndexBinary, IndexIDMap):
    """Gives ids of your own to an empty binary `index`, and keeps them in `id_map`."""


class IndexBinaryIDMap2(IndexBinaryIDMap, IndexIDMap2):
    """An `IndexBinaryIDMap` that can also `reconstruct`."""


def index_binary_factory(d: int, description: str) -> Any:
    """The index for vectors of `d` bits that a string names: `BFlat`, with `IDMap` or `IDMap2` at either end.

    >>> faiss.index_binary_factory(64, "IDMap,BFlat")
    <warpbook.faiss.IndexBinaryIDMap of 0 vectors, d=64>
    """
    match sorted(description.split(",")):
        case ["BFlat"]:
            return IndexBinaryFlat(d)
        case ["BFlat", "IDMap"]:
            return IndexBinaryIDMap(IndexBinaryFlat(d))
        case ["BFlat", "IDMap2"]:
            return IndexBinaryIDMap2(IndexBinaryFlat(d))
    raise refusal(f"the index {description!r}", "'BFlat' or 'IDMap,BFlat', which are exact and on a GPU quick")


@keeps_kind
def knn_hamming(xq: ArrayLike, xb: ArrayLike, k: int, variant: str = "hc") -> Found:
    """As `knn`, for rows of packed bits. `variant` is one of Faiss's ways to the same answer, and has no effect."""
    queries = as_codes(xq, None, "xq")
    rows = as_codes(xb, queries.shape[1], "xb")
    with runtime_errors:
        return _as_counts(knn(queries, rows, k, "hamming"))


def as_codes(x: ArrayLike, code_size: int | None, name: str) -> Array:
    codes = as_placed(x, name)
    if codes.dtype != np.uint8:
        raise TypeError(f"{name} holds {codes.dtype}; it must hold uint8, as np.packbits gives")
    if codes.ndim != 2:
        raise ValueError(f"{name} has shape {codes.shape}; it must be n × code_size")
    if code_size not in (None, codes.shape[1]):
        raise AssertionError(f"{name} has {codes.shape[1]} bytes in each row; it must have code_size = {code_size}")
    return codes


def _as_counts(found: Found) -> Found:
    distances, ids = found
    missing = ids == -1
    counts = array_module(ids).where(missing, 0, distances).astype(np.int32)
    counts[missing] = MISSING_DISTANCE
    return counts, ids
