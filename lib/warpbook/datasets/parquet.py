"""Parquet files, and folders of them. A vector is a list, a tensor, Spark's struct or a row of numeric columns."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from warpbook.datasets.columns import ENCODED, IDS, LISTS, TEXT, Column, chosen_columns, describe, table_arrays
from warpbook.datasets.layout import SAMPLE_LINES
from warpbook.datasets.stored import BLOCK_VALUES, Options, Stored, listed, quoted, refuse_placeholder
from warpbook.runtime.arrays import Array

BLOCK_ROWS = 8192  # a list's length is unknown before it is read; at 1,536 float32 values this is 50 MB
BUFFER_BYTES = 1 << 20  # without a buffer, Arrow reads a whole row group at once
ONE_OF_SEVERAL = re.compile(r"(.*?)(\d+)-of-(\d+)")  # train-00002-of-00004.parquet
NUMBERED = re.compile(r"(\D*)(\d+)(?![0-9a-f])")  # part.2.parquet, part-00002-c000.snappy.parquet
LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
SPARK_FIELDS = ["type", "size", "indices", "values"]


def open_parquet(path: Path, options: Options) -> dict[str, Stored]:
    """A folder's parts follow in the order of the numbers in their names."""
    parts = _parts(path, options) if path.is_dir() else [path]
    footers = {}
    for part in parts:
        with _opened(part) as stream:
            footers[part] = pq.read_metadata(stream)
    filled = [part for part in parts if footers[part].num_rows]
    if not filled:
        raise ValueError("it is empty")
    parts, schema = filled, footers[filled[0]].schema.to_arrow_schema()
    if odd := [part for part in parts if footers[part].schema.to_arrow_schema() != schema]:
        raise ValueError(f"{odd[0].name} and {parts[0].name} have different columns or types")
    with _opened(parts[0]) as stream:
        sample = next(_file(stream, len(schema)).iter_batches(SAMPLE_LINES))
    # pandas lists the columns that hold the rows' labels.
    labels = (schema.pandas_metadata or {}).get("index_columns", [])
    columns = [
        Column(name, TEXT) if name in labels else _describe(name, sample.column(place), first=place == 0)
        for place, name in enumerate(schema.names)
    ]
    return table_arrays(
        columns,
        options,
        lambda place: _column(parts, schema.names[place]),
        lambda places: _side_by_side(parts, [schema.names[place] for place in places]),
        rows=sum(footer.num_rows for footer in footers.values()),
    )


def read_columns(path: Path, options: Options, wanted: str | Sequence[str] | None) -> dict[str, Any]:
    tables = []
    for part in _parts(path, options) if path.is_dir() else [path]:
        with _opened(part) as stream:
            file = pq.ParquetFile(stream)
            names = file.schema_arrow.names
            tables.append(file.read([names[place] for place in chosen_columns(wanted or names, names)]))
    table = pa.concat_tables(tables, promote_options="default")
    return dict(zip(table.column_names, table.columns, strict=True))


def _parts(folder: Path, options: Options) -> list[Path]:
    found = (part for part in folder.rglob("*") if part.suffix.lower() == ".parquet" and not part.is_dir())
    parts = [part for part in found if not any(name[0] in "._" for name in part.relative_to(folder).parts)]
    if not parts:
        raise ValueError("it is a folder without .parquet files")
    _require_every_part(parts, options)
    return sorted(parts, key=lambda part: re.sub(r"[0-9]+", lambda number: number[0].zfill(20), str(part)))


def _require_every_part(parts: list[Path], options: Options) -> None:
    series: dict[tuple[Path, str, int], dict[int, re.Match[str]]] = defaultdict(dict)
    for part in parts:
        if match := ONE_OF_SEVERAL.match(part.name):
            series[part.parent, match[1], int(match[3])][int(match[2])] = match
        elif match := NUMBERED.match(part.name):  # a writer may spread these over several folders
            series[Path(), match[1], 0][int(match[2])] = match
    for (_, prefix, total), numbered in series.items():
        if min(numbered) > 1 and not total and not prefix.startswith("part"):
            continue  # years or dates, which need not follow each other
        from_zero = 0 in numbered or prefix == "part." or (total and total not in numbered)  # Dask starts at part.0
        first, model = int(not from_zero), numbered[min(numbered)]
        expected = range(first, first + total if total else max(numbered))
        if (absent := next((number for number in expected if number not in numbered), None)) is not None:
            name = f"{prefix}{absent:0{len(model[2])}}{model.string[model.end(2) :]}"
            options.refuse_if_strict(f"its part {name} is missing")


@contextmanager
def _opened(part: Path) -> Iterator[Any]:
    """Arrow's errors do not say which of a folder's files they are about."""
    with part.open("rb") as stream:
        try:
            yield stream
        except (pa.ArrowInvalid, OSError) as error:
            stream.seek(0)
            refuse_placeholder(stream.read(64), part.name)
            raise ValueError(f"{part.name} is cut off, damaged or in another format ({error})") from None


def _is_spark_vector(kind: Any) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == SPARK_FIELDS


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind))


def _holds_vectors(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)  # a tensor is stored as a list
    if isinstance(kind, LIST_TYPES):
        return _is_number(kind.value_type) or _holds_vectors(kind.value_type)
    return _is_spark_vector(kind)


def _describe(name: str, sample: Any, *, first: bool) -> Column:
    kind = sample.type
    if _holds_vectors(kind):
        row = (sample.field("values") if _is_spark_vector(kind) else sample)[0].as_py()
        return Column(name, LISTS, len(row or []))
    if pa.types.is_nested(kind) or pa.types.is_temporal(kind):
        return Column(name, TEXT)
    column = describe(name, ["" if cell is None else str(cell) for cell in sample.to_pylist()], first=first)
    if _is_number(kind) or pa.types.is_decimal(kind):
        return column if column.kind == IDS else Column(name, str(kind))
    return column if column.kind == TEXT else Column(name, ENCODED)


def _file(stream: Any, columns: int) -> Any:
    return pq.ParquetFile(stream, buffer_size=BUFFER_BYTES // columns + 4096, pre_buffer=False)


def _batches(parts: list[Path], names: list[str]) -> Iterator[tuple[int, Any]]:
    """Arrow's batches, each with the number of its first row."""
    start, rows = 0, min(BLOCK_ROWS, max(1, BLOCK_VALUES // len(names)))
    for part in parts:
        with _opened(part) as stream:
            for batch in _file(stream, len(names)).iter_batches(rows, columns=names):
                yield start, batch
                start += len(batch)


def _column(parts: list[Path], name: str) -> Iterator[Array]:
    for start, batch in _batches(parts, [name]):
        yield _rows(batch.column(name), name, start)


def _side_by_side(parts: list[Path], names: list[str]) -> Iterator[Array]:
    for start, batch in _batches(parts, names):
        columns = {name: _rows(batch.column(name), name, start) for name in names}
        if other := [name for name, values in columns.items() if values.dtype.kind not in "biuf"]:
            raise ValueError(f"{listed(other)} must hold numbers to be part of the vectors; columns= picks others")
        vectors = np.column_stack([columns[name] for name in names])
        for name, values in columns.items():
            if values.dtype.kind in "iu" and (values.astype(vectors.dtype).astype(values.dtype) != values).any():
                raise ValueError(f"{vectors.dtype} cannot hold every digit of {quoted(name)}; name= reads it alone")
        yield vectors


def _rows(column: Any, name: str, start: int) -> Array:
    if column.null_count:
        raise ValueError(f"row {start + column.is_null().index(True).as_py()} is null in column {quoted(name)}")
    if isinstance(column, pa.ExtensionArray):
        if sum(length > 1 for length in getattr(column.type, "shape", [])) > 1:
            raise ValueError(f"each row of {quoted(name)} is a tensor of shape {column.type.shape}, not a vector")
        column = column.storage
    if _is_spark_vector(column.type):
        if (sparse := np.flatnonzero(column.field("type").to_numpy() != 1)).size:
            raise ValueError(f"row {start + sparse[0]} of {quoted(name)} is sparse; save it with vector_to_array")
        return _rows(column.field("values"), name, start)
    values = column.flatten() if isinstance(column.type, LIST_TYPES) else column
    if pa.types.is_nested(values.type):
        raise ValueError(f"{quoted(name)} holds {quoted(str(column.type))}, which is neither a vector nor one value")
    if not isinstance(column.type, LIST_TYPES):
        return values.to_numpy(zero_copy_only=False)
    lengths = column.value_lengths().to_numpy()
    if (wrong := np.flatnonzero(lengths != lengths[0])).size:
        row = wrong[0]
        raise ValueError(f"it is ragged: row {start + row} has {lengths[row]} values, and row {start} has {lengths[0]}")
    if values.null_count:
        raise ValueError(f"row {start + values.is_null().index(True).as_py() // lengths[0]} holds a null")
    return values.to_numpy(zero_copy_only=False).reshape(len(column), lengths[0])
