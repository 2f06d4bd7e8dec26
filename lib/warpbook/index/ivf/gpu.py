"""The `Engine` on a GPU. kernels/index.cuh says how a search goes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from warpbook.index.codecs import Float32Codec
from warpbook.index.ivf import appending, permitted, plan
from warpbook.index.ivf.copies import copies_before
from warpbook.index.ivf.engine import SearchView
from warpbook.index.ivf.fetching import fetched, fetching_bytes
from warpbook.index.ivf.lists import Batch, Lists, StoredVectors, beside, finish
from warpbook.index.ivf.probing import CentreList, Probes, wait_for
from warpbook.index.ivf.quantizer import Design
from warpbook.index.ivf.replay import Replay, Source
from warpbook.index.ivf.rescoring import Rescoring
from warpbook.index.ivf.rounds import NO_FILTER, STEP, Rounds, best_rows, filter_of, select_kernel
from warpbook.index.ivf.scanning import Scanner, direct_kernel
from warpbook.index.ivf.structs import (
    APPEND,
    MULTIPLY,
    NO_CANDIDATES,
    PROBES,
    ROWS,
    SELECT,
    VISITS,
    WIDENING,
    Candidates,
    LiveRows,
    RangeHits,
    Scan,
    codes_of,
    padded,
    slots_of,
)
from warpbook.index.ivf.tiles import KernelCodec
from warpbook.index.stopping import Rule
from warpbook.ops.kmeans import compile_training
from warpbook.runtime.arrays import Array, array_module, is_cupy, to_host
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, ceil_div, compile_ahead, kernel, launch
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import DEFAULT_SCRATCH_BYTES
from warpbook.runtime.streaming import chunk_slices, upload
from warpbook.runtime.workspace import Workspace
from warpbook.search.filters import Filter, OwnSets
from warpbook.search.ranges import RangeCollector
from warpbook.search.vectors import Found

MOST_RECORDINGS = 512  # for each state of the lists
FEW_IDS = 4096  # the host sorts that many before the GPU would have begun
HITS_A_QUERY = 64  # the room that a range search tries first. With more, it collects a second time.

T = TypeVar("T")


class _Notes(NamedTuple):
    """What searches have worked out about one state of the lists."""

    copies: Array | None
    replays: dict[Any, Any]
    steps: dict[Any, Array]

    def hidden(self, view: SearchView, k: int) -> Array | None:
        """The view's, and any copies that cannot be among the best k."""
        if self.copies is None or view.hidden is not view.lists.dead or view.filter or view.of_full_rows or k >= 2**16:
            return view.hidden
        return self.copies >= k if view.hidden is None else (self.copies >= k) | view.hidden

    def steps_of(self, rule: Rule) -> Array:
        """On the card, for as long as any recording."""
        if rule.steps not in self.steps:
            finish(steps := upload(np.array(list(rule.steps), STEP)))
            self.steps.setdefault(rule.steps, steps)
        return self.steps[rule.steps]


class GpuEngine:
    def __init__(self, card: Card) -> None:
        self.card, self.xp = card, cp
        self._made: WeakKeyDictionary[object, Any] = WeakKeyDictionary()

    def _once(self, owner: object, make: Callable[[], T]) -> T:
        """What searches derive from a codec, centres or lists, kept while those are. The first one made stays."""
        try:
            made: T = self._made[owner]
        except KeyError:
            made = self._made.setdefault(owner, make())
        return made

    def compile_ahead(self, design: Design, id_storage: str) -> None:
        card, codec, dim = self.card, design.codec, design.codec.kernel_dim
        compile_training(card, codec.dim, design.centres_inner_product, codec.slices)
        keeps_terms = plan.keeps_terms(codec, 0)
        in_bytes = codec.has_byte_tiles or (keeps_terms and plan.rounds_well(dim, 1, dim))
        tiling = plan.tiling(card, dim, in_bytes, anchored=not codec.by_tables)
        compile_ahead(
            card,
            *codec.encode_kernels,
            *[(ROWS, f"sample_residuals<{codec.c_name}>")] * (not codec.by_tables),
            *appending.kernels_for(np.int32 if id_storage == "int32" else np.int64, codec.piece_bytes),
            *((MULTIPLY, tiling.kernel(codec.c_name, group)) for group in (8, 4, 2, 1)),
            (MULTIPLY, plan.tiling(card, dim, False, False).kernel("Float32", 1)),
            (MULTIPLY, tiling.kernel(codec.c_name, plan.WIDENED_GROUP, nominates=True)),
            *((SELECT, select_kernel(card, codec, team)[0]) for team in (2 * WARP, plan.COLLECTED)),
            *[(MULTIPLY, f"find_row_terms<{codec.c_name}>")] * keeps_terms,
            *((WIDENING, name) for name in ("mark_lists", "gather_visitors", f"nominate_rows<{codec.c_name}>")),
            (PROBES, "choose_probes"),
            *(direct_kernel(each) for each in (codec, Float32Codec(dim))),
            *((VISITS, name) for name in (tiling.packer(codec.has_tail), "pack_queries<__half>")),
            *((VISITS, name) for name in ("place_bounds", "count_queries_per_list", "group_queries_by_list")),
        )

    def unit_rows(self, x: Array) -> Array:
        out = cp.empty_like(x)
        if len(x):
            launch(self.card, APPEND, "unit_rows", WARP * len(x), x, *x.shape, out)
        return out

    def append(self, lists: Lists, batch: Batch) -> Lists:
        return appending.append(self.card, lists, batch)

    def hide(self, lists: Lists, shared: Filter) -> tuple[Array, int]:
        hidden, blocks = cp.empty(len(lists.ids), bool), min(ceil_div(len(lists.ids), 1024), 2 * self.card.sm_count)
        left = cp.cuda.alloc_pinned_memory(8 * blocks)  # which takes no launch to clear and no copy to read
        kernel(self.card, ROWS, "hide_rows")(
            blocks, _live_rows(lists), shared.on_card(self.card.index), hidden, left.ptr
        )
        finish(hidden)
        return hidden, int(np.frombuffer(left, np.int64, blocks).sum())

    def locate(self, lists: Lists, ids: Array) -> tuple[Array, Array]:
        ids = to_host(ids) if len(ids) <= FEW_IDS else cp.asarray(ids)
        wanted, firsts = array_module(ids).sort(ids), cp.full(len(ids), -1, np.int64)
        launch(self.card, ROWS, "locate_rows", len(lists.ids), _live_rows(lists), cp.asarray(wanted), len(ids), firsts)
        firsts = beside(firsts, ids)[wanted.searchsorted(ids)]
        known = firsts >= 0
        return cp.asarray((firsts & 0xFFFFFFFF) * known), known

    def decode(self, vectors: StoredVectors, slots: Array) -> Array:
        (codec, pool, lists), rows = vectors, cp.empty((len(slots), vectors.codec.dim), np.float32)
        prepared, fetches = self._once(codec, lambda: KernelCodec(codec)), vectors.host_rows is not None
        codes = codes_of(
            fetched(self.card, vectors, slots) if fetches else pool, prepared.origins, prepared.tables, False
        )
        arguments = codes, lists.owners, slots, *rows.shape, rows, fetches
        launch(self.card, ROWS, f"decode_rows<{codec.c_name}>", WARP * len(slots), *arguments)
        return rows

    def probed_lists(self, view: SearchView, queries: Array, budget: int) -> Array:
        return self._chosen(view, queries).lists

    def levels(self, view: SearchView, queries: Array, budget: int) -> Array:
        return self._chosen(view, queries).levels.get()

    def _chosen(self, view: SearchView, queries: Array) -> Probes:
        centres = self._centres(view)
        probes = centres.choose(Workspace(), padded(view.quantizer.rotated(queries), centres.dim), view.nprobe)
        wait_for(probes.wanted)
        return probes

    def nearest(
        self,
        view: SearchView,
        queries: Array,
        out: Found,
        budget: int,
        rule: Rule | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Array | None:
        rounds, rotated = self._rounds(view, rule, out[1].shape[1], budget), view.quantizer.rotated(queries)
        for_lists = padded(queries if view.of_full_rows else rotated, view.vectors.codec.kernel_dim)
        for_centres, hidden = padded(rotated, rounds.centres.dim), self._notes(view.lists).hidden(view, rounds.k)
        wanted = rounds.launch(Workspace(), for_centres, for_lists, out, hidden)
        if meanwhile:
            meanwhile()
        wanted = wait_for(wanted)
        _name_slots(view, out[1])
        return wanted

    def replay(
        self, view: SearchView, rule: Rule | None, source: Source, k: int, length: int, misses: float, sweeps: bool
    ) -> Replay | None:
        """Of `nearest`, and with a `length` of `rescore` too. A search is recorded only once it comes again."""
        self._notes(view.lists)
        replays = self.replays(view.lists)
        key = source, k, view.nprobe, rule, length, misses, sweeps, view.gives_slots, bool(view.filter)
        replay, times = replays.get(key, (None, 0))  # it was asked for, up to twice
        if times == 1 and (is_cupy(view.lists.ids) or not view.filter):
            by_codes, full = (
                view._replace(gives_slots=True) if length else view,
                view.most_exact._replace(filter=Filter()),
            )
            rounds = self._rounds(by_codes, rule, length or k, DEFAULT_SCRATCH_BYTES)
            rounds = permitted.Sweeping(*rounds) if sweeps else rounds
            rescoring = Rescoring(full, self._scanner(full), NO_FILTER, misses) if length else None
            replay = (
                Replay(source, k, rounds, rescoring) if Replay.is_possible(source.shape[0], rounds, rescoring) else None
            )
        if times < 2:
            replays[key] = replay, times + 1
        return replay if replay and replay.fits(self.card) else None

    def replays(self, lists: Lists) -> dict[Any, Any]:
        """What is kept for repeating searches of this state, if it has had any. It leaves the card alone."""
        replays: dict[Any, Any] = notes.replays if (notes := self._made.get(lists)) else {}
        if len(replays) > MOST_RECORDINGS:
            replays.clear()
        return replays

    def hides_copies(self, lists: Lists) -> bool:
        return self._notes(lists).copies is not None

    def repeat(self, replay: Replay, view: SearchView, queries: int, out: Found, kept: int) -> tuple[Array, Array]:
        """`Replay.run`, whose first round finds `kept` rows."""
        filter = view.filter.on_card(self.card.index) if view.filter else None
        left = replay.run(queries, out, self._notes(view.lists).hidden(view, kept), filter)
        _name_slots(view, out[1])
        return left

    def _rounds(self, view: SearchView, rule: Rule | None, width: int, budget: int) -> Rounds:
        steps = self._notes(view.lists).steps_of(rule) if rule and rule.steps else None
        kept = max(1, min(width, view.lists.count))
        return Rounds(view, self._centres(view), self._scanner(view), rule, steps, kept, budget)

    def rescore(
        self, view: SearchView, queries: Array, listed: Found, out: Found, budget: int, misses: float = 0
    ) -> Array | None:
        vectors, scanner, step = view.vectors, self._scanner(view), len(queries)
        queries, slots, growths = padded(view.turned(queries), vectors.codec.kernel_dim), listed[1], []
        if vectors.host_rows is not None and len(slots) == len(queries):
            step = budget // (max(1, slots.shape[1]) * fetching_bytes(vectors.host_rows))
        for rows in chunk_slices(len(queries), max(1, step)):
            own = [x if x is None or step >= len(queries) else x[rows] for x in (queries, *listed, *out)]
            rescoring = Rescoring(view, scanner, filter_of(self.card, view, rows), misses)
            growths.append(rescoring.launch(Workspace(), own[0], (own[1], own[2]), (own[3], own[4])))
        _name_slots(view, out[1])
        return None if not misses else growths[0] if len(growths) == 1 else cp.concatenate(growths)

    def _notes(self, lists: Lists) -> _Notes:
        return self._once(lists, lambda: _Notes(copies_before(lists), {}, {}))

    def nearest_allowed(self, view: SearchView, queries: Array, out: Found) -> None:
        sets = OwnSets.of(view.filter.allow)  # type: ignore[arg-type]
        self._in_all_lists(view, queries, out, partial(permitted.in_own_sets, sets=sets))

    def sweep(self, view: SearchView, queries: Array, out: Found, budget: int) -> None:
        """The best rows of all lists for a few queries, by measuring every row that is not hidden."""
        self._in_all_lists(view, queries, out, partial(permitted.sweep, budget=budget))

    def _in_all_lists(self, view: SearchView, queries: Array, out: Found, search: Callable[..., None]) -> None:
        scanner, (best, _) = (
            self._scanner(view),
            best_rows(Workspace(), view, out, min(out[1].shape[1], view.lists.count)),
        )
        search(scanner, padded(view.turned(queries), scanner.codes.dim), filter_of(self.card, view, slice(None)), best)
        _name_slots(view, out[1])

    def within(
        self, view: SearchView, queries: Array, limit: float, hits: RangeCollector, budget: int
    ) -> Iterator[tuple[Array, Array, Array]]:
        own_queries, workspace = view.turned(queries), Workspace()
        rounds, limit = self._rounds(view, None, 1, budget), -limit if view.quantizer.inner_product else limit
        scanner, for_centres = rounds.scanner, padded(view.quantizer.rotated(queries), rounds.centres.dim)
        probes = rounds.probes(workspace, for_centres)
        wait_for(probes.wanted)
        for rows, scan in scanner.scans(workspace, padded(own_queries, scanner.codes.dim), probes, 1, budget):
            yield from self._collected(view, scan, rows, NO_CANDIDATES, limit, hits)
            del scan

    def within_each(
        self, view: SearchView, queries: Array, rule: Rule, probes: Array, limit: float, hits: RangeCollector
    ) -> Iterator[tuple[Array, Array, Array]]:
        """As `within`, for finite queries that each have their own `probes`. It clears those that it has searched."""
        rounds, rotated = self._rounds(view, rule, plan.USUAL_HITS, 0), view.quantizer.rotated(queries)
        operands = padded(rotated, rounds.centres.dim), padded(rotated, rounds.scanner.codes.dim)
        limit = -limit if view.quantizer.inner_product else limit
        if (found := rounds.candidates_within(*operands, probes, limit)) is not None:
            scan, candidates = found
            yield from self._collected(view, scan, slice(0, len(probes)), candidates, limit, hits)
            probes[candidates.counts.get() <= candidates.capacity] = 0

    def _collected(
        self, view: SearchView, scan: Scan, rows: slice, candidates: Candidates, limit: float, hits: RangeCollector
    ) -> Iterator[tuple[Array, Array, Array]]:
        collect = kernel(self.card, SELECT, f"collect_within<{view.vectors.codec.c_name}>")
        filter, found = filter_of(self.card, view, rows), _hits(HITS_A_QUERY * scan.count, limit)
        collect(scan.count, scan, filter, found, candidates)
        if hits.reserve(count := int(found.count.get()[0])):
            if count > found.capacity:
                collect(scan.count, scan, filter, found := _hits(count, limit), candidates)
            ids = cp.asarray(view.lists.ids_at(found.slots[:count]))
            yield found.queries[:count] + rows.start, found.distances[:count], ids

    def _scanner(self, view: SearchView) -> Scanner:
        (codec, pool, lists), coarse, inner_product = view.vectors, view.quantizer.coarse, view.quantizer.inner_product
        prepared, slots = self._once(codec, lambda: KernelCodec(codec)), slots_of(lists, reads_ids=bool(view.filter))
        codes = codes_of(pool, prepared.origins, prepared.tables, inner_product)
        may_anchor = codec.origins is coarse.values and coarse.inner_product == inner_product
        return Scanner(self.card, codec, prepared, codes, lists, slots, view.hidden, may_anchor)

    def _centres(self, view: SearchView) -> CentreList:
        return self._once(view.quantizer, lambda: CentreList(self.card, view.quantizer))


def _live_rows(lists: Lists) -> LiveRows:
    used = lists.ledger.data.ptr + lists.ledger.nbytes - 8
    return LiveRows(slots=slots_of(lists, reads_ids=True), used=used, dead=lists.dead, capacity=len(lists.ids))


def _hits(capacity: int, limit: float) -> RangeHits:
    queries, distances, slots = (cp.empty(capacity, dtype) for dtype in (np.int64, np.float32, np.int64))
    count = cp.zeros(1, np.int64)
    return RangeHits(queries=queries, distances=distances, slots=slots, count=count, capacity=capacity, limit=limit)


def _name_slots(view: SearchView, ids: Array) -> None:
    """Where ids are kept on the host, kernels gave slots."""
    if not (view.gives_slots or is_cupy((lists := view.lists).ids)) and lists.stored:
        slots = ids.get()
        ids.set(np.where(slots < 0, -1, lists.ids[slots]))
