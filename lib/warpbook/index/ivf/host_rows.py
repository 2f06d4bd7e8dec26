"""The codes of the full rows that `refine` keeps off the card. The lists hold each one's number."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from warpbook.index.files.open_file import FileRows
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.memory import require_host_memory
from warpbook.runtime.pinning import pinned_bytes
from warpbook.runtime.streaming import download


@dataclass(frozen=True, eq=False)
class HostRows:
    """A `Source`, in which those of any `file` come first. A next state writes only where this one holds nothing."""

    codes: Array  # uint8 (room, bytes of a code)
    is_pinned: bool  # so that kernels can read it
    count: int = 0  # of the rows in `codes`
    file: FileRows | None = None

    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, int]:
        return self.first + self.count, self.codes.shape[1]

    @property
    def first(self) -> int:
        return 0 if self.file is None else len(self.file)

    def with_room(self, more: int, growth: float = 1) -> Self:
        if self.count + more <= len(self.codes):
            return self
        shape = max(self.count + more, int(growth * len(self.codes))), self.codes.shape[1]
        require_host_memory(shape, np.uint8, "the full rows")
        codes = pinned_bytes(shape[0] * shape[1]).reshape(shape) if self.is_pinned else np.empty(shape, np.uint8)
        codes[: self.count] = self.codes[: self.count]
        return replace(self, codes=codes)

    def emptied(self) -> Self:
        return replace(self, codes=self.codes[:0].copy(), count=0, file=None)

    def appended(self, codes: Array) -> tuple[Self, Array]:
        """With the uint32 numbers that the codes get."""
        rows = self.with_room(len(codes))
        room = rows.codes[self.count : self.count + len(codes)]
        if is_cupy(codes):
            download(codes, room)
        else:
            room[:] = codes
        return replace(rows, count=self.count + len(codes)), self.first + self.count + np.arange(len(codes), dtype="u4")

    def with_rows_of(self, other: "HostRows", numbers: Array) -> tuple[Self, Array]:
        """As `appended`, for the other's rows with these numbers. Those in its file stay there."""
        numbers, in_memory = numbers.copy(), numbers >= other.first
        rows, numbers[in_memory] = replace(self, file=other.file).appended(other[numbers[in_memory]])
        return rows, numbers

    def __getitem__(self, numbers: Array) -> Array:
        if self.file is None:
            return self.codes[numbers]
        if (in_file := numbers < self.first).all():
            return self.file.rows_at(numbers.astype(np.int64))
        codes = np.empty((len(numbers), self.codes.shape[1]), np.uint8)
        codes[in_file] = self.file.rows_at(numbers[in_file].astype(np.int64))
        codes[~in_file] = self.codes[numbers[~in_file] - self.first]
        return codes
