"""Formats that are a short header and then raw values: TEXMEX's vecs, big-ann-benchmarks' bin, and NumPy's."""

import re
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from warpbook.datasets.stored import Options, Region, Stored, region, row_blocks
from warpbook.runtime.arrays import Array

VECS_TYPES = {".fvecs": "<f4", ".bvecs": "u1", ".ivecs": "<i4"}
BIN_TYPES = {".fbin": "<f4", ".f16bin": "<f2", ".u8bin": "u1", ".i8bin": "i1", ".ibin": "<i4"}
CROPPED = re.compile(r"\.crop_nb_(\d+)$", re.IGNORECASE)  # how big-ann-benchmarks names a file's first rows
ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field that follow it


def extension_of(path: Path) -> str:
    return Path(CROPPED.sub("", path.name)).suffix.lower()


def open_vecs(path: Path, options: Options) -> dict[str, Stored]:
    """Each row is its length as an int32, then its values."""
    dtype, size = np.dtype(VECS_TYPES[extension_of(path)]), path.stat().st_size
    dim = int(region(path, "<i4", (1,), 0).whole()[0])
    row_bytes, length_columns = 4 + dim * dtype.itemsize, 4 // dtype.itemsize
    if dim <= 0 or row_bytes > size:
        raise ValueError(f"it is cut off or in another format: row 0 claims {dim:,} values, in {size:,} bytes")
    rows, start = region(path, dtype, (size // row_bytes, length_columns + dim), 0), 0
    for block in rows.blocks():
        lengths = block[:, :length_columns].view("<i4")[:, 0]
        if (wrong := np.flatnonzero(lengths != dim)).size:
            row = wrong[0]
            raise ValueError(f"it is ragged: row {start + row} has {lengths[row]} values, and row 0 has {dim}")
        start += len(block)
    if size % row_bytes:
        raise ValueError(f"it is cut off or ragged: row {start} has {size % row_bytes} of its {row_bytes} bytes")
    return {"vectors": _stored(replace(rows, skipped_columns=length_columns))}


def open_bin(path: Path, options: Options) -> dict[str, Stored]:
    """The number of rows and of columns, then the values."""
    values, spare = _bin_values(path, BIN_TYPES[extension_of(path)])
    if spare == values.end - values.offset and values.dtype == "<i4":
        return _ground_truth(values)
    if spare:
        raise ValueError(f"it has {spare:,} bytes more than the {values.dtype} {values.shape} that its header claims")
    return {"vectors": _stored(values)}


def open_untyped_bin(path: Path, options: Options) -> dict[str, Stored]:
    """Many things are called .bin. Only ground truth can be recognised: each row's distances are in order."""
    refusal = ValueError(
        "a .bin file is read only as big-ann ground truth, and this is none or is cut off; "
        f"if it is a matrix, give it the extension of its type: {', '.join(BIN_TYPES)}"
    )
    try:
        neighbours, spare = _bin_values(path, "<i4")
    except ValueError:
        raise refusal from None
    if spare != neighbours.end - neighbours.offset:
        raise refusal
    steps = np.diff(next(region(path, "<f4", neighbours.shape, neighbours.end).blocks()))
    if next(neighbours.blocks()).min() < -1 or ((steps < 0).any() and (steps > 0).any()):
        raise refusal
    return _ground_truth(neighbours)


def _bin_values(path: Path, dtype: str) -> tuple[Region, int]:
    """The matrix that the header claims, and the bytes after it."""
    size, header = path.stat().st_size, region(path, "<u4", (2,), 0)
    if header.whole()[1] == 0 and size > 16:  # no columns, so this is the high half of a uint64
        header = region(path, "<u8", (2,), 0)
    rows, dim = header.whole().tolist()
    if cropped := CROPPED.search(path.name):  # the header may still be that of the whole file
        rows = min(rows, int(cropped[1]))
    values = region(path, dtype, (rows, dim), header.end)
    return values, size - values.end


def _ground_truth(neighbours: Region) -> dict[str, Stored]:
    distances = region(neighbours.path, "<f4", neighbours.shape, neighbours.end)
    return {"neighbors": _stored(neighbours), "distances": _stored(distances)}


def open_npy(path: Path, options: Options) -> dict[str, Stored]:
    with path.open("rb") as stream:
        shape, fortran, dtype = _npy_header(stream)
        values = region(path, dtype, shape, stream.tell(), fortran=fortran)
    if spare := path.stat().st_size - values.end:
        options.refuse_if_strict(f"{spare:,} spare bytes follow its {dtype} {shape}, as when np.save is called twice")
    return {"vectors": _stored(values)}


def open_npz(path: Path, options: Options) -> dict[str, Stored]:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as stream:
                    shape = _npy_header(stream)[0]
                blocks = partial(_npz_blocks, path, member, options)
                arrays[member.filename.removesuffix(".npy")] = Stored(blocks, len(shape) == 2, *shape[:1])
    return arrays


def _npz_blocks(path: Path, member: zipfile.ZipInfo, options: Options) -> Iterator[Array | Region]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        shape, fortran, dtype = _npy_header(stream)
        if dtype.hasobject:
            raise ValueError(f"{member.filename} holds Python objects, which are never unpickled")
        spare = member.file_size - stream.tell() - prod(shape) * dtype.itemsize
        if spare < 0:
            raise ValueError(f"it is cut off: {member.filename} claims {dtype} {shape} in {member.file_size:,} bytes")
        if spare:
            options.refuse_if_strict(f"{spare:,} spare bytes follow the {dtype} {shape} in {member.filename}")
        if member.compress_type == zipfile.ZIP_STORED:
            lengths = ZIP_HEADER.unpack(region(path, np.uint8, (ZIP_HEADER.size,), member.header_offset).whole())
            start = member.header_offset + ZIP_HEADER.size + sum(lengths) + stream.tell()
            yield region(path, dtype, shape, start, fortran=fortran)
        elif fortran or not shape:  # no row is complete before the last column
            yield np.frombuffer(stream.read(), dtype, prod(shape)).reshape(shape, order="F")
        else:
            for block in row_blocks(shape):
                block_shape = (block.stop - block.start, *shape[1:])
                yield np.frombuffer(stream.read(prod(block_shape) * dtype.itemsize), dtype).reshape(block_shape)


def _npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _stored(values: Region) -> Stored:
    return Stored(lambda: [values], len(values.shape) == 2, *values.shape[:1])
