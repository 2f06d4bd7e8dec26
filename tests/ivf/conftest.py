"""Small indexes, and a float64 oracle that knows only their files."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from warpbook import IVFPQIndex
from warpbook.index.files import faiss_file
from warpbook.index.ivf import gpu


@pytest.fixture
def vectors():
    def make(rows, dim=16, seed=0):
        return np.random.default_rng(seed).standard_normal((rows, dim), np.float32)

    return make


@pytest.fixture
def trained(vectors):
    def make(device, nlist=5, **options):
        index = IVFPQIndex(16, nlist, 4, 4, device=device, **options)
        index.train(vectors(300))
        index.nprobe = nlist
        return index

    return make


@pytest.fixture
def saved(tmp_path):
    def content(index):
        index.save(tmp_path / "saved.index")
        return (tmp_path / "saved.index").read_bytes()

    return content


@pytest.fixture
def contents(saved):
    def decode(index):
        """Every row's list, id and decoded vector, in the order of the file."""
        file, lists = faiss_file.read(np.frombuffer(saved(index), np.uint8), "the file")
        labels, codes, ids = next(faiss_file.batches(lists, 2**40))
        bits = np.unpackbits(codes, axis=1, count=file.m * file.nbits, bitorder="little")
        words = bits.reshape(len(ids), file.m, file.nbits) @ (1 << np.arange(file.nbits))
        residuals = file.codebooks[np.arange(file.m), words].reshape(len(ids), -1).astype(np.float64)
        rows = residuals + file.centres[labels] * file.by_residual
        return SimpleNamespace(file=file, labels=labels, ids=ids, words=words, rows=rows)

    return decode


@pytest.fixture
def check_search(contents):
    def scores(queries, rows, inner_product):
        return np.array([-rows @ q if inner_product else np.square(rows - q).sum(axis=1) for q in queries])

    def check(index, queries, k, nprobe, **options):
        """The ids must be distinct, in probed lists, and as good as the best there; their distances must be true."""
        distances, ids = index.search(queries, k, nprobe=nprobe, **options)
        held, queries = contents(index), queries.astype(np.float64)
        if index.metric == "cosine":
            queries /= np.linalg.norm(queries, axis=1, keepdims=True)
        probes = scores(queries, held.file.centres, held.file.centres_inner_product).argsort(kind="stable")[:, :nprobe]
        sign, order = -1 if held.file.inner_product else 1, held.ids.argsort()
        assert (distances.dtype, ids.dtype, ids.shape) == (np.float32, np.int64, (len(queries), k))
        for number, true in enumerate(scores(queries, held.rows, held.file.inner_product)):
            true[~np.isin(held.labels, probes[number])] = np.inf
            best = np.sort(true[np.isfinite(true)])[:k]
            found, got = ids[number, : len(best)], sign * distances[number]
            assert len(set(found)) == len(best)
            assert (ids[number, len(best) :] == -1).all()
            assert (got[len(best) :] == np.finfo(np.float32).max).all()
            rows = order[held.ids[order].searchsorted(found)]
            scale = np.abs(held.rows[rows]) @ np.abs(queries[number]) if sign < 0 else best
            assert (np.abs(got[: len(best)] - best) <= 1e-5 * scale + 1e-42).all()
            assert (np.abs(true[rows] - best) <= 1e-5 * scale + 1e-42).all()
        return distances, ids

    return check


@pytest.fixture
def force_plan(monkeypatch):
    """Sends small searches down the routes that large ones take."""
    plan_search = gpu.plan_search

    def force(**choices):
        monkeypatch.setattr(gpu, "plan_search", lambda *shape: replace(plan_search(*shape), **choices))

    return force


@pytest.fixture
def synthetic(tmp_path):
    def make(
        device, sizes, m, dsub, nbits, metric="l2", *, scale=1, code_scale=1, shift=0, by_residual=True, **options
    ):
        """An index of random centres, codebooks and codes, with lists of exactly these sizes."""
        random, sizes, inner_product = np.random.default_rng(1), np.array(sizes), metric != "l2"
        centres = (shift + scale * random.standard_normal((len(sizes), m * dsub))).astype(np.float32)
        books = (scale * code_scale * random.standard_normal((m, 2**nbits, dsub))).astype(np.float32)
        shape = (m * dsub, len(sizes), m, nbits, 1)
        file = faiss_file.Description(*shape, inner_product, inner_product, by_residual, centres, books)
        codes = random.integers(0, 256, (sizes.sum(), file.code_size), np.uint8)
        parts = (np.split(array, sizes.cumsum()[:-1]) for array in (codes, random.permutation(sizes.sum())))
        with (tmp_path / "synthetic.index").open("wb") as out:
            faiss_file.write(out, file, sizes, zip(range(len(sizes)), *parts, strict=True))
        return IVFPQIndex.load(tmp_path / "synthetic.index", metric=metric, device=device, **options)

    return make
