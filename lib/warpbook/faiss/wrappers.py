"""The indexes that wrap another: to give it ids, to transform its vectors, or to measure its results again."""

from typing import Any, Self

import numpy as np

from warpbook.faiss.base import Found, Index, Ranges
from warpbook.faiss.conventions import METRIC_L2, Objects, Vector, as_rows, set_once
from warpbook.faiss.flat import IndexFlat
from warpbook.faiss.ivf import IndexIVF
from warpbook.faiss.selectors import (
    IDSelector,
    IDSelectorBatch,
    IndexRefineSearchParameters,
    SearchParameters,
    SearchParametersIVF,
    selector_of,
)
from warpbook.faiss.transforms import VectorTransform
from warpbook.runtime.arrays import Array, ArrayLike, gpu_of, is_cupy, to_host
from warpbook.runtime.lazy import cp


class Wrapper(Index):
    """Passes to the inner index whatever a subclass does not change."""

    def __init__(self, inner: Index, d: int) -> None:
        if not isinstance(inner, Index) or inner._row_type is not self._row_type:
            raise TypeError(f"index is {inner!r}, which an {type(self).__name__} cannot wrap")
        super().__init__(d)
        self._inner = inner

    @property
    def ntotal(self) -> int:
        return self._inner.ntotal

    @property
    def is_trained(self) -> bool:
        return self._inner.is_trained

    @is_trained.setter
    def is_trained(self, trained: bool) -> None:
        self._inner.is_trained = trained

    def reset(self) -> None:
        self._inner.reset()

    def _metric(self) -> int:
        return self._inner.metric_type

    def _set_metric(self, metric: int) -> None:
        self._inner.metric_type = metric

    def _train(self, x: Array) -> None:
        self._inner._train(x)


class IndexIDMap(Wrapper):
    """Gives ids of your own to an empty `index`, and keeps them in `id_map`.

    >>> index = faiss.IndexIDMap(faiss.IndexFlatL2(1))
    >>> index.add_with_ids(np.float32([[0], [5]]), np.array([70, 80]))
    >>> index.search(np.float32([[4]]), 1)[1].tolist()
    [[80]]
    """

    index: Any = set_once()
    id_map: Vector = set_once()

    def __init__(self, index: Index) -> None:
        if index.ntotal:
            raise RuntimeError(f"index must be empty on input; it holds {index.ntotal:,} vectors")
        self._wrap(index, [])

    def _wrap(self, index: Index, ids: ArrayLike) -> Self:
        super().__init__(index, index.d)
        self.index, self.id_map = index, Vector(ids, np.int64)
        self._sorted: tuple[object, Array, Array] = (None, None, None)
        self._on_card: tuple[object, Array] = (None, None)
        return self

    def reset(self) -> None:
        super().reset()
        self.id_map._replace([])

    def _add(self, x: Array, ids: Array | None) -> None:
        if ids is None:
            raise RuntimeError("add does not make sense with IndexIDMap, use add_with_ids")
        self._inner._add(x, None)
        self.id_map._extend(ids)

    def _rows(self, selector: IDSelector) -> IDSelectorBatch:
        """The inner index's numbers for the selected ids."""
        rows: IDSelectorBatch = selector._cached(
            self.id_map._version, lambda: IDSelectorBatch(np.flatnonzero(selector._selects(self.id_map.data())))
        )
        return rows

    def _translated(self, params: SearchParameters | None) -> SearchParameters | None:
        selector = selector_of(params)
        return params if params is None or selector is None else params._with_selector(self._rows(selector))

    def _ids_of(self, rows: Array) -> Array:
        if not self.id_map._size:
            return rows
        if is_cupy(rows):
            return self._ids_on_card(rows)
        ids = self.id_map._room.take(rows)
        ids[rows < 0] = -1
        return ids

    def _ids_on_card(self, rows: Array) -> Array:
        """A copy of the map stays on the card of `rows` until the map changes."""
        wanted, (held, id_map) = (self.id_map._version, gpu_of(rows)), self._on_card
        if held != wanted:
            id_map = cp.asarray(np.append(self.id_map.data(), -1))  # the row -1 has the id -1
        ids = id_map.take(rows)
        cp.cuda.get_current_stream().synchronize()  # the next call may use or free the copy on another stream
        self._on_card = wanted, id_map
        return ids

    def _search(self, x: Array, k: int, params: SearchParameters | None) -> Found:
        distances, rows = self._inner._search(x, k, self._translated(params))
        return distances, self._ids_of(rows)

    def _range_search(self, x: Array, radius: float, params: SearchParameters | None) -> Ranges:
        limits, distances, rows = self._inner._range_search(x, radius, self._translated(params))
        return limits, distances, self._ids_of(rows)

    def _require_lookup(self) -> None:
        raise RuntimeError(f"{self._not_implemented('reconstruct')}; use {type(self).__name__}2")

    def _vectors(self, ids: Array) -> Array:
        if self._sorted[0] is not self.id_map._version:
            order = np.argsort(self.id_map.data(), kind="stable")
            self._sorted = self.id_map._version, order, self.id_map.data()[order]
        _, order, held = self._sorted
        ends = held.searchsorted(ids, "right")  # of an id that repeats, Faiss gives the last vector
        if len(unknown := ids[ends == held.searchsorted(ids)]):
            raise RuntimeError(f"key {unknown[0]} not found")
        return self._inner._vectors(order[ends - 1])

    def _remove(self, selector: IDSelector, renumber: bool) -> int:
        rows = self._rows(selector)
        removed = self._inner._remove(rows, renumber=True)
        self.id_map._replace(np.delete(self.id_map.data(), rows._ids))
        return removed

    def _merge_key(self) -> tuple[Any, ...]:
        return IndexIDMap, self._inner._merge_key()

    def _merge(self, other: Self, add_id: int) -> None:
        ids = other.id_map.data() + add_id
        self._inner._merge(other._inner, self.ntotal if isinstance(innermost(self), IndexIVF) else 0)
        self.id_map._extend(ids)
        other.id_map._replace([])


class IndexIDMap2(IndexIDMap):
    """An `IndexIDMap` that can also `reconstruct`."""

    def construct_rev_map(self) -> None:
        """Does nothing, since lookups always follow `id_map`."""

    def check_consistency(self) -> None:
        """Raises a RuntimeError unless each vector has an id of its own."""
        if not len(np.unique(self.id_map.data())) == self.id_map.size() == self.ntotal:
            raise RuntimeError(f"the {self.ntotal:,} vectors do not each have an id of their own")

    def _require_lookup(self) -> None:
        self._inner._require_lookup()


class IndexPreTransform(Wrapper):
    """`IndexPreTransform(transform, index)` passes every vector through an `OPQMatrix` or another transform first."""

    index: Any = set_once()
    chain: Objects = set_once()

    def __init__(self, *parts: Any) -> None:
        *transforms, index = parts
        super().__init__(index, index.d)
        self.index, self.chain = index, Objects()
        for transform in reversed(transforms):
            self.prepend_transform(transform)

    def prepend_transform(self, ltrans: VectorTransform) -> None:
        """Puts a transform before the others."""
        if ltrans.d_out != self.d:
            raise RuntimeError(f"the transform gives {ltrans.d_out} values; what follows it takes {self.d}")
        self.chain.insert(0, ltrans)
        self._declare(d=ltrans.d_in)

    @property
    def is_trained(self) -> bool:
        return self._inner.is_trained and all(transform.is_trained for transform in self.chain)

    @is_trained.setter
    def is_trained(self, trained: bool) -> None:
        self._inner.is_trained = trained

    def _train(self, x: Array) -> None:
        for transform in self.chain:
            if not transform.is_trained:
                transform.train(to_host(x))
            x = transform._apply(x)
        if not self._inner.is_trained:
            self._inner._train(x)

    def _forward(self, x: Array) -> Array:
        for transform in self.chain:
            x = transform._apply(x)
        return as_rows(x, self._inner.d)

    def _back(self, x: Array) -> Array:
        for transform in reversed(self.chain):
            x = transform.reverse_transform(x)
        return x

    def _add(self, x: Array, ids: Array | None) -> None:
        self._inner._add(self._forward(x), ids)

    def _search(self, x: Array, k: int, params: SearchParameters | None) -> Found:
        return self._inner._search(self._forward(x), k, params)

    def _range_search(self, x: Array, radius: float, params: SearchParameters | None) -> Ranges:
        return self._inner._range_search(self._forward(x), radius, params)

    def _require_lookup(self) -> None:
        self._inner._require_lookup()

    def _vectors(self, ids: Array) -> Array:
        return self._back(self._inner._vectors(ids))

    def _vectors_in_range(self, first: int, count: int) -> Array:
        return self._back(self._inner._vectors_in_range(first, count))

    def _remove(self, selector: IDSelector, renumber: bool) -> int:
        return self._inner._remove(selector, renumber)

    def _merge_key(self) -> tuple[Any, ...]:
        return IndexPreTransform, [transform._merge_key() for transform in self.chain], self._inner._merge_key()

    def _merge(self, other: Self, add_id: int) -> None:
        self._inner._merge(other._inner, add_id)


class IndexRefineFlat(Wrapper):
    """Keeps the vectors beside `base_index`, and measures its best `k_factor` × k results exactly.

    If `base_index` already holds vectors, `xb` is `swig_ptr` of the same rows.
    """

    base_index: Any = set_once()
    refine_index: IndexFlat = set_once()
    k_factor = 1.0
    own_refine_index = True

    def __init__(self, base_index: Index, xb: Array | None = None) -> None:
        exact = IndexFlat(base_index.d, base_index.metric_type)
        if xb is not None:
            exact.add(xb.reshape(-1, base_index.d)[: base_index.ntotal])
        self._wrap(base_index, exact)

    def _wrap(self, base_index: Index, exact: IndexFlat) -> Self:
        if (base_index.ntotal, base_index.d) != (exact.ntotal, exact.d):
            raise RuntimeError(f"base_index is {base_index!r}, and its vectors are not all given: there are {exact!r}")
        super().__init__(base_index, base_index.d)
        self.base_index, self.refine_index = base_index, exact
        return self

    def reset(self) -> None:
        super().reset()
        self.refine_index.reset()

    def _add(self, x: Array, ids: Array | None) -> None:
        self._refuse_ids(ids)
        self._inner._add(x, None)
        self.refine_index._add(x, None)

    def _set_metric(self, metric: int) -> None:
        self._inner.metric_type = self.refine_index.metric_type = metric

    def _base_params(self, params: SearchParameters | None) -> SearchParameters | None:
        if params is None:
            return None
        if not isinstance(params, IndexRefineSearchParameters):
            raise RuntimeError(f"params is a {type(params).__name__}; this index needs IndexRefineSearchParameters")
        base = params.base_index_params or SearchParametersIVF(nprobe=getattr(innermost(self), "nprobe", 1))
        return base._with_selector(selector_of(params))

    def _factor(self, params: SearchParameters | None) -> np.float32:
        factor = params.k_factor if isinstance(params, IndexRefineSearchParameters) else self.k_factor
        if not factor >= 1:
            raise RuntimeError(f"k_factor is {factor}; it must be at least 1")
        return np.float32(factor)

    def _search(self, x: Array, k: int, params: SearchParameters | None) -> Found:
        count = min(int(self._factor(params) * k), max(k, self.ntotal))
        return self.refine_index._rerank(x, self._inner._search(x, count, self._base_params(params))[1], k)

    def _range_search(self, x: Array, radius: float, params: SearchParameters | None) -> Ranges:
        """As in Faiss, the base index is asked for `k_factor` times the radius, whichever the metric."""
        limits, _, ids = self._inner._range_search(x, radius * float(self._factor(params)), self._base_params(params))
        queries = np.repeat(np.arange(len(x)), np.diff(limits).astype(np.int64))
        distances = self.refine_index._rerank(to_host(x)[queries], ids[:, None], 1)[0][:, 0]
        within = distances < radius if self.metric_type == METRIC_L2 else distances > radius
        return queries[within].searchsorted(np.arange(len(x) + 1)).astype(np.uint64), distances[within], ids[within]

    def _vectors(self, ids: Array) -> Array:
        return self.refine_index._vectors(ids)


def layers(index: Index) -> list[Index]:
    """The index and those that it wraps, from the outside in."""
    return [index, *layers(index._inner)] if isinstance(index, Wrapper) else [index]


def innermost(index: Index) -> Index:
    return layers(index)[-1]
