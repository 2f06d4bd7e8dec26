"""Takes a flat index's rows to the float32 that Faiss reads, and back to exactly what they were.

The *file's row* is float32, and for cosine of unit length. Scaled back and converted, it is the row itself or very
nearly. A *correction* is the difference of their bit patterns, which seldom needs over a byte, or four for float64.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpbook.index.files.contents import FlatContents, Floats, rows_per_run
from warpbook.index.files.fields import Reader
from warpbook.runtime.streaming import chunk_slices

TYPES = ("float32", "float16", "float64", "uint8", "int8")
LARGEST = np.finfo(np.float32).max

Rows = NDArray[Any]


def file_rows(contents: FlatContents) -> Iterator[Rows]:
    """Packed bits stay as they are."""
    return (rows if contents.metric == "hamming" else _narrowed(rows, contents.metric)[0] for rows in contents.runs())


def corrections(contents: FlatContents) -> Iterator[NDArray[Any]]:
    """For each run of rows that float32 does not hold exactly: their lengths if cosine, and then their corrections."""
    if all(_is_exact(dtype, contents.metric) for dtype, _ in contents.row_types):
        return
    for rows in contents.runs():
        if not _is_exact(rows.dtype.name, contents.metric):
            narrow, lengths = _narrowed(rows, contents.metric)
            differences = _bits(rows) - _bits(_widened(narrow, lengths, rows.dtype.name))
            largest = max(int(differences.max()), -1 - int(differences.min()))
            yield lengths
            yield differences.astype(np.min_scalar_type(-1 - largest)).ravel()


def restored(
    file: Reader, narrow: Floats, metric: str, row_types: list[tuple[str, int]], saved: Iterable[NDArray[Any]]
) -> Iterator[Rows]:
    """The rows that were saved, from the file's and from what `corrections` gave."""
    dim, arrays, problem = narrow.shape[1], iter(saved), "its rows do not match their types and corrections"
    for dtype, count in row_types:
        left, narrow = narrow[:count], narrow[count:]
        if _is_exact(dtype, metric):
            yield from (left[span].astype(dtype) for span in chunk_slices(count, rows_per_run(4 * dim)))
            continue
        while len(left):
            lengths, differences = next(arrays, np.empty(0)), next(arrays, np.empty(0))
            size = len(differences) // dim
            file.require(0 < size <= len(left) and len(lengths) in (0, size), problem)
            rows, left = _widened(left[:size], lengths, dtype), left[size:]
            _bits(rows)[:] += differences.reshape(size, dim)
            file.require_finite(rows.ravel(), "the vectors")
            yield rows


def _is_exact(dtype: str, metric: str) -> bool:
    return dtype != "float64" and metric != "cosine"


def _narrowed(rows: Rows, metric: str) -> tuple[Floats, NDArray[np.float64]]:
    if metric != "cosine":
        within = rows.clip(-LARGEST, LARGEST) if rows.dtype == np.float64 else rows
        return within.astype(np.float32, copy=False), np.empty(0)
    wide = rows.astype(np.float64)
    lengths = np.sqrt(np.square(wide).sum(axis=1))
    wide /= (lengths + (lengths == 0))[:, None]
    return wide.astype(np.float32), lengths


def _widened(narrow: Floats, lengths: NDArray[np.float64], dtype: str) -> Rows:
    """Each step is rounded as IEEE 754 prescribes, so every machine gets the same bits."""
    wide = narrow.astype(np.float64)
    if len(lengths):
        wide *= lengths[:, None]
    with np.errstate(over="ignore"):
        return (wide if np.dtype(dtype).kind == "f" else np.rint(wide)).astype(dtype)


def _bits(rows: Rows) -> Rows:
    return rows.view(f"i{rows.itemsize}")
