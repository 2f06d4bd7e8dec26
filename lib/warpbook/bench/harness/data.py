"""The user's own data, as `--data FILE[:NAME]` names it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from warpbook import datasets
from warpbook.runtime.arrays import Array


@dataclass(frozen=True)
class Vectors:
    """Rows to search and queries for them. `neighbours` and `metric` are the file's own, or None."""

    name: str
    database: Array
    queries: Array
    neighbours: Array | None
    metric: str | None


def locate(data: str) -> tuple[Path, str | None]:
    """Splits FILE[:NAME]. Both parts may hold colons, so the longest path that exists wins."""
    file = data
    while file:
        path = Path(file).expanduser()
        if path.exists():
            return path, data[len(file) + 1 :] or None
        file = file.rpartition(":")[0]
    raise ValueError(f"there is no file {data!r}")


def read_data(data: str) -> Array:
    """The matrix that FILE[:NAME] names; of an ann-benchmarks file, its `train` rows."""
    return _read(*locate(data))[0]


def load_vectors(data: str, *, queries: int = 1000, rows: int | None = None) -> Vectors:
    """At most `rows` rows and `queries` queries: the file's own, else rows held out of it."""
    path, name = locate(data)
    label = f"{path.name}:{name}" if name else path.name
    database, name = _read(path, name)
    own_queries, neighbours = _published(path, name)
    if own_queries is None:
        if len(database) < 2:
            raise ValueError(f"{label} has {len(database)} row; holding out a query needs two")
        # The last rows, so that a memory-mapped database stays mapped.
        held_out = max(1, min(queries, len(database) // 10))
        database, own_queries = database[:-held_out], database[-held_out:]
    if own_queries.shape[1] != database.shape[1]:
        raise ValueError(f"{label} has rows of {database.shape[1]} values but queries of {own_queries.shape[1]}")
    whole = rows is None or rows >= len(database)  # published neighbours hold for all rows only
    return Vectors(
        name=label,
        database=database[:rows],
        queries=own_queries[:queries],
        neighbours=np.asarray(neighbours[:queries]) if whole and neighbours is not None else None,
        metric=datasets.stored_metric(path),
    )


def _read(path: Path, name: str | None) -> tuple[Array, str | None]:
    """The matrix, and the name that it was read by. Only a file that needs a name is opened again."""
    try:
        return datasets.read_vectors(path, name=name), name
    except ValueError:
        if name is not None or not _has_own_queries(path):
            raise
    return datasets.read_vectors(path, name="train"), "train"


def _has_own_queries(path: Path) -> bool:
    return {"train", "test"} <= set(datasets.matrix_names(path))


def _published(path: Path, name: str | None) -> tuple[Array | None, Array | None]:
    """Queries and neighbours: inside an ann-benchmarks file, or beside a TEXMEX `*_base` file."""
    if name == "train" and _has_own_queries(path):
        known = "neighbors" in datasets.matrix_names(path)
        neighbours = datasets.read_vectors(path, name="neighbors") if known else None
        return datasets.read_vectors(path, name="test"), neighbours
    prefix = path.stem.removesuffix("_base")
    queries = path.with_name(f"{prefix}_query{path.suffix}")
    if prefix == path.stem or not queries.exists():
        return None, None
    truth = path.with_name(f"{prefix}_groundtruth.ivecs")
    return datasets.read_vectors(queries), datasets.read_vectors(truth) if truth.exists() else None


def _readable(data: str) -> str:
    try:
        read_data(data)
    except (OSError, MemoryError, TypeError) as error:
        raise ValueError(str(error)) from None
    return data


# Declaring `data: VectorFile = None` has the file read before any notebook starts.
VectorFile = Annotated[str, AfterValidator(_readable)]
