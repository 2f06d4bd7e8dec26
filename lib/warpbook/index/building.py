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
from warpbook.search.vectors import METRICS, as_vectors, require_finite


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
    device: str | None = None,
    progress: bool = False,
) -> Any:
    """An index of the rows `x` that finds this share of the true `k` neighbours, ready to search.

    It chooses the kind and its sizes, trains, adds the rows under their `ids`, and tunes it against an exact search:
    for the least time on `queries` if they are given, and else for any queries. Small data gets a `FlatIndex`.
    The index's `nbytes` stays within `max_bytes`; if the recall is then out of reach, it warns and returns the best
    index that fits. `attributes` are as for `add`.

    >>> x = np.random.default_rng(0).standard_normal((1000, 8))
    >>> index = wb.build_index(x, ids=np.arange(1000) + 500)
    >>> index.search(x[:2], 1)[1].tolist()
    [[500], [501]]
    """
    return build_and_measure(x, ids, metric, recall, k, max_bytes, device, progress, queries, attributes)[0]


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
) -> tuple[Any, float]:
    """The index, and the recall that it was measured to have."""
    metric, recall, k = one_of(metric, "metric", METRICS), as_recall(recall), whole_number(k, "k", at_least=1)
    require_measurable(k)
    max_bytes = None if max_bytes is None else whole_number(max_bytes, "max_bytes", at_least=1)
    with IndexCall("build_index", device, x, ids, queries) as call:
        x = call.reach(as_vectors(x, "x"))
        rows, dim = len(x), whole_number(x.shape[1], "the number of columns of x", at_least=1)
        ids = None if ids is None else call.place(given_ids(call, ids, rows, "int64")[0])
        if columns := as_columns(attributes, rows):  # the rows' numbers serve as their keys
            left = None if max_bytes is None else max(1, max_bytes - Table.bytes_for(rows, columns))
            index, measured = build_and_measure(x, None, metric, recall, k, left, call.device, progress, queries)
            index._attach(call, np.arange(rows) if ids is None else ids, columns)
            return index, measured
        queries = as_tuning_queries(call, queries, dim)
        truth = cache(lambda: measuring.truth_among(call, x, queries, min(k, rows), metric))
        best: tuple[Any, tuning.Tuned] | None = None
        tried = set()
        for design in plan.designs(rows, dim, recall, max_bytes, call.card is not None):
            if design.storage in tried or (best and design.m):  # it would be less exact still
                continue
            try:
                index = _filled(design, x, ids, metric, call.device, progress)
            except StorageError:
                tried.add(design.storage)
                continue
            if max_bytes is not None and index.nbytes > max_bytes:
                continue
            if isinstance(index, FlatIndex):
                return index, 1.0
            tuned = measuring.tuned(call, index._store, 0, truth(), recall, x, ids)
            index._probing = tuned.probing
            if max_bytes is not None and index.nbytes > max_bytes:  # searching may have prepared more
                continue
            if tuned.reached:
                return index, tuned.recall
            tried.add(design.storage)
            if best is None or tuned.recall > best[1].recall:
                best = index, tuned
    if best is None:
        raise ValueError(f"max_bytes is {max_bytes:,}; no index of {rows:,} vectors of {dim} values fits in so few")
    tuning.warn_of_shortfall(recall, best[1], f"No more exact index fits in max_bytes={max_bytes}.", stacklevel=3)
    return best[0], best[1].recall


def _filled(design: plan.Design, x: Array, ids: Array | None, metric: str, device: str, progress: bool) -> Any:
    dim = x.shape[1]
    index: Any
    if design.storage == "flat":
        index = FlatIndex(dim, metric=metric, device=device)
    else:
        if design.m:
            index = IVFPQIndex(dim, design.nlist, design.m, metric=metric, device=device)
        else:
            index = IVFIndex(dim, design.nlist, metric=metric, storage=design.storage, device=device)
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
