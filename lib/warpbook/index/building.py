"""`build_index`: tries the plan's designs in turn, until one fits and reaches the recall."""

from functools import cache
from typing import Any

import numpy as np

from warpbook.index import plan, tuning
from warpbook.index.attributes.given import as_columns
from warpbook.index.attributes.table import Table
from warpbook.index.base import IndexCall, as_recall, as_tuning_queries
from warpbook.index.codecs import StorageError
from warpbook.index.flat import FlatIndex
from warpbook.index.ids import given_ids
from warpbook.index.ivf import measuring
from warpbook.index.ivf.api import IVFIndex, IVFPQIndex
from warpbook.index.recall import query_rows, require_measurable
from warpbook.ops.kmeans import sample_rows
from warpbook.runtime.arrays import Array, ArrayLike
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.memory import available_bytes
from warpbook.search.vectors import METRICS, as_vectors, require_finite

SPARE_BYTES = 8 << 30  # of a card, for training and searching


def build_index(
    x: ArrayLike,
    ids: ArrayLike | None = None,
    metric: str = "l2",
    recall: float = 0.95,
    k: int = 10,
    max_bytes: int | None = None,
    *,
    queries: ArrayLike | None = None,
    attributes: Any = None,
    max_host_bytes: int | None = None,
    device: str | None = None,
    progress: bool = False,
) -> Any:
    """An index of the rows `x` that finds this share of the true `k` neighbours, ready to search.

    It chooses the kind and its sizes, trains, adds the rows under their `ids`, and tunes it against an exact search:
    for the least time on `queries` if they are given, and else for any queries. Small data gets a `FlatIndex`.
    The index's `nbytes` stays within `max_bytes`, and its `host_nbytes` within `max_host_bytes`. On a GPU both default
    to what is free. If the recall is then out of reach, it warns and returns the best index that fits.
    `attributes` are as for `add`.

    >>> x = np.random.default_rng(0).standard_normal((1000, 8))
    >>> index = wb.build_index(x, ids=np.arange(1000) + 500)
    >>> index.search(x[:2], 1)[1].tolist()
    [[500], [501]]
    """
    return build_and_measure(
        x, ids, metric, recall, k, max_bytes, device, progress, queries, attributes, max_host_bytes
    )[0]


def build_and_measure(
    x: Any,
    ids: Any,
    metric: str,
    recall: float,
    k: int,
    max_bytes: int | None,
    device: str | None,
    progress: bool,
    queries: Any = None,
    attributes: Any = None,
    max_host_bytes: int | None = None,
) -> tuple[Any, float]:
    """The index, and the recall that it was measured to have."""
    metric, recall, k = one_of(metric, "metric", METRICS), as_recall(recall), whole_number(k, "k", at_least=1)
    require_measurable(k)
    max_bytes = None if max_bytes is None else whole_number(max_bytes, "max_bytes", at_least=1)
    max_host_bytes = None if max_host_bytes is None else whole_number(max_host_bytes, "max_host_bytes")
    with IndexCall("build_index", device, x, ids, queries) as call:
        x = call.reach(as_vectors(x, "x"))
        rows, dim = len(x), whole_number(x.shape[1], "the number of columns of x", at_least=1)
        ids = None if ids is None else call.place(given_ids(call, ids, rows, "int64")[0])
        if columns := as_columns(attributes, rows):  # the rows' numbers serve as their keys
            left = None if max_bytes is None else max(1, max_bytes - Table.bytes_for(rows, columns))
            index, measured = build_and_measure(
                x, None, metric, recall, k, left, call.device, progress, queries, None, max_host_bytes
            )
            index._attach(call, np.arange(rows) if ids is None else ids, columns)
            return index, measured
        queries = as_tuning_queries(call, queries, dim)
        truth = cache(lambda: measuring.truth_among(call, x, queries, min(k, rows), metric))
        best: tuple[Any, tuning.Tuned] | None = None
        spent: set[str] = set()  # kinds of design that cannot do better than they have
        (limit, host_limit), too_large = _limits(call, 4 * x.size, max_bytes, max_host_bytes), np.inf
        for design in plan.designs(rows, dim, recall, limit, call.card is not None, host_limit, queries is not None):
            kind = f"{design.on_host} on the host" if design.on_host else design.storage
            if kind in spent or design.estimated_bytes(rows, dim) > too_large:
                continue
            index = None  # the next one needs its room
            try:
                index = _filled(design, x, ids, metric, call.device, progress)
                if limit is not None and index.nbytes > limit:
                    continue
                if isinstance(index, FlatIndex):
                    return index, 1.0
                tuned = _tuned(index, measuring.Trials(call, index._store, truth(), x, ids), recall)
            except StorageError:
                spent.add(kind)
                continue
            except MemoryError:
                if call.card is None:
                    raise
                too_large = min(too_large, 0.9 * design.estimated_bytes(rows, dim))
                continue
            if limit is not None and index.nbytes > limit:  # searching may have prepared more
                continue
            if tuned.reached:
                return index, tuned.recall
            spent.add(kind)
            if design.on_host or not design.is_short:
                spent |= {"rabitq", "pq"}  # alone, they would be less exact still
            if best is None or tuned.recall > best[1].recall:
                best = index, tuned
    size = f"no index of {rows:,} vectors of {dim} values fits in"
    if best is None and max_bytes is None:
        raise MemoryError(f"{size} the {limit or 0:,} bytes that {call.device} has free")
    if best is None:
        raise ValueError(f"max_bytes is {max_bytes:,}; {size} so few")
    advice = f"No more exact index fits in max_bytes={limit} and max_host_bytes={host_limit}."
    tuning.warn_of_shortfall(recall, best[1], advice, stacklevel=3)
    return best[0], best[1].recall


def _limits(call: IndexCall, size: int, max_bytes: int | None, max_host_bytes: int | None) -> tuple[int | None, int]:
    """By default, what is free. On a CPU `max_bytes` limits the host already, so full rows get none of it."""
    if call.card is None:
        return max_bytes, max_host_bytes or 0
    import psutil

    free = available_bytes(2 * size + SPARE_BYTES)
    free -= min(free // 4, SPARE_BYTES)
    return min(
        free, max_bytes or free
    ), psutil.virtual_memory().available // 2 if max_host_bytes is None else max_host_bytes


def _tuned(index: Any, trials: measuring.Trials, recall: float) -> tuning.Tuned:
    if index.refine:
        index.refine = trials.least_refine(recall)
    tuned = trials.tuned(recall, index.refine)
    index._probing = tuned.probing
    return tuned


def _filled(design: plan.Design, x: Array, ids: Array | None, metric: str, device: str, progress: bool) -> Any:
    dim = x.shape[1]
    index: Any
    if design.storage == "flat":
        index = FlatIndex(dim, metric=metric, device=device)
    else:
        options: dict[str, Any] = {"metric": metric, "device": device}
        if design.on_host:
            options |= {"refine": 1, "refine_storage": design.on_host, "refine_on": "host"}
        if design.m:
            index = IVFPQIndex(dim, design.nlist, design.m, **options)
        else:
            index = IVFIndex(dim, design.nlist, storage=design.storage, bits=design.bits, **options)
        centres = max(design.nlist, 256 * bool(design.m))
        wanted, iterations = plan.training(centres, dim, device != "cpu")
        try:
            index._train(x[_training_rows(len(x), wanted, centres)], iterations=iterations)
        except ValueError:
            require_finite(x, "x")  # for the row's number in all of x
            raise
    index.add(x, ids, progress=progress)
    return index


def _training_rows(rows: int, wanted: int, centres: int) -> Array:
    """None of the rows that will serve as queries, if they can be spared: centres favour the rows they came from."""
    picked = sample_rows(rows, wanted, seed=1)
    queries = query_rows(rows)
    places: Array = picked[:-1].searchsorted(queries)
    unseen = np.delete(picked, places[picked[places] == queries])
    return unseen if 2 * len(unseen) >= len(picked) and len(unseen) >= centres else picked
