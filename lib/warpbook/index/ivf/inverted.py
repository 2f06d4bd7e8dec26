"""What `IVFIndex` and `IVFPQIndex` share: training, searching, and the ways to and from a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np

from warpbook.index.codecs.scalar import Int8
from warpbook.index.files.contents import MAX_SIZE, IVFContents, ProductCoding, ScalarCoding
from warpbook.index.ivf import cpu, gpu, quantizer, stretched
from warpbook.index.ivf.engine import Engine
from warpbook.index.ivf.quantizer import Design
from warpbook.index.ivf.search import Options, Search
from warpbook.index.ivf.store import IVFStore
from warpbook.index.tuning import Tunable
from warpbook.ops.kmeans.sampling import ROWS_PER_CENTRE, sample
from warpbook.runtime.arrays import Array, ArrayLike, array_module, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.search.filters import as_filter
from warpbook.search.ranges import RangeCollector, as_radius, farthest_within
from warpbook.search.vectors import NotFiniteError, as_vectors, require_finite

ID_STORAGES = ("int64", "int32", "host")


class InvertedIndex(Tunable[IVFStore]):
    """Each vector is kept in the list of its nearest of `nlist` centres, and a search reads `nprobe` of the lists."""

    _refine: float = 0

    def _begin(
        self, nlist: int, coding: ScalarCoding | ProductCoding, id_storage: str, *, rotate: bool = False
    ) -> None:
        nlist = whole_number(nlist, "nlist", at_least=1)
        if max(self.dim, nlist) > MAX_SIZE:
            raise ValueError(f"dim is {self.dim} and nlist is {nlist}; each must be at most {MAX_SIZE}")
        self._id_storage, self._nprobe = one_of(id_storage, "id_storage", ID_STORAGES), 1
        engine: Engine = cpu.CpuEngine() if self._card is None else gpu.GpuEngine(self._card)
        design = Design(self.dim, nlist, self.metric, coding, rotate, bool(self._refine), True, self.metric != "l2")
        self._store = IVFStore(design, engine, id_storage)

    @property
    def nlist(self) -> int:  # type: ignore[override]
        """How many lists the index has."""
        return self._store.design.nlist

    @property
    def nprobe(self) -> int:
        """How many lists a search reads unless told otherwise. It starts at 1, and is saved with the index."""
        return self._nprobe

    @nprobe.setter
    def nprobe(self, value: int) -> None:
        self._nprobe = min(whole_number(value, "nprobe", at_least=1), 2**63 - 1)

    @property
    def id_storage(self) -> str:
        """Where ids are kept: "int64" or "int32" beside the vectors, or "host" off the GPU."""
        return self._id_storage

    @property
    def is_trained(self) -> bool:
        """Whether vectors can be added."""
        return self._store.quantizer is not None

    @property
    def list_sizes(self) -> Array:
        """How many vectors each list holds, as a NumPy array."""
        lists = self._store.lists
        with self._call("list_sizes"):
            return np.zeros(self.nlist, np.int64) if lists is None else lists.live_sizes()

    def _act_like_faiss(self) -> None:
        if not self._store.design.like_faiss:
            with self._writing, self._call("loading") as call:
                self._commit(call, self._store.like_faiss())

    def _described(self, sizes: str, options: str) -> str:
        held = f"{len(self):,} vectors" if self.is_trained else "untrained"
        options = f"metric={self.metric!r}, {options}id_storage={self.id_storage!r}, device={self.device!r}"
        return f"<{type(self).__name__}({self.dim}, {self.nlist}, {sizes}{options}), {held}>"

    def train(self, x: ArrayLike, seed: int = 0) -> None:
        """Learns the centres, and how to code a vector, from at most 256 rows of `x` for each centre or codeword.

        No other row is read. The index must be empty, and the same `x` and `seed` train it alike.

        >>> index = wb.IVFIndex(2, nlist=2)
        >>> index.train([[0, 0], [0, 1], [9, 9], [9, 8]])
        >>> index.is_trained
        True
        """
        self._train(x, whole_number(seed, "seed"))

    def _train(self, x: ArrayLike, seed: int = 0, centres: Array | None = None, iterations: int = 10) -> None:
        """With (nlist, dim) `centres`, only the codec is learnt, for which float32 and float16 need no rows."""
        with self._writing, self._call("train", x) as call:
            store, x = self._store, as_vectors(x, "x", self.dim)
            if len(store):
                raise ValueError(f"the index already holds {len(store):,} vectors; only an empty index can be trained")
            _require_enough_rows(store.design, len(x), centres is not None)
            if isinstance(store.engine, gpu.GpuEngine):
                store.engine.compile_ahead(store.design, self.id_storage)
            with Call(None if is_cupy(x) else "cpu", x):  # on whichever GPU holds it
                rows = sample(x, ROWS_PER_CENTRE * max(self.nlist, store.design.codewords), seed)
            rows = store.prepared(call.place(rows))
            if centres is not None:
                require_finite(rows, "x")
                centres = call.place(centres).astype(np.float32, order="C")
            try:
                learnt = quantizer.train(store.design, rows, seed, centres, iterations)
            except ValueError:
                require_finite(x, "x")
                raise
            self._commit(call, store.trained(learnt))

    def reserve(self, n: int) -> None:
        """Makes room for `n` vectors in all, so that adding up to that many allocates no more.

        >>> index = wb.IVFIndex(64, nlist=2)
        >>> index.reserve(1000)
        >>> index.nbytes > 1000 * 64 * 4
        True
        """
        n = whole_number(n, "n")
        with self._writing, self._call("reserve") as call:
            self._commit(call, self._store.reserving(n))

    def search(
        self,
        queries: ArrayLike,
        k: int,
        nprobe: int | None = None,
        *,
        allow: Any = None,
        deny: Any = None,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> tuple[Any, Any]:
        """The distances and ids of each query's best `k` vectors in the `nprobe` lists nearest to it.

        Squared L2 distances ascend, and similarities descend. Where the vectors run out, ids are -1.
        `allow` and `deny` are ids, an `IdSet`, or a list with an `IdSet` for each query. The fewer vectors they leave,
        the more lists are read, up to all of them. Scratch stays within `max_memory` bytes.

        >>> x = np.arange(8.0)[:, None]
        >>> index = wb.IVFIndex(1, nlist=2)
        >>> index.train(x)
        >>> ids = index.add(x)
        >>> index.search([[2.9]], 2, nprobe=2)[1].tolist(), index.search([[2.9]], 2, allow=[0, 7])[1].tolist()
        ([[3, 2]], [[0, 7]])
        """
        k = whole_number(k, "k", at_least=1)
        with self._call("search", queries) as call:
            search = self._search(call, "search", nprobe, max_memory, progress)
            queries = call.reach(as_vectors(queries, "queries", self.dim))
            filter, shape = as_filter(allow, deny, len(queries), len(self)), (len(queries), k)
            out = call.output(None, shape, np.float32), call.output(None, shape, np.int64)
            with _naming_bad_rows(queries):
                search.nearest(queries, filter, out)
            return call.result(out[0]), call.result(out[1])

    def range_search(
        self,
        queries: ArrayLike,
        radius: float,
        allow: Any = None,
        deny: Any = None,
        max_results: int | None = None,
        *,
        nprobe: int | None = None,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> tuple[Any, Any, Any]:
        """The offsets, distances and ids of all vectors within `radius` of each query, in the lists that it probes.

        Query i owns offsets[i]:offsets[i + 1], nearest first. L2 keeps squared distances below the radius, and the
        other metrics keep scores above it. More than `max_results` in all is a ValueError. The rest is as in `search`.

        >>> x = np.arange(8.0)[:, None]
        >>> index = wb.IVFIndex(1, nlist=2)
        >>> index.train(x)
        >>> ids = index.add(x)
        >>> offsets, distances, ids = index.range_search([[2.9], [50]], 1.0, nprobe=2)
        >>> offsets.tolist(), ids.tolist()
        ([0, 2, 2], [3, 2])
        """
        limit = farthest_within(as_radius(radius), self.metric, np.float32)
        with self._call("range_search", queries) as call:
            search = self._search(call, "range_search", nprobe, max_memory, progress)
            queries = call.reach(as_vectors(queries, "queries", self.dim))
            xp = array_module(search.lists.codes)
            hits = RangeCollector(xp, len(queries), self.metric, np.float32, max_results)
            with _naming_bad_rows(queries):
                search.within(queries, as_filter(allow, deny, len(queries), len(self)), limit, hits)
            return hits.finish().result(call)

    def _search(self, call: Call, what: str, nprobe: int | None, max_memory: int | None, progress: bool) -> Search:
        nprobe = self._nprobe if nprobe is None else whole_number(nprobe, "nprobe", at_least=1)
        options = Options(
            min(nprobe, self.nlist), self._refine, not self._store.design.like_faiss, max_memory, progress
        )
        return Search(call, self._trained(what), options)

    def _contents(self, store: IVFStore) -> IVFContents:
        design, learnt = store.design, store.quantizer
        is_float32 = design.coding == ScalarCoding("float32")
        contents = IVFContents(
            dim=self.dim,
            metric=self.metric,
            nlist=self.nlist,
            nprobe=self.nprobe,
            coding=design.coding if learnt is None else learnt.codec.coding,
            by_residual=design.by_residual and not is_float32,
            centres=None if learnt is None else to_host(learnt.coarse.values),
            centres_inner_product=design.centres_inner_product,
            sizes=np.empty(0, np.int64) if learnt is None else store.parts[1].live_sizes(),
            runs=store.runs,
            rotate=design.rotates,
            rotation=None if learnt is None or learnt.rotation is None else to_host(learnt.rotation),
            refine=self._refine,
        )
        if learnt is not None and isinstance(learnt.codec, Int8):
            return stretched.for_file(contents, learnt.codec, store.parts[1])
        return contents

    @classmethod
    def _from_contents(cls, contents: IVFContents, id_storage: str, device: str | None) -> Self:
        """It skips the constructor, since Faiss also makes codes of under 4 bits."""
        contents = stretched.from_file(contents)
        index, coding = cls.__new__(cls), contents.coding
        Tunable.__init__(index, contents.dim, contents.metric, device)
        index._refine = int(contents.refine) if contents.refine % 1 == 0 else contents.refine
        blank = (
            ProductCoding(coding.m, coding.nbits) if isinstance(coding, ProductCoding) else ScalarCoding(coding.storage)
        )
        index._begin(contents.nlist, blank, id_storage, rotate=contents.rotate)
        design = index._store.design._replace(
            by_residual=contents.by_residual, centres_inner_product=contents.centres_inner_product
        )
        index._store = replace(index._store, design=design)
        index.nprobe = contents.nprobe
        if contents.centres is not None:
            with index._call("load") as call:
                store = index._store.trained(quantizer.read(call, design, contents))
                index._commit(call, store.with_runs(call, contents.runs(), int(contents.sizes.sum())))
        return index

    def _add_contents(self, contents: IVFContents, highest_id: int) -> None:
        """Appends the rows of an index that has learnt the same as this one."""
        runs = stretched.from_file(contents).runs()
        with self._writing, self._call("merging") as call:
            store = self._trained("merging").with_runs(call, runs, int(contents.sizes.sum()))
            self._commit(call, store, highest_id)


def _require_enough_rows(design: Design, rows: int, has_centres: bool) -> None:
    learns_codec = design.coding not in (ScalarCoding("float32"), ScalarCoding("float16"))
    needed = max(design.codewords * learns_codec, 0 if has_centres else design.nlist)
    if rows < needed:
        codewords = f" and {design.codewords} codewords" if design.codewords > 1 else ""
        raise ValueError(f"x has {rows} rows; training {design.nlist} centres{codewords} needs at least {needed} rows")


@contextmanager
def _naming_bad_rows(queries: Array) -> Iterator[None]:
    try:
        yield
    except NotFiniteError:
        require_finite(queries, "queries")
        raise ValueError("queries holds a value whose distance overflows, and so is infinite in float32") from None
