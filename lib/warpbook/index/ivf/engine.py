"""What an IVF index asks of a device. `cpu.py` and `gpu.py` each have a class that does it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from warpbook.index.ivf.lists import Batch, Lists, StoredVectors, beside
from warpbook.index.ivf.quantizer import Design, Quantizer
from warpbook.index.stopping import Rule
from warpbook.runtime.arrays import Array
from warpbook.search.filters import Filter
from warpbook.search.ranges import RangeCollector
from warpbook.search.vectors import Found


class SearchView(NamedTuple):
    """The rows as one search sees them."""

    quantizer: Quantizer
    lists: Lists
    nprobe: int
    hidden: Array | None  # booleans by slot: rows that are dead, or that no query may have
    permitted: int  # rows that are not hidden
    filter: Filter = Filter()  # what differs from query to query
    of_full_rows: bool = False  # whether it searches those, and not the codes
    gives_slots: bool = False  # in place of ids

    @property
    def vectors(self) -> StoredVectors:
        return StoredVectors(
            self.quantizer.codecs[-self.of_full_rows], self.lists.pools[-self.of_full_rows], self.lists
        )

    @property
    def most_exact(self) -> "SearchView":
        return self._replace(of_full_rows=len(self.quantizer.codecs) > 1)

    def turned(self, queries: Array) -> Array:
        """Into the space of its vectors. Full rows are not rotated."""
        return queries if self.of_full_rows else self.quantizer.rotated(queries)


class Engine(Protocol):
    """Queries are C-contiguous float32 on the device. One that is not finite raises NotFiniteError.

    `out` is a pair of C-contiguous (queries, k) arrays for distances and ids, and `budget` bytes of scratch.
    Only `decode` and `rescore` take vectors that lie on the host.
    """

    xp: Any

    def compile_ahead(self, design: Design, id_storage: str) -> None:
        """Starts on the kernels that training, adding and a large search are likely to need."""

    def unit_rows(self, x: Array) -> Array:
        """A row of zeros stays as it is."""

    def append(self, lists: Lists, batch: Batch) -> Lists:
        """Puts each row at the end of its list. The pool must have room."""

    def hide(self, lists: Lists, shared: Filter) -> tuple[Array, int]:
        """Booleans by slot for the rows that are dead or not permitted, and how many others there are."""

    def locate(self, lists: Lists, ids: Array) -> tuple[Array, Array]:
        """The first slot of each id, or 0, and booleans that say which ids are there."""

    def decode(self, vectors: StoredVectors, slots: Array) -> Array:
        """The float32 rows in these int64 slots."""

    def probed_lists(self, view: SearchView, queries: Array, budget: int) -> Array:
        """(queries, nprobe), in no order."""

    def levels(self, view: SearchView, queries: Array, budget: int) -> Array:
        """On the host, as `stopping.levels_of` gives them."""

    def nearest(
        self,
        view: SearchView,
        queries: Array,
        out: Found,
        budget: int,
        rule: Rule | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Array | None:
        """The best rows of the probed lists, which with a `rule` are only its first round's.

        If it leaves some queries' second round to the caller, it returns their probes on the host, and 0 for others.
        Only a GPU is given `meanwhile`, which it calls before it waits to learn that.
        """

    def rescore(
        self, view: SearchView, queries: Array, listed: Found, out: Found, budget: int, misses: float = 0
    ) -> Array | None:
        """The best rows among each query's `listed` slots, or one row of them for all. -1 is none.

        Only with `misses` does it read their distances by the codes, and give `shortlists.growths` on the device.
        """

    def nearest_allowed(self, view: SearchView, queries: Array, out: Found) -> None:
        """The best rows of all lists, where each query has a small `allow` set of its own."""

    def within(
        self, view: SearchView, queries: Array, limit: float, hits: RangeCollector, budget: int
    ) -> Iterator[tuple[Array, Array, Array]]:
        """The query numbers, distances and ids of probed rows at `limit` or nearer, for which `hits` has made room."""


class RowSource:
    """Stored vectors by address, as a `Source` for `nearest_among`."""

    dtype = np.dtype(np.float32)

    def __init__(self, engine: Engine, vectors: StoredVectors) -> None:
        self._engine, self._vectors = engine, vectors
        self.shape = len(vectors.lists.ids), vectors.codec.dim

    def __getitem__(self, addresses: Array) -> Array:
        lists = self._vectors.lists
        return self._engine.decode(self._vectors, lists.slots_at(beside(addresses, lists.owners)))
