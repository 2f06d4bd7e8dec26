"""A shard as it lies on a worker, and the tasks that make, search and save one."""

import hashlib
import secrets
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import distributed
import numpy as np
from dask.sizeof import sizeof

from warpbook.cluster import tasks
from warpbook.cluster.manifest import IndexFile, not_its_file
from warpbook.index import layers, load_index
from warpbook.index.base import Index
from warpbook.runtime.arrays import Array, array_module, to_host
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.vectors import Found, require_finite

HOST_BYTES_OF_A_GPU_INDEX = 4096  # about what its Python objects take
CHECKSUMMED_VALUES = 1 << 22  # at a time, so that a block on a GPU is never copied whole


@dataclass(frozen=True)
class Held:
    """An index, and a checksum of the rows that it was made from. Dask may make it again from rows that changed."""

    index: Any
    checksum: int
    device: str | None

    def __reduce__(self) -> tuple[Any, ...]:
        """Dask pickles what it moves or spills, and an index alone would open on the default device."""
        return _unpickled, (type(self.index), self.index.__getstate__(), self.checksum, self.device)

    def checked(self, checksum: int, name: str) -> Any:
        if self.checksum != checksum:
            raise OSError(f"{name} was lost, and the rows that it was made from have changed since; build it again")
        return self.index


def _unpickled(kind: Any, state: dict[str, Any], checksum: int, device: str | None) -> Held:
    return Held(layers.from_state(kind, state, device), checksum, device)


# Dask spills and pauses a worker by these sizes, which are about host memory. A worker that runs one of the tasks
# below has imported this module, so it knows them.
sizeof.register(Index, lambda index: index.nbytes if index.device == "cpu" else HOST_BYTES_OF_A_GPU_INDEX)
sizeof.register(Held, lambda held: sizeof(held.index))


def take(block: Array, rows: range, dim: int, wanted: Array) -> Array:
    """The block's share of the training rows, on the host."""
    tasks.require_shape(block, rows, (dim,), "x")
    numbers = array_module(block).asarray(wanted - rows.start)
    with tasks.counting_rows_from(rows.start):
        require_finite(block, "x", numbers)
    return to_host(block[numbers])


def train(new: Callable[..., Any], samples: list[Array], seed: int, device: str | None) -> Held:
    index, rows = new(device=device), np.concatenate(samples)
    index.train(rows, seed=seed)
    return Held(index, _checksum(rows, 0), device)


def fill(trained: Held, checksum: int, block: Array, rows: range, first_id: int) -> Held:
    shard = layers.copy_to(trained.checked(checksum, "the index's training"), trained.device)
    tasks.require_shape(block, rows, (shard.dim,), "x")
    shard.reserve(len(rows))
    with tasks.counting_rows_from(rows.start):
        shard.add(block, first_id + np.arange(rows.start, rows.stop))
    return Held(shard, _checksum(block, checksum), trained.device)


def read(
    folder: Path,
    entry: IndexFile,
    settings: dict[str, Any],
    checksum: int,
    device: str | None,
    twin: str | None = None,
) -> Held:
    """A saved shard. Where the worker holds the one that was saved, under the key `twin`, it need not read the file."""
    held: Held | None = distributed.get_worker().data.get(twin) if twin else None
    if held is not None and held.checksum == checksum:
        return held
    path = folder / entry.file
    if entry.sha256 not in (None, _sha256(path)):
        raise not_its_file(path, "its checksum differs")
    index = load_index(path, metric=settings["metric"], device=device)
    if len(index) != entry.rows:
        raise not_its_file(path, f"it holds {len(index):,} vectors, not {entry.rows:,}")
    for name, value in settings.items():
        found = getattr(index, name, None)
        if found != value and not (name == "refine" and found == np.float32(value)):  # older files round it
            raise not_its_file(path, f"its {name} is {found!r}, not {value!r}")
    return Held(index, checksum, device)


def centres_checksum(held: Held, path: Path, first_id: int) -> int:
    """For a manifest without checksums. It refuses a shard whose ids are not those of its place."""
    index = held.index
    if not np.array_equal(np.sort(index.ids), np.arange(first_id, first_id + len(index))):
        raise not_its_file(path, f"its ids do not run on from {first_id:,}, so a shard is missing or out of place")
    with layers.contents_of(index) as contents:
        return _checksum(contents.centres, 0)


def save(held: Held, checksum: int, name: str, folder: Path) -> IndexFile:
    """A file is named after its content, so that saving never spoils an earlier save."""
    index = held.checked(checksum, name)
    stem = "shard" if len(index) else "trained"
    draft = folder / f"{stem}-{secrets.token_hex(8)}.faiss"
    index.save(draft)
    digest = _sha256(draft)
    path = draft.replace(folder / f"{stem}-{digest[:16]}.faiss")
    return IndexFile(file=path.name, rows=len(index), sha256=digest)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def search(held: Held, checksum: int, name: str, queries: Array, k: int, options: dict[str, Any]) -> Found:
    found: Found = held.checked(checksum, name).search(queries, k, **options)
    return found


def summary(held: Held) -> tuple[int, int]:
    return len(held.index), held.checksum


def _checksum(rows: Array, start: int) -> int:
    for span in chunk_slices(len(rows), max(1, CHECKSUMMED_VALUES // rows.shape[1])):
        start = zlib.crc32(np.ascontiguousarray(to_host(rows[span])).data, start)
    return start
