"""The public call, and the coarse training behind it."""

import numpy as np
import pytest

import warpbook as wb
from warpbook.ops.kmeans.sampling import sample


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def error(x, centroids, labels):
    return np.square(x.astype(np.float64) - centroids[labels]).sum(axis=1).mean()


@pytest.mark.parametrize(("rows", "k", "dim"), [(1, 1, 1), (1000, 3, 2), (700, 130, 33)])
def test_an_iteration_moves_each_centroid_to_the_mean_of_its_rows(path, rows, k, dim):
    x = normal(rows, dim)
    before, labels = wb.kmeans(x, k, iterations=1, device=path)
    after, _ = wb.kmeans(x, k, iterations=2, device=path)
    assert (after.shape, after.dtype, labels.dtype) == ((k, dim), np.float32, np.int64)
    np.testing.assert_array_equal(labels, np.square(x[:, None] - np.float64(before)).sum(axis=2).argmin(axis=1))
    for cluster in np.unique(labels):
        np.testing.assert_allclose(after[cluster], x[labels == cluster].mean(axis=0, dtype=np.float64), rtol=2e-7)


def test_the_seed_alone_decides_the_bits(device):
    x = normal(2000, 20)
    first, again, other = (wb.kmeans(x, 40, iterations=4, seed=seed, device=device) for seed in (5, 5, 6))
    assert first[0].tobytes() == again[0].tobytes()
    np.testing.assert_array_equal(first[1], again[1])
    assert not np.array_equal(first[0], other[0])


@pytest.mark.large
def test_the_order_of_many_atomics_changes_no_bit():
    x = normal(200_000, 32)
    assert len({wb.kmeans(x, 300, device="cuda")[0].tobytes() for _ in range(3)}) == 1


@pytest.mark.gpu
def test_both_devices_take_the_same_steps():
    x = normal(150, 12)[np.random.default_rng(1).zipf(1.3, 1500) % 150]  # Repeats leave clusters empty.
    on_cpu, on_gpu = (wb.kmeans(x, 60, iterations=5, device=device) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu[0], on_cpu[0], rtol=1e-6)
    np.testing.assert_array_equal(on_gpu[1], on_cpu[1])


@pytest.mark.parametrize("distinct", [1, 5, 16])
def test_few_distinct_rows_each_get_a_centroid(device, distinct):
    x = normal(distinct, 6)[np.random.default_rng(1).integers(distinct, size=400)]
    centroids, labels = wb.kmeans(x, 16, device=device)
    assert np.isfinite(centroids).all()
    np.testing.assert_array_equal(centroids[labels], x)


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_the_scale_of_the_data_does_not_matter(device, scale):
    x = normal(300, 8)
    (centroids, labels), (scaled, scaled_labels) = (wb.kmeans(x * np.float32(s), 9, device=device) for s in (1, scale))
    np.testing.assert_array_equal(scaled_labels, labels)
    np.testing.assert_array_equal(scaled, centroids * np.float32(scale))


def test_an_outlier_costs_the_other_clusters_no_precision(device):
    x = normal(500, 4)
    x[123] = 1e30
    centroids, labels = wb.kmeans(x, 2, device=device)
    np.testing.assert_array_equal(centroids[labels[123]], x[123])
    np.testing.assert_allclose(centroids[labels[0]], np.delete(x, 123, 0).mean(axis=0, dtype=np.float64), rtol=2e-7)


@pytest.mark.parametrize("value", [np.finfo(np.float32).max, -np.nextafter(np.float32(2), 0), 1e-45])
def test_sums_neither_overflow_nor_vanish(device, value):
    x = np.full((1023, 2), value, np.float32)
    x[:, 1] = 1e-20
    np.testing.assert_array_equal(wb.kmeans(x, 1, iterations=2, device=device)[0], x[:1])


def separated_blobs(count, dim, sizes, seed):
    """Rows in random order, and the error that the true centres have."""
    random = np.random.default_rng(seed)
    centres, labels = random.uniform(-10, 10, (count, dim)), random.permutation(np.arange(count).repeat(sizes))
    x = np.float32(centres[labels] + random.normal(size=(len(labels), dim)))
    return x, error(x, centres, labels)


@pytest.mark.parametrize(("count", "dim", "sizes"), [(20, 16, 50), (60, 24, 15), (8, 32, [600, 300, 5, 4, 3, 2, 2, 1])])
def test_the_default_start_finds_every_separate_cluster(device, count, dim, sizes):
    for seed in range(3):
        x, true_error = separated_blobs(count, dim, sizes, seed)
        assert error(x, *wb.kmeans(x, count, iterations=2, seed=seed, device=device)) <= true_error


@pytest.mark.parametrize(("distinct", "k"), [(1, 1), (1, 5), (7, 7), (7, 20), (30, 30), (30, 4)])
def test_kmeans_plus_plus_starts_from_as_many_distinct_rows_as_it_can(device, distinct, k):
    x = normal(distinct, 3)[np.arange(30) % distinct]
    start, _ = wb.kmeans(x, k, iterations=0, init="k-means++", device=device)
    assert start.shape == (k, 3)
    assert len(np.unique(start, axis=0)) == min(distinct, k)
    assert (start[:, None] == x).all(axis=2).any(axis=1).all()


@pytest.mark.parametrize("scale", [2.0**-100, 1, 2.0**100])
def test_kmeans_plus_plus_picks_the_same_rows_on_any_device_at_any_scale(device, scale):
    x = normal(400, 5)
    expected, _ = wb.kmeans(x, 12, iterations=0, init="k-means++", device="cpu")
    start, _ = wb.kmeans(x * np.float32(scale), 12, iterations=0, init="k-means++", device=device)
    np.testing.assert_array_equal(start, expected * np.float32(scale))


def test_training_goes_on_from_given_centres_and_leaves_them_as_they_were(on_device):
    on, x = on_device, normal(300, 6)
    start = on.train_centres(on.put(x), 9, iterations=1)
    before = on.get(start).copy()
    resumed = on.train_centres(on.put(x), 9, iterations=2, start=start)
    np.testing.assert_array_equal(on.get(resumed), on.get(on.train_centres(on.put(x), 9, iterations=3)))
    np.testing.assert_array_equal(on.get(start), before)


def test_spherical_centres_are_the_directions_of_their_rows(on_device):
    on, x = on_device, normal(600, 10) * np.linspace(0, 9, 600, dtype=np.float32)[:, None]
    before, after = (on.get(on.train_centres(on.put(x), 7, iterations=i, spherical=True)) for i in (2, 3))
    labels = (np.float64(x) @ before.T).argmax(axis=1)
    sums = np.stack([x[labels == cluster].sum(axis=0, dtype=np.float64) for cluster in range(7)])
    np.testing.assert_allclose(after, sums / np.linalg.norm(sums, axis=1, keepdims=True), rtol=1e-6)


def test_spherical_centres_of_zero_rows_stay_finite(on_device):
    centres = on_device.train_centres(on_device.put(np.zeros((9, 3), np.float32)), 4, spherical=True)
    np.testing.assert_array_equal(on_device.get(centres), np.zeros((4, 3)))


def test_sift_clusters_as_tightly_as_with_faiss(device, sift):
    faiss = pytest.importorskip("faiss")
    x = np.float32(sift.base)
    theirs = faiss.Kmeans(128, 64, niter=10)
    theirs.train(x)
    assert error(x, *wb.kmeans(sift.base, 64, device=device)) < 1.02 * error(x, theirs.centroids, theirs.assign(x)[1])


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e300])
@pytest.mark.parametrize(("init", "k"), [("random", 2), ("k-means++", 2), ("k-means++", 50)])
def test_values_that_are_not_finite_in_float32_are_refused(device, value, init, k):
    x = np.ones((50, 3))
    x[49, 2] = value
    with pytest.raises(ValueError, match="NaN or infinity"):
        wb.kmeans(x, k, init=init, device=device)


@pytest.mark.parametrize(
    ("vectors", "options", "kind", "message"),
    [
        (np.ones((3, 2)), {"k": 4}, ValueError, "k is 4, but vectors has only 3 rows"),
        (np.ones((3, 2)), {"k": 0}, ValueError, "k is 0"),
        (np.ones((3, 2)), {"k": 1.5}, TypeError, "k is 1.5"),
        (np.ones((3, 2)), {"k": 1, "iterations": -1}, ValueError, "iterations is -1"),
        (np.ones((3, 2)), {"k": 1, "seed": -1}, ValueError, "seed is -1"),
        (np.ones((3, 2)), {"k": 1, "init": "++"}, ValueError, r"init is '\+\+'; it must be one of 'k-means"),
        (np.ones((3, 2)), {"k": 1, "init": np.ones((2, 2))}, ValueError, r"init has shape \(2, 2\)"),
        (np.ones((3, 2)), {"k": 1, "init": [[1, 1e300]]}, ValueError, "row 0 of init holds NaN or infinity"),
        (np.ones((3, 2)), {"k": 1, "init": None}, ValueError, "init is None"),
        (np.ones((3, 2)), {"k": 1, "metric": "inner_product"}, ValueError, "metric is 'inner_product'"),
        (np.ones((3, 2)), {"k": 1, "weights": [1, 2]}, ValueError, r"weights has shape \(2,\)"),
        (np.ones((3, 2)), {"k": 1, "weights": [1, -2, 1]}, ValueError, "weights holds -2"),
        (np.ones((3, 2)), {"k": 1, "weights": [1, np.nan, 1]}, ValueError, "weights holds nan"),
        (np.ones((3, 2)), {"k": 1, "weights": [1, np.inf, 1]}, ValueError, "weights holds inf"),
        (np.ones((3, 2)), {"k": 1, "weights": [0, 0, 0]}, ValueError, "weights holds only zeros"),
        (np.ones((3, 2)), {"k": 1, "weights": [1j, 1, 1]}, TypeError, "weights holds complex"),
        (np.ones((3, 2)), {"k": 1, "max_memory": 99}, MemoryError, "max_memory is 99 bytes"),
        (np.ones(3), {"k": 1}, ValueError, r"vectors has shape \(3,\)"),
        (np.ones((3, 0)), {"k": 1}, ValueError, r"vectors has shape \(3, 0\)"),
        (np.ones((3, 2), complex), {"k": 1}, TypeError, "complex128"),
    ],
)
def test_bad_arguments_are_named(vectors, options, kind, message):
    with pytest.raises(kind, match=message):
        wb.kmeans(vectors, **options)


def test_a_sample_is_distinct_rows_from_all_over_and_reads_no_others():
    rows = sample(np.arange(1000), 100, seed=0)
    np.testing.assert_array_equal(rows // 10, np.arange(100))
    assert len(set(rows % 10)) == 10
    assert sample(np.broadcast_to(np.float32(1), (10**13, 8)), 5, seed=0).shape == (5, 8)
