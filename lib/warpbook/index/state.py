"""All that an index holds at one moment: a store of vectors, and the table of their attributes if they have any."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from warpbook.index.attributes.columns import Column
from warpbook.index.attributes.conditions import Condition
from warpbook.index.attributes.matching import marked, no_attributes
from warpbook.index.attributes.table import Table
from warpbook.index.ids import first_places, made
from warpbook.runtime.arrays import Array, to_host
from warpbook.runtime.call import Call
from warpbook.search.filters import Filter, is_among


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
        """With these rows too. It refuses NaN and infinity, and copies what it keeps. The ids are yet to be `made`."""

    def without(self, call: Call, ids: Array) -> Self:
        """Without any vector that has one of these ids."""

    def renumbered(self, call: Call) -> Self:
        """The same vectors under the ids 0, 1, 2…, in the order of `ids()`."""

    def emptied(self) -> Self:
        """With what training has learnt, and no vectors."""

    def vectors(self, call: Call, ids: Array) -> tuple[Array, Array]:
        """A row for each id, and booleans that say which ids are known. If any is not, the rows are never read."""


S = TypeVar("S", bound=Store)


@dataclass(frozen=True, eq=False)
class State(Generic[S]):
    """Its methods take and give the caller's ids. Where there is a table, the store has that table's keys instead."""

    store: S
    table: Table | None = None

    @property
    def nbytes(self) -> int:
        return self.store.nbytes + (self.table.nbytes if self.table else 0)

    def ids(self, call: Call) -> Array:
        return self.store.ids() if self.table is None else self.table.ids[call.place(self.store.ids())]

    def added(self, call: Call, ids: Array, columns: dict[str, Column], add: Callable[[S, Array], S]) -> "State[S]":
        """With rows of these ids and attributes. `add` puts them into a store, under the ids that it is given."""
        if self.table is None and not columns:
            return State(add(self.store, ids))
        (store, table), ids = self._with_table(call), made(ids)
        table, columns = table.with_room(len(ids)).accepting(call, columns)
        return State(add(store, table.spare[: len(ids)].copy()), table.added(call, ids, columns))

    def without(self, call: Call, ids: Array | None, condition: Condition | None = None) -> "State[S]":
        """Without the rows that have one of the `ids` and satisfy the `condition`, where each is given."""
        if (table := self.table) is None:
            if condition is not None:
                raise no_attributes()
            return State(self.store.without(call, ids))
        keys = table.keys_of(ids)
        if condition is not None:
            keys = keys[Filter(marked(call.card, table, condition, None)).mask(keys)]
        return State(self.store.without(call, keys), table.without(keys)) if len(keys) else self

    def changed(self, call: Call, ids: Array, columns: dict[str, Column]) -> tuple["State[S]", Array]:
        """With other attributes for all rows of these ids, and booleans that say which ids are known."""
        (store, table), ids = self._with_table(call), to_host(ids)
        firsts = first_places(ids, ids)
        for name, column in columns.items():
            if (differs := column.codes != column.codes[firsts]).any():
                raise ValueError(
                    f"ids holds {ids[differs.argmax()]} more than once, with different values of {name!r}; all rows "
                    "of an id are set alike, and upsert() can give each its own"
                )
        keys = table.keys_of(ids)
        held = to_host(table.ids[keys])
        places = first_places(ids, held)
        table, columns = table.accepting(call, {name: column.at(places) for name, column in columns.items()})
        return State(store, table.changed(call, keys, columns)) if columns else self, np.isin(ids, held)

    def emptied(self, call: Call) -> "State[S]":
        return State(self.store.emptied(), self.table and self.table.emptied(call))

    def vectors(self, call: Call, ids: Array) -> tuple[Array, Array]:
        """As of the store."""
        if self.table is None:
            return self.store.vectors(call, ids)
        keys = self._first_keys(call, self.store, self.table, ids)
        return self.store.vectors(call, keys) if (keys >= 0).all() else (None, keys >= 0)

    def attributes(self, call: Call, ids: Array) -> tuple[dict[str, Array], Array]:
        """Each attribute's value for each id, and booleans that say which ids are known."""
        store, table = self._with_table(call)
        keys = self._first_keys(call, store, table, ids)
        placed = call.place(keys)
        return {name: column.at(placed).values() for name, column in table.columns.items()}, keys >= 0

    def keys_for_tuning(self, call: Call, ids: Array) -> Array:
        """A key for each id that is the same where the ids are, so that tuning can tell whether they name rows."""
        assert self.table is not None
        keys = self._first_keys(call, self.store, self.table, ids)
        if (keys < 0).any():
            raise ValueError("x and ids must hold the rows that the index holds, under the same ids")
        return call.place(keys)

    def _with_table(self, call: Call) -> tuple[S, Table]:
        if self.table is not None:
            return self.store, self.table
        return self.store.renumbered(call), Table.of_rows(call, self.store.ids(), {})

    @staticmethod
    def _first_keys(call: Call, store: Store, table: Table, ids: Array) -> Array:
        """On the host: the key of each id's first row in the store, or -1."""
        keys = table.keys_of(ids)
        held = to_host(table.ids[keys])
        if len(np.unique(held)) < len(held):  # only then does their order matter
            in_order = call.place(store.ids())
            keys = in_order[is_among(in_order, keys)]
            held = to_host(table.ids[keys])
        return np.append(to_host(keys), -1)[first_places(held, to_host(ids))]
