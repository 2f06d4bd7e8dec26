"""Sorted searches in NumPy.

`numpy.searchsorted` converts both arrays to a common type, which copies the haystack and can round.
We move each needle to a neighbouring value of the key type instead, and remember which side it was on.
"""

import math
import sys
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]


class Question(IntEnum):
    """What to report about each needle. The kernels use the same numbers."""

    LOWER_BOUND = 0
    UPPER_BOUND = 1
    BINARY_SEARCH = 2


ANSWER_TYPES = (np.dtype(np.int64), np.dtype(np.int64), np.dtype(bool))  # by question


def search(haystack: Values, needles: Values, question: Question) -> Values:
    """Answers for a 1-D array of needles."""
    upper = question is Question.UPPER_BOUND
    if needles.dtype == haystack.dtype:
        positions = np.searchsorted(haystack, needles, side="right" if upper else "left")
    else:
        keys = nearest(needles, haystack.dtype)
        above = compare(needles, keys) + upper > 0
        positions = np.empty(len(needles), np.int64)
        positions[above] = np.searchsorted(haystack, keys[above], side="right")
        positions[~above] = np.searchsorted(haystack, keys[~above], side="left")
    if question is not Question.BINARY_SEARCH:
        return positions
    found: Values = positions < len(haystack)
    found[found] = compare(haystack[positions[found]], needles[found]) == 0
    return found


def first_disorder(haystack: Values) -> int | None:
    """The first position whose key sorts before its predecessor, if there is one."""
    chunk = 1 << 20
    for start in range(1, len(haystack), chunk):
        keys = haystack[start - 1 : start + chunk]
        descents = compare(keys[:-1], keys[1:]) > 0
        if descents.any():
            return start + int(descents.argmax())
    return None


def too_precise_for_numpy(needles: object) -> Values | None:
    """Real Python numbers as an object array, if NumPy would round or refuse an integer among them."""
    if not isinstance(needles, int | list | tuple | range):
        return None
    numbers = np.array(needles, object)
    if not any(isinstance(x, int) and abs(x) > 2**53 for x in numbers.flat):
        return None
    all_real = all(isinstance(x, int | float) for x in numbers.flat)
    return numbers if all_real and np.array(needles).dtype.kind in "fO" else None


def place_python_numbers(numbers: Values, dtype: np.dtype[Any]) -> tuple[Values, Values]:
    """For each number, a value of `dtype` with no other between the two, and the sign of their difference."""

    def nearby(x: float) -> float:
        if dtype.kind in "iu":
            return int(max(np.iinfo(dtype).min, min(np.iinfo(dtype).max, x)))  # NaN goes to the top
        return float(x) if x != x or abs(x) <= sys.float_info.max else math.inf if x > 0 else -math.inf

    with np.errstate(over="ignore"):
        keys = np.array([nearby(x) for x in numbers.flat], dtype)
    pairs = zip(numbers.flat, keys.real.tolist(), strict=True)
    side = np.array([(x > key or (x != x and key == key)) - (x < key) for x, key in pairs])
    if dtype.kind == "c":
        keys.imag[side != 0] = side[side != 0] * np.inf
    return keys.reshape(numbers.shape), side.reshape(numbers.shape)


def nearest(x: Values, dtype: np.dtype[Any]) -> Values:
    """For each x, a value of `dtype` with no other between the two."""
    with np.errstate(all="ignore"):
        if dtype.kind == "c":
            keys = x.astype(dtype)
            # Once the first field is rounded, x lies beyond every pair that shares it.
            rounded = _sign(x.real, keys.real)
            keys.imag = np.where((rounded == 0) | np.isnan(keys.imag), keys.imag, rounded * np.inf)
            return keys
        if x.dtype.kind == "c":
            x = np.where(np.isnan(x.imag), np.nan, x.real)
        keys = x.astype(dtype)
    if dtype.kind in "iu":
        smallest, largest = np.array([[np.iinfo(dtype).min], [np.iinfo(dtype).max]], dtype)
        keys[_sign(x, smallest) < 0] = smallest
        keys[(_sign(x, largest) > 0) | np.isnan(x)] = largest
    return keys


def compare(a: Values, b: Values) -> Values:
    """Negative, zero or positive as a sorts before b, with it or after it."""
    order = np.isnan(a.real).astype(np.int8) - np.isnan(b.real)
    if "c" not in (a.dtype.kind, b.dtype.kind):
        return np.where(order, order, _sign(a, b))
    # Sorted pairs come in four groups: no NaN, then (x, NaN), (NaN, y) and (NaN, NaN).
    order = 2 * order + np.isnan(a.imag) - np.isnan(b.imag)
    order = np.where(order, order, _sign(a.real, b.real))
    return np.where(order, order, _sign(a.imag, b.imag))


def _sign(a: Values, b: Values) -> Values:
    """The sign of a - b, without rounding either of them; 0 if one is NaN."""
    if a.dtype.kind == "f" and b.dtype.kind != "f":
        return -_sign(b, a)
    sign: Values = (a > b).astype(np.int8) - (a < b)
    if a.itemsize == 8 and a.dtype.kind != "f" and b.dtype.kind == "f":
        # NumPy rounded the integers. That keeps the order, so only ties need a second look.
        b = b.astype(np.float64)
        with np.errstate(invalid="ignore"):
            exact = np.where(b >= np.iinfo(a.dtype).max + 1.0, -1, _sign(a, b.astype(a.dtype)))
        sign = np.where(a == b, exact, sign)
    return sign
