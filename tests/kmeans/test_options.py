"""Weights, given centres, cosine, stopping early, and rows that do not fit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warpbook as wb
from warpbook.ops.kmeans import best_clustering, dataset, plan


def blobs(rows, dim, count, seed=0):
    random = np.random.default_rng(seed)
    truth = random.permutation(np.arange(rows) % count)
    return np.float32(random.uniform(-20, 20, (count, dim))[truth] + random.normal(size=(rows, dim))), truth


def same_clusters(a, b):
    return len(set(zip(a.tolist(), b.tolist(), strict=True))) == len(set(a.tolist())) == len(set(b.tolist()))


def budget_for(rows, x, k):
    """A `max_memory` that holds the centres, and at most about so many rows."""
    return plan.centre_bytes(k, x.shape[1]) + rows * 2 * (4 * x.shape[1] + plan.BOOKKEEPING_BYTES)


@settings(max_examples=12)
@given(rows=st.integers(1, 700), dim=st.integers(1, 37), k=st.integers(1, 300), weighted=st.booleans())
def test_sums_and_distances_of_labelled_rows(on_device, rows, dim, k, weighted):
    on, random = on_device, np.random.default_rng(rows)
    x, centres = (random.normal(size=(count, dim)).astype(np.float32) for count in (rows, k))
    labels, weights = np.int32(random.zipf(1.5, rows) % k), random.random(rows) if weighted else np.ones(rows)
    expected = ((labels == np.arange(k)[:, None]) * weights) @ np.column_stack([x, np.ones(rows)])
    sums = on.cluster_sums(on.put(x), on.put(labels), k, on.put(weights) if weighted else None)
    np.testing.assert_allclose(on.get(sums), expected, atol=1e-11)
    joined = on.joined_means(on.put(x.astype(np.float64)), labels.astype(np.int64), weights)
    np.testing.assert_allclose(on.get(joined), expected[: labels.max() + 1, :-1], atol=1e-11)
    distances = on.get(on.squared_distances(on.put(x), on.put(centres), on.put(labels)))
    np.testing.assert_allclose(distances, np.square(np.float64(x) - centres[labels]).sum(axis=1), rtol=1e-13)


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_a_whole_weight_is_that_many_copies(device, metric):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(301, 5)), random.integers(0, 4, 301)
    options = {"init": x[:7], "iterations": 4, "metric": metric, "device": device}
    centres, labels = wb.kmeans(x, 7, weights=weights, **options)
    expected, expected_labels = wb.kmeans(x.repeat(weights, axis=0), 7, **options)
    np.testing.assert_allclose(centres, expected, atol=1e-6)
    np.testing.assert_array_equal(labels.repeat(weights), expected_labels)


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_rows_without_weight_attract_no_centroid(device, init, scale):
    x, _ = blobs(200, 4, 3)
    x[::2] += 10_000
    centres, _ = wb.kmeans(x, 6, weights=np.arange(200) % 2 * scale, init=init, device=device)
    assert abs(centres).max() < 30


def test_a_heavy_row_gets_a_centroid_of_its_own(device):
    x, weights = np.random.default_rng(0).normal(size=(400, 3)), np.ones(400)
    weights[77] = 1e9
    centres, labels = wb.kmeans(x, 3, weights=weights, device=device)
    np.testing.assert_allclose(centres[labels[77]], x[77], atol=1e-5)


def test_given_centres_are_where_it_starts_and_stay_as_they_were(device):
    x, start = np.float32([[0], [2], [10], [12]]), np.float32([[13], [9], [-50]])
    centres, labels = wb.kmeans(x, 3, init=start, iterations=0, device=device)
    assert (centres.tolist(), labels.tolist()) == (start.tolist(), [1, 1, 1, 0])
    assert wb.kmeans(x, 2, init=start[:2], device=device)[0].tolist() == [[11], [1]]
    assert start.tolist() == [[13], [9], [-50]] and not np.shares_memory(centres, start)


def test_cosine_clusters_directions_whatever_the_lengths(device):
    x, truth = blobs(300, 9, 6)
    lengths = np.float32(2.0) ** np.random.default_rng(0).integers(-90, 90, (300, 1))
    centres, labels = wb.kmeans(np.float32(x * lengths), 6, metric="cosine", device=device)
    assert same_clusters(labels, truth)
    unit = x / np.linalg.norm(np.float64(x), axis=1, keepdims=True)
    sums = (labels == np.arange(6)[:, None]) @ unit
    np.testing.assert_allclose(centres, sums / np.linalg.norm(sums, axis=1, keepdims=True), atol=1e-6)


def test_rows_of_zeros_have_no_direction_and_get_label_0(device):
    x, truth = blobs(120, 9, 4)
    centres, labels = wb.kmeans(np.vstack([x, np.zeros((500, 9))]), 4, metric="cosine", device=device)
    assert same_clusters(labels[:120], truth) and not labels[120:].any()
    np.testing.assert_allclose(np.linalg.norm(centres, axis=1), 1, rtol=1e-6)
    assert not wb.kmeans(np.zeros((5, 3)), 2, metric="cosine", device=device)[0].any()


@pytest.mark.parametrize("weights", [None, np.arange(200) + 1])
def test_it_stops_once_nothing_moves(device, weights):
    x, _ = blobs(200, 3, 5)
    centres, labels = wb.kmeans(x, 5, iterations=10**15, init="random", weights=weights, device=device)
    again, same_labels = wb.kmeans(x, 5, iterations=1, init=centres, weights=weights, device=device)
    assert (again.tolist(), same_labels.tolist()) == (centres.tolist(), labels.tolist())


@pytest.mark.parametrize(
    "options", [{}, {"init": "random"}, {"metric": "cosine"}, {"weights": np.arange(500) % 3}], ids=str
)
def test_rows_that_do_not_fit_stream_from_a_file(device, options, tmp_path, monkeypatch):
    x = np.int16(100 * blobs(500, 6, 9)[0])
    np.save(tmp_path / "x.npy", x)
    expected, expected_labels = wb.kmeans(x, 9, iterations=2, device=device, **options)
    chunk_rows, stream_rows = [], dataset.stream_rows
    monkeypatch.setattr(dataset, "stream_rows", lambda *given: chunk_rows.append(given[2]) or stream_rows(*given))
    mapped, budget = np.load(tmp_path / "x.npy", mmap_mode="r"), budget_for(190, x, 9)
    centres, labels = wb.kmeans(mapped, 9, iterations=2, device=device, max_memory=budget, **options)
    assert chunk_rows and max(chunk_rows) < 250
    np.testing.assert_allclose(centres, expected, rtol=1e-6)
    np.testing.assert_array_equal(labels, expected_labels)


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("row", [0, 499])
def test_a_bad_value_in_any_chunk_is_refused(device, metric, row):
    x, _ = blobs(500, 6, 9)
    x[row, 3] = np.inf
    with pytest.raises(ValueError, match="NaN or infinity"):
        wb.kmeans(x, 500, metric=metric, device=device, max_memory=budget_for(190, x, 500))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_scratch_stays_within_max_memory(library):
    import cupy as cp

    x, budget, pool = np.float64(blobs(40_000, 50, 300)[0]), 30_000_000, cp.cuda.MemoryPool()
    x = cp.asarray(x) if library == "cupy" else x
    with cp.cuda.using_allocator(pool.malloc):
        pool.set_limit(budget + (library == "cupy") * 50 * len(x))
        wb.kmeans(x, 300, iterations=1, metric="cosine", max_memory=budget, device="cuda")
    assert pool.total_bytes() > 0


@pytest.mark.gpu
def test_rows_stream_when_the_card_has_no_room(monkeypatch):
    x, truth = blobs(500, 6, 9)
    monkeypatch.setattr(dataset, "available_bytes", lambda needed: 0)
    assert same_clusters(wb.kmeans(x, 9, iterations=1, device="cuda")[1], truth)


def test_the_best_of_several_runs_has_the_inertia_of_its_labels(device):
    (x, truth), weights = blobs(300, 4, 5), np.arange(300) * 7.0
    starts = [(np.zeros((5, 4)), 0), ("k-means++", 0), (x[[0] * 5], 0)]
    best = best_clustering(x, 5, starts, 1, 1e-4, weights, device)
    assert same_clusters(best.labels, truth)
    assert best.inertia == pytest.approx(weights @ np.square(np.float64(x) - best.centroids[best.labels]).sum(axis=1))
