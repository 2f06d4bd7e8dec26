"""Launches the searches of all lists that read only the rows which a filter permits."""

import numpy as np

from warpbook.index.codecs.pool import PAGE
from warpbook.index.ivf import plan
from warpbook.index.ivf.probing import wait_for
from warpbook.index.ivf.rounds import NO_FILTER, Rounds, best_rows
from warpbook.index.ivf.scanning import Scanner
from warpbook.index.ivf.structs import PERMITTED, AllowedRows, BestRows, Sweep
from warpbook.runtime.arrays import Array
from warpbook.runtime.kernels import ceil_div, kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import upload
from warpbook.runtime.workspace import Workspace, alarm_raised
from warpbook.search.filters import DeviceFilter, Marked, OwnSets
from warpbook.search.vectors import Found, NotFiniteError

SWEPT, SHARERS = 1024, 8  # as in permitted.cu
SWEEPING_BLOCKS = 8  # that fill a multiprocessor
SPLIT_BYTES = 1 << 20  # for the best rows of a sweep's blocks, where the caller sets no budget
STAGED_BYTES = 32 << 10  # of a block's queries. More would leave room for too few blocks.


class Sweeping(Rounds):
    """A sweep in place of the rounds, for a replay."""

    def most_bytes(self, count: int) -> int:
        return SPLIT_BYTES

    def launch(
        self, workspace: Workspace, _: Array, queries: Array, found: Found, hidden: Array, filter: bytes | None = None
    ) -> Array:
        best = best_rows(workspace, self.view, found, self.kept)[0]
        return _launch_sweep(workspace, self.scanner._replace(hidden=hidden), queries, NO_FILTER, best, SPLIT_BYTES)


def sweep(scanner: Scanner, queries: Array, filter: DeviceFilter, best: BestRows, budget: int) -> None:
    """For a few queries, or ones with `Marked` sets of their own: the whole card looks through all rows for each."""
    wait_for(_launch_sweep(Workspace(), scanner, queries, filter, best, budget))


def _launch_sweep(
    workspace: Workspace, scanner: Scanner, queries: Array, filter: DeviceFilter, best: BestRows, budget: int
) -> Array:
    card, scan, count, is_shared = scanner.card, scanner.describe(queries), len(queries), best.spill is None
    addresses, most = PAGE * len(scanner.lists.directory.pages), SWEEPING_BLOCKS * card.sm_count // count
    splits = max(1, min(ceil_div(addresses, SWEPT), most, budget // (8 * count * best.k))) if is_shared else 1
    found, wanted = workspace.empty((count * best.k * splits,), np.uint64), workspace.empty((count,), np.int32)
    shares = Sweep(found=found, addresses=addresses, splits=splits, wanted=wanted, alarm=workspace.alarm())
    measure, shared = kernel(card, PERMITTED, f"sweep_rows<{scanner.codec.c_name}>"), 8 * best.capacity * is_shared
    workspace.launch(measure, count * splits, scan, filter, best, shares, shared=shared)
    workspace.launch(kernel(card, PERMITTED, "merge_sweep"), count, scan, best, shares, shared=shared)
    return wanted


def in_own_sets(scanner: Scanner, queries: Array, filter: DeviceFilter, best: BestRows, sets: OwnSets) -> None:
    """For queries that each have their own `allow` set, which is small unless they are all `Marked`."""
    if isinstance(sets[0], Marked):
        return sweep(scanner, queries, filter, best, SPLIT_BYTES)
    if SHARERS * best.capacity > plan.SHARED_ENTRIES and best.spill is None:
        best = best.replaced(spill=cp.empty((len(queries), best.capacity), np.uint64))
    stride = queries.shape[1] + (4 - queries.shape[1]) % 8  # an odd number of loads, so that queries share no bank
    stride *= SHARERS * 4 * stride <= STAGED_BYTES
    (order, firsts), (ids, slots) = _sharers(sets.places), scanner.lists.by_id
    allowed = AllowedRows(
        queries=upload(order),
        firsts=upload(firsts),
        ids=ids,
        slots=slots,
        rows=len(ids),
        query_stride=stride,
        not_finite=Workspace().alarm(),
    )
    shared = SHARERS * (4 * stride + 8 * best.capacity * (best.spill is None))
    select = kernel(scanner.card, PERMITTED, f"select_allowed<{scanner.codec.c_name}>")
    select(len(firsts) - 1, scanner.describe(queries), filter, best, allowed, shared=shared)
    if alarm_raised():
        raise NotFiniteError


def _sharers(sets: Array) -> tuple[Array, Array]:
    """The queries in the order of their sets, and where each block's begin. A set's blocks are of like size."""
    counts = np.bincount(sets)
    blocks = -(-counts // SHARERS)
    own = np.repeat(np.arange(len(counts)), blocks)
    later = blocks.cumsum()[own] - np.arange(len(own))  # blocks of its set, from this one on
    firsts = counts.cumsum()[own] - later * counts[own] // blocks[own]
    narrow = sets.astype(np.min_scalar_type(len(counts)))  # which NumPy sorts by radix
    return np.argsort(narrow, kind="stable").astype(np.int32), np.append(firsts, len(sets))
