"""Reads and writes the part of a Faiss file that holds a flat index."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from warpbook.index.files.fields import Header, Reader, Writer

TAGS = (b"IxF2", b"IxFI")


class Flat(NamedTuple):
    header: Header
    runs: Iterable[NDArray[Any]]  # float32, or packed bits. Once read, it is one unaligned view of the file


def read_rows(file: Reader, header: Header, what: str) -> Flat:
    if header.metric == "hamming":
        codes, wanted = file.vector("u1", what), header.total * header.dim
        file.require(len(codes) == wanted, f"{what} hold {len(codes):,} bytes, not {wanted:,}")
        return Flat(header, [codes.reshape(header.total, header.dim)])
    return Flat(header, [file.floats((header.total, header.dim), what)])


def read_flat(file: Reader, what: str, rows: str) -> Flat:
    """Where no other kind of index may stand. `what` and `rows` name it and its vectors in a message."""
    file.tag(what, *TAGS)
    return read_rows(file, file.header(what), rows)


def write_flat(file: Writer, flat: Flat) -> None:
    file.header(b"IxF2" if flat.header.metric in ("l2", "hamming") else b"IxFI", flat.header)
    file.fields("<Q", flat.header.total * flat.header.dim)
    for rows in flat.runs:
        file.array(rows, "u1" if flat.header.metric == "hamming" else "<f4")
