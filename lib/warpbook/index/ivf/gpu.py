"""The `Engine` on a GPU. kernels/index.cuh says how a search goes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from warpbook.index.codecs.codec import Codec
from warpbook.index.codecs.scalar import ENCODE
from warpbook.index.files.contents import ProductCoding
from warpbook.index.ivf import few, plan, scanning
from warpbook.index.ivf.copies import copies_before
from warpbook.index.ivf.engine import View
from warpbook.index.ivf.lists import Batch, Lists, Pool, beside
from warpbook.index.ivf.quantizer import Design
from warpbook.index.ivf.scanning import SELECT, Probes, Scanner, Totals, collector_room
from warpbook.index.ivf.views import (
    KERNELS,
    NO_FILTER,
    PIECE_BYTES,
    ROWS,
    Append,
    Best,
    Census,
    CentresView,
    CodecView,
    Hits,
    PoolCopy,
    padded,
    scalar_width,
    slots_of,
)
from warpbook.ops.kmeans.gpu import compile_training
from warpbook.runtime.arrays import Array, array_module, is_cupy, to_host
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import c_type, ceil_div, compile_ahead, kernel, launch
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.filters import DeviceFilter, Filter
from warpbook.search.ranges import RangeCollector
from warpbook.search.vectors import Found, NotFiniteError

APPEND = KERNELS / "append.cu"
MOST_PLANS = 64  # for few queries, kept with each state of the lists
MAX_COUNTS = 1 << 24  # entries in one launch's table of segments by lists: 64 MB
FEW_IDS = 4096  # the host sorts that many before the GPU would have begun
HITS_A_QUERY = 64  # the room that a range search tries first. With more, it collects a second time.
NO_POOL = PoolCopy(batch=None, pages=None, batch_tails=None, tails=None, pieces=0)

T = TypeVar("T")
Plans: TypeAlias = dict[tuple[int, ...], few.FewQueries]


class _Notes(NamedTuple):
    """What searches have worked out about one state of the lists."""

    copies: Array | None
    plans: Plans


class GpuEngine:
    def __init__(self, card: Card) -> None:
        self.card = card
        self._made: WeakKeyDictionary[object, Any] = WeakKeyDictionary()

    def _once(self, owner: object, make: Callable[[], T]) -> T:
        """What searches derive from a codec, centres or lists, kept while those are. The first one made stays."""
        try:
            made: T = self._made[owner]
        except KeyError:
            made = self._made.setdefault(owner, make())
        return made

    def compile_ahead(self, design: Design, id_storage: str) -> None:
        """Starts on the kernels that training, adding and a large search are likely to need."""
        card, coding, dim = self.card, design.coding, design.dim
        if isinstance(coding, ProductCoding):
            codec, unit, m = f"Product<{dim // coding.m}, {coding.nbits}>", "u8", coding.m
        else:
            codec, unit, m = coding.storage.capitalize(), "uint4", 0
        compile_training(card, dim, design.centres_inner_product, m)
        tiling = plan.tiling(card, dim, in_bytes=codec == "Int8", anchored=not m)
        if codec in ("Float16", "Int8"):
            compile_ahead(card, (ENCODE, f"encode_{codec.lower()}"))
        if not m:
            compile_ahead(card, (ROWS, f"sample_residuals<{codec}>"))
        compile_ahead(
            card,
            *((APPEND, name) for name in ("rank_rows", "allot_pages")),
            (APPEND, f"scatter_rows<{'i32' if id_storage == 'int32' else 'i64'}, {unit}>"),
            *((scanning.MULTIPLY, scanning.multiply_name(codec, tiling, group)) for group in (8, 4, 2, 1)),
            (scanning.MULTIPLY, scanning.multiply_name("Float32", plan.tiling(card, dim, False, False), 1)),
            (SELECT, scanning.select_name(codec, plan.staged_bytes(card, codec, dim))),
            (scanning.PROBES, "choose_probes"),
            *((scanning.DIRECT, scanning.direct_name(name)) for name in (codec, "Float32")),
            *((scanning.VISITS, f"pack_visitors<{stored}>") for stored in (tiling.stored, "__half")),
            *((scanning.VISITS, name) for name in ("lay_out", "allot_seats", "seat_visits")),
        )

    def empty_pool(self, dim: int, code_size: int, *, scalars: bool, tails: bool = False) -> Pool:
        if not scalars:
            return Pool.empty(cp, code_size, code_size, 1)
        pieces = scalar_width(dim, code_size // dim) * (code_size // dim) // PIECE_BYTES
        return Pool.empty(cp, code_size, pieces, PIECE_BYTES, tails=tails)

    def unit_rows(self, x: Array) -> Array:
        out = cp.empty_like(x)
        if len(x):
            launch(self.card, APPEND, "unit_rows", 32 * len(x), x, *x.shape, out)
        return out

    def append(self, lists: Lists, batch: Batch) -> Lists:
        """Only ids on the host make it wait."""
        nlist, on_host = lists.nlist, not is_cupy(lists.ids)
        scatter = f"scatter_rows<{c_type(lists.ids.dtype)}, {'u8' if lists.codes.pages.shape[3] == 1 else 'uint4'}>"
        for part in chunk_slices(len(batch.labels), plan.SEGMENT * max(1, MAX_COUNTS // nlist)):
            rows = part.stop - part.start
            labels, codes, ids, kept = batch if rows == len(batch.labels) else (_cut(array, part) for array in batch)
            ids = beside(ids, lists.ids)
            job = Append(
                labels=cp.ascontiguousarray(labels, np.int32),
                ids=None if on_host else cp.ascontiguousarray(ids, np.int64),
                codes=_pool(codes, lists.codes),
                kept=NO_POOL if lists.kept is None else _pool(kept, lists.kept),
                old=lists.ledger,
                ledger=cp.empty(2 * nlist + 1, np.int64),
                ranks=cp.empty(rows, np.int32),
                counts=cp.zeros((ceil_div(rows, plan.SEGMENT), nlist), np.int32),
                first_new=cp.empty(nlist, np.int64),
                owners=lists.owners,
                pool_ids=None if on_host else lists.ids,
                slots=cp.empty(rows, np.int64) if on_host else None,
                rows=rows,
                nlist=nlist,
            )
            for name, threads in (("rank_rows", rows), ("allot_pages", nlist), (scatter, rows)):
                launch(self.card, APPEND, name, threads, job)
            if on_host:
                lists.ids[job.slots.get()] = ids
            lists = replace(lists, ledger=job.ledger, stored=lists.stored + rows)
        return lists

    def hide(self, lists: Lists, shared: Filter) -> tuple[Array, Array]:
        hidden, left = cp.empty(len(lists.ids), bool), cp.zeros(lists.nlist, np.int32)
        launch(self.card, ROWS, "hide_rows", len(hidden), _census(lists), shared.on_card(self.card.index), hidden, left)
        return hidden, left.get()

    def locate(self, lists: Lists, ids: Array) -> tuple[Array, Array]:
        ids = to_host(ids) if len(ids) <= FEW_IDS else cp.asarray(ids)
        wanted, firsts = array_module(ids).sort(ids), cp.full(len(ids), -1, np.int64)
        launch(self.card, ROWS, "locate_rows", len(lists.ids), _census(lists), cp.asarray(wanted), len(ids), firsts)
        firsts = beside(firsts, ids)[wanted.searchsorted(ids)]
        known = firsts >= 0
        return cp.asarray((firsts & 0xFFFFFFFF) * known), known

    def decode(self, codec: Codec, pool: Pool, lists: Lists, slots: Array) -> Array:
        view, rows = self._once(codec, lambda: CodecView(codec)), cp.empty((len(slots), codec.dim), np.float32)
        arguments = view.codes(pool, False), lists.owners, slots, *rows.shape, rows
        launch(self.card, ROWS, f"decode_rows<{view.name}>", 32 * len(slots), *arguments)
        return rows

    def nearest(self, view: View, queries: Array, shortlist: int, out: Found, budget: int) -> None:
        lists, turned = view.lists, view.quantizer.rotated(queries)
        k = shortlist or min(out[1].shape[1], max(1, lists.count))
        notes = self._once(lists, lambda: _Notes(copies_before(lists), {}))
        if notes.copies is not None and view.hidden is lists.dead and not view.filter and k < 2**16:
            view = view._replace(hidden=notes.copies >= k if lists.dead is None else (notes.copies >= k) | lists.dead)
        found = (cp.empty((len(queries), k), np.float32), cp.empty((len(queries), k), np.int64)) if shortlist else out
        gives_slots = bool(shortlist) or not is_cupy(lists.ids)
        planned = self._planned(view, notes.plans, k, found, gives_slots) if lists.count and not view.filter else None
        if planned is not None and planned.scratch_bytes <= budget:
            totals = planned.run(turned, view.hidden, view.closed, found)
        else:
            totals = self._scan(view, turned, k, found, gives_slots, budget)
        if shortlist:
            codec, pool, _ = view.truest(queries)
            scan = self._scanner(view, codec, pool).describe(len(queries), queries)
            best, shared = _best(out, min(k, out[1].shape[1]), gives_slots=not is_cupy(lists.ids))
            kernel(self.card, SELECT, "select_again<Float32>")(len(queries), scan, best, found[1], k, shared=shared)
        totals.wait()
        _name_slots(lists, out[1])

    def _planned(self, view: View, plans: Plans, k: int, out: Found, gives_slots: bool) -> few.FewQueries | None:
        (count, width), lists = out[1].shape, view.lists
        if plan.multiplies_centres(count, lists.nlist, view.quantizer.codec.dim):
            return None
        if (planned := plans.get(key := (count, width, view.nprobe, k, gives_slots))) is None:
            scanner = self._scanner(view, view.quantizer.codec, lists.codes)
            if not few.serves(scanner, count, view.nprobe, k):
                return None
            if len(plans) >= MOST_PLANS:
                plans.clear()
            best, _ = _best(out, k, gives_slots=gives_slots)
            planned = plans[key] = few.FewQueries(scanner, self._centres(view), count, view.nprobe, best)
        return planned

    def _scan(self, view: View, queries: Array, k: int, out: Found, gives_slots: bool, budget: int) -> Totals:
        scanner = self._scanner(view, view.quantizer.codec, view.lists.codes)
        probes = self._probes(view, scanner, queries)
        select, staged = scanner.select()
        for rows, scan in scanner.scans(queries, probes, k, _may_anchor(view, view.quantizer.codec), budget):
            part = out if scan.count == len(queries) else (out[0][rows], out[1][rows])
            best, shared = _best(part, k, gives_slots=gives_slots)
            select(scan.count, scan, self._filter(view, rows), best, shared=shared + staged)
            del scan  # the next one takes its place
        return probes.totals

    def nearest_allowed(self, view: View, queries: Array, out: Found) -> None:
        if not cp.isfinite(queries).all():
            raise NotFiniteError
        lists, (codec, pool, queries) = view.lists, view.truest(queries)
        scanner = self._scanner(view, codec, pool)
        best, shared = _best(out, min(out[1].shape[1], lists.count), gives_slots=not is_cupy(lists.ids))
        arguments = (
            scanner.describe(len(queries), queries),
            self._filter(view, slice(None)),
            best,
            *lists.by_id,
            lists.count,
        )
        kernel(self.card, SELECT, f"select_allowed<{scanner.view.name}>")(len(queries), *arguments, shared=shared)
        _name_slots(lists, out[1])

    def within(
        self, view: View, queries: Array, limit: float, hits: RangeCollector, budget: int
    ) -> Iterator[tuple[Array, Array, Array]]:
        codec, pool, own_queries = view.truest(queries)
        scanner, limit = self._scanner(view, codec, pool), -limit if view.quantizer.inner_product else limit
        probes = self._probes(view, scanner, view.quantizer.rotated(queries))
        collect = kernel(self.card, SELECT, f"collect_within<{scanner.view.name}>")
        for rows, scan in scanner.scans(own_queries, probes, 1, _may_anchor(view, codec), budget):
            filter, found = self._filter(view, rows), _hits(HITS_A_QUERY * scan.count, limit)
            collect(scan.count, scan, filter, found)
            if hits.reserve(count := int(found.count.get()[0])):
                if count > found.capacity:
                    collect(scan.count, scan, filter, found := _hits(count, limit))
                ids = cp.asarray(view.lists.ids_at(found.slots[:count]))
                yield found.queries[:count] + rows.start, found.distances[:count], ids
            del scan
        probes.totals.wait()

    def _scanner(self, view: View, codec: Codec, pool: Pool) -> Scanner:
        own, slots = self._once(codec, lambda: CodecView(codec)), slots_of(view.lists, reads_ids=bool(view.filter))
        return Scanner(self.card, own, view.quantizer.inner_product, pool, view.lists, slots, view.hidden)

    def _centres(self, view: View) -> CentresView:
        coarse = view.quantizer.coarse
        return self._once(view.quantizer, lambda: CentresView(coarse.values, coarse.inner_product))

    def _probes(self, view: View, scanner: Scanner, queries: Array) -> Probes:
        multiplies = not scanner.view.by_tables and scanner.multiplies(len(queries) * view.nprobe)
        return scanning.choose_probes(self.card, self._centres(view), queries, view.nprobe, view.closed, multiplies)

    def _filter(self, view: View, rows: slice) -> DeviceFilter:
        return view.filter.of(rows).on_card(self.card.index) if view.filter else NO_FILTER


def _may_anchor(view: View, codec: Codec) -> bool:
    """Whether the score of a list's centre, which chose it, is also that of its origin."""
    coarse = view.quantizer.coarse
    return codec.origins is coarse.values and coarse.inner_product == view.quantizer.inner_product


def _cut(array: Array | None, part: slice) -> Array:
    return None if array is None else array[part]


def _pool(batch: Array, pool: Pool) -> PoolCopy:
    (_, pieces, _, piece_bytes), tails = pool.pages.shape, None
    if pool.tails is not None:
        batch, tails = batch[:, : pool.body_bytes].copy(), batch[:, pool.body_bytes :].copy()
    batch = padded(batch, pieces * piece_bytes)
    return PoolCopy(batch=batch, pages=pool.pages, batch_tails=tails, tails=pool.tails, pieces=pieces)


def _census(lists: Lists) -> Census:
    used = lists.ledger.data.ptr + lists.ledger.nbytes - 8
    return Census(slots=slots_of(lists, reads_ids=True), used=used, dead=lists.dead, capacity=len(lists.ids))


def _best(out: Found, k: int, *, gives_slots: bool) -> tuple[Best, int]:
    """With the bytes of shared memory that its collector takes."""
    (distances, ids), (capacity, spill, shared) = out, collector_room(len(out[1]), k)
    width = ids.shape[1]
    return Best(
        spill=spill, distances=distances, ids=ids, k=k, capacity=capacity, width=width, gives_slots=gives_slots
    ), shared


def _hits(capacity: int, limit: float) -> Hits:
    return Hits(
        queries=cp.empty(capacity, np.int64),
        distances=cp.empty(capacity, np.float32),
        slots=cp.empty(capacity, np.int64),
        count=cp.zeros(1, np.int64),
        capacity=capacity,
        limit=limit,
    )


def _name_slots(lists: Lists, ids: Array) -> None:
    """Where ids are kept on the host, kernels gave slots."""
    if not is_cupy(lists.ids) and lists.stored:
        slots = ids.get()
        ids.set(np.where(slots < 0, -1, lists.ids[slots]))
