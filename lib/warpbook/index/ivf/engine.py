"""What an IVF index asks of a device. `cpu.py` and `gpu.py` each have a class that does it."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from warpbook.index.codecs.codec import Codec
from warpbook.index.ivf.lists import Batch, Lists, Pool
from warpbook.index.ivf.quantizer import Quantizer
from warpbook.runtime.arrays import Array
from warpbook.search.filters import Filter
from warpbook.search.ranges import RangeCollector
from warpbook.search.vectors import Found


class View(NamedTuple):
    """The rows as one search sees them."""

    quantizer: Quantizer
    lists: Lists
    nprobe: int  # at most the number of lists that are not closed
    hidden: Array | None  # booleans by slot: rows that are dead, or that no query may have
    closed: Array | None = None  # booleans by list: those in which a filter leaves nothing
    filter: Filter = Filter()  # what differs from query to query

    def truest(self, queries: Array) -> tuple[Codec, Pool, Array]:
        """The codec and pool that hold the rows most exactly, and the queries in their space."""
        if self.quantizer.kept_codec is not None and self.lists.kept is not None:
            return self.quantizer.kept_codec, self.lists.kept, queries
        return self.quantizer.codec, self.lists.codes, self.quantizer.rotated(queries)


class Engine(Protocol):
    """Queries are C-contiguous float32 on the device. One that is not finite raises NotFiniteError.

    `out` is a pair of C-contiguous (queries, k) arrays for distances and ids, and `budget` bytes of scratch.
    """

    def empty_pool(self, dim: int, code_size: int, *, scalars: bool, tails: bool = False) -> Pool:
        """In the layout that this device reads best."""

    def unit_rows(self, x: Array) -> Array:
        """A row of zeros stays as it is."""

    def append(self, lists: Lists, batch: Batch) -> Lists:
        """Puts each row at the end of its list. The pool must have room."""

    def hide(self, lists: Lists, shared: Filter) -> tuple[Array, Array]:
        """Booleans by slot for the rows that are dead or not permitted. Then, on the host, each list's other rows."""

    def locate(self, lists: Lists, ids: Array) -> tuple[Array, Array]:
        """The first slot of each id, or 0, and booleans that say which ids are there."""

    def decode(self, codec: Codec, pool: Pool, lists: Lists, slots: Array) -> Array:
        """The float32 rows in these int64 slots."""

    def nearest(self, view: View, queries: Array, shortlist: int, out: Found, budget: int) -> None:
        """The best rows of the probed lists. A `shortlist` of that many is measured again from the kept vectors."""

    def nearest_allowed(self, view: View, queries: Array, out: Found) -> None:
        """The best rows of all lists, where each query has a small `allow` set of its own."""

    def within(
        self, view: View, queries: Array, limit: float, hits: RangeCollector, budget: int
    ) -> Iterator[tuple[Array, Array, Array]]:
        """The query numbers, distances and ids of probed rows at `limit` or nearer, for which `hits` has made room."""
