"""What the reader of each file format takes and returns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime.arrays import Array
from warpbook.runtime.checks import one_of
from warpbook.runtime.streaming import chunk_slices

BLOCK_VALUES = 1 << 22  # tens of megabytes: enough to hide the cost of a call to any of the parsers
QUOTED_CHARACTERS = 60  # a cell can hold a whole vector, and a message should fit on a few lines
LISTED_NAMES = 12


@dataclass(frozen=True)
class Options:
    """The arguments that settle what a file leaves open."""

    header: bool | None = None
    columns: str | Sequence[str] | None = None
    decimal: str | None = None
    strict: bool = True
    apart: tuple[str, ...] = ()  # columns that the caller reads by themselves, and that are no dimensions

    def __post_init__(self) -> None:
        one_of(self.header, "header", (True, False, None))
        one_of(self.decimal, "decimal", (".", ",", None))

    def refuse_if_strict(self, problem: str) -> None:
        if self.strict:
            raise ValueError(f"{problem}; if that is as it should be, pass strict=False")


@dataclass(frozen=True)
class Region:
    """Raw values at a known place in a file, which can be mapped whole or a block at a time."""

    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int
    fortran: bool = False
    skipped_columns: int = 0  # at the start of each row, and no part of the vector

    @property
    def end(self) -> int:
        return self.offset + prod(self.shape) * self.dtype.itemsize

    def whole(self) -> Array:
        values = np.memmap(self.path, self.dtype, "r", self.offset, self.shape, "F" if self.fortran else "C")
        return values[:, self.skipped_columns :] if self.skipped_columns else values

    def blocks(self) -> Iterator[Array]:
        """Each is a map of its own, so a file may be larger than the address space."""
        if not self.shape or (self.fortran and len(self.shape) != 2):
            yield self.whole()
            return
        size, width = self.dtype.itemsize, prod(self.shape[1:])
        for block in row_blocks(self.shape):
            rows = block.stop - block.start
            if self.fortran:
                starts = (self.offset + (column * self.shape[0] + block.start) * size for column in range(width))
                yield np.stack([np.fromfile(self.path, self.dtype, rows, offset=start) for start in starts], axis=1)
            else:
                start, shape = self.offset + block.start * width * size, (rows, *self.shape[1:])
                yield Region(self.path, self.dtype, shape, start, skipped_columns=self.skipped_columns).whole()


@dataclass(frozen=True)
class Stored:
    """One array of a file, not yet read."""

    blocks: Callable[[], Iterable[Array | Region]]  # its rows in order: one region, or pieces of bounded size
    is_matrix: bool  # anything else, such as a column of ids, is read only when it is named or alone
    rows: int | None = None  # if known without reading

    def arrays(self, *, whole: bool) -> Iterator[Array]:
        for block in self.blocks():
            if isinstance(block, Region):
                yield from [block.whole()] if whole else block.blocks()
            else:
                yield block


def row_blocks(shape: tuple[int, ...]) -> Iterator[slice]:
    return chunk_slices(shape[0], max(1, BLOCK_VALUES // max(1, prod(shape[1:]))))


def region(path: Path, dtype: DTypeLike, shape: tuple[int, ...], offset: int, *, fortran: bool = False) -> Region:
    """A region, once the file is known to hold what its header claims."""
    needed, held = prod(shape) * np.dtype(dtype).itemsize, path.stat().st_size - offset
    if np.dtype(dtype).hasobject:
        raise ValueError("it holds Python objects, which are never unpickled; save an array of numbers")
    if needed > held:
        raise ValueError(f"it is cut off: {np.dtype(dtype)} {shape} takes {needed:,} bytes, and {held:,} are there")
    if min(shape, default=1) <= 0:
        raise ValueError(f"it is empty: its shape is {shape}")
    return Region(path, np.dtype(dtype), shape, offset, fortran)


def refuse_placeholder(first_bytes: bytes, name: str) -> None:
    if first_bytes.startswith(b"version https://git-lfs"):
        raise ValueError(f"{name} is a Git LFS pointer, not the data; run `git lfs pull`")
    if not first_bytes:
        raise ValueError(f"{name} is empty")


def quoted(cell: str) -> str:
    return repr(cell if len(cell) <= QUOTED_CHARACTERS else f"{cell[:QUOTED_CHARACTERS]}…")


def listed(names: Iterable[str]) -> str:
    """The first few of what may be thousands of names, and the last."""
    shown = [quoted(name) for name in names]
    return ", ".join(shown if len(shown) <= LISTED_NAMES else [*shown[: LISTED_NAMES - 1], "…", shown[-1]])


def find(name: str, names: Sequence[str]) -> int:
    """The place of a name. Letter case and outer spaces count only where they tell two names apart."""
    if names.count(name) == 1:
        return names.index(name)
    found = [place for place, other in enumerate(names) if other.strip().casefold() == str(name).strip().casefold()]
    if len(found) != 1:
        raise ValueError(f"it has {'several called' if found else 'no'} {name!r}; it holds {listed(names)}")
    return found[0]
