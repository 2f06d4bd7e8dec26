"""Attributes and `where=`, against conditions worked out in plain Python."""

import copy
import datetime as dt
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import warpbook as wb
from warpbook.index import layers, searching
from warpbook.index.attributes import key_sets, matching, table

MONDAY = dt.datetime(2024, 1, 1)
VALUES = {
    "tenant": ["acme", "Acme", "", "ünï\0code", "'; drop table --"],
    "stock": [0, 1, -7, 2**53 + 1, 2**63 - 1],
    "price": [0.0, 0.1, -2.5, 5e-324, 3.0, float("inf")],
    "new": [True, False],
    "day": [MONDAY, MONDAY + dt.timedelta(microseconds=1), dt.datetime(1, 1, 1), dt.datetime(9999, 12, 31)],
}
OTHERS = {"tenant": ["b"], "stock": [0.5, 2.0**53, 2**70, float("-inf")], "price": [-0.0, 3, 10**400], "new": []}
OPERATORS = {
    **{f"${name}": getattr(operator, name) for name in ("eq", "ne", "lt", "gt")},
    **{"$lte": operator.le, "$gte": operator.ge},
    **{"$in": lambda held, listed: held in listed, "$nin": lambda held, listed: held not in listed},
}
on_the_cpu = pytest.mark.parametrize("device", ["cpu"])


def holds(where, row):
    def part(key, value):
        if key in ("$and", "$or"):
            return (all if key == "$and" else any)(holds(each, row) for each in value)
        tests = value if isinstance(value, dict) else {"$eq": value}
        return row[key] is not None and all(OPERATORS[name](row[key], other) for name, other in tests.items())

    return where is None or all(part(*item) for item in where.items())


def random_where(random, depth=2):
    def pick(choices):
        return choices[random.integers(len(choices))]

    if depth and random.random() < 0.3:
        return {pick(["$and", "$or"]): [random_where(random, depth - 1) for _ in range(random.integers(1, 4))]}
    where = {}
    for name in {pick(list(VALUES)) for _ in range(random.integers(1, 3))}:
        values, test = VALUES[name] + OTHERS.get(name, []), pick([None, *OPERATORS])
        value = [pick(values) for _ in range(random.integers(4))] if test in ("$in", "$nin") else pick(values)
        where[name] = value if test is None else {test: value}
    return where


def random_columns(random, rows, names=VALUES):
    return {name: [[*VALUES[name], None][i] for i in random.integers(0, len(VALUES[name]) + 1, rows)] for name in names}


def rows_of(columns, ids, numbers):
    return [
        dict.fromkeys(VALUES) | {name: values[place] for name, values in columns.items()} | {"id": id, "number": number}
        for place, (id, number) in enumerate(zip(ids, numbers, strict=True))
    ]


def assert_answers(index, rows, stored, queries, random):
    """`rows` say what the index should hold, and `stored` what each vector becomes in it."""
    assert sorted(index.ids) == sorted(row["id"] for row in rows)
    wheres, allowed, denied, options = [None] * len(queries), [range(99)] * len(queries), [[]] * len(queries), {}
    for name, each, new in (
        ("where", wheres, lambda: random_where(random) if random.random() < 0.9 else None),
        ("allow", allowed, lambda: random.choice(30, 20)),
        ("deny", denied, lambda: random.choice(30, 5)),
    ):
        form = random.choice(["shared", "each"] + ["none"] * 2 * (name != "where"))
        if form != "none":
            each[:] = [new() for _ in queries] if form == "each" else [new()] * len(queries)
            options[name] = each[0] if form == "shared" else each if name == "where" else list(map(wb.IdSet, each))
    nearest, distinct = index.search(queries, 6, **options), index.search(queries, 6, distinct=True, **options)
    offsets, *within = index.range_search(queries, 12.0, **options)
    for i, query in enumerate(queries):
        kept = [row for row in rows if holds(wheres[i], row) and row["id"] in allowed[i] and row["id"] not in denied[i]]
        truth = sorted((np.square(stored[row["number"]] - query).sum(), row["id"]) for row in kept)
        best_of_each = sorted((distance, id) for id, distance in {id: d for d, id in reversed(truth)}.items())
        for (distances, ids), wanted in (
            ([part[i] for part in nearest], truth[:6]),
            ([part[i] for part in distinct], best_of_each[:6]),
            ([part[offsets[i] : offsets[i + 1]] for part in within], [pair for pair in truth if pair[0] < 12]),
        ):
            assert ids[ids != -1].tolist() == [id for _, id in wanted]
            assert_allclose(distances[ids != -1], [distance for distance, _ in wanted], rtol=1e-4)


STEPS = ["add", "add some", "upsert", "remove", "remove where", "set", "fail", "save", "pickle", "copy", "reset"]


@pytest.mark.parametrize("kind", ["flat", "int8", "pq", "refined-opq"])
@settings(max_examples=8)
@given(history=st.lists(st.sampled_from(STEPS), min_size=5, max_size=9), seed=st.integers(0, 999))
def test_attributes_follow_every_change(make, device, vectors, saved, history, seed):
    x, queries, random = vectors(400), vectors(3, seed=1), np.random.default_rng(seed)
    index, whole, unused = make(), make(), iter(range(400))
    stored = whole.reconstruct(whole.add(x)).astype(np.float64)

    def batch(names):
        numbers = [next(unused) for _ in range(random.integers(1, 30))]
        ids, columns = random.integers(0, 30, len(numbers)), random_columns(random, len(numbers), names)
        return x[numbers], ids, columns, rows_of(columns, ids.tolist(), numbers)

    rows = []
    for step in ["plain", "remove", "add", *history]:
        names = {"plain": [], "add": VALUES}.get(step, list(VALUES)[:: random.integers(1, 4)])
        (vectors, ids, columns, new), where = batch(names), random_where(random)
        match step:
            case "plain" | "add" | "add some":
                index.add(vectors, ids, attributes=columns)
                rows += new
            case "upsert":
                last = random.random() < 0.5
                index.upsert(vectors, ids, attributes=columns, repeated="last" if last else "all")
                rows = [row for row in rows if row["id"] not in ids]
                rows += {row["id"]: row for row in new}.values() if last else new
            case "remove" | "remove where":
                where, ids = (None, ids[:4]) if step == "remove" else (where, ids if len(ids) % 2 else None)
                left = [row for row in rows if not (holds(where, row) and (ids is None or row["id"] in ids))]
                assert index.remove(ids, where=where) == len(rows) - len(left)
                rows = left
            case "set":
                known = list({row["id"] for row in rows} & set(ids.tolist()))
                columns = random_columns(random, len(known), names)
                index.set_attributes(known, columns)
                for row in (row for row in rows if row["id"] in known):
                    row |= {name: values[known.index(row["id"])] for name, values in columns.items()}
            case "fail":
                with pytest.raises(ValueError, match="NaN"):
                    index.upsert(vectors * np.nan, ids, attributes=columns | {"other": 1}, repeated="all")
            case "save":
                before, index = index, wb.load_index(saved(index), device=device)
                assert index.nbytes <= before.nbytes and saved(index) == saved(before)
            case "pickle":
                index = layers.copy_to(pickle.loads(pickle.dumps(index)), device)
            case "copy":
                earlier, index = index, copy.deepcopy(index)
                earlier.remove(ids)
            case "reset":
                index.reset()
                rows = []
        if step == "add" or list(index.attributes([])):
            assert list(index.attributes([])) == list(VALUES)
            assert_answers(index, rows, stored, queries, random)
    held = sorted({row["id"] for row in rows})
    for id, vector, tenant in zip(held, index.reconstruct(held), index.attributes(held)["tenant"], strict=True):
        same = [row for row in rows if row["id"] == id and np.allclose(stored[row["number"]], vector, atol=1e-5)]
        assert tenant in [row["tenant"] for row in same]


@pytest.mark.parametrize("kind", ["flat", "float32"])
@pytest.mark.parametrize(("few_keys", "at_a_time"), [(1024, 99), (12, 99), (12, 3)])
def test_many_different_filters_in_one_batch(make, vectors, monkeypatch, few_keys, at_a_time):
    monkeypatch.setattr(matching, "FEW_KEYS", few_keys)
    monkeypatch.setattr(matching, "bytes_for_each", lambda _: key_sets.scratch_budget(None, None) // 2 // at_a_time)
    index, x, random = make(), vectors(150), np.random.default_rng(0)
    ids, columns = random.integers(0, 30, len(x)), random_columns(random, len(x))
    index.add(x, ids, attributes=columns)
    index.remove([3])
    rows = [row for row in rows_of(columns, ids.tolist(), range(len(x))) if row["id"] != 3]
    for seed in range(6):
        assert_answers(index, rows, x.astype(np.float64), vectors(12, seed + 1), random)


@pytest.mark.sanitize
@pytest.mark.parametrize("k", [5, 500])
@pytest.mark.parametrize("by_tenant", [False, True])
def test_queries_that_share_small_sets(device, vectors, monkeypatch, k, by_tenant):
    """From 1 to 19 queries to a set, of no rows to several hundred, with ids that repeat."""
    monkeypatch.setattr(searching, "FEWEST_STAGED", 1)
    x, index, random = vectors(1700), wb.IVFIndex(8, 16, device=device), np.random.default_rng(0)
    ids = random.integers(0, 1000, len(x))
    tenants, own = np.minimum(ids % 40, 30), np.repeat([30, 99, *range(9)], [19, 2, 1, 8, 9, 3, 1, 1, 1, 1, 1])
    index.train(x)
    index.add(x, ids, attributes={"tenant": tenants} if by_tenant else None)
    queries, own, sets = vectors(len(own), 1), random.permutation(own), {t: wb.IdSet(ids[tenants == t]) for t in own}
    options = {"where": [{"tenant": t} for t in own]} if by_tenant else {"allow": [sets[t] for t in own]}
    denied = random.integers(0, 1000, (len(own), 50))
    found = index.search(queries, k, 16, deny=list(map(wb.IdSet, denied)), **options)
    for query, tenant, deny, distances, found_ids in zip(queries, own, denied, *found, strict=True):
        rows = np.flatnonzero((tenants == tenant) & ~np.isin(ids, deny))
        costs = np.square(x[rows] - query.astype(np.float64)).sum(axis=1)
        np.testing.assert_allclose(distances[found_ids != -1], np.sort(costs)[:k], rtol=1e-5)
        assert set(found_ids) - {-1} == set(ids[rows[costs.argsort()[:k]]])


@pytest.mark.sanitize
@pytest.mark.parametrize(("k", "nprobe"), [(5, None), (5, 3), (300, None)])
def test_queries_with_their_own_ranges_get_what_they_would_alone(device, vectors, monkeypatch, k, nprobe):
    """Ranges of no rows to nearly all, so that some are listed, some swept and some probed. One is common."""
    monkeypatch.setattr(matching, "FEW_KEYS", 40)
    x, index, random = vectors(2100), wb.IVFIndex(8, 64, device=device), np.random.default_rng(0)
    days, tenants = random.permutation(len(x)), random.integers(0, 2, len(x))
    index.train(x)
    index.add(x, attributes={"day": days, "tenant": tenants})
    index.remove(np.arange(50))
    lengths = [0, 1, 30, 60, 90, 200, 500, 1500, 2000] * 4
    asked = [(int(random.integers(100)), length, i % 3 == 0) for i, length in enumerate(lengths)]
    asked += [(7, 900, False)] * key_sets.COMMON
    where = [{"day": {"$gte": low, "$lt": low + length}} | ({"tenant": 1} if own else {}) for low, length, own in asked]
    queries = vectors(len(asked), 1)
    distances, ids = index.search(queries, k, nprobe, where=where)
    for i, (low, length, own) in enumerate(asked):
        rows = np.flatnonzero((days >= low) & (days < low + length) & (tenants >= own) & (np.arange(len(x)) >= 50))
        found = ids[i][ids[i] != -1]
        assert np.isin(found, rows).all() and len(set(found)) == min(k, len(rows))
        if length <= 200:
            costs = np.square(x[rows] - queries[i].astype(np.float64)).sum(axis=1)
            assert_allclose(distances[i, : len(found)], np.sort(costs)[:k], rtol=1e-5)
        if i < 9 or i == len(asked) - 1:
            assert_array_equal(ids[i], index.search(queries[i : i + 1], k, nprobe, where=where[i])[1][0])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"storage": "int8", "refine": 2, "metric": "cosine"}])
def test_a_single_query_with_a_new_condition_repeats_only_launches(vectors, options):
    x, index = vectors(2100), wb.IVFIndex(8, 64, device="cuda", **options)
    index.train(x)
    index.add(x, -2 - np.arange(len(x)), attributes={"day": np.arange(len(x))})
    for nprobe in (None, 2):
        where = [{"day": {"$gte": 9 * i, "$lt": 9 * i + n}} if n else None for i, n in enumerate([1900, 50, 3, 0] * 4)]
        queries = vectors(len(where), 1)
        for query, own, *wanted in zip(queries, where, *index.search(queries, 5, nprobe, where=where), strict=True):
            assert_array_equal(np.vstack(index.search(query[None], 5, nprobe, where=own)), wanted)
        for own in where[:4]:
            with pytest.raises(ValueError, match="row 0 of queries"):
                index.search(queries[:1] * np.nan, 5, nprobe, where=own)
        index.set_attributes([-2], {"day": 5000 + (nprobe or 0)})
        assert index.search(queries[:1], 5, nprobe, where={"day": {"$gt": 4000}})[1].tolist() == [[-2, -1, -1, -1, -1]]


def line(device="cpu", **attributes):
    """Row i lies at i, and has the id i."""
    index, rows = wb.FlatIndex(1, device=device), len(next(iter(attributes.values())))
    index.add(np.arange(rows)[:, None], attributes=attributes)
    return index


def found(index, where):
    ids = index.search([[-1]], 99, where=where)[1][0]
    return ids[ids != -1].tolist()


def polars(columns):
    return pytest.importorskip("polars").DataFrame(columns)


def categories(columns):
    return pd.DataFrame(columns).astype({"tenant": "category", "stock": "category"}).set_axis([5, 3, 1])


@pytest.mark.parametrize(
    "as_table", [dict, pd.DataFrame, lambda given: pd.DataFrame(given).convert_dtypes(), categories, pa.table, polars]
)
def test_every_librarys_tables_give_the_same(as_table):
    columns = {"tenant": ["a", None, "b"], "stock": [1, None, 3], "price": [0.5, None, 2.0], "new": [True, None, False]}
    index = wb.FlatIndex(1, device="cpu")
    index.add([[0], [1], [2]], attributes=as_table(columns | {"day": [MONDAY, None, dt.datetime(2024, 1, 2)]}))
    for where in ({"tenant": "b"}, {"stock": 3}, {"price": {"$gt": 1}}, {"new": False}, {"day": {"$ne": MONDAY}}):
        assert found(index, where) == [2]
    assert pd.DataFrame(index.attributes([1])).isna().all(axis=None)


def test_arrays_of_every_type():
    index = line(
        small=np.int8([-1, 2]),
        swapped=np.array([1, 2], ">i4"),
        column=np.uint64([[1], [2]]),
        masked=np.ma.masked_array([1, 2], [True, False]),
        half=np.float16([0.5, 2]),
        single=np.float32([0.2, 0.1]),
        text=np.array(["a\0b", "a"]),
        month=np.array(["2023-12", "2024-01"], "datetime64[M]"),
        date=[None, MONDAY.date()],
        chunks=pa.chunked_array([[1], [2]]),
        everyone="acme",
    )
    values = dict.fromkeys(["small", "swapped", "column", "masked", "half", "chunks"], 2)
    for name, value in (values | {"single": 0.1, "text": "a", "month": MONDAY, "date": MONDAY.date()}).items():
        assert found(index, {name: value}) == [1], name
    assert found(index, {"everyone": np.str_("acme"), "small": {"$in": np.arange(-1, 3)}}) == [0, 1]
    assert_array_equal(index.attributes([1, 0])["single"], np.float32([0.1, 0.2]), strict=True)
    assert index.attributes([0, 1])["masked"].tolist() == [None, 2]


def test_times_keep_every_digit_and_their_zone():
    start = np.datetime64("2024-01-01", "ns")
    index = line(at=np.array([start]), zoned=pd.Series([MONDAY]).dt.tz_localize("Etc/GMT-2"))
    index.add([[1]], attributes={"at": start + 1})
    for monday in (MONDAY, MONDAY.date(), start, np.datetime64("2024"), pd.Timestamp(MONDAY), "2024-01-01"):
        assert found(index, {"at": {"$gt": monday}}) == [1]
    assert found(index, {"at": pd.Timestamp(start + 1)}) == [1]
    assert found(index, {"at": {"$lt": pd.Timestamp("9999-01-01"), "$gt": dt.date(1, 1, 1)}}) == [0, 1]
    for same in (
        dt.datetime(2023, 12, 31, 22, tzinfo=dt.UTC),
        pd.Timestamp(MONDAY, tz="Etc/GMT-2"),
        "2023-12-31T22:00Z",
    ):
        assert found(index, {"zoned": same}) == [0]
    with pytest.raises(TypeError, match="with a time zone, with one of the times without"):
        found(index, {"zoned": MONDAY})
    with pytest.raises(ValueError, match="no type holds"):
        index.add([[2]], attributes={"at": dt.date(9999, 1, 1)})


def test_a_list_of_times_of_several_types_keeps_each():
    fine, noon = pd.Timestamp("2024-01-01T00:00:00.000000001"), MONDAY.replace(hour=12)
    index = line(at=[MONDAY.date(), noon, fine, pd.NaT, np.datetime64("2023"), pd.NA, np.nan], same=fine)
    for value, row in ((MONDAY, 0), (noon, 1), (fine, 2), (fine.isoformat(), 2), (dt.date(2023, 1, 1), 4)):
        assert found(index, {"at": value, "same": fine}) == [row]


def test_a_column_widens_only_where_no_value_changes():
    index = line(price=[1, 2], big=[2**53 + 1, 0], later=[np.nan, np.nan])
    assert found(index, {"later": "any"}) == found(index, {"later": {"$ne": 1}}) == []
    index.add([[2]], attributes={"price": 2.5, "big": [4.0], "later": "now"})
    assert found(index, {"price": {"$gte": 2}}) == [1, 2]
    assert found(index, {"later": "now", "big": 4}) == [2]
    assert index.attributes([0])["big"].tolist() == [2**53 + 1]
    with pytest.raises(ValueError, match="no type holds"):
        index.add([[3]], attributes={"big": 0.5})


@pytest.mark.parametrize("later", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("first", [np.float16, np.float32, np.float64])
def test_a_fraction_is_found_by_its_digits_in_floats_of_any_width(first, later, saved):
    index = line(price=first([0.1, 65504]))
    assert found(index, {"price": 0.1}) == found(index, {"price": first(0.1)}) == [0]
    assert_array_equal(index.attributes([0])["price"], first([0.1]), strict=True)
    for more in (later([0.1]), [9.99], [1_700_000_000.5]):
        index.add([[len(index)]], attributes={"price": more})
        index = wb.load_index(saved(index), device="cpu")
        for tenth in (0.1, first(0.1), later(0.1), {"$lte": 0.1, "$gte": 0.1}):
            assert found(index, {"price": tenth}) == [0, 2]
    assert found(index, {"price": {"$in": [first(65504), 9.99, 1_700_000_000.5]}}) == [1, 3, 4]


def nested(depth):
    return {"$and": [nested(depth - 1)]} if depth else {"stock": 1}


def endless():
    where = {}
    where["$or"] = [where, where]
    return where


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ({"tennant": "a"}, ValueError, "names 'tennant'.*it has 'tenant', 'stock'"),
        ({"$or": [{"stock": {"$gte": 0}}, {"typo": 1}]}, ValueError, "names 'typo'"),
        ({"tenant": "nobody", "typo": 1}, ValueError, "names 'typo'"),
        ({"stock": {"$like": 1}}, ValueError, r"operator '\$like'"),
        ({"$not": {"stock": 1}}, ValueError, r"key '\$not'"),
        ({1: 1}, ValueError, "key 1"),
        ({"tenant": 1}, TypeError, "holds strings, with 1"),
        ({"stock": "1"}, TypeError, "holds numbers, with '1'"),
        ({"stock": True}, TypeError, "holds numbers, with True"),
        ({"stock": {"$nin": [1, "x"]}}, TypeError, "holds numbers"),
        ({"day": "monday"}, TypeError, "holds times"),
        ({"day": {"$gt": 0}}, TypeError, "holds times"),
        ({"tenant": None}, TypeError, "with None"),
        ({"tenant": ["a"]}, TypeError, "a value must be"),
        ({"tenant": {"$nin": pd.DataFrame({"t": ["a"]})}}, TypeError, "must have a list"),
        ({"day": {"$lt": np.datetime64("300000-01-01")}}, ValueError, "too remote"),
        ({"tenant": {"$in": "ab"}}, TypeError, "must have a list"),
        ({"stock": {"$ne": float("nan")}}, ValueError, "a missing value"),
        ({"day": {"$ne": pd.NaT}}, ValueError, "a missing value"),
        ({}, ValueError, "empty condition"),
        ({"tenant": {}}, ValueError, "empty condition on 'tenant'"),
        ({"$and": []}, ValueError, "at least one"),
        ({"$or": [None]}, TypeError, "must be a dict"),
        ("stock > 0", TypeError, "must be a dict"),
        (False, TypeError, "must be a dict"),
        (nested(32), ValueError, "more than 32"),
        (endless(), ValueError, "more than 32"),
        ({"$or": [{"stock": 1}] * 10_001}, ValueError, "10,000 comparisons"),
        ({"stock": {"$in": range(10**12)}}, ValueError, "1,000,000 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_condition_is_an_error(where, error, message):
    index = line(tenant=["a", "b"], stock=[1, 2], day=[MONDAY] * 2)
    assert found(index, nested(31)) == [0]
    for call in (
        lambda: index.search([[0]], 1, where=where),
        lambda: index.search([[0], [1]], 1, where=[{"stock": 1}, where]),
        lambda: index.range_search([[0]], 1, where=where),
        lambda: index.remove(where=where),
    ):
        with pytest.raises(error, match=message):
            call()
    assert len(index) == 2


@on_the_cpu
def test_a_condition_needs_attributes_and_one_for_each_query(make, vectors):
    index, x = make(), vectors(2)
    for call in (index.remove, lambda where: index.search(x, 1, where=where)):
        with pytest.raises(ValueError, match="has no attributes"):
            call(where={"a": 1})
    index.add(x[:0], attributes={"a": np.int64([])})
    assert (index.search(x, 1, where={"a": 1})[1] == -1).all()
    with pytest.raises(ValueError, match="where has 1 conditions; it must have 2"):
        index.search(x, 1, where=[{"a": 1}])
    with pytest.raises(TypeError, match="needs ids, where or both"):
        index.remove(where=None)


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({"stock": [1]}, ValueError, "has 1 values; it must have 2"),
        ({"stock": ["a", "b"]}, TypeError, "is given strings; it holds numbers"),
        ({"stock": [True, False]}, TypeError, "is given booleans"),
        ({"other": [1, "a"]}, TypeError, "all of one kind"),
        ({"other": [1.5, True]}, TypeError, "booleans and numbers"),
        ({"other": [MONDAY, 5]}, TypeError, "numbers and times"),
        ({"other": pd.Series([2**53 + 2, None])}, ValueError, "pandas rounded"),
        ({"other": [2**64, 1]}, TypeError, "in int64"),
        ({"other": np.uint64([2**63, 1])}, TypeError, "in int64"),
        ({"other": [-(2**63), 1]}, ValueError, "marks a missing value"),
        ({"other": [[1], [2]]}, TypeError, "holds list"),
        ({"other": np.ones((2, 2))}, TypeError, "must be a row"),
        ({"other": {"a", "b"}}, TypeError, "is a set"),
        ({"other": [MONDAY, MONDAY.replace(tzinfo=dt.UTC)]}, TypeError, "with a time zone and times without"),
        ({"$and": [1, 2]}, ValueError, "does not start with"),
        (pd.DataFrame([[1, 2]] * 2, columns=["a", "a"]), ValueError, "2 columns named 'a'"),
        ([{"stock": 1}] * 2, TypeError, "must be a dict of arrays"),
    ],
)
def test_bad_attributes_change_nothing(attributes, error, message, saved):
    index = line(stock=[1, 2])
    before = saved(index)
    for call in (index.add, index.upsert, lambda x, ids, attributes: index.set_attributes(ids, attributes)):
        with pytest.raises(error, match=message):
            call([[0], [1]], [0, 1], attributes=attributes)
    assert saved(index) == before


def test_setting_attributes_needs_known_ids_and_one_value_for_each():
    index = line(stock=[1, 2])
    for call in (index.attributes, lambda ids: index.set_attributes(ids, {"stock": 9})):
        with pytest.raises(IndexError, match="ids holds -1, which is unknown"):
            call([0, -1])
    with pytest.raises(ValueError, match="1 more than once, with different values of 'stock'"):
        index.set_attributes([1, 1], {"stock": [5, 6]})
    assert layers.set_known_attributes(index, np.int64([7, 1, 1]), {"stock": [4, 5, 5]}).tolist() == [False, True, True]
    assert index.attributes([0, 1])["stock"].tolist() == [1, 5]


def test_faiss_finds_the_callers_ids_in_a_file_without_removed_strings(make, vectors, saved, faiss):
    index, x = make(), vectors(50)
    index.add(x, np.arange(50) * -3, attributes={"tenant": ["stays", "has left"] * 25})
    index.remove(where={"tenant": "has left"})
    assert b"has left" not in saved(index)
    theirs = faiss.deserialize_index(np.frombuffer(saved(index), np.uint8))
    assert_array_equal(theirs.search(x[:9], 1)[1], index.search(x[:9], 1)[1])


@pytest.mark.parametrize("kind", ["flat", "int8"])
def test_no_search_crosses_tenants_while_rows_change_hands(make, vectors, monkeypatch):
    """Even ids always belong to one tenant and odd ids to the other, while their keys are freed and used again."""
    monkeypatch.setattr(table, "SPARE_WORDS", 0)
    monkeypatch.setattr(matching, "FEW_KEYS", 20)  # so a tenant's keys are listed at first, and later marked
    index, random = make(), np.random.default_rng(0)

    def replace_some(turn):
        ids = random.choice(60, 10, replace=False)
        notes = [f"note {turn} {id}" for id in ids]
        index.upsert(vectors(10, turn), ids, attributes={"odd": ids % 2 == 1, "note": notes})
        assert index.attributes(ids)["note"].tolist() == notes

    def read(*odds):
        while not writer.done():
            found = index.search(vectors(len(odds)), 60, where=[{"odd": odd} for odd in odds])[1]
            assert all((ids[ids != -1] % 2 == odd).all() for ids, odd in zip(found, odds, strict=True))

    replace_some(0)
    with ThreadPoolExecutor(4) as pool:
        writer = pool.submit(lambda: [replace_some(turn) for turn in range(60)])
        list(pool.map(lambda odds: read(*odds), [[True], [False], [False, True]]))
    writer.result()
    held = index._state.table
    assert len(held.ids) < 80 and len(held.columns["note"].words.by_code) < 180


@pytest.mark.parametrize("kind", ["float32", "pq"])
def test_tuning_and_merging_with_attributes(make, vectors):
    (plain, index, other), x, ids = (make() for _ in range(3)), vectors(300), np.arange(300)[::-1] * 7
    plain.add(x, ids)
    index.add(x, ids, attributes={"tenant": "a"})
    assert index.tune(0.5, x=x, ids=ids) == plain.tune(0.5, x=x, ids=ids)
    other.add(x[:2], [1, 2], attributes={"stock": [5, 6], "tenant": ["b", "a"]})
    branch = layers.branch(index)
    with layers.contents_of(other) as contents:
        layers.add_contents(branch, contents)
    assert (len(index), len(branch)) == (300, 302)
    assert branch.search(x[:1], 2, where={"tenant": "a", "stock": {"$gt": 0}})[1].tolist() == [[2, -1]]


def test_distinct_looks_past_an_id_with_many_rows(make, vectors):
    index, x = make(), vectors(300)
    ids = np.where(np.arange(300) < 290, 7, np.arange(300))
    index.add(x, ids)
    distances, found = index.search(x[:5], 12, distinct=True)
    every = index.search(x[:5], 300)
    for query in range(5):
        firsts = np.sort(np.unique(every[1][query], return_index=True)[1])
        assert found[query].tolist() == [*every[1][query, firsts], -1]
        assert_array_equal(distances[query, :11], every[0][query, firsts])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["flat", "int8"])
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_gpu_arrays_in_and_out(make, vectors, library):
    module = pytest.importorskip(library)
    there = module.asarray if library == "cupy" else lambda array: module.as_tensor(array, device="cuda")
    index, x, ids = make(), vectors(60), np.arange(60) // 3
    index.add(there(x), there(ids), attributes={"stock": there(np.arange(60) % 4)})
    index.set_attributes(there(ids[:1]), {"stock": there(ids[-1:])})
    assert index.attributes(there(ids[:1]))["stock"].tolist() == [19]
    where = [{"stock": 1}, {"stock": {"$gt": 1}}]
    for call in (
        lambda queries: index.search(queries, 9, where=where, distinct=True),
        lambda queries: index.submit(queries, 9, where=where[0]).result(),
        lambda queries: index.range_search(queries, 12.0, where=where),
    ):
        for ours, wanted in zip(call(there(x[:2])), call(x[:2]), strict=True):
            assert type(ours) is type(there(x)) and ours.tolist() == wanted.tolist()
