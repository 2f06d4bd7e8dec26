"""IVF indexes in immutable shards. Each is the result of a task, so Dask can make it again on another worker."""

import os
import threading
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import dask
import distributed

from warpbook.cluster import shards, tasks
from warpbook.cluster.manifest import IndexFile, Manifest, not_its_file, saving_to
from warpbook.index import IVFIndex, IVFPQIndex
from warpbook.ops.kmeans import ROWS_PER_CENTRE, sample_rows
from warpbook.runtime.arrays import ArrayLike
from warpbook.runtime.call import Call
from warpbook.runtime.checks import whole_number
from warpbook.runtime.forks import released_at_fork
from warpbook.search.filters import as_filter


class Shard(NamedTuple):
    future: Any
    rows: int
    checksum: int
    name: str  # for errors


class Sharded:
    """All but the constructor of a sharded index. Changes take turns, and replace the list of shards whole."""

    _kind: ClassVar[Any]
    _settings: ClassVar[tuple[str, ...]]  # its constructor's arguments, which are attributes here too
    dim: int
    nlist: int
    metric: str

    def __init__(self, *, client: Any, timeout: float, device: str | None, **options: Any) -> None:
        template = self._kind(**options, device="cpu")  # which checks them
        self._options = {name: getattr(template, name) for name in self._settings}
        vars(self).update(self._options)
        self.nprobe, self.timeout = template.nprobe, timeout
        self._client, self._device = client or distributed.get_client(), device
        self._trained: Shard | None = None
        self._shards: list[Shard] = []
        self._writing = released_at_fork(threading.Lock())

    def __len__(self) -> int:
        return sum(shard.rows for shard in self._shards)

    @property
    def is_trained(self) -> bool:
        """Whether vectors can be added."""
        return self._trained is not None

    def train(self, x: Any, *, seed: int = 0) -> None:
        """Trains on one worker, on at most 256 rows of the Dask array `x` for each centre, chosen by `seed`."""
        with self._writing:
            if len(self):
                raise ValueError(f"the index already holds {len(self):,} vectors; only an empty index can be trained")
            blocks, centres = tasks.row_blocks(x, "x", self.dim), max(self.nlist, 2 ** self._options.get("nbits", 0))
            chosen, samples = sample_rows(len(x), ROWS_PER_CENTRE * centres, whole_number(seed, "seed")), []
            for rows, block in blocks:
                wanted = chosen[slice(*chosen.searchsorted([rows.start, rows.stop]))]
                samples.append(dask.delayed(shards.take)(block, rows, self.dim, wanted))
            task = dask.delayed(shards.train)(partial(self._kind, **self._options), samples, seed, self._device)
            with tasks.naming_the_lost(tasks.labelled(blocks, "x")):
                (self._trained,) = self._keep([task])

    def add(self, x: Any) -> range:
        """Makes a shard of each block of the Dask array `x`, or none if one fails, and returns the new ids."""
        with self._writing:
            trained, first_id = self._require_trained("add"), len(self)
            blocks = tasks.row_blocks(x, "x", self.dim)
            fill = partial(dask.delayed(shards.fill), trained.future, trained.checksum)
            builds = [fill(block, rows, first_id) for rows, block in blocks if rows]
            check = dask.delayed(tasks.require_shape)
            empty = [check(block, rows, (self.dim,), "x") for rows, block in blocks if not rows]
            with tasks.naming_the_lost(_labelled([trained]) | tasks.labelled(blocks, "x")):
                tasks.gather(self._client, empty, self.timeout)
                self._shards = self._shards + self._keep(builds, first_id)
            return range(first_id, len(self))

    def search(
        self, queries: ArrayLike, k: int, nprobe: int | None = None, *, allow: Any = None, deny: Any = None
    ) -> tuple[Any, Any]:
        """The distances and ids of each query's best `k` vectors over all shards. The options are one index's."""
        held, k = self._shards or [self._require_trained("search")], whole_number(k, "k", at_least=1)
        nprobe = whole_number(self.nprobe if nprobe is None else nprobe, "nprobe", at_least=1)
        with Call("cpu", queries) as call:
            queries = tasks.host_queries(call, queries, self.dim)
            permitted = as_filter(allow, deny, len(queries), len(self))
            options = {"nprobe": nprobe, "allow": permitted.allow, "deny": permitted.deny}
            shared, shared_options = tasks.shared(self._client, queries), tasks.shared(self._client, options)
            parts = [(shard.future, shard.checksum, shard.name, shared, k, shared_options) for shard in held]
            with tasks.naming_the_lost(futures := _labelled(held)):
                found = tasks.search_all(self._client, shards.search, parts, futures, k, self.metric, self.timeout)
            return call.result(found[0]), call.result(found[1])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Workers write a Faiss file per shard into a folder that all share. Keep it: it now rebuilds a lost shard.

        An earlier index there stays whole until the manifest, which comes last, replaces it. Saves to one folder
        take turns, and each removes the files that earlier ones left.
        """
        folder = Path(folder).expanduser().absolute()
        with self._writing:
            held, save = [self._require_trained("save"), *self._shards], dask.delayed(shards.save)
            nprobe = whole_number(self.nprobe, "nprobe", at_least=1)
            writes = [save(shard.future, shard.checksum, shard.name, folder) for shard in held]
            with saving_to(folder), tasks.naming_the_lost(_labelled(held)):
                entries = tasks.gather(self._client, writes, self.timeout)
                backed = self._backed_by(folder, entries, held)
                Manifest(**self._options, nprobe=nprobe, trained=entries[0], shards=entries[1:]).write(folder)
                self._trained, *self._shards = backed

    def _backed_by(self, folder: Path, entries: list[IndexFile], held: list[Shard]) -> list[Shard]:
        """The same shards, as results of tasks that need only their files, on the workers where they are."""
        holders, reads = self._client.who_has([shard.future for shard in held]), []
        for entry, (future, _, checksum, _) in zip(entries, held, strict=True):
            with dask.annotate(workers=list(holders.get(future.key, ())) or None, allow_other_workers=True):
                read = partial(shards.read, twin=future.key)  # Dask would take a bare key for a dependency
                reads.append(dask.delayed(read)(folder, entry, self._options, checksum, self._device))
        return self._keep(reads)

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
        options = saved.model_dump(include=set(cls._settings), exclude_none=True)
        index = cls(**options, client=client, timeout=timeout, device=device)
        try:
            index._read(folder, saved)
        except FileNotFoundError:
            if Manifest.read(folder) == saved:
                raise
            return cls.load(folder, client=client, timeout=timeout, device=device)  # a save has replaced it meanwhile
        return index

    def _read(self, folder: Path, saved: Manifest) -> None:
        reads = [dask.delayed(shards.read)(folder, entry, self._options, 0, self._device) for entry in saved.entries]
        held = self._keep(reads)
        if saved.format_version == 1:
            self._require_one_index(held, [folder / entry.file for entry in saved.entries])
        self._trained, *self._shards = held
        self.nprobe = saved.nprobe

    def _require_one_index(self, held: list[Shard], paths: list[Path]) -> None:
        """Without checksums, shards that belong together are known by their centres and their ids."""
        futures, first_ids = [shard.future for shard in held], accumulate((shard.rows for shard in held), initial=0)
        asks = list(map(dask.delayed(shards.centres_checksum), futures, paths, first_ids))
        checksums = tasks.gather(self._client, asks, self.timeout)
        for path, checksum in zip(paths, checksums, strict=True):
            if checksum != checksums[0]:
                raise not_its_file(path, f"its centres are not those of {paths[0].name}")

    def _keep(self, builds: list[Any], first_id: int = 0) -> list[Shard]:
        """Runs the tasks and leaves their indexes on the workers."""
        futures = self._client.compute(builds)
        asks, kept = [dask.delayed(shards.summary)(future) for future in futures], []
        for future, (rows, checksum) in zip(futures, tasks.gather(self._client, asks, self.timeout), strict=True):
            name = f"the shard with {tasks.describe(range(first_id, first_id + rows))}"
            kept.append(Shard(future, rows, checksum, name if rows else "the index's training"))
            first_id += rows
        return kept

    def _require_trained(self, what: str) -> Shard:
        if self._trained is None:
            raise ValueError(f"the index is not trained; call train() before {what}()")
        return self._trained


class ShardedIVFIndex(Sharded):
    """`IVFIndex` over Dask arrays, with one shard for each block that is added. Ids are global row numbers.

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

    _kind, _settings = IVFIndex, ("dim", "nlist", "metric", "storage")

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
    ) -> None:
        super().__init__(
            client=client, timeout=timeout, device=device, dim=dim, nlist=nlist, metric=metric, storage=storage
        )


class ShardedIVFPQIndex(Sharded):
    """`IVFPQIndex` over Dask arrays, with one shard for each block that is added. Ids are global row numbers.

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

    _kind, _settings = IVFPQIndex, ("dim", "nlist", "m", "nbits", "metric", "rotate", "refine")

    def __init__(
        self,
        dim: int,
        nlist: int,
        m: int,
        nbits: int = 8,
        *,
        metric: str = "l2",
        rotate: bool = False,
        refine: float = 0,
        client: Any = None,
        timeout: float = tasks.DEFAULT_TIMEOUT,
        device: str | None = None,
    ) -> None:
        options = {
            "dim": dim,
            "nlist": nlist,
            "m": m,
            "nbits": nbits,
            "metric": metric,
            "rotate": rotate,
            "refine": refine,
        }
        super().__init__(client=client, timeout=timeout, device=device, **options)


def _labelled(held: list[Shard]) -> dict[str, Any]:
    return {shard.name: shard.future for shard in held}
