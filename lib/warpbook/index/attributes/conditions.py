"""Checks a `where=`, and makes of it plain tuples that cannot change and can be hashed."""

import re
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from itertools import count, repeat
from numbers import Integral
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from warpbook.index.attributes.columns import MISSING, Kind, as_written
from warpbook.runtime.arrays import Array
from warpbook.search.filters import numbered

MOST_DEPTH, MOST_COMPARISONS, MOST_VALUES = 32, 10_000, 1_000_000  # in one query's condition
COMPARISONS = ("$eq", "$ne", "$lt", "$lte", "$gt", "$gte", "$in", "$nin")
LISTS = list, tuple, set, frozenset, range
PLAIN_TYPES = {str, int, np.str_, np.int64, np.int32}  # equal values of these mean the same, unlike 1 and True
UNIT_NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
UNZONED, ZONED = (Kind("datetime64[ns]", zoned).family for zoned in (False, True))
EPOCHS = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)


Value: TypeAlias = tuple[str, Any]  # a column's family, and a bool, int, float or str. A time is in nanoseconds.


class Comparison(NamedTuple):
    name: str
    operator: str
    place: int  # among the condition's operands


class Combination(NamedTuple):
    operator: str  # "$and" or "$or"
    parts: tuple["Shape", ...]


Shape: TypeAlias = Comparison | Combination  # a condition without its values, which many in a batch tend to share
Condition: TypeAlias = tuple[Shape, tuple[Any, ...]]  # with each comparison's Value, or a tuple of those for a list


class Where(NamedTuple):
    conditions: list[Condition | None]  # None leaves a query unfiltered
    choices: Array | None = None  # each query's place in `conditions`, unless all share the only one

    @classmethod
    def of_each(cls, conditions: Iterable[Condition | None]) -> "Where":
        return cls(*numbered(conditions))


def as_where(where: Any, queries: int) -> Where | None:
    """None, a dict, or a list with one of those for each query."""
    if where is None or isinstance(where, Where):
        return where
    if not isinstance(where, list | tuple):
        return Where([as_condition(where)])
    if len(where) != queries:
        raise ValueError(f"where has {len(where):,} conditions; it must have {queries:,}, one for each query")
    if queries > 1 and (equalities := _equalities(where)) is not None:
        return equalities
    return Where.of_each(None if each is None else as_condition(each) for each in where)


def _equalities(where: Sequence[Any]) -> Where | None:
    """For the common list in which each query wants one value of the same attribute, without a step of Python each."""
    places = defaultdict[Any, int](count().__next__)
    try:
        (name,) = where[0]
        values = list(map(dict.get, where, repeat(name)))
        choices = np.frombuffer(struct.pack(f"{len(values)}q", *itemgetter(*values)(places)), np.int64)
    except (TypeError, ValueError, IndexError):
        return None
    kinds = set(map(type, places))
    if sum(map(len, where)) != len(where) or not (kinds == {str} or set(map(type, values)) <= PLAIN_TYPES):
        return None
    operands = zip(zip(repeat("strings"), places) if kinds == {str} else map(as_value, repeat(name), places))
    return Where(list(zip(repeat(as_condition(where[0])[0]), operands)), choices)


def as_condition(where: Any) -> Condition:
    parser = _Parser()
    return parser.condition(where, MOST_DEPTH), tuple(parser.operands)


class _Parser:
    def __init__(self) -> None:
        self.operands: list[Any] = []
        self.values = 0

    def condition(self, where: Any, depth_left: int) -> Shape:
        if type(where) is not dict and not isinstance(where, Mapping):
            raise TypeError(f"where has a {type(where).__name__} as a condition; it must be a dict, as {{'name': 1}}")
        if not where:
            raise ValueError("where has an empty condition; name an attribute, or pass where=None for no filter")
        if not depth_left:
            raise ValueError(f"where nests more than {MOST_DEPTH} conditions deep")
        parts: list[Shape] = []
        for key, value in where.items():
            if key in ("$and", "$or"):
                if not isinstance(value, list | tuple) or not value:
                    raise ValueError(f"{key} in where has {value!r:.80}; it must have a list of at least one condition")
                parts.append(Combination(key, tuple(self.condition(part, depth_left - 1) for part in value)))
            elif not isinstance(key, str) or key.startswith("$"):
                raise ValueError(f"where has the key {key!r:.80}; it must be an attribute's name, '$and' or '$or'")
            elif type(value) is not dict and (type(value) in PLAIN_TYPES or not isinstance(value, Mapping)):
                parts.append(self.comparison(key, "$eq", value))
            elif value:
                parts += map(self.comparison, repeat(key), value, value.values())
            else:
                raise ValueError(f"where has an empty condition on {key!r}; give a value, or one of {_OPERATORS}")
        return parts[0] if len(parts) == 1 else Combination("$and", tuple(parts))

    def comparison(self, name: str, operator: Any, operand: Any) -> Comparison:
        if operator not in COMPARISONS:
            raise ValueError(f"where has the operator {operator!r:.80} on {name!r}; it must be one of {_OPERATORS}")
        is_list = operator in ("$in", "$nin")
        if is_list and not (isinstance(operand, LISTS) or len(getattr(operand, "shape", ())) == 1):
            raise TypeError(f"{operator} on {name!r} in where has {operand!r:.80}; it must have a list of values")
        self.values += len(operand) if is_list else 1
        if len(self.operands) == MOST_COMPARISONS or self.values > MOST_VALUES:
            raise ValueError(f"where has more than {MOST_COMPARISONS:,} comparisons or {MOST_VALUES:,} values")
        self.operands.append(tuple(map(as_value, repeat(name), operand)) if is_list else as_value(name, operand))
        return Comparison(name, operator, len(self.operands) - 1)


_OPERATORS = ", ".join(COMPARISONS)


def as_value(name: str, value: Any) -> Value:
    if isinstance(value, str):
        return "strings", str.__str__(value)
    if type(value) is int:
        return "numbers", value
    if type(value) is np.datetime64:  # whose own comparisons and casts are slow
        (unit, multiple), steps = np.datetime_data(value.dtype), int.from_bytes(value.data, sys.byteorder, signed=True)
        nanoseconds = steps * multiple * UNIT_NANOSECONDS.get(unit, 0)
        if steps != MISSING and unit in UNIT_NANOSECONDS and abs(nanoseconds) < 1000 * 2**63:
            return UNZONED, nanoseconds
    if isinstance(value, (date, np.datetime64)) and value == value:
        return _as_time(value)
    if isinstance(value, bool | np.bool_):
        return "booleans", bool(value)
    if isinstance(value, Integral) and not isinstance(value, np.timedelta64):
        return "numbers", int(value)
    if isinstance(value, float | np.floating | date | np.datetime64):
        if value != value:
            raise ValueError(f"where compares {name!r} with {value}; a missing value satisfies no comparison")
        value = as_written(value) if isinstance(value, np.floating) else value
        return "numbers", int(value) if float(value).is_integer() and abs(float(value)) < 2**63 else float(value)
    raise TypeError(f"where compares {name!r} with {value!r:.80}; a value must be a number, boolean, time or string")


def _as_time(value: Any) -> Value:
    if isinstance(value, np.datetime64):
        fine = np.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as")
        steps = int((value.astype("datetime64[ns]") if fine else in_microseconds(value)).astype(np.int64))
        return UNZONED, steps * (1 if fine else 1000)
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    zoned = moment.utcoffset() is not None
    # datetime's own subtraction, since pandas' overflows beyond 292 years.
    since = datetime.__sub__(moment, EPOCHS[zoned])
    nanoseconds = 1000 * (since // MICROSECOND) + getattr(moment, "nanosecond", 0)
    return ZONED if zoned else UNZONED, nanoseconds


def time_in_text(text: str) -> Value:
    """From ISO 8601, or a ValueError. `datetime` alone would drop the digits beyond microseconds."""
    family, nanoseconds = _as_time(datetime.fromisoformat(text))
    finer = re.search(r"[.,]\d{6}(\d{1,3})", text)
    return family, nanoseconds + (int(finer[1].ljust(3, "0")) if finer else 0)


def in_microseconds(times: Any) -> Any:
    """NumPy's times of any unit. Older versions of it wrap a remote one around in silence."""
    with suppress(OverflowError):
        converted = times.astype("datetime64[us]")
        if ((converted.astype(times.dtype) == times) | np.isnat(times)).all():
            return converted
    raise ValueError(f"a time in {times} is too remote or too fine to be held")
