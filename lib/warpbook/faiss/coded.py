"""The indexes that search the codes of all their vectors: each is an IVF index with one list, whose centre is zero."""

from typing import Any, Self

import numpy as np

from warpbook.faiss.base import Found, Index, Ranges
from warpbook.faiss.binary import as_codes
from warpbook.faiss.conventions import METRIC_L2, DefaultOnly, Vector, into_output, runtime_errors
from warpbook.faiss.flat import IndexFlatL2
from warpbook.faiss.ivf import IndexIVFPQ, IndexIVFScalarQuantizer, ProductQuantizer, ScalarQuantizer, runs_of
from warpbook.faiss.selectors import IDSelector, IDSelectorBatch, SearchParameters, SearchParametersIVF
from warpbook.faiss.tensors import keeps_kind
from warpbook.index.files.contents import Run
from warpbook.runtime.arrays import Array, ArrayLike, to_host
from warpbook.search.vectors import require_finite


class OneList(Index):
    """As in a flat index, a vector's id is its row number."""

    def __init__(self, lists: Any) -> None:
        super().__init__(lists.d)
        self._lists = lists

    @property
    def ntotal(self) -> int:
        return int(self._lists.ntotal)

    @property
    def is_trained(self) -> bool:
        return bool(self._lists.is_trained)

    @is_trained.setter
    def is_trained(self, trained: bool) -> None:
        self._lists.is_trained = trained

    @property
    def code_size(self) -> int:
        return int(self._lists.code_size)

    @property
    def codes(self) -> Vector:
        """A copy of the vectors' codes."""
        return Vector(self._codes_in(self._lists._flushed()), np.uint8, copy_of="codes")

    def sa_code_size(self) -> int:
        """The same as `code_size`."""
        return self.code_size

    @keeps_kind
    def sa_encode(self, x: ArrayLike, codes: Array | None = None) -> Array:
        """The n × `code_size` bytes that the rows of `x` would be stored as."""
        rows = self._as_rows(x)
        with runtime_errors:
            native = self._lists._native_with(runs=[])
            native.add(rows, np.arange(len(rows)))
        return into_output(self._codes_in(native), codes, "codes")

    @keeps_kind
    def sa_decode(self, codes: ArrayLike, x: Array | None = None) -> Array:
        """The vectors that those rows of bytes stand for."""
        self._lists._require_trained()
        codes = to_host(as_codes(codes, self.code_size, "codes"))
        ids = np.arange(len(codes))
        with runtime_errors:
            native = self._lists._native_with(runs=[Run(np.zeros(len(ids), np.int32), codes, ids)])
            return into_output(native.reconstruct(ids), x, "x")

    def reset(self) -> None:
        self._lists.reset()

    def _codes_in(self, native: Any) -> Array:
        codes = np.empty((len(native), self.code_size), np.uint8)
        for run in runs_of(native):
            codes[run.ids] = run.codes
        return codes

    def _metric(self) -> int:
        return int(self._lists.metric_type)

    def _set_metric(self, metric: int) -> None:
        self._lists.metric_type = metric

    def _train(self, x: Array) -> None:
        self._lists._train(x)

    def _add(self, x: Array, ids: Array | None) -> None:
        self._refuse_ids(ids)
        self._lists._add(x, None)

    def _search(self, x: Array, k: int, params: SearchParameters | None) -> Found:
        return self._lists._search(x, k, params and SearchParametersIVF(sel=params.sel))  # type: ignore[no-any-return]

    def _range_search(self, x: Array, radius: float, params: SearchParameters | None) -> Ranges:
        found: Ranges = self._lists._range_search(x, radius, params and SearchParametersIVF(sel=params.sel))
        return found

    def _vectors(self, ids: Array) -> Array:
        return self._lists._vectors(ids)

    def _remove(self, selector: IDSelector, renumber: bool) -> int:
        # An array may name rows that are not there, which must not count when the rest are renumbered.
        return int(self._lists._remove(IDSelectorBatch(selector._among(np.arange(self.ntotal))), renumber=True))

    def _merge_key(self) -> tuple[Any, ...]:
        return OneList, self._lists._merge_key()

    def _merge(self, other: Self, add_id: int) -> None:
        self._refuse_offset(add_id)
        self._lists._merge(other._lists, self.ntotal)


def _origin(d: int) -> IndexFlatL2:
    quantizer = IndexFlatL2(d)
    quantizer.add(np.zeros((1, d), np.float32))
    return quantizer


class IndexScalarQuantizer(OneList):
    """Searches all vectors, each value kept in 8 bits or as float16: `qtype` is `ScalarQuantizer.QT_8bit` or `QT_fp16`.

    >>> index = faiss.IndexScalarQuantizer(1, faiss.ScalarQuantizer.QT_8bit)
    >>> index.train(x := np.float32([[0], [100], [255]]))
    >>> index.add(x)
    >>> index.search(np.float32([[90]]), 1)[1].tolist()
    [[1]]
    """

    def __init__(self, d: int, qtype: int, metric: int = METRIC_L2) -> None:
        super().__init__(IndexIVFScalarQuantizer(_origin(d), d, 1, qtype, metric))
        self.is_trained = qtype == ScalarQuantizer.QT_fp16

    @property
    def sq(self) -> ScalarQuantizer:
        return self._lists.sq  # type: ignore[no-any-return]

    def _train(self, x: Array) -> None:
        """The ranges are those of all of `x`, as in Faiss. One list would learn them from too small a sample."""
        if self.sq.qtype == ScalarQuantizer.QT_fp16:
            return
        self._lists._require_empty()
        require_finite(x, "x")
        if not len(x):
            raise RuntimeError("x has no rows; the values' ranges are learnt from at least one")
        lowest, highest = to_host(x.min(axis=0)), to_host(x.max(axis=0))
        codec = self._lists._codec.with_learnt(lowest, highest - lowest)
        self._lists._rebuild(centres=self._lists._centres(), codec=codec, runs=[])


class IndexPQ(OneList):
    """Searches all vectors, each kept as `M` codes of `nbits` bits. `M` divides `d`.

    >>> index = faiss.IndexPQ(4, 2, 4)
    >>> index.train(x := faiss.rand((200, 4)))
    >>> index.sa_encode(x).shape
    (200, 1)
    """

    ST_PQ = 0
    search_type = DefaultOnly(ST_PQ)
    # With that type of search, these change only how Faiss numbers its codewords.
    do_polysemous_training = False
    polysemous_ht = 0

    def __init__(self, d: int, M: int, nbits: int, metric: int = METRIC_L2) -> None:
        super().__init__(IndexIVFPQ(_origin(d), d, 1, M, nbits, metric))

    @property
    def pq(self) -> ProductQuantizer:
        return self._lists.pq  # type: ignore[no-any-return]

    @pq.setter
    def pq(self, pq: ProductQuantizer) -> None:
        self._lists.pq = pq
