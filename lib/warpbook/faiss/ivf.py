"""The indexes with inverted lists, over `IVFIndex` and `IVFPQIndex`.

A change that those have no call for is made to their `Contents`, the plain data that they are saved as and loaded from.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from warpbook.faiss.base import Found, Index, NativeBacked, Ranges, in_order_of_id, padded
from warpbook.faiss.clustering import ClusteringParameters, cluster, imbalance
from warpbook.faiss.conventions import (
    METRIC_L2,
    DefaultOnly,
    Strict,
    Vector,
    as_ids,
    as_seed,
    metric_name,
    refusal,
    runtime_errors,
    set_once,
)
from warpbook.faiss.flat import IndexFlat
from warpbook.faiss.selectors import IDSelector, IDSelectorArray, SearchParameters, SearchParametersIVF
from warpbook.faiss.tensors import keeps_kind
from warpbook.index import layers
from warpbook.index.codecs import CODECS, Codec, Float32Codec, ProductCodec
from warpbook.index.files.contents import IVFContents, Run
from warpbook.index.ids import require_ids_fit
from warpbook.runtime.arrays import Array, ArrayLike

TRAINING_SETTINGS = ("niter", "nredo", "spherical", "int_centroids", "max_points_per_centroid")


class DirectMap(Strict):
    """The ways in which Faiss finds a vector by its id. Each allows other calls, and is kept in the index's file."""

    NoMap, Array, Hashtable = 0, 1, 2
    type: int = set_once()

    def __init__(self, kind: int = 0) -> None:
        self.type = kind

    def no(self) -> bool:
        return self.type == self.NoMap


class InvertedLists(Strict):
    """The sizes and ids of an index's lists, as they were when `index.invlists` was read."""

    def __init__(self, index: "IndexIVF") -> None:
        self._index, self._sizes = index, index._flushed().list_sizes
        self._declare(nlist=index.nlist, code_size=index.code_size)

    def list_size(self, list_no: int) -> int:
        return int(self._sizes[list_no])

    def get_ids(self, list_no: int) -> Array:
        return self._index._ids()[self._sizes[:list_no].sum() :][: self._sizes[list_no]]

    def compute_ntotal(self) -> int:
        return int(self._sizes.sum())

    def imbalance_factor(self) -> float:
        return imbalance(self._sizes)


class IndexIVF(NativeBacked):
    """Keeps each vector in the list of its nearest of `nlist` centres, and searches `nprobe` of the lists.

    `quantizer` is a flat index for the centres. Training fills it, unless it holds `nlist` vectors already.
    """

    nlist: int = set_once()
    nprobe = 1
    max_codes = DefaultOnly(0, "nprobe")
    clustering_index = None  # where Faiss trains; the centres do not depend on it
    quantizer_trains_alone = 0
    parallel_mode = 0
    own_invlists = True
    _reserved = 0  # vectors, for which each new native index makes room

    def __init__(self, quantizer: Index, d: int, nlist: int, metric: int, codec: Codec, by_residual: bool) -> None:
        self.d, self.nlist, self.quantizer = d, nlist, quantizer
        self._declare(cp=ClusteringParameters(), direct_map=DirectMap())
        self.cp.niter, self.cp.spherical = 10, metric != METRIC_L2
        self._default_settings = self._training_settings()
        untrained = IVFContents(
            dim=d,
            metric=metric_name(metric),
            nlist=nlist,
            nprobe=1,
            codec=codec,
            by_residual=by_residual,
            centres=None,
            centres_inner_product=quantizer.metric_type != METRIC_L2,
            sizes=np.zeros(0, np.int64),
            runs=list,
        )
        with runtime_errors:
            super().__init__(d, native_index(untrained, None))
        self._codec, self._by_residual = codec, by_residual

    @property
    def quantizer(self) -> Any:
        return self._quantizer

    @quantizer.setter
    def quantizer(self, quantizer: Index) -> None:
        if not isinstance(quantizer, IndexFlat):
            raise refusal(f"a quantizer of type {type(quantizer).__name__}", "IndexFlatL2 or IndexFlatIP")
        if quantizer.d != self.d:
            raise RuntimeError(f"the quantizer has d = {quantizer.d}; it must have the index's, {self.d}")
        self._quantizer = quantizer

    @property
    def is_trained(self) -> bool:
        return bool(self._native.is_trained)

    @is_trained.setter
    def is_trained(self, trained: bool) -> None:
        """Takes the quantizer's centres as they are, or forgets the training of an empty index."""
        if trained == self.is_trained:
            return
        if self.ntotal:
            raise RuntimeError("the index holds vectors, so it stays trained; call reset() first")
        with runtime_errors:
            if trained:
                self._rebuild(centres=self._centres(), codec=self._given_codec(), runs=[])
            else:
                self._rebuild(centres=None, codec=self._codec, runs=[])

    @property
    def by_residual(self) -> bool:
        return self._by_residual

    @by_residual.setter
    def by_residual(self, by_residual: bool) -> None:
        if by_residual != self._by_residual:
            if self.is_trained or isinstance(self, IndexIVFFlat):
                raise refusal("changing by_residual of a trained or flat index", "setting it before train()")
            self._rebuild(by_residual=bool(by_residual))
            self._by_residual = bool(by_residual)

    @property
    def code_size(self) -> int:
        return self._codec.code_size

    @property
    def invlists(self) -> InvertedLists:
        return InvertedLists(self)

    def get_list_size(self, list_no: int) -> int:
        """How many vectors that list holds."""
        return self.invlists.list_size(list_no)

    def check_ids_sorted(self) -> bool:
        """Whether the ids ascend within every list."""
        ids, labels = self._ids(), np.repeat(np.arange(self.nlist), self._flushed().list_sizes)
        return not ((ids[1:] < ids[:-1]) & (labels[1:] == labels[:-1])).any()

    def make_direct_map(self, new_maintain_direct_map: bool = True) -> None:
        """Allows `reconstruct` and `update_vectors`, and rules out `add_with_ids`, `remove_ids` and `merge_from`."""
        self.set_direct_map_type(DirectMap.Array if new_maintain_direct_map else DirectMap.NoMap)

    def set_direct_map_type(self, type: int) -> None:
        """As `make_direct_map`. `DirectMap.Hashtable` also allows ids of your own, and their removal."""
        if type not in (DirectMap.NoMap, DirectMap.Array, DirectMap.Hashtable):
            raise RuntimeError(f"type is {type!r}; it must be DirectMap.NoMap, Array or Hashtable")
        if type == DirectMap.Array and self.ntotal and not 0 <= (ids := self._ids()).min() <= ids.max() < len(ids):
            raise RuntimeError("direct map supported only for sequential ids; use DirectMap.Hashtable")
        self.direct_map = DirectMap(type)

    @keeps_kind
    def update_vectors(self, keys: ArrayLike, x: ArrayLike) -> None:
        """Replaces the vectors of the ids in `keys` by the rows of `x`."""
        rows = self._as_rows(x)
        self.reconstruct_batch(ids := as_ids(keys, len(rows)))  # refuses an unknown id
        with self._lock, runtime_errors:
            self._flushed().upsert(rows, ids, repeated="last")
            self._set_native(self._native)

    def _training_settings(self) -> list[Any]:
        return [getattr(self.cp, name) for name in TRAINING_SETTINGS]

    def _centres(self) -> Array:
        if (held := self.quantizer.ntotal) != self.nlist:
            raise RuntimeError(f"the quantizer holds {held} centres; it must hold nlist = {self.nlist}")
        return self.quantizer._all_vectors()

    def _given_codec(self) -> Codec:
        """What the codes mean, as far as that is known without training."""
        return self._codec

    def _train(self, x: Array) -> None:
        filled, seed = self.quantizer.ntotal == self.nlist, as_seed(self.cp.seed)
        if self.is_trained and filled and isinstance(self, IndexIVFFlat):
            return
        self._require_empty()
        centres = self._centres() if filled else None
        if not filled and self._training_settings() != self._default_settings:
            metric = "inner_product" if self.cp.spherical else "l2"
            centres = cluster(x, self.nlist, self.cp, metric, start=x[:0])[0]
        native = self._native_with(centres=None, codec=self._codec, runs=[])
        layers.train_with(native, x, seed, centres)
        if not filled:
            self.quantizer.reset()
            self.quantizer.add(contents_without_rows(native).centres)
        self._adopt(native)

    def _flushed(self) -> Any:
        native = super()._flushed()
        if native.is_trained and self._quantizer._version is not self._centres_version:
            with self._lock:  # the program has changed the quantizer, whose centres Faiss would now use
                self._rebuild(centres=self._centres())
        return self._native

    def _native_with(self, runs: Iterable[Run] | None = None, **changes: Any) -> Any:
        """Another of warpbook's indexes, like this one but for `changes` to its contents and the rows in `runs`."""
        native = super()._flushed()
        contents = replace(contents_without_rows(native), centres_inner_product=self.quantizer.metric_type != METRIC_L2)
        run = _joined(runs_of(native) if runs is None else list(runs))
        sizes = np.bincount(run[0].labels, minlength=self.nlist) if run else np.zeros(self.nlist, np.int64)
        return native_index(replace(contents, sizes=sizes, runs=lambda: run, **changes), native.device)

    def _rebuild(self, runs: Iterable[Run] | None = None, **changes: Any) -> None:
        self._adopt(self._native_with(runs, **changes))

    def _adopt(self, native: Any) -> None:
        """Takes a native index whose centres are the quantizer's present ones."""
        if self._reserved:
            native.reserve(self._reserved)
        self._set_native(native)
        self._centres_version = self.quantizer._version

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        clone = super().__deepcopy__(memo)
        layers.act_like_faiss(clone._native)
        return clone

    def _set_metric(self, metric: int) -> None:
        self._rebuild(metric=metric_name(metric))

    def _store_ids(self, id_storage: str) -> None:
        if id_storage != self._native.id_storage:
            with self._lock, runtime_errors:
                require_ids_fit("the index", *_bounds(self._ids()), id_storage)
                self._rebuild(settings={"id_storage": id_storage})

    def _require_empty(self) -> None:
        if self.ntotal:
            raise RuntimeError(f"the index holds {self.ntotal:,} vectors; call reset() before training it again")

    def _require_trained(self) -> None:
        if not self._native.is_trained:
            raise RuntimeError("the index is not trained (is_trained is False); call train() first")

    def _add(self, x: Array, ids: Array | None) -> None:
        self._require_trained()
        if ids is not None and self.direct_map.type == DirectMap.Array:
            raise RuntimeError("cannot have array direct map and add with ids; use DirectMap.Hashtable")
        if ids is not None and (ids == -1).any():
            raise RuntimeError("ids holds -1, which marks a missing result; any other id will do")
        if ids is not None and self._native.id_storage == "int32":  # now, since the add may wait
            require_ids_fit("ids", *_bounds(ids), "int32")
        with self._lock:
            if self._quantizer._version is not self._centres_version:
                self._flushed()
            self._append(x, np.arange(self._count, self._count + len(x)) if ids is None else ids)

    def _search_options(self, params: SearchParameters | None) -> dict[str, Any]:
        self._require_trained()
        if params is not None and not isinstance(params, SearchParametersIVF):
            raise RuntimeError(f"params is a {type(params).__name__}; an IVF index needs SearchParametersIVF")
        return {"nprobe": min(self.nlist, self.nprobe if params is None else params.nprobe), **self._filter(params)}

    def _search(self, x: Array, k: int, params: SearchParameters | None) -> Found:
        return padded(self._flushed().search(x, k, **self._search_options(params)), self.metric_type)

    def _range_search(self, x: Array, radius: float, params: SearchParameters | None) -> Ranges:
        return in_order_of_id(*self._flushed().range_search(x, radius, **self._search_options(params)))

    def _require_lookup(self) -> None:
        if self.direct_map.no():
            raise RuntimeError("direct map not initialized; call make_direct_map() or set_direct_map_type() first")

    def _vectors_in_range(self, first: int, count: int) -> Array:
        """This needs no direct map. An id that is not there gives NaN, where Faiss leaves the memory as it was."""
        if count and not 0 <= first <= self.ntotal - count:
            raise RuntimeError(f"n0 is {first} and ni is {count}; the index holds {self.ntotal:,} vectors")
        ids, vectors = np.arange(first, first + count), np.full((count, self.d), np.nan, np.float32)
        held = np.isin(ids, self._ids())
        vectors[held] = self._vectors(ids[held])
        return vectors

    def _remove(self, selector: IDSelector, renumber: bool) -> int:
        if self.direct_map.type == DirectMap.Array:
            raise RuntimeError("remove not supported with this direct_map format; use DirectMap.Hashtable")
        with self._lock:
            ids = selector._ids if isinstance(selector, IDSelectorArray) else selector._among(self._ids())
            removed = self._flushed().remove(ids)
            self._set_native(self._native)
            if renumber and removed:
                gone = np.unique(ids)
                self._rebuild(run._replace(ids=run.ids - gone.searchsorted(run.ids)) for run in runs_of(self._native))
            return int(removed)

    def _merge_key(self) -> tuple[Any, ...]:
        if not self.direct_map.no():
            raise RuntimeError("merging an index with a direct map is not implemented; call make_direct_map(False)")
        contents = contents_without_rows(self._flushed())
        learnt = [
            np.asarray(part).tolist() for part in (contents.centres, contents.codec.c_name, *contents.codec.learnt)
        ]
        return IndexIVF, self.d, self.metric_type, self.nlist, self.by_residual, learnt

    def _merge(self, other: Self, add_id: int) -> None:
        if not other.ntotal:
            return
        moved = [run._replace(ids=run.ids + add_id) for run in runs_of(other._flushed())]
        with self._lock:
            for run in moved:
                require_ids_fit("otherIndex", *_bounds(run.ids), self._native.id_storage)
            layers.add_contents(self._flushed(), replace(contents_without_rows(other._native), runs=lambda: moved))
            self._set_native(self._native)
        other.reset()


def native_index(contents: IVFContents, device: str | None) -> Any:
    layers.act_like_faiss(native := layers.from_contents(contents, device))
    return native


def contents_without_rows(native: Any) -> IVFContents:
    with layers.contents_of(native) as contents:
        return replace(contents, runs=list)  # type: ignore[no-any-return]


def runs_of(native: Any) -> list[Run]:
    with layers.contents_of(native) as contents:
        return list(contents.runs())


def _bounds(ids: Array) -> tuple[int, int]:
    return int(ids.min(initial=0)), int(ids.max(initial=0))


def _joined(runs: list[Run]) -> list[Run]:
    """One run in the order of the lists, or none if there are no rows."""
    if not sum(len(run.ids) for run in runs):
        return []
    labels, codes, ids = (np.concatenate([run[part] for run in runs]) for part in range(3))
    order = np.argsort(labels, kind="stable")
    return [Run(labels[order], codes[order], ids[order])]


class IndexIVFFlat(IndexIVF):
    """An IVF index that keeps the vectors themselves. Given a filled quantizer, it needs no training.

    >>> quantizer = faiss.IndexFlatL2(1)
    >>> quantizer.add(np.float32([[0], [10]]))
    >>> index = faiss.IndexIVFFlat(quantizer, 1, 2)
    >>> index.add_with_ids(np.float32([[1], [9]]), np.array([70, 80]))
    >>> index.search(np.float32([[4]]), 2)[1].tolist()
    [[70, -1]]
    """

    def __init__(self, quantizer: Index, d: int, nlist: int, metric: int = METRIC_L2) -> None:
        super().__init__(quantizer, d, nlist, metric, Float32Codec(d), by_residual=False)
        self.is_trained = quantizer.ntotal == nlist


class ScalarQuantizer(Strict):
    """The types of `IndexIVFScalarQuantizer`, and its `sq`."""

    QT_8bit, QT_fp16 = 0, 4
    RS_minmax = 0
    qtype: int = set_once()
    d: int = set_once()
    rangestat = DefaultOnly(RS_minmax)
    rangestat_arg = DefaultOnly(0.0)

    def __init__(self, d: int, qtype: int) -> None:
        if qtype not in (self.QT_8bit, self.QT_fp16):
            raise refusal(f"scalar quantizer type {qtype!r}", "ScalarQuantizer.QT_8bit or QT_fp16")
        self.d, self.qtype = d, qtype

    @property
    def code_size(self) -> int:
        return self.d if self.qtype == self.QT_8bit else 2 * self.d


class IndexIVFScalarQuantizer(IndexIVF):
    """An IVF index that keeps each value in 8 bits or as float16: `qtype` is `ScalarQuantizer.QT_8bit` or `QT_fp16`."""

    sq: ScalarQuantizer = set_once()

    def __init__(
        self, quantizer: Index, d: int, nlist: int, qtype: int, metric: int = METRIC_L2, by_residual: bool = True
    ) -> None:
        self.sq = ScalarQuantizer(d, qtype)
        (kind,) = (kind for kind in CODECS if kind.subtype == qtype)
        super().__init__(quantizer, d, nlist, metric, kind(d), bool(by_residual))

    def _given_codec(self) -> Codec:
        if self._codec.training_rows:
            raise refusal("setting is_trained without the values' ranges", "train()")
        return self._codec


class ProductQuantizer(Strict):
    """An index's `pq`: `M` slices of `dsub` values, each with `ksub` codewords in `centroids`."""

    verbose = False
    _advice: ClassVar = {r"^(train|compute_codes|decode)$": "an IndexPQ's train, sa_encode and sa_decode"}

    def __init__(self, d: int, M: int, nbits: int, codebooks: Array | None = None) -> None:
        centroids = Vector(np.zeros(d << nbits) if codebooks is None else codebooks, np.float32, copy_of="pq.centroids")
        self._declare(d=d, M=M, nbits=nbits, dsub=d // M, ksub=1 << nbits, code_size=(M * nbits + 7) // 8)
        self._declare(centroids=centroids)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "verbose":
            raise refusal(f"changing pq.{name}", "a new index")
        super().__setattr__(name, value)


class IndexIVFPQ(IndexIVF):
    """An IVF index that keeps each vector as `M` codes of `nbits_per_idx` bits. `M` divides `d`."""

    polysemous_ht = DefaultOnly(0, "nprobe")
    # Without polysemous_ht, these change only how Faiss numbers its codewords and how it gets the same distances.
    do_polysemous_training = False
    use_precomputed_table = 0
    scan_table_threshold = 0

    def __init__(
        self, quantizer: Index, d: int, nlist: int, M: int, nbits_per_idx: int, metric: int = METRIC_L2
    ) -> None:
        if not 1 <= nbits_per_idx <= 8:
            raise refusal(f"a code of {nbits_per_idx} bits", "8 bits, with a larger M")
        if M < 1 or d % M:
            raise RuntimeError(f"M is {M}; it must divide d, which is {d}")
        super().__init__(quantizer, d, nlist, metric, ProductCodec(d, M, nbits_per_idx), by_residual=True)
        self._given: Codec | None = None

    @property
    def pq(self) -> ProductQuantizer:
        codec: Any = contents_without_rows(self._native).codec if self.is_trained else self._given or self._codec
        return ProductQuantizer(self.d, codec.m, codec.nbits, codec.codebooks)

    @pq.setter
    def pq(self, pq: ProductQuantizer) -> None:
        """Takes another index's codewords, as for a merge. Setting `is_trained` then puts them to use."""
        if (pq.d, pq.M, pq.nbits) != (self.d, self.pq.M, self.pq.nbits):
            raise RuntimeError(f"pq has d = {pq.d}, M = {pq.M} and nbits = {pq.nbits}; it must have the index's")
        codebooks = pq.centroids.data().reshape(pq.M, pq.ksub, pq.dsub)
        self._given = self._codec.with_learnt(codebooks.copy()) if codebooks.any() else None
        if self.is_trained:
            self._rebuild(codec=self._given_codec())

    def precompute_table(self) -> None:
        """Does nothing, since a search needs no table."""

    def _given_codec(self) -> Codec:
        if self._given is None:
            raise refusal("setting is_trained without codewords", "train(), or setting pq to a trained index's first")
        return self._given
