"""What every index shares: ids, taking turns, all-or-nothing changes, saving and pickling.

An index is a name for one `State` after another. A change makes the next state beside the present one, and puts it in
place with one assignment. So a call that fails has nothing to undo, and a search needs no lock.
"""

import io
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any, BinaryIO, Generic, Self

import numpy as np

from warpbook import released
from warpbook.index.attributes.columns import Column
from warpbook.index.attributes.conditions import as_condition, as_where
from warpbook.index.attributes.given import as_columns
from warpbook.index.attributes.table import Table, saved_columns, with_keys
from warpbook.index.batching import Batcher
from warpbook.index.distinct import distinct_blocks
from warpbook.index.files import reading, writing
from warpbook.index.files.contents import Contents
from warpbook.index.ids import as_ids, automatic_ids, given_ids, made, require_ids_fit, require_known, rows_to_keep
from warpbook.index.replies import Answer
from warpbook.index.searching import Queries, staging
from warpbook.index.state import S as S
from warpbook.index.state import State
from warpbook.runtime.arrays import Array, ArrayLike, array_module, gpu_of, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.devices import Card, choose_card
from warpbook.runtime.files import replacing
from warpbook.runtime.forks import released_at_fork
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import refuse_capture
from warpbook.search.filters import Filter, as_filter
from warpbook.search.ranges import Ranges, as_radius
from warpbook.search.results import Results
from warpbook.search.vectors import METRICS, Blocks, as_vectors, require_finite


class IndexCall(Call):
    """However a call ends, its kernels have: the next may come on another stream, or free what they read."""

    __slots__ = ("what",)

    def __init__(self, what: str, device: Card | str | None, *operands: ArrayLike) -> None:
        Call.__init__(self, device, *operands)
        self.what = what

    @property
    def device(self) -> str:
        return _name_of(self.card)

    def __enter__(self) -> Self:
        Call.__enter__(self)
        if self.card is not None:
            try:
                refuse_capture(self.what)
            except ValueError:
                Call.__exit__(self, ValueError)
                raise
        return self

    def wait(self) -> None:
        if self.card is not None:
            cp.cuda.get_current_stream().synchronize()

    def __exit__(self, *exception: object) -> None:
        try:
            self.wait()
        finally:
            Call.__exit__(self, *exception)


class Index(ABC, Generic[S]):
    """A subclass sets `_store` when it is made, and adds `search`, `range_search` and the ways to a file.

    A search reads `_state` once. Any further change is `with self._writing, self._call(...) as call`, then `_commit`.
    """

    _state: State[S]
    _id_storage = "int64"
    _metrics: tuple[str, ...] = METRICS
    _joins_marks = True  # as in `Queries`
    _breaks_ties_by_id = True  # in a range; otherwise by the order of the rows

    def __init__(self, dim: int, metric: str, device: str | None) -> None:
        self._dim, self._metric = whole_number(dim, "dim", at_least=1), one_of(metric, "metric", self._metrics)
        self._card = choose_card(device)
        self._writing, self._next_id = released_at_fork(threading.Lock()), 0
        self._batcher = Batcher()

    @property
    def _store(self) -> S:
        return self._state.store

    @_store.setter
    def _store(self, store: S) -> None:
        """For a new index."""
        self._state = State(store)

    @property
    def dim(self) -> int:
        """How many values a vector has."""
        return self._dim

    @property
    def metric(self) -> str:
        """One of "l2", "inner_product" and "cosine", or for a `FlatIndex` also "hamming"."""
        return self._metric

    @property
    def device(self) -> str:
        """Where the index lies: "cpu" or "cuda:N"."""
        return _name_of(self._card)

    @property
    def is_trained(self) -> bool:
        """Whether vectors can be added."""
        return True

    @property
    def recall(self) -> float | None:
        """The share of the true neighbours that searches aim at."""
        return 1.0

    @property
    def nbytes(self) -> int:
        """The memory that the index holds, reserved room and ids on the host included, but not `host_nbytes`."""
        return self._state.nbytes

    @property
    def host_nbytes(self) -> int:
        """The host memory that the full vectors take, where `refine` keeps them off the device."""
        return 0

    @property
    def ids(self) -> Array:
        """Every vector's id in a new NumPy array: in the order added, or in an IVF index list by list."""
        with self._call("ids") as call:
            return np.array(to_host(self._state.ids(call)), np.int64)

    def __len__(self) -> int:
        return len(self._state.store)

    def add(
        self,
        x: ArrayLike,
        ids: ArrayLike | None = None,
        *,
        attributes: Any = None,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> Any:
        """Adds all rows of `x` or, if it fails, none, and returns their ids.

        `ids` are any 64-bit integers but -1, and one that repeats keeps all its vectors. Without them, rows are
        numbered on from the highest id that the index has held. Scratch stays within `max_memory` bytes.
        `attributes` is a dict of arrays, or a table, with the rows' values for `where=` to filter by.

        >>> index = wb.FlatIndex(2)
        >>> index.add([[0, 0], [1, 1]], ids=[-5, 40]).tolist(), index.add([[2, 2]]).tolist()
        ([-5, 40], [41])
        """
        with self._writing, self._call("add", x, ids) as call:
            state, x = self._ready("add"), call.reach(as_vectors(x, "x", self._dim, self._metric))
            if ids is None:
                ids, highest = automatic_ids(call, x, self._next_id, self._id_storage)
            else:
                ids, highest = given_ids(call, ids, len(x), self._id_storage)
            columns = as_columns(attributes, len(x))
            state = state.added(call, ids, columns, lambda store, own: store.added(call, x, own, max_memory, progress))
            result = call.result(made(ids))
            self._commit(call, state, highest)
            return result

    def upsert(
        self,
        x: ArrayLike,
        ids: ArrayLike,
        *,
        attributes: Any = None,
        repeated: str | None = None,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> None:
        """Replaces all the vectors that have one of `ids` by the rows of `x`, whether or not the index has held the id.

        If an id repeats in `ids`, `repeated` must say whether to keep "all" its rows, as for the passages of a
        document, or only the "last". The new rows have only the `attributes` given here.
        A search sees all of the change or none of it.

        >>> index = wb.FlatIndex(2)
        >>> index.upsert([[0, 0]], [7])
        >>> index.upsert([[1, 1]], [7])
        >>> len(index), index.reconstruct([7]).tolist()
        (1, [[1.0, 1.0]])
        """
        with self._writing, self._call("upsert", x, ids) as call:
            state, x = self._ready("upsert"), call.reach(as_vectors(x, "x", self._dim, self._metric))
            new_ids, highest = given_ids(call, ids, len(x), self._id_storage)
            columns = as_columns(attributes, len(x))
            if (kept := rows_to_keep(ids, new_ids, repeated)) is not None:
                require_finite(x, "x")  # while rows still have the caller's numbers
                x, new_ids = (array[array_module(array).asarray(kept)] for array in (x, new_ids))
                columns = {name: column.at(kept) for name, column in columns.items()}
            state = state.without(call, new_ids)
            state = state.added(
                call, new_ids, columns, lambda store, own: store.added(call, x, own, max_memory, progress)
            )
            self._commit(call, state, highest)

    def remove(self, ids: ArrayLike | None = None, *, where: Any = None) -> int:
        """Removes every vector that has one of `ids` and satisfies `where`, and returns how many there were.

        At least one of the two must be given. Other ids do not change.

        >>> index = wb.FlatIndex(2)
        >>> ids = index.add(np.eye(2))
        >>> index.remove([0, 99]), index.ids.tolist()
        (1, [1])
        """
        if ids is None and where is None:
            raise TypeError("remove needs ids, where or both; reset() removes every vector")
        condition = None if where is None else as_condition(where)
        with self._writing, self._call("remove", ids) as call:
            before, ids = self._state, None if ids is None else as_ids(call, ids)
            if condition is None and ids is not None and not (len(before.store) and len(ids)):
                return 0
            after = before.without(call, ids, condition)
            self._commit(call, after)
            return len(before.store) - len(after.store)

    def reset(self) -> None:
        """Removes every vector and frees its memory. Training is kept, and automatic ids start again from 0.

        >>> index = wb.FlatIndex(2)
        >>> ids = index.add(np.eye(2))
        >>> index.reset()
        >>> len(index)
        0
        """
        with self._writing, self._call("reset") as call:
            state = self._state.emptied(call)
            call.wait()
            self._state, self._next_id = state, 0

    def reconstruct(self, ids: ArrayLike) -> Any:
        """The stored vectors of `ids`, one row each: decoded where they are compressed, and for cosine of unit length.

        An unknown id is an IndexError, and one that has several vectors gives the first in `index.ids`.

        >>> index = wb.FlatIndex(2)
        >>> ids = index.add([[1, 2], [3, 4]])
        >>> index.reconstruct([1]).tolist()
        [[3.0, 4.0]]
        """
        with self._call("reconstruct", ids) as call:
            state, wanted = self._ready("reconstruct"), as_ids(call, ids)
            vectors, known = state.vectors(call, wanted)
            require_known(ids, wanted, known)
            return call.result(vectors)

    def attributes(self, ids: ArrayLike) -> dict[str, Array]:
        """Each attribute's values for `ids`, in NumPy. A missing one is NaN, NaT or None, and zoned times are in UTC.

        An unknown id is an IndexError, and one that has several vectors gives the first in `index.ids`.

        >>> index = wb.FlatIndex(1)
        >>> ids = index.add([[0], [1]], attributes={"shop": ["north", None]})
        >>> index.attributes([1, 0])["shop"].tolist()
        [None, 'north']
        """
        with self._call("attributes", ids) as call:
            values, known = self._state.attributes(call, wanted := as_ids(call, ids))
            require_known(ids, wanted, known)
            return values

    def set_attributes(self, ids: ArrayLike, attributes: Any) -> None:
        """Sets these attributes, given as to `add`, for every vector of each id. An unknown id is an IndexError.

        >>> index = wb.FlatIndex(1)
        >>> ids = index.add([[0], [1]])
        >>> index.set_attributes([1], {"in_stock": True})
        >>> index.search([[0]], 2, where={"in_stock": True})[1].tolist()
        [[1, -1]]
        """
        with self._writing, self._call("set_attributes", ids) as call:
            wanted = as_ids(call, ids)
            state, known = self._state.changed(call, wanted, as_columns(attributes, len(wanted)))
            require_known(ids, wanted, known)
            self._commit(call, state)

    def submit(self, queries: ArrayLike, k: int, **options: Any) -> Answer:
        """Starts `search(queries, k, **options)`, and returns a future for its result or its error.

        Waiting requests are answered together. While 4,096 are waiting, it waits for room.
        It is a `concurrent.futures.Future` that asyncio can also `await`.

        >>> index = wb.FlatIndex(1)
        >>> ids = index.add([[0], [1]])
        >>> futures = [index.submit([[value]], 1) for value in (0.9, 0.1)]
        >>> [future.result()[1].tolist() for future in futures]
        [[[1]], [[0]]]
        """
        if gpu_of(queries) is not None:
            with self._call("submit", queries) as call:
                call.wait()  # for the caller's stream, since another thread will read them
        return self._batcher.submit(self, queries, k, options)

    def _together(self, queries: ArrayLike, k: int, options: dict[str, Any]) -> Any:
        """`search`, along with those of other threads."""
        return self._batcher.search(self, queries, k, options)

    def _answer(
        self,
        queries: ArrayLike,
        k: int,
        *,
        allow: Any = None,
        deny: Any = None,
        where: Any = None,
        distinct: bool = False,
        return_distances: bool = True,
        out: ArrayLike | None = None,
        **options: Any,
    ) -> Any:
        k = whole_number(k, "k", at_least=1)
        with self._call("search", queries) as call:
            store, asked = self._asked(call, queries, allow, deny, where, options.get("max_memory"))
            dtype = self._distance_type(store, asked.vectors)
            results = Results(call, (asked.vectors,), k, self._metric, dtype, return_distances, out)

            def nearest(some: Queries, count: int) -> Blocks:
                return some.nearest(call, lambda x, filter: self._blocks(call, store, x, count, filter, **options))

            if distinct is False or not (one_of(distinct, "distinct", (False, True)) and store and len(asked.vectors)):
                return results.collect(nearest(asked, k))
            return results.collect(distinct_blocks(call, nearest, asked, k, len(store), self._metric, dtype))

    def _answer_range(
        self, queries: ArrayLike, radius: float, allow: Any, deny: Any, where: Any, most: int | None, **options: Any
    ) -> tuple[Any, Any, Any]:
        radius = as_radius(radius)
        with self._call("range_search", queries) as call:
            store, asked = self._asked(call, queries, allow, deny, where, options.get("max_memory"))

            def within(x: Array, filter: Filter) -> Ranges:
                return self._within(call, store, x, radius, filter, most, **options)

            return asked.within(call, within, self._metric, most, self._breaks_ties_by_id).result(call)

    def _asked(
        self, call: IndexCall, queries: ArrayLike, allow: Any, deny: Any, where: Any, max_memory: int | None
    ) -> tuple[S, Queries]:
        state, vectors = self._ready(call.what), call.reach(as_vectors(queries, "queries", self._dim, self._metric))
        has_many = isinstance(where, list) and call.card and call.what == "search"
        staged = staging(vectors) if has_many else None
        filter = as_filter(allow, deny, len(vectors), len(state.store))
        return state.store, Queries(
            vectors, filter, as_where(where, len(vectors)), state.table, self._joins_marks, max_memory, staged
        )

    def _distance_type(self, store: S, queries: Array) -> np.dtype[Any]:
        return np.dtype(np.float32)

    @abstractmethod
    def _blocks(self, call: Call, store: S, queries: Array, k: int, filter: Filter, **options: Any) -> Blocks:
        """The nearest rows of a store, by its own ids. Blocks may have fewer than k columns, all equally many."""

    @abstractmethod
    def _within(
        self, call: Call, store: S, queries: Array, radius: float, filter: Filter, most: int | None, **options: Any
    ) -> Ranges:
        """The rows of a store within the radius, by its own ids."""

    def tune(
        self,
        recall: float = 0.95,
        k: int = 10,
        queries: ArrayLike | None = None,
        *,
        x: ArrayLike | None = None,
        ids: ArrayLike | None = None,
    ) -> float:
        """Makes searches find this share of the true `k` neighbours at the least cost, and returns the share measured.

        It warns if they cannot. Without `queries` it samples stored rows, and allows for real queries being harder.
        The truth is an exact search of what the index keeps. An `IVFPQIndex` without `refine` keeps too little, so
        give it the original rows as `x`, with their `ids` unless those are row numbers. A `FlatIndex` returns 1.

        >>> x = np.random.default_rng(0).standard_normal((300, 2))
        >>> index = wb.IVFPQIndex(2, nlist=4, m=2, nbits=6)
        >>> index.train(x)
        >>> ids = index.add(x)
        >>> index.tune(recall=0.8, x=x) >= 0.8
        True
        """
        recall, k = as_recall(recall), whole_number(k, "k", at_least=1)
        with self._call("tune", queries, x, ids) as call:
            self._trained("tune")
            queries = as_tuning_queries(call, queries, self._dim)
            if x is None and ids is not None:
                raise ValueError("ids is given without x; it names the rows of x")
            if x is not None:
                x = call.reach(as_vectors(x, "x", self._dim, self._metric))
                if len(x) != len(self):
                    raise ValueError(f"x has {len(x):,} rows; it must have one for each of the {len(self):,} stored")
                ids = None if ids is None else call.place(given_ids(call, ids, len(x), self._id_storage)[0])
                if self._state.table is not None:
                    ids = self._state.keys_for_tuning(call, np.arange(len(x)) if ids is None else ids)
            return self._tuned(call, recall, k, queries, x, ids)

    def save(self, path: str | os.PathLike[str] | BinaryIO) -> None:
        """Writes a file that `load_index` and `faiss.read_index` open. Until it is whole, an earlier one stays.

        `load_index` gives back the same answers, settings and next id. `path` may also be an open binary file.

        >>> import io
        >>> file = io.BytesIO()
        >>> wb.FlatIndex(2).save(file)
        >>> file.getvalue()[:4]
        b'IxF2'
        """
        with self._saved("save") as contents:
            if isinstance(path, str | os.PathLike):
                with replacing(path) as file:
                    writing.write(file, contents)
            else:
                writing.write(_binary_file(path), contents)
                if hasattr(path, "flush"):  # a buffer would hide a full disk
                    path.flush()

    @contextmanager
    def _saved(self, what: str) -> Iterator[Any]:
        """The present `Contents`, with all that a copy needs. Its rows can be read until the block ends."""
        with self._writing:
            state, settings = self._state, {"next_id": self._next_id, "id_storage": self._id_storage}
        with self._call(what) as call:
            contents = self._contents(state.store)
            contents = replace(contents, settings={**contents.settings, **settings})
            yield contents if state.table is None else state.table.saved(contents, call.place(state.store.ids()))

    def _append(self, call: IndexCall, contents: Contents, add: Callable[[S, Any], S], highest_id: int) -> None:
        """Commits the rows of another index's `contents` too, which `add` puts into a store."""
        state, ids = self._ready(call.what), np.empty(contents.header.total, np.int64)
        if state.table is None and not saved_columns(contents):
            return self._commit(call, add(state.store, contents), highest_id)
        state = state.added(
            call, ids, saved_columns(contents), lambda old, keys: add(old, with_keys(contents, keys, ids))
        )
        self._commit(call, state, highest_id)

    def _attach(self, call: IndexCall, ids: Array, columns: dict[str, Column]) -> None:
        """Gives these ids and attributes to the rows of a new index, which are numbered 0, 1, 2…"""
        self._next_id = 0
        self._commit(call, State(self._store, Table.of_rows(call, ids, columns)), int(ids.max()) if len(ids) else -1)

    @abstractmethod
    def _tuned(self, call: IndexCall, recall: float, k: int, queries: Array, x: Array, ids: Array) -> float:
        """`tune`, once its arguments are checked. The arrays may be None."""

    @abstractmethod
    def _contents(self, store: S) -> Any:
        """The `Contents` of this store. Its runs are read inside the same `Call`."""

    @classmethod
    @abstractmethod
    def _from_contents(cls, contents: Any, id_storage: str, device: str | None) -> Self:
        """A new index that holds these `Contents`, whose arrays are checked, and may be read-only views of a file."""

    @classmethod
    def _opened(cls, contents: Contents, name: str, id_storage: str | None, device: str | None) -> Self:
        (lowest, highest), settings = contents.id_range, contents.settings
        id_storage = settings.get("id_storage", "int64") if id_storage is None else id_storage
        require_ids_fit(name, lowest, highest, id_storage)
        if not (columns := saved_columns(contents)):
            index = cls._from_contents(contents, id_storage, device)
        else:
            ids = np.empty(contents.header.total, np.int64)
            index = cls._from_contents(with_keys(contents, np.arange(len(ids)), ids), id_storage, device)
            with index._call("load") as call:
                index._attach(call, ids, columns)
        index._next_id = max(settings.get("next_id", 0), highest + 1)
        return index

    def __getstate__(self) -> dict[str, Any]:
        """It opens on the receiving process's default device."""
        with self._saved("pickling") as contents:
            writing.write(file := io.BytesIO(), contents)
        return {"file": file.getvalue()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self._from_state(released.index_state(state), None)))

    @classmethod
    def _from_state(cls, state: dict[str, Any], device: str | None) -> Self:
        contents = cls._contents_in(state)
        contents = replace(contents, settings=state.get("settings", contents.settings))
        return cls._opened(contents, "the pickled index", None, device)

    @staticmethod
    def _contents_in(state: dict[str, Any]) -> Contents:
        contents: Contents = reading.read(state["file"], "the pickled index", state.get("metric"))
        return contents

    @classmethod
    def _unpickle(cls, data: bytes, metric: str, id_storage: str, next_id: int) -> Self:
        """The first release's pickles of an IVFPQIndex call this."""
        settings = {"id_storage": id_storage, "next_id": next_id}
        return cls._from_state({"file": data, "metric": metric, "settings": settings}, None)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self._from_state(self.__getstate__(), self.device)

    __copy__ = __deepcopy__

    def _call(self, what: str, *operands: ArrayLike) -> IndexCall:
        return IndexCall(what, self._card or "cpu", *operands)

    def _ready(self, what: str) -> State[S]:
        """The present state. Training never comes undone, so one that is read after the check is trained too."""
        if not self.is_trained:
            raise ValueError(f"the index is not trained; call train() before {what}()")
        return self._state

    def _trained(self, what: str) -> S:
        return self._ready(what).store

    def _commit(self, call: IndexCall, new: State[S] | S, highest_id: int = -1) -> None:
        """A store alone holds the same rows as the present one."""
        call.wait()
        state = new if isinstance(new, State) else State(new, self._state.table)
        self._state, self._next_id = state, max(self._next_id, highest_id + 1)


def as_tuning_queries(call: Call, queries: ArrayLike | None, dim: int) -> Array:
    if queries is None:
        return None
    queries = call.place(as_vectors(queries, "queries", dim))
    require_finite(queries, "queries")
    if not len(queries):
        raise ValueError("queries has no rows; give at least one, or None to sample stored rows")
    return queries


def as_recall(recall: Any) -> float:
    if isinstance(recall, bool) or not isinstance(recall, Real):
        raise TypeError(f"recall is {recall!r}; it must be a number above 0 and at most 1")
    if not 0 < float(recall) <= 1:
        raise ValueError(f"recall is {recall}; it must be above 0 and at most 1")
    return float(recall)


def _name_of(card: Card | None) -> str:
    return "cpu" if card is None else f"cuda:{card.index}"


def _binary_file(file: Any) -> BinaryIO:
    if not hasattr(file, "write") or isinstance(file, io.TextIOBase):
        raise TypeError(f"path is a {type(file).__name__}; it must be a path, or a binary file that is open to write")
    binary: BinaryIO = file
    return binary
