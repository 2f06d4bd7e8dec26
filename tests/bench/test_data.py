"""How benchmarks use a file of the user's."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from warpbook import bench
from warpbook.bench.harness import runner

ROWS = np.arange(400, dtype=np.float32).reshape(100, 4)


@pytest.mark.parametrize(("queries", "held_out"), [(3, 3), (1000, 10)])
def test_queries_are_held_out_of_a_plain_file(queries, held_out):
    np.save("x.npy", ROWS)
    vectors = bench.load_vectors("x.npy", queries=queries)
    assert len(vectors.queries) == held_out
    np.testing.assert_array_equal(np.concatenate([vectors.database, vectors.queries]), ROWS)
    assert (vectors.name, vectors.neighbours, vectors.metric) == ("x.npy", None, None)


def test_an_ann_benchmarks_file_brings_its_queries_neighbours_and_metric():
    with h5py.File("glove.hdf5", "w") as file:
        file.update(train=ROWS, test=-ROWS[:5], neighbors=np.arange(10).reshape(5, 2), distances=np.ones((5, 2)))
        file.attrs["distance"] = "angular"
    vectors = bench.load_vectors("glove.hdf5", queries=2)
    assert (len(vectors.database), vectors.metric) == (100, "cosine")
    np.testing.assert_array_equal(vectors.queries, -ROWS[:2])
    assert vectors.neighbours.tolist() == [[0, 1], [2, 3]]
    assert bench.load_vectors("glove.hdf5", rows=50).neighbours is None
    np.testing.assert_array_equal(bench.read_data("glove.hdf5"), ROWS)


@pytest.mark.parametrize("data", ["x.npz", "x.parquet", "x.parquet:train"])
def test_train_and_test_are_found_in_any_format_with_names(data):
    np.savez("x.npz", train=ROWS, test=-ROWS)
    pd.DataFrame({"train": ROWS.tolist(), "test": (-ROWS).tolist()}).to_parquet("x.parquet")
    vectors = bench.load_vectors(data)
    np.testing.assert_array_equal(vectors.database, ROWS)
    np.testing.assert_array_equal(vectors.queries, -ROWS)


def test_a_texmex_base_file_brings_the_files_beside_it(sift):
    vectors = bench.load_vectors(str(sift.folder / "bigann10k_base.bvecs"))
    np.testing.assert_array_equal(vectors.queries, sift.queries)
    np.testing.assert_array_equal(vectors.neighbours, sift.neighbours)


def test_a_name_picks_a_matrix_even_if_both_parts_hold_colons():
    np.savez("a:b.npz", **{"first": ROWS, "dense:0": ROWS + 1})
    np.testing.assert_array_equal(bench.read_data("a:b.npz:dense:0"), ROWS + 1)
    with pytest.raises(ValueError, match="first"):
        bench.read_data("a:b.npz")


@pytest.mark.parametrize("row", [60, 99])
def test_a_value_that_is_not_finite_is_named_if_it_would_be_used(row):
    np.save("x.npy", np.where(np.arange(100)[:, None] == row, np.nan, ROWS))
    with pytest.raises(ValueError, match=rf"row {row} of x\.npy holds NaN"):
        bench.load_vectors("x.npy")
    if row == 60:
        assert len(bench.load_vectors("x.npy", rows=60).database) == 60


def test_options_after_the_name_settle_an_ambiguous_table():
    Path("a:b.csv").write_text("0;1;2\n5;6,125;7\n")
    with pytest.raises(ValueError, match="FILE:OPTION=VALUE"):
        bench.read_data("a:b.csv")
    assert bench.read_data("a:b.csv:header=yes:decimal=,:columns=0..2").tolist() == [[5, 6.125, 7]]
    assert bench.read_data("a:b.csv:columns=1..2:header=False:decimal='.'").tolist() == [[1, 2], [6125, 7]]
    assert bench.read_data("a:b.csv:2:header=true:decimal=,").tolist() == [[7]]
    for options, message in [("header=maybe", "one of 'true'"), ("header=1:header=0", "twice"), ("decimal=;", "';'")]:
        with pytest.raises(ValueError, match=message):
            bench.read_data(f"a:b.csv:{options}")


def test_data_goes_to_the_notebooks_that_take_vectors_and_is_read_before_they_start():
    np.save("x.npy", ROWS)
    names = [job.name for job in runner.plan([], "smoke", {"data": "x.npy"})]
    assert names == ["knn", "kmeans", "search", "ivfpq", "quantize", "bags"]
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    for name, data in [("knn", "cut.npy"), ("knn", "absent.npy"), ("gemm", "absent.csv")]:
        with pytest.raises(ValueError, match=data):
            runner.plan([name], "smoke", {"data": data})
