"""Picks a file's reader and one of its arrays, and hands that over whole or in batches."""

import errno
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import numpy as np

from warpbook.datasets import binary, containers, parquet, text, words
from warpbook.datasets.stored import Options, Region, Stored, find, listed
from warpbook.runtime.arrays import Array
from warpbook.runtime.checks import whole_number
from warpbook.runtime.memory import require_host_memory

FilePath = str | os.PathLike[str]

READERS: dict[str, Callable[[Path, Options], dict[str, Stored]]] = {
    **dict.fromkeys(binary.VECS_TYPES, binary.open_vecs),
    **dict.fromkeys(binary.BIN_TYPES, binary.open_bin),
    ".bin": binary.open_untyped_bin,
    ".npy": binary.open_npy,
    ".npz": binary.open_npz,
    ".h5": containers.open_hdf5,
    ".hdf5": containers.open_hdf5,
    ".safetensors": containers.open_safetensors,
}
WORD_EXTENSIONS = (".txt", ".vec")
TABLE_READERS: dict[str, Callable[[Path, Options], dict[str, Stored]]] = {
    ".parquet": parquet.open_parquet,
    **dict.fromkeys((".csv", ".tsv", *WORD_EXTENSIONS), text.open_table),
}
PICKLE_EXTENSIONS = (".pt", ".pth", ".ckpt", ".pkl", ".pickle")
METRICS = {"euclidean": "l2", "angular": "cosine", "cosine": "cosine", "dot": "inner_product", "ip": "inner_product"}


def read_vectors(
    path: FilePath,
    *,
    name: str | None = None,
    header: bool | None = None,
    columns: str | Sequence[str] | None = None,
    decimal: str | None = None,
    strict: bool = True,
) -> Array:
    """A file's vectors as a 2-D NumPy array, memory-mapped and read-only where the format allows.

    `path` is a .npy, .npz, .fvecs, .fbin, .hdf5, .safetensors, .parquet, .csv, .txt or .vec file or one of their kin,
    or a folder of Parquet files. The other arguments are for a file that is ambiguous, whose error asks for them:

    - `name` picks one of several matrices, or a single column, which comes as n × 1 in its own type.
    - `header` says whether the first row of a text table holds names.
    - `columns` names the columns of a table that make the vectors: a list or "a,b", with "a..z" for a range.
      A table needs it unless its numeric columns are all alike.
    - `decimal` is a text table's decimal mark, "." or ",". The other mark may then group thousands.
    - `strict=False` reads a file that seems incomplete or has something extra, such as a folder that lacks a part.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "items.csv")
    ...     _ = path.write_text("id,x,y\\n7,0.5,1.5\\n9,2.5,3.5\\n")
    ...     wb.read_vectors(path, columns="x..y").tolist(), wb.read_vectors(path, name="id").tolist()
    ([[0.5, 1.5], [2.5, 3.5]], [[7], [9]])
    """
    return read(path, name, Options(header, columns, decimal, strict))


def read(path: FilePath, name: str | None, options: Options) -> Array:
    with _reading(path) as file:
        stored = _choose(_open(file, options), name)
        blocks = _blocks(stored, whole=True)
        first = next(blocks)
        if len(first) == stored.rows or stored.rows is None or first.dtype.kind in "OU":
            rest = list(blocks)
            return np.concatenate([first, *rest]) if rest else first
        shape = (stored.rows, first.shape[1])
        require_host_memory(shape, first.dtype, f"{file}, which iter_vectors can read in batches,")
        vectors, start = np.empty(shape, first.dtype), 0
        for block in chain([first], blocks):
            vectors[start : start + len(block)] = block
            start += len(block)
        return vectors


def iter_vectors(
    path: FilePath,
    *,
    name: str | None = None,
    header: bool | None = None,
    batch_size: int = 100_000,
    columns: str | Sequence[str] | None = None,
    decimal: str | None = None,
    strict: bool = True,
) -> Iterator[Array]:
    """The rows of `read_vectors`, `batch_size` at a time, in memory that does not grow with the file.

    The other arguments are those of `read_vectors`. Each batch is a NumPy array of its own; the last may be shorter.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.save(path := pathlib.Path(folder, "items.npy"), np.ones((250, 8)))
    ...     [batch.shape for batch in wb.iter_vectors(path, batch_size=100)]
    [(100, 8), (100, 8), (50, 8)]
    """
    return read_batches(path, name, Options(header, columns, decimal, strict), batch_size)


def read_batches(path: FilePath, name: str | None, options: Options, batch_size: int) -> Iterator[Array]:
    batch_size = whole_number(batch_size, "batch_size", at_least=1)
    with _reading(path) as file:
        stored = _choose(_open(file, options), name)
    return _batches(file, stored, batch_size)


def matrix_names(path: FilePath, options: Options) -> list[str]:
    with _reading(path) as file:
        return [name for name, stored in _open(file, options).items() if stored.is_matrix]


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
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {file}: it is not UTF-8 text ({error}); save it as UTF-8") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            problem = f"its {file.stat().st_size:,} bytes exceed the memory that this process may map"
            raise MemoryError(f"Cannot read {file} whole: {problem}; iter_vectors reads it in batches") from None
        cause = error if type(error) is ValueError else f"it is cut off, damaged or in another format ({error!s:.80})"
        hint = (
            " (on a command line: FILE:OPTION=VALUE)"
            if re.search(r"(header|columns|decimal|strict)=", str(cause))
            else ""
        )
        raise ValueError(f"Cannot read {file}: {cause}{hint}") from error


def _open(file: Path, options: Options) -> dict[str, Stored]:
    if file.is_dir():
        return parquet.open_parquet(file, options)
    with file.open("rb") as stream:
        start = stream.read(64)
    extension = binary.extension_of(file)
    if not start:
        raise ValueError("it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the data; run `git lfs pull`")
    if extension in PICKLE_EXTENSIONS:
        raise ValueError("it is a pickle, which can run code and is never opened; save the table as safetensors")
    as_table = (options.header, options.columns, options.decimal) != (None, None, None)
    if extension in WORD_EXTENSIONS and not as_table and (arrays := words.open_words(file)):
        return arrays
    if extension in TABLE_READERS:
        return TABLE_READERS[extension](file, options)
    if extension not in READERS:
        raise ValueError(f"its extension must be one of {', '.join([*READERS, *TABLE_READERS])}")
    if options.columns is not None:
        raise ValueError("columns= is for text and Parquet tables, and this file has no named columns")
    return READERS[extension](file, options)


def _choose(arrays: dict[str, Stored], name: str | None) -> Stored:
    if not arrays:
        raise ValueError("it is empty")
    if name is not None:
        return list(arrays.values())[find(name, list(arrays))]
    choices = [name for name, stored in arrays.items() if stored.is_matrix] or list(arrays)
    if len(choices) > 1:
        raise ValueError(f"it holds {listed(choices)}; pick one with name=, or FILE:NAME on the command line")
    return arrays[choices[0]]


def _arrays(stored: Stored, *, whole: bool) -> Iterator[Array]:
    for block in stored.blocks():
        if isinstance(block, Region):
            yield from [block.whole()] if whole else block.blocks()
        else:
            yield block


def _blocks(stored: Stored, *, whole: bool) -> Iterator[Array]:
    """The blocks as matrices of one width, of which there is at least one."""
    width, rows = None, 0
    for block in _arrays(stored, whole=whole):
        if block.ndim not in (1, 2) or block.dtype.kind not in ("biufc" if stored.is_matrix else "biufcOSUM"):
            raise ValueError(f"it holds {block.dtype} {block.shape}; it must be a matrix of numbers, or one column")
        if block.size:
            block = block[:, None] if block.ndim == 1 else block
            if (width := width or block.shape[1]) != block.shape[1]:
                raise ValueError(f"it is ragged: row {rows} has {block.shape[1]} values, and row 0 has {width}")
            rows += len(block)
            if stored.rows is not None and rows > stored.rows:
                raise ValueError(f"it holds more than the {stored.rows:,} rows that it claims")
            yield block
    if not rows:
        raise ValueError("it is empty")
    if stored.rows not in (None, rows):
        raise ValueError(f"it is cut off: it claims {stored.rows:,} rows and holds {rows:,}")


def _batches(file: Path, stored: Stored, batch_size: int) -> Iterator[Array]:
    parts: list[Array] = []
    missing = batch_size
    with _reading(file):
        for block in _blocks(stored, whole=False):
            while len(block):
                parts.append(block[:missing])
                block, missing = block[missing:], missing - len(parts[-1])
                if not missing:
                    yield np.concatenate(parts)
                    parts, missing = [], batch_size
    if parts:
        yield np.concatenate(parts)
