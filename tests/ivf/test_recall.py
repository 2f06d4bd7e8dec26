"""Searches keep their recall whatever the queries, k and filter, and an answer depends on nothing but its query."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest

import warpbook as wb
from warpbook.index import layers
from warpbook.index.ivf import plan
from warpbook.index.ivf.quantizer import Quantizer
from warpbook.runtime.arrays import to_host

ROWS = 8000


@pytest.fixture(autouse=True)
def fewer_queries(monkeypatch):
    monkeypatch.setattr("warpbook.index.recall.SAMPLED_QUERIES", 400)


def documents(rows, seed=0):
    """On 60 topics, in 24 dimensions."""
    random, topics = np.random.default_rng([1, seed]), np.random.default_rng(0).standard_normal((60, 24))
    return (topics[random.integers(60, size=rows)] + 0.6 * random.standard_normal((rows, 24))).astype(np.float32)


def questions(rows):
    """Between the topics."""
    return 0.4 * np.random.default_rng(2).standard_normal((rows, 24), np.float32)


def filled(index, x, ids=None):
    index.train(x)
    index.add(x, ids)
    return index


def distances_of(queries, x):
    queries, x = queries.astype(np.float64), x.astype(np.float64)
    return np.square(queries).sum(axis=1)[:, None] + np.square(x).sum(axis=1) - 2 * queries @ x.T


def recall_of(found, true):
    """By distance. `found` holds row numbers, and `true` every distance, infinite where a row is not allowed."""
    limits = np.sort(true, axis=1)[:, found.shape[1] - 1, None]
    return ((np.take_along_axis(true, found, axis=1) <= limits + 1e-6 * np.abs(limits)) & (found >= 0)).mean()


def assert_recall_holds(index, x, rows, others, least):
    for queries in (rows, others):
        true = distances_of(queries, x)
        for k in (1, 10, 100):
            assert recall_of(index.search(queries, k)[1], true) >= least - 0.03 * (k == 1), k
    true, denied = distances_of(rows, x), np.argsort(distances_of(rows, x), axis=1)[:, :300]
    radius = np.quantile(true, 100 / len(x))
    asked = 1 - radius / 2 if index.metric == "cosine" else radius
    assert len(index.range_search(rows, asked)[2]) >= 0.9 * (true < radius).sum()
    np.put_along_axis(true, denied, np.inf, axis=1)
    assert recall_of(index.search(rows, 10, deny=[wb.IdSet(own) for own in denied])[1], true) >= least


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("storage", ["float16", "pq"])
def test_recall_holds_for_any_queries_k_and_filter(device, storage, tuned):
    if storage == "pq":
        index = filled(wb.IVFPQIndex(24, 200, 12, 6, refine=8, device=device), x := documents(ROWS))
    else:
        index = filled(wb.IVFIndex(24, 200, storage=storage, device=device), x := documents(ROWS))
    if tuned:
        assert 0.95 <= index.tune() <= 1
        assert recall_of(index.search(questions(100), 10, index.nprobe)[1], distances_of(questions(100), x)) < 0.8
    assert_recall_holds(index, x, documents(100, seed=1), questions(100), 0.93)


def test_coarse_product_codes_do_not_make_a_refined_index_stop_early(device):
    x, queries = np.split(np.random.default_rng(0).standard_normal((6300, 12), np.float32), [6000])
    index = filled(wb.IVFPQIndex(12, 200, 1, 4, refine=200, device=device), x)
    assert recall_of(index.search(queries, 10)[1], distances_of(queries, x)) >= 0.95


def test_recall_holds_on_sift(device, sift):
    x, queries = sift.base.astype(np.float32), sift.queries.astype(np.float32)
    index = filled(wb.IVFIndex(128, 256, device=device), x)
    index.tune()
    assert_recall_holds(index, x, queries, np.random.default_rng(0).permuted(queries, axis=1), 0.93)


@pytest.mark.parametrize(("model", "metric"), [("minilm", "l2"), ("e5", "cosine")])
def test_recall_holds_on_word_embeddings(device, request, model, metric):
    words = request.getfixturevalue(model)[2000:7200]
    words = words / np.linalg.norm(words, axis=1, keepdims=True) if metric == "cosine" else words
    (x, asked), between = np.split(words, [5000]), words[5000:5060] - words[5100:5160]
    index = filled(wb.IVFIndex(384, 128, metric, "float16", device=device), x)
    assert_recall_holds(index, x, asked[:60], between / np.linalg.norm(between, axis=1, keepdims=True), 0.93)


@pytest.mark.parametrize("tuned", [False, True])
def test_recall_holds_with_duplicates(device, tuned):
    x = np.repeat(documents(1500), np.random.default_rng(0).choice([1, 1, 2, 12], 1500), axis=0)
    index = filled(wb.IVFIndex(24, 150, device=device), x)
    if tuned:
        index.tune()
    assert_recall_holds(index, x, documents(100, seed=1), questions(100), 0.93)


def test_a_rule_is_fitted_once_and_again_after_a_large_change(device, saved):
    index, queries = filled(wb.IVFIndex(24, 100, device=device), documents(3000)), questions(30)
    before = saved(index)
    index.search(queries, 10)
    assert saved(index) == before
    index.add(documents(500, seed=2))
    assert layers.probing_of(index).rows == 3000
    np.testing.assert_equal(copy.deepcopy(index).search(queries, 10), index.search(queries, 10))
    index.add(documents(500, seed=3))
    assert layers.probing_of(index).rows == 4000
    index.remove(np.arange(1000))
    before = layers.probing_of(index)
    assert before.rows == 3000
    for batch in range(2):  # neither replaces enough by itself, and a copy must remember the first
        index = copy.deepcopy(index)
        assert layers.probing_of(index).general == before.general
        index.upsert(questions(1000)[batch::2], np.arange(1000, 2000)[batch::2])
    assert len(index) == 3000 and layers.probing_of(index).general != before.general


def test_recall_holds_among_rows_that_are_unlike_the_trainings(device):
    index, later = filled(wb.IVFIndex(24, 256, device=device), x := documents(ROWS)), documents(2200, seed=2) + 1
    index.add(later[200:])
    true = distances_of(later[:200], np.vstack([x, later[200:]]))
    assert recall_of(index.search(later[:200], 100)[1], true) >= 0.95
    np.put_along_axis(true, denied := true.argsort(axis=1)[:, :100], np.inf, axis=1)
    assert recall_of(index.search(later[:200], 10, deny=[wb.IdSet(own) for own in denied])[1], true) >= 0.92


def test_recall_holds_after_removals_and_growth(device):
    index, x = filled(wb.IVFIndex(24, 200, device=device), documents(ROWS)), documents(ROWS)
    index.tune()
    assert index.remove(np.flatnonzero(np.arange(ROWS) % 16)) == ROWS * 15 // 16
    true = np.where(np.arange(ROWS) % 16, np.inf, distances_of(queries := documents(100, seed=1), x))
    assert recall_of(index.search(queries, 10)[1], true) >= 0.94
    index.add(later := questions(3100)[100:])
    true = np.hstack(
        [np.where(np.arange(ROWS) % 16, np.inf, distances_of(questions(100), x)), distances_of(questions(100), later)]
    )
    assert recall_of(index.search(questions(100), 10)[1], true) >= 0.94


@pytest.mark.sanitize
@pytest.mark.parametrize("nprobe", [None, 3])
@pytest.mark.parametrize(("kind", "metric"), [("int8", "l2"), ("float32", "inner_product"), ("refined", "l2")])
def test_an_answer_does_not_depend_on_its_batch(device, monkeypatch, kind, metric, nprobe):
    monkeypatch.setattr("warpbook.index.ivf.sampling.FEWEST_ROWS", 2000)
    x, queries = documents(2000), np.vstack([documents(4, seed=1), questions(3)])
    if kind == "refined":
        index = filled(wb.IVFPQIndex(24, 150, 4, 4, refine=2, rotate=True, id_storage="host", device=device), x)
    else:
        index = filled(wb.IVFIndex(24, 150, metric, kind, device=device), x)
    random, nearest = np.random.default_rng(0), np.argsort(distances_of(queries[:1], x)[0])
    sets = [wb.IdSet(ids) for ids in (random.permutation(2000)[:1700], nearest[1000:], nearest[-40:], nearest[:3], [])]
    for name in ("allow", "deny"):
        own = [sets[number % len(sets)] for number in range(len(queries))]
        together = index.search(queries, 5, nprobe, **{name: own})
        for route in ("scan", "measure", "decode", *["sweep"] * (device != "cpu")):
            monkeypatch.setattr(
                plan, "all_lists_route", lambda _, rows, *sizes, route=route, **device: route if rows else "scan"
            )
            for number, id_set in enumerate(own):
                distances, ids = index.search(queries[number : number + 1], 5, nprobe, **{name: id_set})
                np.testing.assert_array_equal(ids[0], together[1][number])
                np.testing.assert_allclose(distances[0], together[0][number], rtol=1e-6 * (device == "cpu"))
                assert (ids != -1).sum() == min(5, len(id_set) if name == "allow" else 2000 - len(id_set))
    np.testing.assert_equal(index.search(queries, 5, nprobe, max_memory=30_000)[1], index.search(queries, 5, nprobe)[1])


def test_the_exact_search_of_the_last_round_leaves_near_ties_to_the_scan(device, monkeypatch):
    """From so far away, float32 distances tie in droves, and each way of summing them breaks the ties differently."""
    index, queries = filled(wb.IVFIndex(24, 4, storage="int8", device=device), documents(600)), 3e6 * questions(20)
    monkeypatch.setattr(plan, "all_lists_route", lambda *sizes, **device: "decode")
    np.testing.assert_equal(index.search(queries, 5), index.search(queries, 5, nprobe=4))


def by_hand(index, contents, queries, k, rule):
    """Each query's probes and ids, from the index's file and in float64."""
    held, queries = contents(index), queries.astype(np.float64)
    costs = distances_of if index.metric == "l2" else lambda queries, x: -queries @ x.T
    for query, centres, true in zip(queries, costs(queries, held.file.centres), costs(queries, held.rows), strict=True):
        rank, ordered = centres.argsort().argsort()[held.labels], np.sort(centres)
        limit, last = (
            np.sort(np.where(rank < rule.first, true, np.inf))[max(k, rule.watched) - 1],
            ordered[rule.first - 1],
        )
        most = 0 if index.metric == "l2" else np.linalg.norm(query) * np.linalg.norm(held.file.centres[0])
        reach = (limit * rule.scale - last) / (centres.mean() - last)
        flatness = (max(limit * rule.scale, ordered[0]) + most) / (last - ordered[0])
        flatness *= max(1, (ordered[0] + most) / (most or 1) / rule.remote)
        more = [probes for most_reach, most_flat, probes in rule.steps if reach > most_reach and flatness > most_flat]
        nprobe = index.nlist if limit == np.inf else max([rule.first, *more])
        yield nprobe, held.ids[np.argsort(np.where(rank < nprobe, true, np.inf))[:k]]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("storage", "dim", "metric"),
    [("int8", 24, "l2"), ("float16", 150, "l2"), ("float32", 136, "inner_product"), ("pq", 24, "l2")],
)
def test_a_query_takes_the_probes_that_its_rule_gives(path, contents, monkeypatch, storage, dim, metric):
    turn = np.linalg.qr(np.random.default_rng(3).standard_normal((dim, 24)))[0].T.astype(np.float32)
    options = {"metric": metric, "device": path}
    index = (
        wb.IVFPQIndex(dim, 70, 12, 4, **options)
        if storage == "pq"
        else wb.IVFIndex(dim, 70, storage=storage, **options)
    )
    queries = np.vstack([documents(40, seed=1), questions(30), 3 * questions(10)]) @ turn
    rule = layers.probing_of(filled(index, documents(2100) @ turn)).general
    monkeypatch.setattr(plan, "select_team", lambda queries, k, card: 64 if k < 20 else 128)
    for k in (1, 25):
        stops, expected = zip(*by_hand(index, contents, queries, k, rule), strict=True)
        assert len(set(stops)) >= 3
        for _ in range(3 if k == 1 else 1):  # the second is recorded, and the third repeats that
            np.testing.assert_array_equal(index.search(queries, k)[1], expected)
    for few in np.unique(stops, return_index=True)[1][:, None], [[0, -1, -20]]:  # which are scored directly
        for some in few:
            np.testing.assert_array_equal(index.search(queries[some], k)[1], np.array(expected)[some])
    monkeypatch.setattr(plan, "candidates_for", lambda k: 20)  # for which many have no room
    np.testing.assert_array_equal(index.search(queries[1:], k)[1], expected[1:])


@pytest.mark.parametrize(
    ("kind", "metric", "dim"), [("float16", "l2", 24), ("int8", "cosine", 21), ("rabitq", "cosine", 21)]
)
def test_a_search_that_comes_again_gives_the_same(device, monkeypatch, kind, metric, dim):
    xp, options = np if device == "cpu" else pytest.importorskip("cupy"), {"device": device}
    options |= {"bits": 1, "refine": 2, "refine_storage": "int8", "refine_on": "host"} if kind == "rabitq" else {}
    index = filled(wb.IVFIndex(dim, 70, metric, kind, **options), documents(2100)[:, :dim])
    index.remove(np.arange(40))
    queries = np.vstack([documents(5, seed=1), questions(4)])[:, :dim]
    best = index.search(queries, 3)[1]
    denied, allowed = [wb.IdSet(own) for own in best], wb.IdSet(np.arange(300, 2100))
    filters = (lambda some: {}), (lambda some: {"allow": allowed, "deny": denied[some]})
    for filter, room in zip(filters, (2048, 12), strict=True):
        monkeypatch.setattr(plan, "candidates_for", lambda k, room=room: room)
        expected = index.search(queries, 3, max_memory=1 << 26, **filter(slice(None)))[1]
        for size, place in ((1, np.array), (2, xp.asarray)):
            for some in (slice(start, start + size) for start in range(0, 9, size)):
                found = index.search(given := place(queries[some]), 3, **filter(some))[1]
                np.testing.assert_array_equal(to_host(found), expected[some])
                np.testing.assert_array_equal(to_host(given), queries[some])
    one = queries[-1:]
    for _ in range(2):  # what it has kept serves neither another setting nor another state
        for _ in range(3):
            again = index.search(one, 3)[1]
        np.testing.assert_array_equal(again, index.search(one, 3, max_memory=1 << 26)[1])
        index.remove(again[0])
        assert not np.isin(index.search(one, 3)[1], again).any()
        for _ in range(3):
            index.search(one, 3)
        index.nprobe = 1
    for _ in range(3):
        index.search(one, 3)
    with pytest.raises(ValueError, match="queries"):
        index.search(np.full((1, dim), np.nan, np.float32), 3)


@pytest.mark.sanitize
@pytest.mark.parametrize(("metric", "radius"), [("l2", 22), ("inner_product", 9)])
def test_a_radius_finds_the_same_rows_in_any_batch(device, monkeypatch, metric, radius):
    index = filled(wb.IVFIndex(24, 70, metric, "int8", device=device), documents(2100))
    queries, denied = (
        np.vstack([documents(5, seed=1), 2 * questions(3)]),
        [wb.IdSet(np.arange(n, 2100, 90)) for n in range(8)],
    )
    alone = [index.range_search(query[None], radius, deny=[own])[2] for query, own in zip(queries, denied, strict=True)]
    assert sum(map(len, alone)) > 100
    for room in (2048, 12):  # for candidates
        monkeypatch.setattr(plan, "candidates_for", lambda k, room=room: room)
        offsets, _, ids = index.range_search(queries, radius, deny=denied)
        np.testing.assert_equal(np.split(ids, offsets[1:-1]), alone)


def test_a_search_gives_k_rows_whenever_there_are_as_many(device):
    index = filled(wb.IVFIndex(24, 200, device=device), documents(2000))
    index.tune(0.5, k=1, queries=documents(300, seed=1))
    for k in (1, 40, 400, 2000):
        assert (index.search(documents(5, seed=2), k)[1] != -1).all()


def test_what_fixes_the_probes_and_what_is_saved(device):
    index, queries = filled(wb.IVFIndex(24, 100, device=device), documents(3000)), questions(30)
    assert index.recall == 0.95 and "recall=0.95" in repr(index)
    index.tune(0.9)
    index.save(file := io.BytesIO())
    for twin in (
        wb.load_index(file.getvalue(), device=device),
        copy.deepcopy(index),
        pickle.loads(pickle.dumps(index)),
    ):
        assert (twin.recall, twin.nprobe) == (0.9, index.nprobe)
        np.testing.assert_array_equal(twin.search(queries, 10)[1], index.search(queries, 10)[1])
    fixed = index.search(queries, 10, index.nprobe)[1]
    assert (fixed != index.search(queries, 10)[1]).any()
    faiss = pytest.importorskip("faiss")
    theirs = faiss.deserialize_index(np.frombuffer(file.getvalue(), np.uint8))
    index.nprobe = index.nprobe
    for twin in (index, copy.deepcopy(index), wb.load_index(faiss.serialize_index(theirs).tobytes(), device=device)):
        assert twin.recall is None and f"nprobe={index.nprobe}" in repr(twin)
        np.testing.assert_array_equal(twin.search(queries, 10)[1], fixed)
    index.recall = 1
    assert recall_of(index.search(queries, 10)[1], distances_of(queries, documents(3000))) == 1
    with pytest.raises(ValueError, match="recall is 2"):
        index.recall = 2


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(("copies", "rows_per_id"), [(12, 1), (1, 1500)])
def test_tune_measures_truly_with_copies_and_repeated_ids(device, copies, rows_per_id, given):
    random = np.random.default_rng(0)
    x, fresh = (random.standard_normal((rows, 10), np.float32) for rows in (6000 // copies, 400))
    x, ids = np.tile(x, (copies, 1)), np.arange(6000) // rows_per_id
    index, numbered = (filled(wb.IVFIndex(10, 100, device=device), x, own) for own in (ids, None))
    measured = index.tune(0.9, x=x, ids=ids) if given else index.tune(0.9)
    numbered._probing, true = index._probing, distances_of(fresh, x)
    assert recall_of(numbered.search(fresh, 10)[1], true) >= measured - 0.03
    assert recall_of(numbered.search(fresh, 10, index.nprobe)[1], true) >= 0.86


def test_tune_allows_for_few_queries(device):
    random = np.random.default_rng(0)
    x, fresh = (random.standard_normal((rows, 10), np.float32) for rows in (4000, 400))
    index, true = filled(wb.IVFIndex(10, 100, device=device), x), distances_of(fresh, x)
    for count in (1, 5, 20, 20, 20):
        index.tune(0.95, queries=random.standard_normal((count, 10), np.float32))
        assert recall_of(index.search(fresh, 10)[1], true) >= 0.945


def test_build_index_tunes_on_the_queries_that_it_is_given(device, monkeypatch):
    monkeypatch.setattr("warpbook.index.plan.FEW_ROWS", 100)
    x, asked = documents(ROWS), questions(600)
    index, plain = (wb.build_index(x, queries=own, device=device) for own in (asked[:400], None))
    assert index.nprobe > 2 * plain.nprobe
    assert recall_of(index.search(asked[400:], 10)[1], distances_of(asked[400:], x)) >= 0.94
    with pytest.raises(ValueError, match="queries has 3 columns"):
        wb.build_index(x, queries=asked[:, :3], device=device)


@pytest.mark.parametrize("kind", ["float32", "int8", "refined"])
def test_retraining_spreads_the_rows_that_an_index_has_grown_by(device, kind):
    options = {"metric": "cosine", "id_storage": "host", "device": device}
    index = (
        wb.IVFPQIndex(24, 4, 12, 4, refine=9, **options)
        if kind == "refined"
        else wb.IVFIndex(24, 4, storage=kind, **options)
    )
    filled(index, documents(300)).tune(0.9)
    index.add(documents(4000, seed=1) + 1, np.arange(4000) * 7 + 1000)
    index.remove(np.arange(100))
    ids, before = np.sort(index.ids), index.reconstruct(np.sort(index.ids))
    index.retrain()
    assert (index.nlist, index.recall, len(index)) == (64, 0.9, 4200) and index.list_sizes.max() < 400
    np.testing.assert_allclose(index.reconstruct(ids), before, rtol=0, atol=0.01 * (kind == "int8"))
    assert (index.search(before[:50], 1)[1][:, 0] == ids[:50]).all()
    assert index.add(documents(1)).tolist() == [ids[-1] + 1]
    index.nprobe = 8
    index.retrain(16)
    assert (index.nlist, index.nprobe, index.recall) == (16, 2, None)


def test_searches_go_on_during_a_retraining_and_a_failure_changes_nothing(device, saved, monkeypatch):
    index, answers = filled(wb.IVFIndex(24, 4, device=device), x := documents(1000)), []
    before = saved(index)

    def search_and_fail(*arguments):
        other = threading.Thread(target=lambda: answers.append(index.search(x[:3], 1)[1].tolist()))
        other.start()
        other.join(60)
        raise MemoryError

    with pytest.raises(ValueError, match="holds 1,000 vectors; retraining it needs at least 1,001"):
        index.retrain(1001)
    monkeypatch.setattr(Quantizer, "encode", search_and_fail)
    with pytest.raises(MemoryError):
        index.retrain()
    assert answers == [[[0], [1], [2]]] and saved(index) == before
