"""Formats that hold named arrays: HDF5 and safetensors."""

import json
import re
from collections.abc import Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from warpbook.datasets.stored import Options, Region, Stored, region, row_blocks
from warpbook.runtime.arrays import Array


def open_hdf5(path: Path, options: Options) -> dict[str, Stored]:
    import h5py

    arrays = {}

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape:
            arrays[name] = Stored(partial(_hdf5_blocks, path, name, options), item.ndim == 2, len(item))

    with h5py.File(path, "r") as file:
        file.visititems(visit)
    return arrays


def hdf5_distance(path: Path) -> str | None:
    import h5py

    with h5py.File(path, "r") as file:
        distance = file.attrs.get("distance")
    return None if distance is None else str(np.asarray(distance).astype(str)).lower()


def _hdf5_blocks(path: Path, name: str, options: Options) -> Iterator[Array | Region]:
    import h5py

    with h5py.File(path, "r") as file:
        dataset = file[name]
        _require_written(dataset, options)
        if dataset.dtype.kind in "iuf" and (offset := dataset.id.get_offset()) is not None:
            yield region(path, dataset.dtype, dataset.shape, offset)
            return
        values = dataset.asstr() if h5py.check_string_dtype(dataset.dtype) else dataset
        for block in row_blocks(dataset.shape):
            yield values[block]


def _require_written(dataset: Any, options: Options) -> None:
    """HDF5 gives a fill value, usually zero, for whatever is not there."""
    path, name = Path(dataset.file.filename), dataset.name.lstrip("/")
    if dataset.is_virtual:
        sources = dataset.virtual_sources()
        for source in sources:
            _require_source(path, source, options)
        missing = dataset.size - sum(source.vspace.get_select_npoints() for source in sources)
        if missing > 0:
            options.refuse_if_strict(f"{missing:,} values of the virtual dataset {name!r} have no source")
    elif not dataset.id.get_storage_size():
        raise ValueError(f"it is empty: {name!r} claims shape {dataset.shape}, but nothing was written to it")
    elif dataset.chunks:
        chunks = prod(-(-length // step) for length, step in zip(dataset.shape, dataset.chunks, strict=True))
        if missing := chunks - dataset.id.get_num_chunks():
            options.refuse_if_strict(f"{missing:,} of the {chunks:,} chunks of {name!r} were never written")


def _require_source(path: Path, source: Any, options: Options) -> None:
    import h5py

    named = Path(source.file_name.replace("%%", "%"))
    # Where HDF5 looks. It writes "." for the file itself, and finds a source that has moved along with it.
    places = [path] if source.file_name == "." else [path.parent / named, named, path.parent / named.name]
    if not (place := next((place for place in places if place.is_file()), None)):
        raise ValueError(f"it is a virtual dataset, and its source {source.file_name} is missing")
    with h5py.File(place, "r") as file:
        if source.dset_name not in file:
            raise ValueError(f"it is a virtual dataset, and its source {place} has no {source.dset_name!r}")
        if file[source.dset_name].size < source.vspace.get_select_npoints():
            raise ValueError(f"it is a virtual dataset, and {source.dset_name!r} in its source {place} is cut off")
        _require_written(file[source.dset_name], options)


def open_safetensors(path: Path, options: Options) -> dict[str, Stored]:
    """A JSON header, after its length as uint64. The library would map the whole file, and has no NumPy bfloat16."""
    length = region(path, "<u8", (1,), 0)
    header = region(path, np.uint8, (int(length.whole()[0]),), length.end)
    tensors = json.loads(header.whole().tobytes())
    tensors.pop("__metadata__", None)
    size = header.end + max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0)
    if size != path.stat().st_size:
        raise ValueError(f"it is cut off or damaged: it claims {size:,} bytes and has {path.stat().st_size:,}")
    return {
        name: Stored(partial(_tensor_blocks, path, header.end, tensor), len(tensor["shape"]) == 2, *tensor["shape"][:1])
        for name, tensor in sorted(tensors.items())
    }


def _tensor_blocks(path: Path, start: int, tensor: dict[str, Any]) -> Iterator[Array | Region]:
    if not (match := re.fullmatch(r"(F|I|U|BF)(8|16|32|64)", tensor["dtype"])):
        raise ValueError(f"the tensor's type is {tensor['dtype']}; it must be an integer or a float of 16 bits or more")
    kind = "u" if match[1] == "BF" else match[1].lower()
    first, last = tensor["data_offsets"]
    values = region(path, f"<{kind}{int(match[2]) // 8}", tuple(tensor["shape"]), start + first)
    if values.end != start + last:
        raise ValueError(f"it is damaged: {tensor['dtype']} {values.shape} does not take {last - first:,} bytes")
    if match[1] != "BF":
        yield values
        return
    for block in values.blocks():  # a bfloat16 is the high half of a float32
        yield (np.asarray(block, np.uint32) << 16).view(np.float32)
