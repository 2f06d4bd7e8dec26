"""`build_index`: tries designs, the fastest first, until one fits and reaches the recall."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from warpbook.index import plan, tuning
from warpbook.index.attributes.given import as_columns
from warpbook.index.attributes.table import Table
from warpbook.index.base import IndexCall, as_recall, as_tuning_queries
from warpbook.index.codecs import StorageError
from warpbook.index.flat import FlatIndex
from warpbook.index.forecast import Forecast
from warpbook.index.ids import given_ids
from warpbook.index.ivf import measuring
from warpbook.index.ivf.api import IVFIndex, IVFPQIndex
from warpbook.index.plan import Design
from warpbook.index.recall import Truth, query_rows, require_measurable
from warpbook.index.stopping import Probing
from warpbook.ops.kmeans import sample_rows
from warpbook.runtime.arrays import Array, ArrayLike
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import available_bytes
from warpbook.search.sources import gathered
from warpbook.search.vectors import METRICS, as_vectors, require_finite

EXACT = tuning.Tuned(Probing(1), 1.0, True)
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
        ids = None if ids is None else given_ids(call, ids, rows, "int64")[0]
        if columns := as_columns(attributes, rows):  # the rows' numbers serve as their keys
            left = None if max_bytes is None else max(1, max_bytes - Table.bytes_for(rows, columns))
            index, measured = build_and_measure(
                x, None, metric, recall, k, left, call.device, progress, queries, None, max_host_bytes
            )
            index._attach(call, np.arange(rows) if ids is None else call.place(ids), columns)
            return index, measured
        limit, host_limit = _limits(call, 4 * x.size, max_bytes, max_host_bytes)
        queries = as_tuning_queries(call, queries, dim)
        if (
            call.card
            and rows >= plan.FEW_ROWS
            and x.nbytes <= min(plan.TRAINING_BYTES, available_bytes(SPARE_BYTES) // 4)
        ):
            x = call.place(x)  # once, in place of once each for training, adding and the truth
        built = _Builder(call, x, ids, metric, recall, min(k, rows), queries, limit, host_limit, progress).best()
    size = f"no index of {rows:,} vectors of {dim} values fits in"
    if built is None and max_bytes is None:
        raise MemoryError(f"{size} the {limit or 0:,} bytes that {call.device} has free")
    if built is None:
        raise ValueError(f"max_bytes is {max_bytes:,}; {size} so few")
    if not built.tuned.reached:
        advice = f"No more exact index fits in max_bytes={limit} and max_host_bytes={host_limit}."
        tuning.warn_of_shortfall(recall, built.tuned, advice, stacklevel=3)
    return built.index, built.tuned.recall


class _Built(NamedTuple):
    index: Any
    tuned: tuning.Tuned


@dataclass
class _Builder:
    """It holds one index at a time."""

    call: IndexCall
    x: Array
    ids: Array | None
    metric: str
    recall: float
    k: int
    queries: Array | None
    limit: int | None
    host_limit: int
    progress: bool
    # What the designs so far have shown: the recall of those that fell short, and how much room each storage has.
    _fell_short: dict[Design, float] = field(default_factory=dict)
    _room: dict[str, float] = field(default_factory=dict)
    _most_bytes: float = np.inf

    def best(self) -> _Built | None:
        built = None
        for design in filter(self._may_do_better, self._designs()):
            built = None  # the next one needs its room
            if built := self._built(design):
                if built.tuned.reached:
                    return built
                self._fell_short[design] = built.tuned.recall
        if (most := max(self._fell_short.values(), default=-1)) < 0:
            return None
        if built and built.tuned.recall == most:
            return built
        built = None
        return self._built(max(self._fell_short, key=self._fell_short.__getitem__))

    def _designs(self) -> Iterator[Design]:
        (rows, dim), on_gpu = self.x.shape, self.call.card is not None
        storages = plan.whole_values(self.recall, on_gpu, self.queries is not None)
        first, others = plan.first_choices(rows, self.recall, storages), plan.other_choices(rows, dim, storages)
        if self.queries is None:  # any may come, and only exact rows can tell closely spaced neighbours apart
            yield from (own for own in first if own.storage != "int8")
            yield from self._ranked([own for own in others if own.on_host not in (None, "int8")])
        yield from first
        others = [own for own in others if own not in first and self._may_do_better(own)]
        # Of the full rows' storages that fit, only the first is left to the forecast.
        preferred = next((kind for kind in storages if any(own.on_host == kind for own in others)), None)
        yield from self._ranked([own for own in others if own.on_host in (None, preferred)])
        yield from self._ranked([own for own in others if own.on_host not in (None, preferred)])

    def _ranked(self, designs: list[Design]) -> list[Design]:
        designs = list(filter(self._may_do_better, designs))
        return self._forecast.ranked(designs) if designs and len(self.x) else []

    def _may_do_better(self, design: Design) -> bool:
        rows, dim = self.x.shape
        room = min(self._room.get(design.storage, self.limit or np.inf), self._most_bytes)
        if self._size(design) > room or design.host_bytes(rows, dim) > self.host_limit:
            return False
        for other, recall in self._fell_short.items() if design.storage != "flat" else ():
            if recall < 0:  # its storage cannot hold these rows
                if (design.on_host or design.storage) == (other.on_host or other.storage):
                    return False
            # How exact product codes are depends on the data, so they get a try of their own.
            elif design.error(dim) >= other.error(dim) and (other.m or not design.m or not other.bits or other.on_host):
                return False
        return True

    def _size(self, design: Design) -> int:
        size = design.estimated_bytes(len(self.x), self.x.shape[1], self.call.card is not None)
        return int(size * (min(self.x.itemsize, 4) if design.storage == "flat" else 1))

    def _built(self, design: Design) -> _Built | None:
        """None if it does not fit."""
        estimate, limit = self._size(design), self.limit or np.inf
        try:
            index = self._filled(design)
            if index.nbytes <= limit:
                tuned = EXACT if isinstance(index, FlatIndex) else self._tuned(design, index)
                if index.nbytes <= limit:  # searching may have prepared more
                    return _Built(index, tuned)
            self._room[design.storage] = estimate * limit / index.nbytes
        except StorageError:
            self._fell_short[design] = -1
        except MemoryError:
            if self.call.card is None:
                raise
            self._most_bytes = 0.9 * estimate
        return None

    @cached_property
    def _truth(self) -> Truth:
        return measuring.truth_among(self.call, self.x, self.queries, self.k, self.metric)

    @cached_property
    def _forecast(self) -> Forecast:
        return Forecast.of(self.x, self._truth, plan.list_count(len(self.x)), self.recall)

    def _filled(self, design: Design) -> Any:
        """An IVF index has the rows' numbers for ids, until it is tuned."""
        x, dim, on_gpu = self.x, self.x.shape[1], self.call.card is not None
        options: dict[str, Any] = {"metric": self.metric, "device": self.call.device}
        index: Any
        if design.storage == "flat":
            (index := FlatIndex(dim, **options)).add(x, self.ids, progress=self.progress)
            return index
        if design.on_host:
            options |= {"refine": 1, "refine_storage": design.on_host, "refine_on": "host"}
        if design.m:
            index = IVFPQIndex(dim, design.nlist, design.m, **options)
        else:
            index = IVFIndex(dim, design.nlist, storage=design.storage, bits=design.bits, **options)
        centres = max(design.nlist, 256 * bool(design.m))
        wanted, iterations = plan.training(centres, dim, on_gpu)
        try:
            index._train(
                gathered(cp if on_gpu else np, x, _training_rows(len(x), wanted, centres)), iterations=iterations
            )
        except ValueError:
            require_finite(x, "x")  # for the row's number in all of x
            raise
        index.add(x, progress=self.progress)
        return index

    def _tuned(self, design: Design, index: Any) -> tuning.Tuned:
        trials = measuring.Trials(self.call, index._store, self._truth, self.x)
        if design.on_host and len(self._truth.queries):
            index.refine = self._forecast.refine(design, trials.recall_with)
        tuned = trials.tuned(self.recall, index.refine)
        index._probing = tuned.probing
        if self.ids is not None:
            index._name_rows(self.call, self.ids)
        return tuned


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


def _training_rows(rows: int, wanted: int, centres: int) -> Array:
    """None of the rows that will serve as queries, if they can be spared: centres favour the rows they came from."""
    picked = sample_rows(rows, wanted, seed=1)
    queries = query_rows(rows)
    places: Array = picked[:-1].searchsorted(queries)
    unseen = np.delete(picked, places[picked[places] == queries])
    return unseen if 2 * len(unseen) >= len(picked) and len(unseen) >= centres else picked
