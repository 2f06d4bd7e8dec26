import io
import struct
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from warpbook import iter_vectors, read_vectors
from warpbook.datasets import Source, blobs, parquet, stored, text

VALUES = np.random.default_rng(0).integers(3, 100, (23, 5))


def write_vecs(path, x):
    path.write_bytes(b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in x))


def write_bin(path, x):
    path.write_bytes(struct.pack("<II", *x.shape) + x.tobytes())


def write_hdf5(path, x, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/x", data=x, **options)


def write_with(save):
    def write(path, x):
        with path.open("wb") as file:
            save(file, x)

    return write


def write_parquet(path, x):
    with path.open("wb") as file:
        pq.write_table(pa.table({"id": np.arange(len(x), dtype=np.int16), "embedding": list(x)}), file)


# name: extension, type, writer, whether it is memory-mapped
FORMATS = {
    "fvecs": ("fvecs", "f4", write_vecs, True),
    "bvecs": ("bvecs", "u1", write_vecs, True),
    "ivecs": ("ivecs", "i4", write_vecs, True),
    "fbin": ("fbin", "f4", write_bin, True),
    "u8bin": ("u8bin", "u1", write_bin, True),
    "i8bin": ("i8bin", "i1", write_bin, True),
    "ibin": ("ibin", "i4", write_bin, True),
    "npy": ("npy", "f2", write_with(np.save), True),
    "npy-fortran": ("npy", ">f8", write_with(lambda file, x: np.save(file, np.asfortranarray(x))), True),
    "npz": ("npz", "f4", write_with(lambda file, x: np.savez(file, ids=x[:, 0], x=x)), True),
    "npz-deflated": ("npz", "f4", write_with(np.savez_compressed), False),
    "npz-deflated-fortran": ("npz", "f4", write_with(lambda f, x: np.savez_compressed(f, x.copy("F"))), False),
    "hdf5": ("hdf5", "f4", write_hdf5, True),
    "hdf5-gzip": ("h5", "f4", lambda path, x: write_hdf5(path, x, compression="gzip"), False),
    "safetensors": ("safetensors", "f4", lambda path, x: save_file({"bias": x[0], "x": x}, path), True),
    "parquet": ("parquet", "f4", write_parquet, False),
    "csv": ("csv", "f8", lambda path, x: np.savetxt(path, x, delimiter=","), False),
    "tsv": ("tsv", "f8", lambda path, x: pd.DataFrame(x).to_csv(path, sep="\t"), False),
}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(stored, "BLOCK_VALUES", 20)
    monkeypatch.setattr(text, "BLOCK_VALUES", 20)
    monkeypatch.setattr(parquet, "BLOCK_ROWS", 4)


def sample(folder, format_name, values=VALUES):
    extension, dtype, write, _ = FORMATS[format_name]
    write(path := folder / f"é [1] *%20#?:'.{extension.upper()}", values.astype(dtype))
    return path


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_reads_whole_and_in_batches(tmp_path, small_blocks, name):
    path, (_, dtype, _, mapped) = sample(tmp_path, name), FORMATS[name]
    vectors, batches = read_vectors(str(path)), list(iter_vectors(path, batch_size=7))
    assert (vectors.dtype, isinstance(vectors, np.memmap)) == (np.dtype(dtype), mapped)
    assert [len(batch) for batch in batches] == [7, 7, 7, 2]
    np.testing.assert_array_equal(vectors, VALUES)
    np.testing.assert_array_equal(np.concatenate(batches), VALUES)


@pytest.mark.parametrize("name", ["fvecs", "npz-deflated", "hdf5-gzip", "csv"])
def test_batches_take_bounded_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(stored, "BLOCK_VALUES", 10_000)
    monkeypatch.setattr(text, "BLOCK_VALUES", 10_000)

    def peak(values):
        path = sample(tmp_path, name, values)
        tracemalloc.start()
        total = sum(batch.sum(dtype=np.float64) for batch in iter_vectors(path, batch_size=500))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert total == values.sum()
        return most

    # Parsers have buffers of a fixed size, so the file must be long beside them. The first call imports them.
    short, long = np.tile(VALUES, (1500, 4)), np.tile(VALUES, (2500, 4))
    peak(VALUES)
    most = peak(long)
    assert most < long.size * 2
    assert most - peak(short) < (long.size - short.size) / 2


@pytest.mark.parametrize("name", FORMATS)
def test_cut_off_empty_and_pointer_files_are_refused(tmp_path, name):
    path = sample(tmp_path, name)
    whole = path.read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
    cut = whole[:-30] if name == "csv" else whole[:-10]
    for content, cause in ((cut, "cut off"), (b"", "empty"), (pointer, "Git LFS")):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            read_vectors(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in FORMATS if not name.startswith(("hdf5", "parquet"))])
@given(st.data())
def test_any_bytes_give_a_matrix_or_a_value_error(tmp_path, name, data):
    path = sample(tmp_path, name)
    content = bytearray(path.read_bytes())
    start = data.draw(st.integers(0, len(content)))
    content[start : start + data.draw(st.integers(0, 12))] = data.draw(st.binary(max_size=12))
    path.write_bytes(content)
    try:
        vectors = read_vectors(path)
    except ValueError as error:
        assert path.name in str(error)
    else:
        assert vectors.ndim == 2 and 0 < vectors.size <= len(content)


def test_headers_that_claim_too_much_are_refused_before_allocating(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 128)})
    (tmp_path / "x.npy").write_bytes(header.getvalue())
    (tmp_path / "x.fbin").write_bytes(b"\xff" * 100)
    (tmp_path / "x.fvecs").write_bytes(b"\x7f" * 100)
    (tmp_path / "x.safetensors").write_bytes(b"\x7f" * 100)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (10**12, 128), "f4", chunks=(10, 128))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"cut off|nothing was written"):
            read_vectors(path)


def test_ragged_rows_are_named(tmp_path):
    rows = [np.ones(length, np.float32) for length in (3, 3, 2, 4)]
    write_vecs(tmp_path / "x.fvecs", rows)
    write_parquet(tmp_path / "x.parquet", rows)
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="ragged: row 2 has 2 values"):
            read_vectors(path)


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "x.npy", np.array([[None]]))
    np.savez(tmp_path / "x.npz", np.array([[None]]))
    (tmp_path / "x.pt").write_bytes(b"PK")
    for name, cause in (("x.npy", "unpickled"), ("x.npz", "unpickled"), ("x.pt", "safetensors")):
        with pytest.raises(ValueError, match=cause):
            read_vectors(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        read_vectors(tmp_path / "missing.npy")


def test_an_ann_benchmarks_file_lists_its_matrices_and_metric(tmp_path):
    with h5py.File(path := tmp_path / "glove.hdf5", "w") as file:
        file["train"], file["test"], file.attrs["distance"] = VALUES, VALUES[:2], "angular"
    with pytest.raises(ValueError, match="'test', 'train'; pick one"):
        read_vectors(path)
    with pytest.raises(ValueError, match="no 'tran'"):
        read_vectors(path, name="tran")
    assert (Source(path).matrix_names(), Source(path).metric()) == (["test", "train"], "cosine")
    np.testing.assert_array_equal(read_vectors(path, name="test"), VALUES[:2])


def test_bfloat16_is_widened_exactly(tmp_path, small_blocks):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    table = torch.from_numpy(blobs(23, 5)).bfloat16()
    save_file({"table": table}, tmp_path / "x.safetensors")
    np.testing.assert_array_equal(read_vectors(tmp_path / "x.safetensors"), table.float().numpy(), strict=True)


def test_parquet_parts_follow_in_numeric_order(tmp_path):
    (tmp_path / "_SUCCESS").touch()
    for part in range(12):
        write_parquet(tmp_path / f"part.{part}.parquet", VALUES[2 * part : 2 * part + 2])
    np.testing.assert_array_equal(read_vectors(tmp_path), VALUES)
    np.testing.assert_array_equal(read_vectors(tmp_path, name="id"), np.int16([[0], [1]] * 12)[:23], strict=True)


def read_text(folder, content, **options):
    (folder / "x.csv").write_bytes(content.encode())
    return read_vectors(folder / "x.csv", **options)


@pytest.mark.parametrize(
    "content",
    [
        "1.5,-2.5\n7,4e3",
        "\ufeffx,y\r\n1.5,-2.5\r\n7,4000\r\n\r\n",
        "x;y\n1,5;-2,5\n7;4000\n",
        "1.5 -2.5\n7  4000\n",
        " 1.5 , -2.5 ,\n,,\n 7 , 4000 ,\n",
        '"x","y"\n"1.5","-2.5"\n"7","4000"\n',
        "Our vectors\n\nx,y\n1.5,-2.5\n7,4000\n",
        "# x,y\n1.5,-2.5\n7,4000\n",
        ",0,1\n5,1.5,-2.5\n9,7,4000\n",
        "x,y\n5,1.5,-2.5\n9,7,4000\n",
        "the,1.5,-2.5\nof,7,4000\n",
    ],
)
def test_a_csv_as_people_save_it(tmp_path, content):
    assert read_text(tmp_path, content).tolist() == [[1.5, -2.5], [7, 4000]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("0,1,2\n5,6,7\n", "header=True or header=False"),
        ("0,1.5,2.5\n1,6.5,7.5\n", "not all alike.*columns='1..2'"),
        ("5,6\n7,8\n\n9\n", "line 4 has no value in column '1'"),
        ("5,6\n7,8\n9,1,2\n", "line 3 has more than 2"),
        ("5,6\n7,8\n9,1,,2\n", "line 3 has more than 2|line 3, saw 4"),
        ("5,6\n7,8,9\n", "line 1 has no value"),
        ("5,6x\n7,8\n", "line 1 has '6x'"),
        ("5,\n7,8\n", "line 1 has no value"),
        ("x,y\n5,$6\n7,$8\n", r"line 2 has '\$6' in column 'y'"),
        ("x;y\n1,234;5\n2,500;6\n", "decimals or thousands"),
        ("x,y\n", "empty"),
    ],
)
def test_an_ambiguous_or_broken_csv_names_the_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read_text(tmp_path, content)


def test_header_and_columns_settle_what_is_ambiguous(tmp_path):
    assert read_text(tmp_path, "0,1\n5,6\n", header=True).tolist() == [[5, 6]]
    assert read_text(tmp_path, "0,1\n5,6\n", header=False).tolist() == [[0, 1], [5, 6]]
    assert read_text(tmp_path, "0,1.5\n1,nan\n", columns="0..1")[:, 0].tolist() == [0, 1]
    assert read_text(tmp_path, "0,1.5\n1,6.5\n", columns="1").tolist() == [[1.5], [6.5]]


def test_a_named_column_keeps_its_type(tmp_path):
    content = f"id,hash,code,x\n{2**53 + 1},{2**64 - 1},007,0.1\n\n-4,1,12,2\n"
    columns = {name: read_text(tmp_path, content, name=name)[:, 0].tolist() for name in ("id", "hash", "code", "x")}
    assert columns == {"id": [2**53 + 1, -4], "hash": [2**64 - 1, 1], "code": ["007", "12"], "x": [0.1, 2]}


def test_the_sift_sample(sift):
    np.testing.assert_array_equal(read_vectors(sift.folder / "bigann10k_base.bvecs"), sift.base, strict=True)
    assert read_vectors(sift.folder / "siftsmall_query.fvecs").shape == (100, 128)
