"""Turns the `attributes=` that a caller gives into columns. Arrow reads every library's arrays and missing values."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from itertools import compress
from typing import Any

import numpy as np

from warpbook.index.attributes.columns import MISSING, Column, Kind, Words, float_codes
from warpbook.index.attributes.conditions import as_value, in_microseconds
from warpbook.runtime.arrays import as_array, gpu_of, is_torch, to_host

ALLOWED = "integers, floats, booleans, times or strings"
SCALARS = (str, int, float, date, np.bool_, np.integer, np.floating, np.datetime64)


def as_columns(attributes: Any, rows: int) -> dict[str, Column]:
    """From a dict, whose entries may also be one value for all rows, or from a pandas, Polars or Arrow table."""
    if attributes is None:
        return {}
    if isinstance(attributes, Mapping):
        names = list(attributes)
    elif hasattr(attributes, "columns"):
        names = list(attributes.column_names if hasattr(attributes, "column_names") else attributes.columns)
    else:
        raise TypeError(f"attributes is a {type(attributes).__name__}; it must be a dict of arrays, or a table")
    for name in names:
        if not isinstance(name, str) or name.startswith("$"):
            raise ValueError(f"an attribute is named {name!r}; a name must be a string that does not start with $")
        if names.count(name) > 1:
            raise ValueError(f"attributes has {names.count(name)} columns named {name!r}; each needs its own name")
    return {name: _as_column(attributes[name], f"the attribute {name!r}", rows) for name in names}


def _as_column(values: Any, what: str, rows: int) -> Column:
    import pyarrow as pa

    if values is None or isinstance(values, SCALARS):
        one = _as_column([values], what, 1)
        return one.at(np.zeros(rows, np.intp))
    try:
        column = _decoded(_as_arrow(values, what), what)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise TypeError(
            f"{what} must be a row of {ALLOWED}, all of one kind, with integers in int64 ({error})"
        ) from None
    if len(column.codes) != rows:
        raise ValueError(f"{what} has {len(column.codes):,} values; it must have {rows:,}, one for each row")
    # pandas makes floats of a column of None, whatever it was meant to hold.
    return Column(Kind("null"), column.codes) if rows and (column.codes == MISSING).all() else column


def _as_arrow(values: Any, what: str) -> Any:
    import pyarrow as pa

    if isinstance(values, bytes | Mapping | set | frozenset):  # Arrow would take its items, in whatever order
        raise TypeError(f"{what} is a {type(values).__name__}; it must be an array, a list or one value for all rows")
    if hasattr(values, "to_arrow"):  # Polars and cuDF
        values = values.to_arrow()
    elif is_torch(values) or gpu_of(values) is not None:
        values = to_host(as_array(values, what))
    if isinstance(values, np.ndarray):
        values = values[:, 0] if values.shape[1:] == (1,) else values  # as `read_vectors` gives a column
        if values.dtype.kind == "M" and np.datetime_data(values.dtype) not in (("us", 1), ("ns", 1)):
            values = in_microseconds(values)
        elif values.dtype.kind in "UT":  # Arrow would end a string at a zero character
            values = values.astype(object)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if isinstance(values, list | tuple) or str(getattr(values, "dtype", "")) == "object":
        values = _of_one_kind(values, what)
    elif _are_rounded_integers(values):
        raise ValueError(f"{what} has long integers that pandas rounded to floats, for a gap; use its dtype 'Int64'")
    array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _are_rounded_integers(values: Any) -> bool:
    has_gaps = str(getattr(values, "dtype", "")) == "float64" and getattr(values, "hasnans", False)
    return bool(has_gaps and 2**53 <= abs(values.dropna()).max() < 2**64 and (values.dropna() % 1 == 0).all())


def _of_one_kind(values: Any, what: str) -> Any:
    """Arrow would convert Python objects to the type of the first, and cut their times to microseconds."""
    import pyarrow as pa

    types = set(map(type, values)) - {type(None)}
    if any(types <= plain for plain in ({str}, {bool}, {int, float}, {date})):
        return values
    # pandas' NA is neither equal nor unequal to itself.
    present = [value is not None and str(value == value) == "True" for value in values]
    if not all(isinstance(value, SCALARS) for value in compress(values, present)):
        return values  # for Arrow's name of their type
    held = [as_value(what, value) if is_present else None for value, is_present in zip(values, present, strict=True)]
    if len(families := sorted({value[0] for value in held if value})) > 1:
        raise TypeError(f"{what} has {' and '.join(families)}; its values must be all of one kind")
    if not (families and families[0].startswith("times")):
        return values
    unit, step = ("ns", 1) if any(value[1] % 1000 for value in held if value) else ("us", 1000)
    zone = "UTC" if families[0] == Kind("datetime64[ns]", zoned=True).family else None
    return pa.array([value and value[1] // step for value in held], pa.timestamp(unit, zone))


def _decoded(array: Any, what: str) -> Column:
    import pyarrow as pa

    types, held = pa.types, array.type
    if types.is_dictionary(held):
        entries = _decoded(array.dictionary, what)
        return replace(entries, codes=np.append(entries.codes, MISSING)[_integers(array.indices, what).clip(-1)])
    if str(held) in ("string", "large_string", "string_view"):
        coded = array.cast(pa.large_string()).dictionary_encode()
        return Column(Kind("str"), _integers(coded.indices, what), Words(coded.dictionary.to_pylist()))
    if types.is_floating(held):
        dtype = f"float{held.bit_width}"
        return Column(Kind(dtype), float_codes(array.to_numpy(zero_copy_only=False)))
    if types.is_timestamp(held) or types.is_date(held):
        zone, unit = getattr(held, "tz", None), "ns" if getattr(held, "unit", None) == "ns" else "us"
        column = Column(Kind(f"datetime64[{unit}]", bool(zone)), _integers(array.cast(pa.timestamp(unit, zone)), what))
        return column.converted(Kind("datetime64[us]", bool(zone))) or column  # microseconds reach beyond the year 2262
    if types.is_integer(held) or types.is_boolean(held) or types.is_null(held):
        return Column(Kind("int64" if types.is_integer(held) else str(held)), _integers(array, what))
    raise TypeError(f"{what} holds {held}; it must hold {ALLOWED}")


def _integers(array: Any, what: str) -> Any:
    codes = np.array(array.cast("int64").fill_null(MISSING))
    if np.count_nonzero(codes == MISSING) != array.null_count:
        raise ValueError(f"{what} holds {MISSING}, which marks a missing value; any other int64 will do")
    return codes
