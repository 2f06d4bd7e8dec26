"""`knn_graph(recall=)`, against all pairs in float64. The sizes below which it searches exactly are lowered."""

from functools import partial

import numpy as np
import pytest

import warpbook as wb
from warpbook.index.graph import api, centres, knn_at_recall, lists, plan, search
from warpbook.runtime.arrays import to_host
from warpbook.search import results

FREE = plan.Costs(least=100**2, cluster_queries=20, search=0, row=0, masked_row=0)


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    """The ways that searches have taken, other than the exact one."""
    for name in ("ON_CPU", "ON_GPU", "STREAMED"):
        monkeypatch.setattr(plan, name, FREE)
    monkeypatch.setattr(search, "SAMPLED_QUERIES", 300)
    ways = []

    def noting(name, way, *given):
        ways.extend([name] if (answers := way(*given)) else [])
        return answers

    for name in ("lists", "regions"):
        monkeypatch.setattr(api, f"search_{name}", partial(noting, name, getattr(api, f"search_{name}")))
    return ways


@pytest.fixture(params=["lists", "regions"])
def way(request, device, monkeypatch):
    if request.param == "regions":
        monkeypatch.setattr(plan, "suits_lists", lambda *_: False)
    elif device == "cpu":
        pytest.skip("only a GPU searches lists")
    return request.param


def rows(count=1500, dim=6):
    return np.random.default_rng(0).normal(size=(count, dim)).astype(np.float32)


def recall_of(found, x, metric="l2"):
    """Also checks all that holds at any recall."""
    (distances, ids), x = map(to_host, found), np.float64(x)
    x = x / np.linalg.norm(x, axis=1, keepdims=True) if metric == "cosine" else x
    costs = np.square(x[:, None] - x).sum(axis=2) if metric == "l2" else -x @ x.T
    np.fill_diagonal(costs, np.inf)
    listed = np.take_along_axis(costs, ids, axis=1)
    assert (ids >= 0).all() and (np.diff(np.sort(ids), axis=1) > 0).all()
    np.testing.assert_allclose(distances, listed if metric == "l2" else -listed, rtol=1e-6, atol=1e-7)
    assert (np.diff(listed, axis=1) >= -1e-6 * abs(listed[:, 1:])).all()
    return (listed <= np.sort(costs, axis=1)[:, ids.shape[1] - 1, None] + 1e-12).mean()


@pytest.mark.parametrize(("metric", "recall"), [("l2", 0.6), ("l2", 0.9), ("cosine", 0.8)])
def test_the_whole_graph_has_the_recall(device, way, metric, recall, taken):
    x = rows()
    assert recall <= recall_of(wb.knn_graph(x, 7, metric, recall=recall, device=device), x, metric) < 1
    assert taken == [way]


def test_inner_products_take_regions(device, taken):
    x = rows()
    assert 0.9 <= recall_of(wb.knn_graph(x, 7, "inner_product", recall=0.9, device=device), x, "inner_product") < 1
    assert taken == ["regions"]


def test_other_queries_than_the_rows_have_the_recall(device, way, taken):
    queries, x = np.float64(rows(2200)[1500:] + 0.5), rows()
    distances, ids = knn_at_recall(queries, x, 5, "l2", 0.85, device)
    costs = np.square(queries[:, None] - x).sum(axis=2)
    np.testing.assert_allclose(distances, np.take_along_axis(costs, ids, axis=1), rtol=1e-12)
    assert 0.85 <= (ids[:, :, None] == costs.argsort(axis=1)[:, None, :5]).any(axis=2).mean() < 1
    assert taken == [way]


def test_copies_of_a_row_are_its_neighbours_but_it_is_not(device, way, taken):
    x = rows(400).repeat(4, axis=0)
    assert recall_of(wb.knn_graph(x, 5, recall=0.9, device=device), x) >= 0.9
    assert taken == [way]


def test_a_row_with_too_few_candidates_still_gets_k(device, way, taken):
    x = rows(1500, 2)
    x[:8] *= 50
    assert recall_of(wb.knn_graph(x, 20, recall=0.1, device=device), x) >= 0.1
    assert taken


@pytest.mark.gpu
def test_a_row_with_too_many_candidates_is_searched_exactly(monkeypatch, taken):
    monkeypatch.setattr(plan, "capacity", lambda k: 60)
    monkeypatch.setattr(lists, "MOST_FAILED", 0.5)
    x = rows()
    x[:70] = x[0]
    first, again = (wb.knn_graph(x, 5, recall=0.8, device="cuda") for _ in range(2))
    assert recall_of(first, x) >= 0.8 and taken == ["lists"] * 2
    assert (first[1][6:70] == np.arange(5)).all()
    np.testing.assert_equal(first, again)


@pytest.mark.gpu
def test_lists_go_by_length_where_short_rows_are_everybodys_neighbours(monkeypatch, taken):
    monkeypatch.setattr(centres, "REPAYING_TRAININGS", 0)
    x = rows(1500, 48) * np.linspace(0.5, 1.5, 1500, dtype=np.float32)[:, None]
    assert recall_of(wb.knn_graph(x, 5, recall=0.6, device="cuda"), x) >= 0.6 and taken == ["lists"]


@pytest.mark.gpu
def test_more_probes_than_buckets(monkeypatch, taken):
    monkeypatch.setattr(plan, "centre_stride", lambda probes: 2)
    assert recall_of(wb.knn_graph(x := rows(), 5, recall=0.8, device="cuda"), x) >= 0.8 and taken == ["lists"]


def test_clusters_that_int8_cannot_resolve_take_regions(device, taken):
    x = 1000 * rows(12).repeat(100, axis=0) + rows(1200)
    assert recall_of(wb.knn_graph(x, 7, recall=0.95, device=device), x) >= 0.95
    assert taken == ["regions"]


def test_a_near_copy_is_found_at_any_recall(device, way, taken):
    x = rows(1000, 12)
    x[-50:] = x[:50] + 1e-4
    assert (wb.knn_graph(x, 5, recall=0.3, device=device)[1][-50:, 0] == np.arange(50)).all()
    assert taken == [way]


@pytest.mark.parametrize(("count", "dim", "k"), [(400, 64, 5), (99, 4, 5), (200, 4, 150), (1, 4, 2), (0, 4, 2)])
def test_it_searches_exactly_where_nothing_would_help(device, count, dim, k, taken):
    x = rows(count, dim)
    found, expected = (wb.knn_graph(x, k, recall=recall, device=device) for recall in (0.99, 1))
    np.testing.assert_equal(found, expected)
    assert not taken


def test_rows_in_a_file_fill_out_block_by_block(device, way, tmp_path, taken):
    np.save(tmp_path / "x.npy", x := np.int16(100 * rows(901, 4)))
    out = np.empty((901, 5)), np.empty((901, 5), np.int64)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    with pytest.raises(ValueError, match="out is float64"):
        wb.knn_graph(mapped, 5, recall=0.9, out=out, device=device)
    out = np.empty((901, 5), np.float32), out[1]
    wb.knn_graph(mapped, 5, recall=0.9, out=out, device=device, max_memory=200_000 if way == "regions" else 2_000_000)
    assert recall_of(out, x) >= 0.9 and taken == [way]


@pytest.mark.parametrize(
    ("metric", "scale", "shift"), [("l2", 1e-150, 0), ("l2", 1e100, 1e110), ("cosine", 1e200, 0)], ids=str
)
def test_values_that_float32_cannot_hold(device, way, metric, scale, shift, taken):
    x = np.float64(rows(800, 4)) * scale + shift
    ids = wb.knn_graph(x, 5, metric, recall=0.8, return_distances=False, device=device)
    truth = wb.knn_graph(x, 5, metric, return_distances=False, device="cpu")
    assert (ids[:, :, None] == truth[:, None]).any(axis=2).mean() >= 0.8 and taken == [way]


def test_outliers_that_float32_cannot_hold(device, monkeypatch):
    monkeypatch.setattr(centres, "REPAYING_TRAININGS", 0)
    x = np.float64(rows(600, 4))
    x[::7] *= 1e60
    assert recall_of(wb.knn_graph(x, 5, recall=0.8, device=device), x) >= 0.8


@pytest.mark.gpu
def test_it_takes_regions_if_the_card_has_no_room_for_lists(monkeypatch, taken):
    monkeypatch.setattr(lists, "available_bytes", lambda needed: 0)
    assert recall_of(wb.knn_graph(rows(600), 5, recall=0.5, device="cuda"), rows(600)) >= 0.5
    assert taken == ["regions"]


@pytest.mark.parametrize("guess", [1, 9, 50, 100])
def test_the_fewest_probes_are_found_from_any_guess(guess):
    for least in range(1, 103):
        exactly, roughly = (plan.fewest_probes(least.__le__, guess, 100, closeness) for closeness in (0, 0.1))
        assert exactly is roughly is None if least > 100 else exactly == least <= roughly <= least / 0.9


@pytest.mark.gpu
def test_a_large_result_reaches_the_host_whole(monkeypatch, taken):
    monkeypatch.setattr(results, "SMALL_RESULT", 100)
    assert recall_of(wb.knn_graph(x := rows(700), 5, recall=0.8, device="cuda"), x) >= 0.8 and taken == ["lists"]


def test_tasks_cover_each_row_and_visitor_of_a_list_once():
    sizes, visits = np.array([700, 0, 1, 256]), np.array([5, 3, 0, 11])
    met = np.zeros((sizes.sum(), visits.sum()), int)
    for first_row, count, _, first_visit, visitors in plan.tasks(plan.spans(sizes, plan.Tiling(1, 1, 2)), visits, 4):
        assert 0 < count <= 256 and 0 < visitors <= 4
        met[first_row : first_row + count, first_visit : first_visit + visitors] += 1
    np.testing.assert_array_equal(met, np.arange(4).repeat(sizes)[:, None] == np.arange(4).repeat(visits))


def test_bad_arguments_are_named(device):
    x = rows(600)
    for recall, kind in ((0, ValueError), (95, ValueError), ("high", TypeError)):
        with pytest.raises(kind, match="recall is"):
            wb.knn_graph(x, 5, recall=recall, device=device)
    x[123, 2] = np.nan
    with pytest.raises(ValueError, match="row 123 of x holds NaN"):
        wb.knn_graph(x, 5, recall=0.9, device=device)
