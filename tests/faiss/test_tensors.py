"""Tensors and CuPy arrays give what NumPy arrays give, as their own kind and on their own device."""

import runpy

import numpy as np
import pytest

import warpbook.faiss as faiss
from warpbook.datasets import blobs
from warpbook.faiss import tensors
from warpbook.runtime.arrays import is_torch, to_host

X = blobs(600, 8)
QUERIES = X[:20] + np.float32(0.01)
KINDS = ["Flat", "IDMap2,L2norm,Flat", "IVF4,SQ8", "IDMap,PCA4,IVF4,PQ2x4,RFlat", "SQ8", "IDMap2,BFlat"]


@pytest.fixture
def torch(monkeypatch):
    """With `torch_utils` imported, for this test alone."""
    module = pytest.importorskip("torch")
    monkeypatch.setattr(tensors, "torch_utils_imported", False)
    runpy.run_module("warpbook.faiss.contrib.torch_utils")
    return module


@pytest.fixture(params=["tensor", "cupy"])
def convert(request, device):
    if request.param == "cupy":
        return pytest.importorskip("cupy").asarray if device == "cuda" else pytest.skip("CuPy needs a GPU")
    torch = request.getfixturevalue("torch")
    return lambda x: torch.as_tensor(x, device=device)


def assert_same(found, expected, like):
    for part, wanted in zip(found, expected, strict=True):
        assert (type(part), part.device) == (type(like), like.device)
        values = part.cpu().numpy() if is_torch(part) else to_host(part)
        assert values.dtype == (np.int64 if wanted.dtype == np.uint64 else wanted.dtype)
        np.testing.assert_allclose(values, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_index(convert, kind):
    binary = "BFlat" in kind
    x, queries = (np.packbits(rows > 0, axis=1) if binary else rows for rows in (X, QUERIES))
    index = (faiss.index_binary_factory if binary else faiss.index_factory)(8, kind)
    index.train(convert(x))
    plain, ids, like = faiss.clone_index(index), 1000 - np.arange(len(x)), convert(queries)
    for each, given in ((index, convert), (plain, np.asarray)):
        for span in (slice(5), slice(5, None)):
            each.add_with_ids(given(x[span]), given(ids[span])) if "IDMap" in kind else each.add(given(x[span]))
            assert_same(index.search(like, 7), index.search(queries, 7), like)
    assert_same(index.search(like, 7), plain.search(queries, 7), like)
    assert_same(index.range_search(like, 0.5), plain.range_search(queries, 0.5), like)
    assert_same(index.search_and_reconstruct(like, 2), plain.search_and_reconstruct(queries, 2), like)
    out = [convert(np.zeros_like(part)) for part in plain.search(queries, 3)]
    found = index.search(like, 3, D=out[0], I=out[1])
    assert found[0] is out[0] and found[1] is out[1]
    assert_same(out, plain.search(queries, 3), like)


def test_functions_and_queries_that_are_not_finite(convert):
    like, rows = convert(QUERIES), convert(X)
    assert_same(faiss.knn(like, rows[:3], 5), faiss.knn(QUERIES, X[:3], 5), like)
    assert_same([faiss.pairwise_distances(like, rows)], [faiss.pairwise_distances(QUERIES, X)], like)
    out = [convert(np.zeros((20, 5), dtype)) for dtype in (np.float32, np.int64)]
    faiss.knn_gpu(None, like, rows, 5, *out)
    assert_same(out, faiss.knn(QUERIES, X, 5), like)
    index, queries = faiss.IndexFlatL2(8), np.float32([X[0], X[1] * np.nan])
    index.add(rows)
    assert_same(index.search(convert(queries), 2), index.search(queries, 2), like)


def test_tensors_of_any_type_layout_and_stream(torch, device):
    index, rows = faiss.GpuIndexFlatL2(faiss.StandardGpuResources(), 8), torch.tensor(X, device=device)
    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        if device == "cuda":
            torch.cuda.synchronize()
            torch.cuda._sleep(50_000_000)  # so that a call on another stream would read the rows too early
        rounded = rows.T.contiguous().T.bfloat16().requires_grad_()
        index.add(rounded)
        distances, _ = index.search(rounded.double()[::7], 1)
        assert not distances.any() and not distances.requires_grad
        assert torch.equal(index.reconstruct_n(), rounded.float())
        assert torch.equal(index.reconstruct(torch.tensor(3, device=device)), rounded[3].float())
    assert isinstance(index.reconstruct(3, np.empty(8, np.float32)), np.ndarray)
    assert isinstance(index.search(QUERIES, 1)[0], np.ndarray)


def test_until_torch_utils_is_imported_tensors_on_the_cpu_give_arrays(torch, monkeypatch):
    monkeypatch.setattr(tensors, "torch_utils_imported", False)
    index = faiss.IndexFlatL2(8)
    index.add(torch.tensor(X))
    assert {type(found) for found in (*index.search(torch.tensor(QUERIES), 1), index.reconstruct(0))} == {np.ndarray}
