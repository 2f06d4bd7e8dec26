"""The inverted lists: one pool of small pages, on either device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from warpbook.runtime.arrays import Array, array_module, is_cupy, to_host
from warpbook.runtime.memory import require_host_memory

PAGE = 32  # rows: a warp reads one byte of each at once, and a list wastes at most 31
MAX_PAGES = 2**32 // PAGE - 1  # a search names rows in 32 bits
RUN_ROWS = 1 << 18  # handled at a time when the whole index is read or written

T = TypeVar("T")


class made_once(Generic[T]):
    """A cached property whose first value stays. With functools' a second thread would replace it, and so free
    arrays whose addresses the first is about to hand to a kernel."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self.make = make

    def __get__(self, instance: object, owner: type | None = None) -> T:
        value: T = vars(instance).setdefault(self.make.__name__, self.make(instance))
        return value


def beside(array: Array, other: Array) -> Array:
    """`array` on the device where `other` lies."""
    return array_module(other).asarray(array) if is_cupy(other) else to_host(array)


def finish(array: Array) -> None:
    """Waits for the work queued on `array`, after which any stream or thread may use or free it."""
    if is_cupy(array):
        array_module(array).cuda.get_current_stream().synchronize()


class Directory(NamedTuple):
    """A row's address is PAGE times its page's place in `pages`, plus its place in the page."""

    pages: Array  # int32: the pages in use, list after list
    first_page: Array  # int64 (nlist + 1,): where each list starts in `pages`


@dataclass(frozen=True)
class Lists:
    """One state of the lists.

    Appending makes a new state that shares this one's pool, and writes only where this one holds nothing. So an add
    that fails has nothing to undo, and a search never waits for one. A slot is PAGE * page + place in the page.
    """

    codes: Array  # uint8 (pages, code_size, PAGE)
    ids: Array  # (pages * PAGE,), which may lie on the host when the rest does not
    owners: Array  # int32 (pages, 2): a page's list, and its number within that list
    ledger: Array  # int64: each list's size, then each list's last page, then the number of pages in use
    count: int

    @classmethod
    def empty(cls, xp: Any, nlist: int, code_size: int, id_storage: str) -> Self:
        ids = np.empty(0, np.int64) if id_storage == "host" else xp.empty(0, id_storage)
        ledger = xp.zeros(2 * nlist + 1, np.int64)
        return cls(xp.empty((0, code_size, PAGE), np.uint8), ids, xp.empty((0, 2), np.int32), ledger, 0)

    @property
    def nlist(self) -> int:
        return len(self.ledger) // 2

    @property
    def sizes(self) -> Array:
        return self.ledger[: self.nlist]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.codes, self.ids, self.owners, self.ledger))

    def pages_for(self, rows: int) -> int:
        """Enough however the rows fall, so that the host need not ask the device."""
        return (rows + (PAGE - 1) * min(rows, self.nlist)) // PAGE

    def with_room(self, rows: int, *, spare: bool = False) -> Self:
        """The same lists with room for `rows` in all. With `spare` the pool grows geometrically if memory allows."""
        needed = self.pages_for(rows)
        if needed <= len(self.codes):
            return self
        if needed > MAX_PAGES:
            size = needed * PAGE * (self.codes.shape[1] + self.ids.itemsize)
            raise MemoryError(f"{rows:,} vectors need {size:,} bytes, and one index holds under {MAX_PAGES * PAGE:,}")
        generous = min(len(self.codes) * 3 // 2, MAX_PAGES)
        if spare and generous > needed:
            try:
                return self._in_pool_of(generous)
            except MemoryError:
                pass
        return self._in_pool_of(needed)

    def emptied(self) -> Self:
        """No rows, in a new pool as large as this one."""
        ledger = array_module(self.ledger).zeros_like(self.ledger)
        return replace(self, ledger=ledger, count=0)._in_pool_of(len(self.codes))

    def _in_pool_of(self, pages: int) -> Self:
        def moved(old: Array, per_page: int) -> Array:
            shape, used = (pages * per_page, *old.shape[1:]), self.pages_for(self.count) * per_page
            if not is_cupy(old):
                require_host_memory(shape, old.dtype, "the index")
            new = array_module(old).empty(shape, old.dtype)
            new[:used] = old[:used]
            return new

        return replace(self, codes=moved(self.codes, 1), ids=moved(self.ids, PAGE), owners=moved(self.owners, 1))

    @made_once
    def directory(self) -> Directory:
        """Made when first read, so that an add costs the same however large the index is."""
        xp = array_module(self.ledger)
        first_page = xp.zeros(self.nlist + 1, np.int64)
        first_page[1:] = ((self.sizes + (PAGE - 1)) // PAGE).cumsum()
        used = int(self.ledger[-1])
        pages = xp.empty(used, np.int32)
        pages[first_page[self.owners[:used, 0]] + self.owners[:used, 1]] = xp.arange(used, dtype=np.int32)
        finish(pages)
        return Directory(pages, first_page)

    def runs(self) -> Iterator[Array]:
        """The slots of all rows, in order, a few whole lists at a time."""
        xp, first_page = array_module(self.ledger), to_host(self.directory.first_page)
        marks = np.arange(0, first_page[-1], RUN_ROWS // PAGE)
        for start, stop in pairwise(np.unique([*first_page[first_page.searchsorted(marks)], first_page[-1]]).tolist()):
            pages, places = self.directory.pages[start:stop].astype(np.int64), xp.arange(PAGE)
            owners = self.owners[pages].astype(np.int64)
            left = self.sizes[owners[:, 0]] - owners[:, 1] * PAGE
            yield (pages[:, None] * PAGE + places)[places < left[:, None]]

    def runs_without(self, slots: Array) -> Iterator[Array]:
        kept = array_module(self.codes).ones(len(self.codes) * PAGE, bool)
        kept[beside(slots, kept)] = False
        return (rest for run in self.runs() if len(rest := run[kept[run]]))

    def each(self) -> Iterator[tuple[int, Array, Array]]:
        """Every non-empty list's number, codes and ids, on the host."""
        for run in self.runs():
            labels, codes, ids = (to_host(read(run)) for read in (self.labels_at, self.codes_at, self.ids_at))
            numbers, starts = np.unique(labels, return_index=True)
            yield from zip(numbers.tolist(), np.split(codes, starts[1:]), np.split(ids, starts[1:]), strict=True)

    def labels_at(self, slots: Array) -> Array:
        return self.owners[:, 0][slots // PAGE]

    def codes_at(self, slots: Array) -> Array:
        return array_module(slots).ascontiguousarray(self.codes[slots // PAGE, :, slots % PAGE])

    def ids_at(self, slots: Array) -> Array:
        return self.ids[beside(slots, self.ids)].astype(np.int64, copy=False)

    def find(self, wanted: Array) -> tuple[Array, Array]:
        """Every slot whose id is among `wanted`, in order, and those ids. All three are on the host."""
        slots, ids = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        wanted = beside(np.unique(wanted[wanted < 2**63].astype(np.int64)), self.ids)
        for run in self.runs() if len(wanted) else ():
            stored = self.ids_at(run)
            hits = wanted[wanted[:-1].searchsorted(stored)] == stored
            slots.append(to_host(run[beside(hits, run)]))
            ids.append(to_host(stored[hits]))
        return np.concatenate(slots), np.concatenate(ids)

    def first_slots(self, wanted: Array) -> Array:
        """The first slot of each of the ids `wanted`, on the host."""
        slots, ids = self.find(wanted)
        signed = wanted.astype(np.int64)
        if len(unknown := wanted[~np.isin(signed, ids) | (wanted >= 2**63)]):
            raise IndexError(f"ids holds {unknown[0]}, which is unknown; each id must be in the index")
        ids, first = np.unique(ids, return_index=True)
        return slots[first][ids.searchsorted(signed)]
