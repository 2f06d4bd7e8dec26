"""An index file that stays open, so that its full rows can be read as searches need them."""

import errno
import os
import stat
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpbook.runtime.arrays import address


class OpenFile:
    """It keeps the file that was opened, also if another takes its name, as when the index is saved over it."""

    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path is a {type(path).__name__}; with refine_on='file' it must be a file's path")
        self.name, self._descriptor = os.fspath(path), os.open(Path(path).expanduser(), os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # searches may be finishing at exit
        self._opened = os.fstat(self._descriptor)
        if not (stat.S_ISREG(self._opened.st_mode) and self._opened.st_size):
            raise ValueError(f"{self.name} is empty or no ordinary file, so it cannot hold an index's rows")

    def mapped(self) -> NDArray[np.uint8]:
        """For loading only: reading a map of a file that has shrunk kills the process."""
        with os.fdopen(self._descriptor, "rb", closefd=False) as file:
            return np.asarray(np.memmap(file, np.uint8, "r"))

    def read_pieces(self, offsets: list[int], ends: list[int]) -> bytearray:
        """Joins the pieces at these `offsets`. Each goes as far as its end in the result."""
        joined, start = bytearray(ends[-1]), 0
        room = memoryview(joined)
        for offset, end in zip(offsets, ends, strict=True):
            while start < end and (count := os.preadv(self._descriptor, [room[start:end]], offset)):
                start, offset = start + count, offset + count
        now = os.fstat(self._descriptor)
        if start < len(joined) or (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            problem = "the file that holds the index's full rows has been cut or changed since; load it again"
            raise OSError(errno.EIO, problem, self.name)
        return joined


class FileRows:
    """Rows of equal size in some stretches of a file, numbered from 0."""

    def __init__(
        self, file: OpenFile, whole: NDArray[np.uint8], stretches: Sequence[NDArray[Any]], row_bytes: int
    ) -> None:
        """The `stretches` are views of `whole`, which is the file's map. Neither is kept."""
        self._file, self._row_bytes = file, row_bytes
        self._first_rows = np.cumsum([0, *(stretch.nbytes // row_bytes for stretch in stretches)])
        self._offsets = np.array([address(stretch) - address(whole) for stretch in stretches], np.int64)

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def rows_at(self, numbers: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Rows that follow each other are read together."""
        if not len(numbers):
            return np.empty((0, self._row_bytes), np.uint8)
        stretch = self._first_rows.searchsorted(numbers, "right") - 1
        offsets = self._offsets[stretch] + (numbers - self._first_rows[stretch]) * self._row_bytes
        breaks = np.flatnonzero(np.diff(offsets) != self._row_bytes) + 1
        ends = np.append(breaks, len(numbers)) * self._row_bytes
        rows = self._file.read_pieces(offsets[np.append(0, breaks)].tolist(), ends.tolist())
        return np.frombuffer(rows, np.uint8).reshape(-1, self._row_bytes)
