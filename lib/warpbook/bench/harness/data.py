"""The user's own data, as `--data` names it."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from warpbook.datasets import Source
from warpbook.runtime.arrays import Array
from warpbook.search.vectors import require_finite


@dataclass(frozen=True)
class Vectors:
    """Rows to search and queries for them. `neighbours` and `metric` are the file's own, or None."""

    name: str
    database: Array
    queries: Array
    neighbours: Array | None
    metric: str | None
    held_out: Array | None = None  # rows that are not in the database, where `queries=` names other queries


def sources_of(data: str) -> tuple[Source, Source | None]:
    """The rows, and any file of queries that follows them as `:queries=FILE[:NAME][:OPTION=VALUE]`."""
    rows, named, queries = data.partition(":queries=")
    return Source.parse(rows), Source.parse(queries) if named else None


def read_data(data: str) -> Array:
    """The matrix that FILE[:NAME][:OPTION=VALUE] names; of an ann-benchmarks file, its `train` rows.

    >>> import tempfile
    >>> from warpbook import bench
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/x.npz", items=np.ones((50, 8)), users=np.ones((20, 8)))
    ...     bench.read_data(f"{folder}/x.npz:users").shape
    (20, 8)
    """
    return _read(sources_of(data)[0])[0]


def load_vectors(data: str, queries: int = 1000, rows: int | None = None) -> Vectors:
    """At most `rows` rows and `queries` queries: those of `:queries=FILE`, the file's own, or held-out rows.

    The result has `database`, `queries`, `name`, `neighbours` and `metric`. NaN or infinity in it is a ValueError.

    >>> import tempfile
    >>> from warpbook import bench
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.save(f"{folder}/x.npy", np.ones((50, 8)))
    ...     own = bench.load_vectors(f"{folder}/x.npy", queries=3)
    >>> own.database.shape, own.queries.shape
    ((47, 8), (3, 8))
    """
    source, named = sources_of(data)
    label = f"{source.path.name}:{source.name}" if source.name else source.path.name
    database, source = _read(source)
    own_queries, neighbours = _published(source)
    if own_queries is None:
        if len(database) < 2:
            raise ValueError(f"{label} has {len(database)} row; holding out a query needs two")
        # The last rows, so that a memory-mapped database stays mapped.
        held_out = max(1, min(queries, len(database) // 10))
        require_finite(database, label, np.arange(len(database) - held_out, len(database))[:queries])
        database, own_queries = database[:-held_out], database[-held_out:]
    like_rows = None
    if named is not None:
        like_rows, own_queries, neighbours = own_queries[:queries], named.read(), None
    if own_queries.shape[1] != database.shape[1]:
        raise ValueError(f"{label} has rows of {database.shape[1]} values but queries of {own_queries.shape[1]}")
    require_finite(database[:rows], label)
    require_finite(own_queries[:queries], f"the queries of {label}")
    whole = rows is None or rows >= len(database)  # published neighbours hold for all rows only
    return Vectors(
        name=label,
        database=database[:rows],
        queries=own_queries[:queries],
        neighbours=np.asarray(neighbours[:queries]) if whole and neighbours is not None else None,
        metric=source.metric(),
        held_out=like_rows,
    )


def _read(source: Source) -> tuple[Array, Source]:
    """The matrix, and the source with the name that it was read by. Only a file that needs a name is opened again."""
    try:
        return source.read(), source
    except ValueError:
        if source.name is not None or not _has_own_queries(source):
            raise
    train = replace(source, name="train")
    return train.read(), train


def _has_own_queries(source: Source) -> bool:
    return {"train", "test"} <= set(source.matrix_names())


def _published(source: Source) -> tuple[Array | None, Array | None]:
    """Queries and neighbours: inside an ann-benchmarks file, or beside a TEXMEX `*_base` file."""
    if source.name == "train" and _has_own_queries(source):
        neighbours = replace(source, name="neighbors").read() if "neighbors" in source.matrix_names() else None
        return replace(source, name="test").read(), neighbours
    path = source.path
    prefix = path.stem.removesuffix("_base")
    queries = replace(source, path=path.with_name(f"{prefix}_query{path.suffix}"))
    if prefix == path.stem or not queries.path.exists():
        return None, None
    if queries.name not in queries.matrix_names():
        queries = replace(queries, name=None)
    truth = path.with_name(f"{prefix}_groundtruth.ivecs")
    return queries.read(), Source(truth).read() if truth.exists() else None


def _readable(data: str) -> str:
    try:
        read_data(data)
    except (OSError, MemoryError, TypeError) as error:
        raise ValueError(str(error)) from None
    return data


# Declaring `data: VectorFile = None` has the file read before any notebook starts.
VectorFile = Annotated[str, AfterValidator(_readable)]
