"""A search of packed rows for a few queries, which takes Python nearly as long as the card. So it is planned once."""

import numpy as np

from warpbook.ops.knn import plan, scanning
from warpbook.ops.knn.collectors import BestK
from warpbook.ops.knn.exact import Scratch
from warpbook.ops.knn.nominating import Job, enqueue_all
from warpbook.ops.knn.packing import Packed
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.flags import host_flag
from warpbook.runtime.lazy import cp
from warpbook.search.vectors import Found, distance_type, needs_preparing

MOST_PLANS = 64  # for one segment
MOST_K = 1024  # beyond it, a collector may need scratch of its own
QUERY_ALIGNMENT = 16  # the most that a layout depends on


def nearest(card: Card, queries: Array, packed: Packed, k: int, metric: str) -> Found | None:
    """The nearest k, if the search is small and one scan settles it. Else None, and the ordinary search must run."""
    key = k, queries.shape, queries.strides, queries.dtype, queries.data.ptr % QUERY_ALIGNMENT
    if (planned := packed.plans.get(key, False)) is False:
        if len(packed.plans) >= MOST_PLANS:
            packed.plans.clear()
        sizes = card, len(queries), *packed.shape, k
        is_small = plan.worth_scanning(*sizes, packed=True) and plan.is_small(*sizes, True)
        serves = is_small and k <= MOST_K and not needs_preparing(queries.dtype, metric)
        planned = packed.plans[key] = _Planned(card, queries, packed, k, metric) if serves else None
    return planned.run(queries) if isinstance(planned, _Planned) else None


class _Planned:
    """It holds only addresses, and so serves for as long as its packed rows live."""

    def __init__(self, card: Card, queries: Array, packed: Packed, k: int, metric: str) -> None:
        self._shape, self._dtype = (len(queries), k), distance_type(queries.dtype, packed.rows.dtype)
        job = Job(card, queries, metric, plan.SMALL_BYTES, 0, Scratch())
        collector = BestK(job, k, self._dtype)
        nominees = scanning.first_nominees(job, packed, collector)
        collect, out = collector.launch_for(nominees)
        assert out.spill is None
        self._scan, self._collect = nominees.launches, [collect]
        *self._offsets, self._scratch_bytes = nominees.workspace
        self._search = nominees.search.filler("queries.data", "alarm", *nominees.workspace._fields[:-1])
        self._out = out.filler("distances", "ids")

    def run(self, queries: Array) -> Found | None:
        scratch, (alarm, alarm_address) = cp.cuda.alloc(self._scratch_bytes), host_flag.byte
        alarm[0] = False
        search = self._search(queries.data.ptr, alarm_address, *[scratch.ptr + offset for offset in self._offsets])
        enqueue_all(self._scan, search)
        distances, ids = cp.empty(self._shape, self._dtype), cp.empty(self._shape, np.int64)
        enqueue_all(self._collect, search + self._out(distances.data.ptr, ids.data.ptr))
        cp.cuda.get_current_stream().synchronize()
        return None if alarm[0] else (distances, ids)
