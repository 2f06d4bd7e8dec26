"""`knn` equals a plain float64 search to the bit, whatever the shapes, types and data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import warpbook as wb
from warpbook.datasets import blobs
from warpbook.ops.knn import plan

METRICS = ["l2", "inner_product", "cosine"]


@pytest.mark.parametrize(
    ("rows", "query", "k", "ids", "distances"),
    [
        ([[8194, 0.5], [8195, 0.5], [8196, 0.5]], [8194, 0.5], 3, [0, 1, 2], [0, 1, 4]),
        ([[2**20 + 9], [2**20 + 2], [2**20 + 1]], [2**20], 3, [2, 1, 0], [1, 4, 81]),
        ([[100003, 1e5], [100001, 1e5], [1e5, 1e5]], [1e5, 1e5], 3, [2, 1, 0], [0, 1, 9]),
        ([[1], [4]], [0], 4, [0, 1, -1, -1], [1, 16, 3.4028235e38, 3.4028235e38]),
        (np.arange(2500)[:, None], [0], 2049, range(2049), np.arange(2049) ** 2),
    ],
)
def test_cases_that_break_other_libraries(device, same, rows, query, k, ids, distances):
    found = wb.knn(np.float32([query]), np.float32(rows), k, device=device)
    same(found, (np.float32([distances]), np.int64([ids])))


def test_ties_are_of_the_rounded_distance(device, same):
    rows = np.float32([[1, 2**-13], [1, 0], [1, 2**-14]])
    same(wb.knn(np.zeros((1, 2), np.float32), rows, 2, device=device), (np.float32([[1, 1]]), np.int64([[0, 1]])))


@pytest.mark.parametrize(("queries", "rows", "dim"), [(1, 1, 1), (1, 9000, 33), (15, 127, 31), (17, 129, 65)])
def test_ragged_sizes_measured_directly(device, check, queries, rows, dim):
    for k in (1, 65, rows):
        check(device, blobs(queries, dim, seed=1), blobs(rows, dim), min(k, rows))


@pytest.mark.sanitize
@pytest.mark.parametrize(("queries", "rows", "dim", "k"), [(17, 1025, 68, 3), (257, 1151, 68, 1), (129, 1100, 388, 9)])
def test_ragged_sizes_on_tensor_cores(path, scanning, check, queries, rows, dim, k):
    check(path, blobs(queries, dim, seed=1), blobs(rows, dim), k)


@pytest.mark.parametrize(
    ("queries", "rows", "dim", "k"), [(1100, 2000, 4, 5), (20, 9000, 8, 2049), (130, 5000, 256, 200)]
)
def test_many_queries_and_large_k(device, scanning, check, queries, rows, dim, k):
    check(device, blobs(queries, dim, seed=1), blobs(rows, dim), k)


def test_k_beyond_shared_memory(device, check):
    check(device, blobs(1, 3, seed=1), blobs(20_000, 3), 15_000)


@pytest.mark.parametrize(
    ("query_type", "row_type", "orders", "dim", "metric"),
    [
        ("float16", "float16", "FC", 100, "inner_product"),
        ("float64", "float64", "CF", 67, "l2"),
        ("float64", "float64", "CC", 68, "cosine"),
        ("int8", "uint8", "FF", 5, "cosine"),
        ("float32", "int8", "CC", 97, "l2"),
    ],
)
def test_types_and_layouts(device, scanning, check, query_type, row_type, orders, dim, metric):
    def vectors(count, dtype, order):
        values = 10 * blobs(count, dim, seed=count).astype(np.float64) / 0.7
        return np.array(abs(values) if dtype == "uint8" else values, dtype, order=order)

    queries, database = vectors(20, query_type, orders[0]), vectors(1500, row_type, orders[1])
    queries[3] = database[700] = 0
    check(device, queries, database, 7, metric)
    check(device, queries[:1], database, 7, metric)


def hard_data(kind, rng, count=6000, dim=16):
    queries, rows = blobs(24, dim, seed=1), blobs(count, dim)
    match kind:
        case "far from the origin":
            return queries + 1e5, rows + 1e5
        case "tiny" | "huge" | "underflowing":
            scale = {"tiny": 1e-15, "huge": 1e15, "underflowing": 1e-23}[kind]
            return queries * scale, rows * scale
        case "duplicates":
            return rows[:24], rows[rng.integers(0, 50, count)]
        case "all equal":
            return queries, rows[[0] * count]
        case "outliers":
            queries[5], rows[count // 64] = 1e9, -1e15
        case "tight clusters":
            return rows[0] * 1e3 + queries * 1e-2, rows[(np.arange(count) % 9 == 0) * 1] * 1e3 + rows * 1e-2
        case "ever closer":
            return queries, rows * np.linspace(50, 1, count, dtype=np.float32)[:, None]
        case "mixed lengths":
            return queries, rows * np.exp(4 * rng.standard_normal((count, 1), np.float32))
        case "nearest rows sampled first":
            first = 33 * np.arange(19) * plan.golden_step(count) % count
            rows[first] = queries[0] + 1e-2 * rows[first]
    return queries, rows


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    "kind",
    ["far from the origin", "tiny", "huge", "underflowing", "duplicates", "all equal", "outliers", "tight clusters",
     "ever closer", "mixed lengths", "nearest rows sampled first"],
)  # fmt: skip
def test_hard_data(device, scanning, check, rng, kind, metric):
    check(device, *hard_data(kind, rng), 20, metric)


def test_rounding_errors_that_all_point_one_way(device, scanning, check, rng):
    """Every value lies just short of half-way between two float16 values, on the side that hides near rows."""
    rows = (1 + 2.0**-10 * (rng.integers(0, 3, (3000, 128)) + 0.499)) * rng.choice([-1, 1], (3000, 1))
    rows[0] = 1
    for metric in METRICS:
        check(device, np.float32(rows[1:21]), np.float32(rows), 10, metric)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_cosine_of_extreme_float64(device, oracle, rng, scale):
    queries, database = rng.normal(size=(1, 68)), rng.normal(size=(50, 68))
    distances, ids = wb.knn(queries * scale, database * scale, 5, metric="cosine", device=device)
    expected_distances, expected_ids = oracle(queries, database, 5, "cosine")
    np.testing.assert_array_equal(ids, expected_ids)
    np.testing.assert_allclose(distances, expected_distances, rtol=1e-13)


@given(st.data())
def test_any_small_values(device, check, data):
    values = st.sampled_from([0, 1, -1, 2**-140, 2**24]) | st.floats(-(2.0**50), 2.0**50, width=32)
    queries = data.draw(arrays(np.float32, (1, 4), elements=values))
    database = data.draw(arrays(np.float32, (data.draw(st.integers(1, 40)), 4), elements=values))
    check(device, queries, database, data.draw(st.integers(1, len(database))), data.draw(st.sampled_from(METRICS)))


def test_sift_has_its_published_neighbours(device, scanning, sift):
    distances, _ = wb.knn(np.float32(sift.queries), np.float32(sift.base), 100, device=device)
    published = ((sift.base[sift.neighbours].astype(np.int64) - sift.queries[:, None]) ** 2).sum(axis=2)
    np.testing.assert_array_equal(distances, published)


@pytest.mark.gpu
def test_real_and_unit_vectors_seldom_fall_back(sift, minilm):
    import cupy as cp

    from warpbook.ops.knn import gpu
    from warpbook.runtime.devices import choose_card

    unit = blobs(20_000, 128)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    for vectors in (sift.base, minilm, unit):
        vectors = cp.asarray(vectors, np.float32)
        for metric in METRICS:
            assert gpu.fallback_share(choose_card("cuda"), vectors[::97], vectors, 10, metric) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["all equal", "nearest rows sampled first"])
def test_the_fallback_is_reached(scanning, monkeypatch, rng, kind):
    import cupy as cp

    from warpbook.ops.knn import gpu
    from warpbook.runtime.devices import choose_card

    monkeypatch.setattr(plan, "candidate_capacity", lambda *_: 4096)  # so few queries would have room for every row
    assert gpu.fallback_share(choose_card("cuda"), *map(cp.asarray, hard_data(kind, rng)), 20, "l2") > 0


@pytest.mark.large
def test_k_in_the_millions():
    import cupy as cp

    ids = wb.knn(cp.zeros((1, 1), np.float32), cp.arange(2_200_000, dtype=np.float32)[::-1, None], 2_200_000)[1]
    assert (ids[0] == cp.arange(2_200_000)[::-1]).all()


@pytest.mark.large
def test_more_than_two_billion_values():
    import cupy as cp

    database = cp.zeros((2**24 + 5, 128), np.uint8)
    database[-2] = 9
    for count in (1, 17):
        distances, ids = wb.knn(cp.full((count, 128), 8, np.uint8), database, 2)
        assert (ids[-1].tolist(), distances[-1].tolist()) == ([2**24 + 3, 0], [128, 128 * 64])
