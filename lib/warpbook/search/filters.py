"""`IdSet`, and what `allow=` and `deny=` mean to every search."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from warpbook.runtime.arrays import Array, ArrayLike, address, array_module, as_array, gpu_of, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.compiler import SHARED_HEADERS
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import launch
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import upload
from warpbook.runtime.structs import Pointer, Struct, i64

SHORTEST_MASK = 16  # a mask that was made before the last add is shorter than the rows
DENY = Path(__file__).parent / "kernels" / "deny.cu"


def as_ids(value: ArrayLike, name: str) -> Array:
    """A 1-D int64 array, where `value` lies. uint64 keeps its bits. -1, which marks a missing result, is refused."""
    if isinstance(value, set | frozenset):
        value = list(value)
    ids = as_array(value, name) if not _beyond_int64(value) else np.array([int(id) % 2**64 for id in value], np.uint64)
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"{name} holds {ids.dtype}; ids must be integers")
    if ids.ndim != 1:
        raise ValueError(f"{name} has shape {ids.shape}; it must be 1-D")
    ids = ids.astype(np.int64, copy=False)
    if (ids == -1).any():
        raise ValueError(f"{name} holds -1 (2**64 - 1 as uint64), which marks a missing result; any other id will do")
    return ids


def _beyond_int64(value: ArrayLike) -> bool:
    """NumPy would make floats of a list that has both small integers and ones from 2**63 on."""
    if not (isinstance(value, list | tuple) and value and all(isinstance(id, int | np.integer) for id in value)):
        return False
    return bool(min(value) >= -(2**63) and 2**63 <= max(value) < 2**64)


class IdSet:
    """A set of ids for `allow=` or `deny=`, sorted and copied to the GPU once for any number of searches.

    `ids` is a 1-D array, list or set of integers: any int64 but -1, or uint64, which is taken as the same bits.
    Repeats count once. The set cannot be changed.

    >>> shop = wb.IdSet([7, 3, 7])
    >>> len(shop), 3 in shop, shop.ids.tolist()
    (2, True, [3, 7])
    >>> wb.knn([[0.0]], np.arange(10.0)[:, None], 2, allow=shop)[1].tolist()
    [[3, 7]]
    """

    _span: tuple[int, int] | None = None  # as in cuda/filter.cuh, of a set that serves one call on one GPU

    def __init__(self, ids: ArrayLike) -> None:
        self._hold(ids, "ids")

    def _hold(self, value: ArrayLike, name: str) -> "IdSet":
        gpu = gpu_of(value)
        with Call("cpu" if gpu is None else None, value):
            ids = as_ids(value, name)
            ids = array_module(ids).sort(ids)
            ids = array_module(ids).concatenate([ids[:1], ids[1:][ids[1:] != ids[:-1]]])
            if gpu is not None:
                cp.cuda.get_current_stream().synchronize()  # a search may come on another stream
        self._count, self._copies = len(ids), {gpu: ids}
        return self

    @property
    def ids(self) -> Array:
        """The ids in ascending order, as a read-only NumPy array of int64."""
        ids = ids_on(self, None).view()
        ids.flags.writeable = False
        return ids

    def __len__(self) -> int:
        return self._count

    def __contains__(self, id: int) -> bool:
        fits = isinstance(id, int | np.integer) and -(2**63) <= id < 2**64
        return bool(fits and _holds(self, np.array([int(id) % 2**64], np.uint64).view(np.int64))[0])

    def __repr__(self) -> str:
        return f"<IdSet of {len(self):,} ids>"

    def __reduce__(self) -> tuple[Any, ...]:
        return IdSet, (self.ids,)


class Marked(IdSet):
    """The numbers of the `bits` that are set, lowest first in each byte, for one call on their device.

    They are listed and counted only if that is needed. Only those numbers may be looked up that have a bit.
    """

    def __init__(self, bits: Array, count: int | None = None) -> None:
        self.bits = bits
        if count is not None:
            self._count = count

    def booleans(self) -> Array:
        return array_module(self.bits).unpackbits(self.bits, bitorder="little").view(bool)

    @property
    def _span(self) -> tuple[int, int]:  # type: ignore[override]
        return self.bits.data.ptr, -1

    @cached_property
    def _copies(self) -> dict[int | None, Array]:  # type: ignore[override]
        return {gpu_of(self.bits): array_module(self.bits).flatnonzero(self.booleans())}

    @cached_property
    def _count(self) -> int:  # type: ignore[override]
        return int(array_module(self.bits).count_nonzero(self.booleans()))


class Listed(IdSet):
    """Ascending ids in part of an array, for one call on its device. It is quicker to make than a view."""

    def __init__(self, whole: Array, start: int, count: int = 0) -> None:
        self._whole, self._start, self._count = whole, start, count

    @classmethod
    def parts_of(cls, whole: Array, starts: Array, counts: Array) -> list["Listed"]:
        """`counts` may lie on a GPU. It waits for them only when it has done what it can without them."""
        parts = list(map(cls, repeat(whole), starts.tolist()))
        addresses = (address(whole) + 8 * starts).tolist()
        for part, span in zip(parts, zip(addresses, counts.tolist(), strict=True), strict=True):
            part._span, part._count = span, span[1]
        return parts

    @cached_property
    def _copies(self) -> dict[int | None, Array]:  # type: ignore[override]
        return {gpu_of(self._whole): self._whole[self._start : self._start + self._count]}


class OwnSets(tuple[IdSet, ...]):
    """A set for each query. It knows which are the same, so that a search need not take a step of Python for each."""

    distinct: list[IdSet]  # some of which may be no query's
    places: Array  # each query's among those

    @classmethod
    def of(cls, sets: Iterable[IdSet]) -> "OwnSets":
        return sets if isinstance(sets, OwnSets) else cls.among(*numbered(sets))

    @classmethod
    def among(cls, distinct: list[IdSet], places: Array) -> "OwnSets":
        sets = cls(np.fromiter(distinct, object, len(distinct))[places].tolist())
        sets.distinct, sets.places = distinct, places
        return sets

    def some(self, queries: slice | Sequence[int]) -> "OwnSets":
        places = self.places[queries if isinstance(queries, slice) else np.asarray(queries, np.intp)]
        if len(places) < len(self.distinct):
            return self.of(map(self.distinct.__getitem__, places.tolist()))
        return self if isinstance(queries, slice) and len(places) == len(self) else self.among(self.distinct, places)

    @cached_property
    def sizes(self) -> Array:
        """Of each query's set."""
        return np.fromiter(map(attrgetter("_count"), self.distinct), np.int64, len(self.distinct))[self.places]


def ids_on(id_set: IdSet, gpu: int | None) -> Array:
    """The ascending ids, on the host or on the current GPU, which has that number."""
    if gpu is None and None not in id_set._copies:
        id_set._copies[None] = to_host(next(iter(id_set._copies.values())))
    elif gpu is not None:
        spans_on([id_set], gpu)
    return id_set._copies[gpu]


def spans_on(sets: Sequence[IdSet], gpu: int) -> list[tuple[int, int]]:
    """The address and count of each set on the current GPU. They go in one copy, since there may be thousands."""
    if all(spans := list(map(attrgetter("_span"), sets))):
        return spans
    if missing := list(dict.fromkeys([id_set for id_set in sets if gpu not in id_set._copies])):
        joined, start = cp.asarray(np.concatenate([ids_on(id_set, None) for id_set in missing])), 0
        cp.cuda.get_current_stream().synchronize()
        for id_set in missing:
            id_set._copies.setdefault(gpu, joined[start : start + len(id_set)])
            start += len(id_set)
    return [id_set._span or (id_set._copies[gpu].data.ptr, id_set._count) for id_set in sets]


def sorted_id_set(ids: Array) -> IdSet:
    """It keeps this NumPy array of int64, whose ids ascend and do not repeat."""
    id_set = IdSet.__new__(IdSet)
    id_set._count, id_set._copies = len(ids), {None: ids}
    return id_set


def is_among(ids: Array, ascending: Array) -> Array:
    """Which of the `ids` are among the others, which may lie on the host."""
    xp = array_module(ids)
    if len(ascending) < 2:
        return ids == ascending[0] if len(ascending) else xp.zeros(ids.shape, bool)
    ascending = xp.asarray(ascending)
    return ascending[xp.searchsorted(ascending[:-1], ids)] == ids


def _holds(id_set: IdSet, ids: Array) -> Array:
    if isinstance(id_set, Marked):  # a slot that holds no row may have any id
        return id_set.booleans().take(ids, mode="clip") if gpu_of(ids) is None else id_set.booleans().take(ids)
    return is_among(ids, ids_on(id_set, gpu_of(ids)))


Sets: TypeAlias = IdSet | tuple[IdSet, ...] | None  # one for all queries, one for each, or none


class DeviceFilter(Struct, source=SHARED_HEADERS / "filter.cuh", name="Filter"):
    allow: Pointer
    deny: Pointer
    allow_step: i64
    deny_step: i64
    marks: Pointer


class Denial(Struct, source=DENY):
    filter: DeviceFilter
    ids: Pointer
    queries: Pointer
    rows: Pointer
    count: i64
    width: i64


@dataclass(frozen=True)
class Filter:
    """A query may have the ids that are in `allow`, if there is one, and not in `deny`. False if it has neither."""

    allow: Sets = None
    deny: Sets = None

    def __bool__(self) -> bool:
        return self.allow is not None or self.deny is not None

    @property
    def shared(self) -> "Filter":
        """The part that holds for every query."""
        own_allow, own_deny = isinstance(self.allow, tuple), isinstance(self.deny, tuple)
        if not (own_allow or own_deny):
            return self
        return Filter(None if own_allow else self.allow, None if own_deny else self.deny)

    @property
    def per_query(self) -> "Filter":
        """The rest."""
        own_allow, own_deny = isinstance(self.allow, tuple), isinstance(self.deny, tuple)
        if not (own_allow or own_deny):
            return UNFILTERED
        return Filter(self.allow if own_allow else None, self.deny if own_deny else None)

    def of(self, queries: int | slice | Sequence[int]) -> "Filter":
        """For some of the queries. That of a single one is all `shared`."""

        def pick(sets: Sets) -> Sets:
            if not isinstance(sets, tuple):
                return sets
            return sets[queries] if isinstance(queries, int | np.integer) else OwnSets.of(sets).some(queries)

        return Filter(pick(self.allow), pick(self.deny))

    def groups(self, queries: int) -> Iterator[tuple[list[int], "Filter"]]:
        """The numbers of the queries that have the same sets, with the `shared` filter that those make."""
        numbers: dict[Filter, list[int]] = {}
        for query in range(queries):
            numbers.setdefault(self.of(query), []).append(query)
        return ((members, shared) for shared, members in numbers.items())

    def mask(self, ids: Array) -> Array:
        """Which of these int64 ids the `shared` part permits, as booleans on their device."""
        mask = _holds(self.allow, ids) if isinstance(self.allow, IdSet) else array_module(ids).ones(ids.shape, bool)
        return mask & ~_holds(self.deny, ids) if isinstance(self.deny, IdSet) else mask

    def on_card(self, gpu: int) -> DeviceFilter:
        """For `permits` in cuda/filter.cuh, on the current GPU. This filter must outlive the launch."""
        allow_step, deny_step = isinstance(self.allow, tuple), isinstance(self.deny, tuple)
        marks = self.allow.bits if isinstance(self.allow, Marked) else None
        allow, deny = _table(self.allow if marks is None else None, gpu), _table(self.deny, gpu)
        return DeviceFilter(allow=allow, deny=deny, allow_step=allow_step, deny_step=deny_step, marks=marks)


UNFILTERED = Filter()


def _table(sets: Sets, gpu: int) -> Array | None:
    """The address and count of each set."""
    if sets is None:
        return None
    if not isinstance(sets, tuple):
        return upload(np.array(spans_on([sets], gpu), np.int64))
    own = OwnSets.of(sets)
    spans = np.fromiter(chain.from_iterable(spans_on(own.distinct, gpu)), np.int64).reshape(-1, 2)
    return upload(spans.take(own.places, axis=0))


def numbered(items: Iterable[Any]) -> tuple[list[Any], Array]:
    """The different items in the order in which they first come, and the place of each item among those."""
    listed = list(items)
    places = {item: place for place, item in enumerate(dict.fromkeys(listed))}
    return list(places), np.fromiter(map(places.__getitem__, listed), np.int64, len(listed))


def as_filter(allow: Any, deny: Any, queries: int, rows: int) -> Filter:
    """Each is None, an array of ids, an IdSet, or a list with an IdSet for each query."""
    if allow is None and deny is None:
        return UNFILTERED
    return Filter(_as_sets(allow, "allow", queries, rows), _as_sets(deny, "deny", queries, rows))


def _as_sets(value: Any, name: str, queries: int, rows: int) -> Sets:
    if value is None or isinstance(value, IdSet):
        return value
    if not (isinstance(value, list | tuple) and any(isinstance(item, IdSet) for item in value)):
        id_set = IdSet.__new__(IdSet)._hold(value, name)
        if _may_be_mask(value, id_set, rows):
            raise ValueError(
                f"{name} holds a 0 or 1 for each row, so it could be a mask or ids. Pass the ids that the mask marks, "
                "such as np.flatnonzero(mask), or IdSet(ids) if the ids 0 and 1 are meant"
            )
        return id_set
    for item in value:
        if not isinstance(item, IdSet):
            raise TypeError(f"{name} holds both IdSets and a {type(item).__name__}; each query's must be an IdSet")
    if len(value) != queries:
        raise ValueError(f"{name} has {len(value)} IdSets; it must have {queries}, one for each query")
    return OwnSets.of(value)


def _may_be_mask(value: Any, id_set: IdSet, rows: int) -> bool:
    """Whether integers are all 0 or 1, and many or enough to cover the rows. [0, 1] are ids, unless they are bytes."""
    if not (rows and len(id_set) in (1, 2) and set(id_set.ids.tolist()) <= {0, 1}) or isinstance(
        value, set | frozenset
    ):
        return False
    given = as_array(value, "ids")
    return len(given) >= min(rows, SHORTEST_MASK) and (len(given) > 2 or given.itemsize == 1)


@dataclass(frozen=True)
class RowFilter:
    """A filter as an exact search takes it. Its arrays have an entry for each row, and lie on the search's device."""

    filter: Filter = Filter()
    ids: Array | None = None  # int64; without them, a row's id is its number
    live: Array | None = None  # booleans; no query may have a row that is not

    def __bool__(self) -> bool:
        return bool(self.filter) or self.live is not None

    def mask(self, rows: slice, xp: Any) -> Array | None:
        """Which of a span of rows the `shared` part permits, or None for all."""
        live = None if self.live is None else self.live[rows]
        if not self.filter.shared:
            return live
        mask = self.filter.mask(xp.arange(rows.start, rows.stop) if self.ids is None else self.ids[rows])
        return mask if live is None else mask & live

    def drop_denied(self, card: Card, rows: Array, queries: Array | None = None) -> None:
        """Writes -1 over the `rows` that a query may not have. They lie in a row for each, or flat beside `queries`."""
        if rows.size:
            sets, width = self.filter.on_card(card.index), rows.shape[-1]
            denial = Denial(filter=sets, ids=self.ids, queries=queries, rows=rows, count=rows.size, width=width)
            launch(card, DENY, "drop_denied", rows.size, denial)


def as_row_filter(call: Call, allow: Any, deny: Any, queries: int, rows: int) -> RowFilter:
    """Where ids are row numbers, so that a boolean mask serves too."""
    given, live = {"allow": allow, "deny": deny}, None
    for name, value in given.items():
        if hasattr(value, "dtype") or (isinstance(value, list) and value and isinstance(value[0], bool | np.bool_)):
            if (mask := as_array(value, name)).dtype != bool:
                continue
            if mask.shape != (rows,):
                raise ValueError(f"{name} is a mask of shape {mask.shape}; it must be ({rows},), an entry for each row")
            mask = call.place(mask) if name == "allow" else ~call.place(mask)
            given[name], live = None, mask if live is None else live & mask
    return RowFilter(as_filter(given["allow"], given["deny"], queries, rows), live=live)
