"""Checks the ids that an index is given, and numbers the rows that come without."""

from functools import cached_property
from pathlib import Path

import numpy as np

from warpbook.runtime.arrays import Array, ArrayLike, array_module, as_array, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import launch
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import require_host_memory
from warpbook.search import filters

IDS = Path(__file__).parent / "kernels/ids.cu"
FEW_IDS = 1 << 15  # come to the host sooner than the card reduces them twice


def as_ids(call: Call, value: ArrayLike) -> Array:
    """One id, a row of them or the column that `read_vectors` gives, as int64 on the host or the call's GPU.

    uint64 keeps its bits. -1 passes, so that the padding of a search can be handed to `remove`.
    """
    if isinstance(value, filters.IdSet):
        return value.ids
    if isinstance(value, set | frozenset):
        value = sorted(value)
    ids = as_array(value, "ids")
    if ids.dtype.kind == "f" and isinstance(value, list | tuple):
        return filters.as_ids(value, "ids")  # NumPy makes floats of small integers beside ones from 2**63 on
    if ids.dtype.kind not in "iu" and ids.size:
        raise TypeError(f"ids holds {ids.dtype}; it must hold whole numbers that fit in 64 bits")
    if ids.ndim > 1 and ids.shape[1:] != (1,):
        raise ValueError(f"ids has shape {ids.shape}; it must be one-dimensional")
    return call.reach(ids).reshape(-1).astype(np.int64)


def as_given(value: ArrayLike, place: int, id: int) -> int:
    """An id as the caller wrote it, for a message: one that came as uint64 is not negative."""
    if isinstance(value, filters.IdSet | set | frozenset):
        return id
    return id % 2**64 if as_array(value, "ids").reshape(-1)[place] >= 0 else id


def given_ids(call: Call, value: ArrayLike, rows: int, id_storage: str) -> tuple[Array, int]:
    """A fresh array of the caller's ids for that many rows, and the highest of them."""
    ids = as_ids(call, value)
    if len(ids) != rows:
        raise ValueError(f"ids has {len(ids)} values and x has {rows} rows; each row needs one id")
    if not rows:
        return ids, -1
    seen = to_host(ids) if rows <= FEW_IDS else ids
    lowest, highest = int(seen.min()), int(seen.max())
    if lowest < 0:
        filters.as_ids(ids, "ids")  # refuses -1
    require_ids_fit("ids", lowest, highest, id_storage)
    return ids, highest


class Numbering:
    """Automatic ids on a card. They are made when first wanted, so that the card can start on the rows before that."""

    def __init__(self, card: Card, first: int, count: int) -> None:
        self._card, self.first, self._count = card, first, count

    @cached_property
    def array(self) -> Array:
        ids = cp.empty(self._count, np.int64)
        launch(self._card, IDS, "count_from", self._count, self.first, self._count, ids)
        return ids

    def unwritten(self) -> Array:
        """The `array`, for a caller whose own kernel fills it."""
        self.array = cp.empty(self._count, np.int64)
        return self.array


def made(ids: Array | Numbering) -> Array:
    return ids.array if isinstance(ids, Numbering) else ids


def automatic_ids(call: Call, x: Array, first: int, id_storage: str) -> tuple[Array | Numbering, int]:
    """The ids from `first` on, beside the rows `x`, and the highest of them."""
    count = len(x)
    require_ids_fit("the run of automatic ids", 0, highest := first + count - 1, id_storage)
    if not count:
        return array_module(x).empty(0, np.int64), highest
    if call.card is not None and is_cupy(x):
        return Numbering(call.card, first, count), highest
    require_host_memory((count,), np.int64, "the ids")
    return np.arange(first, first + count, dtype=np.int64), highest


def require_ids_fit(what: str, lowest: int, highest: int, id_storage: str) -> None:
    most = 2**31 - 1 if id_storage == "int32" else 2**63 - 1
    least = -most - 1
    if lowest < least or highest > most:
        culprit = lowest if lowest < least else highest
        raise ValueError(
            f"{what} holds the id {culprit}; with id_storage={id_storage!r} ids fit from {least} to {most}"
        )


def rows_to_keep(given: ArrayLike, ids: Array, repeated: str | None) -> Array | None:
    """The places, on the host, of the rows that an upsert of these `ids` keeps, or None for all."""
    if one_of(repeated, "repeated", (None, "all", "last")) == "all" or len(ids) < 2:
        return None
    order = array_module(ids).argsort(ids, kind="stable")
    if not len(superseded := order[:-1][ids[order[:-1]] == ids[order[1:]]]):
        return None
    if repeated is None:
        place = int(superseded.min())
        raise ValueError(
            f"ids holds {as_given(given, place, int(ids[place]))} more than once; pass repeated='all' to keep every "
            "row of such an id, or repeated='last' to keep only its last"
        )
    return np.delete(np.arange(len(ids)), to_host(superseded))


def first_places(held: Array, wanted: Array) -> Array:
    """Where each of the `wanted` ids first comes in `held`, or -1. All are on the host."""
    if not len(held):
        return np.full(len(wanted), -1)
    ids, first = np.unique(held, return_index=True)
    places = ids[:-1].searchsorted(wanted)
    return np.where(ids[places] == wanted, first[places], -1)


def require_known(given: ArrayLike, ids: Array, known: Array) -> None:
    if not (known := to_host(known)).all():
        place = int(known.argmin())
        unknown = as_given(given, place, int(ids[place]))
        raise IndexError(f"ids holds {unknown}, which is unknown; each id must be in the index")
