"""The CPU's scans: exact on any data, with filters and ranges, and never measuring more than a few rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import warpbook as wb
from warpbook.datasets.synthetic import VECTOR_KINDS, hard_vectors
from warpbook.ops.knn import cpu

METRICS = ["l2", "inner_product", "cosine"]


@pytest.fixture
def measured(monkeypatch):
    """A list of the number of pairs in each exact measurement."""
    counts, distances = [], cpu.distances
    monkeypatch.setattr(cpu, "distances", lambda q, x, metric: counts.append(len(q)) or distances(q, x, metric))
    return counts


def flat_index(x, metric):
    index = wb.FlatIndex(x.shape[1], metric=metric, device="cpu")
    index.add(x)
    return index


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", [*VECTOR_KINDS, "identical"])
def test_hard_data_is_exact_and_few_rows_are_measured(oracle, same, measured, kind, metric):
    both = np.ones((3020, 24), np.float32) if kind == "identical" else hard_vectors(kind, 3020, 24)
    queries, x = both[:20], both[20:]
    expected = oracle(queries, x, 5, metric)
    same(wb.knn(queries, x, 5, metric=metric, device="cpu"), expected)
    ties = np.count_nonzero(oracle(queries, x, 1000, metric)[0][:, 5:] == expected[0][:, -1:])
    assert sum(measured) < 20 * 60 + (3 * ties if kind not in ("identical", "zero_rows") else 0)
    same(flat_index(x, metric).search(queries, 5, max_memory=2_000_000), expected)


@given(
    seed=st.integers(0, 99),
    metric=st.sampled_from(METRICS),
    dtype=st.sampled_from([np.float32, np.float64]),
    scale=st.sampled_from([1, 1e-42, 1e-22, 1e12]),
    offset=st.sampled_from([0, 1e4]),
    share=st.sampled_from([0.02, 0.5, 1]),
)
def test_filters_and_ranges_at_any_scale(oracle, same, seed, metric, dtype, scale, offset, share):
    random = np.random.default_rng(seed)
    both = (scale * (offset + random.normal(size=(406, 7)) * 10 ** random.uniform(-2, 1, (406, 1)))).astype(dtype)
    queries, x = both[:6], both[6:]
    allowed = [np.flatnonzero(random.random(400) < share) for _ in range(2)]
    sets = [wb.IdSet(rows) for rows in allowed] * 3
    index, options = flat_index(x, metric), {"allow": sets, "max_memory": 150_000}
    every = [oracle(query[None], x[allowed[i % 2]], 400, metric) for i, query in enumerate(queries)]
    radius = float(oracle(queries[:1], x, 100, metric)[0][0, -1])
    nearest = wb.knn(queries, x, 9, metric=metric, device="cpu", **options), index.search(queries, 9, **options)
    ranges = wb.range_search(queries, x, radius, metric, device="cpu", **options)
    same(index.range_search(queries, radius, **options), ranges)
    for i, ((distances,), (places,)) in enumerate(every):
        ids, found = allowed[i % 2][places], min(9, len(places))
        for values, rows in nearest:
            same((values[i, :found], rows[i, :found]), (distances[:9], ids[:9]))
            assert (rows[i, found:] == -1).all()
        inside, own = distances < radius if metric == "l2" else distances > radius, slice(*ranges[0][i : i + 2])
        same((ranges[1][own], ranges[2][own]), (distances[inside], ids[inside]))


def test_a_range_measures_little_more_than_it_returns(measured):
    both = hard_vectors("tight", 4010, 128)
    offsets, _, _ = wb.range_search(both[:10], both[10:], 0.021, device="cpu")
    assert 10 < offsets[-1] <= sum(measured) < 1.1 * offsets[-1]


def test_a_bad_row_is_refused_even_when_every_query_is_zero():
    x = np.ones((500, 3), np.float32)
    x[400, 1] = np.nan
    with pytest.raises(ValueError, match="row 400 of database"):
        wb.knn(np.zeros((1, 3), np.float32), x, 1, metric="inner_product", device="cpu")
