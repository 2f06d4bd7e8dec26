"""Columns and tables of pandas, Polars and Arrow, whose own conversions to NumPy round integers and drop zones."""

import datetime
from collections import deque
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import warpbook as wb

pl = pytest.importorskip("polars")

T = 1_900_000_000_000_000_000

GAPPY_COLUMNS = {
    "polars": lambda x: pl.Series(x),
    "polars uint64": lambda x: pl.Series(x, dtype=pl.UInt64),
    "arrow": pa.array,
    "arrow chunks": lambda x: pa.chunked_array([x[:1], x[1:]], pa.int64()),
    "arrow dictionary": lambda x: pa.array(x).dictionary_encode(),
    "pandas": lambda x: pd.Series(x, dtype="Int64"),
    "pandas arrow": lambda x: pd.Series(x, dtype="int64[pyarrow]"),
    "pandas objects": lambda x: pd.Series(x, dtype=object),
    "pandas category": lambda x: pd.Categorical.from_codes([*range(len(x) - 1), -1], x[:-1]),
}


@pytest.mark.parametrize("kind", GAPPY_COLUMNS)
def test_integers_beside_a_missing_value_are_never_rounded(kind, device):
    column = GAPPY_COLUMNS[kind]
    assert wb.lower_bound([T + 1, T + 2, T + 3], column([T + 2, T + 3, None]), device=device).tolist() == [1, 2, 3]
    assert wb.lower_bound(column([1, 2, 3, None]), [2, 3, np.nan], device=device).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match=f"haystack holds {T + 3} among other numbers or missing values"):
        wb.lower_bound(column([T + 1, T + 2, T + 3, None]), [T + 2, T + 3], device=device)


@pytest.mark.parametrize(
    "needles",
    [
        pl.DataFrame({"id": [T + 2], "score": [0.5]}),
        pl.DataFrame({"id": pl.Series([T + 2], dtype=pl.UInt64), "score": [-1]}),
        pa.table({"id": [T + 2], "score": [0.5]}),
        pd.DataFrame({"id": pd.array([T + 2], "Int64"), "score": [0.5]}),
        [pl.Series([T + 2]), pl.Series([0.5])],
        [np.array([T + 2]), np.array([0.5])],
        deque([T + 2, 0.5]),
    ],
    ids=lambda needles: type(needles).__name__,
)
def test_integers_beside_floats_are_never_rounded(needles, device):
    assert wb.lower_bound([T + 1, T + 2, T + 3], needles, device=device).ravel().tolist() == [1, 0]


def test_ids_with_a_missing_value_are_refused():
    index, x, ids = wb.FlatIndex(2, device="cpu"), np.eye(2), pl.Series([T + 1, None])
    for call in (
        lambda: index.add(x, ids),
        lambda: index.remove(ids),
        lambda: wb.IdSet(ids),
        lambda: wb.knn(x, x, 1, allow=ids, device="cpu"),
    ):
        with pytest.raises(TypeError, match="float64"):
            call()


TIMES = {
    "dates": [datetime.date(2024, 3, day) for day in (1, 2, 3)],
    "times": [datetime.datetime(2024, 3, 1, 9, 30, 0, tick) for tick in (1, 2, 3)],
    "zoned": [datetime.datetime(2024, 3, 1, hour, tzinfo=ZoneInfo("Asia/Tokyo")) for hour in (1, 2, 3)],
    "durations": [datetime.timedelta(microseconds=tick) for tick in (1, 2, 3)],
    "times of day": [datetime.time(9, 30, 0, tick) for tick in (1, 2, 3)],
}
TIME_COLUMNS = {
    "polars": pl.Series,
    "arrow": pa.array,
    "arrow chunks": lambda x: pa.chunked_array([pa.array(x)] * 2)[1 : 1 + len(x)].sort(),
    "pandas arrow": lambda x: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(x))),
}


@pytest.mark.parametrize("kind", TIMES)
@pytest.mark.parametrize("library", TIME_COLUMNS)
def test_columns_of_times(library, kind, device):
    times, column = TIMES[kind], TIME_COLUMNS[library]([*TIMES[kind], None])
    assert wb.lower_bound(column, times[1:], device=device, check=True).tolist() == [1, 2]
    assert wb.upper_bound(times, column, device=device).tolist() == [1, 2, 3, 3]
    with pytest.raises(TypeError, match="must be of one kind"):
        wb.lower_bound(column, TIMES["times" if kind in ("zoned", "durations") else "zoned"], device=device)


def test_polars_nanoseconds_beside_a_missing_time(device):
    keys = pl.Series([T + 1, T + 2, T + 3, None]).cast(pl.Datetime("ns"))
    assert wb.lower_bound(keys, np.array([T + 2, T + 3]).view("M8[ns]"), device=device).tolist() == [1, 2]


@pytest.mark.parametrize("frequency", ["Y", "Q-NOV", "M", "W", "D", "2h", "s", "3ms", "ns"])
def test_a_period_is_the_instant_at_which_it_begins(frequency, device):
    periods = pd.period_range("2024-03-01", periods=4, freq=frequency)
    starts = periods.to_timestamp() if frequency not in ("3ms", "ns") else pd.DatetimeIndex(periods.astype(str))
    assert wb.lower_bound(periods, periods[::-1], device=device).tolist() == [3, 2, 1, 0]
    assert wb.binary_search(pd.Series(periods), starts, device=device).all()
    assert wb.upper_bound(starts, [periods[1], pd.NaT], device=device).tolist() == [2, 4]
    assert wb.lower_bound(periods, periods[2], device=device) == 2


def test_periods_beyond_the_range_of_nanoseconds(device):
    years = pd.PeriodIndex(["1000", "2024", "9999", None], freq="Y")
    assert wb.upper_bound(years, [datetime.date(2024, 6, 1)], device=device, check=True).tolist() == [2]


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_table_of_times_in_several_units(table, device):
    keys = np.array(["2024-03-01T00:00:00.001", "2024-03-02", "2024-03-03"], "M8[ms]")
    needles = table({"opened": keys.astype("M8[ns]") + 1, "closed": keys[::-1].copy()})
    assert wb.lower_bound(keys, needles, device=device).tolist() == [[1, 2], [2, 1], [3, 0]]
    with pytest.raises(TypeError, match="columns of times beside other columns"):
        wb.lower_bound(keys, table({"opened": keys, "price": [1, 2, 3]}), device=device)
