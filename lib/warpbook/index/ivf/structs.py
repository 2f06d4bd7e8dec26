"""The structs of kernels/, and how lists and codecs fill them."""

from pathlib import Path

from warpbook.index.codecs.pool import PAGE, Pool
from warpbook.index.ivf.lists import Lists
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.lazy import cp
from warpbook.runtime.structs import Bool, Pointer, Struct, f32, f64, i32, i64

KERNELS = Path(__file__).parent / "kernels"
APPEND, DIRECT, MULTIPLY, PERMITTED, PROBES, ROWS, SELECT, VISITS, WIDENING = (
    KERNELS / f"{stem}.cu"
    for stem in ("append", "direct", "multiply", "permitted", "probes", "rows", "select", "visits", "widening")
)
SHORTLISTS = KERNELS / "shortlists.cu"
WIDEST_LOAD = 16


class Slots(Struct, source=KERNELS / "index.cuh"):
    ids: Pointer
    owners: Pointer
    sizes: Pointer
    id_bytes: i64


class Codes(Struct, source=KERNELS / "index.cuh"):
    pool: Pointer
    tails: Pointer
    origins: Pointer
    tables: Pointer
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


class GroupedVisits(Struct, source=KERNELS / "visits.cuh"):
    anchor: Pointer
    row_terms: Pointer
    probe_bounds: Pointer
    packed: Pointer
    packed_terms: Pointer
    counts: Pointer
    arrivals: Pointer
    group_starts: Pointer
    grouped: Pointer
    tasks: Pointer
    totals: Pointer
    slabs: i32
    unit: f32


class Candidates(Struct, source=KERNELS / "index.cuh"):
    centre_bounds: Pointer
    visitors: Pointer
    counts: Pointer
    bounds: Pointer
    addresses: Pointer
    centres: i64
    capacity: i64


class CentreRows(Struct, source=PROBES):
    values: Pointer
    dim: i32
    longest: f32
    mean_square: f32
    length: f32


class ProbeChoice(Struct, source=PROBES):
    centres: CentreRows
    probes: Pointer
    probe_bounds: Pointer
    levels: Pointer
    wanted: Pointer
    alarm: Pointer
    spill: Pointer
    counters: Pointer
    counter_words: i32
    nprobe: i32
    capacity: i32


class Widening(Struct, source=WIDENING):
    centres: CentreRows
    wanted: Pointer
    limits: Pointer
    lists: Pointer
    terms: Pointer
    marks: Pointer
    visitors: Pointer
    words: i64
    capacity: i64
    task_visits: i64


class BestRows(Struct, source=KERNELS / "best.cuh"):
    spill: Pointer
    distances: Pointer
    ids: Pointer
    k: i64
    capacity: i64
    width: i64
    gives_slots: i64


class Stopping(Struct, source=SELECT):
    steps: Pointer
    levels: Pointer
    wanted: Pointer
    limits: Pointer
    alarm: Pointer
    step_count: i32
    nlist: i32
    watched: i32
    kept: i32
    scale: f32
    remote: f32


class Shortlists(Struct, source=SHORTLISTS):
    slots: Pointer
    places: Pointer
    by_codes: Pointer
    growths: Pointer
    alarm: Pointer
    length: i64
    step: i64
    misses: f64


class FetchedRows(Struct, source=ROWS):
    source: Pointer
    numbers: Pointer
    slots: Pointer
    requests: Pointer
    pages: Pointer
    tails: Pointer
    places: Pointer
    count: i64
    row_bytes: i64
    body_bytes: i64
    pieces: i64


class Sweep(Struct, source=PERMITTED):
    found: Pointer
    addresses: i64
    splits: i64
    wanted: Pointer
    alarm: Pointer


class AllowedRows(Struct, source=PERMITTED):
    queries: Pointer
    firsts: Pointer
    ids: Pointer
    slots: Pointer
    rows: i64
    query_stride: i64
    not_finite: Pointer


class RangeHits(Struct, source=SELECT):
    queries: Pointer
    distances: Pointer
    slots: Pointer
    count: Pointer
    capacity: i64
    limit: f64


class LiveRows(Struct, source=ROWS):
    slots: Slots
    used: Pointer
    dead: Pointer
    capacity: i64


class PoolCopy(Struct, source=APPEND):
    rows: Pointer
    pages: Pointer
    row_tails: Pointer
    tails: Pointer
    pieces: i64
    piece_bytes: i64


class AppendedRows(Struct, source=APPEND):
    labels: Pointer
    ids: Pointer
    first_id: i64
    counts_up: Bool
    codes: PoolCopy
    full_rows: PoolCopy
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


NO_CANDIDATES = Candidates(
    centre_bounds=None, visitors=None, counts=None, bounds=None, addresses=None, centres=0, capacity=0
)


def slots_of(lists: Lists, *, reads_ids: bool) -> Slots:
    """Ids on the host are copied to the GPU for a kernel that `reads_ids`."""
    ids = lists.ids if is_cupy(lists.ids) else cp.asarray(lists.ids) if reads_ids else None
    return Slots(ids=ids, owners=lists.owners, sizes=lists.ledger, id_bytes=lists.ids.itemsize)


def codes_of(pool: Pool, origins: Array, tables: Array | None, inner_product: bool) -> Codes:
    """`origins` are padded."""
    (_, pieces, _, piece_bytes), dim = pool.pages.shape, origins.shape[-1]
    arrays = {"pool": pool.pages, "tails": pool.tails, "origins": origins, "tables": tables}
    return Codes(**arrays, page_bytes=pieces * PAGE * piece_bytes, dim=dim, inner_product=inner_product)


def padded(rows: Array, width: int) -> Array:
    """C-contiguous rows with zeros up to that width, from an address that any load can take."""
    if rows.shape[-1] == width and rows.data.ptr % WIDEST_LOAD == 0:
        return rows
    wide = cp.zeros((*rows.shape[:-1], width), rows.dtype)
    wide[..., : rows.shape[-1]] = rows
    return wide
