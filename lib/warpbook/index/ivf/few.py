"""A search for a few queries, which takes the card less time than planning it takes Python. So it is planned once."""

import struct
from itertools import accumulate

import numpy as np

from warpbook.index.ivf import plan
from warpbook.index.ivf.lists import PAGE
from warpbook.index.ivf.scanning import DIRECT, PROBES, VISITS, Scanner, Totals
from warpbook.index.ivf.views import NO_FILTER, Best, CentresView, padded
from warpbook.runtime.arrays import Array
from warpbook.runtime.kernels import WARP, ceil_div, kernel, round_up
from warpbook.runtime.lazy import cp
from warpbook.search.vectors import Found

MOST_BYTES = 16 << 20  # of bounds, with room for each query to probe the longest lists
ALIGNMENT = 256
_NO_FILTER = bytes(NO_FILTER)


def serves(scanner: Scanner, count: int, nprobe: int, k: int) -> bool:
    """Whether the scan of the lists is direct, and its scratch small."""
    if scanner.multiplies(count * nprobe):
        return False
    rows = count * int(scanner.lists.directory.most_pages[nprobe - 1]) * PAGE
    fits = plan.collector_capacity(max(k, nprobe)) <= plan.SHARED_ENTRIES
    return fits and 4 * rows <= MOST_BYTES * scanner.group_for(nprobe, k)


class FewQueries:
    """It holds only addresses, and so serves for as long as its lists and their quantizer live."""

    def __init__(self, scanner: Scanner, centres: CentresView, count: int, nprobe: int, best: Best) -> None:
        card, group = scanner.card, scanner.group_for(nprobe, best.k)
        rows = count * int(scanner.lists.directory.most_pages[nprobe - 1]) * PAGE
        words = 0, count * centres.pages * PAGE, count * nprobe, count * nprobe, count * (nprobe + 1), rows // group
        *self._offsets, self.scratch_bytes = accumulate(round_up(4 * size, ALIGNMENT) for size in words)
        self._widths = centres.dim, scanner.view.dim

        self._centre_scan = centres.describe(count, None, None, None).filler("queries", "bounds", "hidden")
        choice = centres.choice(nprobe, None, None, None, None)
        self._choice = choice.filler("probes", "probe_bounds", "totals")
        scan = scanner.describe(count, None, nprobe=nprobe, group=group)
        self._scan = scan.filler("queries", "probes", "starts", "bounds", "hidden")
        self._best = best.filler("distances", "ids")

        centre_splits = plan.splits_for(count, centres.nlist, plan.SCORED_ROWS, card)
        direct, splits = scanner.direct(count * nprobe)
        lay_out, (select, staged) = kernel(card, VISITS, "lay_out"), scanner.select()
        self._splits = struct.pack("q", centre_splits), struct.pack("q", splits)
        self._launches = (
            (kernel(card, DIRECT, "score_rows<Float32>"), count * centre_splits, 0),
            (kernel(card, PROBES, "choose_probes"), count, 8 * choice.capacity),
            (lay_out, ceil_div(WARP * count, lay_out.threads), 0),
            (direct, count * nprobe * splits, 0),
            (select, count, 8 * best.capacity + staged),
        )

    def run(self, queries: Array, hidden: Array | None, closed: Array | None, out: Found) -> Totals:
        """The caller then waits."""
        scratch, totals, stream = cp.empty(self.scratch_bytes, np.uint8), Totals(), cp.cuda.get_current_stream().ptr
        base, counters = scratch.data.ptr, totals.counters.data.ptr
        centre_bounds, probes, probe_bounds, starts, bounds = [base + offset for offset in self._offsets]
        for_centres, for_lists = padded(queries, self._widths[0]), padded(queries, self._widths[1])
        centre_scan = self._centre_scan(for_centres.data.ptr, centre_bounds, 0 if closed is None else closed.data.ptr)
        scan = self._scan(for_lists.data.ptr, probes, starts, bounds, 0 if hidden is None else hidden.data.ptr)
        arguments = (
            centre_scan + self._splits[0],
            centre_scan + self._choice(probes, probe_bounds, counters),
            scan + struct.pack("3P", counters, 0, 0),
            scan + self._splits[1],
            scan + _NO_FILTER + self._best(out[0].data.ptr, out[1].data.ptr),
        )
        for (function, blocks, shared), own in zip(self._launches, arguments, strict=True):
            function.enqueue(stream, blocks, own, shared)
        return totals
