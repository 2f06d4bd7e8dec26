"""Checks of the arrays that an index is given."""

import numpy as np

from warpbook.runtime.arrays import Array, ArrayLike, array_module, as_array
from warpbook.runtime.streaming import chunk_slices


def as_vectors(value: ArrayLike, name: str, dim: int) -> Array:
    array = as_array(value, name)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} holds {array.dtype}; it must hold real numbers")
    if array.ndim != 2 or array.shape[1] != dim:
        raise ValueError(f"{name} has shape {array.shape}; it must be (rows, {dim}), as the index has dimension {dim}")
    return array


def as_float32(array: Array) -> Array:
    with np.errstate(over="ignore"):  # the infinity is reported later
        return array_module(array).ascontiguousarray(array, np.float32)


def name_bad_row(x: Array, name: str) -> None:
    """Raises for the first row with NaN or infinity. Kernels notice one for free, so this runs only after that."""
    for rows in chunk_slices(len(x), max(1, 2**22 // x.shape[1])):
        finite = array_module(x).isfinite(as_float32(x[rows])).all(axis=1)
        if not finite.all():
            row = rows.start + int(finite.argmin())
            message = f"{name} holds NaN or infinity in row {row}; every value must be finite in float32"
            raise ValueError(message) from None


def as_ids(value: ArrayLike) -> Array:
    """Whole numbers in a row, or in the single column that `read_vectors` gives."""
    ids = as_array(value, "ids")
    if ids.dtype.kind not in "iu" and ids.size:
        raise TypeError(f"ids holds {ids.dtype}; it must hold whole numbers that fit in int64")
    if ids.ndim > 1 and ids.shape[1:] != (1,):
        raise ValueError(f"ids has shape {ids.shape}; it must be one-dimensional")
    return ids.reshape(-1)


def require_ids_fit(what: str, lowest: int, highest: int, id_storage: str, *, negative: bool = False) -> None:
    limits = np.iinfo(np.int32 if id_storage == "int32" else np.int64)
    least = limits.min if negative else 0
    if lowest < least or highest > limits.max:
        culprit = f"the negative id {lowest}" if lowest < least else f"the id {highest}"
        raise ValueError(f"{what} holds {culprit}; with id_storage={id_storage!r} ids fit from {least} to {limits.max}")
