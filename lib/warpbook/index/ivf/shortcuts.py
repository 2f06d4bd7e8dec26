"""Takes a search without options from the caller's array straight to its replay, which halves the time of one query."""

from typing import Any, NamedTuple

import numpy as np

from warpbook.index.ivf.gpu import GpuEngine
from warpbook.index.ivf.replay import Begun, Replay, room
from warpbook.index.ivf.search import StoreSearch
from warpbook.index.ivf.store import IVFStore
from warpbook.index.ivf.structs import WIDEST_LOAD
from warpbook.index.stopping import Probing
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.call import Call
from warpbook.runtime.lazy import cp
from warpbook.search.filters import Filter
from warpbook.search.vectors import Found


class Shortcut(NamedTuple):
    """Its key holds all that the checks and the plan have looked at, but for the state of the lists, which keeps it."""

    replay: Replay
    probing: Probing  # that suits those lists

    def run(self, call: Call, store: IVFStore, queries: Array, k: int, refine: float) -> Found:
        shape, on_card = (len(queries), k), type(queries) is not np.ndarray
        assert call.card and store.lists
        if on_card:
            out, rows = (cp.empty(shape, np.float32), cp.empty(shape, np.int64)), queries.data.ptr
        else:
            out, rows = room.for_results(call.card.index, shape), room.holding(queries)
        wanted, growths = self.replay.run(rows, out, store.lists.dead, None)
        if wanted is None and growths is None:
            return out if on_card else room.results()
        return StoreSearch(call, store, self.probing, refine).nearest(queries, k, Filter(), Begun(out, wanted, growths))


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


def learn(search: StoreSearch, key: tuple[Any, ...] | None) -> None:
    """From a search without a filter that has just ended."""
    engine, lists = search.engine, search.lists
    if (
        key
        and search.replayed
        and isinstance(engine, GpuEngine)
        and is_cupy(lists.ids)
        and not engine.hides_copies(lists)
    ):
        engine.replays(lists)[key] = Shortcut(search.replayed, search.probing)
