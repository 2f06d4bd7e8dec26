"""Brings full rows from the host to the card, into a pool of their own."""

from dataclasses import replace

import numpy as np

from warpbook.index.codecs.pool import PAGE, Pool
from warpbook.index.ivf.host_rows import HostRows
from warpbook.index.ivf.lists import Lists, StoredVectors
from warpbook.index.ivf.structs import ROWS, FetchedRows
from warpbook.runtime.arrays import Array, to_host
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, ceil_div, kernel, launch
from warpbook.runtime.lazy import cp
from warpbook.runtime.pinning import address_on_card
from warpbook.runtime.streaming import upload
from warpbook.runtime.workspace import Workspace
from warpbook.search.sources import distinct_rows

FEW_ROWS = 1 << 15  # cross the bus sooner than they are sorted
BLOCKS_A_SM = 2  # fill the bus, and read the rows more nearly in order than more would


def fetching_bytes(host: HostRows) -> int:
    """The scratch for each slot: its row, which from a file is also gathered, its padding, and sorting its number."""
    return host.shape[1] + 40 if host.file is None else 2 * host.shape[1] + 100


def can_record(lists: Lists, rows: int) -> bool:
    """Whether so many full rows reach the card by launches alone."""
    return 0 < rows <= FEW_ROWS and not (lists.host_rows and lists.host_rows.file)


def fetched(card: Card, vectors: StoredVectors, slots: Array) -> Pool:
    """Its n-th slot has the row in the n-th of these C-contiguous `slots`, unless that is -1."""
    return _fetched(card, Workspace(), vectors, slots, None)


def fetched_once(card: Card, workspace: Workspace, vectors: StoredVectors, slots: Array) -> tuple[Pool, Array]:
    """With each row's place in the pool, which those share that several queries want."""
    places = workspace.empty(slots.shape, np.uint32)
    return _fetched(card, workspace, vectors, slots, places), places


def _fetched(card: Card, workspace: Workspace, vectors: StoredVectors, slots: Array, places: Array) -> Pool:
    host, pool, count = vectors.host_rows, vectors.codec.empty_pool(cp), slots.nbytes // slots.itemsize
    assert host is not None
    pages = workspace.empty((ceil_div(count, PAGE), *pool.pages.shape[1:]), np.uint8)
    tails = None if pool.tails is None else workspace.empty((len(pages) * PAGE,), np.uint32)
    source, numbers = address_on_card(host.codes), vectors.pool.pages
    if host.file is not None and count:  # which only the host can read
        wanted = cp.where(slots < 0, slots, numbers.view(np.uint32).ravel()[slots])
        wanted, slots = distinct_rows(wanted.get() if count <= FEW_ROWS else wanted)
        source, numbers, slots = upload(host[to_host(wanted)]), None, cp.asarray(slots)
    sorts = places is not None and host.file is None and count > FEW_ROWS
    requests = cp.empty(count, np.uint64) if sorts else None
    rows = FetchedRows(
        source=source,
        numbers=numbers,
        slots=slots,
        requests=requests,
        pages=pages,
        tails=tails,
        places=places,
        count=count,
        row_bytes=host.shape[1],
        body_bytes=pool.body_bytes,
        pieces=pages.shape[1],
    )
    if requests is not None:  # in order, rows also share the translations of their addresses
        launch(card, ROWS, "list_requests", count, rows)
        requests.sort()
    fetch = kernel(card, ROWS, f"fetch_rows<{'u8' if pool.body_bytes % 4 else 'u32'}>")
    if count:
        workspace.launch(fetch, min(ceil_div(WARP * count, fetch.threads), BLOCKS_A_SM * card.sm_count), rows)
    return replace(pool, pages=pages, tails=tails)
