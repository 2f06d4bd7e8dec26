"""What an index file holds, as plain NumPy data: indexes make it to be saved, and are made from it when loaded."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Ids: TypeAlias = NDArray[np.int64]

MAX_SIZE = 2**31 - 1  # of dim, as the file holds it, and of nlist, as labels do
RUN_BYTES = 64 << 20  # of rows, moved between a file and an index at a time


def rows_per_run(row_bytes: int) -> int:
    return max(1, RUN_BYTES // row_bytes)


@dataclass(frozen=True)
class FlatContents:
    """`runs()` gives the rows in order, some at a time, and may be called again. For cosine they have unit length."""

    dim: int
    metric: str
    ids: Ids
    runs: Callable[[], Iterable[Floats]]

    @property
    def id_range(self) -> tuple[int, int]:
        return (int(self.ids.min()), int(self.ids.max())) if len(self.ids) else (0, -1)


@dataclass(frozen=True)
class ScalarCoding:
    """A code for each value: little-endian "float32" (never of a residual) or "float16", or "int8".

    An 8-bit code c is unsigned, and stands for minimum + (c + 0.5) / 255 × range. Only it has those two, once trained.
    """

    storage: str
    minimum: Floats | None = None  # (dim,)
    range: Floats | None = None  # (dim,)

    def code_size(self, dim: int) -> int:
        return dim * np.dtype(self.storage).itemsize


@dataclass(frozen=True)
class ProductCoding:
    """A code for each of `m` slices, in a little-endian bit stream."""

    m: int
    nbits: int
    codebooks: Floats | None = None  # (m, 2**nbits, dim // m), once trained

    def code_size(self, dim: int) -> int:
        return (self.m * self.nbits + 7) // 8


class Run(NamedTuple):
    """Consecutive rows of the lists, list after list. A run that is to be written holds only whole lists."""

    labels: NDArray[np.int32]  # each row's list
    codes: NDArray[np.uint8]  # (rows, code size)
    ids: Ids
    vectors: Floats | None = None  # where `refine` keeps them: not rotated, and for cosine of unit length


@dataclass(frozen=True)
class IVFContents:
    """`runs()` gives every row, in ascending order of list, and may be called again. Untrained, it has no centres."""

    dim: int
    metric: str
    nlist: int
    nprobe: int
    coding: ScalarCoding | ProductCoding
    by_residual: bool
    centres: Floats | None  # (nlist, dim), which like the codes lie in the rotated space
    centres_inner_product: bool  # whether the largest product picks a list; in a file this can differ from `metric`
    sizes: Ids  # (nlist,); if untrained it may be empty
    runs: Callable[[], Iterable[Run]]
    rotate: bool = False
    rotation: Floats | None = None  # (dim, dim) and orthonormal, once trained: x becomes x @ rotation.T
    refine: float = 0  # Faiss's k_factor, at least 1; or 0 if no vectors are kept
    id_range: tuple[int, int] = (0, -1)  # the lowest and highest id. Reading fills it in, and writing needs none.
    direct_map: int = 0  # the kind of table from ids to places that Faiss keeps; our indexes need none


Contents: TypeAlias = FlatContents | IVFContents
