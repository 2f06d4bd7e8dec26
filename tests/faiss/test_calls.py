"""What random sequences do not reach: training, settings, streams, helpers and refusals."""

import doctest
import io
import os
import pickle
import pickletools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import warpbook as wb
import warpbook.faiss as faiss
from warpbook.datasets import blobs
from warpbook.faiss import base
from warpbook.ops.knn import stored

X = blobs(600, 8)
QUERIES = X[:20] + np.float32(0.01)
WORST = np.finfo(np.float32).max


def filled(description, metric=faiss.METRIC_L2):
    index = faiss.index_factory(8, description, metric)
    index.train(X)
    if "IDMap" in description:
        index.add_with_ids(X, 1000 - np.arange(len(X)))
    else:
        index.add(X)
    return index


def flat(rows, metric=faiss.METRIC_L2):
    index = faiss.IndexFlat(8, metric)
    index.add(rows)
    return index


def assert_same_answers(index, other):
    (distances, ids), (other_distances, other_ids) = index.search(QUERIES, 5), other.search(QUERIES, 5)
    np.testing.assert_allclose(distances, other_distances, rtol=1e-3, atol=1e-3)
    assert (ids == other_ids).mean() > 0.9  # equal codes tie


@pytest.mark.parametrize("metric", [faiss.METRIC_L2, faiss.METRIC_INNER_PRODUCT])
@pytest.mark.parametrize(
    "description",
    [
        "IVF4,Flat",
        "IVF4,SQ8",
        "IVF4,SQfp16,IDMap2",
        "IVF4,PQ8x4",
        "IDMap,OPQ2_4,IVF4,PQ4x4,RFlat",
        "IDMap,SQ8",
        "PQ8x4",
        "RR,IVF4,RaBitQ",
        "IDMap,RR,IVF4,RaBitQ3,RFlat",
        "PCAWR4,SQfp16",
    ],
)
def test_faiss_opens_what_we_train_and_answers_alike(real, tmp_path, description, metric):
    untrained = real.deserialize_index(faiss.serialize_index(faiss.index_factory(8, description, metric)))
    assert not untrained.is_trained
    index = filled(description, metric)
    faiss.write_index(index, tmp_path / "x.faiss")
    theirs = real.read_index(str(tmp_path / "x.faiss"))
    assert type(theirs).__name__ == type(index).__name__ == type(real.index_factory(8, description)).__name__
    assert_same_answers(index, theirs)
    assert_same_answers(index, faiss.read_index(tmp_path / "x.faiss", faiss.IO_FLAG_MMAP | faiss.IO_FLAG_READ_ONLY))
    assert_same_answers(index, pickle.loads(pickle.dumps(index)))


def test_files_pass_to_and_from_warpbooks_own_indexes():
    own = wb.FlatIndex(8, metric="cosine")
    own.add(X, ids=7 * np.arange(len(X)))
    own.save(file := io.BytesIO())
    index = faiss.deserialize_index(file.getvalue())
    assert_same_answers(index, own)


@pytest.mark.parametrize("quantizer_metric", [faiss.METRIC_L2, faiss.METRIC_INNER_PRODUCT])
@pytest.mark.parametrize("kind", [(faiss.IndexIVFFlat,), (faiss.IndexIVFScalarQuantizer, 0), (faiss.IndexIVFPQ, 4, 4)])
def test_a_filled_quantizer_keeps_its_centres_and_chooses_the_lists(kind, quantizer_metric):
    quantizer = flat(X[:4], quantizer_metric)
    index = kind[0](quantizer, 8, 4, *kind[1:])
    assert index.is_trained == (kind[0] is faiss.IndexIVFFlat)
    index.train(X)
    index.add(X)
    np.testing.assert_array_equal(index.quantizer.reconstruct_n(), X[:4])
    lists, labels = index.invlists, quantizer.assign(X, 1)[:, 0]
    for number in range(4):
        assert sorted(faiss.rev_swig_ptr(lists.get_ids(number), lists.list_size(number))) == list(
            np.flatnonzero(labels == number)
        )


def test_training_fills_the_quantizer_and_a_change_to_it_counts():
    index = filled("IVF4,Flat")
    centres = index.quantizer.reconstruct_n()
    assert centres.shape == (4, 8) and (index.search(X, 1)[1][:, 0] == np.arange(len(X))).all()
    index.quantizer.reset()
    index.quantizer.add(np.roll(centres, 1, axis=0))
    assert (index.search(X, 1)[1][:, 0] != np.arange(len(X))).all()


def test_training_settings_count(real):
    index = faiss.index_factory(8, "IVF4,PQ4x4")
    index.cp.int_centroids, index.by_residual = True, False
    index.train(X)
    theirs = real.deserialize_index(faiss.serialize_index(index))
    assert not theirs.by_residual and not (theirs.quantizer.reconstruct_n(0, 4) % 1).any()


def test_an_index_that_borrows_codewords_can_be_merged():
    index = filled("IVF4,PQ4x4")
    other = faiss.IndexIVFPQ(index.quantizer, 8, 4, 4, 4)
    other.pq, other.is_trained = index.pq, True
    other.add(X)
    index.merge_from(other, len(X))
    np.testing.assert_array_equal(*np.split(index.reconstruct_n(), 2))
    stranger = faiss.IndexIVFPQ(index.quantizer, 8, 4, 4, 4)
    stranger.train(X[:100])
    with pytest.raises(RuntimeError, match="training differ"):
        index.merge_from(stranger)


def test_a_hashtable_finds_and_updates_ids_of_your_own(real):
    index = faiss.IndexIVFFlat(flat(X[:4]), 8, 4)
    index.add_with_ids(X[:3], np.array([70, 2**62, -5]))
    with pytest.raises(RuntimeError, match="sequential"):
        index.make_direct_map()
    index.set_direct_map_type(faiss.DirectMap.Hashtable)
    index.update_vectors(np.array([70]), X[9:10])
    with pytest.raises(RuntimeError, match="71"):
        index.update_vectors(np.array([71]), X[9:10])
    for each in (index, real.deserialize_index(faiss.serialize_index(index))):
        np.testing.assert_array_equal(each.reconstruct_batch([2**62, 70]), X[[1, 9]])


def test_an_id_map_over_lists_stays_right_after_removal_and_merging():
    index = filled("IDMap,IVF4,Flat")
    other = faiss.clone_index(index)
    assert (index.remove_ids(faiss.IDSelectorRange(0, 700)), other.remove_ids(np.arange(700, 1001))) == (299, 301)
    index.merge_from(other)
    _, ids, vectors = index.search_and_reconstruct(X, 1)
    np.testing.assert_array_equal(ids[:, 0], 1000 - np.arange(len(X)))
    np.testing.assert_array_equal(vectors[:, 0], X)


@pytest.mark.parametrize("ids", [np.array([2**60 + 1, np.nan]), [2**63 + 1, -2], np.float32([0, 2**24 + 1])])
def test_ids_that_floats_have_rounded_are_refused(ids):
    index = filled("IDMap,Flat")
    for use in (lambda ids: index.add_with_ids(X[:2], ids), index.remove_ids, faiss.IDSelectorArray):
        with pytest.raises(TypeError, match="no exact id"):
            use(ids)
    assert index.remove_ids([1000.0, 999.0]) == 2


def test_ids_of_0_and_1_are_no_mask_and_the_last_update_of_an_id_stays():
    index, ids = filled("IVF4,Flat"), np.arange(len(X), dtype=np.uint8) % 2
    params = faiss.SearchParametersIVF(nprobe=4, sel=faiss.IDSelectorBatch(ids))
    assert index.search(X[:1], 3, params=params)[1].tolist() == [[0, 1, -1]]
    index.set_direct_map_type(faiss.DirectMap.Hashtable)
    index.update_vectors(np.array([7, 7]), X[:2])
    np.testing.assert_array_equal(index.reconstruct(7), X[1])
    assert (index.remove_ids(ids), index.ntotal) == (2, len(X) - 2)


def test_values_beyond_the_trained_range_get_faisss_codes(real):
    index = filled("IVF4,SQ8")
    theirs = real.deserialize_index(faiss.serialize_index(index))
    copied, loaded = faiss.clone_index(index), pickle.loads(pickle.dumps(index))
    for each in (index, theirs, copied, loaded):
        each.add(3 * X)
    for each in (index, copied, loaded):
        assert np.isclose(each.reconstruct_n(), theirs.reconstruct_n(), atol=1e-3).mean() > 0.999


def test_results_go_into_the_arrays_given():
    index, distances, ids = flat(X[:2]), np.empty((1, 3), np.float32), np.empty((1, 3), np.int64)
    found = index.search_and_reconstruct(X[:1], 3, D=distances, I=ids)
    assert found[0] is distances and found[1] is ids and ids.tolist() == [[0, 1, -1]] and distances[0, 2] == WORST
    np.testing.assert_array_equal(found[2][0], [*X[:2], [np.nan] * 8])
    index.reconstruct(1, out := np.empty(8, np.float32))
    np.testing.assert_array_equal(out, X[1])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda index: index.add(X[:, :7]),
        lambda index: index.add(X[0]),
        lambda index: index.search(X, 0),
        lambda index: index.quantizer.search(X, 1, D=np.empty((1, 1), np.float32)),
        lambda index: index.quantizer.search(X, 1, D=np.empty((len(X), 1))),
        lambda index: index.add_with_ids(X, np.arange(3)),
        lambda index: index.reconstruct_n(0, 1),
        lambda index: index.search(X, 1),
        lambda index: index.add(X),
        lambda index: index.train(X[:3]),
        lambda index: index.train(X * np.nan),
        lambda index: setattr(index, "nprobes", 1),
    ],
)
def test_mistakes_raise_what_they_do_in_faiss(real, mistake):
    with pytest.raises(Exception) as expected:
        mistake(real.index_factory(8, "IVF4,Flat"))
    with pytest.raises(expected.type):
        mistake(faiss.index_factory(8, "IVF4,Flat"))


@pytest.mark.parametrize("description", ["IDMap,Flat", "IVF4,Flat"])
def test_a_query_that_is_not_finite_finds_nothing_and_such_a_row_is_refused(description):
    index, rows = filled(description), np.float32([X[0], X[1] * np.nan])
    distances, ids = index.search(rows, 1)
    assert distances.tolist() == [[0], [WORST]] and ids[1] == -1
    with pytest.raises(RuntimeError, match="NaN"):
        index.add_with_ids(rows, np.arange(2))
    assert index.ntotal == len(X)


def test_rows_added_one_by_one_from_one_buffer_arrive_in_order(monkeypatch):
    monkeypatch.setattr(base, "WAITING_VALUES", 100)
    index, row = faiss.IndexFlatL2(8), np.empty((1, 8), np.float32)
    for row[0] in X[:50]:
        index.add(row)
    index.add(X[50:])
    index.add(X[:1])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: index.search(X[:1], 2)[1].tolist(), range(4)))
    assert found == [[[0, len(X)]]] * 4
    np.testing.assert_array_equal(index.reconstruct_n(), [*X, X[0]])


def test_refining_reads_rows_that_lie_in_several_arrays(monkeypatch):
    monkeypatch.setattr(stored, "JOINED_BYTES", 0)
    index = filled("IVF4,PQ4x4,RFlat")
    index.base_index.nprobe, index.k_factor = 4, 1e9
    index.search(QUERIES, 1)
    index.add(QUERIES)
    np.testing.assert_array_equal(index.search(QUERIES, 5)[1], faiss.knn(QUERIES, [*X, *QUERIES], 5)[1])


def test_a_selector_follows_changes_to_itself_and_to_the_index():
    index, bits = filled("IDMap,Flat"), np.zeros(200, np.uint8)
    params = faiss.SearchParameters(sel=faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits)))
    assert index.search(X[:1], 1, params=params)[1] == -1
    bits[0] = 1 << 3
    assert index.search(X[:1], 1, params=params)[1] == -1
    index.add_with_ids(X[:1], np.array([3]))
    assert index.search(X[:1], 1, params=params)[1] == 3
    bits[0] = 0
    assert index.search(X[:1], 1, params=params)[1] == -1


def test_two_indexes_pass_through_a_pipe_that_stays_open():
    source, sink = os.pipe()
    indexes = [filled("IVF4,SQ8"), filled("IDMap2,Flat")]
    reader = faiss.BufferedIOReader(faiss.PyCallbackIOReader(lambda size: os.read(source, size), 1234))
    with ThreadPoolExecutor(1) as pool:
        arrived = [pool.submit(faiss.read_index, reader) for _ in indexes]
        for index in indexes:
            faiss.write_index(index, faiss.BufferedIOWriter(faiss.PyCallbackIOWriter(lambda b: os.write(sink, b))))
    os.close(source)
    os.close(sink)
    for index, copy in zip(indexes, arrived, strict=True):
        assert_same_answers(index, copy.result())


def test_file_and_vector_streams(tmp_path):
    index, writer, reader = flat(X), faiss.VectorIOWriter(), faiss.VectorIOReader()
    faiss.write_index(index, writer)
    faiss.write_index(index, faiss.FileIOWriter(tmp_path / "x"))
    assert (tmp_path / "x").read_bytes() == faiss.vector_to_array(writer.data).tobytes()
    reader.data.swap(writer.data)
    assert_same_answers(index, faiss.read_index(reader))
    assert_same_answers(index, faiss.read_index(faiss.FileIOReader(tmp_path / "x")))


def test_a_file_that_cannot_be_used_is_a_runtime_error_that_names_it(real, tmp_path):
    path, whole = tmp_path / "x.faiss", faiss.serialize_index(filled("IDMap,L2norm,IVF4,SQ8,RFlat")).tobytes()
    for content in (whole[:3], whole[:100], whole[:-1], b"junk" * 99, real.serialize_index(real.IndexHNSWFlat(8, 4))):
        path.write_bytes(content)
        with pytest.raises(RuntimeError, match=r"x\.faiss"):
            faiss.read_index(str(path))
    with pytest.raises(RuntimeError, match="absent"):
        faiss.read_index("absent")


@pytest.mark.parametrize(
    "description", ["Flat", "IDMap,Flat", "IVF4,Flat", "IVF4,PQ8x4", "RR,IVF4,RaBitQ", "SQ8", "L2norm,PQ4x4,RFlat"]
)
def test_the_metric_of_an_empty_index_can_be_set(real, description):
    index = faiss.index_factory(8, description)
    index.metric_type = faiss.METRIC_INNER_PRODUCT
    index.train(X)
    index.add_with_ids(X, np.arange(len(X))) if "IDMap" in description else index.add(X)
    theirs = real.deserialize_index(faiss.serialize_index(index))
    assert theirs.metric_type == index.metric_type == faiss.METRIC_INNER_PRODUCT
    assert (np.diff(index.search(QUERIES, 5)[0]) <= 0).all()
    assert_same_answers(index, theirs)


def test_a_negative_seed_is_any_seed():
    assert not np.array_equal(faiss.rand(9, -1), faiss.rand(9, -1))
    assert len({faiss.Kmeans(8, 9, niter=1, seed=-1).train(X) for _ in range(3)}) > 1
    index = faiss.index_factory(8, "IVF4,Flat")
    index.cp.seed = -1
    index.train(X)
    assert index.is_trained


def test_a_name_with_nothing_like_it_gets_no_guess():
    with pytest.raises(AttributeError, match=r"not offered by warpbook.faiss; help\(faiss.IndexFlat\) lists what is"):
        flat(X).permute_entries  # noqa: B018


@pytest.mark.parametrize("description", ["SQ8", "SQfp16", "PQ4x4np", "PQ2x3np"])
def test_codes_without_lists_are_faisss(real, description):
    theirs = real.index_factory(8, description)
    theirs.train(X)
    index = faiss.deserialize_index(real.serialize_index(theirs)) if "PQ" in description else filled(description)
    index.reset()
    for each in (index, theirs):
        each.add(X)
        each.remove_ids(np.array([-7, 3, 5000]))
    codes = index.sa_encode(X)
    assert (codes == theirs.sa_encode(X)).mean() > 0.995  # a value may lie on the edge between two codes
    np.testing.assert_array_equal(faiss.vector_to_array(index.codes), np.delete(codes, 3, axis=0).ravel())
    np.testing.assert_allclose(index.sa_decode(codes), theirs.sa_decode(codes), atol=1e-5, strict=True)
    assert index.sa_encode(X[:0]).shape == (0, index.code_size) and index.sa_decode(codes[:0]).shape == (0, 8)
    assert_same_answers(wb.load_index(real.serialize_index(theirs).tobytes()), theirs)
    whole = faiss.serialize_index(index)
    for size in (40, 70, len(whole) - 1):
        with pytest.raises(RuntimeError, match="cut off"):
            faiss.deserialize_index(whole[:size])


@pytest.mark.parametrize(("rows", "power"), [(600, 0), (600, -0.5), (6, 0)])
def test_pca_finds_faisss_components(real, rows, power):
    x = (X[:rows] * np.arange(1, 9) + 10).astype(np.float32)
    mine, theirs = faiss.PCAMatrix(8, 3, power), real.PCAMatrix(8, 3, power)
    for pca in (mine, theirs):
        pca.train(x)
    eigenvalues = faiss.vector_to_array(mine.eigenvalues)
    np.testing.assert_allclose(eigenvalues[:3], real.vector_to_array(theirs.eigenvalues)[:3], rtol=1e-3)
    reduced, expected = mine.apply(x), theirs.apply(x)
    signs = np.sign((reduced * expected).sum(axis=0))
    np.testing.assert_allclose(reduced * signs, expected, atol=1e-3 * np.abs(expected).max(), strict=True)
    assert mine.is_orthonormal == theirs.is_orthonormal
    if not power:
        np.testing.assert_allclose(mine.reverse_transform(reduced), theirs.reverse_transform(expected), atol=0.05)


def test_pca_refuses_what_it_cannot_learn_and_a_rotation_keeps_distances():
    for pca, x, cause in [
        (faiss.PCAMatrix(8, 3), X[:2], "fewer than d_out"),
        (faiss.PCAMatrix(8, 9), X, "fewer than d_out"),
        (faiss.PCAMatrix(8, 3), X * np.nan, "NaN"),
        (faiss.PCAMatrix(8, 3, -0.5), 0 * X, "epsilon"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            pca.train(x)
    (rotated := faiss.PCAMatrix(8, 8, 0, True)).train(X)
    turned = rotated.apply(X[:50])
    np.testing.assert_allclose(*(faiss.pairwise_distances(x, x) for x in (turned, X[:50])), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_pairwise_distances(offset):
    queries, rows = (np.float32(x + offset) for x in (QUERIES, X))
    exact = np.square(queries[:, None] - rows, dtype=np.float64).sum(axis=2)
    np.testing.assert_allclose(faiss.pairwise_distances(queries, rows), exact, atol=1e-6 * exact.max())
    out = np.empty(exact.shape, np.float32)
    assert faiss.pairwise_distance_gpu(None, queries, rows, out, faiss.METRIC_INNER_PRODUCT) is out
    np.testing.assert_allclose(out, np.float64(queries) @ rows.T, atol=1e-6 * np.abs(out).max())
    assert faiss.pairwise_distances(queries, rows[:0]).shape == (20, 0)


def test_binary_indexes_and_those_of_floats_do_not_mix(real, tmp_path):
    bits, codes = faiss.IndexBinaryFlat(16), np.packbits(np.hstack([X, X[::-1]]) > 0, axis=1)
    for mistake, kind in [
        (lambda: faiss.IndexBinaryFlat(12), RuntimeError),
        (lambda: bits.add(X[:, :2]), TypeError),
        (lambda: bits.add(codes[:, :1]), AssertionError),
        (lambda: bits.merge_from(faiss.IndexFlatL2(16)), RuntimeError),
        (lambda: faiss.IndexIDMap(bits), TypeError),
        (lambda: faiss.IndexBinaryIDMap(faiss.IndexFlatL2(16)), TypeError),
        (lambda: faiss.serialize_index(bits), TypeError),
        (lambda: faiss.write_index_binary(flat(X), tmp_path / "x"), TypeError),
        (lambda: faiss.deserialize_index(faiss.serialize_index_binary(bits)), RuntimeError),
        (lambda: faiss.deserialize_index_binary(faiss.serialize_index(flat(X))), RuntimeError),
    ]:
        with pytest.raises(kind):
            mistake()
    for found, wanted in zip(*(each.knn_hamming(codes[:9], codes[:4], 6) for each in (faiss, real)), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    own = wb.FlatIndex(2, "hamming")
    own.add(codes, 7 * np.arange(len(codes)))
    own.save(tmp_path / "x")
    index = pickle.loads(pickle.dumps(faiss.read_index_binary(tmp_path / "x")))
    np.testing.assert_array_equal(index.search(codes[:9], 3), own.search(codes[:9], 3))
    np.testing.assert_array_equal(index.search_and_reconstruct(codes[:9], 1)[2][:, 0], codes[:9], strict=True)


def test_kmeans(real):
    mine, theirs = faiss.Kmeans(8, 5, niter=3), real.Kmeans(8, 5, niter=3)
    assert mine.train(X, init_centroids=X[:5]) == pytest.approx(theirs.train(X, init_centroids=X[:5]), rel=1e-4)
    np.testing.assert_allclose(mine.obj, theirs.obj, rtol=1e-4)
    np.testing.assert_allclose(mine.centroids, theirs.centroids, atol=1e-4, strict=True)
    np.testing.assert_array_equal(mine.assign(X)[1], theirs.assign(X)[1], strict=True)
    assert faiss.Kmeans(8, 5, niter=3, nredo=4).train(X) <= faiss.Kmeans(8, 5, niter=3).train(X)
    spherical = faiss.Kmeans(8, 5, niter=3, spherical=True, gpu=True)
    spherical.train(X)
    np.testing.assert_allclose(np.linalg.norm(spherical.centroids, axis=1), 1, rtol=1e-5)
    frozen = faiss.Kmeans(8, 5, niter=3, frozen_centroids=True)
    frozen.train(X, init_centroids=X[:2])
    np.testing.assert_array_equal(frozen.centroids[:2], X[:2])


@pytest.mark.parametrize("metric", [faiss.METRIC_L2, faiss.METRIC_INNER_PRODUCT])
def test_functions_on_arrays(real, metric):
    mine, theirs = X[:4].copy(), X[:4].copy()
    mine[0] = theirs[0] = 0
    faiss.normalize_L2(mine)
    real.normalize_L2(theirs)
    np.testing.assert_allclose(mine, theirs, rtol=1e-6)
    distances, ids = real.knn(QUERIES, X[:4], 6, metric)
    resources = faiss.StandardGpuResources()
    for found in (faiss.knn(QUERIES, X[:4], 6, metric), faiss.knn_gpu(resources, QUERIES, X[:4], 6, metric=metric)):
        np.testing.assert_allclose(found[0], distances, atol=1e-3, strict=True)
        np.testing.assert_array_equal(found[1], ids, strict=True)


def test_the_gpu_helpers_give_copies(device):
    index, options = filled("IDMap,IVF4,Flat"), faiss.GpuMultipleClonerOptions()
    with pytest.warns(UserWarning, match="float32"):
        options.shard = options.useFloat16 = True
    assert bool(faiss.get_num_gpus()) == (device == "cuda")
    copies = [
        faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), 0, index),
        faiss.index_cpu_to_gpus_list(index, gpus=[0]),
        faiss.index_gpu_to_cpu(faiss.index_cpu_to_all_gpus(index, co=options)),
    ]
    for copy in copies:
        assert_same_answers(index, copy)
        assert copy.index._native.device.startswith(device)
        copy.reset()
    assert index.ntotal == len(X)


@pytest.mark.parametrize(
    ("use", "kind", "nearest"),
    [
        (lambda: faiss.IndexHNSWFlat, AttributeError, "IndexFlatL2.*build_index"),
        (lambda: faiss.IndexBinaryHNSW, AttributeError, "IndexBinaryFlat"),
        (lambda: faiss.index_binary_factory(8, "BIVF4"), RuntimeError, "'BFlat'"),
        (
            lambda: setattr(faiss.index_factory(8, "IDMap,IVF4,Flat"), "nprobe", 2),
            AttributeError,
            r".*ivf\(index\).nprobe",
        ),
        (lambda: flat(X).hnsw, AttributeError, ".*build_index"),
        (lambda: faiss.IndexIVFPQFastScan, AttributeError, "IndexIVFPQ"),
        (lambda: faiss.ScalarQuantizer(8, 0).QT_4bit, AttributeError, "QT_8bit"),
        (lambda: faiss.ScalarQuantizer.QT_4bit, AttributeError, "QT_8bit"),
        (lambda: flat(X).search_preassigned, AttributeError, "search"),
        (lambda: faiss.index_factory(8, "HNSW32"), RuntimeError, "'Flat'.*build_index"),
        (lambda: faiss.index_factory(8, "IVF64_HNSW32,Flat"), RuntimeError, "'IVF1024,Flat'"),
        (lambda: faiss.index_factory(8, "IVF4,PQ4x4fs"), RuntimeError, "'IVF1024,PQ16'"),
        (lambda: faiss.index_factory(8, "ITQ4,Flat"), RuntimeError, "'PCAR"),
        (lambda: faiss.IndexFlat(8, 2), RuntimeError, "METRIC_L2"),
        (lambda: faiss.SearchParametersIVF(max_codes=9), RuntimeError, "nprobe"),
        (lambda: faiss.ParameterSpace().set_index_parameter(flat(X), "efSearch", 9), RuntimeError, "nprobe"),
        (lambda: setattr(faiss.index_factory(8, "IVF4,PQ4"), "polysemous_ht", 9), RuntimeError, "nprobe"),
        (lambda: setattr(flat(X), "metric_type", 0), RuntimeError, "setting it before the first add"),
        (lambda: faiss.copy_array_to_vector(np.uint8([1]), flat(X).codes), RuntimeError, "a new index"),
        (lambda: faiss.Kmeans(8, 2).train(X, weights=X[:, 0]), RuntimeError, "repeating"),
        (lambda: faiss.serialize_index(flat(X), 1), RuntimeError, "0"),
    ],
)
def test_what_is_not_offered_says_so_and_names_the_nearest(use, kind, nearest):
    with pytest.raises(kind, match=f"is not offered by warpbook.faiss; the nearest is {nearest}"):
        use()


def test_pickles_name_only_public_paths():
    index, clustering = filled("IDMap,OPQ2_4,IVF4,PQ4x4"), faiss.Clustering(8, 2)
    clustering.train(X, flat(X[:0]))
    params = faiss.SearchParametersIVF(sel=faiss.IDSelectorNot(faiss.IDSelectorRange(0, 9)))
    index.search(X[:1], 1, params=params)
    lists, rotation = faiss.extract_index_ivf(index), index.index.chain.at(0)
    things = [rotation, index, index.id_map, index.index.chain, lists.pq, lists.invlists, lists.cp, lists.direct_map]
    stored = pickle.dumps(
        [
            *things,
            faiss.PCAMatrix(8, 2),
            faiss.GpuIndexIVFPQConfig(),
            clustering,
            params,
            faiss.Kmeans(8, 2),
            faiss.VectorIOWriter(),
        ]
    )
    modules = {word for _, word, _ in pickletools.genops(stored) if isinstance(word, str) and "warpbook" in word}
    assert modules <= {"warpbook", "warpbook.faiss"}
    np.testing.assert_array_equal(pickle.loads(stored)[0].apply(X), rotation.apply(X))


INSTALLED = """
import importlib.util, pickle, sys, warpbook.faiss
warpbook.faiss.install()
warpbook.faiss.install()
import faiss
from faiss import IndexFlatL2
import faiss.contrib
assert faiss is warpbook.faiss and importlib.util.find_spec("faiss")
assert pickle.load(sys.stdin.buffer).reconstruct(0).tolist() == [1, 1]
"""


def test_install(real):
    with pytest.warns(UserWarning, match="already imported"):
        faiss.install()
    assert sys.modules["faiss"] is real
    theirs = real.IndexFlatL2(2)
    theirs.add(np.ones((1, 2)))
    environment = os.environ | {"WARPBOOK_DEVICE": "cpu"}
    subprocess.run([sys.executable, "-c", INSTALLED], input=pickle.dumps(theirs), env=environment, check=True)


def test_the_examples_in_help_run():
    runner, examples = doctest.DocTestRunner(), 0
    for name in faiss.__all__:
        if callable(value := getattr(faiss, name)):
            assert value.__doc__, name
            test = doctest.DocTestParser().get_doctest(value.__doc__, {"faiss": faiss, "np": np}, name, None, 0)
            examples += len(test.examples)
            assert not runner.run(test).failed
    assert examples > 30
