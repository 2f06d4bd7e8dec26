"""Picks a file's reader and one of its arrays, and hands that over whole or in batches."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import numpy as np

from warpbook.datasets import binary, containers, text
from warpbook.datasets.stored import Stored
from warpbook.runtime.arrays import Array
from warpbook.runtime.checks import whole_number
from warpbook.runtime.memory import require_host_memory

FilePath = str | os.PathLike[str]

READERS: dict[str, Callable[[Path], dict[str, Stored]]] = {
    **dict.fromkeys(binary.VECS_TYPES, binary.open_vecs),
    **dict.fromkeys(binary.BIN_TYPES, binary.open_bin),
    ".npy": binary.open_npy,
    ".npz": binary.open_npz,
    ".h5": containers.open_hdf5,
    ".hdf5": containers.open_hdf5,
    ".safetensors": containers.open_safetensors,
    ".parquet": containers.open_parquet,
}
TEXT_EXTENSIONS = (".csv", ".tsv")
PICKLE_EXTENSIONS = (".pt", ".pth", ".ckpt", ".pkl", ".pickle")
METRICS = {"euclidean": "l2", "angular": "cosine", "cosine": "cosine", "dot": "inner_product", "ip": "inner_product"}


def read_vectors(path: FilePath, *, name: str | None = None, header: bool | None = None) -> Array:
    """A file's vectors as a 2-D NumPy array, memory-mapped and read-only where the format allows.

    `name` picks one of several matrices, or a single column, which comes as n × 1 in its own type.
    `header` says whether the first row of a CSV or TSV file holds names, for when that cannot be told.
    """
    with _reading(path) as file:
        stored = _choose(_open(file, header), name)
        blocks = _blocks(stored)
        first = next(blocks)
        if len(first) == stored.rows:
            return first
        if stored.rows is None or first.dtype.kind in "OU":
            return np.concatenate([first, *blocks])
        shape = (stored.rows, first.shape[1])
        require_host_memory(shape, first.dtype, f"{file}, which iter_vectors can read in batches,")
        vectors, start = np.empty(shape, first.dtype), 0
        for block in chain([first], blocks):
            vectors[start : start + len(block)] = block
            start += len(block)
        return vectors


def iter_vectors(
    path: FilePath, *, name: str | None = None, header: bool | None = None, batch_size: int = 100_000
) -> Iterator[Array]:
    """The rows of `read_vectors`, `batch_size` at a time, in memory that does not grow with the file."""
    batch_size = whole_number(batch_size, "batch_size", at_least=1)
    with _reading(path) as file:
        stored = _choose(_open(file, header), name)
    return _batches(file, stored, batch_size)


def matrix_names(path: FilePath, *, header: bool | None = None) -> list[str]:
    """The names of a file's matrices."""
    with _reading(path) as file:
        return [name for name, stored in _open(file, header).items() if stored.is_matrix]


def stored_metric(path: FilePath) -> str | None:
    """Our name for the metric that an ann-benchmarks file states, or None if the file states none."""
    with _reading(path) as file:
        if READERS.get(file.suffix.lower()) is not containers.open_hdf5:
            return None
        distance = containers.hdf5_distance(file)
        if distance is not None and distance not in METRICS:
            raise ValueError(f"its distance is {distance!r}; it must be one of {', '.join(METRICS)}")
        return distance and METRICS[distance]


@contextmanager
def _reading(path: FilePath) -> Iterator[Path]:
    """Each format's library has its own exceptions for a damaged file. Callers get a ValueError that names it."""
    file = Path(path).expanduser()
    try:
        yield file
    except (MemoryError, ImportError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        cause = error if type(error) is ValueError else f"it is cut off, damaged or in another format ({error})"
        raise ValueError(f"Cannot read {file}: {cause}") from error


def _open(file: Path, header: bool | None) -> dict[str, Stored]:
    if file.is_dir():
        return containers.open_parquet(file)
    with file.open("rb") as stream:
        start = stream.read(64)
    extension = file.suffix.lower()
    if not start:
        raise ValueError("it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the data; run `git lfs pull`")
    if extension in PICKLE_EXTENSIONS:
        raise ValueError("it is a pickle, which can run code and is never opened; save the table as safetensors")
    if extension in TEXT_EXTENSIONS:
        return text.open_table(file, header)
    if extension not in READERS:
        raise ValueError(f"its extension must be one of {', '.join([*READERS, *TEXT_EXTENSIONS])}")
    return READERS[extension](file)


def _choose(arrays: dict[str, Stored], name: str | None) -> Stored:
    if not arrays:
        raise ValueError("it is empty")
    if name is not None:
        if name not in arrays:
            raise ValueError(f"it has no {name!r}; it holds {', '.join(map(repr, arrays))}")
        return arrays[name]
    choices = [name for name, stored in arrays.items() if stored.is_matrix] or list(arrays)
    if len(choices) > 1:
        raise ValueError(f"it holds {', '.join(map(repr, choices))}; pick one with name= or --data FILE:NAME")
    return arrays[choices[0]]


def _blocks(stored: Stored) -> Iterator[Array]:
    """The blocks as matrices of one width, of which there is at least one."""
    width, rows = None, 0
    for block in stored.blocks():
        if block.ndim not in (1, 2) or block.dtype.kind not in ("biufc" if stored.is_matrix else "biufcOSUM"):
            raise ValueError(f"it holds {block.dtype} {block.shape}; it must be a matrix of numbers, or one column")
        if block.size:
            block = block[:, None] if block.ndim == 1 else block
            if (width := width or block.shape[1]) != block.shape[1]:
                raise ValueError(f"it is ragged: row {rows} has {block.shape[1]} values, and row 0 has {width}")
            rows += len(block)
            yield block
    if not rows:
        raise ValueError("it is empty")
    if stored.rows not in (None, rows):
        raise ValueError(f"it is cut off: it claims {stored.rows:,} rows and holds {rows:,}")


def _batches(file: Path, stored: Stored, batch_size: int) -> Iterator[Array]:
    parts: list[Array] = []
    missing = batch_size
    with _reading(file):
        for block in _blocks(stored):
            while len(block):
                parts.append(block[:missing])
                block, missing = block[missing:], missing - len(parts[-1])
                if not missing:
                    yield np.concatenate(parts)
                    parts, missing = [], batch_size
    if parts:
        yield np.concatenate(parts)
