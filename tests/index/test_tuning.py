"""`tune` and `build_index` promise a recall, which is checked here on fresh queries."""

import numpy as np
import pytest

import warpbook as wb
from warpbook.index import plan


@pytest.fixture(autouse=True)
def smaller_sizes(monkeypatch):
    monkeypatch.setattr("warpbook.index.recall.SAMPLED_QUERIES", 600)
    monkeypatch.setattr(plan, "FEW_ROWS", 2000)


@pytest.fixture
def x(vectors):
    return vectors(4000, dim=12)


@pytest.fixture
def fresh(vectors):
    return vectors(600, seed=1, dim=12)


def recall_of(index, queries, x, k=10, ids=None, **options):
    q, x = queries.astype(np.float64), x.astype(np.float64)
    x = x / np.linalg.norm(x, axis=1, keepdims=True) if index.metric == "cosine" else x
    costs = (np.square(x).sum(axis=1) / 2 if index.metric == "l2" else 0) - q @ x.T
    true = costs.argpartition(k, axis=1)[:, :k]
    true = true if ids is None else ids[true]
    return (index.search(queries, k, **options)[1][:, :, None] == true[:, None]).any(axis=1).mean()


def filled(index, x, ids=None):
    index.train(x)
    index.add(x, ids)
    return index


@pytest.mark.parametrize(
    ("metric", "storage", "k", "recall"),
    [("l2", "float32", 1, 0.9), ("inner_product", "float16", 10, 0.8), ("cosine", "int8", 10, 0.95)],
)
def test_the_recall_holds_on_fresh_queries(device, x, fresh, metric, storage, k, recall):
    ids = -5 * np.arange(len(x))
    index = filled(wb.IVFIndex(12, 40, metric, storage, device=device), x, ids)
    assert index.tune(recall, k) == pytest.approx(recall_of(index, fresh, x, k, ids), abs=0.03)
    assert index.nprobe > 1  # as it would be at k = 1, if a row were its own neighbour
    assert recall_of(index, fresh, x, k, ids) > recall - 0.01
    assert recall - 0.02 < recall_of(index, fresh, x, k, ids, nprobe=index.nprobe) < recall + 0.06


@pytest.mark.parametrize("refine", [None, 8])
def test_given_queries_get_the_fewest_probes_and_their_own_recall(device, x, fresh, refine):
    index = wb.IVFPQIndex(12, 40, 6, 5, refine=refine, device=device) if refine else wb.IVFIndex(12, 40, device=device)
    measured = filled(index, x).tune(0.9, queries=fresh[:100])
    assert measured == pytest.approx(recall_of(index, fresh[:100], x))
    assert recall_of(index, fresh[:100], x, nprobe=index.nprobe - 1) < 0.9 + 0.025 <= measured  # two errors of 100


def test_a_recall_that_is_out_of_reach(device, x, fresh):
    ids = np.arange(len(x)) + 2**40
    index = filled(wb.IVFPQIndex(12, 16, 3, 4, device=device), x, ids)
    with pytest.warns(UserWarning, match="0.9 cannot be reached"):
        measured = index.tune(0.9, x=x, ids=ids)
    assert measured == pytest.approx(recall_of(index, fresh, x, ids=ids), abs=0.04) and index.nprobe < 16
    with pytest.warns(UserWarning, match="among the decoded vectors"):
        index.tune(0.9, queries=fresh[:20])


@pytest.mark.parametrize("metric", ["l2", "inner_product"])
def test_what_eight_bits_lose_is_counted_without_the_originals(device, x, fresh, metric):
    index = wb.IVFIndex(12, 2, metric, "int8", device=device)
    index.train(x * 12)  # so that the steps are coarse
    index.add(x)
    with pytest.warns(UserWarning, match="cannot be reached"):
        measured = index.tune(0.99)
    assert measured == pytest.approx(recall_of(index, fresh, x), abs=0.02)


def test_copies_of_a_row_do_not_put_the_recall_out_of_reach(device, x):
    assert filled(wb.IVFIndex(12, 8, device=device), x[np.arange(1000) % 40]).tune(1.0) == 1


def test_few_rows_and_bad_arguments(device, x):
    index = wb.IVFIndex(12, 4, device=device)
    with pytest.raises(ValueError, match="not trained"):
        index.tune()
    index.train(x[:100])
    with pytest.raises(ValueError, match="empty"):
        index.tune()
    index.add(x[:3])
    assert index.tune(1) == 1 == wb.FlatIndex(12, device=device).tune()
    for message, options in [
        ("recall is 0", {"recall": 0}),
        ("queries has no rows", {"queries": x[:0]}),
        ("row 1 of queries", {"queries": x[:2] * [[1], [np.nan]]}),
        ("x has 4 rows", {"x": x[:4]}),
        ("ids is given without x", {"ids": [1]}),
    ]:
        with pytest.raises(ValueError, match=message):
            index.tune(**options)


@pytest.mark.parametrize("metric", ["l2", "inner_product", "cosine"])
def test_build_index_reaches_its_recall(device, x, fresh, metric):
    ids = np.random.default_rng(0).integers(0, 2**64 - 1, len(x), np.uint64)
    index = wb.build_index(x, ids, metric, recall=0.9, device=device)
    assert isinstance(index, wb.IVFIndex) and index.metric == metric and index.nprobe < index.nlist / 2
    assert 0.89 < recall_of(index, fresh, x, ids=ids.view(np.int64), nprobe=index.nprobe) < 0.95
    assert recall_of(index, fresh, x, ids=ids.view(np.int64)) > 0.89


@pytest.mark.parametrize(("rows", "recall"), [(0, 0.9), (1, 0.9), (1999, 0.9), (4000, 1)])
def test_small_data_and_full_recall_get_a_flat_index(device, x, rows, recall):
    index = wb.build_index(x[:rows], recall=recall, device=device)
    assert isinstance(index, wb.FlatIndex) and len(index) == rows


def test_build_index_keeps_within_max_bytes(device, vectors):
    x, fresh = vectors(4000, dim=64) * 0.8 ** np.arange(64, dtype="f4"), vectors(300, 1, 64) * 0.8 ** np.arange(64)
    index = wb.build_index(x, recall=0.9, max_bytes=x.nbytes // 2, max_host_bytes=0, device=device)
    assert index.storage == "int8" and index.nbytes <= x.nbytes // 2 and recall_of(index, fresh, x) > 0.89
    with pytest.warns(UserWarning, match="cannot be reached.*max_bytes=145000"):
        index = wb.build_index(x, max_bytes=145_000, max_host_bytes=0, device=device)
    assert index.nbytes <= 145_000 and index.host_nbytes == 0
    with pytest.raises(ValueError, match="max_bytes is 9,000; no index"):
        wb.build_index(x, max_bytes=9000, device=device)


def test_what_does_not_fit_on_the_device_is_refined_from_the_host(device, vectors):
    x, fresh = (
        vectors(rows, seed, 8) @ vectors(8, 2, 128) + vectors(rows, seed + 3, 128)
        for rows, seed in ((4000, 0), (200, 1))
    )
    limits = {"max_bytes": x.size * 3 // 4, "max_host_bytes": x.size * 9 // 8}
    index = wb.build_index(x, recall=0.9, device=device, **limits)
    assert (index.storage, index.refine_on) == ("rabitq", "host") and index.refine <= 8
    assert index.nbytes <= limits["max_bytes"] and x.size <= index.host_nbytes <= limits["max_host_bytes"]
    assert recall_of(index, fresh, x) > 0.89


@pytest.mark.gpu
def test_without_limits_build_index_takes_what_the_card_has_free(vectors, monkeypatch):
    x = vectors(4000, 0, 8) @ vectors(8, 2, 128)
    monkeypatch.setattr("warpbook.index.building.available_bytes", lambda enough: x.size)
    index = wb.build_index(x, recall=0.97, device="cuda")
    assert index.nbytes < x.size <= index.host_nbytes
    monkeypatch.setattr("warpbook.index.building.available_bytes", lambda enough: 1000)
    with pytest.raises(MemoryError, match="750 bytes that cuda:0 has free"):
        wb.build_index(x, device="cuda")


def test_build_index_names_a_bad_row(device, x):
    x[3001, 2] = np.inf
    with pytest.raises(ValueError, match="row 3001 of x"):
        wb.build_index(x, device=device)
