"""Seeded data for benchmarks and examples."""

from typing import Any

import numpy as np

from warpbook.runtime.arrays import Array
from warpbook.runtime.checks import one_of
from warpbook.runtime.streaming import chunk_slices

BLOB_CENTRES = 1000
BLOCK_VALUES = 1 << 24  # at a time, so that a large database needs no second copy

VECTOR_KINDS = {
    "clusters": "1,000 overlapping clusters: the friendly kind, to compare the others with",
    "cone": "embeddings that share a large part, so that any two have a cosine near 0.99",
    "massive_columns": "two columns that dwarf the rest, as in a language model's hidden states",
    "one_hot": "three tags a row, so that scores tie in their thousands",
    "near_duplicates": "boilerplate: 30% of the rows are near copies of ten",
    "zero_rows": "20% of the items have no embedding yet",
    "tight": "20 clusters, each a hundredth as wide as they are apart",
    "far": "noise, a thousand times its own size from the origin",
    "places": "30 small towns of very different size, all over a map",
}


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


def hard_vectors(kind: str, rows: int, dim: int, *, seed: int = 0, xp: Any = np) -> Array:
    """Float32 rows of one of the `VECTOR_KINDS`, made by `numpy` or `cupy`. Real data has them, and they defeat
    arithmetic in low precision.

    The seed also places the clusters, so make a database and its queries in one call.

    >>> from warpbook.datasets.synthetic import hard_vectors
    >>> both = hard_vectors("one_hot", 110, 16)
    >>> queries, database = both[:10], both[10:]
    >>> np.unique(database).tolist()
    [0.0, 1.0]
    """
    random = xp.random.RandomState(seed)

    def normal(*shape: int) -> Array:
        return random.standard_normal(shape).astype(np.float32)

    def around(centres: int, spread: float) -> Array:
        return normal(centres, dim)[random.randint(0, centres, rows)] + spread * normal(rows, dim)

    def unit(x: Array) -> Array:
        return x / xp.linalg.norm(x, axis=1, keepdims=True)

    def share(probability: float) -> Array:
        return random.rand(rows, 1) < probability

    match one_of(kind, "kind", VECTOR_KINDS):
        case "clusters":
            return around(1000, 0.7)
        case "cone":
            return unit(around(1000, 0.7) + 12 * normal(1, dim))
        case "massive_columns":
            x = normal(rows, dim)
            x[:, :2] = 30 * x[:, :2] + 300
            return x
        case "one_hot":
            x = xp.zeros((rows, dim), np.float32)
            x[xp.arange(rows)[:, None], random.randint(0, dim, (rows, 3))] = 1
            return x
        case "near_duplicates":
            return unit(xp.where(share(0.3), around(10, 0.01), around(1000, 0.7)))
        case "zero_rows":
            return unit(around(1000, 0.7)) * ~share(0.2)
        case "tight":
            return around(20, 0.01)
        case "far":
            return normal(rows, dim) + 1000
        case _:
            town = (30 ** random.rand(rows) - 1).astype(np.int64)
            return (180 * random.rand(30, dim) - 90).astype(np.float32)[town] + 0.05 * normal(rows, dim)
