"""Puts coded rows at the ends of their lists on a GPU, with kernels/append.cu."""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from warpbook.index.codecs.pool import Pool
from warpbook.index.ids import Numbering, made
from warpbook.index.ivf import plan
from warpbook.index.ivf.lists import Batch, Lists, changed
from warpbook.index.ivf.structs import APPEND, AppendedRows, PoolCopy, padded
from warpbook.runtime.arrays import Array, is_cupy, to_host
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import Kernel, c_type, ceil_div, kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import chunk_slices
from warpbook.runtime.structs import scratch

MAX_COUNTS = 1 << 24  # entries in one launch's table of segments by lists: 64 MB
ROW_LANES = 8  # that copy a row
PIECE_TYPES = {1: "u8", 4: "u32", 16: "uint4"}  # by their bytes
NO_POOL = PoolCopy(rows=None, pages=None, row_tails=None, tails=None, pieces=0, piece_bytes=0)


def kernels_for(id_type: DTypeLike, piece_bytes: int) -> list[tuple[Path, str]]:
    scatter = f"scatter_rows<{c_type(id_type)}, {PIECE_TYPES[piece_bytes]}>"
    return [(APPEND, name) for name in ("rank_rows", "allocate_pages", scatter)]


def append(card: Card, lists: Lists, batch: Batch) -> Lists:
    """Only ids on the host make it wait."""
    rows, nlist, on_host = len(batch.labels), lists.nlist, not is_cupy(lists.ids)
    if not 0 < rows <= (most := plan.SEGMENT * max(1, MAX_COUNTS // nlist)):
        for part in chunk_slices(rows, most):
            codes = tuple(x[part] for x in batch.codes)
            lists = append(card, lists, Batch(batch.labels[part], codes, made(batch.ids)[part]))
        return lists

    if isinstance(batch.ids, Numbering):
        ids, first_id = batch.ids.unwritten(), batch.ids.first
    else:
        ids, first_id = None if on_host else cp.ascontiguousarray(cp.asarray(batch.ids), np.int64), None
    copies = [*map(_pool_copy, batch.codes, lists.pools), NO_POOL]
    first_new = scratch(8 * nlist + 4 * rows + 4 * nlist * ceil_div(rows, plan.SEGMENT))
    ranks = first_new.data.ptr + 8 * nlist
    appended = AppendedRows(
        labels=cp.ascontiguousarray(batch.labels, np.int32),
        ids=ids,
        first_id=first_id or 0,
        counts_up=first_id is not None,
        codes=copies[0],
        full_rows=copies[1],
        old=lists.ledger,
        ledger=cp.empty(2 * nlist + 1, np.int64),
        ranks=ranks,
        counts=ranks + 4 * rows,
        first_new=first_new,
        owners=lists.owners,
        pool_ids=None if on_host else lists.ids,
        slots=cp.empty(rows, np.int64) if on_host else None,
        rows=rows,
        nlist=nlist,
    )
    arguments, stream = bytes(appended), cp.cuda.get_current_stream().ptr
    steps = _kernels(card, lists.ids.dtype, copies[0].piece_bytes)
    for step, threads in zip(steps, (rows, nlist, ROW_LANES * rows), strict=True):
        step.enqueue(stream, ceil_div(threads, step.threads), arguments)
    if on_host:
        lists.ids[appended.slots.get()] = to_host(made(batch.ids))
    return changed(lists, ledger=appended.ledger, stored=lists.stored + rows)


@cache
def _kernels(card: Card, id_type: DTypeLike, piece_bytes: int) -> list[Kernel]:
    return [kernel(card, *wanted) for wanted in kernels_for(id_type, piece_bytes)]


def _pool_copy(batch: Array, pool: Pool) -> PoolCopy:
    (_, pieces, _, piece_bytes), tails = pool.pages.shape, None
    if pool.tails is not None:
        batch, tails = batch[:, : pool.body_bytes].copy(), batch[:, pool.body_bytes :].copy()
    batch = padded(batch, pieces * piece_bytes)
    return PoolCopy(
        rows=batch, pages=pool.pages, row_tails=tails, tails=pool.tails, pieces=pieces, piece_bytes=piece_bytes
    )
