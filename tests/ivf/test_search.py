"""Searches give the best rows of the probed lists, by every route."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpbook import IVFPQIndex
from warpbook.index.ivf import gpu

RAGGED = [0, 1, 31, 32, 33, 127, 128, 129, 300]


@pytest.mark.parametrize("metric", ["l2", "inner_product", "cosine"])
@pytest.mark.parametrize(("k", "nprobe"), [(1, 1), (10, 3), (129, 9), (1000, 100)])
def test_finds_the_best_of_the_probed_lists(device, synthetic, check_search, vectors, metric, k, nprobe):
    check_search(synthetic(device, RAGGED, 4, 4, 8, metric), vectors(20), k, nprobe)


@pytest.mark.parametrize(("m", "dsub", "nbits"), [(1, 4, 8), (33, 4, 8), (70, 1, 4), (23, 3, 5), (12, 24, 7)])
def test_shapes_of_code(device, synthetic, check_search, force_plan, vectors, m, dsub, nbits):
    for metric in ("l2", "inner_product"):
        index, queries = synthetic(device, RAGGED, m, dsub, nbits, metric), vectors(9, m * dsub)
        expected = check_search(index, queries, 7, 6)
        force_plan(tensor_cores=True, group=8)
        np.testing.assert_equal(index.search(queries, 7, nprobe=6), expected)
        force_plan()


@pytest.mark.sanitize
@pytest.mark.parametrize(("m", "group", "count"), [(4, 8, 257), (80, 8, 65)])
def test_tensor_cores_give_the_bits_of_the_tables(gpu_path, synthetic, force_plan, vectors, m, group, count):
    index, queries = synthetic(gpu_path, [0, 1, 33, 129], m, 4, 8), vectors(count, m * 4)
    force_plan(tensor_cores=False, group=1)
    expected = index.search(queries, 3, nprobe=4)
    force_plan(tensor_cores=True, group=group)
    np.testing.assert_equal(index.search(queries, 3, nprobe=4), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tensor_cores", [False, True])
@pytest.mark.parametrize("group", [1, 2, 4, 8])
def test_every_size_of_group(synthetic, check_search, force_plan, vectors, tensor_cores, group):
    force_plan(tensor_cores=tensor_cores, group=group)
    check_search(synthetic("cuda", [*RAGGED, 2047, 2049, 5000], 4, 4, 8), vectors(5), 50, 11)


@pytest.mark.parametrize("metric", ["l2", "inner_product"])
@pytest.mark.parametrize(
    ("scale", "shift", "query_scale"), [(1, 2**20, 1), (1e9, 0, 1), (1e-9, 0, 1), (1, 0, 1e-20), (1, 0, 1e6)]
)
def test_any_magnitude(device, synthetic, check_search, force_plan, vectors, metric, scale, shift, query_scale):
    force_plan(tensor_cores=True, group=8)
    index = synthetic(device, RAGGED, 4, 4, 8, metric, scale=scale, shift=shift)
    check_search(index, (shift + scale * query_scale * vectors(10)).astype(np.float32), 5, len(RAGGED))


@pytest.mark.parametrize("scale", [1e-18, 1e17])
def test_magnitudes_beyond_the_tensor_cores(device, synthetic, check_search, vectors, monkeypatch, scale):
    monkeypatch.setattr(gpu, "FEW_VISITS", 0)
    check_search(synthetic(device, RAGGED, 4, 4, 8, scale=scale), vectors(10) * np.float32(scale), 5, len(RAGGED))


def test_distances_that_overflow(device, synthetic, vectors):
    index = synthetic(device, [3, 40], 4, 4, 8, code_scale=1e20)
    distances, ids = index.search(vectors(2), 44, nprobe=2)
    assert np.isposinf(distances[:, :43]).all()
    assert (np.sort(ids) == np.arange(-1, 43)).all()
    with pytest.raises(ValueError, match="overflows"):
        index.search(vectors(2) * np.float32(1e30), 1)


@pytest.mark.parametrize("tensor_cores", [False, True])
def test_ties_keep_the_order_of_adding(device, trained, force_plan, vectors, tensor_cores):
    force_plan(tensor_cores=tensor_cores, group=8)
    index, ids = trained(device), np.arange(20_000)[::-1]
    index.add(np.broadcast_to(vectors(1), (len(ids), 16)), ids)
    assert (index.search(vectors(2, seed=1), 200)[1] == ids[:200]).all()


@pytest.mark.parametrize("k", [2049, 4500])
def test_large_k(device, synthetic, check_search, vectors, k):
    check_search(synthetic(device, [2000, 3000, 4500], 4, 4, 8), vectors(2), k, 2)


def test_many_probes(device, synthetic, check_search, vectors):
    check_search(synthetic(device, np.arange(2100) % 3, 4, 4, 8), vectors(2), 10, 2049)


@pytest.mark.parametrize("id_storage", ["int64", "int32", "host"])
def test_a_small_budget_changes_nothing(device, synthetic, vectors, id_storage):
    index, queries = synthetic(device, RAGGED, 4, 4, 8, id_storage=id_storage), vectors(30)
    expected = synthetic(device, RAGGED, 4, 4, 8).search(queries, 40, nprobe=2)
    np.testing.assert_equal(index.search(queries, 40, nprobe=2, max_memory=20_000), expected)


@settings(max_examples=15)
@given(
    sizes=st.lists(st.integers(0, 300), min_size=1, max_size=40).filter(any),
    metric=st.sampled_from(["l2", "inner_product"]),
    by_residual=st.booleans(),
    count=st.integers(1, 70),
    k=st.integers(1, 150),
    nprobe=st.integers(1, 40),
)
def test_any_lists(device, synthetic, check_search, vectors, sizes, metric, by_residual, count, k, nprobe):
    check_search(synthetic(device, sizes, 4, 4, 8, metric, by_residual=by_residual), vectors(count), k, nprobe)


@pytest.mark.parametrize(("metric", "sign"), [("l2", 1), ("inner_product", -1)])
def test_empty_inputs(device, trained, vectors, metric, sign):
    index = trained(device, metric=metric)
    distances, ids = index.search(vectors(40), 3)
    assert (ids == -1).all()
    assert (distances == sign * np.finfo(np.float32).max).all()
    assert index.add(vectors(0)).shape == (0,)
    assert index.search(vectors(0), 3)[1].shape == (0, 3)
    assert index.reconstruct([]).shape == (0, 16)
    assert index.remove([]) == 0


def test_one_code_for_each_dimension(device, vectors):
    x, index = vectors(300, 100), IVFPQIndex(100, 4, 100, device=device)
    index.train(x)
    ids = index.add(x)
    assert (index.search(x, 1)[1][:, 0] == ids).all()


def test_plans(card):
    many = gpu.plan_search(card, 128, 4096, 10**6, 10_000, 32, 10, 2.0**-12)
    assert (many.tensor_cores, many.resident, many.group) == (True, True, 4)
    assert not gpu.plan_search(card, 128, 4096, 10**6, 1, 32, 10, 2.0**-12).tensor_cores
    assert not gpu.plan_search(card, 128, 4096, 10**6, 10_000, 32, 10, 2.0**-70).tensor_cores
    for dim, k in zip([1, 64, 192, 193, 256, 257, 10_000], [1, 10, 128, 129, 1024, 2049, 10**6], strict=True):
        plan = gpu.plan_search(card, dim, 4096, 10**6, 10_000, 32, k, 1)
        assert plan.shared + 1024 <= card.max_shared
        assert plan.capacity >= k + gpu.SELECT_THREADS


@pytest.mark.large
def test_codes_beyond_two_to_the_31_bytes():
    import cupy as cp

    random = cp.random.default_rng(0)
    x, last = (
        random.standard_normal((1 << 22, 64), dtype=np.float32),
        random.standard_normal((70, 64), dtype=np.float32),
    )
    index = IVFPQIndex(64, 64, 64, id_storage="int32")
    index.train(x)
    for _ in range(9):
        index.add(x)
    ids = index.add(last)
    for nprobe in (1, 64):
        assert (index.search(last, 1, nprobe=nprobe)[1][:, 0] == ids).all()
    assert cp.square(index.reconstruct(ids) - last).mean() < 0.01
