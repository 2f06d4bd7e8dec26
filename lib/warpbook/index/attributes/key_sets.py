"""Turns `where=`, `allow=` and `deny=` into sets of keys, which a store takes as it would sets of ids."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np

from warpbook.index.attributes import matching
from warpbook.index.attributes.conditions import Where
from warpbook.index.attributes.table import Table
from warpbook.runtime.arrays import Array, array_module, to_host
from warpbook.runtime.devices import Card
from warpbook.runtime.memory import scratch_budget
from warpbook.search.filters import Filter, IdSet, Listed, OwnSets, numbered

SMALL_BYTES = 32 << 20  # are taken without asking what the card has free, which is slow
LISTED, MARKED = -1, -2  # the groups that hold many sets. Any other is known by the number of its one set.
COMMON = 16  # queries. Marks that so many share are worth a search of their own.


def filters_by_key(
    card: Card | None, table: Table, filter: Filter, where: Where | None, queries: int, joins: bool, memory: int | None
) -> Iterator[tuple[Array, Filter]]:
    """The ascending numbers of some queries, with their filter.

    Those that each have few keys come together. So do those that each have many, if the store `joins` them.
    """
    (conditions, choices), allow, deny = where or ([None], None), filter.allow, filter.deny
    if isinstance(deny, tuple):
        deny = OwnSets.among(_keys_of_each(card, table, (own := OwnSets.of(deny)).distinct), own.places)
    elif deny is not None:
        deny = matching.marked(card, table, None, deny)
    if isinstance(allow, tuple):
        own_conditions = conditions * queries if choices is None else map(conditions.__getitem__, choices)
        wanted, choices = numbered(zip(own_conditions, allow, strict=True))
    else:
        wanted = list(zip(conditions, repeat(allow)))
    if len(wanted) < 2 or choices is None:
        is_open = not wanted or wanted[0] == (None, None)
        yield np.arange(queries), Filter(None if is_open else matching.marked(card, table, *wanted[0]), deny)
        return

    is_rare = (np.bincount(choices, minlength=len(wanted)) < COMMON) & (joins and card is not None)
    each = matching.bytes_for_each(table)
    is_small = memory is None and len(wanted) * each <= SMALL_BYTES
    step = len(wanted) if is_small else max(1, scratch_budget(card, memory) // 2 // each)
    for first in range(0, len(wanted), step):
        part = wanted[first : first + step]
        sets: list[Any] = (
            matching.sets_of_each(card, table, part) if where else _keys_of_each(card, table, [x[1] for x in part])
        )
        numbers = np.arange(first, first + len(part))
        is_listed = np.fromiter(map(isinstance, sets, repeat(Listed)), bool, len(part))
        groups = np.where(is_listed, LISTED, np.where(is_rare[numbers], MARKED, numbers))
        if (None, None) in part:
            place = part.index((None, None))
            sets[place], groups[place] = None, numbers[place]
        for group in dict.fromkeys(groups.tolist()):
            chosen, places = np.flatnonzero(groups == group), np.full(len(wanted), -1)
            places[first + chosen] = np.arange(len(chosen))
            members, own_sets = np.flatnonzero((places := places[choices]) >= 0), [sets[n] for n in chosen.tolist()]
            own_deny = deny if len(members) == queries else Filter(deny=deny).of(members.tolist()).deny
            is_shared = len(chosen) == 1 and group != LISTED
            yield members, Filter(own_sets[0] if is_shared else OwnSets.among(own_sets, places[members]), own_deny)
        del sets, own_sets  # the next ones take their place


def _keys_of_each(card: Card | None, table: Table, sets: list[IdSet]) -> list[IdSet]:
    """Of the rows that have these ids. Small sets are looked up, so that thousands cost no more than their size."""
    most = matching.most_listed(table)
    found = iter(_looked_up(table, [ids for ids in sets if len(ids) <= most]))
    return [next(found) if len(ids) <= most else matching.marked(card, table, None, ids) for ids in sets]


def _looked_up(table: Table, sets: list[IdSet]) -> list[Listed]:
    xp, sizes = array_module(table.ids), np.cumsum([0, *map(len, sets)])
    if not sizes[-1]:
        return Listed.parts_of(table.ids, sizes[1:], sizes[1:])
    (ascending, order), ids = table.by_id, xp.asarray(np.concatenate([each.ids for each in sets]))
    starts, stops = (ascending.searchsorted(ids, side) for side in ("left", "right"))
    ends = (stops - starts).cumsum()
    bounds = np.append(0, to_host(ends))[sizes]
    places = xp.arange(int(bounds[-1]))
    keys = order[(stops - ends)[ends.searchsorted(places, "right")] + places]
    apart = xp.asarray(bounds[1:]).searchsorted(places, "right") * len(table.ids)
    return Listed.parts_of(xp.sort(keys + apart) - apart, bounds[:-1], np.diff(bounds))
