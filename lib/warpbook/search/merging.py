"""Selects the nearest k from distances, and merges several results for the same queries."""

from collections.abc import Sequence

import numpy as np

from warpbook.runtime.arrays import Array, array_module, gpu_of
from warpbook.runtime.devices import choose_card
from warpbook.runtime.workspace import Workspace
from warpbook.search import gpu_select
from warpbook.search.vectors import Found, descends, padding


def select(values: Array, ids: Array, k: int, metric: str) -> Found:
    """The nearest k in each row, or all of a shorter row. Ties go to the lower id, and id -1 goes last."""
    order = np.lexsort((ids, -values if descends(metric) else values, ids == -1), axis=1)[:, :k]
    values, ids = np.take_along_axis(values, order, 1), np.take_along_axis(ids, order, 1)
    values[ids == -1] = padding(metric, values.dtype)
    return values, ids


def merge(found: Sequence[Found], k: int, metric: str) -> Found:
    """The nearest k of several results, all on the host or all on the current GPU. Their ids are kept as they are."""
    xp, gpu = array_module(found[0][1]), gpu_of(found[0][1])
    distances, ids = (xp.ascontiguousarray(xp.concatenate(arrays, axis=1)) for arrays in zip(*found, strict=True))
    if card := gpu is not None and choose_card(None, gpu):
        return gpu_select.select(card, Workspace(), distances, ids, k, metric)
    return select(distances, ids, k, metric)


def extend(best: Found | None, found: Found, start: int, k: int, metric: str) -> Found:
    """`best`, merged with what was `found` among rows that are numbered from `start` on."""
    if start:
        found = found[0], array_module(found[1]).where(found[1] < 0, -1, found[1] + start)
    return found if best is None else merge([best, found], k, metric)
