"""`FlatIndex`: a database that is checked and packed once, for any number of exact searches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Self

import numpy as np

from warpbook.index.base import Index
from warpbook.index.files.contents import FlatContents, rows_per_run
from warpbook.index.ids import first_places, made
from warpbook.ops.knn import Shortcuts, StoredRows
from warpbook.runtime.arrays import Array, ArrayLike, array_module, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import require_host_memory
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.filters import Filter, RowFilter, is_among
from warpbook.search.options import check_options
from warpbook.search.ranges import Ranges
from warpbook.search.vectors import EXACT_METRICS, Blocks, distance_type, naming_bad_rows, prepare, require_finite

MOST_DEAD = 0.05  # of the rows. A search pays for them, and for the small segments that replaced them.
POOL_GROWTH = 1.25  # so that adding a row seldom copies the ids, which are small beside the rows
FEW_IDS = 4096  # the host finds their segments before the GPU would have begun
ADDED_BYTES = 4 << 30  # at a time: few enough segments for a search, and a progress bar that moves

# The options of a search that may take a shortcut.
PLAIN = dict.fromkeys(("allow", "deny", "where", "out", "max_memory")) | {
    "distinct": False,
    "progress": False,
    "return_distances": True,
}


@dataclass(frozen=True)
class FlatStore:
    """Rows in the order added. A removal only marks its rows, until so many are marked that the rest are repacked."""

    rows: StoredRows
    count: int = 0  # of live rows
    # These two have room to spare, which only the next store writes to. The last id stays -1, that of the missing row.
    id_pool: Array | None = None  # each row's id; None while ids are row numbers and no row has been removed
    live_pool: Array | None = None  # a boolean for each row, once one has been removed
    shortcuts: Shortcuts = field(default_factory=Shortcuts, init=False, compare=False)

    def __len__(self) -> int:
        return self.count

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + sum(array.nbytes for array in (self.id_pool, self.live_pool) if array is not None)

    @property
    def xp(self) -> Any:
        return np if self.rows.card is None else cp

    @property
    def live(self) -> Array | None:
        return None if self.live_pool is None else self.live_pool[: len(self.rows)]

    def ids(self) -> Array:
        return self._all_ids() if self.live is None else self._all_ids()[self.live]

    def ids_of(self, numbers: Array) -> Array:
        return numbers if self.id_pool is None else self.id_pool.take(numbers)

    def permitted(self, given: Filter) -> RowFilter:
        return RowFilter(given, self._all_ids() if given and self.id_pool is not None else None, self.live)

    def added(self, call: Call, x: Array, ids: Array, max_memory: int | None, progress: bool) -> Self:
        check_options(call, "add", max_memory)
        if call.card is None:
            require_host_memory(x.shape, x.dtype, "a copy of x")
        rows = self.rows
        for span in chunk_slices(len(x), max(1, ADDED_BYTES // (x.shape[1] * x.itemsize)), progress=progress):
            given = x[span]
            placed = call.place(given)
            try:
                require_finite(placed, "x")
            except ValueError:
                require_finite(x, "x")  # for the row's number in all of x
                raise
            prepared = prepare(placed, rows.metric)
            rows = rows.appended(prepared, copy=prepared is given)
        return self.with_ids(call, made(ids), rows)

    def with_ids(self, call: Call, ids: Array, rows: StoredRows) -> Self:
        """`rows` are this store's, and one more for each of `ids`."""
        new, store = slice(len(self.rows), len(rows)), self
        if self.id_pool is not None or (ids != array_module(ids).arange(new.start, new.stop)).any():
            store = self._with_room(len(rows))
            assert store.id_pool is not None
            store.id_pool[new] = ids[0] if len(ids) == 1 else call.place(ids)  # one value needs no upload
            if store.live_pool is not None:
                store.live_pool[new] = True
        return replace(store, rows=rows, count=self.count + len(ids))

    def _with_room(self, rows: int) -> Self:
        if self.id_pool is not None and rows < len(self.id_pool):
            return self
        size, held = int(rows * (POOL_GROWTH if len(self.rows) else 1)) + 1, slice(len(self.rows))
        id_pool, live_pool = self.xp.full(size, -1, np.int64), None
        id_pool[held] = self._all_ids()
        if self.live_pool is not None:
            live_pool = self.xp.zeros(size, bool)
            live_pool[held] = self.live
        return replace(self, id_pool=id_pool, live_pool=live_pool)

    def without(self, call: Call, ids: Array) -> Self:
        store = self._with_room(len(self.rows))
        live_pool = ~is_among(store.id_pool, array_module(ids).sort(ids))
        if store.live_pool is not None:
            live_pool &= store.live_pool
        if (count := int(live_pool[: len(self.rows)].sum())) == self.count:
            return self
        marked = replace(store, count=count, live_pool=live_pool)
        if marked.count >= (1 - MOST_DEAD) * len(self.rows):
            return marked
        try:
            return marked._repacked(call)
        except MemoryError:  # a full card must not stand in the way of removing things
            return marked

    def _repacked(self, call: Call) -> Self:
        empty, numbers = self.emptied(), self.xp.flatnonzero(self.live)
        kept = prepare(self.rows.take(numbers), self.rows.metric)
        return empty.with_ids(call, self.ids_of(numbers), empty.rows.appended(kept, copy=False))

    def renumbered(self, call: Call) -> Self:
        if self.live is None:
            return replace(self, id_pool=None)
        id_pool = self.xp.full_like(self.id_pool, -1)
        id_pool[: len(self.rows)] = self.live.cumsum() - 1
        return replace(self, id_pool=id_pool)

    def emptied(self) -> Self:
        return type(self)(StoredRows(self.rows.card, self.rows.dim, self.rows.metric))

    def vectors(self, call: Call, ids: Array) -> tuple[Array, Array]:
        numbers = self._first_rows(to_host(ids))
        if not (known := numbers >= 0).all():
            return None, known
        return self._as_stored(self.rows.take(numbers if len(numbers) <= FEW_IDS else call.place(numbers))), known

    def _first_rows(self, ids: Array) -> Array:
        """The first live row with each id, or -1. Both arrays are on the host."""
        if not self.count or self.id_pool is None:
            return np.where((ids >= 0) & (ids < self.count), ids, -1)
        found = is_among(self._all_ids(), np.sort(ids))
        numbers = self.xp.flatnonzero(found if self.live is None else found & self.live)
        return np.append(to_host(numbers), -1)[first_places(to_host(self.ids_of(numbers)), ids)]

    def _segments(self) -> Iterator[tuple[Array, Array | None]]:
        """The rows of each segment, and which of them are live."""
        start = 0
        for rows in self.rows.chunks:
            yield rows, None if self.live is None else self.live[start : start + len(rows)]
            start += len(rows)

    def row_types(self) -> list[tuple[str, int]]:
        """Each type of the live rows in turn, and how many consecutive ones have it."""
        return _joined_counts(
            (rows.dtype.name, len(rows) if live is None else int(live.sum())) for rows, live in self._segments()
        )

    def runs(self) -> Iterator[Array]:
        """The live rows in order and in their own types, some at a time, on the host."""
        for rows, live in self._segments():
            for span in chunk_slices(len(rows), rows_per_run(8 * self.rows.dim)):
                if len(run := rows[span] if live is None else rows[span][live[span]]):
                    yield to_host(run)

    def _as_stored(self, rows: Array) -> Array:
        dtype = np.uint8 if self.rows.metric == "hamming" else distance_type(rows.dtype)
        if self.rows.metric != "cosine":
            return rows.astype(dtype, copy=False)
        wide = rows.astype(np.float64)
        lengths = self.xp.sqrt(self.xp.square(wide).sum(axis=1, keepdims=True))
        return (wide / (lengths + (lengths == 0))).astype(dtype)

    def _all_ids(self) -> Array:
        count = len(self.rows)
        return self.xp.arange(count, dtype=np.int64) if self.id_pool is None else self.id_pool[:count]


class FlatIndex(Index[FlatStore]):
    """Exact search among vectors that are checked and packed once. It keeps its own copy, in the type given.

    `dim` is the number of values in a vector, `metric` is "l2" (squared), "inner_product" or "cosine", and `device` is
    "cpu", "cuda" or "cuda:N". Without ids of your own, a vector's id is its position among those added.
    With the metric "hamming", a vector is `dim` bytes of packed bits.

    >>> index = wb.FlatIndex(2)
    >>> ids = index.add([[0, 0], [3, 4]], ids=[10, 20])
    >>> [part.tolist() for part in index.search([[3, 3]], 2)]
    [[[1.0, 18.0]], [[20, 10]]]
    """

    _metrics = EXACT_METRICS
    _breaks_ties_by_id = _joins_marks = False

    def __init__(self, dim: int, metric: str = "l2", *, device: str | None = None) -> None:
        super().__init__(dim, metric, device)
        self._store = FlatStore(StoredRows(self._card, self.dim, self.metric))

    def __repr__(self) -> str:
        return f"<FlatIndex of {len(self):,} vectors, dim={self.dim}, metric={self.metric!r}>"

    def search(
        self,
        queries: ArrayLike,
        k: int,
        allow: Any = None,
        deny: Any = None,
        *,
        where: Any = None,
        distinct: bool = False,
        return_distances: bool = True,
        out: ArrayLike | None = None,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> Any:
        """The distances and ids of each query's nearest `k` vectors, as `knn` gives them, with its options.

        Ties go to the vector added first. `allow` and `deny` are ids, an `IdSet`, or a list with one for each query.
        `where` is a condition on the attributes, or a list of them. With `distinct`, an id comes once, by its best row.

        >>> index = wb.FlatIndex(1)
        >>> ids = index.add([[0], [1], [2]])
        >>> index.search([[0]], 3, deny=[0])[1].tolist()
        [[1, 2, -1]]
        """
        options = {"allow": allow, "deny": deny, "where": where, "distinct": distinct, "max_memory": max_memory}
        return self._together(
            queries, k, options | {"return_distances": return_distances, "out": out, "progress": progress}
        )

    def range_search(
        self,
        queries: ArrayLike,
        radius: float,
        allow: Any = None,
        deny: Any = None,
        max_results: int | None = None,
        *,
        where: Any = None,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> tuple[Any, Any, Any]:
        """Every vector within `radius`, as (offsets, distances, ids): query i owns offsets[i]:offsets[i + 1].

        L2 and Hamming keep distances below the radius and the others keep scores above it, nearest first. More than
        `max_results` in all is a ValueError that gives the count. The other options are those of `search`.

        >>> index = wb.FlatIndex(1)
        >>> ids = index.add([[0], [1], [2]])
        >>> [part.tolist() for part in index.range_search([[2], [9]], 1.5)]
        [[0, 2, 2], [0.0, 1.0], [2, 1]]
        """
        return self._answer_range(
            queries, radius, allow, deny, where, max_results, max_memory=max_memory, progress=progress
        )

    def _answer(self, queries: ArrayLike, k: int, **options: Any) -> Any:
        state = self._state
        store, is_plain = state.store, all(PLAIN.get(name, ...) is value for name, value in options.items())
        if not (is_plain and k.__class__ is int and state.table is None and store.live_pool is None):
            return super()._answer(queries, k, **options)
        if not (found := store.shortcuts.take(k, queries)):
            found = super()._answer(queries, k)
            if self._state is state:  # else the result's type may be that of later rows
                store.shortcuts.learn(k, (queries,), store.rows, found, store.id_pool)
        return found

    def _distance_type(self, store: FlatStore, queries: Array) -> np.dtype[Any]:
        return store.rows.distance_type(queries)

    def _blocks(self, call: Call, store: FlatStore, queries: Array, k: int, filter: Filter, **options: Any) -> Blocks:
        check_options(call, "FlatIndex.search", options.get("max_memory"))
        if not (store.count and len(queries)):
            require_finite(queries, "queries")
            return
        with naming_bad_rows(queries=queries):
            for rows, (distances, numbers) in store.rows.nearest(queries, k, store.permitted(filter), **options):
                yield rows, (distances, numbers if store.id_pool is None else store.ids_of(call.place(numbers)))

    def _within(
        self,
        call: Call,
        store: FlatStore,
        queries: Array,
        radius: float,
        filter: Filter,
        most: int | None,
        **options: Any,
    ) -> Ranges:
        check_options(call, "FlatIndex.range_search", options["max_memory"])
        with naming_bad_rows(queries=queries):
            ranges = store.rows.within(queries, radius, store.permitted(filter), most, **options)
        return ranges._replace(ids=store.ids_of(ranges.ids))

    def _tuned(self, call: Call, recall: float, k: int, queries: Array, x: Array, ids: Array) -> float:
        return 1.0

    def _contents(self, store: FlatStore) -> FlatContents:
        return FlatContents(self.dim, self.metric, to_host(store.ids()), store.row_types(), store.runs)

    @classmethod
    def _from_contents(cls, contents: FlatContents, id_storage: str, device: str | None) -> Self:
        one_of(id_storage, "id_storage of a FlatIndex", ("int64",))
        index = cls(contents.dim, contents.metric, device=device)
        with index._call("load") as call:
            stored, runs = index._store.rows, iter(contents.runs())
            for dtype, count in contents.row_types:
                if call.card is None:
                    require_host_memory((count, contents.dim), dtype, "the index")
                rows, start = index._store.xp.empty((count, contents.dim), dtype), 0
                while start < count:
                    run = prepare(call.place(next(runs)), contents.metric)
                    rows[start : start + len(run)] = run
                    start += len(run)
                stored = stored.appended(rows, copy=False)
            index._commit(call, index._store.with_ids(call, np.array(contents.ids, np.int64), stored))
        return index

    def __getstate__(self) -> dict[str, Any]:
        """The rows themselves, which are smaller and quicker to copy than a file's float32 and corrections."""
        with self._saved("pickling") as contents:
            state = {"dim": self.dim, "metric": self.metric, "ids": contents.ids, "chunks": list(contents.runs())}
            sections = {name: list(arrays) for name, arrays in contents.sections.items()}
            return {**state, "settings": contents.settings, "sections": sections}

    @staticmethod
    def _contents_in(state: dict[str, Any]) -> FlatContents:
        chunks = [chunk for chunk in state["chunks"] if len(chunk)]
        types = _joined_counts((chunk.dtype.name, len(chunk)) for chunk in chunks)
        sections = state.get("sections", {})
        return FlatContents(state["dim"], state["metric"], state["ids"], types, lambda: chunks, sections=sections)


def _joined_counts(counts: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    groups = groupby((pair for pair in counts if pair[1]), key=lambda pair: pair[0])
    return [(dtype, sum(count for _, count in group)) for dtype, group in groups]
