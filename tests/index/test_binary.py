"""A `FlatIndex` of packed bits, and its files, against a count of unpacked bits and against Faiss."""

import copy
import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warpbook as wb

ROWS, QUERIES = np.split(np.random.default_rng(0).integers(0, 256, (705, 21), np.uint8), [700])


def counts(rows):
    return (np.unpackbits(QUERIES, axis=1)[:, None] != np.unpackbits(rows, axis=1)).sum(axis=2)


def assert_holds(index, rows, ids):
    order = np.argsort(counts(rows), axis=1, kind="stable")[:, :9]
    distances, found = index.search(QUERIES, 9)
    assert_array_equal(found, ids[order])
    assert_array_equal(distances, np.take_along_axis(counts(rows), order, 1))
    assert_array_equal(index.reconstruct(ids), rows, strict=True)


def saved(index):
    index.save(file := io.BytesIO())
    return file.getvalue()


def test_changes_filters_ranges_and_copies(device):
    index, ids = wb.FlatIndex(21, "hamming", device=device), 3 * np.arange(700)
    index.add(ROWS[:400], ids[:400])
    index.upsert(ROWS[400:], ids[400:])
    assert_holds(index, ROWS, ids)
    assert index.nbytes <= 1.5 * ROWS.nbytes + 2 * ids.nbytes
    assert_array_equal(np.diff(index.range_search(QUERIES, 76)[0]), (counts(ROWS) < 76).sum(axis=1))
    assert_array_equal(index.search(QUERIES, 1, allow=ids[::2])[1][:, 0], 6 * counts(ROWS[::2]).argmin(axis=1))
    assert_array_equal(index.submit(QUERIES.tolist(), 3, distinct=True).result(), index.search(QUERIES, 3))
    for kept in (690, 500):  # first marked, then repacked
        index.remove(ids[kept:])
        for each in (wb.load_index(saved(index), device=device), copy.copy(index), pickle.loads(pickle.dumps(index))):
            assert_holds(each, ROWS[:kept], ids[:kept])
            assert (each.metric, each.add(QUERIES[:1]).tolist()) == ("hamming", [ids[-1] + 1])
        assert_holds(index, ROWS[:kept], ids[:kept])


def test_only_packed_bits_and_only_a_flat_index():
    index = wb.FlatIndex(21, "hamming", device="cpu")
    for call in (index.add, lambda x: index.upsert(x, range(5)), lambda x: index.search(x, 1)):
        with pytest.raises(TypeError, match="packbits"):
            call(QUERIES.astype(np.float32))
    assert len(wb.load_index(saved(index))) == 0
    with pytest.raises(ValueError, match="hamming"):
        wb.load_index(saved(index), metric="cosine")
    with pytest.raises(ValueError, match="metric is 'hamming'"):
        wb.IVFIndex(21, 4, "hamming")


@pytest.mark.parametrize("ids", [np.arange(700), 5 - 7 * np.arange(700)], ids=["numbers", "own"])
def test_files_pass_both_ways(ids, tmp_path):
    faiss = pytest.importorskip("faiss")
    index = wb.FlatIndex(21, "hamming", device="cpu")
    index.add(ROWS, ids)
    index.save(path := str(tmp_path / "bits.index"))
    theirs = faiss.read_index_binary(path)
    assert_array_equal(theirs.search(QUERIES, 9), index.search(QUERIES, 9))
    faiss.write_index_binary(theirs, path)
    assert_holds(wb.load_index(path, device="cpu"), ROWS, ids)


def test_a_damaged_file_is_refused():
    index = wb.FlatIndex(21, "hamming", device="cpu")
    index.add(ROWS[:3], [5, 6, 7])
    whole = saved(index)
    for place in range(len(whole)):
        with pytest.raises(ValueError, match="not a usable index file"):
            wb.load_index(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        if place != whole.index(b"warpbook"):  # where Faiss's own file ends
            with pytest.raises(ValueError, match="not a usable index file"):
                wb.load_index(whole[:place])
