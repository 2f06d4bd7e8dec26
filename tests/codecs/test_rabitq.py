"""RaBitQ, against its definition worked out in float64 from the file, against the true rows, and against Faiss."""

import copy
import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import warpbook as wb
from warpbook.index.files import reading
from warpbook.index.ivf import plan

METRICS = ["l2", "inner_product", "cosine"]


def vectors(rows, dim, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, dim), np.float32) + np.float32(0.3)


def filled(x, bits, metric, device, nlist=3):
    index = wb.IVFIndex(x.shape[1], nlist, metric, "rabitq", bits=bits, device=device)
    index.train(x)
    index.add(x)
    index.nprobe = nlist
    return index


def saved(index):
    index.save(file := io.BytesIO())
    return file.getvalue()


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def estimates(index, x, queries):
    """Of every pair, from the true residuals and the levels in the file. Lower is better."""
    file, dim, bits = reading.read(saved(index)), x.shape[1], index.bits
    labels, codes, ids = (np.concatenate([run[part] for run in file.runs()]) for part in range(3))
    levels = np.unpackbits(codes, axis=1, count=dim, bitorder="little") * 2.0 ** (bits - 1) - (2**bits - 1) / 2
    low = np.unpackbits(codes[:, (dim + 7) // 8 + 12 :], axis=1, count=dim * (bits - 1), bitorder="little")
    levels += low.reshape(len(ids), dim, bits - 1) @ 2 ** np.arange(bits - 1)
    x, queries = ((unit(v) if index.metric == "cosine" else v).astype(float) @ file.rotation.T for v in (x, queries))
    centres = file.centres[labels].astype(float)
    r, targets = x[ids] - centres, queries[:, None] - centres
    decoded = levels * (np.vecdot(r, r) / np.vecdot(levels, r))[:, None]
    scores = {
        "l2": lambda: np.maximum(np.vecdot(targets, targets - 2 * decoded) + np.vecdot(r, r), 0),
        "inner_product": lambda: -queries @ (centres + decoded).T,
        "cosine": lambda: -queries @ centres.T - np.vecdot(r, centres) - np.vecdot(targets, decoded),
    }[index.metric]()
    return scores[:, np.argsort(ids)]


def assert_best(found, scores, metric):
    distances, ids = found
    signed, tolerance = distances if metric == "l2" else -distances, 2e-5 * np.abs(scores).max()
    assert_allclose(signed, np.sort(scores, axis=1)[:, : ids.shape[1]], rtol=0, atol=tolerance)
    assert_allclose(signed, np.take_along_axis(scores, ids, 1), rtol=0, atol=tolerance)


def recall(index, x, queries):
    truth, found = wb.knn(queries, x, 10, index.metric, device="cpu")[1], index.search(queries, 10)[1]
    return (truth[:, :, None] == found[:, None]).any(axis=2).mean()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("bits", "dim", "metric", "offset"),
    [
        *[(1, 37, "l2", 0), (2, 130, "cosine", 0), (3, 5, "inner_product", 0), (4, 160, "l2", 0)],
        *[(5, 64, "inner_product", 0), (6, 33, "l2", 0), (7, 70, "l2", 0), (8, 70, "l2", 0), (8, 31, "cosine", 0)],
        *[(1, 70, "l2", 9), (4, 40, "cosine", 9)],  # lists far apart, which are scanned in float16
    ],
)
def test_every_route_gives_the_estimate(path, monkeypatch, bits, dim, metric, offset):
    apart = np.float32(offset * vectors(3, dim, 2))
    x, queries = vectors(390, dim) + np.tile(apart, (130, 1)), vectors(39, dim, 1) + np.tile(apart, (13, 1))
    index = filled(x, bits, metric, path)
    scores, direct = estimates(index, x, queries), index.search(queries, 7)
    assert_best(direct, scores, metric)
    assert_best(index.search(queries[:1], 7), scores[:1], metric)
    monkeypatch.setattr(plan, "FEW_SCORED_VALUES", 0)
    assert_array_equal(copy.copy(index).search(queries, 7), direct)


@pytest.mark.parametrize("metric", METRICS)
def test_the_whole_interface(device, metric, monkeypatch):
    x, queries = vectors(300, 24), vectors(9, 24, 1)
    index = filled(x, 2, metric, device)
    scores = estimates(index, x, queries)
    hidden = np.where(np.arange(300) % 3, scores, 2 * np.abs(scores).max())
    for route in ("measure", "decode", "scan"):
        monkeypatch.setattr(plan, "all_lists_route", lambda *sizes, route=route, **options: route)
        index.recall = 1
        assert_best(index.search(queries, 5, deny=np.arange(0, 300, 3)), hidden, metric)
    index.nprobe, radius = 3, np.sort(scores, axis=None)[40:42].mean()
    offsets = index.range_search(queries, radius if metric == "l2" else -radius)[0]
    assert_array_equal(np.diff(offsets), (scores < radius).sum(axis=1))
    index.remove(np.arange(0, 300, 3))
    index.upsert(x[1:2], [1])
    assert_best(found := index.search(queries, 5), hidden, metric)
    for other in (wb.load_index(saved(index), device=device), pickle.loads(pickle.dumps(copy.copy(index)))):
        assert (other.storage, other.bits, other.metric, len(other)) == ("rabitq", 2, metric, 200)
        assert_allclose(other.search(queries, 5), found, rtol=1e-4 * (other.device != index.device))
    again = wb.load_index(saved(index), device=device)
    for each in (index, again):
        each.add(3 * queries)
    assert_array_equal(again.search(queries, 5), index.search(queries, 5))


@pytest.mark.parametrize(("bits", "error"), [(1, 0.78), (2, 0.38), (4, 0.11), (8, 0.008)])
def test_later_rows_of_any_size_are_stored_as_well_as_the_first(device, bits, error):
    """Each error is a little above that of the best even steps for normal values, as the tangent of their angle."""
    index = filled(vectors(100, 128), bits, "l2", device, nlist=1)
    centre = reading.read(saved(index))
    centre = centre.centres @ centre.rotation
    for x in (vectors(99, 128, 1), 1e6 * vectors(99, 128, 2), 50 * np.eye(99, 128, dtype=np.float32)):
        errors = np.linalg.norm(index.reconstruct(index.add(x)) - x, axis=1) / np.linalg.norm(x - centre, axis=1)
        assert 0.6 * error < errors.mean() < error


@pytest.mark.parametrize("scale", [1e-12, 1e-3, 1e9])
@pytest.mark.parametrize("metric", ["l2", "inner_product"])
def test_recall_does_not_depend_on_scale(device, metric, scale):
    x, queries = vectors(400, 32), vectors(30, 32, 1)
    usual = recall(filled(x, 4, metric, device), x, queries)
    x, queries = x * np.float32(scale), queries * np.float32(scale if metric == "l2" else 1)
    assert recall(filled(x, 4, metric, device), x, queries) > usual - 0.04 > 0.8


def test_rows_on_their_centre_one_dimension_and_bad_input(device):
    index = filled(np.ones((40, 1), np.float32), 3, "l2", device, nlist=1)
    assert_allclose(index.search([[3.0]], 2)[0], [[4, 4]], rtol=1e-6)
    for value, cause in ((np.nan, "NaN"), (1e30, "scale it down")):
        with pytest.raises(ValueError, match=cause):
            index.add([[0.0], [value]])
    assert len(index) == 40 and "bits=3" in repr(index)
    for storage, bits in (("rabitq", 0), ("rabitq", 9), ("int8", 4)):
        with pytest.raises(ValueError, match="bits is"):
            wb.IVFIndex(8, 2, storage=storage, bits=bits)
    assert wb.load_index(saved(wb.IVFIndex(8, 2, storage="rabitq"))).bits == 4


@pytest.mark.parametrize(
    ("metric", "storage", "place"), [("l2", "float32", "device"), ("cosine", "float16", "host"), ("l2", "int8", "host")]
)
def test_full_rows_order_the_best_of_one_bit(device, metric, storage, place):
    x, queries = vectors(300, 48), vectors(20, 48, 1)
    options = {"refine": 12, "refine_storage": storage, "refine_on": place}
    index = wb.IVFIndex(48, 3, metric, "rabitq", bits=1, device=device, **options)
    index.train(x)
    index.add(x, attributes={"odd": np.arange(300) % 2})
    index.nprobe = 3
    assert recall(index, x, queries) > 0.95 > 0.7 > recall(filled(x, 1, metric, device), x, queries)
    found = index.search(queries, 5, where={"odd": 1})
    assert_array_equal(wb.load_index(saved(index), device=device).search(queries, 5, where={"odd": 1}), found)
    if storage == "float32":
        theirs = pytest.importorskip("faiss", minversion="1.16").deserialize_index(np.frombuffer(saved(index), "u1"))
        assert_array_equal(theirs.search(queries, 5)[1], index.search(queries, 5)[1])


def assert_as_faiss(index, theirs, queries):
    """With more than one bit, Faiss passes over a row whose signs make it seem too far, so it is asked for all."""
    (distances, ids), (wanted, wanted_ids) = index.search(queries, 5), theirs.search(queries, theirs.ntotal)
    assert_allclose(distances, wanted[:, :5], rtol=1e-4, atol=1e-4)
    assert_array_equal(ids, wanted_ids[:, :5])
    assert (theirs.search(queries, 5)[1][:, :, None] == ids[:, None]).any(axis=2).mean() > 0.9


@pytest.mark.parametrize("bits", [1, 2, 5, 8])
@pytest.mark.parametrize("metric", METRICS)
def test_files_pass_both_ways(device, metric, bits):
    faiss = pytest.importorskip("faiss", minversion="1.16")
    x, queries = vectors(200, 43), vectors(20, 43, 1)
    index = filled(x, bits, metric, device)
    assert_as_faiss(index, faiss.deserialize_index(np.frombuffer(saved(index), np.uint8)), queries)

    description = "L2norm," * (metric == "cosine") + "RR," * (bits != 5) + f"IVF3,RaBitQ{bits}"
    theirs = faiss.index_factory(43, description, int(metric == "l2"))
    lists = faiss.downcast_index(faiss.extract_index_ivf(theirs))
    lists.qb, lists.nprobe = 0, 3
    theirs.train(x)
    theirs.add(x)
    whole = faiss.serialize_index(theirs).tobytes()
    assert_as_faiss(wb.load_index(whole, device=device), theirs, queries)
    with pytest.raises(ValueError, match="NaN"):
        wb.load_index(whole[: -8 * (count := lists.get_list_size(2)) - 4] + b"\xff" * 4 + whole[-8 * count :])
