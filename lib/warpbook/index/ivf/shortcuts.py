"""Takes a search with no option but one `where` straight to its replay, which halves the time of one query."""

from typing import Any, NamedTuple

import numpy as np

from warpbook.index.ivf import plan
from warpbook.index.ivf.gpu import GpuEngine
from warpbook.index.ivf.lists import Lists
from warpbook.index.ivf.replay import Begun, Replay, room
from warpbook.index.ivf.search import StoreSearch
from warpbook.index.ivf.store import IVFStore
from warpbook.index.ivf.structs import WIDEST_LOAD
from warpbook.index.stopping import Probing, start_for
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.call import Call
from warpbook.runtime.lazy import cp
from warpbook.search.filters import Filter
from warpbook.search.vectors import Found


class Shortcut(NamedTuple):
    """Its key holds all that the checks and the plan have looked at, but for the state of the lists, which keeps it."""

    replays: dict[int | str | None, Replay]  # by `way`
    probing: Probing  # that suits those lists

    def way(self, lists: Lists, shape: tuple[int, int], k: int, permitted: int) -> int | str:
        """What depends on the rows that a filter leaves: the first probes, or else the route through all lists."""
        rule, nlist = self.probing.rule_for(k, is_filtered=True), lists.nlist
        start = start_for(rule, self.probing.first_by(rule, nlist), nlist, permitted / lists.count)
        if start < nlist:
            return start
        return plan.all_lists_route(shape[0], permitted, lists.stored, shape[1], k, on_gpu=True)

    def run(self, call: Call, store: IVFStore, queries: Array, k: int, refine: float, filter: Filter) -> Found | None:
        """None if it is left to the full search."""
        shape, on_card, lists = (len(queries), k), type(queries) is not np.ndarray, store.lists
        assert call.card and lists
        hidden, way = lists.dead, None
        if filter:
            hidden, permitted = store.engine.hide(lists, filter)
            way = self.way(lists, queries.shape, k, permitted)
        if not ((replay := self.replays.get(way)) and replay.fits(call.card)):
            return None
        if on_card:
            out, rows = (cp.empty(shape, np.float32), cp.empty(shape, np.int64)), queries.data.ptr
        else:
            out, rows = room.for_results(call.card.index, shape), room.holding(queries)
        wanted, growths = replay.run(rows, out, hidden, None)
        if wanted is None and growths is None:
            return out if on_card else room.results()
        if isinstance(way, str):  # the full search may take another route for its shortlists
            return None
        return StoreSearch(call, store, self.probing, refine).nearest(queries, k, filter, Begun(out, wanted, growths))


def key_of(queries: Any, k: Any, nprobe: Any, *settings: object) -> tuple[Any, ...] | None:
    """None if they are not of the plainest kinds."""
    if type(k) is not int or not (nprobe is None or type(nprobe) is int):
        return None
    if type(queries) is np.ndarray:
        return queries.shape, queries.dtype, k, nprobe, settings
    if is_cupy(queries) and queries.flags.c_contiguous and queries.data.ptr % WIDEST_LOAD == 0:
        return queries.shape, queries.dtype, k, nprobe, settings, queries.data.device_id
    return None


def find(store: IVFStore, key: tuple[Any, ...] | None) -> Shortcut | None:
    engine, lists = store.engine, store.lists
    return engine.replays(lists).get(key) if key and lists and isinstance(engine, GpuEngine) else None


def learn(search: StoreSearch, key: tuple[Any, ...] | None, is_filtered: bool) -> None:
    """From a search that has just ended, whose filter is at most one shared `allow`."""
    engine, lists = search.engine, search.lists
    if (
        key
        and search.replayed
        and isinstance(engine, GpuEngine)
        and is_cupy(lists.ids)
        and not engine.hides_copies(lists)
    ):
        (replay, permitted), (shape, _, k, *_) = search.replayed, key
        shortcut = engine.replays(lists).setdefault(key, Shortcut({}, search.probing))
        if shortcut.probing == search.probing:
            shortcut.replays[shortcut.way(lists, shape, k, permitted) if is_filtered else None] = replay
