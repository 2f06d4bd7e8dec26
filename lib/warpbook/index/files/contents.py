"""What an index file holds, as plain NumPy data: indexes make it to be saved, and are made from it when loaded."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warpbook.index.files.fields import Header
from warpbook.index.files.open_file import FileRows

if TYPE_CHECKING:
    from warpbook.index.codecs import Codec

Floats: TypeAlias = NDArray[np.float32]
Ids: TypeAlias = NDArray[np.int64]

MAX_SIZE = 2**31 - 1  # of dim, as the file holds it, and of nlist, as labels do
RUN_BYTES = 64 << 20  # of rows, moved between a file and an index at a time


def rows_per_run(row_bytes: int) -> int:
    return max(1, RUN_BYTES // row_bytes)


def are_row_numbers(ids: Ids) -> bool:
    return np.array_equal(ids, np.arange(len(ids)))


@dataclass(frozen=True, kw_only=True)
class Trailer:
    """What Faiss's formats have no place for. Any entry may be missing from a file that is read."""

    settings: Mapping[str, Any] = field(default_factory=dict)  # values that JSON can hold
    sections: Mapping[str, Iterable[NDArray[Any]]] = field(default_factory=dict)  # 1-D arrays of numbers, by name


@dataclass(frozen=True)
class FlatContents(Trailer):
    """`runs()` gives the rows in order and in their own types, some at a time, and may be called again."""

    dim: int
    metric: str
    ids: Ids
    row_types: list[tuple[str, int]]  # a type's name, and how many consecutive rows have it
    runs: Callable[[], Iterable[NDArray[Any]]]

    index_class = "FlatIndex"

    @property
    def header(self) -> Header:
        return Header(self.dim, len(self.ids), True, self.metric)

    @property
    def id_range(self) -> tuple[int, int]:
        return (int(self.ids.min()), int(self.ids.max())) if len(self.ids) else (0, -1)


class Run(NamedTuple):
    """Consecutive rows of the lists, list after list. A run that is to be written holds only whole lists."""

    labels: NDArray[np.int32]  # each row's list
    codes: NDArray[np.uint8]  # (rows, code size)
    ids: Ids
    vectors: Floats | None = None  # where `refine` keeps them: not rotated, and for cosine of unit length


@dataclass(frozen=True)
class IVFContents(Trailer):
    """`runs()` gives every row, in ascending order of list, and may be called again. Untrained, it has no centres."""

    dim: int
    metric: str
    nlist: int
    nprobe: int
    codec: "Codec"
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
    # Where the full rows stay in the file, each run's `vectors` are their uint32 numbers in these.
    rows_in_file: FileRows | None = None

    @property
    def header(self) -> Header:
        return Header(self.dim, int(self.sizes.sum()), self.centres is not None, self.metric)

    @property
    def index_class(self) -> str:
        return self.codec.index_class


Contents: TypeAlias = FlatContents | IVFContents
