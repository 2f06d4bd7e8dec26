"""Faiss's readers and writers, which `read_index` and `write_index` take in place of a path."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from warpbook.faiss.conventions import Strict, Vector, runtime_errors

BLOCK_BYTES = 1 << 20  # Faiss's default


class IOReader(Strict):
    """A source of bytes. It is never read beyond the end of an index, so it may be a pipe or hold several."""

    name = "the stored index"

    def read_bytes(self, totsz: int) -> bytes:
        """The next `totsz` bytes, or as many as are left."""
        raise NotImplementedError

    def __call__(self, ptr: Any, size: int, nitems: int) -> int:
        data = np.frombuffer(self.read_bytes(size * nitems), np.uint8)
        ptr.reshape(-1).view(np.uint8)[: len(data)] = data
        return len(data) // size


class IOWriter(Strict):
    """A place for bytes. Nothing is held back, so all is written when `write_index` returns."""

    name = "the stored index"

    def write_bytes(self, b: bytes) -> None:
        """Writes all of `b`."""
        raise NotImplementedError


class PyCallbackIOReader(IOReader):
    """Reads through `callback(size)`, such as a file's `read`, at most `bs` bytes at a time."""

    def __init__(self, callback: Callable[[int], bytes], bs: int = BLOCK_BYTES) -> None:
        self._callback, self._block = callback, bs

    def read_bytes(self, totsz: int) -> bytes:
        blocks = []
        while totsz and (block := self._callback(min(totsz, self._block))):
            blocks.append(block)
            totsz -= len(block)
        return b"".join(blocks)


class PyCallbackIOWriter(IOWriter):
    """Writes through `callback(bytes)`, such as a file's `write`, at most `bs` bytes at a time."""

    def __init__(self, callback: Callable[[bytes], object], bs: int = BLOCK_BYTES) -> None:
        self._callback, self._block = callback, bs

    def write_bytes(self, b: bytes) -> None:
        start = 0
        while block := b[start : start + self._block]:
            written = self._callback(block)  # a pipe may take only a part
            start += written if type(written) is int and 0 < written < len(block) else len(block)


class BufferedIOReader(PyCallbackIOReader):
    """Reads from another `reader`."""

    def __init__(self, reader: IOReader, bsz: int = BLOCK_BYTES) -> None:
        super().__init__(reader.read_bytes, bsz)


class BufferedIOWriter(PyCallbackIOWriter):
    """Writes to another `writer`."""

    def __init__(self, writer: IOWriter, bsz: int = BLOCK_BYTES) -> None:
        super().__init__(writer.write_bytes, bsz)


class FileIOReader(IOReader):
    """Reads the file `fname`."""

    def __init__(self, fname: str | os.PathLike[str]) -> None:
        self.name, self._path, self._place = os.fspath(fname), Path(fname), 0
        with runtime_errors:
            self._size = self._path.stat().st_size

    def read_bytes(self, totsz: int) -> bytes:
        data = np.fromfile(self._path, np.uint8, min(totsz, self._size - self._place), offset=self._place)
        self._place += len(data)
        return data.tobytes()


class FileIOWriter(IOWriter):
    """Writes the file `fname` anew."""

    def __init__(self, fname: str | os.PathLike[str]) -> None:
        self.name, self._path = os.fspath(fname), Path(fname)
        with runtime_errors:
            self._path.write_bytes(b"")

    def write_bytes(self, b: bytes) -> None:
        with self._path.open("ab") as file:
            file.write(b)


class VectorIOReader(IOReader):
    """Reads the vector `data`, from the place `rp`."""

    rp = 0

    def __init__(self) -> None:
        self._declare(data=Vector([], np.uint8))

    def read_bytes(self, totsz: int) -> bytes:
        taken: bytes = self.data.data()[self.rp : self.rp + totsz].tobytes()
        self.rp += len(taken)
        return taken


class VectorIOWriter(IOWriter):
    """Appends to the vector `data`."""

    def __init__(self) -> None:
        self._declare(data=Vector([], np.uint8))

    def write_bytes(self, b: bytes) -> None:
        self.data._extend(np.frombuffer(b, np.uint8))
