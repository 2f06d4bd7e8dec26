"""`allow=`, `deny=`, `range_search` and `knn_graph` against the oracle's whole distance matrix."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import warpbook as wb
from warpbook.datasets import blobs
from warpbook.ops.knn import chunks, gpu_filters
from warpbook.search import ranges

METRICS = ["l2", "inner_product", "cosine"]
QUERIES, DATABASE = blobs(20, 16, seed=1), blobs(1000, 16)[np.arange(1500) % 1000]
QUERIES[4] = DATABASE[77] = 0
LARGEST = np.finfo(np.float32).max
EVERYTHING = np.ones((20, 1500), bool)


def ranked(distances, permitted, metric):
    """Each query's permitted rows, nearest first."""
    order = np.argsort(distances if metric == "l2" else -distances, axis=1, kind="stable")
    return [rows[allowed[rows]] for rows, allowed in zip(order, permitted, strict=True)]


def nearest(distances, permitted, k, metric):
    values = np.full((len(distances), k), LARGEST if metric == "l2" else -LARGEST)
    ids = np.full(values.shape, -1)
    for query, rows in enumerate(ranked(distances, permitted, metric)):
        values[query, : len(rows)], ids[query, : len(rows)] = distances[query, rows[:k]], rows[:k]
    return values, ids


def within(distances, permitted, radius, metric):
    wide = distances.astype(np.float64)
    lists = ranked(distances, permitted & (wide < radius if metric == "l2" else wide > radius), metric)
    values = np.concatenate([row[rows] for row, rows in zip(distances, lists, strict=True)])
    return np.cumsum([0, *map(len, lists)]), values, np.concatenate(lists)


def sets(masks):
    return [wb.IdSet(np.flatnonzero(mask)) for mask in masks]


def filters(kind, rng):
    """The arguments, and for each query the rows that they permit."""
    half, few = rng.random(1500) < 0.5, rng.random(1500) < 0.004
    each = rng.random((20, 1500)) < rng.choice([0, 0.002, 0.05, 0.5], (20, 1))
    teams = rng.random((3, 1500)) < 0.6
    options, permitted = {
        "mask": ({"allow": half}, half),
        "few ids": ({"allow": [*np.flatnonzero(few), 10**12, -5]}, few),
        "nothing": ({"allow": []}, False),
        "both": ({"allow": wb.IdSet(np.flatnonzero(half)), "deny": few | teams[0]}, half & ~few & ~teams[0]),
        "own allow": ({"allow": sets(each), "deny": np.flatnonzero(half)}, each & ~half),
        "own deny": ({"allow": half, "deny": sets(each)}, half & ~each),
        "own both": ({"allow": sets(each), "deny": sets(each[::-1])}, each & ~each[::-1]),
        "teams": ({"allow": (sets(teams) * 7)[:20]}, teams[np.arange(20) % 3]),
    }[kind]
    return options, EVERYTHING & permitted


KINDS = ["mask", "few ids", "nothing", "both", "own allow", "own deny", "own both", "teams"]


@pytest.mark.parametrize(("kind", "metric"), list(zip(KINDS, METRICS * 3, strict=False)))
@pytest.mark.parametrize("source", ["in place", "streamed", "index"])
def test_filters(device, scanning, place, same, distance_matrix, monkeypatch, rng, kind, metric, source):
    monkeypatch.setattr(gpu_filters, "OWN_SEARCH_PAIRS", 4000)
    (options, permitted), distances = filters(kind, rng), distance_matrix(QUERIES, DATABASE, metric)
    radius = float(np.quantile(distances, 0.05 if metric == "l2" else 0.95))
    if source == "index":
        index = wb.FlatIndex(16, metric=metric, device=device)
        index.add(DATABASE[:1200])
        index.add(DATABASE[1200:])
        options = {name: np.flatnonzero(x) if np.asarray(x).dtype == bool else x for name, x in options.items()}
        found = index.search(place(QUERIES), 9, **options), index.range_search(QUERIES, radius, **options)
    else:
        options |= {"metric": metric, "device": device, "max_memory": 600_000 if source == "streamed" else None}
        inputs = (QUERIES, DATABASE) if source == "streamed" else (place(QUERIES), place(DATABASE))
        found = wb.knn(*inputs, 9, **options), wb.range_search(*inputs, radius, **options)
    same(found[0], nearest(distances, permitted, 9, metric))
    same(found[1], within(distances, permitted, radius, metric))


@pytest.mark.sanitize
@pytest.mark.parametrize("repacks", [False, True])
def test_an_index_under_filters_on_its_own_ids(device, crowding, same, distance_matrix, monkeypatch, rng, repacks):
    monkeypatch.setattr(chunks, "_repacks", lambda *_: repacks)
    rows, ids = np.where(rng.random((1500, 1)) < 0.5, QUERIES[0], DATABASE), rng.permutation(1500) * -(2**50) - 2
    queries, index = QUERIES[0] + QUERIES / 10, wb.FlatIndex(16, device=device)
    index.add(rows, ids)
    index.remove(ids[:100])
    distances, live, each = distance_matrix(queries, rows, "l2"), np.arange(1500) >= 100, rng.random((20, 1500)) < 0.02
    own = [wb.IdSet(ids[mask]) for mask in each]
    for options, permitted in [
        ({"deny": ids[::3]}, np.arange(1500) % 3 > 0),
        ({"allow": own}, each),
        ({"deny": own}, ~each),
    ]:
        values, numbers = nearest(distances, EVERYTHING & live & permitted, 9, "l2")
        same(index.search(queries, 9, **options), (values, np.where(numbers < 0, -1, ids[numbers])))
    assert len(index.range_search(queries, 1.0)[2]) == (live & (distances < 1)).sum()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"allow": [1.5]}, TypeError, "allow holds float64"),
        ({"deny": [[1]]}, ValueError, r"deny has shape \(1, 1\)"),
        ({"deny": [3, -1]}, ValueError, "deny holds -1"),
        ({"allow": np.uint64([2**64 - 1])}, ValueError, "allow holds -1"),
        ({"allow": np.ones(7, bool)}, ValueError, r"allow is a mask of shape \(7,\); it must be \(1500,\)"),
        ({"allow": [wb.IdSet([1])]}, ValueError, "allow has 1 IdSets; it must have 20"),
        ({"deny": [wb.IdSet([1]), [2]]}, TypeError, "deny holds both IdSets and a list"),
    ],
)
def test_bad_filters(device, options, error, message):
    with pytest.raises(error, match=message):
        wb.knn(QUERIES, DATABASE, 1, device=device, **options)


@given(st.lists(st.integers(-(2**63), 2**64 - 2).filter(lambda id: id != -1), max_size=9))
def test_an_id_set_holds_its_ids_as_int64(ids):
    id_set = pickle.loads(pickle.dumps(wb.IdSet(ids)))
    expected = sorted({(id + 2**63) % 2**64 - 2**63 for id in ids})
    assert id_set.ids.tolist() == expected and len(id_set) == len(expected)
    assert all(id in id_set for id in ids) and -1 not in id_set and (12345 in id_set) == (12345 in ids)


def test_an_id_set_keeps_no_tie_to_its_input(place):
    ids = place(np.array([5, 2]))
    id_set = wb.IdSet(ids)
    ids[:] = 0
    assert id_set.ids.tolist() == [2, 5] and not id_set.ids.flags.writeable


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("queries", [1, 20])
def test_ranges_of_every_size(device, crowding, place, same, distance_matrix, metric, queries):
    distances = distance_matrix(QUERIES[:queries], DATABASE, metric)
    attained = float(np.sort(distances[0])[30 if metric == "l2" else -30])
    for radius in (attained, np.nextafter(attained, np.inf), np.nextafter(attained, -np.inf), 0, np.inf, -np.inf):
        found = wb.range_search(place(QUERIES[:queries]), place(DATABASE), radius, metric, device=device)
        same(found, within(distances, EVERYTHING[:queries], radius, metric))


@pytest.mark.parametrize("allow", [None, [wb.IdSet([0, 1, 2, 3])]])
def test_a_range_tells_subnormal_scores_from_zero(device, allow):
    rows = np.float32([[0], [2.0**-140], [-(2.0**-140)], [2.0**-130]])
    _, scores, ids = wb.range_search(np.float32([[1]]), rows, 0, "inner_product", allow=allow, device=device)
    assert ids.tolist() == [3, 1] and scores.tolist() == [2.0**-130, 2.0**-140]


def test_empty_ranges(device, same):
    for queries, rows in ((0, 1500), (20, 0)):
        found = wb.range_search(QUERIES[:queries], DATABASE[:rows], 9, device=device)
        same(found, (np.zeros(queries + 1, np.int64), np.empty(0, np.float32), np.empty(0, np.int64)))


def test_too_many_results_are_counted(device, scanning, distance_matrix, monkeypatch):
    count = int((distance_matrix(QUERIES, DATABASE, "l2") < 30).sum())
    assert len(wb.range_search(QUERIES, DATABASE, 30, max_results=count, device=device)[2]) == count
    with pytest.raises(ValueError, match=f"{count:,} results, but max_results is 5"):
        wb.range_search(QUERIES, DATABASE, 30, max_results=5, max_memory=100_000, device=device)
    monkeypatch.setattr(ranges, "BYTES_PER_RESULT", 10**12)
    with pytest.raises(MemoryError, match=f"{count:,} results"):
        wb.range_search(QUERIES, DATABASE, 30, device=device)


@pytest.mark.parametrize(("radius", "error"), [(np.nan, ValueError), ("1", TypeError), ([1, 2], TypeError)])
def test_bad_radius(radius, error):
    with pytest.raises(error, match="radius is"):
        wb.range_search(QUERIES, DATABASE, radius)


@pytest.mark.parametrize("metric", METRICS)
def test_a_range_names_the_row_that_is_not_finite(device, scanning, metric):
    queries, database = QUERIES.copy(), DATABASE.copy()
    queries[7, 0] = database[1234, 3] = np.nan
    for inputs, row in [((queries, DATABASE), "7 of queries"), ((QUERIES, database), "1234 of database")]:
        with pytest.raises(ValueError, match=f"row {row}"):
            wb.range_search(*inputs, 0.5, metric, device=device)


@pytest.mark.parametrize(("metric", "budget"), list(zip(METRICS, [None, 900_000, None], strict=True)))
def test_a_row_is_never_its_own_neighbour(device, scanning, place, same, distance_matrix, metric, budget):
    x = DATABASE[np.arange(260) % 100 * (np.arange(260) < 250)]
    expected = nearest(distance_matrix(x, x, metric), ~np.eye(260, dtype=bool), 4, metric)
    same(wb.knn_graph(x if budget else place(x), 4, metric, max_memory=budget, device=device), expected)


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_small_graph_is_padded(device, same, distance_matrix, rows):
    x = DATABASE[:rows]
    same(wb.knn_graph(x, 4, device=device), nearest(distance_matrix(x, x, "l2"), ~np.eye(rows, dtype=bool), 4, "l2"))


@pytest.mark.parametrize("name", ["allow", "deny"])
@pytest.mark.parametrize("convert", [np.uint8, np.int8, np.int64, lambda mask: mask.astype(int).tolist()])
def test_a_mask_of_integers_is_refused(device, name, convert):
    x = np.arange(80, dtype=np.float32).reshape(40, 2)
    flat, ivf = wb.FlatIndex(2, device=device), wb.IVFIndex(2, 1, device=device)
    ivf.train(x)
    flat.add(x), ivf.add(x)
    calls = [flat.search, flat.range_search, ivf.search, ivf.range_search]
    calls += [lambda q, k, f=f, **given: f(q, x, k, device=device, **given) for f in (wb.knn, wb.range_search)]
    for call in calls:
        for mask in (np.arange(40) % 3 == 0, np.zeros(40, bool), np.ones(16, bool)):
            with pytest.raises(ValueError, match=f"{name} holds a 0 or 1 for each row"):
                call(x[:1], 3, **{name: convert(mask)})


def test_the_ids_0_and_1_are_not_taken_for_a_mask(device):
    x = np.float32([[0], [1], [2], [3]])
    for deny in ([0, 1], [1, 0, 1], {0, 1}, np.uint8([0, 1]), wb.IdSet([0, 1, 1, 0])):
        assert wb.knn(x[:1], x, 1, deny=deny, device=device)[1].tolist() == [[2]]
    assert wb.knn(x[:1], x[:2], 1, allow=[0, 1], device=device)[1].tolist() == [[0]]


def test_a_long_deny_list_for_one_query_stays_within_max_memory(device, rng, oracle):
    x, query = rng.standard_normal((168_336, 9), np.float32), rng.standard_normal((1, 9), np.float32)
    allow, deny = rng.choice(len(x), 181, replace=False), rng.choice(len(x), 101_002, replace=False)
    index, left = wb.FlatIndex(9, device=device), np.setdiff1d(allow, deny)
    index.add(x)
    ids = index.search(query, 10, allow=allow, deny=[wb.IdSet(deny)], max_memory=40_000_000)[1]
    np.testing.assert_array_equal(ids, left[oracle(query, x[left], 10)[1]])
