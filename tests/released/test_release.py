"""The two promises: programs written against a release keep working, and what they stored keeps opening.

Each folder here was written by the release of that commit, and must never be written again.
"""

import gzip
import importlib
import inspect
import json
import pickle
import pickletools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import warpbook as wb

STORED = Path(__file__).with_name("6a0575e")
ANSWERS = dict(np.load(STORED / "answers.npz"))
X, QUERIES = ANSWERS["x"], ANSWERS["q"]
SIGNATURES = json.loads((STORED / "signatures.json").read_text())


def lookup(dotted):
    first, *rest = dotted.split(".")
    found = importlib.import_module(first)
    for name in rest:
        found = getattr(found, name) if hasattr(found, name) else importlib.import_module(f"{found.__name__}.{name}")
    return found


def assert_found(found, name):
    assert_array_equal(found[1], ANSWERS[f"{name}_ids"])
    assert_allclose(found[0], ANSWERS[f"{name}_distances"], rtol=1e-4, atol=1e-5)


def unpickle(name):
    return pickle.loads((STORED / name).read_bytes())


def warpbook(words, folder):
    done = subprocess.run(
        [sys.executable, "-m", "warpbook", *words.split()], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_public_name_keeps_its_parameters(name):
    found = lookup(name)
    for position, (parameter, kind, default) in enumerate(SIGNATURES[name]):
        parameters = inspect.signature(found).parameters
        now = parameters[parameter]
        assert kind == "KEYWORD_ONLY" or (list(parameters).index(parameter), now.kind.name) == (position, kind)
        assert default in ("required", repr(now.default)) or (name.endswith("load") and parameter == "id_storage")


def test_index_files_open(device):
    assert_found(wb.IVFPQIndex.load(STORED / "l2.index", device=device).search(QUERIES, 5), "l2")
    cosine = wb.IVFPQIndex.load(STORED / "cosine.index", metric="cosine", device=device)
    assert_found(cosine.search(QUERIES, 5), "cosine")


def test_pickled_objects_open():
    stored = unpickle("indexes.pickle")
    assert_found(stored["ivfpq"].search(QUERIES, 5), "cosine")
    assert_found(stored["flat"].search(QUERIES, 5), "flat")
    assert_array_equal(stored["sorted"].lower_bound([4, 50]), [2, 17])
    assert stored["geometry"] == wb.Geometry(6, 5, 4)
    product = unpickle("names.pickle")["plan"](*np.ones((2, 6), np.float32), np.zeros(4, np.float32))
    assert product.tolist() == [3, 3, 3, 3]


@pytest.mark.gpu
def test_a_flat_index_that_was_pickled_on_a_gpu_opens():
    """It holds the numbers 0 to 1,099 as vectors of one value, which is enough for it to have packed them."""
    index = pickle.loads(gzip.decompress((STORED / "flat-on-gpu.pickle.gz").read_bytes()))
    assert index.search([[7.25]], 3)[1].tolist() == [[7, 8, 6]]
    assert len(index) == 1100


def test_pickled_functions_and_classes_are_todays():
    for name, item in unpickle("names.pickle")["names"].items():
        assert item is lookup(name)


def test_new_pickles_name_only_public_paths():
    stored = unpickle("indexes.pickle") | unpickle("names.pickle")
    words = [word for _, word, _ in pickletools.genops(pickle.dumps(list(stored.values()))) if isinstance(word, str)]
    modules = {word for word in words if word.startswith("warpbook") and word not in stored["names"]}
    assert modules == {"warpbook", "warpbook.bench", "warpbook.cluster"}


def test_a_sharded_index_opens():
    from distributed import Client

    from warpbook import cluster

    with Client(processes=False, dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0"):
        assert_found(cluster.ShardedIVFPQIndex.load(STORED / "sharded").search(QUERIES, 5, nprobe=4), "sharded")


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packed_tables_keep_their_bytes(bits, device):
    assert_array_equal(wb.quantize_rowwise(X, bits, device=device), ANSWERS[f"packed{bits}"])
    assert_array_equal(wb.dequantize_rowwise(ANSWERS[f"packed{bits}"], bits, device=device), ANSWERS[f"restored{bits}"])


@pytest.mark.parametrize("notebook", sorted(STORED.glob("lab/notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_copied_notebook_finds_what_it_imports(notebook):
    cells = json.loads(notebook.read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    imports, names = re.findall(r"^(?:from|import) warpbook.*", code, re.MULTILINE), {}
    assert imports
    exec("\n".join(imports), names)
    for name, module in names.items():
        if inspect.ismodule(module):
            assert [used for used in re.findall(rf"(?<![\w.]){name}\.(\w+)", code) if not hasattr(module, used)] == []


def test_a_result_folder_opens(tmp_path):
    shutil.copytree(STORED / "lab" / "result", tmp_path / "result")
    warpbook("compare result result", tmp_path)
    warpbook("report result", tmp_path)
    assert "lower_bound" in (tmp_path / "result" / "report.html").read_text()


@pytest.mark.slow
def test_the_copied_notebooks_run(tmp_path):
    warpbook("run --preset smoke --device cpu --trials 1 --out new", shutil.copytree(STORED / "lab", tmp_path / "lab"))
