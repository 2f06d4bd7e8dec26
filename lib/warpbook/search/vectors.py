"""What counts as a matrix of vectors, and the types and padding of their distances."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from warpbook.runtime.arrays import Array, ArrayLike, array_module, as_array, is_cupy
from warpbook.runtime.streaming import chunk_slices

METRICS = ("l2", "inner_product", "cosine")
EXACT_METRICS = (*METRICS, "hamming")  # whose rows are packed bits, which have no mean to cluster round
READ_IN_PLACE = frozenset(map(np.dtype, ("float32", "float16", "float64", "uint8", "int8")))
PREPARING_BYTES = 24  # for each value: a float64 copy, a temporary, and the copy of the tile before
CHECKED_VALUES = 1 << 20  # at a time, when looking for NaN
CHECKED_ON_GPU = 1 << 25  # where each look costs a wait

Found: TypeAlias = tuple[Array, Array]  # distances and ids, each with a row per query
Blocks: TypeAlias = Iterable[tuple[slice, Found]]  # for one block of queries after another


class Segment(NamedTuple):
    """Consecutive rows of a database, as they were given, and what their device's `pack` made of them, if anything."""

    rows: Array
    packed: Any = None


class NotFiniteError(ValueError):
    """Some distance is NaN or infinite, which searches notice for free. If no input is to blame, it overflowed."""

    def __str__(self) -> str:
        return "a distance overflows the result type; scale queries and database down, or pass them as float64"


def as_vectors(value: ArrayLike, name: str, dim: int | None = None, metric: str = "l2") -> Array:
    vectors = as_array(value, name)
    if metric == "hamming" and vectors.dtype != np.uint8:
        listed = isinstance(value, list | tuple) and vectors.dtype.kind == "i"
        if not (listed and ((vectors >= 0) & (vectors < 256)).all()):
            raise TypeError(
                f"{name} holds {vectors.dtype}; metric 'hamming' needs bits packed into uint8, "
                "as np.packbits(bits, axis=1) gives them"
            )
        vectors = vectors.astype(np.uint8)
    if vectors.dtype.kind == "c" or vectors.itemsize > 8:
        raise TypeError(f"{name} holds {vectors.dtype}; it must hold integers, or float16, float32 or float64")
    if vectors.ndim != 2:
        raise ValueError(f"{name} has shape {vectors.shape}; it must be 2-D, with one vector in each row")
    if dim is not None and vectors.shape[1] != dim:
        raise ValueError(f"{name} has {vectors.shape[1]} columns; it must have {dim}, as the database does")
    return vectors


def descends(metric: str) -> bool:
    """Whether larger values are nearer."""
    return metric in ("inner_product", "cosine")


@cache
def distance_type(*dtypes: Any) -> np.dtype[Any]:
    """float32 if it can hold every value of these types, else float64."""
    return np.result_type(np.float32, *dtypes)


@cache
def padding(metric: str, dtype: Any = np.float32) -> float:
    """The distance of a missing neighbour, whose id is -1."""
    largest = float(np.finfo(distance_type(dtype)).max)
    return -largest if descends(metric) else largest


def needs_preparing(dtype: np.dtype[Any], metric: str) -> bool:
    return dtype not in READ_IN_PLACE or (metric == "cosine" and dtype == np.float64)


def prepare(vectors: Array, metric: str) -> Array:
    """`vectors`, or where `needs_preparing` a copy that gives the same distances."""
    if vectors.dtype not in READ_IN_PLACE:
        return vectors.astype(distance_type(vectors.dtype))
    if needs_preparing(vectors.dtype, metric) and vectors.size:
        # A power of two changes no cosine, and keeps the squares of 1e200 and 1e-200 within float64.
        xp = array_module(vectors)
        return xp.ldexp(vectors, -xp.frexp(xp.abs(vectors).max(axis=1, keepdims=True))[1])
    return vectors


def require_finite(vectors: Array, name: str, numbers: Array | None = None) -> None:
    """Refuses NaN and infinity in any row, or in the rows with these ascending `numbers`."""
    if vectors.dtype.kind != "f" or not vectors.size:
        return
    xp, values = array_module(vectors), CHECKED_ON_GPU if is_cupy(vectors) else CHECKED_VALUES
    for rows in chunk_slices(len(vectors if numbers is None else numbers), max(1, values // vectors.shape[1])):
        finite = xp.isfinite(vectors[rows if numbers is None else numbers[rows]])
        if not finite.all():
            row = rows.start + int(finite.all(axis=1).argmin())
            row = row if numbers is None else int(numbers[row])
            raise ValueError(f"row {row} of {name} holds NaN or infinity; every value must be finite") from None


@contextmanager
def naming_bad_rows(overflow: str = "", /, **inputs: Array) -> Iterator[None]:
    """Turns a NotFiniteError into an error that names the first bad row of `inputs`, or else says `overflow`."""
    try:
        yield
    except NotFiniteError:
        for name, vectors in inputs.items():
            require_finite(vectors, name)
        if overflow:
            raise ValueError(overflow) from None
        raise
