"""Takes apart the tables and columns of pandas, Polars and Arrow, whose own conversions to NumPy round integers."""

import math
from importlib import import_module
from typing import Any


def library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def columns_of(value: Any) -> list[Any] | None:
    """The columns of a DataFrame or an Arrow table. None for anything else."""
    if not (library_of(value) in ("pandas", "polars", "pyarrow") and len(getattr(value, "shape", ())) == 2):
        return None
    if library_of(value) == "pandas":
        return [column for _, column in value.items()]
    return list(value.get_columns() if library_of(value) == "polars" else value.columns)


def is_column(value: Any) -> bool:
    has_type = hasattr(value, "dtype") or hasattr(value, "null_count")
    return library_of(value) in ("pandas", "polars", "pyarrow") and has_type and columns_of(value) is None


def may_hold_integers(value: Any) -> bool:
    """Whether it is a column or a table whose types name integers, be it inside a category, or Python's objects."""
    if (columns := columns_of(value)) is not None:
        return any(map(may_hold_integers, columns))
    if not is_column(value):
        return False
    dtype = value.type if library_of(value) == "pyarrow" else value.dtype
    return "int" in repr(dtype).lower() or str(dtype) == "object"


def to_list(column: Any) -> list[Any]:
    """A column's values as Python's, with NaN for those that are missing."""
    if library_of(column) == "pandas":
        return list(import_module("pandas").Series(column).astype(object).to_numpy(na_value=math.nan))
    values = column.to_list() if library_of(column) == "polars" else column.to_pylist()
    return [math.nan if value is None else value for value in values]


def arrow_times(column: Any) -> Any:
    """The column as Arrow's, if Polars, Arrow or one of pandas' Arrow types holds times in it. Else None."""
    if library_of(column) == "polars":
        return column.to_arrow() if column.dtype.is_temporal() else None
    if library_of(column) == "pandas" and not hasattr(column.dtype, "pyarrow_dtype"):
        return None
    pyarrow = import_module("pyarrow")
    column = pyarrow.array(column) if library_of(column) == "pandas" else column
    return column if pyarrow.types.is_temporal(column.type) and not pyarrow.types.is_interval(column.type) else None
