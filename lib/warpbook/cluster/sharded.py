"""IVF indexes over a Dask cluster. The client keeps the training and a log, and each worker one index of its rows."""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import dask
import distributed
import numpy as np

from warpbook.cluster import blocks, placement, shards, tasks, tuning
from warpbook.cluster.manifest import IndexFile, Manifest, not_its_file, saving_to
from warpbook.cluster.placement import Builder, State, Step
from warpbook.cluster.spread import Spread, look_up
from warpbook.cluster.workers import Plugin, Workers, surviving_losses
from warpbook.index import IVFIndex, IVFPQIndex, layers, load_index
from warpbook.index.attributes.conditions import as_where
from warpbook.index.base import as_recall, as_tuning_queries
from warpbook.index.batching import Batcher
from warpbook.index.ids import as_ids, given_ids, require_known, rows_to_keep
from warpbook.index.ivf.inverted import ONLY_CODES
from warpbook.index.plan import list_count
from warpbook.index.recall import require_measurable
from warpbook.index.replies import Answer
from warpbook.index.searching import Queries
from warpbook.index.stopping import Probing
from warpbook.index.tuning import warn_of_shortfall
from warpbook.ops.kmeans import ROWS_PER_CENTRE, sample_rows
from warpbook.runtime.arrays import Array, ArrayLike, gpu_of
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.forks import released_at_fork
from warpbook.search.filters import as_filter
from warpbook.search.ranges import Ranges, as_radius
from warpbook.search.vectors import as_vectors

SETTINGS = {"dim", "nlist", "metric", "storage", "m", "nbits", "rotate", "refine"}  # those that a manifest repeats
OF_THE_ROWS = {"nbytes", "host_nbytes", "list_sizes", "device"}  # which the empty index cannot tell


class Sharded:
    """All but the constructor of a sharded index. Changes take turns, and replace its state whole."""

    _kind: ClassVar[Any]

    def __init__(self, empty: Any, client: Any, timeout: float, device: str | None) -> None:
        self._client, self.timeout, self._device = client or distributed.get_client(), timeout, device
        self._workers, self._state = Workers.of(self._client), State(empty)
        self._batcher = Batcher()
        self._trained: Any = None  # the future of `_empty`'s file
        self._writing = released_at_fork(threading.RLock())

    @property
    def _empty(self) -> Any:
        return self._state.empty

    def __getattr__(self, name: str) -> Any:
        """Settings such as `dim` and `storage` are those of one index."""
        if not isinstance(getattr(self._kind, name, None), property) or name in OF_THE_ROWS:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self._empty, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("nprobe", "recall"):  # which travel with each search
            setattr(self._empty, name, value)
        elif isinstance(getattr(self._kind, name, None), property):
            raise AttributeError(f"the {name} of a sharded index cannot be set")
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a sharded index lies on its workers, so it cannot be copied or pickled; save() it and load() it"
        )

    def __len__(self) -> int:
        return self._state.rows

    def __repr__(self) -> str:
        probing = f"nprobe={self.nprobe}" if self.recall is None else f"recall={self.recall}"
        return f"<{type(self).__name__} of {len(self):,} vectors on {len(self._state.held)} workers, {probing}>"

    @property
    def ids(self) -> Array:
        """Every vector's id, in a NumPy array on the client."""
        return np.concatenate(
            [np.empty(0, np.int64), *self._with_spread(lambda spread: spread.ask(attrgetter("ids")))[0]]
        )

    def train(self, x: Any, *, seed: int = 0) -> None:
        """Trains on one worker, on at most 256 rows of `x` for each centre, chosen by `seed`."""
        with self._writing:
            if len(self):
                raise ValueError(f"the index already holds {len(self):,} vectors; only an empty index can be trained")
            x = blocks.as_dask(x, self.dim)
            parts = tasks.row_blocks(x, "x", self.dim)
            chosen = sample_rows(len(x), self._training_rows(self.nlist), whole_number(seed, "seed"))
            samples = tasks.rows_at(parts, self.dim, chosen)
            task = dask.delayed(shards.train)(shards.as_bytes(self._empty), samples, seed, self._device)
            with tasks.naming_the_lost(tasks.labelled(parts, "x")):
                (trained,) = tasks.gather(self._client, [task], self.timeout)
            self._state, self._trained = State(load_index(trained, device="cpu"), next_id=self._state.next_id), None

    def retrain(self, nlist: int | None = None, seed: int = 0) -> None:
        """Learns new centres and codes from a sample of the vectors held now, and has each worker move its own.

        Searches go on meanwhile, and a failure changes nothing. `nlist` has the default that one index's has.
        """
        with self._writing:
            if not len(self):
                raise ValueError("the index is empty; add vectors before retrain()")
            nlist = max(list_count(len(self)), min(self.nlist, len(self))) if nlist is None else nlist
            share = self._training_rows(whole_number(nlist, "nlist", at_least=1)) / len(self)
            samples = list(self._on_workers(lambda *_: partial(shards.sample, share, seed)).values())
            task = dask.delayed(partial(shards.retrain, shards.as_bytes(self._empty), samples))(
                nlist, seed, self._device
            )
            (trained,) = tasks.gather(self._client, [task], self.timeout)
            self._state = replace(self._state, first_training=self._state.first_training or self._trained_future())
            self._commit([Step(partial(shards.recode, trained))])

    def _training_rows(self, nlist: int) -> int:
        return ROWS_PER_CENTRE * max(nlist, 1 << getattr(self, "nbits", 0))

    def add(self, x: Any, ids: Any = None, *, attributes: Any = None) -> Any:
        """Adds all rows of `x` or, if it fails, none, and returns their ids: a `range` unless you give your own.

        `x`, `ids` and each attribute are Dask arrays, whose blocks the workers read, or arrays that the client sends.
        """
        with self._writing:
            first_id, x = self._state.next_id, blocks.as_dask(x, self.dim)
            self._commit(*self._coded("add", x, ids, attributes))
            layers.count_added(self._empty, len(x))
            return range(first_id, first_id + len(x)) if ids is None else ids

    def upsert(self, x: Any, ids: Any, *, attributes: Any = None, repeated: str | None = None) -> None:
        """Replaces all the vectors that have one of `ids` by the rows of `x`, as one index does.

        A search sees all of the change or none of it. The ids pass through the client.
        """
        with self._writing, Call("cpu") as call:
            x, ids = blocks.as_dask(x, self.dim), blocks.on_client(self._client, ids)
            own_ids, highest = given_ids(call, ids, len(x), self.id_storage)
            marked, unwanted = own_ids, -1
            if (kept := rows_to_keep(ids, own_ids, repeated)) is not None:
                unwanted = int(np.setdiff1d(np.arange(len(x) + 1), own_ids)[0])
                marked = np.full(len(x), unwanted)
                marked[kept] = own_ids[kept]
            steps, _ = self._coded("upsert", x, marked, attributes, unwanted)
            self._commit([Step(partial(shards.remove, own_ids, None)), *steps], highest + 1)
            layers.count_added(self._empty, len(x))

    def remove(self, ids: Any = None, *, where: Any = None) -> int:
        """Removes every vector that has one of `ids` and satisfies `where`, and returns how many there were."""
        with self._writing, Call("cpu") as call:
            before, ids = len(self), None if ids is None else as_ids(call, blocks.on_client(self._client, ids))
            self._commit([Step(partial(shards.remove, ids, deepcopy(where)))])
            return before - len(self)

    def reset(self) -> None:
        """Removes every vector and frees its memory. Training is kept, and automatic ids start again from 0."""
        with self._writing:
            self._state = State(self._empty)

    def reconstruct(self, ids: Any) -> Array:
        """The stored vectors of `ids`, in NumPy. An id that has several gives one of them."""
        found, order = self._look_up("reconstruct", ids)
        return np.concatenate(found)[order]

    def attributes(self, ids: Any) -> dict[str, Array]:
        """Each attribute's values for `ids`. An id that has several vectors gives those of one of them."""
        found, order = self._look_up("attributes", ids)
        return {name: np.concatenate([values[name] for values in found])[order] for name in found[0]}

    def _look_up(self, method: str, ids: Any) -> tuple[list[Any], Array]:
        """Each worker's values, and where each id's stand once those are joined."""
        with Call("cpu") as call:
            wanted = as_ids(call, ids)
        found = self._with_spread(lambda spread: spread.ask(partial(look_up, method, wanted))[0])
        found = found or [(wanted[:0], getattr(self._empty, method)(wanted))]
        places, order = np.unique(np.concatenate([places for places, _ in found]), return_index=True)
        require_known(ids, wanted, np.isin(np.arange(len(wanted)), places))
        return [values for _, values in found], order

    def set_attributes(self, ids: Any, attributes: Any) -> None:
        """Sets these attributes for every vector of each id. They pass through the client."""
        with self._writing, Call("cpu") as call:
            wanted = as_ids(call, ids := blocks.on_client(self._client, ids))
            change = partial(shards.set_attributes, wanted, blocks.on_client(self._client, attributes))
            known = self._on_workers(lambda *_: partial(shards.rehearse, change)).values()
            require_known(ids, wanted, np.any([np.zeros(len(wanted), bool), *known], axis=0))
            self._commit([Step(change)])

    def tune(
        self, recall: float = 0.95, k: int = 10, queries: ArrayLike | None = None, *, x: Any = None, ids: Any = None
    ) -> float:
        """As of one index, over all workers' rows. `x` and `ids` may be Dask arrays."""
        with self._writing, Call("cpu", queries) as call:
            if not len(self) or (x is None and ids is not None):
                return float(self._empty.tune(recall, k, ids=ids))  # which says why it cannot
            recall, k = as_recall(recall), whole_number(k, "k", at_least=1)
            require_measurable(k)
            queries, k = as_tuning_queries(call, queries, self.dim), min(k, len(self))
            if x is not None:
                tuned = self._tuned_among(call, blocks.as_dask(x, self.dim), ids, recall, k, queries)
            else:
                if not layers.keeps_neighbours(self._empty):
                    warnings.warn(ONLY_CODES, stacklevel=2)
                tuned = self._with_spread(
                    lambda spread: tuning.tuned(spread, tuning.truth_within(spread, queries, k), recall, None)
                )
            if not tuned.reached:
                warn_of_shortfall(recall, tuned, "Store the vectors more exactly, or raise refine.", stacklevel=2)
            layers.set_probing(self._empty, tuned.probing)
            return float(tuned.recall)

    def _tuned_among(self, call: Call, x: Any, ids: Any, recall: float, k: int, queries: Array | None) -> Any:
        if x.shape != (len(self), self.dim):
            raise ValueError(
                f"x has shape {x.shape}; it must have {self.dim} values for each of the {len(self):,} stored"
            )
        index, ids = (
            self,
            None if ids is None else given_ids(call, blocks.on_client(self._client, ids), len(x), "int64")[0],
        )
        truth = tuning.truth_among(x, queries, k, self.metric, self._client, self.timeout, self._device)
        if ids is not None and len(np.unique(ids)) < len(ids):  # an id does not tell which row was found
            index, ids = type(self).__new__(type(self)), None
            Sharded.__init__(index, self._empty, self._client, self.timeout, self._device)
            index.add(x)
        return index._with_spread(lambda spread: tuning.tuned(spread, truth, recall, ids))

    def search(self, queries: ArrayLike, k: int, nprobe: int | None = None, **options: Any) -> tuple[Any, Any]:
        """The distances and ids of each query's best `k` vectors, as one index of all the rows gives them.

        The options are those of one index's `search`. Small searches of several threads travel together.
        """
        return self._batcher.search(self, queries, k, options | {"nprobe": nprobe})  # type: ignore[no-any-return]

    def submit(self, queries: ArrayLike, k: int, **options: Any) -> Answer:
        """Starts `search(queries, k, **options)`, and returns a future for its result or its error."""
        if gpu_of(queries) is not None:  # another thread knows nothing of the caller's stream
            with Call("cpu", queries) as call:
                queries = call.place(as_vectors(queries, "queries"))
        return self._batcher.submit(self, queries, k, options)

    def _answer(self, queries: ArrayLike, k: int, *, nprobe: int | None = None, **options: Any) -> Any:
        with Call("cpu", queries) as call:
            k, asked = whole_number(k, "k", at_least=1), self._asked(call, "search", queries, options)
            distinct = one_of(options.pop("distinct", False), "distinct", (False, True))

            def search(spread: Spread) -> Any:
                probing = _probing(spread, nprobe)
                if len(spread.holders) > 1 and len(asked.vectors):
                    return spread.search(asked, k, probing, distinct, **options)
                return _ask_whole(spread, "search", asked, k, nprobe=probing, distinct=distinct, **options)

            distances, ids = self._with_spread(search)
            return call.result(distances), call.result(ids)

    def range_search(
        self,
        queries: ArrayLike,
        radius: float,
        allow: Any = None,
        deny: Any = None,
        max_results: int | None = None,
        **options: Any,
    ) -> tuple[Any, Any, Any]:
        """The offsets, distances and ids of all vectors within `radius` of each query, as one index gives them."""
        with Call("cpu", queries) as call:
            options |= {"allow": allow, "deny": deny}
            radius, asked = as_radius(radius), self._asked(call, "range_search", queries, options)
            nprobe = options.pop("nprobe", None)

            def search(spread: Spread) -> Any:
                probing = _probing(spread, nprobe)
                if len(spread.holders) > 1 and len(asked.vectors):
                    return spread.range_search(asked, radius, probing, max_results, **options)
                return Ranges(
                    *_ask_whole(
                        spread, "range_search", asked, radius, nprobe=probing, max_results=max_results, **options
                    )
                )

            return self._with_spread(search).result(call)  # type: ignore[no-any-return]

    def _asked(self, call: Call, what: str, queries: ArrayLike, options: dict[str, Any]) -> Queries:
        """It takes the filters out of `options`."""
        self._require_trained(what)
        queries = tasks.host_queries(call, queries, self.dim)
        filter = as_filter(options.pop("allow", None), options.pop("deny", None), len(queries), len(self))
        return Queries(queries, filter, as_where(options.pop("where", None), len(queries)))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Workers write a Faiss file per shard into a folder that all share. Keep it: it now rebuilds a lost shard.

        An earlier index there stays whole until the manifest, which comes last, replaces it. Saves to one folder
        take turns, and each removes the files that earlier ones left.
        """
        folder = Path(folder).expanduser().absolute()

        def write(worker: str, state: State) -> Any:
            return partial(
                shards.save, folder, [rows for own, rows in placement.files(state.log) if own == worker], self.nprobe
            )

        self._require_trained("save")
        with self._writing, saving_to(folder):
            layers.set_probing(self._empty, self._with_spread(Spread.probing))  # so that a copy answers alike
            written = {worker: iter(entries) for worker, entries in self._on_workers(write).items()}
            files = [(next(written[worker]), worker) for worker, _ in placement.files(self._state.log)]
            files = [(entry, worker) for entry, worker in files if entry.rows]
            Manifest(
                **{name: getattr(self, name) for name in SETTINGS if hasattr(self, name)},
                next_id=self._state.next_id,
                trained=shards.write(self._empty, folder, "trained"),
                shards=[entry for entry, _ in files],
            ).write(folder)
            log = tuple(replace(_file(folder, entry), worker=worker) for entry, worker in files)
            held = {worker: index for worker, index in self._state.held.items() if index.rows}
            self._state = replace(self._state, log=log, held=held, first_training=None)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        client: Any = None,
        timeout: float = tasks.DEFAULT_TIMEOUT,
        device: str | None = None,
    ) -> Self:
        """Spreads a saved index over however many workers there are. Keep the files: they rebuild a lost shard."""
        folder = Path(folder).expanduser().absolute()
        saved = Manifest.read(folder)
        saved.require_whole(folder)
        kind = ShardedIVFPQIndex if saved.storage is None else ShardedIVFIndex
        if not issubclass(cls, kind):
            raise ValueError(f"{folder} holds a {kind.__name__}; open it with {kind.__name__}.load")
        index = cls.__new__(cls)
        try:
            Sharded.__init__(index, _training(folder, saved), client, timeout, device)
            index._read(folder, saved)
        except FileNotFoundError:
            if Manifest.read(folder) == saved:
                raise
            return cls.load(folder, client=client, timeout=timeout, device=device)  # a save has replaced it meanwhile
        return index

    def _read(self, folder: Path, saved: Manifest) -> None:
        *first_ids, rows = accumulate((entry.rows for entry in saved.shards), initial=0)
        steps = [
            _file(folder, entry, first_id if saved.format_version == 1 else None)
            for entry, first_id in zip(saved.shards, first_ids, strict=True)
        ]
        self._commit(steps, rows if saved.next_id is None else saved.next_id)

    def _on_workers(self, request_for: Callable[[str, State], Callable[[str, Plugin], Any]]) -> dict[str, Any]:
        """One call to each worker, which gets the key of its index."""

        def call(spread: Spread) -> dict[str, Any]:
            state = spread.state
            requests = {
                worker: partial(request_for(worker, state), held.future.key) for worker, held in state.held.items()
            }
            return dict(zip(requests, self._workers.call(requests), strict=True))

        return dict(self._with_spread(call))

    def _with_spread(self, use: Callable[[Spread], Any]) -> Any:
        """Gives it one state of the index. Whatever is lost is made again, and then it starts afresh."""
        state = self._state

        def attempt(lost: set[str]) -> Any:
            nonlocal state
            if lost or not state.is_whole:
                with self._writing:
                    self._state = self._state.without(
                        {state.held[gone].future.key for gone in lost & state.held.keys()}
                    )
                    self._commit([])
                    state = self._state
            return use(Spread(self._workers, state))

        return surviving_losses(attempt)

    def _commit(self, steps: Sequence[Step], next_id: int = 0) -> None:
        """Makes again what was lost, and then takes these steps on every worker or on none."""
        empty = layers.branch(self._empty)
        for step in steps:
            if not step.rows:
                step.apply(empty, None)  # which refuses a bad change, and learns of new attributes
        is_same = _is_like(empty, self._empty)

        def attempt(lost: set[str]) -> None:
            workers = self._workers.present(self.timeout)
            gone = {held.future.key for worker, held in self._state.held.items() if worker in lost}
            self._state = self._state.without(gone).placed(workers)
            row_bytes = 4 * self.dim * (2 if getattr(self, "refine", 0) else 1)  # at most
            start = self._state.first_training or self._trained_future()
            builder = Builder(self._client, start, row_bytes, self._device, self.timeout)
            state = builder.extended(self._state, steps, workers)
            if not is_same:
                state, self._trained = replace(state, empty=empty), None
            self._state = replace(state, next_id=max(state.next_id, next_id))

        surviving_losses(attempt)

    def _coded(self, what: str, x: Any, ids: Any, attributes: Any, unwanted: int = -1) -> tuple[list[Step], int]:
        """The steps that add a shard for each block, and the id after their highest."""
        self._require_trained(what)
        parts = tasks.row_blocks(x, "x", self.dim)
        spans, code = [rows for rows, _ in parts], partial(dask.delayed(shards.code), self._trained_future())
        each_ids = [self._state.next_id] * len(spans) if ids is None else blocks.id_blocks(ids, x, self.id_storage)
        each = zip(parts, each_ids, blocks.attribute_blocks(attributes, x, spans), strict=True)
        with tasks.naming_the_lost(tasks.labelled(parts, "x")):
            futures = self._client.compute(
                [code(block, rows, own, values, unwanted, self._device) for (rows, block), own, values in each]
            )
            summaries = tasks.gather(self._client, list(map(dask.delayed(shards.summary), futures)), self.timeout)
        blanks = {repr(summary.blank.settings.get("attributes")): summary.blank for summary in summaries}
        blanks.pop(repr(_attributes_of(self._empty)), None)
        steps = [Step(partial(shards.declare, list(blanks.values())))] if blanks else []
        for rows, future, summary in zip(spans, futures, summaries, strict=True):
            if summary.rows:
                name = f"the shard with {tasks.describe(rows)} of its array"
                steps.append(Step(partial(shards.add_coded, summary.checksum, name), summary.rows, name, future))
        return steps, max(summary.next_id for summary in summaries)

    def _trained_future(self) -> Any:
        if self._trained is None or self._trained.status in ("cancelled", "error"):
            self._trained = tasks.shared(self._client, shards.as_bytes(self._empty))
        return self._trained

    def _require_trained(self, what: str) -> None:
        if not self.is_trained:
            raise ValueError(f"the index is not trained; call train() before {what}()")


class ShardedIVFIndex(Sharded):
    """An `IVFIndex` over a Dask cluster, of which each worker holds a part as one index.

    `client` defaults to the current one. `timeout` is how many seconds the cluster may be without any worker.
    `device` applies on each worker. The other arguments are those of `IVFIndex`.

    >>> import dask.array as da
    >>> from distributed import Client
    >>> from warpbook import cluster
    >>> x = da.arange(100.0, chunks=50)[:, None]
    >>> with Client(processes=False, dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0"):
    ...     index = cluster.ShardedIVFIndex(1, nlist=2)
    ...     index.train(x)
    ...     index.add(x), index.search([[70.2]], 2, nprobe=2)[1].tolist()
    (range(0, 100), [[70, 71]])
    """

    _kind = IVFIndex

    def __init__(
        self,
        dim: int,
        nlist: int,
        metric: str = "l2",
        storage: str = "float32",
        *,
        client: Any = None,
        timeout: float = tasks.DEFAULT_TIMEOUT,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(IVFIndex(dim, nlist, metric, storage, **options, device="cpu"), client, timeout, device)


class ShardedIVFPQIndex(Sharded):
    """An `IVFPQIndex` over a Dask cluster, of which each worker holds a part as one index.

    `client`, `timeout` and `device` are as for `ShardedIVFIndex`, and the other arguments are those of `IVFPQIndex`.

    >>> import dask.array as da
    >>> from distributed import Client
    >>> from warpbook import cluster
    >>> x = da.arange(100.0, chunks=50)[:, None]
    >>> with Client(processes=False, dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0"):
    ...     index = cluster.ShardedIVFPQIndex(1, nlist=2, m=1, nbits=4)
    ...     index.train(x)
    ...     index.add(x)
    range(0, 100)
    """

    _kind = IVFPQIndex

    def __init__(
        self,
        dim: int,
        nlist: int,
        m: int,
        nbits: int = 8,
        *,
        client: Any = None,
        timeout: float = tasks.DEFAULT_TIMEOUT,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(IVFPQIndex(dim, nlist, m, nbits, **options, device="cpu"), client, timeout, device)


def _probing(spread: Spread, nprobe: int | None) -> Probing:
    return spread.probing() if nprobe is None else Probing(whole_number(nprobe, "nprobe", at_least=1))


def _ask_whole(spread: Spread, method: str, asked: Queries, *arguments: Any, **options: Any) -> Any:
    """Where any one index gives the whole answer."""
    filters = {"allow": asked.filter.allow, "deny": asked.filter.deny, "where": asked.where}
    question = methodcaller(method, asked.vectors, *arguments, **filters, **options)
    return spread.ask(question)[0][0] if spread.holders else question(spread.empty)


def _is_like(one: Any, other: Any) -> bool:
    """Whether two empty indexes have the same centres and attributes."""
    with layers.contents_of(one) as first, layers.contents_of(other) as second:
        return _attributes_of(one) == _attributes_of(other) and np.array_equal(first.centres, second.centres)


def _attributes_of(index: Any) -> Any:
    with layers.contents_of(index) as contents:
        return contents.settings.get("attributes")


def _file(folder: Path, entry: IndexFile, first_id: int | None = None) -> Step:
    return Step(partial(shards.add_file, folder, entry, first_id), entry.rows)


def _training(folder: Path, saved: Manifest) -> Any:
    path = shards.verified(folder, saved.trained)
    index = load_index(path, metric=saved.metric, device="cpu")
    if saved.refine and getattr(index, "refine", 0) == np.float32(saved.refine):  # older files round it
        index.refine = saved.refine
    for name, value in saved.model_dump(include=SETTINGS, exclude_none=True).items():
        if (found := getattr(index, name, None)) != value:
            raise not_its_file(path, f"its {name} is {found!r}, not {value!r}")
    if len(index):
        raise not_its_file(path, f"it holds {len(index):,} vectors, not 0")
    if saved.nprobe is not None:
        index.nprobe = saved.nprobe
    return index
