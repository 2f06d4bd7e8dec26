"""Files go both ways between warpbook and Faiss, and anything else is refused by name."""

import struct
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpbook import IVFPQIndex


@pytest.fixture
def faiss():
    faiss = pytest.importorskip("faiss")
    faiss.omp_set_num_threads(1)  # its threads spin, which is slow on a busy machine
    return faiss


@pytest.fixture
def file(tmp_path):
    return str(tmp_path / "index")


@pytest.fixture
def load(tmp_path):
    def from_bytes(content, **options):
        (tmp_path / "bytes.index").write_bytes(content)
        return IVFPQIndex.load(tmp_path / "bytes.index", device="cpu", **options)

    return from_bytes


def faiss_bytes(content):
    """Without the trailer and its mark, so that no checksum hides what the other checks find."""
    return content[:24] + struct.pack("<q", 2**20) + content[32 : content.rindex(b"warpbook")]


def assert_same_results(ours, theirs, queries):
    (distances, ids), (their_distances, their_ids) = ours.search(queries, 10), theirs.search(queries, 11)
    np.testing.assert_allclose(distances, their_distances[:, :10], rtol=1e-4, atol=1e-4)
    gaps = np.abs(np.diff(their_distances.astype(np.float64), prepend=np.inf)) > 1e-3
    untied = gaps[:, :-1] & gaps[:, 1:]
    assert untied.mean() > 0.5
    assert (ids == their_ids[:, :10])[untied].all()


@pytest.mark.parametrize(
    ("metric", "nbits", "rows"), [("l2", 8, 900), ("inner_product", 5, 900), ("cosine", 4, 900), ("l2", 7, 30)]
)
def test_faiss_opens_ours(device, faiss, file, vectors, metric, nbits, rows):
    index, queries = IVFPQIndex(12, 64, 3, nbits, metric=metric, device=device), vectors(30, 12, seed=1)
    index.train(vectors(900, 12))
    index.add(vectors(rows, 12), np.arange(rows) * 2**33)
    index.nprobe = 40
    index.save(file)
    theirs = faiss.read_index(file)
    assert (theirs.ntotal, faiss.extract_index_ivf(theirs).nprobe) == (rows, 40)
    assert_same_results(index, theirs, queries)
    rewritten, ours = faiss.serialize_index(theirs).tobytes(), Path(file).read_bytes()
    assert rewritten == ours[:24] + rewritten[24:32] + ours[32 : len(rewritten)]  # but for the trailer and its mark


@pytest.mark.parametrize("inner_product", [False, True])
@pytest.mark.parametrize("variant", ["plain", "other centres", "no residuals", "array map", "hash map", "3 bits"])
def test_we_open_faiss(device, faiss, file, vectors, inner_product, variant):
    centres = faiss.IndexFlatIP(16) if inner_product != (variant == "other centres") else faiss.IndexFlatL2(16)
    metric = faiss.METRIC_INNER_PRODUCT if inner_product else faiss.METRIC_L2
    theirs, x = faiss.IndexIVFPQ(centres, 16, 8, 4, 3 if variant == "3 bits" else 4, metric), vectors(700)
    theirs.by_residual, theirs.nprobe = variant != "no residuals", 3
    theirs.train(x)
    if variant.endswith("map"):
        theirs.set_direct_map_type(faiss.DirectMap.Array if variant == "array map" else faiss.DirectMap.Hashtable)
    theirs.add_with_ids(x, np.arange(700)) if variant == "hash map" else theirs.add(x)
    faiss.write_index(theirs, file)
    ours = IVFPQIndex.load(file, device=device)
    assert_same_results(ours, theirs, vectors(30, seed=1))

    more = vectors(200, seed=2)
    ids = ours.add(more)
    theirs.add_with_ids(more, ids) if variant == "hash map" else theirs.add(more)
    ours.save(file)
    assert_same_results(ours, faiss.read_index(file), vectors(30, seed=1))
    theirs.make_direct_map()
    np.testing.assert_allclose(ours.reconstruct(np.arange(900)), theirs.reconstruct_n(0, 900), atol=1e-5)


def test_repeated_and_negative_ids_from_faiss(device, faiss, file, vectors):
    theirs = faiss.index_factory(16, "IVF4,PQ4x4np")
    theirs.train(vectors(700))
    theirs.add_with_ids(vectors(4), np.array([-5, 7, 7, -(2**40)]))
    theirs.ntotal += 3
    faiss.write_index(theirs, file)
    ours = IVFPQIndex.load(file, id_storage="host", device=device)
    assert len(ours) == 4
    assert ours.add(vectors(1)).tolist() == [8]
    assert ours.remove([7, -5]) == 3
    with pytest.raises(ValueError, match=f"{-(2**40)}; with id_storage='int32'"):
        IVFPQIndex.load(file, id_storage="int32", device=device)


def test_untrained_files(faiss, load, saved):
    theirs = faiss.serialize_index(faiss.index_factory(16, "IVF4,PQ4x5np")).tobytes()
    ours = IVFPQIndex(16, 4, 4, 5, device="cpu")
    ours.nprobe = 1
    assert saved(ours) == saved(load(theirs))
    assert faiss_bytes(saved(load(theirs))) == theirs
    assert not load(theirs).is_trained


@pytest.mark.parametrize(
    ("factory", "named"),
    [
        ("Flat", "class FlatIndex"),
        ("IVF4,PQ4x4fs", "fast-scan"),
        ("IVF4,Flat", "class IVFIndex"),
        ("HNSW8", "HNSW"),
        ("IVF4_HNSW8,PQ4np", "coarse quantizer is 'IHNf'"),
        ("IMI2x2,PQ4np", "Imiq"),
        ("IVF4,PQ4x10np", "10 bits"),
    ],
)
def test_other_indexes_are_refused_by_name(faiss, load, factory, named):
    theirs = faiss.index_factory(16, factory)
    with pytest.raises(ValueError, match=named):
        load(faiss.serialize_index(theirs).tobytes())


def mean_error(index, x):
    index.train(x)
    return np.square(index.reconstruct(index.add(x)) - x).sum(axis=1).mean()


# The errors of faiss-cpu 1.16 are kept as figures, since it takes longer to get them than this whole suite.
@pytest.mark.parametrize(("m", "faiss_error"), [(16, 12_175), (32, 4_682)])
def test_sift_is_reconstructed_as_well_as_by_faiss(device, sift, m, faiss_error):
    assert mean_error(IVFPQIndex(128, 64, m, device=device), sift.base) < 1.02 * faiss_error


@pytest.mark.gpu
def test_minilm_is_reconstructed_as_well_as_by_faiss(minilm):
    assert mean_error(IVFPQIndex(384, 256, 48, device="cuda"), minilm) < 1.02 * 0.3153


def test_part_of_minilm_beside_faiss(device, faiss, minilm):
    x, theirs = minilm[::8].copy(), faiss.index_factory(384, "IVF32,PQ24x6np")
    theirs.train(x)
    faiss_error = np.square(theirs.sa_decode(theirs.sa_encode(x)) - x).sum(axis=1).mean()
    assert mean_error(IVFPQIndex(384, 32, 24, 6, device=device), x) < 1.02 * faiss_error


def test_the_metric_on_loading(load, saved, trained):
    cosine, l2 = saved(trained("cpu", metric="cosine")), saved(trained("cpu"))
    assert [load(cosine).metric, load(cosine, metric="inner_product").metric] == ["cosine", "inner_product"]
    assert load(saved(trained("cpu", metric="inner_product")), metric="cosine").metric == "cosine"
    for content, metric in ((cosine, "l2"), (l2, "cosine")):
        with pytest.raises(ValueError, match=f"metric for .* is '{metric}'"):
            load(content, metric=metric)


@pytest.fixture(params=[[2, 0, 0, 0, 3], [1, 2, 3]], ids=["sparse", "full"])
def tiny(request, synthetic, saved):
    return faiss_bytes(saved(synthetic("cpu", request.param, 2, 1, 4)))


def test_every_cut_off_file_is_refused(load, tiny):
    for length in range(len(tiny)):
        with pytest.raises(ValueError, match="cut off"):
            load(tiny[:length])


def test_inconsistent_files_are_refused(load, tiny):
    for content, message in [
        (tiny + b"\0", "1 bytes follow"),
        (tiny.replace(b"ilar", b"ilod"), "on-disk"),
        (tiny[:8] + bytes(8) + tiny[16:], "header says 0"),
        (tiny[:32] + b"\0" + tiny[33:], "untrained but holds"),
        (tiny[:33] + b"\2" + tiny[34:], "metric 2"),
        (tiny[:98] + struct.pack("<f", np.nan) + tiny[102:], "centres hold NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(content)


def use_or_refuse(load, content):
    with suppress(ValueError):
        index = load(content)
        assert (
            (index.search(np.ones((1, index.dim)), 2, nprobe=9)[1] != -1).sum() <= len(index) == index.list_sizes.sum()
        )


@pytest.mark.parametrize("claim", [2**31 - 1, 2**64 - 1])
def test_a_lying_header_allocates_nothing(load, tiny, claim):
    use_or_refuse(load, tiny)
    tracemalloc.start()
    try:
        for offset in range(len(tiny) - 7):
            use_or_refuse(load, tiny[:offset] + struct.pack("<Q", claim) + tiny[offset + 8 :])
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@settings(max_examples=100)
@given(edits=st.lists(st.tuples(st.integers(0, 450), st.integers(0, 8), st.binary(max_size=8)), min_size=1, max_size=3))
def test_any_bytes_give_an_index_or_a_value_error(load, tiny, edits):
    content = bytearray(tiny)
    for offset, removed, inserted in edits:
        content[offset : offset + (len(inserted) if removed < 7 else removed)] = inserted
    use_or_refuse(load, bytes(content))
