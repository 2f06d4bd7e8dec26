"""The inverted lists: one pool of small pages, on either device."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from warpbook.index.codecs import Codec
from warpbook.index.codecs.pool import PAGE, Pool
from warpbook.index.ivf.host_rows import HostRows
from warpbook.runtime.arrays import Array, array_module, is_cupy, to_host
from warpbook.runtime.kernels import ceil_div
from warpbook.runtime.memory import require_host_memory

MAX_PAGES = 2**32 // PAGE - 1  # a search names rows in 32 bits
RUN_BYTES = 64 << 20  # of rows, handled at a time when the whole index is read or written
GROWTH = 1.25  # of a pool that is full: few copies, and an index under churn stays near its first size
SMALL_POOL_BYTES = 16 << 20  # Up to there it doubles, while its lists are short and only gain rows.
SHORT_LIST = 2 * PAGE  # On average. Then more rows are surely coming.

T = TypeVar("T")


class made_once(Generic[T]):
    """A cached property whose first value stays. With functools' a second thread would replace it, and so free
    arrays whose addresses the first is about to hand to a kernel."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self.make = make

    def __get__(self, instance: object, owner: type | None = None) -> T:
        value: T = vars(instance).setdefault(self.make.__name__, self.make(instance))
        return value


def changed(state: T, **fields: object) -> T:
    """`dataclasses.replace` in a fraction of its time, which a small add would notice."""
    new, old = object.__new__(type(state)), vars(state)
    vars(new).update({name: old[name] for name in state.__dataclass_fields__}, **fields)  # type: ignore[attr-defined]
    return new


def beside(array: Array, other: Array) -> Array:
    """`array` on the device where `other` lies."""
    return array_module(other).asarray(array) if is_cupy(other) else to_host(array)


def finish(array: Array) -> None:
    """Waits for the work queued on `array`, after which any stream or thread may use or free it."""
    if is_cupy(array):
        array_module(array).cuda.get_current_stream().synchronize()


class Batch(NamedTuple):
    """Rows on their way into the lists, or out of them."""

    labels: Array  # int32
    codes: tuple[Array, ...]  # uint8 (rows, bytes), for each pool
    ids: Array  # int64, on either device, or for a GPU's engine a `Numbering`


class Directory(NamedTuple):
    """A row's *address* is PAGE times its page's place in `pages`, plus its place in the page."""

    pages: Array  # int32: the pages in use, list after list
    first_page: Array  # int64 (nlist + 1,): where each list starts in `pages`
    most_pages: Array  # on the host: entry n is what the n + 1 longest lists have together


@dataclass(frozen=True, eq=False)
class Lists:
    """One state of the lists.

    Appending makes a new state that shares this one's pool, and writes only where this one holds nothing. Removing
    makes one with other `dead` marks. So a change that fails has nothing to undo, and a search never waits for one.
    Within a list, later rows have higher slots.
    """

    pools: tuple[Pool, ...]  # the codes that are scanned, and with `refine` the full rows, in the same slots
    ids: Array  # by slot, which may lie on the host when the rest does not
    owners: Array  # int32 (pages, 2): a page's list, and its number within that list
    ledger: Array  # int64: each list's size, then each list's last page, then the number of pages in use
    stored: int = 0  # rows, which like the sizes includes the dead
    removed: int = 0
    dead: Array | None = None  # booleans by slot, if any row is
    reserved: int = 0  # rows for which room is never given back
    host_rows: HostRows | None = None  # if the full rows lie there, their pool holds only their numbers

    @classmethod
    def empty(cls, nlist: int, pools: tuple[Pool, ...], id_storage: str) -> Self:
        xp = array_module(pools[0].pages)
        ids = np.empty(0, np.int64) if id_storage == "host" else xp.empty(0, id_storage)
        return cls(pools, ids, xp.empty((0, 2), np.int32), xp.zeros(2 * nlist + 1, np.int64))

    @property
    def count(self) -> int:
        return self.stored - self.removed

    @property
    def nlist(self) -> int:
        return len(self.ledger) // 2

    @property
    def sizes(self) -> Array:
        return self.ledger[: self.nlist]

    @property
    def nbytes(self) -> int:
        arrays = self.owners, self.ledger, self.dead
        return len(self.ids) * self.row_bytes + sum(array.nbytes for array in arrays if array is not None)

    @property
    def row_bytes(self) -> int:
        return int(sum(pool.row_bytes for pool in self.pools) + self.ids.itemsize)

    def pages_for(self, rows: int) -> int:
        """Enough however the rows fall, so that the host need not ask the device."""
        return (rows + (PAGE - 1) * min(rows, self.nlist)) // PAGE

    def with_room(self, rows: int, *, spare: bool = False) -> Self:
        """The same lists with room to store `rows` in all. With `spare` the pool grows by GROWTH if memory allows."""
        if (needed := self.pages_for(rows)) > MAX_PAGES:
            size = needed * PAGE * self.row_bytes
            raise MemoryError(f"{rows:,} vectors need {size:,} bytes, and one index holds under {MAX_PAGES * PAGE:,}")
        if self.host_rows is not None:
            host_rows = self.host_rows.with_room(rows - self.stored, GROWTH if spare else 1)
            if host_rows is not self.host_rows:
                return replace(self, host_rows=host_rows).with_room(rows, spare=spare)
        if needed <= len(self.owners):
            return self
        generous = min(int(len(self.owners) * GROWTH), MAX_PAGES)
        if rows < SHORT_LIST * self.nlist and not self.removed:
            generous = max(generous, min(2 * len(self.owners), SMALL_POOL_BYTES // (PAGE * self.row_bytes)))
        if spare and generous > needed:
            with suppress(MemoryError):
                return self._in_pool_of(generous)
        return self._in_pool_of(needed)

    def trimmed(self) -> Self:
        """Without the room that `pages_for` set aside in vain, if that is worth a copy."""
        if self.reserved or not SHORT_LIST <= self.stored / self.nlist <= 64 * PAGE:  # beyond that it is under 1%
            return self
        with suppress(MemoryError):
            return self._in_pool_of(int(self.ledger[-1]))
        return self

    def emptied(self, rows: int = 0) -> Self:
        """No rows, in a new pool with room for that many, and for what was reserved."""
        ledger = array_module(self.ledger).zeros_like(self.ledger)
        empty = replace(self, ledger=ledger, stored=0, removed=0, dead=None)
        empty = replace(empty, host_rows=self.host_rows and self.host_rows.emptied())
        spare = min(len(self.owners), self.pages_for(int(rows * GROWTH)))
        return empty._in_pool_of(max(spare, self.pages_for(max(rows, self.reserved))))

    def _in_pool_of(self, pages: int) -> Self:
        used = min(self.pages_for(self.stored), len(self.owners), pages)

        def moved(old: Array | None, per_page: int, *, zeroed: bool = False) -> Array:
            if old is None:
                return None
            xp, shape = array_module(old), (pages * per_page, *old.shape[1:])
            if xp is np:
                require_host_memory(shape, old.dtype, "the index")
            new = xp.zeros(shape, old.dtype) if zeroed else xp.empty(shape, old.dtype)
            if xp is np:
                new[: used * per_page] = old[: used * per_page]
            elif used:  # in a fifth of the host's time
                new.data.copy_from_device_async(old.data, new.nbytes // pages * used, xp.cuda.get_current_stream())
            return new

        return changed(
            self,
            pools=tuple(changed(old, pages=moved(old.pages, 1), tails=moved(old.tails, PAGE)) for old in self.pools),
            ids=moved(self.ids, PAGE),
            owners=moved(self.owners, 1),
            dead=moved(self.dead, PAGE, zeroed=True),
        )

    @made_once
    def directory(self) -> Directory:
        """Made when first read, so that an add costs the same however large the index is."""
        xp, counts = array_module(self.ledger), (to_host(self.sizes) + (PAGE - 1)) // PAGE
        first_page, used = xp.asarray(np.append(0, counts.cumsum())), int(counts.sum())
        pages = xp.empty(used, np.int32)
        pages[first_page[self.owners[:used, 0]] + self.owners[:used, 1]] = xp.arange(used, dtype=np.int32)
        finish(pages)
        return Directory(pages, first_page, np.sort(counts)[::-1].cumsum())

    def live(self, pages: Array, hidden: Array | None) -> Array:
        """(pages, PAGE) booleans: which slots hold a row that is not `hidden`."""
        owners = self.owners[pages].astype(np.int64)
        left = self.sizes[owners[:, 0]] - owners[:, 1] * PAGE
        filled = array_module(pages).arange(PAGE) < left[:, None]
        return filled if hidden is None else filled & ~hidden.reshape(-1, PAGE)[pages]

    def slots(self, hidden: Array | None, part: slice = slice(None)) -> Array:
        """Those of the rows that are not `hidden`, in order, in this `part` of the directory."""
        pages = self.directory.pages[part].astype(np.int64)
        return (pages[:, None] * PAGE + array_module(pages).arange(PAGE))[self.live(pages, hidden)]

    def runs(self) -> Iterator[Array]:
        """The slots of all rows that are not dead, in order, a few whole lists at a time."""
        first_page = to_host(self.directory.first_page)
        beside_them = 64 + (self.host_rows.codes.shape[1] if self.host_rows else 0)  # 64 for indices
        marks = np.arange(0, first_page[-1], ceil_div(RUN_BYTES, PAGE * (self.row_bytes + beside_them)))
        for start, stop in pairwise(np.unique([*first_page[first_page.searchsorted(marks)], first_page[-1]]).tolist()):
            if len(run := self.slots(self.dead, slice(start, stop))):
                yield run

    def live_sizes(self) -> Array:
        """On the host."""
        sizes = to_host(self.sizes).copy()
        if self.dead is not None:
            sizes -= np.bincount(to_host(self.labels_at(self.dead.nonzero()[0])), minlength=self.nlist)
        return sizes

    def slots_at(self, addresses: Array) -> Array:
        return self.directory.pages[addresses // PAGE].astype(np.int64) * PAGE + addresses % PAGE

    def addresses_at(self, slots: Array) -> Array:
        owners = self.owners[slots // PAGE]
        return (self.directory.first_page[owners[..., 0]] + owners[..., 1]) * PAGE + slots % PAGE

    def labels_at(self, slots: Array) -> Array:
        return self.owners[:, 0][slots // PAGE]

    def ids_at(self, slots: Array) -> Array:
        return self.ids[beside(slots, self.ids)].astype(np.int64, copy=False)

    @made_once
    def by_id(self) -> tuple[Array, Array]:
        """The ids of all rows that are not dead, in ascending order, and their slots."""
        slots = self.slots(self.dead)
        ids = beside(self.ids_at(slots), slots)
        order = array_module(ids).argsort(ids, kind="stable")
        ids, slots = ids[order], slots[order].astype(np.uint32)
        finish(ids)
        return ids, slots


class StoredVectors(NamedTuple):
    """The rows of the lists, as one of their pools holds them."""

    codec: Codec
    pool: Pool
    lists: Lists

    @property
    def host_rows(self) -> HostRows | None:
        return None if self.pool is self.lists.pools[0] else self.lists.host_rows

    def numbers_at(self, slots: Array) -> Array:
        """Of rows on the host, and there."""
        return to_host(self.pool.pages.view(np.uint32).ravel()[slots])

    def codes_at(self, slots: Array) -> Array:
        """Wherever they lie."""
        return self.pool.rows_at(slots) if self.host_rows is None else self.host_rows[self.numbers_at(slots)]
