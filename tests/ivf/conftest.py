"""Small indexes, and a float64 oracle that knows only their files."""

from types import SimpleNamespace

import numpy as np
import pytest

from warpbook import IVFIndex, IVFPQIndex
from warpbook.index.codecs import STORAGES, ProductCodec
from warpbook.index.files import reading, writing
from warpbook.index.files.contents import IVFContents, Run
from warpbook.index.ivf import plan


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
        file = STORAGES["int8"].from_file(reading.read(saved(index), "the file"))
        runs, codec = list(file.runs()), file.codec
        labels, codes, ids = (np.concatenate([run[part] for run in runs]) for part in range(3))
        if isinstance(codec, ProductCodec):
            bits = np.unpackbits(codes, axis=1, count=codec.m * codec.nbits, bitorder="little")
            words = bits.reshape(len(ids), codec.m, codec.nbits) @ (1 << np.arange(codec.nbits))
            residuals = codec.codebooks[np.arange(codec.m), words].reshape(len(ids), -1)
        elif codec.storage == "int8":
            stretches = codes[:, -4:].copy().view(np.float32)
            residuals = codec.minimum + (128.5 + (codes[:, :-4] - 128.0) * stretches) / 255 * codec.range
        else:
            residuals = codes.view(codec.storage)
        rows = residuals.astype(np.float64) + file.centres[labels] * file.by_residual
        return SimpleNamespace(file=file, labels=labels, ids=ids, rows=rows)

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
        sign, order = 1 if index.metric == "l2" else -1, held.ids.argsort()
        assert (distances.dtype, ids.dtype, ids.shape) == (np.float32, np.int64, (len(queries), k))
        for number, true in enumerate(scores(queries, held.rows, sign < 0)):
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
    own = {name: getattr(plan, name) for name in ("multiplies", "multiplies_centres", "group_for")}

    def force(tensor_cores=None, group=None):
        monkeypatch.setattr("warpbook.index.ivf.gpu.MOST_RECORDINGS", -1)  # one would repeat the earlier plan
        for (name, function), choice in zip(own.items(), (tensor_cores, tensor_cores, group), strict=True):
            monkeypatch.setattr(plan, name, function if choice is None else lambda *shape, choice=choice: choice)

    return force


@pytest.fixture
def synthetic(tmp_path):
    def make(device, sizes, m, dsub, code, metric="l2", *, scale=1, code_scale=1, shift=0, by_residual=True, **options):
        """An index of random centres and codes, with lists of exactly these sizes. `code` is nbits, or a storage."""
        random, sizes, dim, spread = np.random.default_rng(1), np.array(sizes), m * dsub, scale * code_scale
        centres = (shift + scale * random.standard_normal((len(sizes), dim))).astype(np.float32)
        labels = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        if code == "int8":
            ranges = (spread * random.uniform(3, 4, dim)).astype(np.float32)
            codec = STORAGES[code](dim, -0.45 * ranges, ranges)
        elif isinstance(code, str):
            codec = STORAGES[code](dim)
        else:
            codec = ProductCodec(dim, m, code, (spread * random.standard_normal((m, 2**code, dsub))).astype(np.float32))
        codes = random.integers(0, 256, (len(labels), codec.code_size), np.uint8)
        if code in ("float32", "float16"):
            values = spread * random.standard_normal((len(labels), dim)) + centres[labels] * (code == "float32")
            codes, by_residual = values.astype(code).view(np.uint8), by_residual and code == "float16"
        runs = [Run(labels, codes, random.permutation(len(labels)))]
        file = IVFContents(dim, metric, len(sizes), 1, codec, by_residual, centres, metric != "l2", sizes, lambda: runs)
        with (tmp_path / "synthetic.index").open("wb") as out:
            writing.write(out, file)
        kind, read = IVFIndex if isinstance(code, str) else IVFPQIndex, reading.read(tmp_path / "synthetic.index")
        return kind._from_contents(read, options.get("id_storage", "int64"), device)

    return make
