"""The ids and attributes of an index's rows.

Rows that share an id may differ in their attributes, while a search can filter only by id. So once an index has
attributes, its store knows each row by a *key* of its own, which is the row's place in this table.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from warpbook.index.attributes.columns import MISSING, Column, Kind, Words, in_one_kind
from warpbook.index.files.contents import Contents, FlatContents, Run
from warpbook.runtime.arrays import Array, array_module, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.search.filters import is_among

GROWTH = 1.25  # so that adding a row seldom copies the table
SPARE_WORDS = 1024  # beyond two for each key, the strings that no row has any longer are dropped


@dataclass(frozen=True, eq=False)
class Table:
    """One state, on the index's device. Like a store, the next one writes only where this one has no row."""

    ids: Array  # by key, and -1 where there is no row. The last always is, so that the missing key -1 gives the id -1.
    columns: dict[str, Column] = field(default_factory=dict)
    # Keys that no earlier state which shares these arrays has used. A removed row's key is spare only after a copy.
    spare: Array = field(default_factory=lambda: np.empty(0, np.int64))
    # Of a table on a GPU, for results that arrive on the host. It may keep a removed row's, so states share it.
    host_ids: Array | None = None

    @classmethod
    def of_rows(cls, call: Call, ids: Array, columns: dict[str, Column]) -> Self:
        """Under the keys 0, 1, 2…"""
        placed = {name: replace(old, codes=call.place(np.append(old.codes, MISSING))) for name, old in columns.items()}
        ids = np.append(to_host(ids), -1)
        return cls(call.place(ids), placed, host_ids=ids if call.card else None)

    @staticmethod
    def bytes_for(rows: int, columns: dict[str, Column]) -> int:
        return 8 * (rows + 1) * (1 + len(columns))

    @property
    def nbytes(self) -> int:
        return self.bytes_for(len(self.ids) - 1, self.columns)

    def ids_of(self, keys: Array) -> Array:
        """Of rows that a search has found, on the device of their `keys`."""
        return (self.ids if self.host_ids is None or is_cupy(keys) else self.host_ids).take(keys)

    @cached_property
    def by_id(self) -> tuple[Array, Array]:
        """The ids in ascending order, and their keys."""
        ids = self.ids.copy()  # since an add may be filling spare keys
        keys = array_module(ids).argsort(ids)
        ids = ids[keys]
        to_host(ids[:1])  # which waits, since a search may come on another stream
        return ids, keys

    def keys_of(self, ids: Array | None) -> Array:
        """Those of all rows that have one of these ids, or of every row."""
        found = self.ids != -1
        if ids is not None:
            found &= is_among(self.ids, array_module(ids).sort(ids))
        return array_module(found).flatnonzero(found)

    def emptied(self, call: Call) -> Self:
        """The attributes stay known, so that a search may go on naming them."""
        none = np.empty(0, np.int64)
        return self.of_rows(call, none, {name: Column(old.kind, none) for name, old in self.columns.items()})

    def without(self, keys: Array) -> Self:
        ids = self.ids.copy()
        ids[keys] = -1
        return replace(self, ids=ids)

    def accepting(self, call: Call, given: dict[str, Column]) -> tuple[Self, dict[str, Column]]:
        """This table with a column of the right kind for each of those `given`, and those in its codes."""
        columns, coded = dict(self.columns), {}
        for name, new in given.items():
            old = columns.get(name) or Column(new.kind, array_module(self.ids).full(len(self.ids), MISSING, np.int64))
            if len(old.words.by_code) > 2 * len(self.ids) + SPARE_WORDS:
                old = old.in_words(Words())
            old, coded[name] = in_one_kind(name, old, new)
            columns[name] = replace(old, codes=call.place(old.codes))
        return replace(self, columns=columns), coded

    def with_room(self, rows: int) -> Self:
        """With at least so many spare keys."""
        if rows <= len(self.spare):
            return self
        xp, used = array_module(self.ids), self.ids != -1
        used[xp.asarray(self.spare)] = False  # an add that was interrupted may have filled some
        count = int(used.sum())
        size = max(len(self.ids), int((count + rows) * (GROWTH if count else 1)) + 1)

        def copied(old: Array, blank: int) -> Array:
            new = xp.full(size, blank, np.int64)
            new[: len(old)] = xp.where(used, old, blank)
            return new

        columns = {name: replace(old, codes=copied(old.codes, MISSING)) for name, old in self.columns.items()}
        ids = copied(self.ids, -1)
        return type(self)(ids, columns, to_host(xp.flatnonzero(ids[:-1] == -1)), None if xp is np else to_host(ids))

    def added(self, call: Call, ids: Array, coded: dict[str, Column]) -> Self:
        """With rows under the first spare keys. `coded` comes from `accepting`."""
        keys = call.place(self.spare[: len(ids)])
        for name, column in self.columns.items():
            column.codes[keys] = call.place(coded[name].codes) if name in coded else MISSING
        self.ids[keys] = call.place(ids)
        if self.host_ids is not None:
            self.host_ids[self.spare[: len(ids)]] = to_host(ids)
        return replace(self, spare=self.spare[len(ids) :])

    def changed(self, call: Call, keys: Array, coded: dict[str, Column]) -> Self:
        """With other values for some attributes of these rows. `coded` comes from `accepting`."""
        columns = dict(self.columns)
        for name, new in coded.items():
            columns[name] = replace(columns[name], codes=columns[name].codes.copy())
            columns[name].codes[keys] = call.place(new.codes)
        return replace(self, columns=columns)

    def saved(self, contents: Contents, keys: Array) -> Contents:
        """A store's `contents`, whose rows have these `keys` in turn, with their ids and attributes."""
        ids, described, sections = to_host(self.ids), [], dict(contents.sections)
        for number, (name, column) in enumerate(self.columns.items()):
            own = column.at(keys).in_words(Words())  # which leaves out the strings of removed rows
            described.append({"name": name, **own.kind._asdict()})
            sections[f"attribute {number}"] = [own.codes, np.frombuffer(json.dumps(own.words.by_code).encode(), "u1")]
        named = replace(contents, settings={**contents.settings, "attributes": described}, sections=sections)
        if isinstance(named, FlatContents):
            return replace(named, ids=ids[named.ids])
        plain = named.runs
        return replace(named, runs=lambda: (run._replace(ids=ids[run.ids]) for run in plain()))


def saved_columns(contents: Contents) -> dict[str, Column]:
    """What `Table.saved` put in, in the order of the rows."""
    columns = {}
    for number, described in enumerate(contents.settings.get("attributes", ())):
        codes, words = contents.sections[f"attribute {number}"]
        kind = Kind(described["dtype"], described["zoned"])
        columns[described["name"]] = Column(kind, np.array(codes, np.int64), Words(json.loads(words.tobytes())))
    return columns


def with_keys(contents: Contents, keys: Array, ids: Array) -> Contents:
    """`contents` with these keys in place of its ids. Once its runs have been read, those are in `ids`."""
    if isinstance(contents, FlatContents):
        ids[:] = contents.ids
        return replace(contents, ids=keys)
    plain = contents.runs

    def runs() -> Iterator[Run]:
        rows = slice(0, 0)
        for run in plain():
            rows = slice(rows.stop, rows.stop + len(run.ids))
            ids[rows] = run.ids
            yield run._replace(ids=keys[rows])

    return replace(contents, runs=runs)
