"""What `warpbook.faiss` and `warpbook.cluster` need of an index beyond its public calls."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar

from warpbook.index.attributes.given import as_columns
from warpbook.index.base import Index
from warpbook.index.batching import Batcher
from warpbook.index.files.contents import Contents, IVFContents
from warpbook.index.flat import FlatIndex
from warpbook.index.ivf.inverted import InvertedIndex
from warpbook.index.ivf.sampling import Rules
from warpbook.index.loading import CLASSES
from warpbook.index.state import State
from warpbook.index.stopping import Probing
from warpbook.runtime.arrays import Array
from warpbook.runtime.forks import released_at_fork
from warpbook.runtime.streaming import chunk_slices

RECODED_VALUES = 1 << 25  # at a time

AnyIndex = TypeVar("AnyIndex", bound=Index[Any])


def contents_of(index: Index[Any]) -> AbstractContextManager[Any]:
    """Its `Contents`, whose rows can be read until the block ends."""
    return index._saved("reading the index")


def from_contents(contents: Contents, device: str | None, id_storage: str | None = None) -> Any:
    return CLASSES[contents.index_class]._opened(contents, "the index", id_storage, device)


def add_contents(index: InvertedIndex, contents: IVFContents, highest_id: int = -1) -> None:
    """Appends the rows of an index that has learnt the same. Automatic ids go on from above `highest_id`."""
    index._add_contents(contents, highest_id)


def from_state(kind: type[AnyIndex], state: dict[str, Any], device: str | None) -> AnyIndex:
    """The index whose `__getstate__` gave `state`."""
    return kind._from_state(state, device)


def copy_to(index: AnyIndex, device: str | None) -> AnyIndex:
    return from_state(type(index), index.__getstate__(), device)


def train_with(index: InvertedIndex, x: Array, seed: int, centres: Array | None) -> None:
    """With `centres`, only the codec is learnt."""
    index._train(x, seed, centres)


def probing_of(index: InvertedIndex) -> Probing:
    """How it probes, with rules for the rows that it has, if any. Any index's `search` takes this as `nprobe`."""
    return index._fitted(index._store)


def set_probing(index: InvertedIndex, probing: Probing) -> None:
    index._probing, index._refitted = probing.moved(index._store.taken), None


def probing_for(empty: InvertedIndex, rows: int, rules: Callable[[], Rules]) -> Probing:
    """How it would probe so many rows that lie elsewhere. It remembers the rule that it fits."""
    taken = empty._store.taken
    return (empty._suited(empty._probing, rows, taken, rules) if rows else empty._probing).moved(-taken)


def count_added(empty: InvertedIndex, rows: int) -> None:
    """Tells it of so many more rows that lie elsewhere, which age its rule."""
    empty._state = State(replace(empty._store, taken=empty._store.taken + rows), empty._state.table)


def keeps_neighbours(index: InvertedIndex) -> bool:
    """Whether an exact search of what it stores finds nearly the true neighbours."""
    return index._store.design.codecs[-1].keeps_neighbours


def has_attributes(index: Index[Any]) -> bool:
    return index._state.table is not None


def recode(index: InvertedIndex, empty: InvertedIndex) -> None:
    """Moves its rows to the centres and codes of an empty index on the same device, which is used up."""
    with index._writing, index._call("retrain") as call:
        old, new = index._store, empty._store.reserving(len(index))
        lists = old.parts[1]
        slots = lists.slots(lists.dead)
        for part in chunk_slices(len(slots), max(1, RECODED_VALUES // index.dim)):
            new = new.added(call, old.rows_at(slots[part]), lists.ids_at(slots[part]), None, False)
        index._commit(call, new)


def act_like_faiss(index: InvertedIndex) -> None:
    """From now on it probes exactly `nprobe` lists under a filter too, and clips int8 rows to their trained range."""
    index._act_like_faiss()


def stored_rows(index: FlatIndex) -> list[Array]:
    """All rows of an index from which none was removed, in order and on its device. They must not be changed."""
    return index._store.rows.chunks


def with_rows(index: FlatIndex, ids: Array) -> FlatIndex:
    """A new index of these vectors, numbered from 0. On a GPU they never leave it."""
    new = FlatIndex(index.dim, index.metric, device=index.device)
    with index._call("copying rows") as call:
        new.add(index.reconstruct(call.place(ids)))
    return new


def branch(index: AnyIndex) -> AnyIndex:
    """An index that shares this one's rows. While it is being changed, this one may be searched but not changed."""
    other = object.__new__(type(index))
    with index._writing:
        vars(other).update(vars(index), _writing=released_at_fork(threading.Lock()), _batcher=Batcher())
    return other


def set_known_attributes(index: Index[Any], ids: Array, attributes: Any) -> Array:
    """Like `set_attributes`, but it skips unknown int64 `ids`, and returns booleans that say which it knew."""
    with index._writing, index._call("set_attributes") as call:
        state, known = index._state.changed(call, ids, as_columns(attributes, len(ids)))
        index._commit(call, state)
        return known
