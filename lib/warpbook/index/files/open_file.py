"""An index file that stays open, so that its full rows can be read as searches need them."""

import errno
import os
import stat
import sys
import weakref
from collections.abc import Sequence
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from warpbook.runtime.arrays import address
from warpbook.runtime.cores import on_cores

SKIPPED_BYTES = 16 << 10  # between two rows. Reading so many in vain costs about what another call does.
HELD_BYTES = 4 << 20  # that are read at a time
THREADED_BYTES = 64 << 10  # a read, on average. With shorter ones, threads spend their time handing over the GIL.


class OpenFile:
    """It keeps the file that was opened, also if another takes its name, as when the index is saved over it."""

    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path is a {type(path).__name__}; with refine_on='file' it must be a file's path")
        self.name, self._path = os.fspath(path), Path(path).expanduser().absolute()
        self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # searches may be finishing at exit
        self._opened = os.fstat(self._descriptor)
        if not (stat.S_ISREG(self._opened.st_mode) and self._opened.st_size):
            raise ValueError(f"{self.name} is empty or no ordinary file, so it cannot hold an index's rows")

    def mapped(self) -> NDArray[np.uint8]:
        """For loading only: reading a map of a file that has shrunk kills the process."""
        with os.fdopen(self._descriptor, "rb", closefd=False) as file:
            return np.asarray(np.memmap(file, np.uint8, "r"))

    def require_present(self) -> None:
        """Rows that only this process can still reach would be lost with it, so that must not pass unnoticed."""
        if not self._path.exists():
            problem = "the file that holds the index's full rows is gone; put it back, or save the index there"
            raise FileNotFoundError(errno.ENOENT, problem, self.name)

    def read(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.uint8]:
        """These pieces, joined."""
        descriptor, pieces = self._descriptor, (offsets.tolist(), sizes.tolist())
        if len(offsets) > 1 and sys.platform == "linux":  # a disk then works on all of them at once
            for offset, size in zip(*pieces, strict=True):
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        joined = b"".join([os.pread(descriptor, size, offset) for offset, size in zip(*pieces, strict=True)])
        now = os.fstat(self._descriptor)
        if len(joined) < sizes.sum() or (now.st_size, now.st_mtime_ns) != (
            self._opened.st_size,
            self._opened.st_mtime_ns,
        ):
            problem = "the file that holds the index's full rows has been cut or changed since; load it again"
            raise OSError(errno.EIO, problem, self.name)
        return np.frombuffer(joined, np.uint8)


class FileRows:
    """Rows of equal size in some stretches of a file, numbered from 0."""

    def __init__(
        self, file: OpenFile, whole: NDArray[np.uint8], stretches: Sequence[NDArray[Any]], row_bytes: int
    ) -> None:
        """The `stretches` are views of `whole`, which is the file's map. Neither is kept."""
        self.source, self._row_bytes = file, row_bytes
        self._first_rows = np.cumsum([0, *(stretch.nbytes // row_bytes for stretch in stretches)])
        self._offsets = np.array([address(stretch) - address(whole) for stretch in stretches], np.int64)

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def rows_at(self, numbers: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Rows that lie near each other are read together."""
        size, stretch = self._row_bytes, self._first_rows.searchsorted(numbers, "right") - 1
        offsets = self._offsets[stretch] + (numbers - self._first_rows[stretch]) * size
        order, rows = offsets.argsort(kind="stable"), np.empty((len(numbers), size), np.uint8)
        offsets = offsets[order]
        steps = np.diff(offsets, prepend=-np.iinfo(np.int32).max)
        is_apart = steps > size + SKIPPED_BYTES
        costs = np.where(is_apart, size + SKIPPED_BYTES, steps).cumsum()
        cuts = np.flatnonzero(np.diff(costs // HELD_BYTES, prepend=-1))
        is_apart[cuts] = True

        def read(part: slice) -> None:
            own, firsts = offsets[part], np.flatnonzero(is_apart[part])
            sizes = own[np.append(firsts[1:], len(own)) - 1] + size - own[firsts]
            places = own + np.repeat(sizes.cumsum() - sizes - own[firsts], np.diff(firsts, append=len(own)))
            rows[order[part]] = sliding_window_view(self.source.read(own[firsts], sizes), size)[places]

        parts = starmap(slice, pairwise([*cuts.tolist(), len(numbers)]))
        list(on_cores(read, parts, len(cuts) if len(cuts) and costs[-1] > THREADED_BYTES * is_apart.sum() else 1))
        return rows
