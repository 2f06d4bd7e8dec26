"""Turns `where=`, `allow=` and `deny=` into sets of keys, which a store takes as it would sets of ids."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from warpbook.index.attributes.columns import Column
from warpbook.index.attributes.conditions import Combination, Comparison, Condition, Where
from warpbook.index.attributes.matching import column_named, listed_codes, matches
from warpbook.index.attributes.table import Table
from warpbook.runtime.arrays import Array, array_module, to_host
from warpbook.search.filters import Filter, IdSet, numbered, sorted_id_set

MANY_SETS = 32  # to make so many, sorting a column once is quicker than reading it for each
SMALL_SHARE = 1 / 32  # of the rows. A larger set is found sooner by reading them all.
HELD_KEYS = 1 << 25  # in the sets of the queries that are searched together
SET_COST = 64  # what Python spends on a remembered set, in keys
REMEMBERED_KEYS = 1 << 18  # and two for each row


class Wanted(NamedTuple):
    """The rows that satisfy the `condition` and have one of the `ids`, where each is given."""

    condition: Condition | None
    ids: IdSet | None


def filters_by_key(table: Table, filter: Filter, where: Where | None, queries: int) -> Iterator[tuple[Array, Filter]]:
    """The ascending numbers of some queries, with their filter. Unless the sets are huge, that is all of them."""
    conditions, choices = where or ([None], None)
    if not isinstance(filter.allow, tuple):
        allowed = [Wanted(condition, filter.allow) for condition in conditions]
    else:
        own = conditions * queries if choices is None else map(conditions.__getitem__, choices)
        allowed, choices = numbered(map(Wanted, own, filter.allow))
    deny = filter.deny
    if isinstance(deny, tuple):
        denied, places = numbered(deny)
        made = [key_set(table, Wanted(None, ids), len(denied)) for ids in denied]
        deny = tuple(map(made.__getitem__, places.tolist()))
    elif deny is not None:
        deny = key_set(table, Wanted(None, deny))
    if len(allowed) < 2:
        allow = key_set(table, allowed[0]) if allowed and any(part is not None for part in allowed[0]) else None
        yield np.arange(queries), Filter(allow, deny)
        return
    chosen, sets, first, held = np.asarray(choices), [], 0, 0
    for number, wanted in enumerate(allowed):
        sets.append(key_set(table, wanted, len(allowed)))
        held += len(sets[-1])
        if held > HELD_KEYS or number == len(allowed) - 1:
            members = np.flatnonzero((chosen >= first) & (chosen <= number))
            own_deny = deny if len(members) == queries else Filter(deny=deny).of(members.tolist()).deny
            yield members, Filter(tuple(map(sets.__getitem__, (chosen[members] - first).tolist())), own_deny)
            sets, first, held = [], number + 1, 0


def key_set(table: Table, wanted: Wanted, among: int = 1) -> IdSet:
    """One `among` so many that are being made. It is remembered until the table changes, or too many are."""
    remembered: _Remembered = table.memo.get("sets") or table.memo.setdefault("sets", _Remembered())
    if (found := remembered.sets.get(wanted)) is None:
        keys = _few_keys(table, wanted) if among >= MANY_SETS else None
        if keys is None:
            keys = array_module(table.ids).flatnonzero(_satisfy(wanted, table.ids, table.columns))
        found = sorted_id_set(keys)
        remembered.add(wanted, found, 2 * len(table.ids) + REMEMBERED_KEYS)
    return found


class _Remembered:
    def __init__(self) -> None:
        self.sets: dict[Wanted, IdSet] = {}
        self.cost = 0

    def add(self, wanted: Wanted, keys: IdSet, most: int) -> None:
        values = sum(len(comparison.values) for comparison in _comparisons(wanted.condition))
        cost = len(keys) + len(wanted.ids or ()) + SET_COST * (1 + values)
        if self.cost + cost > most:
            self.sets, self.cost = {}, 0
        self.sets[wanted] = keys
        self.cost += cost


def _comparisons(condition: Condition | None) -> Iterator[Comparison]:
    if isinstance(condition, Combination):
        for part in condition.parts:
            yield from _comparisons(part)
    elif condition is not None:
        yield condition


def _satisfy(wanted: Wanted, ids: Array, columns: dict[str, Column], keys: Array | None = None) -> Array:
    ids = ids if keys is None else ids[keys]
    mask = ids != -1 if wanted.ids is None else Filter(wanted.ids).mask(ids)
    if wanted.condition is not None:
        mask &= matches(wanted.condition, columns, keys)
    return mask


def _few_keys(table: Table, wanted: Wanted) -> Array | None:
    """Where it lists some values or ids that few rows have, only those rows are looked at, on the host."""
    condition = wanted.condition
    parts = condition.parts if isinstance(condition, Combination) and condition.operator == "$and" else [condition]
    listing = next((part for part in parts if part is not None and part.operator == "$in"), None)
    if listing is not None and not isinstance(listing, Combination):
        name, codes = listing.name, listed_codes(listing, column_named(listing.name, table.columns))
    elif wanted.ids is not None:
        name, codes = "$id", wanted.ids.ids
    else:
        return None
    if len(codes) > SMALL_SHARE * len(table.ids):
        return None
    order, ascending = _sorted(table, name)
    starts, stops = ascending.searchsorted(codes), ascending.searchsorted(codes, "right")
    counts = stops - starts
    if (total := int(counts.sum())) > SMALL_SHARE * len(table.ids):
        return None
    keys = np.sort(order[np.repeat(stops - counts.cumsum(), counts) + np.arange(total)])
    named = {each.name: column_named(each.name, table.columns) for each in _comparisons(condition)}
    columns = {name: replace(column, codes=_on_host(table, name)) for name, column in named.items()}
    return keys[_satisfy(wanted, _on_host(table, "$id"), columns, keys)]


def _on_host(table: Table, name: str) -> Array:
    if (name, "host") not in table.memo:
        table.memo[name, "host"] = to_host(table.ids if name == "$id" else table.columns[name].codes)
    return table.memo[name, "host"]


def _sorted(table: Table, name: str) -> tuple[Array, Array]:
    """The keys in the order of a column's codes or of the ids, and those in that order. Both are on the host."""
    if (name, "sorted") not in table.memo:
        codes = (table.ids if name == "$id" else table.columns[name].codes).copy()  # an add may be filling spare keys
        order = array_module(codes).argsort(codes)
        table.memo[name, "sorted"] = to_host(order), to_host(codes[order])
    found: tuple[Array, Array] = table.memo[name, "sorted"]
    return found
