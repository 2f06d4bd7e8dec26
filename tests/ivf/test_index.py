"""Training, adding, ids, removing and reconstructing."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpbook import IVFIndex, IVFPQIndex
from warpbook.index.ivf import appending, lists
from warpbook.index.ivf.store import IVFStore

STORAGES = ["int64", "int32", "host"]


@pytest.mark.parametrize("metric", ["l2", "inner_product", "cosine"])
@pytest.mark.parametrize("nbits", [4, 5, 8])
def test_rows_get_their_nearest_centre_and_codewords(device, contents, vectors, metric, nbits):
    x, index = vectors(700, 12) * 3, IVFPQIndex(12, 7, 3, nbits, metric=metric, device=device)
    index.train(x)
    index.add(x)
    held = contents(index)
    x = (x / np.linalg.norm(x, axis=1, keepdims=True) if metric == "cosine" else x)[held.ids].astype(np.float64)
    centres = held.file.centres
    costs = np.square(x[:, None] - centres).sum(axis=2) if metric == "l2" else -x @ centres.T
    assert (held.labels == costs.argmin(axis=1)).all()
    residuals = (x - centres[held.labels]).reshape(-1, 3, 1, 4)
    least = np.square(residuals - held.file.codec.codebooks).sum(axis=3).min(axis=2).sum(axis=1)
    np.testing.assert_allclose(np.square(held.rows - x).sum(axis=1), least, rtol=1e-4, atol=1e-9)
    np.testing.assert_allclose(index.reconstruct(held.ids), held.rows, rtol=1e-6)
    assert (index.list_sizes == np.bincount(held.labels, minlength=7)).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("storage", ["float32", "float16", "int8"])
@pytest.mark.parametrize("dim", [1, 37])
def test_scalars_are_rounded_to_their_nearest_code(device, contents, vectors, storage, dim):
    x, index = vectors(300, dim), IVFIndex(dim, 3, storage=storage, device=device)
    index.train(x[:100])  # so that some values lie beyond the ranges
    index.add(x)
    held = contents(index)
    x, centres, codec = x[held.ids], held.file.centres[held.labels], held.file.codec
    if storage == "int8":
        steps, shares = codec.range / 255, (x - centres - codec.minimum) / codec.range
        fit = ((shares >= 0) & (shares <= 1)).all(axis=1)
        assert (np.abs(held.rows - x)[fit] <= 0.501 * steps).all() and not fit.all()
        stretches = np.abs(2 * shares[~fit] - 1).max(axis=1, keepdims=True)
        assert (np.abs(held.rows - x)[~fit] <= 0.53 * (stretches * steps + steps.max())).all()
    else:
        expected = x if storage == "float32" else centres + (x - centres).astype(np.float16).astype(np.float64)
        np.testing.assert_array_equal(held.rows, expected)
    np.testing.assert_allclose(index.reconstruct(held.ids), held.rows, atol=1e-6)


def test_float16_refuses_only_what_it_cannot_hold(device):
    index = IVFIndex(1, 1, storage="float16", device=device)
    index.train([[0.0]])
    with pytest.raises(ValueError, match="infinite in float16"):
        index.add([[1], [-65520]])
    assert index.reconstruct(index.add([[65519]])).tolist() == [[65504]]


@pytest.mark.sanitize
@pytest.mark.parametrize("id_storage", STORAGES)
def test_batches_and_streaming_give_the_same_index(device, trained, saved, vectors, id_storage):
    x, whole = vectors(1700), trained(device, metric="cosine", id_storage=id_storage)
    whole.add(x)
    pieces, streamed = (trained(device, metric="cosine", id_storage=id_storage) for _ in range(2))
    for batch in np.split(x, np.cumsum([1, 0, 31, 33, 511, 513])):
        pieces.add(batch)
    assert (streamed.add(x.astype(np.float64), max_memory=100_000) == np.arange(1700)).all()
    assert saved(pieces) == saved(streamed) == saved(whole)


def test_memory_mapped_input_with_a_progress_bar(device, trained, saved, vectors, tmp_path, capsys):
    np.save(tmp_path / "x.npy", x := vectors(1000).astype(np.float16))
    mapped, plain = trained(device), trained(device)
    mapped.add(np.load(tmp_path / "x.npy", mmap_mode="r"), max_memory=50_000, progress=True)
    plain.add(x.astype(np.float32))
    assert saved(mapped) == saved(plain)
    assert "100%" in capsys.readouterr().err


def test_work_that_is_split_into_runs(device, trained, saved, vectors, monkeypatch):
    def build():
        index = trained(device, nlist=40)
        index.add(vectors(3000))
        assert index.remove(np.arange(0, 3000, 3)) == 1000
        return saved(index), index.reconstruct([2999, 1])

    expected = build()
    monkeypatch.setattr(lists, "RUN_BYTES", 20_000)
    monkeypatch.setattr(appending, "MAX_COUNTS", 80)
    np.testing.assert_equal(build(), expected)


def test_the_seed_decides_the_index(device, saved, vectors):
    def train(seed):
        index = IVFPQIndex(16, 5, 4, 4, device=device)
        index.train(vectors(5000), seed=seed)
        return saved(index)

    assert train(1) == train(1) != train(2)


def test_training_samples_before_it_copies(device, vectors):
    index = IVFPQIndex(16, 2, 4, 4, device=device)
    index.train(np.broadcast_to(vectors(1).astype(np.float64), (10**12, 16)))
    assert index.is_trained


@pytest.mark.parametrize("metric", ["l2", "inner_product", "cosine"])
@pytest.mark.parametrize("distinct", [0, 1, 3])
def test_training_on_few_distinct_rows(device, vectors, metric, distinct):
    x = np.tile(vectors(distinct), (300, 1)) if distinct else np.zeros((300, 16))
    index = IVFPQIndex(16, 8, 4, metric=metric, device=device)
    index.train(x)
    index.add(x[:3])
    norms = np.linalg.norm(x[:3], axis=1, keepdims=True) if metric == "cosine" and distinct else 1
    np.testing.assert_allclose(index.reconstruct([0, 1, 2]), x[:3] / norms, atol=1e-5)
    distances, ids = index.search(x[:3], 3, nprobe=8)
    assert np.isfinite(distances).all()
    assert (np.sort(ids) == [0, 1, 2]).all()


@pytest.mark.parametrize("id_storage", STORAGES)
def test_automatic_ids_never_repeat(device, trained, vectors, tmp_path, id_storage):
    index = trained(device, id_storage=id_storage)
    assert index.add(vectors(3)).tolist() == [0, 1, 2]
    assert index.remove([0]) == 1
    assert index.add(vectors(1)).tolist() == [3]
    assert index.add(vectors(2), [[70], [9]]).tolist() == [70, 9]
    index.save(tmp_path / "index")
    assert IVFPQIndex.load(tmp_path / "index", device=device).add(vectors(1)).tolist() == [71]
    index.remove(70)
    assert index.add(vectors(1)).tolist() == [71]


@pytest.mark.parametrize(("id_storage", "most"), [("int64", 2**63 - 1), ("int32", 2**31 - 1), ("host", 2**63 - 1)])
def test_the_range_of_ids(device, trained, vectors, id_storage, most):
    index, row = trained(device, id_storage=id_storage), vectors(1)
    for refused in (-1, most + 1) if id_storage == "int32" else (-1,):
        with pytest.raises(ValueError, match=f"ids holds .*{refused}"):
            index.add(row, [refused])
    index.add(row, [most - 1])
    assert index.add(row).tolist() == [most]
    with pytest.raises(ValueError, match="automatic ids"):
        index.add(row)
    assert index.search(row, 3)[1].tolist() == [[most - 1, most, -1]]
    assert index.remove([most + 1]) == 0
    with pytest.raises(IndexError, match=str(most + 1)):
        index.reconstruct([most + 1])
    assert index.remove([most]) == 1


@settings(max_examples=10)
@given(
    steps=st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 20), max_size=90)), max_size=6),
    id_storage=st.sampled_from(STORAGES),
)
def test_adds_and_removals_leave_what_adding_the_survivors_would(device, trained, saved, vectors, steps, id_storage):
    index, x, ids = trained(device, nlist=2, id_storage=id_storage), vectors(0), np.empty(0, np.int64)
    fresh = copy.deepcopy(index)
    for seed, (removing, some) in enumerate(steps):
        if removing:
            gone = np.isin(ids, some[:5])
            assert index.remove(some[:5]) == gone.sum()
            x, ids = x[~gone], ids[~gone]
        else:
            index.add(batch := vectors(len(some), seed=seed), some)
            x, ids = np.concatenate([x, batch]), np.append(ids, some).astype(np.int64)
    fresh.add(x, ids)
    assert len(index) == len(ids)
    assert saved(index) == saved(fresh)


def test_an_emptied_index_can_be_trained_again(device, trained, vectors):
    index = trained(device)
    index.remove(index.add(vectors(50)))
    index.train(vectors(300, seed=1))
    assert index.add(vectors(1)).tolist() == [50]


@pytest.mark.parametrize("one_list", [False, True])
def test_reserved_room_is_enough_and_little_more(device, trained, vectors, one_list):
    index, x = trained(device), vectors(1).repeat(5000, axis=0) if one_list else vectors(5000)
    index.reserve(20_000)
    reserved = index.nbytes
    for _ in range(4):
        index.add(x)
    assert 20_000 * (2 + 8) < index.nbytes == reserved < 1.25 * 20_000 * (2 + 8)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda index: pickle.loads(pickle.dumps(index))])
def test_copies_are_whole_and_independent(device, trained, saved, vectors, monkeypatch, duplicate):
    monkeypatch.setenv("WARPBOOK_DEVICE", device)
    index = trained(device, metric="cosine", id_storage="int32")
    index.remove(index.add(vectors(100))[-1])
    twin = duplicate(index)
    assert (repr(twin), saved(twin)) == (repr(index), saved(index))
    assert twin.add(vectors(1)).tolist() == [100]
    assert len(index) == 99
    assert not duplicate(IVFPQIndex(8, 2, 2)).is_trained


@pytest.mark.gpu
@pytest.mark.parametrize("id_storage", STORAGES)
def test_gpu_arrays_in_and_out(trained, saved, vectors, id_storage):
    import cupy as cp

    x, on_host = vectors(600), trained("cuda", id_storage=id_storage)
    on_gpu = IVFPQIndex(16, 5, 4, 4, id_storage=id_storage, device="cuda")
    on_gpu.train(cp.asarray(vectors(300)))
    on_gpu.nprobe = 5
    on_host.add(x)
    misaligned = cp.asarray(np.append(np.float32(0), x))[1:].reshape(x.shape)
    for first in (0, 150):
        assert on_gpu.add(misaligned[first : first + 150]).tolist() == list(range(first, first + 150))
    ids = on_gpu.add(cp.asfortranarray(misaligned[300:]), cp.arange(599, 299, -1, dtype=np.int32)[::-1])
    assert saved(on_gpu) == saved(on_host)
    np.testing.assert_equal([part.get() for part in on_gpu.search(misaligned[:9], 4)], list(on_host.search(x[:9], 4)))
    np.testing.assert_equal(on_gpu.reconstruct(ids).get(), on_host.reconstruct(ids.get()))
    assert on_gpu.remove(ids) == 300


@pytest.mark.large
def test_scratch_stays_within_max_memory(vectors):
    import cupy as cp

    x, index = vectors(500_000, 64), IVFPQIndex(64, 256, 16, metric="cosine")
    index.train(x)
    index.reserve(len(x))
    for call in (lambda **limit: index.add(x, **limit), lambda **limit: index.search(x[:5000], 10, 64, **limit)):
        pool = cp.cuda.MemoryPool()
        with cp.cuda.using_allocator(pool.malloc):
            call(max_memory=20_000_000)
        assert 0 < pool.total_bytes() <= 20_000_000


def test_upserts_into_a_full_reserve_do_not_each_copy_the_index(device, trained, vectors, monkeypatch):
    index, compactions, compacted = trained(device), [], IVFStore._compacted
    monkeypatch.setattr(IVFStore, "_compacted", lambda *given: compactions.append(1) or compacted(*given))
    index.reserve(2000)
    index.add(vectors(2000))
    for id in range(20):
        index.upsert(vectors(1), [id])
    assert len(index) == 2000 and not compactions
