"""Every kind of index goes both ways between warpbook and Faiss, and a damaged file is refused."""

import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warpbook as wb
import warpbook.faiss
from warpbook.index.files import contents, reading, writing


def assert_same_results(ours, theirs, queries):
    distances, ids = ours.search(queries, 5)
    their_distances, their_ids = theirs.search(queries, 6)
    np.testing.assert_allclose(distances, their_distances[:, :5], rtol=1e-4, atol=1e-4)
    gaps = np.abs(np.diff(their_distances.astype(np.float64), prepend=np.inf)) > 1e-3
    untied = gaps[:, :-1] & gaps[:, 1:]
    assert untied.mean() > 0.5
    assert (ids == their_ids[:, :5])[untied].all()


def in_faiss(faiss, content):
    return faiss.deserialize_index(np.frombuffer(content, np.uint8))


@pytest.mark.parametrize("metric", ["l2", "inner_product", "cosine"])
@pytest.mark.parametrize("own_ids", [False, True])
def test_faiss_opens_ours_and_we_open_what_it_writes_back(make, device, faiss, vectors, saved, metric, own_ids):
    index, queries = make(metric), vectors(20, seed=1)
    ids = index.add(vectors(200), np.arange(200) * 2**33 - 2**38 if own_ids else None)
    index.remove(ids[: 9 * own_ids])
    theirs = in_faiss(faiss, saved(index))
    assert theirs.ntotal == len(index)
    assert_same_results(index, theirs, queries)
    assert_same_results(index, in_faiss(warpbook.faiss, saved(index)), queries)

    again = wb.load_index(saved(index), device=device)
    assert (type(again), again.metric, saved(again)) == (type(index), metric, saved(index))
    back = wb.load_index(faiss.serialize_index(theirs).tobytes(), device=device)
    assert back.metric == metric
    assert_same_results(back, index, queries)


@pytest.mark.parametrize("inner_product", [False, True])
@pytest.mark.parametrize(
    ("factory", "opened_as"),
    [
        ("Flat", wb.FlatIndex),
        ("IDMap,Flat", wb.FlatIndex),
        ("IVF4,Flat", wb.IVFIndex),
        ("IDMap2,IVF4,Flat", wb.IVFIndex),
        ("IVF4,SQ8", wb.IVFIndex),
        ("IVF4,SQfp16", wb.IVFIndex),
        ("OPQ4,IVF4,PQ4x4np", wb.IVFPQIndex),
        ("IVF4,PQ4x4np,RFlat", wb.IVFPQIndex),
        ("IDMap,RR8,IVF4,PQ4x4np,RFlat", wb.IVFPQIndex),
    ],
)
def test_we_open_faiss(device, faiss, vectors, saved, monkeypatch, factory, opened_as, inner_product):
    monkeypatch.setattr(contents, "RUN_BYTES", 1000)  # so that lists are both cut and joined
    metric = faiss.METRIC_INNER_PRODUCT if inner_product else faiss.METRIC_L2
    theirs = faiss.index_factory(8, factory.removeprefix("IDMap,"), metric)
    if factory.startswith("IDMap,"):  # Faiss 1.9's factory would put it inside the refinement
        theirs = faiss.IndexIDMap(theirs)
    x, queries = vectors(700), vectors(20, seed=1)
    if "OPQ" in factory:
        faiss.downcast_VectorTransform(theirs.chain.at(0)).niter = 1
    theirs.train(x)
    theirs.add_with_ids(x, 5 - 3 * np.arange(700) ** 2) if "IDMap" in factory else theirs.add(x)
    if "IVF" in factory:
        faiss.extract_index_ivf(theirs).nprobe = 2
    if "RFlat" in factory:  # all candidates, since the two are asked for different k
        (faiss.downcast_index(theirs.index) if "IDMap" in factory else theirs).k_factor = 150
    ours = wb.load_index(faiss.serialize_index(theirs).tobytes(), device=device)
    assert type(ours) is opened_as
    assert_same_results(ours, theirs, queries)
    ours.add(vectors(50, seed=2))
    assert_same_results(ours, in_faiss(faiss, saved(ours)), queries)


@pytest.mark.parametrize("by_residual", [False, True])
@pytest.mark.parametrize("scalar", ["QT_8bit", "QT_fp16"])
def test_scalar_codes_decode_as_in_faiss(device, faiss, vectors, scalar, by_residual):
    number, x = getattr(faiss.ScalarQuantizer, scalar), vectors(300)
    theirs = faiss.IndexIVFScalarQuantizer(faiss.IndexFlatL2(8), 8, 4, number, faiss.METRIC_L2, by_residual)
    theirs.train(x)
    theirs.add(x[:100])
    ours = wb.load_index(faiss.serialize_index(theirs).tobytes(), device=device)
    ours.add(x[100:])
    theirs.add(x[100:])
    theirs.make_direct_map()
    same = np.isclose(ours.reconstruct(np.arange(300)), theirs.reconstruct_n(0, 300), atol=1e-5)
    assert same[:100].all() and same.mean() > 0.99  # a value on the edge of two codes may go either way


def test_a_rotation_around_a_refined_index(device, faiss, vectors):
    theirs = faiss.IndexPreTransform(faiss.RandomRotationMatrix(8, 8), faiss.index_factory(8, "IVF1,PQ4x4np,RFlat"))
    theirs.train(x := vectors(700))
    theirs.add(x)
    ours = wb.load_index(faiss.serialize_index(theirs).tobytes(), device=device)
    np.testing.assert_allclose(ours.reconstruct(np.arange(700)), x, atol=1e-5)


@pytest.mark.parametrize("direct_map", [1, 2])
def test_direct_maps_are_written_when_asked_for(faiss, vectors, direct_map, tmp_path):
    theirs, x = faiss.index_factory(8, "IVF4,Flat"), vectors(200)
    theirs.train(x)
    theirs.set_direct_map_type(direct_map)
    theirs.add(x)
    with (tmp_path / "index").open("wb") as file:
        writing.write(file, reading.read(faiss.serialize_index(theirs).tobytes()))
    np.testing.assert_array_equal(faiss.read_index(str(tmp_path / "index")).reconstruct_batch(np.arange(200)), x)


def test_untrained_indexes_are_saved_too(untrained, kind, faiss, vectors, saved):
    again = wb.load_index(saved(untrained), device="cpu")
    assert repr(again) == repr(untrained)
    assert again.is_trained == in_faiss(faiss, saved(untrained)).is_trained == (kind == "flat")


@pytest.mark.parametrize(
    ("factory", "named"),
    [
        ("HNSW8", "HNSW"),
        ("SQ4", "of type 1"),
        ("IVF4,SQ4", "type 1"),
        ("PCA4,Flat", "dimensions to 4"),
        ("OPQ2_4,IVF4,PQ2", "8 dimensions to 4"),
        ("RR8,IVF4,Flat", "rotated IVFIndex"),
        ("Flat,RFlat", "refined FlatIndex"),
        ("IVF4,PQ4,Refine(SQ8)", "refining index is 'IxSQ'"),
        ("L2norm,Flat", "L2 distances between unit vectors"),
    ],
)
def test_other_indexes_are_refused_by_name(faiss, factory, named):
    with pytest.raises(ValueError, match=named):
        wb.load_index(faiss.serialize_index(faiss.index_factory(8, factory)).tobytes())


@pytest.fixture
def tiny(make, vectors, saved, bare):
    index = make("cosine")
    index.add(vectors(3), [7, -9, 2**40])
    return bare(saved(index))


on_the_cpu = pytest.mark.parametrize("device", ["cpu"])


@on_the_cpu
def test_every_cut_off_file_is_refused(tiny):
    for length in range(0, len(tiny), 3):
        with pytest.raises(ValueError, match="cut off"):
            wb.load_index(tiny[:length])
    with pytest.raises(ValueError, match="1 bytes follow"):
        wb.load_index(tiny + b"\0")


@on_the_cpu
def test_values_that_are_not_finite_are_refused(tiny):
    stored = reading.read(tiny)
    run = next(iter(stored.runs()))
    if isinstance(stored, contents.FlatContents):
        arrays = [run]
    else:
        arrays = [stored.centres, stored.rotation, run.vectors, *stored.codec.learnt]
        arrays += [run.codes.view(stored.codec.storage)] if "float" in stored.codec.storage else []
    for array in (array for array in arrays if array is not None):
        start = array.ravel()[:4].tobytes()
        with pytest.raises(ValueError, match=r"NaN|no rotation"):
            wb.load_index(tiny.replace(start, np.full(4, np.nan, array.dtype).tobytes()))


@on_the_cpu
@pytest.mark.parametrize("kind", ["refined"])
def test_wrappers_must_agree_with_what_they_wrap(tiny):
    factor_at, header = len(tiny) - 36, tiny[:37]
    for content, message in [
        (tiny[:-32] + struct.pack("<Qqq", 2, 7, 8), "id map has 2 entries for 3"),
        (tiny[:factor_at] + struct.pack("<f", 0) + tiny[factor_at + 4 :], "refining factor is 0"),
        (tiny[:4] + struct.pack("<i", 9) + tiny[8:], "dimension 9 wraps one of 8"),
        (header * 5000 + tiny, "nests more than 16"),
    ]:
        with pytest.raises(ValueError, match=message):
            wb.load_index(content)


def use_or_refuse(content):
    with suppress(ValueError), np.errstate(all="ignore"):
        index = wb.load_index(content, device="cpu")
        assert len(index.ids) == len(index) >= (index.search(np.ones((1, index.dim)), 2)[1] != -1).sum()


@on_the_cpu
@pytest.mark.parametrize("kind", ["flat", "int8", "refined-opq"])
def test_a_lying_header_allocates_nothing(tiny):
    use_or_refuse(tiny)
    tracemalloc.start()
    try:
        for offset in range(0, len(tiny) - 7, 1 + len(tiny) // 1000):
            with suppress(ValueError):
                wb.load_index(tiny[:offset] + struct.pack("<Q", 2**31 - 1) + tiny[offset + 8 :], device="cpu")
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@on_the_cpu
@settings(max_examples=30)
@given(edits=st.lists(st.tuples(st.floats(0, 1), st.binary(min_size=1, max_size=8)), min_size=1, max_size=3))
def test_any_bytes_give_an_index_or_a_value_error(tiny, edits):
    content = bytearray(tiny)
    for place, written in edits:
        offset = int(place * len(tiny))
        content[offset : offset + len(written)] = written
    use_or_refuse(bytes(content))
