"""Python numbers that no array type holds together, such as -1 beside 2**63 + 1. NumPy would round them."""

import math
import sys
from typing import Any

import numpy as np

from warpbook.ops.lower_bound.cpu import Beside, Values
from warpbook.runtime.arrays import ArrayLike

EXACT_FLOATS = 2**53  # float64 holds every integer up to here


def as_exact_numbers(value: ArrayLike, name: str) -> Values | None:
    """The numbers in an array that holds them all, of objects if need be. None if NumPy's own reading will do."""
    if type(value).__module__.startswith("pandas") and _has_integers_read_as_floats(value):
        value = value.to_numpy(object, na_value=math.nan).tolist()
    if not isinstance(value, int | list | tuple | range):
        return None
    try:
        read = np.asarray(value)
    except ValueError:  # it is ragged, as `as_array` will say
        return None
    if read.dtype.kind not in "fcO" or (read.dtype.kind != "O" and not (abs(read.real) >= EXACT_FLOATS).any()):
        return None
    numbers = [x.item() if hasattr(x, "item") else x for x in np.array(value, object).flat]
    if not all(isinstance(x, int | float | complex) for x in numbers):
        return None
    if read.dtype.kind != "O" and all(x == y or x != x for x, y in zip(numbers, read.ravel().tolist(), strict=True)):
        return None
    if any(isinstance(x, complex) for x in numbers):
        raise ValueError(f"{name} holds complex numbers beside an integer that complex128 would round; part them")
    for dtype in (np.int64, np.uint64):
        if all(isinstance(x, int) and np.iinfo(dtype).min <= x <= np.iinfo(dtype).max for x in numbers):
            return np.array(numbers, dtype).reshape(read.shape)
    return np.array(numbers, object).reshape(read.shape)


def _has_integers_read_as_floats(table: Any) -> bool:
    """pandas turns them into floats beside a missing value, or beside a column of another type."""
    dtypes = list(table.dtypes) if hasattr(table, "columns") else [getattr(table, "dtype", None)]
    return any(getattr(dtype, "kind", "") in ("i", "u") for dtype in dtypes) and np.asarray(table).dtype.kind == "f"


def in_type(numbers: Values, dtype: np.dtype[Any]) -> Beside:
    """Each real Python number as a neighbouring value of `dtype`."""

    def nearby(x: float) -> float:
        if dtype.kind in "iu":
            return int(max(np.iinfo(dtype).min, min(np.iinfo(dtype).max, x)))  # NaN goes to the top
        return float(x) if x != x or abs(x) <= sys.float_info.max else math.inf if x > 0 else -math.inf

    with np.errstate(over="ignore"):
        values = np.array([nearby(x) for x in numbers.flat], dtype)
    pairs = zip(numbers.flat, values.real.tolist(), strict=True)
    sides = np.array([(x > value or (x != x and value == value)) - (x < value) for x, value in pairs])
    if dtype.kind == "c":
        values.imag[sides != 0] = sides[sides != 0] * np.inf
    return Beside(values.reshape(numbers.shape), sides.reshape(numbers.shape))
