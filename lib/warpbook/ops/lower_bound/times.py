"""Reads times and durations from any library, and changes their unit without rounding or overflow."""

import datetime
import sys
from collections import defaultdict
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from warpbook.ops.lower_bound import tables
from warpbook.ops.lower_bound.cpu import Rounded, Values
from warpbook.runtime.arrays import ArrayLike

NAT = np.iinfo(np.int64).min  # how NumPy stores "not a time"
MAX_TICKS = np.iinfo(np.int64).max

# Each unit's length. Years and months have none in seconds, so they are counted apart.
MONTHS = {"Y": 12, "M": 1}
SECONDS = {"W": Fraction(604_800), "D": Fraction(86_400), "h": Fraction(3600), "m": Fraction(60)} | {
    unit: Fraction(1, 1000**power) for power, unit in enumerate(["s", "ms", "us", "ns", "ps", "fs", "as"])
}
MONTHS_PER_ERA, DAYS_PER_ERA = 4800, 146_097  # the calendar repeats every 400 years

NAIVE, ZONED, DURATIONS, TIMES_OF_DAY = "times without a zone", "times with a zone", "durations", "times of day"
_SCALARS = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


class Times(NamedTuple):
    values: Values  # datetime64, in UTC if they had a zone, or timedelta64, which for a time of day is from midnight
    kind: str | None  # one of the four above; None for bare NaTs, which go with any of them


def as_times(value: ArrayLike, name: str) -> Times | None:
    """`value` as a NumPy array of times or durations, or None if it holds something else."""
    if (columns := tables.columns_of(value)) is not None:
        return _of_table(columns, name)
    if tables.is_column(value) and (times := _of_column(value)) is not None:
        return times
    code = getattr(getattr(value, "dtype", None), "kind", None)
    if code in ("M", "m") and not isinstance(value, np.generic):
        return Times(np.asanyarray(value), NAIVE if code == "M" else DURATIONS)
    if code == "O" or isinstance(value, list | tuple) or _is_time(value):
        first = value if code != "O" else np.asarray(value).ravel()[:1].tolist()
        while isinstance(first, list | tuple) and first:
            first = first[0]
        if _is_time(first):
            # Inside a list, since NumPy would turn a lone datetime64 into a `datetime` or an int.
            return _of_scalars(np.array(value, object) if code == "O" else np.array([value], object)[0, ...], name)
    return None


def _is_time(scalar: Any) -> bool:
    return isinstance(scalar, (*_SCALARS, getattr(sys.modules.get("pandas"), "Period", ())))


def _of_column(column: Any) -> Times | None:
    if (arrow := tables.arrow_times(column)) is not None:
        if str(arrow.type).startswith(("time32", "time64")):
            ticks = arrow.cast(f"int{arrow.type.bit_width}").cast("int64").fill_null(NAT)
            return Times(np.asarray(ticks).view(f"m8[{arrow.type.unit}]"), TIMES_OF_DAY)
        values = np.asarray(arrow)
        return Times(
            values, DURATIONS if values.dtype.kind == "m" else ZONED if getattr(arrow.type, "tz", 0) else NAIVE
        )
    if tables.library_of(column) != "pandas":
        return None
    pandas = sys.modules["pandas"]
    if isinstance(column.dtype, pandas.PeriodDtype):
        return Times(_starts(pandas.PeriodIndex(column)), NAIVE)
    if column.dtype.kind == "m":
        return Times(pandas.TimedeltaIndex(column).to_numpy(), DURATIONS)
    if column.dtype.kind == "M":
        index = pandas.DatetimeIndex(column)
        return Times(index.to_numpy(f"M8[{index.unit}]"), NAIVE if index.tz is None else ZONED)
    return None


def _starts(periods: Any) -> Values:
    """The instant at which each period begins. pandas' own `start_time` overflows for distant years."""
    unit = periods.freq.rule_code if periods.freq.rule_code in ("ms", "us", "ns") else "s"
    return np.asarray(periods.asfreq(unit, "start").asi8).view(f"M8[{unit}]")


def _of_table(columns: list[Any], name: str) -> Times | None:
    read = [as_times(column, name) for column in columns]
    if not (parts := [part for part in read if part is not None]):
        return None
    if len(parts) < len(read):
        raise TypeError(f"{name} has columns of times beside other columns; it must hold one kind")
    values, kind = _joined(parts, name)
    return Times(values.reshape(len(parts), len(columns[0])).T, kind)


def _of_scalars(scalars: Values, name: str) -> Times:
    places: dict[tuple[Any, str | None], list[int]] = defaultdict(list)  # of the scalars with each unit and kind
    read = [_of_scalar(scalar, name) for scalar in scalars.flat]
    for place, (value, kind) in enumerate(read):
        places[value.dtype, kind].append(place)
    parts = [Times(np.array([read[x][0] for x in group], unit), kind) for (unit, kind), group in places.items()]
    joined, kind = _joined(parts, name)
    values = np.empty_like(joined)
    values[np.concatenate(list(places.values()))] = joined
    return Times(values.reshape(scalars.shape), kind)


def _joined(parts: list[Times], name: str) -> Times:
    """The parts end to end, in the finest of their units."""
    kinds = sorted({kind for _, kind in parts if kind})
    if len(kinds) > 1:
        raise TypeError(f"{name} holds both {kinds[0]} and {kinds[1]}; it must hold one kind")
    dtype = np.result_type(*{values.dtype for values, kind in parts if kind} or {np.dtype("M8")})
    converted = []
    for values, _ in parts:
        in_finest, sides = in_unit(values, dtype, round_up=False)
        if sides.any():
            raise ValueError(
                f"{name} holds a {values.dtype} that its finest unit, {dtype}, cannot hold; give it one unit"
            )
        converted.append(in_finest)
    return Times(np.concatenate(converted), kinds[0] if kinds else None)


def _of_scalar(scalar: Any, name: str) -> tuple[Any, str | None]:
    if not _is_time(scalar):
        raise TypeError(f"{name} holds a {type(scalar).__name__} among times; a missing time must be NaT")
    if scalar != scalar:
        return np.datetime64("NaT"), None
    if not isinstance(scalar, _SCALARS):
        return _starts(sys.modules["pandas"].PeriodIndex([scalar]))[0], NAIVE
    if isinstance(scalar, datetime.time):
        if scalar.tzinfo is not None:
            raise TypeError(f"{name} holds {scalar}, a time of day with a zone; give it a date, or drop the zone")
        return np.timedelta64(
            datetime.datetime.combine(datetime.date.min, scalar) - datetime.datetime.min
        ), TIMES_OF_DAY
    exact = scalar.to_numpy() if hasattr(scalar, "to_numpy") else None  # pandas' own scalars have nanoseconds
    if isinstance(scalar, datetime.timedelta | np.timedelta64):
        if exact is None and isinstance(scalar, datetime.timedelta):
            ticks = scalar // datetime.timedelta(microseconds=1)
            if abs(ticks) > MAX_TICKS:
                raise ValueError(f"{name} holds {scalar}, which timedelta64[us] cannot hold; use a coarser unit")
        return np.timedelta64(scalar) if exact is None else exact, DURATIONS
    if isinstance(scalar, datetime.datetime) and (offset := scalar.utcoffset()) is not None:
        return np.datetime64(scalar.replace(tzinfo=None)) - np.timedelta64(offset) if exact is None else exact, ZONED
    return np.datetime64(scalar) if exact is None else exact, NAIVE


def in_unit(times: Values, dtype: np.dtype[Any], *, round_up: bool) -> Rounded:
    """Each time as a neighbouring one of `dtype`: the earlier or the later, unless that is out of range."""
    (unit, count), (new_unit, new_count) = np.datetime_data(times.dtype), np.datetime_data(dtype)
    ticks = times.astype(np.int64)
    if (unit, count) == (new_unit, new_count) or "generic" in (unit, new_unit):
        return Rounded(ticks.view(dtype), np.zeros(ticks.shape, np.int8))
    missing = ticks == NAT
    ticks[missing] = 0
    inexact = np.zeros(ticks.shape, bool)
    if (unit in MONTHS) != (new_unit in MONTHS):
        if dtype.kind == "m":
            raise TypeError(f"{times.dtype} cannot be compared with {dtype}: months and years vary in length")
        if unit in MONTHS:
            ticks, unit = _first_days(_product(ticks, count * MONTHS[unit])), "D"
        else:
            days, inexact = _scaled(ticks, count * SECONDS[unit] / SECONDS["D"])
            ticks, unit = _months(days), "M"
            inexact |= _first_days(ticks) != days
        count = 1
    lengths = MONTHS if unit in MONTHS else SECONDS
    ticks, rounded = _scaled(ticks, Fraction(count * lengths[unit], new_count * lengths[new_unit]))
    sides = (inexact | rounded).astype(np.int8)
    if round_up:
        ticks, sides = ticks + sides, -sides
    sides[ticks > MAX_TICKS], sides[ticks < -MAX_TICKS] = 1, -1
    ticks = ticks.clip(-MAX_TICKS, MAX_TICKS).astype(np.int64, copy=False)
    ticks[missing] = NAT
    return Rounded(ticks.view(dtype), sides)


def _scaled(ticks: Values, ratio: Fraction) -> tuple[Values, Values]:
    """The products rounded down, and where that changed them."""
    ticks = _product(ticks, ratio.numerator)
    if ratio.denominator == 1:
        return ticks, np.zeros(ticks.shape, bool)
    if ratio.denominator > MAX_TICKS:
        ticks = ticks.astype(object)
    return ticks // ratio.denominator, ticks % ratio.denominator != 0


def _product(ticks: Values, factor: int) -> Values:
    """In int64 while that holds it with room to spare, and otherwise in Python's integers."""
    if factor == 1:
        return ticks
    fits = int(abs(ticks).max(initial=1)) * factor <= MAX_TICKS // 2
    return (ticks if fits else ticks.astype(object)) * factor


def _first_days(months: Values) -> Values:
    """The day on which each month begins. Both count from 1970."""
    within = _month_starts()[(months % MONTHS_PER_ERA).astype(np.int64)]
    days: Values = _product(months // MONTHS_PER_ERA, DAYS_PER_ERA) + within
    return days


def _months(days: Values) -> Values:
    """The month in which each day lies."""
    within = np.searchsorted(_month_starts(), (days % DAYS_PER_ERA).astype(np.int64), side="right") - 1
    months: Values = days // DAYS_PER_ERA * MONTHS_PER_ERA + within
    return months


@cache
def _month_starts() -> Values:
    return np.arange(MONTHS_PER_ERA).view("M8[M]").astype("M8[D]").view(np.int64)
