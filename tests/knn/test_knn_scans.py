"""The int8 scan and the later steps give the oracle's bits, and ordinary data never reaches the last resort."""

import pickle

import numpy as np
import pytest

import warpbook as wb
from warpbook.datasets import blobs
from warpbook.datasets.synthetic import hard_vectors
from warpbook.ops.knn import collectors, gpu, packing, plan

pytestmark = pytest.mark.gpu
METRICS = ["l2", "inner_product", "cosine"]


@pytest.fixture
def steps(monkeypatch):
    """Lists what is packed, as "int8", "float16" or "neighbourhoods", and "every row" for each last resort."""
    taken = []

    def spy(owner, name, label):
        original = getattr(owner, name)

        def spied(*arguments, **options):
            taken.append(label(*arguments))
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, spied)

    spy(packing, "pack", lambda *arguments: "int8" if arguments[4] == 1 else "float16")
    spy(packing, "pack_parts", lambda *_: "neighbourhoods")
    for collector in (collectors.BestK, collectors.InRange):
        spy(collector, "take_all", lambda *_: "every row")
    return taken


def clusters(rng, count, centres, dim=16, spread=1e-5):
    middles = 100 * np.random.default_rng(1).normal(size=(centres, dim))
    return np.float32(middles[np.arange(count) % centres] + 100 * spread * rng.normal(size=(count, dim)))


@pytest.mark.sanitize
@pytest.mark.parametrize(("queries", "rows", "dim", "k"), [(17, 1025, 132, 3), (257, 300, 132, 1), (9, 700, 772, 9)])
def test_ragged_sizes_in_int8(gpu_path, int8, steps, check, queries, rows, dim, k):
    check(gpu_path, blobs(queries, dim, seed=1), blobs(rows, dim), k)
    assert set(steps) == {"int8"}


@pytest.mark.parametrize("metric", METRICS)
def test_int8_with_clipped_rows_and_queries(int8, check, rng, metric):
    queries, rows = np.float32(rng.standard_t(2, (20, 16))), np.float32(rng.standard_t(2, (3000, 16)))
    check("cuda", np.concatenate([queries, 50 * queries[:2], rows[np.argsort(abs(rows).max(1))[-9:]]]), rows, 5, metric)


def test_int8_rounding_errors_that_all_point_one_way(int8, check, rng):
    """The peaks make the scale 1, and the other values lie just short of half-way between two integers."""
    rows = (rng.integers(20, 22, (2001, 16)) + 0.499) * rng.choice([-1, 1], (2001, 1))
    rows[:, 0], rows[np.arange(2001) % 3 == 0] = 127 * np.sign(rows[:, 0]), 0
    for metric in METRICS:
        check("cuda", np.float32(rows[1:31]), np.float32(rows), 10, metric)


@pytest.mark.parametrize(("kind", "chosen"), [("clusters", "int8"), ("massive_columns", "float16")])
def test_the_trial_chooses_the_precision(scanning, steps, check, monkeypatch, kind, chosen):
    monkeypatch.setattr(plan, "MIN_INT8_PRODUCTS", 0)
    monkeypatch.setattr(plan, "MEASURING_COST", 1000)
    vectors = hard_vectors(kind, 1020, 132)
    vectors[:, 0] *= 1 if kind == "clusters" else 1000
    check("cuda", vectors[:20], vectors[20:], 1)
    assert steps == ["int8", chosen]


@pytest.mark.parametrize("sources", [2, 4])
def test_the_trial_sees_every_source_of_rows_that_take_turns(scanning, monkeypatch, sources):
    rows, pack, seen = blobs(8192, 132), packing.pack, []
    rows[:, 0] = np.arange(len(rows)) % sources
    monkeypatch.setattr(plan, "MIN_INT8_PRODUCTS", 0)
    monkeypatch.setattr(packing, "pack", lambda card, x, *a, **k: seen.append(x.get()) or pack(card, x, *a, **k))
    wb.knn(rows[:20], rows, 1, device="cuda")
    assert len(seen[0]) < len(rows) and len(set(seen[0][:, 0])) == sources


@pytest.mark.sanitize
def test_tight_clusters_are_searched_in_neighbourhoods(gpu_path, crowding, steps, check, rng):
    check(gpu_path, clusters(rng, 140, 3), clusters(rng, 1500, 3), 4)
    assert steps == ["float16", "neighbourhoods"]


@pytest.mark.parametrize("sources", [range(10), [0, 0, 1, 0, 2]], ids=["in turn", "one has most"])
def test_no_cluster_sets_a_scale_that_the_others_outgrow(crowding, steps, check, monkeypatch, rng, sources):
    monkeypatch.setattr(plan, "MIN_SCANNED_QUERIES", 1)
    queries, rows = (clusters(rng, 10 * n, 10)[10 * np.arange(n) + np.resize(sources, n)] for n in (200, 6400))
    check("cuda", queries, rows, 4)
    assert steps == ["float16", "neighbourhoods"]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["cone", "massive_columns", "one_hot", "near_duplicates", "tight", "far", "places"])
def test_hard_kinds_are_never_measured_in_full(crowding, steps, check, monkeypatch, kind, metric):
    monkeypatch.setattr(plan, "MIN_SCANNED_QUERIES", 1)  # or a few doubts would rightly be measured
    vectors = hard_vectors(kind, 8020, 16)
    check("cuda", vectors[:20], vectors[20:], 10, metric)
    assert "every row" not in steps


@pytest.mark.sanitize
@pytest.mark.parametrize("metric", METRICS)
def test_copies_and_zeros_cost_no_full_measuring(crowding, steps, check, monkeypatch, rng, metric):
    monkeypatch.setattr(plan, "too_many_candidates", lambda *_: True)
    monkeypatch.setattr(plan, "WIDENING", 1)
    rows, copied = blobs(2000, 16), 3 * blobs(1, 16, seed=1)[0]
    rows[rng.random(2000) < 0.3], rows[rng.random(2000) < 0.3] = 0, copied
    check("cuda", np.float32([0 * copied] * 9 + [copied] * 9 + list(copied + blobs(9, 16) / 9)), rows, 7, metric)
    assert "every row" not in steps


def test_neighbourhoods_beyond_memory_are_taken_in_spans(crowding, steps, same, oracle, rng):
    queries, rows = clusters(rng, 20, 2), clusters(rng, 16_000, 2)
    index = wb.FlatIndex(16, device="cuda")
    index.add(rows)
    same(index.search(queries, 5, max_memory=1_000_000), oracle(queries, rows, 5))
    assert steps.count("neighbourhoods") > 1 and "every row" not in steps


@pytest.mark.sanitize
def test_ties_among_distinct_rows_reach_the_last_resort(crowding, steps, check, rng):
    check("cuda", np.zeros((20, 16), np.float32), np.float32(rng.choice([-1, 1], (6000, 16))), 5)
    assert steps[-1] == "every row"


def test_a_range_within_tight_clusters(crowding, steps, same, rng):
    queries, rows = clusters(rng, 20, 3), clusters(rng, 3000, 3)
    found = wb.range_search(queries, rows, 1.5e-5, device="cuda")
    same(found, wb.range_search(queries, rows, 1.5e-5, device="cpu"))
    assert len(found[2]) > 100 and steps == ["float16", "neighbourhoods"]


@pytest.mark.sanitize
def test_a_k_that_spills_from_shared_memory(scanning, steps, check, monkeypatch):
    monkeypatch.setenv("WARPBOOK_ARCH", "75")
    check("cuda", blobs(2, 4, seed=1), blobs(13_000, 4), 3200)
    assert steps == ["float16"]


def test_an_index_scans_its_small_copy_for_one_query(int8, steps, same, oracle):
    rows, index = blobs(2000, 132), wb.FlatIndex(132, device="cuda")
    index.add(rows)
    same(index.search(rows[:1] + 1, 5), oracle(rows[:1] + 1, rows, 5))
    assert set(steps) == {"int8"} and index.nbytes < 2048 * (4 * 132 + 2 * 192)


def test_the_first_release_s_tiles_unpickle():
    """They were a tuple, which an index now discards."""
    assert pickle.loads(b"\x80\x02cwarpbook.ops.knn.filtered\nPacked\n(NNNNt\x81.") is not None


@pytest.mark.gpu
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_a_planned_search_follows_its_queries(metric, monkeypatch):
    """Later searches reuse the first one's plan, and one that needs more than a single scan goes the ordinary way."""
    ordinary, search = [], gpu._nearest
    monkeypatch.setattr(gpu, "_nearest", lambda *given: ordinary.append(1) or search(*given))
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((40_000, 64), "float32")
    rows[:20_000] = rows[0] + 1e-5 * rows[20_000:]
    index = wb.FlatIndex(64, metric=metric, device="cuda")
    index.add(rows)
    far = -rows[0] + rng.standard_normal((3, 40, 64), "float32") / 2
    for queries, so_far in [(far[0], 0), (far[1], 0), (rows[:40], 1), (far[2], 1)]:
        np.testing.assert_array_equal(index.search(queries, 7), wb.knn(queries, rows, 7, metric=metric, device="cpu"))
        assert len(ordinary) == so_far
    far[0, 5, 1] = np.nan
    with pytest.raises(ValueError, match="row 5 of queries"):
        index.search(far[0], 3)
