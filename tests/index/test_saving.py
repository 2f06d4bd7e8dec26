"""What is saved, copied or pickled comes back the same, and a file that is not whole is an error."""

import copy
import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warpbook as wb
import warpbook.faiss
from warpbook.index.files import contents, trailer
from warpbook.ops.knn import stored

on_the_cpu = pytest.mark.parametrize("device", ["cpu"])


@pytest.fixture(params=["file", "copy", "pickle"])
def twin_of(request, saved, device, monkeypatch):
    monkeypatch.setenv("WARPBOOK_DEVICE", device)
    return {
        "file": lambda index: wb.load_index(saved(index)),
        "copy": copy.deepcopy,
        "pickle": lambda index: pickle.loads(pickle.dumps(index)),
    }[request.param]


def assert_same(twin, index, queries):
    assert (type(twin), repr(twin), twin.device) == (type(index), repr(index), index.device)
    assert twin.nbytes <= index.nbytes
    assert_array_equal(twin.ids, index.ids)
    assert_array_equal(twin.reconstruct(index.ids), index.reconstruct(index.ids), strict=True)
    for found, wanted in zip(twin.search(queries, 7), index.search(queries, 7), strict=True):
        assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_every_index_comes_back_the_same(make, vectors, twin_of, metric):
    index = make(metric)
    index.add(vectors(200))
    index.remove([3, 199])
    assert_same(twin := twin_of(index), index, vectors(20, seed=1))
    assert twin.add(vectors(1)).tolist() == [200]


def test_an_index_that_was_emptied_by_removals_keeps_counting(make, vectors, twin_of):
    index = make()
    index.remove(index.add(vectors(2)))
    assert twin_of(index).add(vectors(1)).tolist() == [2]


@pytest.mark.parametrize("metric", ["l2", "inner_product", "cosine"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int8", "uint8"])
def test_a_flat_index_keeps_its_rows_in_their_type(device, twin_of, monkeypatch, dtype, metric):
    monkeypatch.setattr(contents, "RUN_BYTES", 5000)
    x = np.random.default_rng(0).uniform(0, 127, (300, 9)) + 5e6 * (dtype == "float64")
    x[0] = 0
    index = wb.FlatIndex(9, metric, device=device)
    index.add(x.astype(dtype))
    assert_same(twin := twin_of(index), index, x[:20].astype(dtype))
    assert twin.nbytes == index.nbytes


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_rows_of_several_types_and_of_any_size_keep_their_bits(saved, faiss, monkeypatch, metric):
    monkeypatch.setattr(stored, "WIDENED_BYTES", 0)
    index, most = wb.FlatIndex(3, metric, device="cpu"), np.finfo(np.float32).max
    for batch in (
        np.float64([[1e300, -1e-300, 0.1], [-0.0, 5e-324, 1 / 3]]),
        np.float32([[most, -most, 1e-45], [1e-45, 0, -1e-40], [1e30, 1e-30, -0.0]]),
        np.uint8([[255, 0, 1]] * 60),
        np.int8([[-128, 127, 0]]),
        np.float16([[65504, 6e-8, -1]]),
    ):
        index.add(batch)
    index.remove([9])
    before, after = (list(each._store.runs()) for each in (index, wb.load_index(saved(index), device="cpu")))
    assert [(run.dtype, run.tobytes()) for run in after] == [(run.dtype, run.tobytes()) for run in before]
    assert faiss.deserialize_index(np.frombuffer(saved(index), np.uint8)).ntotal == len(index)


def test_a_cosine_file_opened_as_inner_product_has_unit_rows(saved):
    index = wb.FlatIndex(2, "cosine", device="cpu")
    index.add(np.int8([[3, 4]]))
    opened = wb.load_index(saved(index), metric="inner_product", device="cpu")
    assert_array_equal(opened.reconstruct([0]), np.float32([[0.6, 0.8]]))


@pytest.mark.parametrize("id_storage", ["host", "int32"])
@pytest.mark.parametrize("refine", [1.2, 5000])
def test_settings_come_back(device, vectors, twin_of, saved, faiss, id_storage, refine):
    index = wb.IVFPQIndex(8, 4, 4, 4, refine=refine, id_storage=id_storage, device=device)
    assert repr(twin_of(index)) == repr(index)
    index.train(x := vectors(300))
    index.add(x)
    index.nprobe = 3
    assert_same(twin := twin_of(index), index, vectors(50, seed=1))
    assert (twin.refine, twin.id_storage, twin.nprobe) == (refine, id_storage, 3)
    assert wb.load_index(saved(index), id_storage="int64").id_storage == "int64"
    assert faiss.deserialize_index(np.frombuffer(saved(index), np.uint8)).ntotal == 300


def test_a_refine_that_no_index_could_use_is_refused():
    with pytest.raises(ValueError, match=r"refine is 1e\+39"):
        wb.IVFPQIndex(8, 4, 4, refine=1e39, device="cpu")


@on_the_cpu
def test_any_damage_is_refused(make, vectors, saved):
    index = make("cosine")
    index.add(vectors(40), np.arange(40) * 3)
    whole = saved(index)
    half, end_of_faiss = len(whole) // 2, whole.rindex(b"warpbook")
    damaged = [whole[:half] + bytes(len(whole) - half), *(whole[:end] for end in (end_of_faiss, -1, -70))]
    for place in range(0, len(whole), 13):
        damaged.append(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
    for content in damaged:
        with pytest.raises(ValueError, match="not a usable index file"):
            wb.load_index(content, device="cpu")
    for content in damaged[:4]:
        with pytest.raises(RuntimeError, match="not a usable index file"):
            warpbook.faiss.deserialize_index(content)


def test_a_later_version_of_the_format_is_refused(saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trailer, "VERSION", trailer.VERSION + 1)
        content = saved(wb.FlatIndex(2, device="cpu"))
    with pytest.raises(ValueError, match="upgrade warpbook"):
        wb.load_index(content)


@on_the_cpu
def test_the_faiss_layer_reads_past_a_trailer_and_writes_none(make, vectors, saved, bare, faiss):
    index = make("cosine")
    index.add(vectors(40))
    stream = io.BytesIO(2 * saved(index))
    for _ in range(2):
        opened = warpbook.faiss.read_index(warpbook.faiss.PyCallbackIOReader(stream.read))
        assert warpbook.faiss.serialize_index(opened).tobytes() == bare(saved(index))


class Disk(io.RawIOBase):
    """It takes 100 bytes at a time until it is full, and then answers `when_full`."""

    def __init__(self, room, when_full=0):
        self.room, self.when_full, self.content = room, when_full, b""

    def writable(self):
        return True

    def write(self, data):
        taken = bytes(data[: min(100, self.room - len(self.content))])
        self.content += taken
        if not taken and isinstance(self.when_full, OSError):
            raise self.when_full
        return len(taken) or self.when_full


@on_the_cpu
def test_short_writes_are_completed_or_reported(make, vectors, saved):
    index = make()
    index.add(vectors(40))
    whole = saved(index)
    index.save(disk := Disk(len(whole)))
    assert disk.content == whole
    for when_full in (0, None, OSError(28, "No space left on device")):
        with pytest.raises(OSError, match=r"incomplete|No space"):
            index.save(Disk(len(whole) - 1, when_full))
    with pytest.raises(OSError, match="No space"):
        index.save(buffered := io.BufferedWriter(disk := Disk(len(whole) - 1, when_full), 2 * len(whole)))
    disk.room += 1
    buffered.close()
