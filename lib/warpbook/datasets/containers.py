"""Formats that hold named arrays and have a library of their own: HDF5, safetensors and Parquet."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from warpbook.datasets.stored import Stored, map_array, row_blocks
from warpbook.runtime.arrays import Array

PARQUET_BLOCK_ROWS = 8192
PARQUET_BUFFER_BYTES = 1 << 20  # without a buffer, Arrow reads a whole row group at once


def open_hdf5(path: Path) -> dict[str, Stored]:
    import h5py

    arrays = {}

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape:
            arrays[name] = Stored(partial(_hdf5_blocks, path, name), item.ndim == 2, len(item))

    with h5py.File(path, "r") as file:
        file.visititems(visit)
    return arrays


def hdf5_distance(path: Path) -> str | None:
    import h5py

    with h5py.File(path, "r") as file:
        distance = file.attrs.get("distance")
    return None if distance is None else str(np.asarray(distance).astype(str)).lower()


def _hdf5_blocks(path: Path, name: str) -> Iterator[Array]:
    import h5py

    with h5py.File(path, "r") as file:
        dataset = file[name]
        if not dataset.id.get_storage_size() and not dataset.is_virtual:
            raise ValueError(f"it is empty: {name!r} claims shape {dataset.shape}, but nothing was written to it")
        if dataset.dtype.kind in "iuf" and (offset := dataset.id.get_offset()) is not None:
            yield map_array(path, dataset.dtype, dataset.shape, offset)
            return
        values = dataset.asstr() if h5py.check_string_dtype(dataset.dtype) else dataset
        for block in row_blocks(dataset.shape):
            yield values[block]


def open_safetensors(path: Path) -> dict[str, Stored]:
    from safetensors import safe_open

    # The library checks the header, but can neither map a tensor for NumPy nor give it bfloat16.
    with safe_open(path, "numpy") as checked, path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        tensors, start = {name: header[name] for name in checked.keys()}, stream.tell()  # noqa: SIM118
    return {
        name: Stored(partial(_tensor_blocks, path, start, tensor), len(tensor["shape"]) == 2, *tensor["shape"][:1])
        for name, tensor in tensors.items()
    }


def _tensor_blocks(path: Path, start: int, tensor: dict[str, Any]) -> Iterator[Array]:
    if not (match := re.fullmatch(r"(F|I|U|BF)(8|16|32|64)", tensor["dtype"])):
        raise ValueError(f"the tensor's type is {tensor['dtype']}; it must be an integer or a float of 16 bits or more")
    kind = "u" if match[1] == "BF" else match[1].lower()
    values = map_array(path, f"<{kind}{int(match[2]) // 8}", tuple(tensor["shape"]), start + tensor["data_offsets"][0])
    if match[1] != "BF":
        yield values
        return
    for block in row_blocks(values.shape):  # a bfloat16 is the high half of a float32
        yield (np.asarray(values[block], np.uint32) << 16).view(np.float32)


def open_parquet(path: Path) -> dict[str, Stored]:
    """A list column is a matrix. A folder's parts follow in the order of the numbers in their names."""
    import pyarrow.parquet as pq

    parts = sorted(_parquet_parts(path), key=_natural_order) if path.is_dir() else [path]
    if not parts:
        raise ValueError("it is a folder without .parquet files")
    footers = []
    for part in parts:
        with part.open("rb") as stream:
            footers.append(pq.read_metadata(stream))
    schema, rows = footers[0].schema.to_arrow_schema(), sum(footer.num_rows for footer in footers)
    for part, footer in zip(parts, footers, strict=True):
        if footer.num_rows and footer.schema.to_arrow_schema() != schema:
            raise ValueError(f"{part.name} and {parts[0].name} have different columns or types")
    return {field.name: Stored(partial(_parquet_blocks, parts, field.name), _is_list(field), rows) for field in schema}


def _parquet_parts(folder: Path) -> Iterator[Path]:
    for part in folder.rglob("*"):
        hidden = any(name.startswith((".", "_")) for name in part.relative_to(folder).parts)
        if part.suffix.lower() == ".parquet" and part.is_file() and not hidden:
            yield part


def _natural_order(path: Path) -> list[int | str]:
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"([0-9]+)", str(path)))]


def _is_list(column: Any) -> bool:
    import pyarrow as pa

    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _parquet_blocks(parts: list[Path], name: str) -> Iterator[Array]:
    import pyarrow.parquet as pq

    start = 0
    for part in parts:
        with part.open("rb") as stream:
            file = pq.ParquetFile(stream, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False)
            for batch in file.iter_batches(PARQUET_BLOCK_ROWS, columns=[name]):
                yield _arrow_rows(batch.column(0), start)
                start += len(batch)


def _arrow_rows(column: Any, start: int) -> Array:
    if column.null_count:
        raise ValueError(f"row {start + column.is_null().index(True).as_py()} is null")
    if not _is_list(column):
        return column.to_numpy(zero_copy_only=False)
    lengths, values = column.value_lengths().to_numpy(), column.flatten()
    if (wrong := np.flatnonzero(lengths != lengths[0])).size:
        row = wrong[0]
        raise ValueError(f"it is ragged: row {start + row} has {lengths[row]} values, and row {start} has {lengths[0]}")
    if values.null_count:
        raise ValueError(f"row {start + values.is_null().index(True).as_py() // lengths[0]} holds a null")
    return values.to_numpy(zero_copy_only=False).reshape(len(column), lengths[0])
