"""The public calls that read a file's vectors."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from warpbook.datasets.source import Source
from warpbook.datasets.stored import Options
from warpbook.runtime.arrays import Array

FilePath = str | os.PathLike[str]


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
    return Source(Path(path).expanduser(), name, Options(header, columns, decimal, strict)).read()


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
    return Source(Path(path).expanduser(), name, Options(header, columns, decimal, strict)).batches(batch_size)
