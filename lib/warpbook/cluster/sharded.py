"""An IVF-PQ index in immutable shards. Each is the result of a task, so Dask can make it again on another worker."""

import os
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import dask
import distributed
import numpy as np
from dask.sizeof import sizeof

from warpbook.cluster import tasks
from warpbook.cluster.manifest import IndexFile, Manifest
from warpbook.index import IVFPQIndex
from warpbook.ops.kmeans.sampling import ROWS_PER_CENTRE, sample_rows
from warpbook.runtime.arrays import Array, ArrayLike, array_module
from warpbook.runtime.call import Call
from warpbook.runtime.checks import whole_number

# Dask runs a task beside its largest input, so it must know that a shard is larger than the queries.
sizeof.register(IVFPQIndex, lambda index: index.nbytes)


class Shard(NamedTuple):
    future: Any
    entry: IndexFile  # a file name always stands for the same content, so saving never spoils an earlier save


class ShardedIVFPQIndex:
    """`IVFPQIndex` over Dask arrays, with one shard for each block that is added. Ids are global row numbers.

    `client` defaults to the current one. `timeout` is how many seconds the cluster may be without any worker.
    `device` applies on each worker.
    """

    def __init__(
        self,
        dim: int,
        nlist: int,
        m: int,
        nbits: int = 8,
        *,
        metric: str = "l2",
        client: Any = None,
        timeout: float = tasks.DEFAULT_TIMEOUT,
        device: str | None = None,
    ) -> None:
        checked = IVFPQIndex(dim, nlist, m, nbits, metric=metric, device="cpu")
        self.dim, self.nlist, self.m, self.nbits = checked.dim, checked.nlist, checked.m, checked.nbits
        self.metric, self.nprobe, self.timeout = metric, checked.nprobe, timeout
        self._client, self._device = client or distributed.get_client(), device
        self._trained: Shard | None = None
        self._shards: list[Shard] = []

    def __len__(self) -> int:
        return sum(shard.entry.rows for shard in self._shards)

    @property
    def is_trained(self) -> bool:
        return self._trained is not None

    def train(self, x: Any, *, seed: int = 0) -> None:
        """Trains on one worker, on the same sample of `x` that `IVFPQIndex.train` would take."""
        if len(self):
            raise ValueError(f"the index already holds {len(self):,} vectors; only an empty index can be trained")
        blocks = tasks.row_blocks(x, "x", self.dim)
        chosen = sample_rows(len(x), ROWS_PER_CENTRE * max(self.nlist, 2**self.nbits), whole_number(seed, "seed"))
        samples = [
            dask.delayed(_take)(block, rows.start, chosen[slice(*chosen.searchsorted([rows.start, rows.stop]))])
            for rows, block in blocks
        ]
        new = partial(IVFPQIndex, self.dim, self.nlist, self.m, self.nbits, metric=self.metric, device=self._device)
        (self._trained,) = self._keep([(dask.delayed(_train)(new, samples, seed), _new_file("trained", 0))])

    def add(self, x: Any) -> range:
        """Makes a shard of each block of `x`, or none if one fails, and returns the new ids."""
        trained, first_id = self._require_trained("add").future, len(self)
        self._shards += self._keep(
            [
                (dask.delayed(_fill)(trained, block, rows, first_id, self._device), _new_file("shard", len(rows)))
                for rows, block in tasks.row_blocks(x, "x", self.dim)
                if rows
            ]
        )
        return range(first_id, len(self))

    def search(self, queries: ArrayLike, k: int, *, nprobe: int | None = None) -> tuple[Any, Any]:
        """The distances and ids of each query's best `k` vectors over all shards."""
        shards, k = self._shards or [self._require_trained("search")], whole_number(k, "k", at_least=1)
        nprobe = whole_number(self.nprobe if nprobe is None else nprobe, "nprobe", at_least=1)
        with Call("cpu", queries) as call:
            shared = tasks.host_queries(call, queries, self.dim)
            parts = [(shard.future, shared, k, nprobe) for shard in shards]
            found = tasks.search_each(self._client, IVFPQIndex.search, parts, [shard.future for shard in shards])
            ((distances, ids),) = tasks.gather(self._client, [tasks.merge_tree(found, k, self.metric)], self.timeout)
            return call.result(distances), call.result(ids)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Workers write a Faiss file per shard into a folder that all share. An earlier index there stays whole
        until the manifest, which comes last, replaces it."""
        trained, folder = self._require_trained("save"), Path(folder).absolute()
        manifest = Manifest(
            **{name: getattr(self, name) for name in ("dim", "nlist", "m", "nbits", "metric", "nprobe")},
            trained=trained.entry,
            shards=[shard.entry for shard in self._shards],
        )
        folder.mkdir(parents=True, exist_ok=True)
        outdated = set()
        with suppress(FileNotFoundError):
            outdated = Manifest.read(folder).files() - manifest.files()
        writes = [
            dask.delayed(IVFPQIndex.save)(one.future, folder / one.entry.file) for one in (trained, *self._shards)
        ]
        tasks.gather(self._client, writes, self.timeout)
        manifest.write(folder)
        for name in outdated:
            (folder / name).unlink(missing_ok=True)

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
        folder = Path(folder).absolute()
        saved = Manifest.read(folder)
        index = cls(
            saved.dim,
            saved.nlist,
            saved.m,
            saved.nbits,
            metric=saved.metric,
            client=client,
            timeout=timeout,
            device=device,
        )
        read = dask.delayed(partial(IVFPQIndex.load, metric=saved.metric, device=device))
        index._trained, *index._shards = index._keep(
            [(read(folder / entry.file), entry) for entry in (saved.trained, *saved.shards)]
        )
        index.nprobe = saved.nprobe
        return index

    def _keep(self, builds: list[tuple[Any, IndexFile]]) -> list[Shard]:
        """Runs the tasks and leaves their indexes on the workers."""
        futures = self._client.compute([task for task, _ in builds])
        sizes = tasks.gather(self._client, [dask.delayed(len)(future) for future in futures], self.timeout)
        for size, (_, entry) in zip(sizes, builds, strict=True):
            if size != entry.rows:
                raise ValueError(f"{entry.file} holds {size:,} vectors; the manifest says {entry.rows:,}")
        return [Shard(future, entry) for future, (_, entry) in zip(futures, builds, strict=True)]

    def _require_trained(self, what: str) -> Shard:
        if self._trained is None:
            raise ValueError(f"the index is not trained; call train() before {what}()")
        return self._trained


def _new_file(kind: str, rows: int) -> IndexFile:
    return IndexFile(file=f"{kind}-{secrets.token_hex(8)}.faiss", rows=rows)


def _take(block: Array, first_row: int, rows: Array) -> Array:
    with Call("cpu") as call:
        return call.place(block[array_module(block).asarray(rows - first_row)])


def _train(new: Any, samples: list[Array], seed: int) -> IVFPQIndex:
    index: IVFPQIndex = new()
    index.train(np.concatenate(samples), seed=seed)
    return index


def _fill(trained: IVFPQIndex, block: Array, rows: range, first_id: int, device: str | None) -> IVFPQIndex:
    shard = trained._copy_to(device)
    shard.reserve(len(rows))
    with tasks.counting_rows_from(rows.start):
        shard.add(block, first_id + np.arange(rows.start, rows.stop))
    return shard
