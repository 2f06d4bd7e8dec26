"""Faiss's `IndexIVFPQ` file format, both ways. docs/ivfpq.md has the layout."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

MAX_SIZE = 2**31 - 1  # of dim, as the file holds it, and of nlist, as labels do
HEADER = "<iqqq?i"  # dim, total, two unused, trained, metric
UNUSED = 2**20
INNER_PRODUCT, L2 = 0, 1
TAGS = {
    b"IwPQ": "an IVF-PQ index",
    b"IxF2": "a flat L2 index",
    b"IxFI": "a flat inner-product index",
    b"IxPT": "an index behind OPQ or another transform",
    b"IxMp": "an id map",
    b"IxM2": "an id map",
    b"IxRF": "a refined index",
    b"IxPq": "a PQ index without lists",
    b"IwPf": "a fast-scan index",
    b"IwQR": "an IVF-PQ index with refinement codes",
    b"IwFl": "an IVF flat index",
    b"IwSq": "an IVF scalar-quantizer index",
    b"IHNf": "an HNSW index",
    b"Imiq": "a multi-index quantizer",
    b"ilar": "lists held in the file",
    b"ilod": "on-disk lists",
    b"il00": "no lists",
    b"full": "every list's size",
    b"sprs": "the sizes of the non-empty lists",
}

StoredList = tuple[int, NDArray[np.uint8], NDArray[np.int64]]  # its number, codes and ids


@dataclass(frozen=True)
class Description:
    """Everything in a file but its lists. An untrained index has no centres or codebooks."""

    dim: int
    nlist: int
    m: int
    nbits: int
    nprobe: int
    inner_product: bool
    centres_inner_product: bool
    by_residual: bool
    centres: NDArray[np.float32] | None
    codebooks: NDArray[np.float32] | None

    @property
    def code_size(self) -> int:
        return (self.m * self.nbits + 7) // 8


class Reader:
    """Hands out views of the bytes, so a header that lies makes nothing allocate."""

    def __init__(self, data: NDArray[np.uint8], name: str) -> None:
        self.rest, self.name = data, name

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise ValueError(f"{self.name} is not a usable Faiss IndexIVFPQ file: {problem}")

    def array(self, dtype: str, count: int, what: str) -> NDArray[Any]:
        size, left = count * np.dtype(dtype).itemsize, len(self.rest)
        self.require(size <= left, f"it is cut off in {what}: {size:,} bytes needed, {left:,} left")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken.view(dtype)

    def fields(self, layout: str, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.array("u1", struct.calcsize(layout), what).tobytes())

    def vector(self, dtype: str, what: str) -> NDArray[Any]:
        return self.array(dtype, self.fields("<Q", what)[0], what)

    def floats(self, shape: tuple[int, ...], what: str) -> NDArray[np.float32]:
        values, wanted = self.vector("<f4", what), int(np.prod(shape, dtype=object))
        self.require(len(values) == wanted, f"{what} hold {len(values):,} values, not {wanted:,}")
        self.require(np.isfinite(values).all(), f"{what} hold NaN or infinity")
        return values.reshape(shape).astype(np.float32)

    def tag(self, what: str, *allowed: bytes) -> bytes:
        (found,) = self.fields("4s", what)
        names = [f"{str(tag)[1:]} ({TAGS.get(tag, 'unknown')})" for tag in (found, *allowed)]
        self.require(found in allowed, f"{what} is {names[0]}, not {' or '.join(names[1:])}")
        return bytes(found)

    def header(self, what: str) -> tuple[int, int, bool, bool]:
        dim, total, _, _, trained, metric = self.fields(HEADER, what)
        self.require(dim > 0 and total >= 0, f"{what} claims {total} vectors of dimension {dim}")
        self.require(metric in (INNER_PRODUCT, L2), f"{what} has metric {metric}, not L2 or inner product")
        return dim, total, trained, metric == INNER_PRODUCT


def read(data: NDArray[np.uint8], name: str) -> tuple[Description, list[StoredList]]:
    """Checks a whole file, and returns its non-empty lists as views of `data`."""
    file = Reader(data, name)
    file.tag("the index", b"IwPQ")
    dim, total, trained, inner_product = file.header("the header")
    nlist, nprobe = file.fields("<QQ", "the header")
    file.require(1 <= nlist <= MAX_SIZE, f"it claims {nlist:,} lists")

    file.tag("the coarse quantizer", b"IxF2", b"IxFI")
    centre_dim, count, _, centres_inner_product = file.header("the coarse quantizer")
    file.require(centre_dim == dim, f"the centres have dimension {centre_dim}, the index {dim}")
    file.require(count == nlist or not trained, f"it has {count:,} centres for {nlist:,} lists")
    file.require(count <= MAX_SIZE, f"it claims {count:,} centres")
    centres = file.floats((count, dim), "the centres")

    (kind,) = file.fields("B", "the direct map")
    file.require(kind <= 2, f"the direct map is of unknown kind {kind}")
    file.vector("<i8", "the direct map")
    if kind == 2:
        file.vector("V16", "the direct map")

    by_residual, code_size, pq_dim, m, nbits = file.fields("<?QQQQ", "the codebooks")
    file.require(1 <= nbits <= 8, f"its codes have {nbits} bits, and at most 8 are supported")
    file.require(pq_dim == dim, f"the codebooks have dimension {pq_dim}, the index {dim}")
    file.require(m > 0 and dim % m == 0, f"m = {m} does not divide the dimension {dim}")
    codebooks = file.floats((m, 2**nbits, dim // m), "the codebooks")
    index = Description(
        *(dim, nlist, m, nbits, max(nprobe, 1), inner_product, centres_inner_product, by_residual),
        centres=centres if trained else None,
        codebooks=codebooks if trained else None,
    )
    file.require(code_size == index.code_size, f"{m} x {nbits} bits are not {code_size} bytes")

    lists = _read_lists(file, index)
    held = sum(len(ids) for _, _, ids in lists)
    file.require(held <= total, f"its lists hold {held:,} vectors, and its header says {total:,}")
    file.require(trained or not held, f"it is untrained but holds {held:,} vectors")
    file.require(not len(file.rest), f"{len(file.rest):,} bytes follow the last list")
    return index, lists


def _read_lists(file: Reader, index: Description) -> list[StoredList]:
    file.tag("the list storage", b"ilar")
    found, wanted = file.fields("<QQ", "the list storage"), (index.nlist, index.code_size)
    file.require(found == wanted, f"the lists' count and code size are {found}, not {wanted}")
    layout = file.tag("the layout of the list sizes", b"full", b"sprs")
    sizes = file.vector("<u8", "the list sizes")
    if layout == b"full":
        file.require(len(sizes) == index.nlist, f"{len(sizes):,} sizes for {index.nlist:,} lists")
        numbers = np.arange(index.nlist, dtype=np.uint64)
    else:
        file.require(len(sizes) % 2 == 0, "the list sizes do not come in pairs")
        numbers, sizes = sizes[::2], sizes[1::2]
        in_order = (numbers[:-1] < numbers[1:]).all() and (numbers < index.nlist).all()
        file.require(in_order, f"the list numbers do not ascend from 0 to {index.nlist - 1:,}")
    lists = []
    for number, size in zip(numbers[sizes > 0].tolist(), sizes[sizes > 0].tolist(), strict=True):
        codes = file.array("u1", size * index.code_size, f"list {number}").reshape(size, -1)
        lists.append((number, codes, file.array("<i8", size, f"list {number}")))
    return lists


def batches(
    lists: list[StoredList], rows: int
) -> Iterator[tuple[NDArray[np.int32], NDArray[np.uint8], NDArray[np.int64]]]:
    """The labels, codes and ids of whole lists, about `rows` at a time."""
    sizes = np.array([len(ids) for _, _, ids in lists], np.int64)
    starts = np.unique(sizes.cumsum() // rows, return_index=True)[1]
    for start, stop in pairwise([*starts, len(lists)]):
        numbers, codes, ids = zip(*lists[start:stop], strict=True)
        yield np.repeat(np.array(numbers, np.int32), sizes[start:stop]), np.concatenate(codes), np.concatenate(ids)


def write(file: BinaryIO, index: Description, sizes: NDArray[np.int64], lists: Iterable[StoredList]) -> None:
    """Writes an index, given every list's size and the non-empty lists in ascending order."""

    def vector(values: NDArray[Any], dtype: str) -> None:
        file.write(struct.pack("<Q", values.size))
        file.write(values.astype(dtype).tobytes())

    def header(tag: bytes, total: int, trained: bool, inner_product: bool) -> None:
        metric = INNER_PRODUCT if inner_product else L2
        file.write(tag + struct.pack(HEADER, index.dim, total, UNUSED, UNUSED, trained, metric))

    centres = np.empty(0) if index.centres is None else index.centres
    header(b"IwPQ", int(sizes.sum()), index.centres is not None, index.inner_product)
    file.write(struct.pack("<QQ", index.nlist, index.nprobe))
    tag = b"IxFI" if index.centres_inner_product else b"IxF2"
    header(tag, len(centres), True, index.centres_inner_product)
    vector(centres, "<f4")
    file.write(struct.pack("<BQ", 0, 0))  # no direct map
    file.write(struct.pack("<?Q", index.by_residual, index.code_size))
    file.write(struct.pack("<QQQ", index.dim, index.m, index.nbits))
    untrained = np.zeros(index.dim << index.nbits)
    vector(untrained if index.codebooks is None else index.codebooks, "<f4")

    file.write(b"ilar" + struct.pack("<QQ", index.nlist, index.code_size))
    filled = np.flatnonzero(sizes)
    dense = len(filled) > index.nlist // 2  # whichever layout is shorter
    file.write(b"full" if dense else b"sprs")
    vector(sizes if dense else np.column_stack([filled, sizes[filled]]), "<u8")
    for _, codes, ids in lists:
        file.write(codes.tobytes())
        file.write(ids.astype("<i8").tobytes())
