"""Parquet, HDF5 and raw files as they are published, and with parts of them gone."""

import struct
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from warpbook import read_vectors
from warpbook.datasets import Source

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_parquet(table, **options):
    pq.write_table(pa.table(table), "x.parquet")
    return read_vectors("x.parquet", **options)


def spark_vectors(kind=1):
    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float32())}
    return pa.array([{"type": kind, "values": row} for row in X], pa.struct(fields.items()))


@pytest.mark.parametrize("column", [pa.FixedShapeTensorArray.from_numpy_ndarray(X), spark_vectors()])
@pytest.mark.parametrize("others", [{}, {"id": range(8), "score": X[:, 0], "tags": [["a"]] * 8}])
def test_parquet_tensors_and_spark_vectors(column, others):
    np.testing.assert_array_equal(read_parquet({"features": column, **others}), X, strict=True)


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (spark_vectors(kind=0), "row 0 of 'e' is sparse"),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((8, 2, 3))), "not a vector"),
        ([{"a": 1}] * 8, "neither a vector"),
        ([[[1.0], [2.0]]] * 8, "neither a vector"),
    ],
)
def test_other_nested_parquet_columns_are_refused(column, cause):
    with pytest.raises(ValueError, match=cause):
        read_parquet({"e": column})


def test_parquet_with_a_column_for_each_dimension():
    frame = pd.DataFrame(X, columns=["d10", "d2", "d1"], index=np.arange(8)[::-1] ** 2)
    frame = frame.assign(text="a", day=pd.Timestamp("2020-01-01"))
    np.testing.assert_array_equal(read_parquet(frame), X, strict=True)
    for other in (1, 0.5, b"\0\0\0\0", "[0.5, 1.5]"):
        with pytest.raises(ValueError, match=r"not all alike.*'other'"):
            read_parquet(frame.assign(other=other))
    frame = frame.assign(id=3)
    np.testing.assert_array_equal(read_parquet(frame, columns="d2..d1,id"), np.c_[X[:, 1:], [3] * 8])
    with pytest.raises(ValueError, match="every digit of 'id'"):
        read_parquet(frame.assign(id=2**53 + 1), columns="d1,id")


def write_parts(pattern, first=0):
    parts = [Path(pattern.format(first + part)) for part in range(4)]
    for part, rows in zip(parts, np.split(X, 4), strict=True):
        pq.write_table(pa.table({"e": list(rows)}), part)
    np.testing.assert_array_equal(read_vectors("."), X)
    return parts


@pytest.mark.parametrize(
    ("pattern", "first", "gone"),
    [
        *[("train-{:05}-of-00004.parquet", *case) for case in [(0, 0), (0, 2), (0, 3), (1, 0), (1, 2)]],
        *[("part.{}.parquet", 0, gone) for gone in (0, 2)],
        ("part-{:05}-c000.snappy.parquet", 0, 1),
        ("emb_{}.parquet", 1, 2),
    ],
)
def test_a_missing_part_is_named(pattern, first, gone):
    part = write_parts(pattern, first)[gone]
    part.unlink()
    with pytest.raises(ValueError, match=f"{part} is missing.*strict=False"):
        read_vectors(".")
    np.testing.assert_array_equal(read_vectors(".", strict=False), np.delete(X, [2 * gone, 2 * gone + 1], axis=0))


def test_years_need_not_follow_each_other():
    write_parts("{}.parquet", 2020)[1].unlink()
    assert len(read_vectors(".")) == 6


def test_a_damaged_part_is_named():
    part = write_parts("part.{}.parquet")[2]
    for content in (part.read_bytes()[:-20], b"", b"version https://git-lfs.github.com/spec/v1"):
        part.write_bytes(content)
        with pytest.raises(ValueError, match=f"{part} is (cut off|empty|a Git LFS pointer)"):
            read_vectors(".")
    part.unlink()
    part.symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=part.name):
        read_vectors(".")


@pytest.mark.parametrize(
    ("left", "cause"), [(None, "b.h5 is missing"), ({"y": X}, "no 'x'"), ({"x": X[:2]}, "cut off")]
)
def test_a_virtual_dataset_needs_its_sources(left, cause):
    Path("set").mkdir()
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    for name, rows in (("a.h5", slice(0, 4)), ("b.h5", slice(4, 8))):
        with h5py.File(f"set/{name}", "w") as file:
            file["x"] = X[rows]
        layout[rows] = h5py.VirtualSource(name, "x", (4, 3))
    with h5py.File("set/all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    np.testing.assert_array_equal(read_vectors("set/all.h5"), X)
    Path("set/b.h5").unlink()
    if left:
        with h5py.File("set/b.h5", "w") as file:
            file.update(left)
    with pytest.raises(ValueError, match=cause):
        read_vectors("set/all.h5")


def test_chunks_that_were_never_written_are_refused():
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", X.shape, X.dtype, chunks=(2, 3))[:4] = X[:4]
    with pytest.raises(ValueError, match="2 of the 4 chunks"):
        read_vectors("x.h5")
    np.testing.assert_array_equal(Source.parse("x.h5:strict=false").read(), np.r_[X[:4], np.zeros((4, 3))])


def test_a_second_array_in_an_npy_file_is_refused():
    with Path("x.npy").open("wb") as file:
        np.save(file, X)
        np.save(file, X)
    with pytest.raises(ValueError, match="224 spare bytes"):
        read_vectors("x.npy")
    np.testing.assert_array_equal(read_vectors("x.npy", strict=False), X)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("x.fbin", struct.pack("<QQ", 8, 3)),
        ("base.1B.fbin.crop_nb_8", struct.pack("<II", 8, 3)),
        ("base.1B.fbin.crop_nb_8", struct.pack("<II", 10**9, 3)),
    ],
)
def test_big_ann_names_and_headers(name, header):
    Path(name).write_bytes(header + X.tobytes())
    np.testing.assert_array_equal(read_vectors(name), X, strict=True)
    Path(name).write_bytes(header + X[:-1].tobytes())
    with pytest.raises(ValueError, match="cut off"):
        read_vectors(name)


def test_a_bin_file_is_read_only_if_it_is_ground_truth():
    header, neighbours = struct.pack("<II", 8, 3), np.arange(24, dtype=np.int32).reshape(8, 3)
    Path("gt.bin").write_bytes(header + neighbours.tobytes() + np.sort(X).tobytes())
    np.testing.assert_array_equal(read_vectors("gt.bin", name="neighbors"), neighbours, strict=True)
    np.testing.assert_array_equal(read_vectors("gt.bin", name="distances"), np.sort(X), strict=True)
    for content in (header + X.tobytes(), header + X.astype(np.float64).tobytes(), b"8 3\nthe "):
        Path("x.bin").write_bytes(content)
        with pytest.raises(ValueError, match="extension of its type"):
            read_vectors("x.bin")


LIMITED = """
import resource, pytest, warpbook as wb
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
for name in ("x.fbin", "x.npy"):
    with pytest.raises(MemoryError, match="iter_vectors"):
        wb.read_vectors(name)
    assert next(wb.iter_vectors(name)).shape == (100_000, 128)
"""


def test_a_file_larger_than_the_address_space_reads_in_batches():
    shape = (20_000_000, 128)
    with Path("x.fbin").open("wb") as file:  # both are sparse, and take no room
        file.write(struct.pack("<II", *shape))
        file.truncate(8 + 4 * shape[0] * shape[1])
    np.lib.format.open_memmap("x.npy", "w+", np.float32, shape)
    subprocess.run([sys.executable, "-c", LIMITED], check=True)
