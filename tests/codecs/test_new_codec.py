"""A codec needs nothing outside its own class but a line in the list of codecs."""

import io

import numpy as np
import pytest

import warpbook as wb
from warpbook.index import codecs
from warpbook.index.codecs.scalar import ScalarCodec


class Bfloat16Codec(ScalarCodec):
    storage, value_bytes, subtype = "bfloat16", 2, 7

    def encode(self, x, labels, bad):
        return (self._subtract_origins(x, labels).view(np.uint32) + 0x8000 >> 16).astype(np.uint16).view(np.uint8)

    def values(self, codes):
        return (codes.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def test_a_new_codec_has_the_whole_interface_and_faiss_opens_its_file(monkeypatch):
    faiss = pytest.importorskip("faiss")
    monkeypatch.setitem(codecs.STORAGES, "bfloat16", Bfloat16Codec)
    monkeypatch.setattr("warpbook.index.files.ivf.CODECS", [*codecs.CODECS, Bfloat16Codec])
    x = np.random.default_rng(0).standard_normal((400, 8), np.float32)
    index, file = wb.IVFIndex(8, 4, storage="bfloat16", device="cpu"), io.BytesIO()
    index.train(x)
    assert 0 < np.abs(index.reconstruct(index.add(x)) - x).max() < 0.02
    assert index.remove(np.arange(100)) == 100 and index.tune(0.9) >= 0.9
    index.save(file)
    distances, ids = index.search(x[100:120], 3, 4)
    assert (ids[:, 0] == np.arange(100, 120)).all()
    np.testing.assert_equal(wb.load_index(file.getvalue(), device="cpu").search(x[100:120], 3, 4), (distances, ids))
    theirs = faiss.deserialize_index(np.frombuffer(file.getvalue(), np.uint8))
    found = theirs.search(x[100:120], 3, params=faiss.SearchParametersIVF(nprobe=4))
    np.testing.assert_allclose(found[0], distances, atol=1e-5)
