"""Python numbers that no array type holds together, such as -1 beside 2**63 + 1. NumPy would round them."""

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from warpbook.ops.lower_bound import tables
from warpbook.ops.lower_bound.cpu import Rounded, Values
from warpbook.runtime.arrays import ArrayLike

EXACT_FLOATS = 2**53  # float64 holds every integer up to here


def as_exact_numbers(value: ArrayLike, name: str) -> Values | None:
    """The numbers in an array that holds them all, of objects if need be. None if NumPy's own reading will do.

    NumPy, pandas, Polars and Arrow all make floats of integers that stand beside a float or a missing value.
    """
    if not (isinstance(value, int | Sequence) or tables.may_hold_integers(value)):
        return None
    try:
        read = np.asarray(value)
    except ValueError:  # it is ragged, as `as_array` will say
        return None
    if read.dtype.kind not in "fcO" or (read.dtype.kind != "O" and not (abs(read.real) >= EXACT_FLOATS).any()):
        return None
    numbers = list(np.array(_python_values(value), object).flat)
    if not all(isinstance(x, int | float | complex) for x in numbers):
        return None
    for dtype in (np.int64, np.uint64, np.complex128 if read.dtype.kind == "c" else np.float64):
        with suppress(OverflowError, TypeError, ValueError):
            held = np.array(numbers, dtype)
            if all(x == y or x != x for x, y in zip(numbers, held.tolist(), strict=True)):
                return held.reshape(read.shape)
    if any(isinstance(x, complex) for x in numbers):
        raise ValueError(
            f"{name} holds complex numbers beside an integer that complex128 would round; search them apart"
        )
    return np.array(numbers, object).reshape(read.shape)


def _python_values(value: Any) -> Any:
    """Nested lists of Python's own numbers, with NaN for a column's missing values."""
    if (columns := tables.columns_of(value)) is not None:
        return list(zip(*map(_python_values, columns), strict=True))
    if tables.is_column(value):
        return _python_values(tables.to_list(value))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_python_values(x) for x in value]
    return value.tolist() if hasattr(value, "tolist") else value


def in_type(numbers: Values, dtype: np.dtype[Any]) -> Rounded:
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
    return Rounded(values.reshape(numbers.shape), sides.reshape(numbers.shape))
