"""Times and durations, against NumPy where it does not overflow, and against Python's integers where it does."""

import bisect
import datetime
import itertools
import math
import pickle

import numpy as np
import pandas as pd
import pytest

import warpbook as wb

NAT, MOST = -(2**63), 2**63 - 1
ATTOSECONDS = {"W": 604_800 * 10**18, "D": 86_400 * 10**18, "h": 3600 * 10**18, "m": 60 * 10**18}
ATTOSECONDS |= {"s": 10**18, "ms": 10**15, "us": 10**12, "ns": 10**9, "ps": 10**6, "fs": 10**3, "as": 1}
UNITS = ["Y", "M", "3M", "W", "D", "h", "7m", "s", "25ms", "us", "ns", "as"]


def search_all(haystack, needles, device, **options):
    searches = (wb.lower_bound, wb.upper_bound, wb.binary_search)
    return [search(haystack, needles, device=device, **options).tolist() for search in searches]


def attoseconds(times):
    """Since 1970, as Python integers, with infinity for NaT."""
    unit, count = np.datetime_data(times.dtype)

    def exact(ticks):
        if unit in ATTOSECONDS:
            return ticks * count * ATTOSECONDS[unit]
        year, month = divmod(ticks * count * (12 if unit == "Y" else 1), 12)
        eras, year = divmod(year, 400)
        days = (datetime.date(1970 + year, month + 1, 1) - datetime.date(1970, 1, 1)).days + 146_097 * eras
        return days * ATTOSECONDS["D"]

    return [math.inf if ticks == NAT else exact(ticks) for ticks in times.view(np.int64).tolist()]


def awkward_times(unit, extreme):
    """Ticks at and beside whole numbers of the other units, NaT, and if `extreme` the ends of the range."""
    (_, count), round_ones = np.datetime_data(np.dtype(f"M8[{unit}]")), [0, 7, 12, 24, 31, 59, 365, 1000, 86_400]
    if extreme:
        round_ones += [10**9, 10**18, 31 * 86_400 * 10**9, 2**62, MOST // 1000, MOST - 1]
    ticks = {
        sign * (size // each + step)
        for size in round_ones
        for each in (1, count)
        for sign in (1, -1)
        for step in (-1, 0, 1)
    }
    return np.array([*sorted(ticks), NAT]).view(f"M8[{unit}]")


def check_units(key_unit, needle_unit, device):
    for extreme_keys, extreme_needles in ((True, True), (False, False), (True, False)):
        keys, needles = awkward_times(key_unit, extreme_keys), awkward_times(needle_unit, extreme_needles)
        exact_keys, exact_needles = attoseconds(keys), attoseconds(needles)
        lower = [bisect.bisect_left(exact_keys, x) for x in exact_needles]
        upper = [bisect.bisect_right(exact_keys, x) for x in exact_needles]
        found = np.less(lower, upper).tolist()
        assert search_all(keys, needles, device) == [lower, upper, found]
        from_the_end = [[len(keys) - position for position in bound] for bound in (upper, lower)]
        assert search_all(keys[::-1], needles, device, descending=True) == [*from_the_end, found]


@pytest.mark.parametrize("key_unit", UNITS)
def test_every_mix_of_units_is_exact(key_unit):
    for needle_unit in UNITS:
        check_units(key_unit, needle_unit, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("units", ["ns ns", "s ms", "ns s", "M us"])
def test_each_kind_of_mix_is_exact_on_the_gpu(units):
    check_units(*units.split(), "cuda")


@pytest.mark.parametrize("code", ["M8", "m8", ">M8"])
@pytest.mark.parametrize("units", [("s", "ms"), ("ms", "s"), ("us", "us")], ids="-".join)
def test_numpys_positions(route, code, units):
    rng = np.random.default_rng(0)
    keys, needles = (rng.integers(-5000, 5000, 3000).astype(f"{code}[{unit}]") for unit in units)
    keys[:3] = needles[:2] = "NaT"
    keys.sort()
    lower, upper = np.searchsorted(keys, needles), np.searchsorted(keys, needles, "right")
    before = keys.tobytes(), needles.tobytes()
    for budget in (None, 100_000):
        assert search_all(keys, needles, route, max_memory=budget) == [
            x.tolist() for x in (lower, upper, lower < upper)
        ]
    assert (keys.tobytes(), needles.tobytes()) == before


def test_an_index_batches_and_a_sorter(device):
    keys = np.array([[3, "NaT", 1], [20, 10, 30]], "m8[s]")
    needles = np.array([[1000, 2999, "NaT"], [10_001, 30_000, -1]], "m8[ms]")
    found = wb.searchsorted(keys, needles, "right", np.argsort(keys), check=True, device=device)
    assert found.tolist() == [[1, 1, 3], [1, 3, 0]]
    index = pickle.loads(pickle.dumps(wb.SortedIndex(np.sort(keys[0]), device=device)))
    assert index.lower_bound(needles).tolist() == [[0, 1, 2], [2, 2, 0]]
    with pytest.raises(ValueError, match="position 2 is less"):
        wb.SortedIndex(keys[0], device=device)


HOURS = pd.date_range("2024-03-31 00:00", periods=4, freq="h", tz="UTC")  # Berlin's clocks go forward at the second
NAIVE_HOURS = HOURS.tz_localize(None).to_numpy()


@pytest.mark.parametrize(
    "form",
    [pd.Index, pd.Series, pd.array, list, np.array, lambda x: x.to_pydatetime(), lambda x: x.as_unit("s")],
    ids=["index", "series", "array", "list", "objects", "datetimes", "seconds"],
)
def test_pandas_zones_are_compared_as_instants(device, form):
    needles = HOURS[[2, 0]].tz_convert("America/New_York").append(pd.DatetimeIndex([None], tz="America/New_York"))
    assert search_all(form(HOURS.tz_convert("Europe/Berlin")), form(needles), device) == [
        [2, 0, 4],
        [3, 1, 4],
        [True, True, False],
    ]


def test_arrow_backed_series(device):
    pytest.importorskip("pyarrow")
    keys = pd.Series(HOURS).astype("timestamp[ms, tz=Asia/Tokyo][pyarrow]")
    assert wb.upper_bound(keys, HOURS[1:3], device=device).tolist() == [2, 3]
    waits = pd.Series(pd.to_timedelta([1, 2, None], "s")).astype("duration[us][pyarrow]")
    assert wb.upper_bound(waits, np.timedelta64(1999, "ms"), device=device) == 1


@pytest.mark.parametrize(
    ("keys", "needle", "lower", "upper"),
    [
        (HOURS, HOURS[1] + pd.Timedelta(1, "ns"), 2, 2),
        (HOURS, datetime.datetime.fromisoformat("2024-03-31T03:00+02:00"), 1, 2),
        (HOURS, pd.NaT, 4, 4),
        (HOURS.tz_localize(None), datetime.date(2024, 3, 31), 0, 1),
        (HOURS.tz_localize(None).as_unit("ns"), np.datetime64("9999-12-31"), 4, 4),
        (HOURS.tz_localize(None), np.datetime64("2024-03-31T01:00:00.000000001"), 2, 2),
        (HOURS - HOURS[0], datetime.timedelta(hours=2), 2, 3),
        (HOURS - HOURS[0], pd.Timedelta(1, "ns"), 1, 1),
        (np.array([1, 2, "NaT"], "m8[Y]"), np.timedelta64(24, "M"), 1, 2),
        (np.array([1, 2, "NaT"], "m8[Y]"), pd.NaT, 2, 3),
        ([np.datetime64("2024"), np.datetime64("2024-01-01T00:00:00.5"), pd.NaT], np.datetime64("2024-01"), 0, 1),
        ([], HOURS[0], 0, 0),
    ],
)
def test_a_single_time(device, keys, needle, lower, upper):
    assert search_all(keys, needle, device) == [lower, upper, lower < upper]


def test_kinds_do_not_mix(device):
    kinds = {"times with a zone": HOURS, "times without a zone": NAIVE_HOURS, "durations": HOURS - HOURS[0]}
    for (key_kind, keys), (kind, needles) in itertools.permutations((kinds | {"numbers": [1, 2]}).items(), 2):
        for asked in (needles, needles[0]):
            with pytest.raises(TypeError, match=f"needles holds {kind} and haystack holds {key_kind};"):
                wb.lower_bound(keys, asked, device=device)
    assert wb.lower_bound(HOURS, [], device=device).tolist() == []


@pytest.mark.parametrize(
    ("keys", "needles", "error", "message"),
    [
        (np.array([1], "m8[M]"), np.timedelta64(30, "D"), TypeError, "months and years vary in length"),
        (HOURS, [HOURS[0], NAIVE_HOURS[0]], TypeError, "needles holds both times with a zone and times without"),
        (HOURS, [HOURS[0], None], TypeError, "needles holds a NoneType among times"),
        ([1, 2], pd.NaT, TypeError, "needles holds NaT and haystack holds numbers"),
        ([np.datetime64(1, "ns"), np.datetime64("9999")], [], ValueError, r"haystack holds a datetime64\[Y\] that"),
        (HOURS - HOURS[0], datetime.timedelta.max, ValueError, r"timedelta64\[us\] cannot hold"),
        (NAIVE_HOURS, np.ma.array(NAIVE_HOURS, mask=[0, 1, 0, 0]), ValueError, "needles has 1 masked"),
    ],
)
def test_bad_times(device, keys, needles, error, message):
    with pytest.raises(error, match=message):
        wb.lower_bound(keys, needles, device=device)
