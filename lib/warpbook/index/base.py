"""What every index shares: ids, taking turns, all-or-nothing changes, saving and pickling.

An index is a name for one `Store` after another. A change makes the next store beside the present one, and puts it in
place with one assignment. So a call that fails has nothing to undo, and a search needs no lock.
"""

import io
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any, BinaryIO, Generic, Protocol, Self, TypeVar

import numpy as np

from warpbook import released
from warpbook.index.files import reading, writing
from warpbook.index.files.contents import Contents
from warpbook.index.ids import as_given, as_ids, automatic_ids, given_ids, require_ids_fit, superseded
from warpbook.runtime.arrays import Array, ArrayLike, array_module, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.devices import Card, choose_card
from warpbook.runtime.files import replacing
from warpbook.runtime.forks import released_at_fork
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import refuse_capture
from warpbook.search.vectors import METRICS, as_vectors, require_finite


class Store(Protocol):
    """One state of an index's vectors. Making the next one must not change what this one answers.

    Its methods run inside a `Call` on its device. Vectors and int64 ids arrive there or on the host, with their shapes
    checked. Ids may repeat. One thread at a time makes a next store, while any number read.
    """

    def __len__(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def ids(self) -> Array:
        """The id of every vector, on either device."""

    def added(self, call: Call, x: Array, ids: Array, max_memory: int | None, progress: bool) -> Self:
        """With these rows too. It refuses NaN and infinity, and copies what it keeps."""

    def without(self, call: Call, ids: Array) -> Self:
        """Without any vector that has one of these ids."""

    def emptied(self) -> Self:
        """With what training has learnt, and no vectors."""

    def vectors(self, call: Call, ids: Array) -> tuple[Array, Array]:
        """A row for each id, and booleans that say which ids are known. If any is not, the rows are never read."""


S = TypeVar("S", bound=Store)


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

    A search reads `_store` once. Any further change is `with self._writing, self._call(...) as call`, then `_commit`.
    """

    _store: S
    _id_storage = "int64"

    def __init__(self, dim: int, metric: str, device: str | None) -> None:
        self._dim, self._metric = whole_number(dim, "dim", at_least=1), one_of(metric, "metric", METRICS)
        self._card = choose_card(device)
        self._writing, self._next_id = released_at_fork(threading.Lock()), 0

    @property
    def dim(self) -> int:
        """How many values a vector has."""
        return self._dim

    @property
    def metric(self) -> str:
        """One of "l2", "inner_product" and "cosine"."""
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
        """The memory that the index holds, reserved room and ids on the host included."""
        return self._store.nbytes

    @property
    def ids(self) -> Array:
        """Every vector's id in a new NumPy array: in the order added, or in an IVF index list by list."""
        store = self._store
        with self._call("ids"):
            return np.array(to_host(store.ids()), np.int64)

    def __len__(self) -> int:
        return len(self._store)

    def add(
        self, x: ArrayLike, ids: ArrayLike | None = None, *, max_memory: int | None = None, progress: bool = False
    ) -> Any:
        """Adds all rows of `x` or, if it fails, none, and returns their ids.

        `ids` are any 64-bit integers but -1, and one that repeats keeps all its vectors. Without them, rows are
        numbered on from the highest id that the index has held. Scratch stays within `max_memory` bytes.

        >>> index = wb.FlatIndex(2)
        >>> index.add([[0, 0], [1, 1]], ids=[-5, 40]).tolist(), index.add([[2, 2]]).tolist()
        ([-5, 40], [41])
        """
        with self._writing, self._call("add", x, ids) as call:
            store, x = self._trained("add"), call.reach(as_vectors(x, "x", self._dim))
            if ids is None:
                ids, highest = automatic_ids(call, x, self._next_id, self._id_storage)
            else:
                ids, highest = given_ids(call, ids, len(x), self._id_storage)
            store, result = store.added(call, x, ids, max_memory, progress), call.result(ids)
            self._commit(call, store, highest)
            return result

    def upsert(
        self,
        x: ArrayLike,
        ids: ArrayLike,
        *,
        repeated: str | None = None,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> None:
        """Replaces all the vectors that have one of `ids` by the rows of `x`, whether or not the index has held the id.

        If an id repeats in `ids`, `repeated` must say whether to keep "all" its rows, as for the passages of a
        document, or only the "last". A search sees all of the change or none of it.

        >>> index = wb.FlatIndex(2)
        >>> index.upsert([[0, 0]], [7])
        >>> index.upsert([[1, 1]], [7])
        >>> len(index), index.reconstruct([7]).tolist()
        (1, [[1.0, 1.0]])
        """
        one_of(repeated, "repeated", (None, "all", "last"))
        with self._writing, self._call("upsert", x, ids) as call:
            store, x = self._trained("upsert"), call.reach(as_vectors(x, "x", self._dim))
            new_ids, highest = given_ids(call, ids, len(x), self._id_storage)
            if repeated != "all" and len(earlier := superseded(new_ids)):
                if repeated is None:
                    place = int(earlier.min())
                    raise ValueError(
                        f"ids holds {as_given(ids, place, int(new_ids[place]))} more than once; pass repeated='all' to "
                        "keep every row of such an id, or repeated='last' to keep only its last"
                    )
                require_finite(x, "x")  # while rows still have the caller's numbers
                kept = np.delete(np.arange(len(x)), to_host(earlier))
                x, new_ids = (array[array_module(array).asarray(kept)] for array in (x, new_ids))
            self._commit(call, store.without(call, new_ids).added(call, x, new_ids, max_memory, progress), highest)

    def remove(self, ids: ArrayLike) -> int:
        """Removes every vector that has one of `ids`, and returns how many there were. Other ids do not change.

        >>> index = wb.FlatIndex(2)
        >>> ids = index.add(np.eye(2))
        >>> index.remove([0, 99]), index.ids.tolist()
        (1, [1])
        """
        with self._writing, self._call("remove", ids) as call:
            before, ids = self._store, as_ids(call, ids)
            if not (len(before) and len(ids)):
                return 0
            after = before.without(call, ids)
            self._commit(call, after)
            return len(before) - len(after)

    def reset(self) -> None:
        """Removes every vector and frees its memory. Training is kept, and automatic ids start again from 0.

        >>> index = wb.FlatIndex(2)
        >>> ids = index.add(np.eye(2))
        >>> index.reset()
        >>> len(index)
        0
        """
        with self._writing, self._call("reset") as call:
            store = self._store.emptied()
            call.wait()
            self._store, self._next_id = store, 0

    def reconstruct(self, ids: ArrayLike) -> Any:
        """The stored vectors of `ids`, one row each: decoded where they are compressed, and for cosine of unit length.

        An unknown id is an IndexError, and one that has several vectors gives the first in `index.ids`.

        >>> index = wb.FlatIndex(2)
        >>> ids = index.add([[1, 2], [3, 4]])
        >>> index.reconstruct([1]).tolist()
        [[3.0, 4.0]]
        """
        with self._call("reconstruct", ids) as call:
            store, wanted = self._trained("reconstruct"), as_ids(call, ids)
            vectors, known = store.vectors(call, wanted)
            if not (known := to_host(known)).all():
                place = int(known.argmin())
                unknown = as_given(ids, place, int(wanted[place]))
                raise IndexError(f"ids holds {unknown}, which is unknown; each id must be in the index")
            return call.result(vectors)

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
                x = call.reach(as_vectors(x, "x", self._dim))
                if len(x) != len(self):
                    raise ValueError(f"x has {len(x):,} rows; it must have one for each of the {len(self):,} stored")
                ids = None if ids is None else call.place(given_ids(call, ids, len(x), self._id_storage)[0])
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
            store, settings = self._store, {"next_id": self._next_id, "id_storage": self._id_storage}
        with self._call(what):
            contents = self._contents(store)
            yield replace(contents, settings={**contents.settings, **settings})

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
        index = cls._from_contents(contents, id_storage, device)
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

    def _trained(self, what: str) -> S:
        """The present store. Training never comes undone, so one that is read after the check is trained too."""
        if not self.is_trained:
            raise ValueError(f"the index is not trained; call train() before {what}()")
        return self._store

    def _commit(self, call: IndexCall, store: S, highest_id: int = -1) -> None:
        call.wait()
        self._store, self._next_id = store, max(self._next_id, highest_id + 1)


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
