"""Brings full rows from the host to the card, into a pool of their own."""

from dataclasses import replace

import numpy as np

from warpbook.index.codecs.pool import PAGE, Pool
from warpbook.index.ivf.lists import StoredVectors
from warpbook.index.ivf.structs import ROWS, FetchedRows
from warpbook.runtime.arrays import Array, address, to_host
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, ceil_div, launch
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import upload


def fetched(card: Card, vectors: StoredVectors, slots: Array) -> Pool:
    """Its n-th slot has the row in the n-th of these C-contiguous `slots`, unless that is -1."""
    host, pool, pages = vectors.host_rows, vectors.codec.empty_pool(cp), ceil_div(slots.size, PAGE)
    assert host is not None
    (_, pieces, _, piece_bytes), row_bytes = pool.pages.shape, host.codes.shape[1]
    allocate = cp.empty if pool.body_bytes == pieces * piece_bytes else cp.zeros
    tails = None if pool.tails is None else cp.empty(pages * PAGE, np.uint32)
    pool = replace(pool, pages=allocate((pages, pieces, PAGE, piece_bytes), np.uint8), tails=tails)
    if not slots.size:
        return pool
    source, numbers = address(host.codes), vectors.pool.pages
    if host.file is not None:  # which only the host can read. Each row is read once, and in order.
        listed = to_host(slots).ravel()
        wanted, places = np.unique(vectors.numbers_at(cp.asarray(listed[listed >= 0])), return_inverse=True)
        source, numbers, slots = upload(host.rows_at(wanted)), None, np.full(len(listed), -1)
        slots[listed >= 0] = places
        slots = cp.asarray(slots)
    rows = FetchedRows(
        source=source,
        numbers=numbers,
        slots=slots,
        pages=pool.pages,
        tails=tails,
        count=slots.size,
        row_bytes=row_bytes,
        body_bytes=pool.body_bytes,
        pieces=pieces,
    )
    launch(card, ROWS, f"fetch_rows<{'u8' if pool.body_bytes % 4 else 'u32'}>", WARP * slots.size, rows)
    return pool
