"""What `IVFIndex` and `IVFPQIndex` share: training, searching, and the ways to and from a file."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any, Self, cast

import numpy as np

from warpbook.index.attributes.conditions import as_condition
from warpbook.index.attributes.matching import marked
from warpbook.index.base import Index, IndexCall, as_recall
from warpbook.index.codecs import CODECS, STORAGES, Codec
from warpbook.index.files.contents import MAX_SIZE, IVFContents
from warpbook.index.ivf import cpu, full_codes, gpu, measuring, quantizer, sampling, shortcuts
from warpbook.index.ivf.engine import Engine
from warpbook.index.ivf.lists import beside
from warpbook.index.ivf.quantizer import Design, Quantizer
from warpbook.index.ivf.search import StoreSearch
from warpbook.index.ivf.store import IVFStore
from warpbook.index.plan import list_count
from warpbook.index.recall import require_measurable
from warpbook.index.state import State
from warpbook.index.stopping import Probing, Rule
from warpbook.index.tuning import warn_of_shortfall
from warpbook.ops.kmeans import ROWS_PER_CENTRE, sample, steps_for
from warpbook.runtime.arrays import Array, ArrayLike, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.kernels import ceil_div
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.filters import UNFILTERED, Filter, Marked
from warpbook.search.ranges import RangeCollector, Ranges, farthest_within
from warpbook.search.vectors import Blocks, Found, NotFiniteError, as_vectors, naming_bad_rows, require_finite

MOST_REFINE = 2**32  # an index holds fewer vectors
NAMED_ROWS = 1 << 20  # at a time
ID_STORAGES = ("int64", "int32", "host")
TAKEN = ("nprobe", "where")  # by a shortcut. It needs the other options to be unset.
UNSET = {"allow": None, "deny": None, "distinct": False, "max_memory": None, "progress": False}
OVERFLOW = "queries holds a value whose distance overflows, and so is infinite in float32"
ONLY_CODES = (
    "Without refine= the index keeps only codes, so this recall is among the decoded vectors, and the true recall "
    "cannot be relied on to reach it. Give tune() the original rows as x=."
)


class InvertedIndex(Index[IVFStore]):
    """Each vector is kept in the list of its nearest of `nlist` centres, and a search reads the lists nearest to it."""

    _refine: float = 0
    _refitted: tuple[Probing, Probing] | None = None  # one that did not suit the rows, and what it became

    def _refining(self, refine: float, storage: str, place: str) -> dict[str, Any]:
        """Sets the factor, and gives the design's fields."""
        self._refine, kind = _as_refine(refine), STORAGES[one_of(storage, "refine_storage", full_codes.REFINE_STORAGES)]
        if (storage, one_of(place, "refine_on", ("device", "host"))) != ("float32", "device") and not refine:
            raise ValueError("refine is 0, so no full vectors are kept; refine_storage and refine_on need at least 1")
        return {"full": kind(self.dim) if refine else None, "refine_on": place}

    def _begin(self, nlist: int, codec: Codec, id_storage: str, **options: Any) -> None:
        nlist = whole_number(nlist, "nlist", at_least=1)
        if max(self.dim, nlist) > MAX_SIZE:
            raise ValueError(f"dim is {self.dim} and nlist is {nlist}; each must be at most {MAX_SIZE}")
        self._id_storage, self._probing = one_of(id_storage, "id_storage", ID_STORAGES), Probing.untuned(nlist)
        engine: Engine = cpu.CpuEngine() if self._card is None else gpu.GpuEngine(self._card)
        design = Design(codec, nlist, self.metric, centres_inner_product=self.metric != "l2")
        self._store = IVFStore(design._replace(**options), engine, id_storage)

    @property
    def nlist(self) -> int:
        """How many lists the index has."""
        return self._store.design.nlist

    @property
    def nprobe(self) -> int:
        """How many lists a search reads. Setting it fixes that number, in place of `recall`.

        While the index keeps a recall, this is the fixed number that does about as well on usual queries.
        """
        return self._probing.nprobe

    @nprobe.setter
    def nprobe(self, value: int) -> None:
        self._probing = Probing(min(whole_number(value, "nprobe", at_least=1), 2**63 - 1))

    @property
    def recall(self) -> float | None:
        """The share of the true neighbours that searches aim at, or None if `nprobe` is fixed.

        It starts at 0.95. Setting it aims at another share of the best stored vectors; `tune` measures the true one.
        """
        return self._probing.recall

    @recall.setter
    def recall(self, value: float) -> None:
        self._probing = Probing.untuned(self.nlist, as_recall(value))

    @property
    def refine(self) -> float:
        """How many times k a search measures from the full vectors, or 0 if none are kept. Above 0 it can be set."""
        return self._refine

    @refine.setter
    def refine(self, value: float) -> None:
        if bool(value := _as_refine(value)) != bool(self._refine):
            kept = "keeps its vectors, so it must be at least 1" if self._refine else "was made to keep no vectors"
            raise ValueError(f"refine is {value}, but the index {kept}")
        self._refine = value

    @property
    def refine_storage(self) -> str:
        """How the full vectors are kept: "float32", "float16" or "int8"."""
        return "float32" if (full := self._store.design.full) is None else full.storage

    @property
    def refine_on(self) -> str:
        """Where the full vectors are kept: on the "device" or the "host"."""
        return self._store.design.refine_on

    @property
    def host_nbytes(self) -> int:
        return self._store.host_nbytes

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

    def _ready(self, what: str) -> State[IVFStore]:
        state = super()._ready(what)
        if (rows := state.store.parts[1].host_rows) and rows.file:
            rows.file.source.require_present()
        return state

    def _name_rows(self, call: IndexCall, ids: Array) -> None:
        """Gives these ids, in place, to the rows of a new index, which are numbered 0, 1, 2…"""
        numbers = self._store.parts[1].ids
        for part in chunk_slices(len(numbers), NAMED_ROWS):
            own = beside(numbers[part], ids).clip(0, len(ids) - 1)  # a slot without a row holds anything
            numbers[part] = beside(ids[own], numbers)
        self._next_id = 0
        self._commit(call, self._store, int(ids.max()))

    def _act_like_faiss(self) -> None:
        self._probing = Probing(self.nprobe)
        if not self._store.design.codec.like_faiss:
            with self._writing, self._call("loading") as call:
                self._commit(call, self._store.as_in_faiss())

    def _described(self, sizes: str, options: str) -> str:
        held = f"{len(self):,} vectors" if self.is_trained else "untrained"
        held += f", nprobe={self.nprobe}" if self.recall is None else f", recall={self.recall:g}"
        options += f"refine={self.refine}, " * bool(self.refine)
        if (self.refine_storage, self.refine_on) != ("float32", "device"):
            options += f"refine_storage={self.refine_storage!r}, refine_on={self.refine_on!r}, "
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
            store.engine.compile_ahead(store.design, self.id_storage)
            with Call(None if is_cupy(x) else "cpu", x):  # on whichever GPU holds it
                rows = sample(x, ROWS_PER_CENTRE * max(self.nlist, store.design.codec.training_rows), seed)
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
            self._probing, self._refitted = self._probing._replace(general=None, usual=None), None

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
        where: Any = None,
        distinct: bool = False,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> tuple[Any, Any]:
        """The distances and ids of each query's best `k` vectors in the lists nearest to it.

        Each query probes as many lists as it needs for the index's `recall`, or else `nprobe` of them.
        Squared L2 distances ascend, and similarities descend. Where the vectors run out, ids are -1.
        `allow` and `deny` are ids, an `IdSet`, or a list with an `IdSet` for each query. A search gives `k` vectors
        whenever they leave that many. Scratch stays within `max_memory` bytes.
        `where` is a condition on the attributes, or a list of them. With `distinct`, an id comes once, by its best row.

        >>> x = np.arange(8.0)[:, None]
        >>> index = wb.IVFIndex(1, nlist=2)
        >>> index.train(x)
        >>> ids = index.add(x)
        >>> index.search([[2.9]], 2, nprobe=2)[1].tolist(), index.search([[2.9]], 2, allow=[0, 7])[1].tolist()
        ([[3, 2]], [[0, 7]])
        """
        options = {"allow": allow, "deny": deny, "where": where, "distinct": distinct}
        return self._together(queries, k, options | {"nprobe": nprobe, "max_memory": max_memory, "progress": progress})  # type: ignore[no-any-return]

    def range_search(
        self,
        queries: ArrayLike,
        radius: float,
        allow: Any = None,
        deny: Any = None,
        max_results: int | None = None,
        *,
        where: Any = None,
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
        options: Any = {"nprobe": nprobe, "max_memory": max_memory, "progress": progress}
        return self._answer_range(queries, radius, allow, deny, where, max_results, **options)

    def _answer(self, queries: ArrayLike, k: int, **options: Any) -> Any:
        state, refine = self._state, self._refine
        table, where = state.table, options.get("where")
        is_plain = all(value is UNSET.get(name, ...) for name, value in options.items() if name not in TAKEN)
        if is_plain and (where is None or (table and type(where) is dict)):
            key = shortcuts.key_of(queries, k, options.get("nprobe"), self._probing, refine)
            if known := shortcuts.find(state.store, key):
                # The full call names a row that is not finite.
                with suppress(NotFiniteError), self._call("search", queries) as call:
                    filter = UNFILTERED
                    if table and where is not None:
                        filter = Filter(marked(call.card, table, as_condition(where), None))
                    if found := known.run(call, state.store, queries, k, refine, filter):
                        return (found[0], table.ids_of(found[1])) if table else found
        return super()._answer(queries, k, **options)

    def _blocks(self, call: Call, store: IVFStore, queries: Array, k: int, filter: Filter, **options: Any) -> Blocks:
        return [(slice(None), self._nearest(call, store, queries, k, filter, **options))]

    def _nearest(self, call: Call, store: IVFStore, queries: Array, k: int, filter: Filter, **options: Any) -> Found:
        settings = self._probing, self._refine
        with naming_bad_rows(OVERFLOW, queries=queries):
            found = (search := self._search(call, store, **options)).nearest(queries, k, filter)
        is_plain = filter.deny is None and (filter.allow is None or isinstance(filter.allow, Marked))
        if search.replayed and is_plain and settings == (self._probing, self._refine):  # a thread may have set them
            shortcuts.learn(search, shortcuts.key_of(queries, k, options.get("nprobe"), *settings), bool(filter))
        return found

    def _within(
        self,
        call: Call,
        store: IVFStore,
        queries: Array,
        radius: float,
        filter: Filter,
        most: int | None,
        **options: Any,
    ) -> Ranges:
        hits = RangeCollector(store.engine.xp, len(queries), self.metric, np.float32, most)
        limit = farthest_within(radius, self.metric, np.float32)
        with naming_bad_rows(OVERFLOW, queries=queries):
            self._search(call, store, **options).within(queries, filter, limit, hits)
        return hits.finish()

    def _search(
        self,
        call: Call,
        store: IVFStore,
        nprobe: int | Probing | None = None,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> StoreSearch:
        def rules() -> sampling.Rules:
            return sampling.rules_for(call, store)

        if nprobe is None:
            probing = self._suited(self._probing, len(store), store.taken, rules)
        elif isinstance(nprobe, Probing):  # a sharded index sends its own
            probing = self._suited(nprobe, len(store), 0, rules)
        else:
            probing = Probing(whole_number(nprobe, "nprobe", at_least=1))
        return StoreSearch(call, store, probing, self._refine, max_memory, progress)

    def _fitted(self, store: IVFStore) -> Probing:
        """For use outside this index."""
        with self._call("fitting a rule") as call:
            return (self._search(call, store).probing if len(store) else self._probing).moved(-store.taken)

    def _suited(self, probing: Probing, rows: int, taken: int, rules: Callable[[], sampling.Rules]) -> Probing:
        """A rule is fitted when it is first needed, and again when many rows have come or gone."""
        if (known := self._refitted) and known[0] == probing and known[1].suits(rows, taken):
            return known[1]
        if probing.suits(rows, taken):
            return probing
        rule = rules()(probing.misses) if probing.misses else Rule(self.nlist)
        self._refitted = probing, (suited := probing._replace(rows=rows, taken=taken, general=rule, usual=None))
        return suited

    def _tuned(self, call: IndexCall, recall: float, k: int, queries: Array, x: Array, ids: Array) -> float:
        store = self._store
        if not len(store):
            raise ValueError("the index is empty; add vectors before tune()")
        require_measurable(k)
        if x is not None:
            truth = measuring.truth_among(call, x, queries, min(k, len(store)), self.metric)
        else:
            if not store.design.codecs[-1].keeps_neighbours:
                warnings.warn(ONLY_CODES, stacklevel=3)
            truth = measuring.truth_within(call, store, queries, min(k, len(store)))
        tuned = measuring.Trials(call, store, truth, x, ids).tuned(recall, self._refine)
        if not tuned.reached:
            warn_of_shortfall(recall, tuned, "Store the vectors more exactly, or raise refine.", stacklevel=3)
        self._probing = tuned.probing
        return tuned.recall

    def retrain(self, nlist: int | None = None, seed: int = 0) -> None:
        """Learns new centres and codes from the vectors that the index holds now, and moves each to its new list.

        `nlist` defaults to what `build_index` would choose, or the present number if that is larger. Searches go on
        meanwhile, and a failure changes nothing. A tuned index is tuned again on its rows, and a fixed `nprobe` keeps
        its share of the lists. Vectors that are kept only as codes are rounded once more.

        >>> index = wb.IVFIndex(1, nlist=1)
        >>> index.train([[0.0]])
        >>> ids = index.add(np.arange(400.0)[:, None])
        >>> index.retrain()
        >>> index.nlist, index.search([[41.9]], 1)[1].tolist()
        (8, [[42]])
        """
        with self._writing, self._call("retrain") as call:
            old, probing = self._trained("retrain"), self._probing
            if nlist is None:
                nlist = max(list_count(len(old)), min(self.nlist, len(old)))
            nlist = whole_number(nlist, "nlist", at_least=1)
            if len(old) < (needed := max(nlist, old.design.codec.training_rows)):
                raise ValueError(f"the index holds {len(old):,} vectors; retraining it needs at least {needed:,}")
            store = old.retrained(call, nlist, whole_number(seed, "seed"))
            if (recall := probing.recall) is None:
                probing = Probing(min(nlist, ceil_div(probing.nprobe * nlist, self.nlist)))
            elif not probing.k:
                probing = Probing.untuned(nlist, recall)
            else:
                truth = measuring.truth_within(call, store, None, min(probing.k, len(store)))
                probing = measuring.Trials(call, store, truth).tuned(recall, self._refine).probing
            self._commit(call, store)
            self._probing, self._refitted = probing, None

    def _contents(self, store: IVFStore) -> IVFContents:
        design, learnt, probing = store.design, store.quantizer, self._fitted(store)  # so that a copy answers alike
        contents = IVFContents(
            settings={} if probing.recall is None else {"probing": probing.as_setting()},
            dim=self.dim,
            metric=self.metric,
            nlist=design.nlist,
            nprobe=probing.nprobe,
            codec=design.codec.with_learnt(*learnt.codecs[0].learnt if learnt else ()),
            by_residual=design.by_residual and design.codec.is_residual,
            centres=None if learnt is None else to_host(learnt.coarse.values),
            centres_inner_product=design.centres_inner_product,
            sizes=np.empty(0, np.int64) if learnt is None else store.parts[1].live_sizes(),
            runs=store.runs,
            rotate=design.rotates,
            rotation=None if learnt is None or learnt.rotation is None else to_host(learnt.rotation),
            refine=self._refine,
        )
        contents = full_codes.for_file(store, contents)
        if learnt is None or not design.codec.has_tail:
            return contents
        lists = store.parts[1]
        return learnt.codecs[0].for_file(contents, lists.pools[0], lists.runs)

    @classmethod
    def _from_contents(cls, contents: IVFContents, id_storage: str, device: str | None) -> Self:
        """It skips the constructor, since Faiss also makes codes of under 4 bits."""
        index, contents = cls.__new__(cls), _with_whole_codes(contents)
        Index.__init__(index, contents.dim, contents.metric, device)
        index._refine = int(contents.refine) if contents.refine % 1 == 0 else contents.refine
        full = full_codes.codec_in(contents)
        index._begin(
            contents.nlist,
            contents.codec.with_learnt(),
            id_storage,
            full=full and full.with_learnt(),
            refine_on=contents.settings.get("refine_on", "device"),
            rotates=contents.rotate,
            by_residual=contents.by_residual,
            centres_inner_product=contents.centres_inner_product,
        )
        design, index.nprobe = index._store.design, contents.nprobe
        if "probing" in contents.settings:
            index._probing = Probing.from_setting(contents.settings["probing"])
        if contents.centres is not None:
            with index._call("load") as call:
                centres = call.place(np.array(contents.centres, np.float32, order="C"))
                rotation = None if contents.rotation is None else call.place(contents.rotation.astype(np.float32))
                coarse = steps_for(centres).Centres(centres, design.centres_inner_product)
                codecs = [contents.codec] if full is None else [contents.codec, full]
                store = index._store.trained(Quantizer.of(design, coarse, codecs, rotation))
                index._commit(call, _with_contents(call, store, contents))
            index._probing = index._probing.moved(index._store.taken)
        return index

    def _add_contents(self, contents: IVFContents, highest_id: int) -> None:
        """Appends the rows of an index that has learnt the same as this one."""
        with self._writing, self._call("merging") as call:
            self._append(call, _with_whole_codes(contents), lambda old, new: _with_contents(call, old, new), highest_id)


def _with_contents(call: Call, store: IVFStore, contents: IVFContents) -> IVFStore:
    if contents.rows_in_file is not None:
        return store.with_file(call, contents.runs(), contents.rows_in_file)
    return store.with_runs(call, full_codes.runs_in(contents, store.design.full), contents.header.total)


def _with_whole_codes(contents: IVFContents) -> IVFContents:
    for kind in CODECS:
        contents = kind.from_file(contents)
    return contents


def _require_enough_rows(design: Design, rows: int, has_centres: bool) -> None:
    words = max(codec.training_rows for codec in design.codecs)
    if rows < (needed := max(words, 0 if has_centres else design.nlist)):
        codewords = f" and {words} codewords" if words > 1 else ""
        raise ValueError(f"x has {rows} rows; training {design.nlist} centres{codewords} needs at least {needed} rows")


def _as_refine(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"refine is {value!r}; it must be a number")
    if value != 0 and not 1 <= cast(float, value) <= MOST_REFINE:
        raise ValueError(
            f"refine is {value}; it must be at least 1 and at most {MOST_REFINE:,}, or 0 to keep no vectors"
        )
    return int(number) if (number := float(value)).is_integer() else number
