"""`Index`: Faiss's calls with its checks and its results, over a few methods that each kind of index fills in."""

import copy
import threading
from importlib import import_module
from typing import Any, ClassVar, Self

import numpy as np

from warpbook.faiss import tensors
from warpbook.faiss.conventions import (
    FARTHEST,
    METRIC_INNER_PRODUCT,
    METRIC_L2,
    Strict,
    as_ids,
    as_placed_rows,
    into_output,
    metric_name,
    refusal,
    runtime_errors,
    set_once,
)
from warpbook.faiss.selectors import IDSelector, IDSelectorArray, SearchParameters
from warpbook.faiss.tensors import keeps_kind
from warpbook.index import layers
from warpbook.runtime.arrays import Array, ArrayLike, is_cupy, to_host
from warpbook.runtime.forks import released_at_fork

Found = tuple[Array, Array]
Ranges = tuple[Array, Array, Array]

WAITING_VALUES = 1 << 18  # an add on a GPU costs about as much as copying this many values once more
SAFE_VALUE = 3e4  # every storage can hold smaller values, so an add that waits cannot be refused later


class Index(Strict):
    """What every index does. `d` is the length of a vector, and `ntotal` the number of vectors.

    Arrays are converted to float32 and int64. CUDA tensors and CuPy arrays give results of their own kind, as do
    tensors on the CPU once `contrib.torch_utils` is imported. All else gives NumPy arrays.

    >>> index = faiss.IndexFlatL2(2)
    >>> index.add(np.float32([[0, 0], [3, 4]]))
    >>> distances, ids = index.search(np.float32([[3, 3]]), 2)
    >>> index.ntotal, distances.tolist(), ids.tolist()
    (2, [[1.0, 18.0]], [[1, 0]])
    """

    d: int = set_once()
    metric_arg = 0.0  # neither metric reads it
    verbose = False
    own_fields = False
    referenced_objects = ()

    _row_type: ClassVar[type] = np.float32
    _advice: ClassVar = {
        r"^(hnsw|nsg|efSearch|efConstruction)$": "an IVF index's nprobe, which warpbook.build_index sets for a recall",
        r"^(nprobe|nlist|quantizer|invlists|.*direct_map.*)$": (
            "faiss.extract_index_ivf(index).{name}, if it wraps an IVF index; without one, all vectors are searched"
        ),
        r"^k_factor$": 'ParameterSpace().set_index_parameter(index, "k_factor_rf", factor), if it is refined',
    }

    def __init__(self, d: int) -> None:
        self.d = d

    @property
    def metric_type(self) -> int:
        """`METRIC_L2` or `METRIC_INNER_PRODUCT`. It can be set while the index is empty."""
        return self._metric()

    @metric_type.setter
    def metric_type(self, metric: int) -> None:
        if metric != self.metric_type:
            metric_name(metric)
            if self.ntotal:
                raise refusal("changing metric_type of an index that holds vectors", "setting it before the first add")
            self._set_metric(metric)

    @property
    def ntotal(self) -> int:
        raise NotImplementedError

    @property
    def is_trained(self) -> bool:
        return True

    @is_trained.setter
    def is_trained(self, trained: bool) -> None:
        if trained != self.is_trained:
            raise self._not_implemented("setting is_trained")

    @keeps_kind
    def train(self, x: ArrayLike) -> None:
        """Learns whatever the index needs before vectors can be added, from the n × d sample `x`."""
        rows = self._as_rows(x)
        with runtime_errors:
            self._train(rows)

    @keeps_kind
    def add(self, x: ArrayLike) -> None:
        """Adds the rows of `x`, with ids that count on from `ntotal`."""
        rows = self._as_rows(x)
        with runtime_errors:
            self._add(rows, None)

    @keeps_kind
    def add_with_ids(self, x: ArrayLike, ids: ArrayLike) -> None:
        """Adds the rows of `x` under `ids`. Only an IVF index and an id map can."""
        rows = self._as_rows(x)
        with runtime_errors:
            self._add(rows, as_ids(ids, len(rows)))

    @keeps_kind
    def search(
        self,
        x: ArrayLike,
        k: int,
        *,
        params: SearchParameters | None = None,
        D: Array | None = None,
        I: Array | None = None,  # noqa: E741
    ) -> Found:
        """The n × k distances and ids of each query's nearest vectors, in `D` and `I` if they are given.

        Where vectors run out, or a query is not finite, the id is -1 and the distance is the worst float32.
        """
        queries = self._as_rows(x)
        if not k > 0:
            raise AssertionError(f"k is {k}; it must be at least 1")
        with runtime_errors:
            try:
                distances, ids = self._search(queries, k, params)
            except ValueError:
                queries = to_host(queries)
                if (finite := np.isfinite(queries).all(axis=1)).all():
                    raise
                distances = np.full((len(queries), k), FARTHEST[self.metric_type])
                ids = np.full((len(queries), k), -1)
                distances[finite], ids[finite] = self._search(queries[finite], k, params)
        return into_output(distances, D, "D"), into_output(ids, I, "I")

    def assign(self, x: ArrayLike, k: int, labels: Array | None = None) -> Array:
        """The ids that `search` gives."""
        return self.search(x, k, I=labels)[1]

    @keeps_kind
    def range_search(self, x: ArrayLike, thresh: float, *, params: SearchParameters | None = None) -> Ranges:
        """`(lims, D, I)`: query i has `lims[i]:lims[i + 1]`, with a distance below `thresh` or a product above it."""
        queries = self._as_rows(x)
        with runtime_errors:
            return self._range_search(queries, float(thresh), params)

    @keeps_kind
    def search_and_reconstruct(
        self,
        x: ArrayLike,
        k: int,
        *,
        params: SearchParameters | None = None,
        D: Array | None = None,
        I: Array | None = None,  # noqa: E741
        R: Array | None = None,
    ) -> tuple[Array, Array, Array]:
        """What `search` gives, and the n × k × d vectors that it found; NaN where the id is -1."""
        distances, ids = self.search(x, k, params=params, D=D, I=I)
        wanted = as_ids(ids.reshape(-1)).reshape(ids.shape)
        with runtime_errors:
            found = self._vectors(wanted[wanted != -1])
        vectors = np.empty((*wanted.shape, found.shape[1]), found.dtype)
        vectors.view(np.uint8).fill(255)  # as a float32, all ones is NaN
        vectors[wanted != -1] = found
        return distances, ids, into_output(vectors, R, "R")

    def reconstruct(self, key: int, x: Array | None = None) -> Array:
        """The stored vector with the id `key`, in `x` if that is given."""
        return self._reconstructed(self.reconstruct_batch([int(key)])[0], x)

    @keeps_kind
    def reconstruct_batch(self, key: ArrayLike, x: Array | None = None) -> Array:
        """The stored vector of each id in `key`."""
        self._require_lookup()
        with runtime_errors:
            return into_output(self._vectors(as_ids(key)), x, "x")

    def reconstruct_n(self, n0: int = 0, ni: int = -1, x: Array | None = None) -> Array:
        """The `ni` stored vectors whose ids count on from `n0`; by default, all."""
        count = self.ntotal - n0 if ni == -1 else ni
        with runtime_errors:
            return self._reconstructed(self._vectors_in_range(n0, count), x)

    def remove_ids(self, x: IDSelector | ArrayLike) -> int:
        """Removes the ids of an array or a selector, and returns how many vectors went. A flat index renumbers."""
        selector = x if isinstance(x, IDSelector) else IDSelectorArray(as_ids(x))
        with runtime_errors:
            return self._remove(selector, renumber=False)

    def reset(self) -> None:
        """Removes every vector, and keeps the training."""
        raise self._not_implemented("reset")

    def merge_from(self, otherIndex: Self, add_id: int = 0) -> None:
        """Moves here the vectors of an index of the same kind and training, with `add_id` added to their ids."""
        self.check_compatible_for_merge(otherIndex)
        with runtime_errors:
            self._merge(otherIndex, add_id)

    def check_compatible_for_merge(self, otherIndex: Self) -> None:
        """Raises a RuntimeError unless `merge_from` can take that index."""
        if otherIndex is self:
            raise RuntimeError("an index cannot be merged into itself")
        if not isinstance(otherIndex, Index) or otherIndex._merge_key() != self._merge_key():
            raise RuntimeError(f"{otherIndex!r} cannot be merged into {self!r}: their kinds or their training differ")

    def __repr__(self) -> str:
        return f"<warpbook.faiss.{type(self).__name__} of {self.ntotal:,} vectors, d={self.d}>"

    def __getstate__(self) -> dict[str, bytes]:
        """The same state as in Faiss, so that its pickles open here too."""
        return {"this": import_module("warpbook.faiss.files").to_array(self).tobytes()}

    def __setstate__(self, state: dict[str, bytes]) -> None:
        vars(self).update(vars(import_module("warpbook.faiss.files").from_bytes(state["this"])))

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def _not_implemented(self, what: str) -> RuntimeError:
        return RuntimeError(f"{what} not implemented for this type of index, {type(self).__name__}")

    def _refuse_ids(self, ids: Array | None) -> None:
        if ids is not None:
            raise RuntimeError(f"{self._not_implemented('add_with_ids')}; wrap it in an id map")

    def _refuse_offset(self, add_id: int) -> None:
        if add_id:
            raise RuntimeError(f"add_id is {add_id}; this index numbers its rows itself, so it must be 0")

    def _as_rows(self, x: ArrayLike) -> Array:
        return as_placed_rows(x, self.d)

    def _reconstructed(self, vectors: Array, out: Array | None) -> Array:
        if out is None and tensors.torch_utils_imported and vectors.dtype == np.float32:
            out = tensors.new_tensor(vectors.shape, self._tensor_device())
        return into_output(vectors, out, "x")

    def _tensor_device(self) -> str:
        return "cpu"

    def _metric(self) -> int:
        raise NotImplementedError

    def _set_metric(self, metric: int) -> None:
        raise NotImplementedError

    def _train(self, x: Array) -> None:
        pass

    def _add(self, x: Array, ids: Array | None) -> None:
        raise self._not_implemented("add")

    def _search(self, x: Array, k: int, params: SearchParameters | None) -> Found:
        raise self._not_implemented("search")

    def _range_search(self, x: Array, radius: float, params: SearchParameters | None) -> Ranges:
        raise self._not_implemented("range_search")

    def _vectors(self, ids: Array) -> Array:
        raise self._not_implemented("reconstruct")

    def _require_lookup(self) -> None:
        """Raises where Faiss cannot find a vector by its id, so that a program which runs here runs there too."""

    def _vectors_in_range(self, first: int, count: int) -> Array:
        self._require_lookup()
        return self._vectors(np.arange(first, first + count))

    def _remove(self, selector: IDSelector, renumber: bool) -> int:
        """With `renumber`, the ids are row numbers, and stay so."""
        raise self._not_implemented("remove_ids")

    def _merge_key(self) -> tuple[Any, ...]:
        """Equal for indexes that can be merged."""
        raise self._not_implemented("merge_from")

    def _merge(self, other: Self, add_id: int) -> None:
        raise self._not_implemented("merge_from")


class NativeBacked(Index):
    """Keeps its vectors in a native index, one of warpbook's. Small adds wait on the host, and go in together."""

    def __init__(self, d: int, native: Any) -> None:
        super().__init__(d)
        self._lock = released_at_fork(threading.RLock())
        self._set_native(native)

    @property
    def ntotal(self) -> int:
        return self._count

    def reset(self) -> None:
        with self._lock:
            self._native.reset()
            self._set_native(self._native)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        native = self._flushed()
        memo[id(native)] = layers.copy_to(native, memo.get("device", native.device))
        memo[id(self._lock)] = released_at_fork(threading.RLock())
        return super().__deepcopy__(memo)

    def _metric(self) -> int:
        return METRIC_INNER_PRODUCT if self._native.metric == "inner_product" else METRIC_L2

    def _set_native(self, native: Any) -> None:
        """Called after every change but an add that waits. `_version` is a new object whenever the ids may differ."""
        self._native = native
        self._waiting: list[tuple[Array, Array | None]] = []
        self._count, self._waiting_values, self._version = len(native), 0, object()

    def _append(self, x: Array, ids: Array | None) -> None:
        with self._lock:
            if 0 < x.size < WAITING_VALUES and not is_cupy(x) and np.abs(x).max() < SAFE_VALUE:
                if self._waiting_values >= WAITING_VALUES:
                    self._flushed()
                self._waiting.append((x.copy(), ids))
                values, count = self._waiting_values + x.size, self._count + len(x)
                vars(self).update(_waiting_values=values, _count=count, _version=object())
            else:
                self._flushed().add(x, ids)
                self._set_native(self._native)

    def _flushed(self) -> Any:
        """The native index, once the adds that were waiting have gone in."""
        if self._waiting:
            with self._lock:
                if self._waiting:
                    rows, ids = zip(*self._waiting, strict=True)
                    self._native.add(np.concatenate(rows), None if ids[0] is None else np.concatenate(ids))
                    self._waiting, self._waiting_values = [], 0
        return self._native

    def _ids(self) -> Array:
        return self._flushed().ids

    def _vectors(self, ids: Array) -> Array:
        return self._flushed().reconstruct(ids) if len(ids) else np.empty((0, self._native.dim), self._row_type)

    def _filter(self, params: SearchParameters | None) -> dict[str, Any]:
        return {} if params is None or params.sel is None else params.sel._filter(self)


def padded(found: Found, metric: int) -> Found:
    """Faiss marks a missing result with the worst finite distance. Missing results come last."""
    distances, ids = found
    if len(ids) and (ids[0, -1] if len(ids) == 1 else ids[:, -1].min()) < 0:
        distances[ids == -1] = FARTHEST[metric]
    return found


def in_order_of_id(offsets: Array, distances: Array, ids: Array) -> Ranges:
    """Faiss gives a range in the order stored, and programs rely on that for a flat index."""
    offsets, distances, ids = map(to_host, (offsets, distances, ids))
    order = np.lexsort((ids, np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))))
    return offsets.astype(np.uint64), distances[order], ids[order]
