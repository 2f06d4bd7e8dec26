"""Finds the copies of one code that fill a list, such as those of rows that have no embedding yet.

No bound can tell them apart, so a query near them would measure every one. But ties go to the earlier row, and so a
row with k copies before it is never among the best k.
"""

import numpy as np

from warpbook.index.codecs.pool import PAGE
from warpbook.index.ivf.lists import Lists, finish
from warpbook.runtime.arrays import Array, array_module, to_host
from warpbook.runtime.streaming import chunk_slices

CROWDED = 16  # times the mean size of a list. k-means splits any list that large, unless its rows are the same.
FEWEST_ROWS = 4096  # fewer are measured in no time
HASHED_BYTES = 4 << 20  # at a time, each of which takes 16


def copies_before(lists: Lists) -> Array | None:
    """By slot, how many earlier live rows of its list have the same code, or fewer. None if no list is crowded."""
    crowd = max(FEWEST_ROWS, CROWDED * lists.stored // lists.nlist)
    if lists.directory.most_pages[0] * PAGE < crowd:
        return None
    xp, codes, first_page = array_module(lists.ledger), lists.pools[0].rows_at, to_host(lists.directory.first_page)
    counts, width = xp.zeros(len(lists.ids), np.uint16), codes(xp.zeros(1, np.int64)).shape[1]
    weights = xp.asarray(np.random.default_rng(0).integers(2**63, size=width, dtype=np.uint64))

    for label in np.flatnonzero(np.diff(first_page) * PAGE >= crowd):
        slots = lists.slots(lists.dead, slice(first_page[label], first_page[label + 1]))
        if not (parts := list(chunk_slices(len(slots), max(1, HASHED_BYTES // width)))):
            continue
        hashes = xp.concatenate([(codes(slots[part]) * weights).sum(axis=1) for part in parts])
        slots = slots[xp.argsort(hashes, kind="stable")]
        # A row counts the rows of its hash before it, as far back as they are all truly equal.
        earlier = xp.roll(slots, 1)
        differs = xp.concatenate([(codes(slots[part]) != codes(earlier[part])).any(axis=1) for part in parts])
        differs[0] = True
        counts[slots] = xp.minimum(xp.arange(len(slots)) - xp.flatnonzero(differs)[differs.cumsum() - 1], 2**16 - 1)
    finish(counts)
    return counts
