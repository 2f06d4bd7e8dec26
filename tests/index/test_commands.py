"""`warpbook build`, `warpbook search` and `warpbook --version`."""

import io
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import warpbook as wb
from warpbook import commands
from warpbook.cli import app
from warpbook.datasets import parquet, stored, text
from warpbook.index import plan


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(words, status=0):
        result = CliRunner().invoke(app, words.split(), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


def test_version(run):
    assert run("--version").stdout == f"warpbook {wb.__version__}\n"


def test_build_then_search_into_every_format(run, device, vectors, monkeypatch):
    monkeypatch.setattr(plan, "FEW_ROWS", 100)
    x, ids = vectors(600), np.arange(600) * 2**50 + 1
    pd.DataFrame({"doc": ids, "embedding": list(x)}).to_parquet("items.parquet")
    np.save("queries.npy", x[:4])
    built = run(f"build items.parquet:embedding --out items.index --ids doc --metric cosine --device {device}").stdout
    assert built.count("\n") == 1 and "600 vectors of 8 values, cosine, IVFIndex" in built
    distances, found = wb.load_index("items.index", device=device).search(x[:4], 3)
    assert (found[:, 0] == ids[:4]).all()

    search = f"search items.index queries.npy -k 3 --device {device}"
    for name in ("a.npz", "a.csv", "a.parquet"):
        assert run(f"{search} --out {name}").stdout.endswith(f"wrote {name}\n")
    np.testing.assert_equal(dict(np.load("a.npz")), {"distances": distances, "ids": found})
    for table in (pd.read_csv("a.csv"), pd.read_parquet("a.parquet"), pd.read_csv(io.StringIO(run(search).stdout))):
        assert table["id"].tolist() == found.ravel().tolist()
        assert (table["query"] * 3 + table["rank"]).tolist() == list(range(12))
        np.testing.assert_array_equal(table["distance"].astype("float32"), distances.ravel())


@pytest.mark.parametrize("file", ["items.csv", "items.parquet"])
def test_a_column_of_ids_is_no_dimension(run, file):
    Path("items.csv").write_text("x,SKU,y\n0.5,70,1.5\n2.5,90,3.5\n")
    pd.read_csv("items.csv").to_parquet("items.parquet")
    run(f"build {file} --ids sku --out index")
    assert wb.load_index("index").reconstruct([90, 70]).tolist() == [[2.5, 3.5], [0.5, 1.5]]


def test_the_readers_arguments_and_a_file_of_ids(run):
    Path("items.csv").write_text("a;b;c\n0,5;1,5;9\n2,5;3,5;9\n")
    np.save("ids.npy", [8, 9])
    run("build items.csv:header=yes:decimal=,:columns=a..b --ids ids.npy --out index")
    lines = run("search index items.csv:decimal=,:columns=a,b -k 5").stdout.split()
    assert lines == ["query,rank,id,distance", "0,0,8,0.0", "0,1,9,8.0", "1,0,9,0.0", "1,1,8,8.0"]


@pytest.mark.parametrize("words", ["build x.npy --out old.csv", "search index x.npy --out old.csv"])
def test_a_file_is_replaced_only_on_request(run, vectors, words):
    np.save("x.npy", vectors(5))
    wb.build_index(vectors(5)).save("index")
    Path("old.csv").write_bytes(b"mine")
    assert "--overwrite" in run(words, status=2).stderr and Path("old.csv").read_bytes() == b"mine"
    run(f"{words} --overwrite")
    assert Path("old.csv").read_bytes() != b"mine"


def test_the_metric_that_a_file_states(run, vectors):
    with h5py.File("set.hdf5", "w") as file:
        file["train"], file["test"], file.attrs["distance"] = vectors(9), vectors(2), "angular"
    run("build set.hdf5:train --out index")
    assert wb.load_index("index").metric == "cosine"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("build missing.npy --out new", "no file 'missing.npy'"),
        ("build x.npy --out x.npy", "also an input"),
        ("build x.npy --out nowhere/new", "folder that exists"),
        ("build x.npy --out new --metric l1", "metric is 'l1'"),
        ("build x.npy --out new --recall 95", "recall is 95"),
        ("build x.npy --out new --max-bytes 0.5", "max_bytes is 0.5"),
        ("build words.csv --out new --ids word", "ids must be whole numbers"),
        ("search x.npy x.npy", "x.npy is not a usable index file"),
        ("search index words.csv", "queries has 2 columns"),
        ("search index x.npy -k 0", "k is 0"),
        ("search index x.npy --out new.txt", "extension of --out"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(run, vectors, words, message):
    np.save("x.npy", vectors(5))
    Path("words.csv").write_text("word,x,y\nant,0.5,1.5\nbee,2.5,3.5\n")
    wb.build_index(vectors(5)).save("index")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    last = run(words, status=2).stderr.splitlines()[-1]
    assert last.startswith("Error: ") and message in last
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


SHOP = """x,sku,Tenant,day,price,code,sold,y
0.5,70,acme,2024-01-01,9.5,007,TRUE,1.5
2.5,80,NA,,N/A,8,,3.5
4.5,90,"a, b",2024-03-01T12:00,12,,false,5.5
"""


@pytest.mark.parametrize("file", ["shop.csv", "excel.csv", "shop.parquet", "x.npy"])
def test_attributes_and_where(run, file):
    Path("shop.csv").write_text(SHOP)
    european = SHOP.replace(",", ";").replace(".", ",").replace("a; b", "a, b").replace("\n", "\r\n")
    Path("excel.csv").write_bytes(european.encode("utf-8-sig"))
    columns = {"Tenant": ["acme", "NA", "a, b"], "day": pd.to_datetime(["2024-01-01 00:00", None, "2024-03-01 12:00"])}
    columns |= {"price": [9.5, None, 12], "code": ["007", "8", None], "sold": [True, None, False]}
    pd.DataFrame({"x": [0.5, 2.5, 4.5], "sku": [70, 80, 90], **columns, "y": [1.5, 3.5, 5.5]}).to_parquet(
        "shop.parquet"
    )
    np.save("x.npy", [[0.5, 1.5], [2.5, 3.5], [4.5, 5.5]])
    if file == "x.npy":
        run("build x.npy --ids shop.csv:sku --attributes shop.parquet:Tenant..sold --out index")
    else:
        run(f"build {file} --ids sku --attributes tenant,day..sold --out index")
    assert wb.load_index("index").dim == 2
    for where, ids in {
        '{"Tenant":{"$ne":"acme"}}': [80, 90],
        '{"day":{"$gte":"2024-02-01"}}': [90],
        '{"price":{"$lt":10},"code":"007","sold":true}': [70],
    }.items():
        table = pd.read_csv(io.StringIO(run(f"search index x.npy --distinct --where {where}").stdout))
        assert table["id"][table["query"] == 0].tolist() == ids
    for where, message in {
        "tenant=acme": "must be JSON",
        "null": "leave it out",
        '{"code":"8","code":"007"}': "a key twice",
        '{"shop":1}': "not an attribute",
    }.items():
        assert message in run(f"search index x.npy --where {where}", status=2).stderr


def test_dates_in_an_unknown_order_are_refused(run):
    Path("shop.csv").write_text("x,day,y\n0.5,03/04/2024,1.5\n2.5,05/04/2024,3.5\n")
    assert "line 2 has '03/04/2024'" in run("build shop.csv --attributes day --out index", status=2).stderr


@pytest.mark.parametrize("file", ["x.npy", "x.parquet", "x.h5", "x.csv"])
def test_build_maps_its_vectors_instead_of_holding_them(run, vectors, monkeypatch, file):
    for module, name in ((parquet, "BLOCK_ROWS"), (stored, "BLOCK_VALUES"), (text, "BLOCK_VALUES")):
        monkeypatch.setattr(module, name, 2000)
    x = vectors(20_000).astype(np.float64)
    np.save("x.npy", x)
    pd.DataFrame({"embedding": list(x)}).to_parquet("x.parquet")
    np.savetxt("x.csv", x, delimiter=",")
    with h5py.File("x.h5", "w") as container:
        container.create_dataset("train", data=x, compression="gzip")
    held, build_and_measure = [], commands.build_and_measure

    def noting_memory(*arguments, **options):
        held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        return build_and_measure(*arguments, **options)

    monkeypatch.setattr(commands, "build_and_measure", noting_memory)
    before = set(Path().iterdir())
    run(f"build {file} --recall 1 --out index --device cpu")  # so that all imports are done
    tracemalloc.start()
    run(f"build {file} --recall 1 --out index --device cpu --overwrite")
    assert held[1] < x.nbytes / 4 and set(Path().iterdir()) == before | {Path("index")}
    np.testing.assert_array_equal(wb.load_index("index").reconstruct(np.arange(len(x))), x)
