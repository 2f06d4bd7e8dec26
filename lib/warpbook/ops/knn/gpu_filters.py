"""How a search on the GPU applies `allow=` and `deny=`.

What all queries share is a mask, which the scan applies. Sets for single queries are taken in one of three ways: a set
that is large or common gets a masked search of its own, a small `allow` is measured row by row, and a small `deny` is
struck from a search for that many more rows.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from warpbook.ops.knn import plan, reranking
from warpbook.ops.knn.request import Request
from warpbook.runtime.arrays import Array, array_module
from warpbook.runtime.call import Call
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import scratch_budget
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.filters import Filter, IdSet, RowFilter, ids_on
from warpbook.search.merging import extend
from warpbook.search.vectors import Blocks, Found, require_finite

OWN_SEARCH_PAIRS = 1 << 19  # measuring this many takes about as long as a masked search of its own does


class Batch(NamedTuple):
    """Some of the queries, searched in the same way."""

    members: Array  # their numbers, on the GPU
    request: Request
    own: RowFilter  # what the request's mask leaves to do for each query; false if nothing
    longest: int  # of its `allow` sets if it has any, or else of its `deny` sets


def with_mask(request: Request, permitted: RowFilter) -> Request:
    if not permitted:
        return request
    require_finite(request.queries, "queries")  # there may be no row to measure them against
    return request._replace(mask=permitted.mask(slice(0, request.rows), cp))


def batches(request: Request, permitted: RowFilter, k: int) -> Iterator[Batch]:
    """`request` has the mask of what all queries share."""
    own, xp = permitted.filter.per_query, array_module(request.queries)

    def batch(members: list[int], mask: Array | None, left: Filter, longest: int) -> Batch:
        part = request._replace(queries=request.queries[xp.asarray(members)], mask=mask, progress=False)
        return Batch(cp.asarray(members), part, RowFilter(left, permitted.ids), longest)

    by_size, budget = defaultdict[int, list[int]](list), scratch_budget(request.card, request.max_memory)
    fit = budget // plan.BYTES_PER_ID
    largest_set = fit if own.allow is not None else plan.most_denied(k, budget)
    for members, sets in own.groups(len(request.queries)):
        deciding: Any = sets.deny if sets.allow is None else sets.allow
        if len(deciding) * len(members) >= OWN_SEARCH_PAIRS or len(deciding) > largest_set:
            yield batch(
                members, RowFilter(sets, permitted.ids, request.mask).mask(slice(0, request.rows), cp), Filter(), 0
            )
        else:
            by_size[max(len(deciding), 32).bit_length()] += members  # within a factor of two, so that padding is slight
    for members in by_size.values():
        sets = own.of(members)
        longest = max(map(len, sets.deny if sets.allow is None else sets.allow))  # type: ignore[arg-type]
        for span in chunk_slices(len(members), max(1, fit // max(1, longest))):
            yield batch(members[span], request.mask, sets.of(span), longest)


def measure_allowed(batch: Batch, k: int) -> Blocks:
    _, request, own, longest = batch
    if not longest:
        return
    card, queries, segments, metric = request[:4]
    allowed: tuple[IdSet, ...] = own.filter.allow  # type: ignore[assignment]
    ids = np.full((len(allowed), longest), -1, np.int64)
    for row, id_set in zip(ids, allowed, strict=True):
        row[: len(id_set)] = ids_on(id_set, None)
    candidates = _rows_with(cp.asarray(ids), own.ids, request.mask, request.rows)
    if own.filter.deny is not None:
        RowFilter(Filter(deny=own.filter.deny), own.ids).drop_denied(card, candidates)

    best: Found | None = None
    start = 0
    for rows, _ in segments:
        here = cp.where((candidates >= start) & (candidates < start + len(rows)), candidates - start, -1)
        found = reranking.nearest_among(Call(card), queries, rows, here, k, metric, request.max_memory)
        best = extend(best, found, start, k, metric)
        start += len(rows)
    assert best is not None
    yield slice(0, len(queries)), best


def _rows_with(wanted: Array, ids: Array | None, mask: Array | None, rows: int) -> Array:
    """For each row of `wanted` ids, the numbers of the permitted rows that have them, among -1s."""
    if ids is None:
        known = (wanted >= 0) & (wanted < rows)
        return cp.where(known if mask is None else known & mask[wanted.clip(0, rows - 1)], wanted, -1)
    numbers = cp.arange(rows) if mask is None else cp.flatnonzero(mask)
    numbers = numbers[cp.argsort(ids[numbers])]
    ascending = ids[numbers]
    first, last = (cp.searchsorted(ascending, wanted, side=side) for side in ("left", "right"))
    places = first[..., None] + cp.arange(max(1, int((last - first).max())))  # several rows may have the same id
    numbers = cp.concatenate([numbers, cp.full(1, -1, np.int64)])
    return numbers[cp.where(places < last[..., None], places, -1)].reshape(len(wanted), -1)
