"""`refine` on every IVF index, with the full rows in any storage and either place."""

import copy

import numpy as np
import pytest

import warpbook as wb
from warpbook.index.ivf import fetching, store

STORAGES = {"float32": 0, "float16": 2e-3, "int8": 0.03}  # and the most that each loses of a value


def made(device, kind, dim=19, metric="l2", **options):
    x = np.random.default_rng(9).standard_normal((400, dim), np.float32)
    if kind == "pq":
        index = wb.IVFPQIndex(dim, 6, 1 if dim % 2 else 4, 4, metric=metric, rotate=True, device=device, **options)
    else:
        index = wb.IVFIndex(dim, 6, metric, kind, device=device, **options)
    index.train(x)
    return index


def costs_of(rows, queries, metric):
    return np.square(queries[:, None] - rows.astype(np.float64)).sum(axis=2) if metric == "l2" else -queries @ rows.T


@pytest.mark.sanitize
@pytest.mark.parametrize("refine_on", ["device", "host"])
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("kind", "dim", "metric"), [("int8", 19, "l2"), ("pq", 32, "inner_product")])
def test_the_shortlist_is_ordered_by_the_full_rows(device, vectors, monkeypatch, kind, dim, metric, storage, refine_on):
    monkeypatch.setattr(fetching, "FEW_ROWS", 100)  # so that whole batches share their rows, and small chunks do not
    plain = made(device, kind, dim, metric)
    refined = made(device, kind, dim, metric, refine=4, refine_storage=storage, refine_on=refine_on)
    x, queries, sign = vectors(700, dim), vectors(9, dim, seed=1), 1 if metric == "l2" else -1
    plain.add(x)
    stored = refined.reconstruct(refined.add(x))
    assert np.abs(stored - x).max() <= STORAGES[storage]
    costs = costs_of(stored, queries, metric)
    for options in ({"nprobe": 2}, {"nprobe": 2, "max_memory": 20_000}, {"nprobe": 6, "allow": np.arange(0, 700, 9)}):
        shortlist = plain.search(queries, 20, **options)[1]
        own = np.take_along_axis(costs, shortlist, axis=1)
        distances, ids = refined.search(queries, 5, **options)
        np.testing.assert_array_equal(ids, np.take_along_axis(shortlist, own.argsort(axis=1)[:, :5], axis=1))
        np.testing.assert_allclose(sign * distances, np.sort(own)[:, :5], 1e-5, 1e-5)

    limit, denied = np.sort(costs, axis=None)[99:101].mean(), [wb.IdSet([row.argmin()]) for row in costs]
    np.put_along_axis(costs, costs.argmin(axis=1)[:, None], np.inf, axis=1)
    offsets, _, ids = refined.range_search(queries, sign * limit, deny=denied, nprobe=6, max_memory=60_000)
    assert [sorted(own) for own in np.split(ids, offsets[1:-1])] == [list(np.flatnonzero(row < limit)) for row in costs]


@pytest.mark.parametrize("storage", STORAGES)
def test_the_host_holds_what_the_device_would_through_any_change(device, vectors, saved, storage):
    here, there = (made(device, "pq", 32, refine=3, refine_storage=storage, refine_on=on) for on in ("device", "host"))
    queries = vectors(6, 32, seed=9)
    for change in (
        lambda index: index.reserve(500),
        lambda index: index.add(vectors(600, 32)),
        lambda index: index.upsert(3 * vectors(40, 32, seed=1), np.arange(580, 620)),
        lambda index: index.remove(np.arange(0, 600, 3)),
        lambda index: index.tune(0.3, queries=vectors(60, 32, seed=2)),
        lambda index: index.retrain(9),
    ):
        assert np.array_equal(change(here), change(there))
        for twin in (there, wb.load_index(saved(there), device=device), copy.deepcopy(there)):
            assert (twin.refine, twin.refine_storage, twin.refine_on) == (3, storage, "host")
            np.testing.assert_equal(twin.search(queries, 5), here.search(queries, 5))
            np.testing.assert_equal(
                twin.range_search(queries, 40.0, nprobe=3), here.range_search(queries, 40.0, nprobe=3)
            )
    full_bytes = len(there) * 32 * np.dtype(storage).itemsize
    assert here.host_nbytes == 0 and full_bytes <= there.host_nbytes < 1.5 * full_bytes
    assert there.nbytes < here.nbytes - full_bytes / 2 and "refine_on='host'" in repr(there)
    there.reset()
    assert there.host_nbytes == 0


def test_churn_does_not_fill_the_host(device, vectors):
    index = made(device, "int8", refine=2, refine_on="host")
    ids = index.add(x := vectors(400, 19))
    for seed in range(12):
        index.upsert(vectors(100, 19, seed), ids[:100])
    assert index.host_nbytes < 1.6 * x.nbytes
    np.testing.assert_array_equal(index.reconstruct(ids), np.vstack([vectors(100, 19, 11), x[100:]]))


def test_a_failed_add_leaves_the_host_rows_as_they_were(device, vectors, saved, monkeypatch):
    index = made(device, "int8", refine=2, refine_storage="float16", refine_on="host")
    index.add(vectors(50, 19))
    before, x = saved(index), vectors(300, 19, seed=1)
    x[-1, 0] = 1e6
    monkeypatch.setattr(store, "SMALL_BYTES", 0)
    with pytest.raises(ValueError, match="infinite in int8 or float16"):
        index.add(x, max_memory=50_000)
    assert saved(index) == before


@pytest.mark.parametrize("storage", STORAGES)
def test_faiss_gives_the_same_answers_from_the_file(device, vectors, saved, storage):
    faiss = pytest.importorskip("faiss")
    index, queries = made(device, "float16", refine=2, refine_storage=storage, refine_on="host"), vectors(9, 19, seed=1)
    index.add(vectors(300, 19), np.arange(300) * 5)
    index.nprobe = 3
    theirs = faiss.deserialize_index(np.frombuffer(saved(index), np.uint8))
    back = wb.load_index(faiss.serialize_index(theirs).tobytes(), device=device)
    for other in (theirs, back):
        np.testing.assert_array_equal(other.search(queries, 5)[1], index.search(queries, 5)[1])


@pytest.mark.sanitize
@pytest.mark.parametrize(("kind", "metric"), [("rabitq", "l2"), ("rabitq", "inner_product"), ("pq", "l2")])
def test_a_shortlist_grows_until_the_recall_holds(device, vectors, kind, metric):
    """All lists are probed, so each miss is the shortlist's."""
    options = {"bits": 1} if kind == "rabitq" else {}
    index, x = made(device, kind, 32, metric, refine=2, refine_on="host", **options), vectors(2000, 32)
    costs = costs_of(index.reconstruct(index.add(x)), queries := vectors(30, 32, seed=1), metric)
    order = costs.argsort(axis=1)
    for k, hidden in (3, 0), (10, 0), (60, 0), (10, 200):
        deny, true = [wb.IdSet(own[:hidden]) for own in order], order[:, hidden : hidden + k, None]
        fixed, found = (index.search(queries, k, nprobe, deny=deny)[1] for nprobe in (6, None))
        assert (fixed[:, None] == true).any(axis=2).mean() < 0.8
        assert (found[:, None] == true).any(axis=2).mean() >= 0.95
    np.testing.assert_array_equal(index.search(queries[:4], k, deny=deny[:4], max_memory=100_000)[1], found[:4])


@pytest.mark.filterwarnings("error")
def test_tuning_counts_on_shortlists_that_grow(device, vectors):
    index, x, queries = made(device, "rabitq", 32, bits=1, refine=1), vectors(1000, 32), vectors(300, 32, seed=1)
    index.add(x)
    assert index.tune(0.9, queries=queries[:200]) >= 0.9
    true = costs_of(x, queries[200:], "l2").argsort(axis=1)[:, :10, None]
    assert (index.search(queries[200:], 10)[1][:, None] == true).any(axis=2).mean() >= 0.9


def test_exact_codes_need_no_longer_shortlist(device, vectors, monkeypatch):
    monkeypatch.setattr("warpbook.index.shortlists.grown", None)
    (index := made(device, "float16", refine=1)).add(vectors(700, 19))
    assert (index.search(vectors(9, 19, seed=1), 30)[1] >= 0).all()


@pytest.mark.parametrize(("rows", "copies"), [(60, 30), (1, 1800)])
def test_a_shortlist_sees_past_copies(device, vectors, rows, copies):
    x, queries = vectors(rows, 19), vectors(20, 19, seed=1)
    (index := made(device, "rabitq", bits=1, refine=1)).add(np.tile(x, (copies, 1)))
    assert (index.search(queries, 5)[1] % rows == costs_of(x, queries, "l2").argmin(axis=1)[:, None]).mean() >= 0.95


def test_bad_arguments():
    for message, options in [
        ("refine_storage is 'pq'", {"refine": 2, "refine_storage": "pq"}),
        ("refine_on is 'disk'", {"refine": 2, "refine_on": "disk"}),
        ("refine is 0, so no full vectors", {"refine_on": "host"}),
    ]:
        with pytest.raises(ValueError, match=message):
            wb.IVFIndex(8, 2, **options)


@pytest.mark.parametrize("refine_on", ["device", "host"])
def test_searches_that_come_again_answer_as_a_batch_does(device, vectors, refine_on):
    index, queries = made(device, "rabitq", refine=3, refine_storage="int8", refine_on=refine_on), vectors(4, 19, 1)
    index.nprobe = 3
    for change in (lambda: index.add(vectors(300, 19)), lambda: index.remove(index.search(queries, 1)[1])):
        change()
        for deny in None, index.search(queries, 2)[1].ravel(), [0]:  # one recording serves both masks
            alone = [index.search(query[None], 5, deny=deny) for query in queries]
            together = index.search(queries, 5, deny=deny, max_memory=10**8)
            np.testing.assert_equal([np.vstack(part) for part in zip(*alone, strict=True)], together)
    with pytest.raises(ValueError, match="NaN"):
        index.search(np.nan * queries[:1], 5)
