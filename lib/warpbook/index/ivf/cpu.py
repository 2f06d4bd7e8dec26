"""The `Engine` in NumPy. Scores are negated similarities or squared distances, so that lower is always better."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from warpbook.index.codecs.pool import PAGE
from warpbook.index.ivf.engine import RowSource, SearchView
from warpbook.index.ivf.lists import Batch, Lists, StoredVectors
from warpbook.index.ivf.quantizer import Design
from warpbook.index.shortlists import growths, in_order_of
from warpbook.index.stopping import Rule, levels_of, probes_for
from warpbook.ops.knn import nearest_among
from warpbook.runtime.arrays import Array
from warpbook.runtime.call import Call
from warpbook.runtime.memory import require_host_memory
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.filters import Filter
from warpbook.search.ranges import RangeCollector
from warpbook.search.vectors import Found, NotFiniteError

BLOCK_VALUES = 1 << 20  # decoded values, or scores, held at a time
CACHED_BYTES = 1 << 19  # of codes, estimated at a time: what is made of them stays in the processor's cache
SHARED_VISITS = 4  # to each list. From here it is quicker to decode a list once and multiply, than to go by query.
NOTHING = np.uint64(2**64 - 1)


class Scored(NamedTuple):
    """Some rows' scores for some queries."""

    queries: Array
    addresses: Array
    scores: Array  # float32 (queries, addresses)


class CpuEngine:
    xp: Any = np

    def compile_ahead(self, design: Design, id_storage: str) -> None:
        """There is nothing to compile."""

    def unit_rows(self, x: Array) -> Array:
        norms = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64))[:, None]
        with np.errstate(invalid="ignore"):
            return (x / np.where(norms == 0, 1, norms)).astype(np.float32)

    def append(self, lists: Lists, batch: Batch) -> Lists:
        ledger = lists.ledger.copy()
        sizes, last_pages, used = ledger[: lists.nlist], ledger[lists.nlist : -1], ledger[-1:]
        order = np.argsort(batch.labels, kind="stable")
        labels, added = batch.labels[order], np.bincount(batch.labels, minlength=lists.nlist)
        numbers, places = np.divmod(sizes[labels] + np.arange(len(labels)) - labels.searchsorted(labels), PAGE)

        opens_page = places == 0
        in_last_page = numbers * PAGE < sizes[labels]
        pages = np.where(in_last_page, last_pages[labels], used + opens_page.cumsum() - 1)
        lists.owners[pages[opens_page]] = np.column_stack([labels, numbers])[opens_page]
        for pool, codes in zip(lists.pools, batch.codes, strict=True):
            pool.pages[pages, 0, places] = codes[order]
        lists.ids[pages * PAGE + places] = batch.ids[order]

        last_pages[added > 0] = pages[added.cumsum()[added > 0] - 1]
        sizes += added
        used += opens_page.sum()
        return replace(lists, ledger=ledger, stored=lists.stored + len(labels))

    def hide(self, lists: Lists, shared: Filter) -> tuple[Array, int]:
        pages = np.arange(lists.ledger[-1])
        live = lists.live(pages, lists.dead)
        permitted = shared.mask(lists.ids[: live.size].astype(np.int64, copy=False)).reshape(live.shape)
        hidden = np.zeros(len(lists.ids), bool) if lists.dead is None else lists.dead.copy()
        hidden[: live.size] |= (live & ~permitted).ravel()
        return hidden, int(np.count_nonzero(live & permitted))

    def locate(self, lists: Lists, ids: Array) -> tuple[Array, Array]:
        pages = np.arange(lists.ledger[-1])
        slots = np.flatnonzero(np.isin(lists.ids[: len(pages) * PAGE], ids) & lists.live(pages, lists.dead).ravel())
        slots = np.append(slots[np.lexsort((slots, lists.labels_at(slots), lists.ids[slots]))], 0)
        places = lists.ids[slots[:-1]].searchsorted(ids)
        return slots[places], (lists.ids[slots[places]] == ids) & (places < len(slots) - 1)

    def decode(self, vectors: StoredVectors, slots: Array) -> Array:
        codec, _, lists = vectors
        require_host_memory((len(slots), codec.dim), np.float32, "the result")
        rows = np.empty((len(slots), codec.dim), np.float32)
        for part in chunk_slices(len(slots), max(1, BLOCK_VALUES // codec.dim)):
            rows[part] = codec.decode(vectors.codes_at(slots[part]), lists.labels_at(slots[part]))
        return rows

    def probed_lists(self, view: SearchView, queries: Array, budget: int) -> Array:
        return _probes(view, queries, budget, view.nprobe)[0]

    def levels(self, view: SearchView, queries: Array, budget: int) -> Array:
        return _probes(view, queries, budget, view.nprobe)[1]

    def nearest(
        self,
        view: SearchView,
        queries: Array,
        out: Found,
        budget: int,
        rule: Rule | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Array | None:
        (probes, levels), lists = _probes(view, queries, budget, view.nprobe), view.lists
        k = max(kept := min(out[1].shape[1], lists.count), rule.watched if rule else 0)
        best = _best(_Scan(view, queries, budget).probed(probes, k=k), len(queries), k)
        if rule is None:
            _report(view, best, out)
            return None
        watched = best[:, rule.watched - 1]
        wanted = probes_for(rule, levels, np.where(watched == NOTHING, np.inf, _key_scores(watched)), lists.nlist)
        _report(view, best := best[:, :kept], out)

        # An exact search is quicker for all lists. The others go on from where they stopped.
        going_on = np.flatnonzero((wanted > rule.first) & (wanted < lists.nlist))
        for part in chunk_slices(len(going_on), max(1, budget // (64 * int(wanted[going_on].max(initial=1))))):
            some, k = going_on[part], kept
            own = view._replace(filter=view.filter.of(some.tolist()) if view.filter else view.filter)
            probes = _probes(own, queries[some], budget, wanted[some], rule.first)[0]
            more = _best(_Scan(own, queries[some], budget).probed(probes, k=k), len(some), k)
            merged = np.sort(np.hstack([best[some], more]))[:, :k]
            _report(own, merged, found := (out[0][some], out[1][some]))
            out[0][some], out[1][some] = found
        return wanted * (wanted == lists.nlist) if wanted.max() == lists.nlist else None

    def rescore(
        self, view: SearchView, queries: Array, listed: Found, out: Found, budget: int, misses: float = 0
    ) -> Array | None:
        slots, sign = (
            np.broadcast_to(listed[1], (len(queries), listed[1].shape[1])),
            -1 if view.quantizer.inner_product else 1,
        )
        k = slots.shape[1] if misses else min(out[1].shape[1], slots.shape[1])
        addresses = (
            np.where(slots < 0, -1, view.lists.addresses_at(np.maximum(slots, 0))) if view.of_full_rows else None
        )
        if addresses is not None and k and not view.filter:
            source, metric = RowSource(self, view.vectors), view.quantizer.metric
            distances, found = nearest_among(Call("cpu"), queries, source, addresses, k, metric, budget)
            best = np.where(found < 0, NOTHING, _keys(sign * distances, found))
        else:
            best = _best(_Scan(view, queries, budget).listed(own[own >= 0] for own in slots), len(queries), k)
        _report(view, best[:, : out[1].shape[1]], out)
        if not misses:
            return None
        refined = in_order_of(addresses, found, np.where(found < 0, np.inf, sign * distances))
        return growths(sign * listed[0], refined, out[1].shape[1], misses)

    def nearest_allowed(self, view: SearchView, queries: Array, out: Found) -> None:
        if not np.isfinite(queries).all():
            raise NotFiniteError
        scan, k = _Scan(view, queries, 64 * BLOCK_VALUES), min(out[1].shape[1], view.lists.count)
        _report(view, _best(scan.allowed(), len(queries), k), out)

    def within(
        self, view: SearchView, queries: Array, limit: float, hits: RangeCollector, budget: int
    ) -> Iterator[tuple[Array, Array, Array]]:
        sign, probes = -1 if view.quantizer.inner_product else 1, self.probed_lists(view, queries, budget)
        scan = _Scan(view, queries, budget)
        for numbers, addresses, scores in scan.probed(probes, limit=sign * limit):
            query, row = np.nonzero(scores <= np.float32(sign * limit))
            if hits.reserve(len(row)):
                ids = view.lists.ids_at(view.lists.slots_at(addresses[row]))
                yield numbers[query], sign * scores[query, row] + 0, ids


def _probes(view: SearchView, queries: Array, budget: int, nprobe: Array, skipped: int = 0) -> tuple[Array, Array]:
    """Each query's nearest centres but for the first few, and its levels. Ties go to the lower list.

    If each has its own `nprobe`, -1 fills the rest.
    """
    (origin, centred, squares), inner_product = view.quantizer.wide_centres, view.quantizer.coarse.inner_product
    queries, most = view.quantizer.rotated(queries), int(np.max(nprobe))
    probes, levels = np.empty((len(queries), most - skipped), np.int64), np.empty((len(queries), 4), np.float32)
    for rows in chunk_slices(len(queries), max(1, min(BLOCK_VALUES, budget // 64) // len(centred))):
        scores = _scores(queries[rows], origin, centred, inner_product, squares)
        if not np.isfinite(scores).all():
            raise NotFiniteError
        keys = np.sort(np.partition(_keys(scores, np.arange(len(centred))), most - 1)[:, :most])
        probes[rows], mean = keys[:, skipped:].astype(np.uint32), scores.mean(axis=1, dtype=np.float64)
        ends = _key_scores(keys[:, 0]), _key_scores(keys[:, -1])
        levels[rows] = levels_of(*ends, mean, queries[rows], view.quantizer.centre_length)
    if np.ndim(nprobe):
        probes[np.arange(skipped, most) >= nprobe[:, None]] = -1
    return probes, levels


class _Scan:
    """Scores the rows of one pool for a chunk of queries."""

    def __init__(self, view: SearchView, queries: Array, budget: int) -> None:
        self.view, (self.codec, self.pool, self.lists), self.queries = view, view.vectors, view.turned(queries)
        self.inner_product = view.quantizer.inner_product
        self.block_values = min(BLOCK_VALUES, budget // 64)  # a score passes through several 8-byte copies
        self.block_rows = max(PAGE, self.block_values // self.codec.dim)

    def probed(self, probes: Array, k: int = 0, limit: float = np.inf) -> Iterator[Scored]:
        """At least the rows that could be among a query's best `k`, or else within `limit`."""
        if not self.lists.count:
            return
        visits = np.flatnonzero(probes >= 0)
        if not self.view.filter and len(visits) >= SHARED_VISITS * len(np.unique(probes.ravel()[visits])):
            yield from self._by_list(probes, visits, k)
            return
        for query, lists in enumerate(probes):
            candidates = self._candidates(query, lists[lists >= 0], k, limit)
            for part in chunk_slices(len(candidates), self.block_rows):
                yield self.measured(query, candidates[part])

    def allowed(self) -> Iterator[Scored]:
        """Each query's rows in its own `allow` set."""
        (ids, slots), sets = self.lists.by_id, self.view.filter.allow
        assert isinstance(sets, tuple)
        return self.listed(
            slots[_ranges(ids.searchsorted(own.ids), ids.searchsorted(own.ids, "right"))] for own in sets
        )

    def listed(self, slots_by_query: Iterator[Array]) -> Iterator[Scored]:
        for query, slots in enumerate(slots_by_query):
            addresses = self.lists.addresses_at(slots[self._permitted(query, slots)])
            for part in chunk_slices(len(addresses), self.block_rows):
                yield self.measured(query, addresses[part])

    def measured(self, query: int, addresses: Array) -> Scored:
        slots, vector = self.lists.slots_at(addresses), self.queries[query].astype(np.float64)
        labels = self.lists.labels_at(slots)
        origins, residuals, own_terms = self._decoded(slots, labels)
        with np.errstate(over="ignore"):
            terms = (origins + residuals) * -vector if self.inner_product else np.square(vector - origins - residuals)
            scores = np.maximum(terms.sum(axis=1) + own_terms, -np.inf if self.inner_product else 0)
            return Scored(np.array([query]), addresses, scores.astype(np.float32)[None])

    def _decoded(self, slots: Array, labels: Array) -> tuple[Array, Array, Array]:
        """The rows' origins and residuals, and what each adds to its score."""
        codes, origins = self.view.vectors.codes_at(slots), self.codec.origins[labels]
        if self.inner_product and not self.codec.is_residual:  # a centre of unit length would swamp a short row
            return np.zeros_like(origins), self.codec.decode(codes, labels).astype(np.float64), 0
        residuals = self.codec.residuals(codes, labels, np.float64)
        return origins, residuals, self.codec.score_terms(codes, residuals) if self.codec.has_term else 0

    def _permitted(self, query: int, slots: Array) -> Array:
        permitted = self.view.filter.of(query).mask(self.lists.ids_at(slots))
        return permitted if self.view.hidden is None else permitted & ~self.view.hidden[slots]

    @np.errstate(over="ignore", invalid="ignore", under="ignore")
    def _candidates(self, query: int, lists: Array, k: int, limit: float) -> Array:
        """The addresses that float32 cannot rule out. Unused slots hold anything, and an overflow rules out nothing."""
        first_page = self.lists.directory.first_page
        places = _ranges(first_page[lists], first_page[lists + 1])
        pages = self.lists.directory.pages[places].astype(np.int64)
        labels, live = self.lists.owners[pages, 0], self.lists.live(pages, self.view.hidden)
        if self.view.filter:
            live &= self._permitted(query, pages[:, None] * PAGE + np.arange(PAGE))
        lower, upper = np.empty((2, *live.shape), np.float32)
        for part in chunk_slices(len(pages), max(1, CACHED_BYTES // (PAGE * self.codec.code_size))):
            codes = self.pool.pages[pages[part], 0]
            scores, slack = self.codec.estimate(codes, labels[part], self.queries[query], self.inner_product)
            lower[part], upper[part] = scores - slack, scores + slack
        if k and k < len(upper := upper[live]):
            limit = np.partition(upper, k - 1)[k - 1]
        page, place = np.nonzero(live & ~(lower > limit))
        return places[page] * PAGE + place

    def _by_list(self, probes: Array, visits: Array, k: int) -> Iterator[Scored]:
        lists, hidden, visits = self.lists, self.view.hidden, visits[np.argsort(probes.ravel()[visits])]
        probed, firsts = np.unique(probes.ravel()[visits], return_index=True)
        for label, its_queries in zip(probed, np.split(visits // probes.shape[1], firsts[1:]), strict=True):
            for rows in chunk_slices(lists.sizes[label], self.block_rows):
                addresses = lists.directory.first_page[label] * PAGE + np.arange(rows.start, rows.stop)
                addresses = addresses if hidden is None else addresses[~hidden[lists.slots_at(addresses)]]
                slots = lists.slots_at(addresses)
                origin, residuals, terms = self._decoded(slots, label)
                squares = np.einsum("ij,ij->i", residuals, residuals)
                for part in chunk_slices(
                    len(its_queries), max(1, self.block_values // (len(slots) + k + self.codec.dim))
                ):
                    some = its_queries[part]
                    scores = _scores(self.queries[some], origin, residuals, self.inner_product, squares, terms)
                    yield Scored(some, addresses, scores)


def _best(blocks: Iterator[Scored], queries: int, k: int) -> Array:
    """Each query's lowest k keys, in order."""
    best = np.full((queries, k), NOTHING)
    for numbers, addresses, scores in blocks:
        keys = _keys(scores, addresses)
        best[numbers] = np.partition(np.hstack([best[numbers], keys]), k - 1)[:, :k]
    best.sort()
    return best


def _report(view: SearchView, best: Array, out: Found) -> None:
    (distances, ids), found, k = out, best != NOTHING, best.shape[1]
    distances[:], ids[:] = np.finfo(np.float32).max, -1
    distances[:, :k][found] = _key_scores(best[found])
    slots = view.lists.slots_at(best[found].astype(np.uint32))
    ids[:, :k][found] = slots if view.gives_slots else view.lists.ids[slots]
    if view.quantizer.inner_product:
        np.subtract(0, distances, out=distances)


def _ranges(starts: Array, stops: Array) -> Array:
    """All of them, one after another."""
    counts = stops - starts
    return np.repeat(stops - counts.cumsum(), counts) + np.arange(counts.sum())


@np.errstate(over="ignore", invalid="ignore")
def _scores(
    queries: Array, origin: Array, residuals: Array, inner_product: bool, squares: Array, terms: Array = 0
) -> Array:
    """Of every pair. `squares` are the residuals' squared lengths, and `terms` what each adds to its scores."""
    queries = queries.astype(np.float64)
    if inner_product:
        return (terms - (queries @ origin)[:, None] - queries @ residuals.T).astype(np.float32)
    queries -= origin
    distances = np.square(queries).sum(axis=1)[:, None] + squares - 2 * queries @ residuals.T
    return np.maximum(distances + terms, 0).astype(np.float32)


def _keys(scores: Array, addresses: Array) -> Array:
    """Integers that sort by score, then by list, then by the order of adding."""
    bits = (scores + np.float32(0)).view(np.uint32)
    ordered = np.where(bits >> 31, ~bits, bits | np.uint32(2**31))
    return ordered.astype(np.uint64) << 32 | addresses.astype(np.uint64)


def _key_scores(keys: Array) -> Array:
    ordered = (keys >> 32).astype(np.uint32)
    return np.where(ordered >> 31, ordered ^ np.uint32(2**31), ~ordered).view(np.float32)
