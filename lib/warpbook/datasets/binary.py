"""Formats that are a short header and then raw values: TEXMEX's vecs, big-ann-benchmarks' bin, and NumPy's."""

import struct
import zipfile
from collections.abc import Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from warpbook.datasets.stored import Stored, map_array, row_blocks
from warpbook.runtime.arrays import Array

VECS_TYPES = {".fvecs": "<f4", ".bvecs": "u1", ".ivecs": "<i4"}
BIN_TYPES = {".fbin": "<f4", ".u8bin": "u1", ".i8bin": "i1", ".ibin": "<i4"}
ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field that follow it


def open_vecs(path: Path) -> dict[str, Stored]:
    """Each row is its length as an int32, then its values."""
    dtype, size = np.dtype(VECS_TYPES[path.suffix.lower()]), path.stat().st_size
    dim = int(map_array(path, "<i4", (1,), 0)[0])
    row_bytes = 4 + dim * dtype.itemsize
    if dim <= 0 or row_bytes > size:
        raise ValueError(f"it is cut off or in another format: row 0 claims {dim:,} values, in {size:,} bytes")
    rows = map_array(path, np.uint8, (size // row_bytes, row_bytes), 0)
    lengths = rows[:, :4].view("<i4")[:, 0]
    for block in row_blocks(lengths.shape):
        if (wrong := block.start + np.flatnonzero(lengths[block] != dim)).size:
            raise ValueError(f"it is ragged: row {wrong[0]} has {lengths[wrong[0]]} values, and row 0 has {dim}")
    if size % row_bytes:
        raise ValueError(f"it is cut off or ragged: row {len(rows)} has {size % row_bytes} of its {row_bytes} bytes")
    return {"vectors": _mapped(rows[:, 4:].view(dtype))}


def open_bin(path: Path) -> dict[str, Stored]:
    """The number of rows and of columns as uint32, then the values."""
    shape = tuple(map_array(path, "<u4", (2,), 0).tolist())
    values = map_array(path, BIN_TYPES[path.suffix.lower()], shape, 8)
    spare = path.stat().st_size - 8 - values.nbytes
    if spare == values.nbytes and values.dtype == "<i4":  # ground truth: the neighbours, then their distances
        return {"neighbors": _mapped(values), "distances": _mapped(map_array(path, "<f4", shape, 8 + spare))}
    if spare:
        raise ValueError(f"it has {spare:,} bytes more than the {values.dtype} {shape} that its header claims")
    return {"vectors": _mapped(values)}


def open_npy(path: Path) -> dict[str, Stored]:
    with path.open("rb") as stream:
        shape, fortran, dtype = _npy_header(stream)
        return {"vectors": _mapped(map_array(path, dtype, shape, stream.tell(), fortran=fortran))}


def open_npz(path: Path) -> dict[str, Stored]:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as stream:
                    shape = _npy_header(stream)[0]
                blocks = partial(_npz_blocks, path, member)
                arrays[member.filename.removesuffix(".npy")] = Stored(blocks, len(shape) == 2, *shape[:1])
    return arrays


def _npz_blocks(path: Path, member: zipfile.ZipInfo) -> Iterator[Array]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        shape, fortran, dtype = _npy_header(stream)
        if dtype.hasobject:
            raise ValueError(f"{member.filename} holds Python objects, which are never unpickled")
        if prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"it is cut off: {member.filename} claims {dtype} {shape} in {member.file_size:,} bytes")
        if member.compress_type == zipfile.ZIP_STORED:
            lengths = ZIP_HEADER.unpack(map_array(path, np.uint8, (ZIP_HEADER.size,), member.header_offset))
            start = member.header_offset + ZIP_HEADER.size + sum(lengths) + stream.tell()
            yield map_array(path, dtype, shape, start, fortran=fortran)
        elif fortran or not shape:  # no row is complete before the last column
            yield np.frombuffer(stream.read(), dtype).reshape(shape, order="F")
        else:
            for block in row_blocks(shape):
                block_shape = (block.stop - block.start, *shape[1:])
                yield np.frombuffer(stream.read(prod(block_shape) * dtype.itemsize), dtype).reshape(block_shape)


def _npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _mapped(array: Array) -> Stored:
    return Stored(lambda: [array], array.ndim == 2, *array.shape[:1])
