"""What training shares on both devices. Random choices are made on the host, so both make the same ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Faiss's defaults, so that an index is as good as the one it replaces.
ROWS_PER_CENTRE = 256
CODEBOOK_ITERATIONS = 25

# An empty cluster restarts at whichever of this many rows is farthest from its centre. A warp has as many lanes.
PROBES = 32
PROBE_STRIDE = 2_654_435_761  # A large prime, so that probes cover all rows before any repeats.

NOT_FINITE = "the training vectors hold NaN or infinity, or a value beyond float32; every value must be finite in it"


def spread_rows(rows: int, count: int, random: "np.random.Generator") -> NDArray[np.int64]:
    """One random row from each of `count` even stretches: distinct, ascending, and cheap at any size."""
    edges = np.arange(count + 1) * rows // count
    return edges[:-1] + (random.random(count) * np.diff(edges)).astype(np.int64)


def sample_rows(rows: int, limit: int, seed: int) -> NDArray[np.int64]:
    """The numbers of the rows that `sample` takes."""
    return spread_rows(rows, min(rows, limit), np.random.default_rng([seed, 0])) if rows else np.arange(0)


def sample(x: Any, limit: int, seed: int) -> Any:
    """At most `limit` rows of `x`. No other row is read, so `x` may be a file larger than memory."""
    return x if len(x) <= limit else x[sample_rows(len(x), limit, seed)]


def draw(rows: int, k: int, iterations: int, seed: int) -> tuple[NDArray[np.int64], Iterator[int]]:
    """The rows where the centres start, and for each iteration the row where its probes start."""
    random = np.random.default_rng([seed, 1])
    return spread_rows(rows, k, random), (int(random.integers(rows)) for _ in range(iterations))
