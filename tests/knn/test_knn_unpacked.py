"""A few queries scan rows that were never packed. Data that this cannot settle goes the ordinary way."""

import numpy as np
import pytest

import warpbook as wb
from warpbook.datasets import blobs
from warpbook.datasets.synthetic import VECTOR_KINDS, hard_vectors
from warpbook.ops.knn import gpu, plan

pytestmark = pytest.mark.gpu
METRICS = ["l2", "inner_product", "cosine"]


@pytest.fixture
def fallbacks(scanning, monkeypatch):
    """Gets an entry for each search that the unpacked scan did not settle."""
    monkeypatch.setattr(plan, "MIN_UNPACKED_QUERIES", 1)
    taken, search = [], gpu._nearest
    monkeypatch.setattr(gpu, "_nearest", lambda *given: taken.append(1) or search(*given))
    return taken


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("queries", "rows", "dim", "metric"),
    [(3, 257, 4, "l2"), (128, 1025, 68, "cosine"), (37, 2111, 128, "inner_product")],
)
def test_ragged_sizes(gpu_path, fallbacks, check, queries, rows, dim, metric):
    check(gpu_path, blobs(queries, dim, seed=1), blobs(rows, dim), 5, metric)
    assert not fallbacks


@pytest.mark.parametrize("dtype", ["float16", "uint8", "int8"])
def test_narrow_rows(fallbacks, check, rng, dtype):
    check("cuda", np.float32(rng.uniform(0, 99, (9, 12))), rng.uniform(0, 99, (900, 12)).astype(dtype), 3)
    assert not fallbacks


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", VECTOR_KINDS)
def test_hard_kinds(fallbacks, check, kind, metric):
    vectors = hard_vectors(kind, 3020, 16)
    check("cuda", vectors[:20], vectors[20:], 10, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("scale", "shift"), [(1e-30, 0), (1e-15, 0), (1e15, 0), (1, 30), (1, 1e5)])
def test_any_scale_and_lengths_that_vary(fallbacks, check, rng, metric, scale, shift):
    vectors = scale * (shift + rng.standard_normal((2020, 16)))
    vectors[20::7] *= 10 ** rng.uniform(-3, 2, (len(vectors[20::7]), 1))
    vectors[25::50], vectors[33] = 0, 1e-25 * vectors[0]
    check("cuda", np.float32(vectors[:20]), np.float32(vectors[20:]), 10, metric)


def test_rounding_errors_that_all_point_one_way(fallbacks, check, rng):
    """Rows that peak at 16 keep their scale. Their other values lie just short of half-way between two float16s."""
    rows = (8 + (rng.integers(0, 3, (2001, 16)) + 0.499) / 128) * rng.choice([-1, 1], (2001, 1))
    rows[:, 0], rows[np.arange(2001) % 3 == 0] = 16 * np.sign(rows[:, 0]), 0
    for metric in METRICS:
        check("cuda", np.float32(rows[1:3]), np.float32(rows), 10, metric)


def test_too_many_candidates_and_nan_go_the_ordinary_way(fallbacks, crowding, check):
    import cupy as cp

    rows = blobs(2000, 16)
    rows[500:] = rows[0]
    check("cuda", rows[:20], rows, 3)
    assert fallbacks == [1]
    rows = blobs(2000, 16)
    rows[1234, 5] = np.nan
    with pytest.raises(ValueError, match="row 1234 of database"):
        wb.knn(cp.asarray(rows[:20]), cp.asarray(rows), 3)
