"""Appending and searching in NumPy. `gpu.py` has the same public names."""

from dataclasses import replace

import numpy as np

from warpbook.index.codecs.quantizer import Quantizer
from warpbook.index.ivf.lists import PAGE, Lists
from warpbook.runtime.arrays import Array
from warpbook.runtime.streaming import chunk_slices

BLOCK_VALUES = 1 << 20  # decoded values, or scores, held at a time
NOTHING = np.uint64(2**64 - 1)


def wait() -> None:
    """NumPy has finished when it returns."""


def unit_rows(card: None, x: Array) -> Array:
    """A row of zeros stays as it is."""
    norms = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64))[:, None]
    with np.errstate(invalid="ignore"):
        return (x / np.where(norms == 0, 1, norms)).astype(np.float32)


def append(card: None, lists: Lists, labels: Array, codes: Array, ids: Array) -> Lists:
    """Puts each row at the end of its list. The pool must have room."""
    ledger = lists.ledger.copy()
    sizes, last_pages, used = ledger[: lists.nlist], ledger[lists.nlist : -1], ledger[-1:]
    order = np.argsort(labels, kind="stable")
    labels, added = labels[order], np.bincount(labels, minlength=lists.nlist)
    numbers, places = np.divmod(sizes[labels] + np.arange(len(labels)) - labels.searchsorted(labels), PAGE)

    opens_page = places == 0
    in_last_page = numbers * PAGE < sizes[labels]
    pages = np.where(in_last_page, last_pages[labels], used + opens_page.cumsum() - 1)
    lists.owners[pages[opens_page]] = np.column_stack([labels, numbers])[opens_page]
    lists.codes[pages, :, places] = codes[order]
    lists.ids[pages * PAGE + places] = ids[order]

    last_pages[added > 0] = pages[added.cumsum()[added > 0] - 1]
    sizes += added
    used += opens_page.sum()
    return replace(lists, ledger=ledger, count=lists.count + len(labels))


def search(
    card: None, quantizer: Quantizer, lists: Lists, queries: Array, probes: Array, out: tuple[Array, Array], budget: int
) -> None:
    """Fills `out` with the distances and ids of the best rows in the lists that each query probes."""
    distances, ids = out
    k = min(ids.shape[1], lists.count)
    pages, first_page = lists.directory
    best = np.full((len(queries), k), NOTHING)
    block_values = min(BLOCK_VALUES, budget // 64)  # a score passes through several 8-byte copies

    visits = np.argsort(probes, axis=None)
    probed, firsts = np.unique(probes.ravel()[visits], return_index=True)
    for label, visitors in zip(probed, np.split(visits // probes.shape[1], firsts[1:]), strict=True):
        for rows in chunk_slices(lists.sizes[label], max(PAGE, block_values // quantizer.dim)):
            addresses = first_page[label] * PAGE + np.arange(rows.start, rows.stop)
            residuals = quantizer.residuals(lists.codes_at(_slots(pages, addresses))).astype(np.float64)
            for some in chunk_slices(len(visitors), max(1, block_values // (len(addresses) + k + quantizer.dim))):
                scores = _scores(queries[visitors[some]], quantizer.origins[label], residuals, quantizer.inner_product)
                merged = np.hstack([best[visitors[some]], _keys(scores, addresses)])
                best[visitors[some]] = np.partition(merged, k - 1)[:, :k]

    best.sort()
    found = best != NOTHING
    distances[:], ids[:] = np.finfo(np.float32).max, -1
    distances[:, :k][found] = _key_scores(best[found])
    ids[:, :k][found] = lists.ids[_slots(pages, best[found].astype(np.uint32))]
    if quantizer.inner_product:
        np.subtract(0, distances, out=distances)


def _slots(pages: Array, addresses: Array) -> Array:
    return pages[addresses // PAGE].astype(np.int64) * PAGE + addresses % PAGE


@np.errstate(over="ignore")
def _scores(queries: Array, origin: Array, residuals: Array, inner_product: bool) -> Array:
    """Lower is better."""
    queries = queries.astype(np.float64)
    if inner_product:
        return (0 - queries @ (origin + residuals).T).astype(np.float32)
    queries -= origin
    norms = np.square(queries).sum(axis=1)[:, None] + np.square(residuals).sum(axis=1)
    return np.maximum(norms - 2 * queries @ residuals.T, 0).astype(np.float32)


def _keys(scores: Array, addresses: Array) -> Array:
    """Integers that sort by score, then by list, then by the order of adding."""
    bits = (scores + np.float32(0)).view(np.uint32)
    ordered = np.where(bits >> 31, ~bits, bits | np.uint32(2**31))
    return ordered.astype(np.uint64) << 32 | addresses.astype(np.uint64)


def _key_scores(keys: Array) -> Array:
    ordered = (keys >> 32).astype(np.uint32)
    return np.where(ordered >> 31, ordered ^ np.uint32(2**31), ~ordered).view(np.float32)
