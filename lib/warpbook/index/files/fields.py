"""The pieces that Faiss's files are made of: tags, headers and vectors, little-endian and unpadded."""

import math
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpbook.index.files.contents import Floats

HEADER = "<iqqq?i"  # dim, total, two that Faiss skips, trained, metric
UNUSED = 2**20
COSINE_MARK = int.from_bytes(b"cosine\0\0", "little")  # in place of the first that Faiss skips
INNER_PRODUCT, L2 = 0, 1
NO_MAP, ARRAY_MAP, HASHED_MAP = 0, 1, 2  # the kinds of direct map
SCALAR_TYPES = {"int8": 0, "float16": 4}
CHECKED_VALUES = 1 << 20  # at a time, so that looking for NaN allocates little
TAGS = {
    b"IxF2": "a flat L2 index",
    b"IxFI": "a flat inner-product index",
    b"IwFl": "an IVF flat index",
    b"IwSq": "an IVF scalar-quantizer index",
    b"IwPQ": "an IVF-PQ index",
    b"IxPT": "an index behind OPQ or another transform",
    b"IxMp": "an id map",
    b"IxM2": "an id map",
    b"IxRF": "a refined index",
    b"IxPq": "a PQ index without lists",
    b"IxSQ": "a scalar-quantizer index without lists",
    b"IwPf": "a fast-scan index",
    b"IwQR": "an IVF-PQ index with refinement codes",
    b"IHNf": "an HNSW index",
    b"Imiq": "a multi-index quantizer",
    b"LTra": "a rotation",
    b"rrot": "a random rotation",
    b"VNrm": "scaling to unit length",
    b"Pcam": "PCA",
    b"ilar": "lists held in the file",
    b"ilod": "on-disk lists",
    b"il00": "no lists",
    b"full": "every list's size",
    b"sprs": "the sizes of the non-empty lists",
}


class Header(NamedTuple):
    dim: int
    total: int
    trained: bool
    metric: str


class Reader:
    """Hands out views of the bytes, so a header that lies makes nothing allocate."""

    def __init__(self, data: NDArray[np.uint8], name: str) -> None:
        self.rest, self.name = data, name

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"{self.name} is not a usable index file: {problem}")

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise self.refusal(problem)

    def array(self, dtype: str, count: int, what: str) -> NDArray[Any]:
        size, left = count * np.dtype(dtype).itemsize, len(self.rest)
        self.require(size <= left, f"it is cut off in {what}: {size:,} bytes needed, {left:,} left")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken.view(dtype)

    def fields(self, layout: str, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.array("u1", struct.calcsize(layout), what).tobytes())

    def vector(self, dtype: str, what: str) -> NDArray[Any]:
        return self.array(dtype, self.fields("<Q", what)[0], what)

    def floats(self, shape: tuple[int, ...], what: str) -> Floats:
        values, wanted = self.vector("<f4", what), math.prod(shape)
        self.require(len(values) == wanted, f"{what} hold {len(values):,} values, not {wanted:,}")
        self.require_finite(values, what)
        return values.reshape(shape)

    def require_finite(self, values: NDArray[Any], what: str) -> None:
        for start in range(0, len(values), CHECKED_VALUES):
            self.require(np.isfinite(values[start : start + CHECKED_VALUES]).all(), f"{what} hold NaN or infinity")

    def tag(self, what: str, *allowed: bytes) -> bytes:
        (found,) = self.fields("4s", what)
        if found not in allowed:
            names = [f"{str(tag)[1:]} ({TAGS.get(tag, 'unknown')})" for tag in (found, *allowed)]
            raise self.refusal(f"{what} is {names[0]}, not {' or '.join(names[1:])}")
        return bytes(found)

    def header(self, what: str) -> Header:
        dim, total, mark, _, trained, metric = self.fields(HEADER, what)
        self.require(dim > 0 and total >= 0, f"{what} claims {total} vectors of dimension {dim}")
        self.require(metric in (INNER_PRODUCT, L2), f"{what} has metric {metric}, not L2 or inner product")
        name = "l2" if metric == L2 else "cosine" if mark == COSINE_MARK else "inner_product"
        return Header(dim, total, trained, name)


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    def fields(self, layout: str, *values: Any) -> None:
        self.file.write(struct.pack(layout, *values))

    def array(self, values: NDArray[Any], dtype: str) -> None:
        self.file.write(values.astype(dtype, copy=False).tobytes())

    def vector(self, values: NDArray[Any] | None, dtype: str) -> None:
        self.fields("<Q", 0 if values is None else values.size)
        if values is not None:
            self.array(values, dtype)

    def header(self, tag: bytes, header: Header) -> None:
        mark = COSINE_MARK if header.metric == "cosine" else UNUSED
        metric = L2 if header.metric == "l2" else INNER_PRODUCT
        self.fields("4s", tag)
        self.fields(HEADER, header.dim, header.total, mark, UNUSED, header.trained, metric)
