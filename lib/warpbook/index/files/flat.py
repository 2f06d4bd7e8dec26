"""Reads and writes the part of a Faiss file that holds a flat index."""

from collections.abc import Iterable
from typing import NamedTuple

from warpbook.index.files.contents import Floats
from warpbook.index.files.fields import Header, Reader, Writer

TAGS = (b"IxF2", b"IxFI")


class Flat(NamedTuple):
    header: Header
    runs: Iterable[Floats]  # once read, a single view of the file, which may not be aligned


def read_rows(file: Reader, header: Header, what: str) -> Flat:
    return Flat(header, [file.floats((header.total, header.dim), what)])


def read_flat(file: Reader, what: str, rows: str) -> Flat:
    """Where no other kind of index may stand. `what` and `rows` name it and its vectors in a message."""
    file.tag(what, *TAGS)
    return read_rows(file, file.header(what), rows)


def write_flat(file: Writer, flat: Flat) -> None:
    file.header(b"IxF2" if flat.header.metric == "l2" else b"IxFI", flat.header)
    file.fields("<Q", flat.header.total * flat.header.dim)
    for rows in flat.runs:
        file.array(rows, "<f4")
