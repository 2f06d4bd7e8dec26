"""Searches give the best rows of the probed lists, by every route."""

import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpbook import IVFIndex, IVFPQIndex
from warpbook.index.ivf import plan

RAGGED = [0, 1, 31, 32, 33, 127, 128, 129, 300]
STORAGES = ["float32", "float16", "int8"]
CODES = [8, *STORAGES]


@pytest.mark.parametrize("metric", ["l2", "inner_product", "cosine"])
@pytest.mark.parametrize(("k", "nprobe"), [(1, 1), (10, 3), (129, 9), (1000, 100)])
@pytest.mark.parametrize("code", CODES)
def test_finds_the_best_of_the_probed_lists(
    device, synthetic, check_search, force_plan, vectors, code, metric, k, nprobe
):
    index = synthetic(device, RAGGED, 4, 4, code, metric)
    expected = check_search(index, vectors(20), k, nprobe)
    force_plan(tensor_cores=True, group=8)
    np.testing.assert_equal(index.search(vectors(20), k, nprobe), expected)


@pytest.mark.parametrize("dim", [7, 17, 100, 384, 900])
@pytest.mark.parametrize("storage", STORAGES)
def test_widths_of_row(device, synthetic, check_search, force_plan, vectors, storage, dim):
    for metric, spread in (("l2", 1), ("inner_product", 1), ("l2", 0.01)):  # lists that lie apart have no anchor
        index, queries = synthetic(device, RAGGED, dim, 1, storage, metric, code_scale=spread), vectors(9, dim)
        force_plan()
        expected = check_search(index, queries, 7, 6)
        force_plan(tensor_cores=True, group=8)
        np.testing.assert_equal(index.search(queries, 7, nprobe=6), expected)


@pytest.mark.parametrize(("m", "dsub", "nbits"), [(1, 4, 8), (33, 4, 8), (70, 1, 4), (23, 3, 5), (12, 24, 7)])
def test_shapes_of_code(device, synthetic, check_search, force_plan, vectors, m, dsub, nbits):
    for metric in ("l2", "inner_product"):
        index, queries = synthetic(device, RAGGED, m, dsub, nbits, metric), vectors(9, m * dsub)
        expected = check_search(index, queries, 7, 6)
        force_plan(tensor_cores=True, group=8)
        np.testing.assert_equal(index.search(queries, 7, nprobe=6), expected)
        force_plan()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("code", "m", "count"), [(8, 4, plan.TASK_VISITS + 1), (8, 80, 65), ("int8", 96, 65), ("float16", 4, 65)]
)
def test_tensor_cores_give_the_bits_of_a_direct_scan(gpu_path, synthetic, force_plan, vectors, code, m, count):
    index, queries = synthetic(gpu_path, [0, 1, 33, 129], m, 4, code), vectors(count, m * 4)
    force_plan(tensor_cores=False, group=1)
    expected = index.search(queries, 3, nprobe=4)
    force_plan(tensor_cores=True, group=8)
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
@pytest.mark.parametrize("code", [8, "float32", "int8"])
def test_any_magnitude(device, synthetic, check_search, force_plan, vectors, code, metric, scale, shift, query_scale):
    force_plan(tensor_cores=True, group=8)
    index = synthetic(device, RAGGED, 4, 4, code, metric, scale=scale, shift=shift)
    check_search(index, (shift + scale * query_scale * vectors(10)).astype(np.float32), 5, len(RAGGED))


@pytest.mark.parametrize("scale", [1e-18, 1e17])
@pytest.mark.parametrize("code", [8, "float32", "int8"])
def test_magnitudes_beyond_the_tensor_cores(device, synthetic, check_search, force_plan, vectors, code, scale):
    force_plan(tensor_cores=True, group=8)
    check_search(synthetic(device, RAGGED, 4, 4, code, scale=scale), vectors(10) * np.float32(scale), 5, len(RAGGED))


@pytest.mark.sanitize
@pytest.mark.parametrize("metric", ["l2", "inner_product"])
@pytest.mark.parametrize(("storage", "dim", "largest"), [("float16", 200, 1e4), ("float32", 136, 1e15)])
def test_floats_are_rounded_to_bytes_each_by_its_own_step(
    path, check_search, force_plan, vectors, storage, dim, largest, metric
):
    force_plan(tensor_cores=True, group=4)
    index, odd = IVFIndex(dim, 4, metric, storage, device=path), vectors(60, dim, seed=1)
    index.train(x := vectors(600, dim))
    index.add(x)
    check_search(index, vectors(20, dim, seed=2), 3, 4)  # settles the kind of tile while the rows are alike
    odd[:20] *= np.geomspace(1e-30, largest, 20, dtype=np.float32)[:, None]
    odd[20:40, 5] *= 300
    index.add(odd)
    check_search(index, np.vstack([odd[18:] * np.float32(1.1), vectors(10, dim, seed=3)]), 5, 4)


@pytest.mark.gpu
def test_nbytes_counts_what_searches_keep(force_plan, vectors):
    pool, index = pytest.importorskip("cupy").get_default_memory_pool(), IVFIndex(256, 64, storage="int8")
    force_plan(tensor_cores=True)
    index.train(x := vectors(4000, 256))
    index.add(x)
    size, _ = index.nbytes, index.search(x[:40], 3, 2)
    gc.collect()
    held = pool.used_bytes()
    del index
    gc.collect()
    assert 0.97 * size < held - pool.used_bytes() < 1.03 * size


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


def test_a_crowd_of_copies_hides_no_other_row(device, trained, check_search, vectors):
    index, x = trained(device, nlist=40), vectors(5000)
    x[np.arange(len(x)) % 10 > 0] = 0
    index.add(x)
    check_search(index, queries := np.vstack([x[:2], 0.1 * vectors(3, seed=1)]), 20, 3)
    index.remove(np.arange(1, 10))
    assert index.search(queries[1:2], 3, 1)[1].tolist() == [[11, 12, 13]]
    assert index.search(queries[1:2], 2, 1, allow=np.arange(100, 5000))[1].tolist() == [[101, 102]]


@pytest.mark.parametrize("k", [2049, 4500])
def test_large_k(device, synthetic, check_search, vectors, k):
    check_search(synthetic(device, [2000, 3000, 4500], 4, 4, 8), vectors(2), k, 2)


def test_many_probes(device, synthetic, check_search, vectors):
    check_search(synthetic(device, np.arange(2100) % 3, 4, 4, 8), vectors(2), 10, 2049)


@pytest.mark.parametrize("id_storage", ["int64", "int32", "host"])
@pytest.mark.parametrize("tensor_cores", [False, True])
def test_a_small_budget_changes_nothing(device, synthetic, force_plan, vectors, tensor_cores, id_storage):
    force_plan(tensor_cores=tensor_cores, group=1)
    index, queries = synthetic(device, RAGGED, 4, 4, 8, id_storage=id_storage), vectors(30)
    expected = synthetic(device, RAGGED, 4, 4, 8).search(queries, 40, nprobe=2)
    np.testing.assert_equal(index.search(queries, 40, nprobe=2, max_memory=20_000), expected)


@settings(max_examples=15)
@given(
    sizes=st.lists(st.integers(0, 300), min_size=1, max_size=40).filter(any),
    metric=st.sampled_from(["l2", "inner_product"]),
    by_residual=st.booleans(),
    code=st.sampled_from(CODES),
    tensor_cores=st.booleans(),
    count=st.integers(1, 70),
    k=st.integers(1, 150),
    nprobe=st.integers(1, 40),
)
def test_any_lists(
    device,
    synthetic,
    check_search,
    force_plan,
    vectors,
    sizes,
    metric,
    by_residual,
    code,
    tensor_cores,
    count,
    k,
    nprobe,
):
    force_plan(tensor_cores=tensor_cores, group=8)
    check_search(synthetic(device, sizes, 4, 4, code, metric, by_residual=by_residual), vectors(count), k, nprobe)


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
    assert plan.multiplies(dim=128, nlist=4096, rows=10**6, visits=320_000, by_tables=True)
    assert not plan.multiplies(dim=384, nlist=4096, rows=10**6, visits=128, by_tables=False)
    for dim in [1, 64, 192, 193, 384, 385, 1536, 4096]:
        for in_bytes in (False, True):
            tiling = plan.tiling(card, dim, in_bytes, anchored=True)
            assert tiling.shared + plan.STATIC_BYTES <= card.max_shared
            assert tiling.slabs * 64 * (1 + in_bytes) >= dim
    for nlist, queries in [(1, 1), (129, 65), (4096, 10_000), (10**6, 100)]:
        runs, extra = divmod(plan.centre_tasks(card, tiling, nlist, queries), -(-nlist // 128))
        assert extra == 0 and 1 <= runs <= -(-queries // plan.ROUND_VISITS)
    assert all(plan.collector_capacity(k) >= k + plan.COLLECTED for k in [1, 10, 128, 129, 2049, 10**6])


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


@pytest.mark.parametrize("count", [1, 40])
def test_inner_products_of_rows_far_shorter_than_their_centres(device, vectors, count):
    x, queries, index = (
        vectors(300) * np.float32(1e-14),
        vectors(count, seed=1),
        IVFIndex(16, 4, "inner_product", device=device),
    )
    index.train(x)
    index.add(x)
    np.testing.assert_allclose(
        index.search(queries, 3, 4)[0], -np.sort(-queries.astype(np.float64) @ x.T)[:, :3], rtol=1e-5
    )
