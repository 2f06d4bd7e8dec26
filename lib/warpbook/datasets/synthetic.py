"""Seeded data for benchmarks and examples."""

from typing import Any

import numpy as np

from warpbook.runtime.arrays import Array
from warpbook.runtime.streaming import chunk_slices

BLOB_CENTRES = 1000
BLOCK_VALUES = 1 << 24


def blobs(rows: int, dim: int, *, seed: int = 0, xp: Any = np) -> Array:
    """Float32 rows, each one of 1,000 centres from N(0, 0.5²) plus N(0, 1) noise, made by `numpy` or `cupy`.

    The centres depend on `dim` alone, so another seed gives queries for the same database.
    """
    centres = xp.asarray(np.random.default_rng(dim).normal(0, 0.5, (BLOB_CENTRES, dim)).astype(np.float32))
    random = xp.random.default_rng(seed)
    vectors = random.standard_normal((rows, dim), dtype=np.float32)
    for block in chunk_slices(rows, max(1, BLOCK_VALUES // max(1, dim))):
        vectors[block] += centres[random.integers(0, BLOB_CENTRES, block.stop - block.start)]
    return vectors
