"""The kernels' structs, and the codecs and centres in the form that kernels read."""

import math
from pathlib import Path

import numpy as np

from warpbook.index.codecs.codec import Codec
from warpbook.index.codecs.product import Product
from warpbook.index.codecs.scalar import Int8
from warpbook.index.ivf import plan
from warpbook.index.ivf.lists import PAGE, Lists, Pool, finish
from warpbook.runtime.arrays import Array, is_cupy, to_host
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import ceil_div, launch, round_up
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import chunk_slices
from warpbook.runtime.structs import Pointer, Struct, f32, f64, i32, i64
from warpbook.search.filters import DeviceFilter

KERNELS = Path(__file__).parent / "kernels"
ROWS = KERNELS / "rows.cu"
NO_FILTER = DeviceFilter(allow=None, deny=None, allow_step=0, deny_step=0)
PIECE_BYTES = 16  # of scalar codes: the most that a thread loads at once
CACHED_VALUES = 1 << 15  # that the host widens at a time
SAMPLED_PAGES = 256  # whose first rows show how long residuals are
MOST_UNEVEN = 4  # the largest squared step over the mean. Beyond it, 8 bits would round a query's other values away.


class Slots(Struct, source=KERNELS / "index.cuh"):
    ids: Pointer
    owners: Pointer
    sizes: Pointer
    id_bytes: i64


class Codes(Struct, source=KERNELS / "index.cuh"):
    pool: Pointer
    tails: Pointer
    origins: Pointer
    table: Pointer
    second: Pointer
    page_bytes: i64
    dim: i32
    inner_product: i32


class Scan(Struct, source=KERNELS / "index.cuh"):
    codes: Codes
    slots: Slots
    directory: Pointer
    first_page: Pointer
    hidden: Pointer
    queries: Pointer
    probes: Pointer
    starts: Pointer
    bounds: Pointer
    count: i64
    nprobe: i64
    group: i64


class Visitors(Struct, source=KERNELS / "visits.cuh"):
    anchor: Pointer
    probe_bounds: Pointer
    packed: Pointer
    packed_terms: Pointer
    counts: Pointer
    turns: Pointer
    first_seats: Pointer
    sources: Pointer
    terms: Pointer
    tasks: Pointer
    totals: Pointer
    slabs: i32
    unit: f32


class Choice(Struct, source=KERNELS / "probes.cu"):
    centres: Pointer
    probes: Pointer
    probe_bounds: Pointer
    spill: Pointer
    totals: Pointer
    dim: i32
    nprobe: i32
    capacity: i32
    longest: f32


class Best(Struct, source=KERNELS / "select.cu"):
    spill: Pointer
    distances: Pointer
    ids: Pointer
    k: i64
    capacity: i64
    width: i64
    gives_slots: i64


class Hits(Struct, source=KERNELS / "select.cu"):
    queries: Pointer
    distances: Pointer
    slots: Pointer
    count: Pointer
    capacity: i64
    limit: f64


class Census(Struct, source=KERNELS / "rows.cu"):
    slots: Slots
    used: Pointer
    dead: Pointer
    capacity: i64


class PoolCopy(Struct, source=KERNELS / "append.cu"):
    batch: Pointer
    pages: Pointer
    batch_tails: Pointer
    tails: Pointer
    pieces: i64


class Append(Struct, source=KERNELS / "append.cu"):
    labels: Pointer
    ids: Pointer
    codes: PoolCopy
    kept: PoolCopy
    old: Pointer
    ledger: Pointer
    ranks: Pointer
    counts: Pointer
    first_new: Pointer
    owners: Pointer
    pool_ids: Pointer
    slots: Pointer
    rows: i64
    nlist: i64


def slots_of(lists: Lists, *, reads_ids: bool) -> Slots:
    """Ids on the host are copied to the GPU for a kernel that `reads_ids`."""
    ids = lists.ids if is_cupy(lists.ids) else cp.asarray(lists.ids) if reads_ids else None
    return Slots(ids=ids, owners=lists.owners, sizes=lists.ledger, id_bytes=lists.ids.itemsize)


def scalar_width(dim: int, value_bytes: int) -> int:
    """With the zeros that pad a row to whole runs of codecs.cuh."""
    return round_up(dim, 16 if value_bytes == 1 else 8)


def padded(rows: Array, width: int) -> Array:
    """C-contiguous rows with zeros up to that width, from an address that any load can take."""
    if rows.shape[-1] == width and rows.data.ptr % PIECE_BYTES == 0:
        return rows
    wide = cp.zeros((*rows.shape[:-1], width), rows.dtype)
    wide[..., : rows.shape[-1]] = rows
    return wide


def _unit_for(length: float, exponent: int) -> float:
    """The power of two that brings `length` just under 2**exponent."""
    return 2.0 ** (math.frexp(length)[1] - exponent) if math.isfinite(length) else math.inf


def _around_mean(rows: Array) -> tuple[Array, Array]:
    """The float32 mean of rows on the host, and each one's squared distance from it."""
    mean, squares = rows.mean(axis=0, dtype=np.float64).astype(np.float32), np.empty(len(rows))
    for part in chunk_slices(len(rows), max(1, CACHED_VALUES // rows.shape[1])):
        centred = np.subtract(rows[part], mean, dtype=np.float64)
        squares[part] = np.einsum("ij,ij->i", centred, centred)
    return mean, squares


class CodecView:
    """What kernels need of a codec. It is made once, and on the host, which has nothing to compile."""

    def __init__(self, codec: Codec) -> None:
        self.name, self.by_tables = codec.c_name, isinstance(codec, Product)
        self.dim = (
            codec.dim if self.by_tables else scalar_width(codec.dim, (codec.code_size - codec.tail_bytes) // codec.dim)
        )
        self.origins, self.table, self.second = padded(codec.origins, self.dim), None, None
        self.unit, self.largest_step = 1.0, None  # the latter only if 8-bit products will do
        self._lengths: dict[int, float] = {}
        if isinstance(codec, Product):
            codebooks = to_host(codec.codebooks).astype(np.float64)
            self.unit = _unit_for(float(np.abs(codebooks).max()), 15)
            self.table, self.second = codec.codebooks, cp.asarray((codebooks / self.unit).astype(np.float16))
        else:
            origins = to_host(self.origins)
            mean, squares = _around_mean(origins)
            self.anchor, spread = cp.asarray(mean), math.sqrt(squares.mean())
            # How far the origins lie from where queries are taken: the anchor for L2, and zero for inner products.
            self.spreads = spread, math.hypot(spread, *mean.tolist())
        if isinstance(codec, Int8):
            self.table, self.second = padded(codec.steps, self.dim), padded(codec.middles, self.dim)
            squares = np.square(to_host(codec.steps), dtype=np.float64)
            if squares.max() <= MOST_UNEVEN * squares.mean() and plan.in_range(math.sqrt(squares.max())):
                self.largest_step = math.sqrt(squares.max())
        finish(self.origins)

    def codes(self, pool: Pool, inner_product: bool) -> Codes:
        return Codes(
            pool=pool.pages,
            tails=pool.tails,
            origins=self.origins,
            table=self.table,
            second=self.second,
            page_bytes=pool.pages.shape[1] * PAGE * pool.pages.shape[3],
            dim=self.dim,
            inner_product=inner_product,
        )

    def scales(
        self, card: Card, pool: Pool, lists: Lists, inner_product: bool, may_anchor: bool
    ) -> tuple[float, bool, bool]:
        """For tensor cores: the unit, whether to take queries from one anchor, and whether to multiply in 8 bits.

        They follow from a sample of the rows, which is taken again as the index grows, and change no result.
        """
        if self.by_tables:
            return self.unit, False, False
        if (length := self._lengths.get(lists.stored.bit_length())) is None:
            step = ceil_div(pages := len(lists.directory.pages), SAMPLED_PAGES)
            squares = cp.empty(ceil_div(pages, step), np.float32)
            arguments = self.codes(pool, False), lists.owners, step, len(squares), squares
            launch(card, ROWS, f"sample_residuals<{self.name}>", len(squares), *arguments)
            length = math.sqrt(squares.get().mean(dtype=np.float64))
            self._lengths[lists.stored.bit_length()] = length
        close = self.spreads[inner_product] <= plan.MOST_SPREAD * length
        anchored = may_anchor and close and self.dim <= plan.MAX_ANCHORED_DIM
        if anchored and self.largest_step:
            return self.largest_step, True, True
        # That leaves room in float16 for a row a thousand times as long. A longer one is always measured.
        return 1.0 if self.name == "Float16" else _unit_for(length, 6), anchored, False


class CentresView:
    """The centres as one list of float32 rows around their mean, so that choosing probes is a scan like any other."""

    def __init__(self, centres: Array, inner_product: bool) -> None:
        self.centres, self.nlist, self.dim = centres, len(centres), scalar_width(centres.shape[1], 4)
        self.pages = ceil_div(self.nlist, PAGE)
        rows = np.zeros((self.pages * PAGE, self.dim), np.float32)
        rows[: self.nlist, : centres.shape[1]] = to_host(centres)
        origin, squares = _around_mean(rows[: self.nlist])
        longest = math.sqrt(squares.max())
        self.unit = _unit_for(longest, 15)
        self.longest = min(1.01 * longest + self.unit * math.sqrt(self.dim) * (longest > 0), 1e38)
        self.multiplies = longest > 0 and plan.in_range(self.unit)
        pool = cp.asarray(
            rows.view(f"V{PIECE_BYTES}").reshape(self.pages, PAGE, -1).swapaxes(1, 2).copy().view(np.uint8)
        )
        self.codes = Codes(
            pool=pool,
            tails=None,
            origins=cp.asarray(origin),
            table=None,
            second=None,
            page_bytes=4 * PAGE * self.dim,
            dim=self.dim,
            inner_product=inner_product,
        )
        self.slots = Slots(ids=None, owners=None, sizes=cp.asarray([self.nlist]), id_bytes=0)
        self.directory, self.first_page = cp.asarray(np.arange(self.pages, dtype=np.int32)), cp.asarray([0, self.pages])
        finish(pool)

    def describe(self, count: int, queries: Array, bounds: Array, closed: Array | None) -> Scan:
        return Scan(
            codes=self.codes,
            slots=self.slots,
            directory=self.directory,
            first_page=self.first_page,
            hidden=closed,
            queries=queries,
            probes=None,
            starts=None,
            bounds=bounds,
            count=count,
            nprobe=1,
            group=1,
        )

    def choice(self, nprobe: int, probes: Array, bounds: Array, spill: Array | None, totals: Array) -> Choice:
        return Choice(
            centres=self.centres,
            probes=probes,
            probe_bounds=bounds,
            spill=spill,
            totals=totals,
            dim=self.centres.shape[1],
            nprobe=nprobe,
            capacity=plan.collector_capacity(nprobe),
            longest=self.longest,
        )
