"""Reads and writes what follows Faiss's bytes, which Faiss ignores. See docs/internals/index_files.md."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpbook.index.files.contents import Trailer
from warpbook.index.files.fields import Reader, Writer

START = b"warpbook"
VERSION = 1  # rises with each release that saves something which an earlier one would lose or misread
SETTINGS = "settings"  # the name of the last section
TYPES = ("|b1", "|i1", "|u1", "<i2", "<u2", "<i4", "<u4", "<i8", "<u8", "<f2", "<f4", "<f8")


def write(file: Writer, trailer: Trailer) -> None:
    file.fields("<8sI", START, VERSION)
    file.checksum()
    for name, arrays in trailer.sections.items():
        for array in arrays:
            _write_section(file, name, array)
    _write_section(file, SETTINGS, np.frombuffer(json.dumps(trailer.settings, sort_keys=True).encode(), np.uint8))


def _write_section(file: Writer, name: str, array: NDArray[Any]) -> None:
    dtype = array.dtype.newbyteorder("<").str
    file.fields("32p3s", name.encode(), dtype.encode())
    file.vector(array, dtype)
    file.checksum()


def read(file: Reader) -> Trailer:
    start, version = file.fields("<8sI", "the trailer")
    file.require(start == START, "it is damaged: no trailer follows the index, though its header says that one does")
    file.checksum("the index")
    file.require(version <= VERSION, f"a later warpbook wrote it, in version {version} of the format; upgrade warpbook")
    sections: dict[str, list[NDArray[Any]]] = {}
    while SETTINGS not in sections:
        name, dtype = (word.decode(errors="replace") for word in file.fields("32p3s", "the trailer"))
        file.require(dtype in TYPES, f"it is damaged: the section {name!r} has values of type {dtype!r}")
        sections.setdefault(name, []).append(file.vector(dtype, f"the section {name!r}"))
        file.checksum(f"the section {name!r}")
    return Trailer(settings=json.loads(sections.pop(SETTINGS)[0].tobytes()), sections=sections)
