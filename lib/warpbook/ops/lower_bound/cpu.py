"""Sorted searches in NumPy. `numpy.searchsorted` alone would convert the haystack, which copies it and can round."""

import itertools
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]

NEEDLES_FOR_A_CALL = 16  # for fewer in a batch's row, calling NumPy's search takes longer than the search
CHECK_CHUNK = 1 << 20  # keys: the check's temporaries stay small beside a large haystack


class Question(IntEnum):
    """What to report about each needle."""

    LOWER_BOUND = 0
    UPPER_BOUND = 1
    BINARY_SEARCH = 2


class Rounded(NamedTuple):
    """Needles rounded to the key type, so that no value of that type lies between a needle and its rounding."""

    values: Values
    sides: Values  # the sign of the needle minus its rounded value


def search(keys: Values, sorter: Values | None, descending: bool, needles: Values, question: Question) -> Values:
    """Answers for the needles, which for a batch of haystacks have a row for each."""
    if descending:  # read backwards it is ascending, and the other bound counts from the other end
        keys, sorter = (keys[..., ::-1], None) if sorter is None else (keys, sorter[..., ::-1])
    size = keys.shape[-1]
    rows = needles.reshape(*keys.shape[:-1], -1)
    if question is not Question.BINARY_SEARCH:
        counts = _count_preceding(keys, sorter, rows, (question is Question.UPPER_BOUND) != descending)
        return (size - counts if descending else counts).reshape(needles.shape)
    if not size:
        return np.zeros(needles.shape, bool)
    counts = _count_preceding(keys, sorter, rows, upper=False)
    found: Values = compare(_take(keys, sorter, counts.clip(max=size - 1)), rows) == 0
    return found.reshape(needles.shape)


def _count_preceding(keys: Values, sorter: Values | None, needles: Values, upper: bool) -> Values:
    counts = np.zeros(needles.shape, np.int64)
    if keys.ndim > 1 and needles.shape[-1] < NEEDLES_FOR_A_CALL:  # all rows halve their choices together
        choices = keys.shape[-1] + 1
        while half := choices // 2:
            counts += half * (compare(_take(keys, sorter, counts + half - 1), needles) < upper)
            choices -= half
    elif keys.ndim > 1:
        for row in np.ndindex(keys.shape[:-1]):
            counts[row] = _count_preceding(keys[row], None if sorter is None else sorter[row], needles[row], upper)
    elif needles.dtype == keys.dtype:
        return np.searchsorted(keys, needles, "right" if upper else "left", sorter)
    else:
        values = nearest(needles, keys.dtype)
        above = compare(needles, values) + upper > 0
        counts[above] = np.searchsorted(keys, values[above], "right", sorter)
        counts[~above] = np.searchsorted(keys, values[~above], "left", sorter)
    return counts


def _take(keys: Values, sorter: Values | None, positions: Values) -> Values:
    return np.take_along_axis(keys, positions if sorter is None else np.take_along_axis(sorter, positions, -1), -1)


def first_disorder(keys: Values, sorter: Values | None, descending: bool) -> int | None:
    """The first key that is out of order, if there is one, counting through all haystacks."""
    size = keys.shape[-1]
    keys, sorter = keys.reshape(-1, size), None if sorter is None else sorter.reshape(-1, size)
    height = max(1, CHECK_CHUNK // size)
    for top, left in itertools.product(range(0, len(keys), height), range(1, size, CHECK_CHUNK)):
        rows, columns = slice(top, top + height), slice(left - 1, left + CHECK_CHUNK)
        part = keys[rows, columns] if sorter is None else np.take_along_axis(keys[rows], sorter[rows, columns], -1)
        order = compare(part[:, :-1], part[:, 1:])
        if (wrong := order < 0 if descending else order > 0).any():
            row, column = divmod(int(wrong.argmax()), wrong.shape[1])
            return int((top + row) * size + left + column)
    return None


def nearest(x: Values, dtype: np.dtype[Any]) -> Values:
    """For each x, a value of `dtype` with no other between the two."""
    with np.errstate(all="ignore"):
        if dtype.kind == "c":
            keys = x.astype(dtype)
            # Once the real part is rounded, x lies beyond every pair that shares it.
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
