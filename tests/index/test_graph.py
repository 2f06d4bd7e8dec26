"""`knn_graph(recall=)`, against all pairs in float64. The sizes below which it searches exactly are lowered."""

import numpy as np
import pytest

import warpbook as wb
from warpbook.index import graph
from warpbook.runtime.arrays import to_host


@pytest.fixture(autouse=True)
def searches(monkeypatch):
    """Each approximate search that was chosen, or None for an exact one."""
    for name in ("ON_CPU", "ON_GPU"):
        monkeypatch.setattr(graph, name, getattr(graph, name)._replace(min_rows=100, max_probed_share=1 / 4))
    monkeypatch.setattr(graph, "SAMPLED_ROWS", 300)
    chosen, choose = [], graph._approximate_search
    monkeypatch.setattr(graph, "_approximate_search", lambda *given: chosen.append(choose(*given)) or chosen[-1])
    return chosen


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


@pytest.mark.parametrize(("metric", "recall"), [("l2", 0.6), ("l2", 0.95), ("cosine", 0.9), ("inner_product", 0.9)])
def test_the_whole_graph_has_the_recall(device, metric, recall, searches):
    x = rows()
    assert recall <= recall_of(wb.knn_graph(x, 7, metric, recall=recall, device=device), x, metric) < 1
    assert searches[0] is not None


def test_copies_of_a_row_are_its_neighbours_but_it_is_not(device, searches):
    x = rows(125).repeat(12, axis=0)
    assert recall_of(wb.knn_graph(x, 15, recall=0.9, device=device), x) >= 0.9
    assert searches[0] is not None


def test_a_row_whose_lists_hold_too_few_still_gets_k(device, searches):
    x = rows(600)
    x[:8] *= 50
    assert recall_of(wb.knn_graph(x, 30, recall=0.1, device=device), x) >= 0.1
    assert searches[0].nprobe == 1


@pytest.mark.parametrize(("count", "dim", "k"), [(400, 64, 5), (99, 4, 5), (200, 4, 150), (1, 4, 2), (0, 4, 2)])
def test_it_searches_exactly_where_lists_would_not_help(device, count, dim, k, searches):
    x = rows(count, dim)
    found, expected = (wb.knn_graph(x, k, recall=recall, device=device) for recall in (0.99, 1))
    np.testing.assert_equal(found, expected)
    assert searches == [None]


def test_rows_in_a_file_fill_out_block_by_block(device, tmp_path, searches):
    np.save(tmp_path / "x.npy", x := np.int16(100 * rows(900)))
    out = np.empty((900, 5)), np.empty((900, 5), np.int64)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    with pytest.raises(ValueError, match="out is float64"):
        wb.knn_graph(mapped, 5, recall=0.9, out=out, device=device)
    out = np.empty((900, 5), np.float32), out[1]
    wb.knn_graph(mapped, 5, recall=0.9, out=out, device=device, max_memory=600_000)
    assert recall_of(out, x) >= 0.9 and searches[-1].block_rows < 900


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_values_that_float16_cannot_hold(device, scale):
    x = rows(600) * np.float32(scale)
    ids = wb.knn_graph(x, 5, recall=0.9, return_distances=False, device=device)
    truth = wb.knn_graph(x, 5, return_distances=False, device="cpu")
    assert (ids[:, :, None] == truth[:, None]).any(axis=2).mean() >= 0.9


def test_it_searches_exactly_if_no_index_fits(monkeypatch):
    def add(*given, **options):
        raise MemoryError

    monkeypatch.setattr(wb.IVFIndex, "add", add)
    assert recall_of(wb.knn_graph(rows(600), 5, recall=0.5, device="cpu"), rows(600)) == 1


def test_bad_arguments_are_named(device):
    x = rows(600)
    for recall, kind in ((0, ValueError), (95, ValueError), ("high", TypeError)):
        with pytest.raises(kind, match="recall is"):
            wb.knn_graph(x, 5, recall=recall, device=device)
    x[123, 2] = np.nan
    with pytest.raises(ValueError, match="row 123 of x holds NaN"):
        wb.knn_graph(x, 5, recall=0.9, device=device)
