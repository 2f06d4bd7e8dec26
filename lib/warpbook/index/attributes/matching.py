"""Works out which rows satisfy a condition, on whichever device their columns lie."""

import math
import operator
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from warpbook.index.attributes.columns import MISSING, NANOSECONDS, Column, float_codes
from warpbook.index.attributes.conditions import Combination, Comparison, Condition, Value, time_in_text
from warpbook.runtime.arrays import Array, array_module
from warpbook.search.filters import is_among

LOWEST, HIGHEST = MISSING + 1, 2**63 - 1
ORDERS = {"$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}


def matches(condition: Condition, columns: Mapping[str, Column], keys: Array | None = None) -> Array:
    """Booleans for every row, or for those with these `keys`. Every comparison is made, so every mistake is found."""
    if isinstance(condition, Combination):
        combine = operator.iand if condition.operator == "$and" else operator.ior
        return reduce(combine, (matches(part, columns, keys) for part in condition.parts))
    column = column_named(condition.name, columns)
    codes = column.codes if keys is None else column.codes[keys]
    if condition.operator in ORDERS and column.kind.dtype not in ("str", "null"):
        return _between(codes, *_span(condition, column))
    among = is_among(codes, listed_codes(condition, column))
    return ~among & (codes != MISSING) if condition.operator == "$nin" else among


def column_named(name: str, columns: Mapping[str, Column]) -> Column:
    if name not in columns:
        known = ", ".join(map(repr, columns))
        raise ValueError(f"where names {name!r:.80}, which is not an attribute of the index; it has {known}")
    return columns[name]


def no_attributes() -> ValueError:
    return ValueError("where is given, but the index has no attributes; pass attributes= to add() or set_attributes()")


def listed_codes(comparison: Comparison, column: Column) -> Array:
    """The ascending codes of the values that it lists, or of the strings that come before or after its one."""
    if column.kind.dtype == "null":
        return np.empty(0, np.int64)
    values = [_comparable(comparison.name, value, column) for value in comparison.values]
    if column.kind.dtype != "str":
        bounds = (_bounds(value, column.kind.dtype) for value in values)
        codes = [above for above, below in bounds if above == below and LOWEST <= above <= HIGHEST]
    elif holds := ORDERS.get(comparison.operator):
        codes = [code for code, word in enumerate(column.words.by_code) if holds(word, values[0])]
    else:
        codes = [column.words.codes[value] for value in values if value in column.words.codes]
    return np.array(sorted(set(codes)), np.int64)


def _span(comparison: Comparison, column: Column) -> tuple[int, int]:
    """The lowest and highest code that satisfy it."""
    above, below = _bounds(_comparable(comparison.name, comparison.values[0], column), column.kind.dtype)
    spans = {"$lt": (LOWEST, above - 1), "$lte": (LOWEST, below), "$gt": (below + 1, HIGHEST), "$gte": (above, HIGHEST)}
    lowest, highest = spans[comparison.operator]
    return max(lowest, LOWEST), min(highest, HIGHEST)


def _between(codes: Array, lowest: int, highest: int) -> Array:
    if lowest > highest:
        return array_module(codes).zeros(len(codes), bool)
    return codes >= lowest if highest == HIGHEST else (codes >= lowest) & (codes <= highest)


def _comparable(name: str, value: Value, column: Column) -> Any:
    if value.family == "strings" and column.kind.dtype in NANOSECONDS:  # JSON has no other way to spell a time
        with suppress(ValueError):
            value = time_in_text(value.value)
    if value.family != column.kind.family:
        given = ("" if value.family.startswith("times") else f"{value.value!r:.80}, ") + f"one of the {value.family}"
        raise TypeError(f"where compares {name!r}, which holds {column.kind.family}, with {given}")
    return value.value


def _bounds(value: Any, dtype: str) -> tuple[int, int]:
    """The first code at or above `value`, and the last at or below it. They are equal if a column can hold it."""
    if dtype in NANOSECONDS:
        return -(-value // NANOSECONDS[dtype]), value // NANOSECONDS[dtype]
    if not dtype.startswith("float"):
        value = min(max(value, -(2**64)), 2**64)
        return math.ceil(value), math.floor(value)
    if isinstance(value, float) and abs(value) <= float(np.finfo(dtype).max):
        value = float(np.array(value, dtype))  # as NumPy compares, so that 0.1 finds the rows that were given 0.1
    try:
        nearest = float(value)
    except OverflowError:
        nearest = math.inf if value > 0 else -math.inf
    code = int(float_codes(nearest))
    return code + (nearest < value), code - (nearest > value)
