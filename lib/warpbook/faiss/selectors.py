"""Which ids a search may return or a removal takes, and the other parameters of one search."""

from collections.abc import Callable
from typing import Any

import numpy as np

from warpbook.faiss.conventions import DefaultOnly, Strict, as_ids
from warpbook.runtime.arrays import Array
from warpbook.search.filters import IdSet


class IDSelector(Strict):
    """A set of ids, for `remove_ids` or a search's `params.sel`.

    >>> selector = faiss.IDSelectorAnd(faiss.IDSelectorRange(0, 5), faiss.IDSelectorNot(faiss.IDSelectorBatch([3])))
    >>> [id for id in range(9) if selector.is_member(id)]
    [0, 1, 2, 4]
    """

    _cache: tuple[object, object, Any] = (None, None, None)

    def is_member(self, id: int) -> bool:
        """Whether `id` is selected."""
        return bool(self._selects(np.array([id], np.int64))[0])

    def _selects(self, ids: Array) -> Array:
        if type(self).is_member is IDSelector.is_member:
            raise TypeError("IDSelector is abstract; use IDSelectorBatch or another of its kinds")
        return np.array([self.is_member(id) for id in ids.tolist()], bool)

    def _among(self, ids: Array) -> Array:
        return ids[self._selects(ids)]

    def _state(self) -> object:
        """Equal for as long as the same ids are selected."""
        return object()

    def _cached(self, version: object, work_out: Callable[[], Any]) -> Any:
        """Going through an index's ids takes longer than a search, so it is done again only once something changes."""
        state, (known_version, known_state, result) = self._state(), self._cache
        if version is not known_version or state != known_state:
            result = work_out()
            self._cache = version, state, result
        return result

    def _filter(self, index: Any) -> dict[str, IdSet]:
        """The `allow=` or `deny=` that selects the same of an index's vectors."""
        return {"allow": self._cached(index._version, lambda: IdSet(self._among(index._ids())))}


class IDSelectorArray(IDSelector):
    """The ids in an array, given as `(ids)` or `(n, swig_ptr(ids))`. Later changes to an int64 array count."""

    def __init__(self, *arguments: Any) -> None:
        ids = np.ascontiguousarray(_array_argument(*arguments)).reshape(-1)
        self._ids = ids if ids.dtype == np.int64 else as_ids(ids)

    def _selects(self, ids: Array) -> Array:
        return np.isin(ids, self._ids)

    def _state(self) -> object:
        return self._ids.tobytes()

    def _filter(self, index: Any) -> dict[str, IdSet]:
        return {"allow": self._cached(IdSet, lambda: IdSet(self._ids[self._ids != -1]))}  # the same for any index


class IDSelectorBatch(IDSelectorArray):
    """A copy of the ids in an array, given as `(ids)` or `(n, swig_ptr(ids))`."""

    def __init__(self, *arguments: Any) -> None:
        self._ids = as_ids(_array_argument(*arguments))

    def _state(self) -> object:
        return self


class IDSelectorRange(IDSelector):
    """The ids from `imin` up to but not including `imax`."""

    def __init__(self, imin: int, imax: int, assume_sorted: bool = False) -> None:
        self._declare(imin=imin, imax=imax, assume_sorted=assume_sorted)

    def _selects(self, ids: Array) -> Array:
        return (self.imin <= ids) & (ids < self.imax)

    def _state(self) -> object:
        return self.imin, self.imax


class IDSelectorBitmap(IDSelector):
    """The ids set in `np.packbits(mask, bitorder="little")`, given as `(bits)` or `(n, swig_ptr(bits))`."""

    def __init__(self, *arguments: Any) -> None:
        self._bits = np.asarray(_array_argument(*arguments))
        if self._bits.dtype != np.uint8:
            raise TypeError(f"the bitmap holds {self._bits.dtype}; it must hold uint8, as np.packbits gives")

    def _selects(self, ids: Array) -> Array:
        held = (ids >= 0) & (ids < 8 * len(self._bits))
        held[held] = self._bits[ids[held] >> 3] >> (ids[held] & 7) & 1
        return held

    def _state(self) -> object:
        return self._bits.tobytes()


class IDSelectorAll(IDSelector):
    """Every id."""

    def _selects(self, ids: Array) -> Array:
        return np.ones(len(ids), bool)

    def _filter(self, index: Any) -> dict[str, IdSet]:
        return {}


class IDSelectorNot(IDSelector):
    """The ids that `sel` does not select."""

    def __init__(self, sel: IDSelector) -> None:
        self._declare(sel=sel)

    def _selects(self, ids: Array) -> Array:
        return ~self.sel._selects(ids)

    def _state(self) -> object:
        return self.sel, self.sel._state()

    def _filter(self, index: Any) -> dict[str, IdSet]:
        if isinstance(self.sel, IDSelectorArray):
            return {"deny": self.sel._filter(index)["allow"]}
        return super()._filter(index)


class _Pair(IDSelector):
    _combine: np.ufunc

    def __init__(self, lhs: IDSelector, rhs: IDSelector) -> None:
        self._declare(lhs=lhs, rhs=rhs)

    def _selects(self, ids: Array) -> Array:
        return self._combine(self.lhs._selects(ids), self.rhs._selects(ids))

    def _state(self) -> object:
        return self.lhs, self.lhs._state(), self.rhs, self.rhs._state()


class IDSelectorAnd(_Pair):
    """The ids that both `lhs` and `rhs` select."""

    _combine = np.logical_and


class IDSelectorOr(_Pair):
    """The ids that `lhs` or `rhs` selects."""

    _combine = np.logical_or


class IDSelectorXOr(_Pair):
    """The ids that exactly one of `lhs` and `rhs` selects."""

    _combine = np.logical_xor


class PyCallbackIDSelector(IDSelector):
    """The ids for which `callback(id)` is true. Each search calls it for every id in the index."""

    def __init__(self, callback: Callable[[int], bool]) -> None:
        self._callback = callback

    def is_member(self, id: int) -> bool:
        return bool(self._callback(id))


def _array_argument(first: Any, pointer: Array | None = None) -> Any:
    return first if pointer is None else pointer.reshape(-1)[:first]


class SearchParameters(Strict):
    """The settings of one search, given by keyword. `sel` is an `IDSelector` for the ids that it may return.

    >>> index = faiss.IndexFlatL2(1)
    >>> index.add(np.float32([[0], [1], [2]]))
    >>> index.search(np.zeros((1, 1)), 2, params=faiss.SearchParameters(sel=faiss.IDSelectorRange(1, 9)))[1].tolist()
    [[1, 2]]
    """

    sel: IDSelector | None = None

    def __init__(self, **settings: Any) -> None:
        for name, value in settings.items():
            try:
                setattr(self, name, value)
            except AttributeError as error:
                raise AssertionError(*error.args) from None

    def _with_selector(self, sel: IDSelector | None) -> "SearchParameters":
        return type(self)(**vars(self) | {"sel": sel})


class SearchParametersIVF(SearchParameters):
    """`sel`, and the `nprobe` that takes the place of an IVF index's own. As in Faiss, that is 1 unless it is given."""

    nprobe = 1
    max_codes = DefaultOnly(0, "nprobe")
    max_lists_num = DefaultOnly(0, "nprobe")
    ensure_topk_full = DefaultOnly(False, "nprobe")
    quantizer_params = DefaultOnly(None, "nprobe")


class IndexRefineSearchParameters(SearchParameters):
    """`sel`, the `k_factor` that takes the place of a refined index's own, and the `base_index_params`."""

    k_factor = 1.0
    base_index_params: SearchParameters | None = None

    def _with_selector(self, sel: IDSelector | None) -> SearchParameters:
        base = self.base_index_params and self.base_index_params._with_selector(None)
        return IndexRefineSearchParameters(sel=sel, k_factor=self.k_factor, base_index_params=base)


def selector_of(params: SearchParameters | None) -> IDSelector | None:
    """That of the parameters and of those inside them, together."""
    if params is None:
        return None
    inner = selector_of(params.base_index_params) if isinstance(params, IndexRefineSearchParameters) else None
    return IDSelectorAnd(params.sel, inner) if params.sel and inner else params.sel or inner
