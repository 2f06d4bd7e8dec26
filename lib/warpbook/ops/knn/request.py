"""What a search on the GPU is asked, and the block of its queries that each step works on."""

from typing import Any, NamedTuple

import numpy as np

from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.workspace import Workspace
from warpbook.search.vectors import Segment, distance_type


class Request(NamedTuple):
    """The queries, and a single segment that is not packed, may lie on the host."""

    card: Card
    queries: Array
    segments: list[Segment]
    metric: str
    mask: Array | None = None  # a boolean for each row, on the GPU
    max_memory: int | None = None
    progress: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return distance_type(self.queries.dtype, *{segment.rows.dtype for segment in self.segments})

    @property
    def rows(self) -> int:
        return sum(len(segment.rows) for segment in self.segments)


class QueryBlock(NamedTuple):
    """Queries on the GPU, and the memory that searching a chunk of rows for them may take."""

    card: Card
    queries: Array
    metric: str
    workspace: Workspace
    pair_bytes: int  # for the candidates, or for the distances
    spare_bytes: int = 0  # for neighbourhoods, and for copies of the queries that are left in doubt
