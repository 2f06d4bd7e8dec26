"""What a release stored keeps opening.

Each folder here was written by the release of that commit, and must never be written again.
"""

import gzip
import io
import pickle
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import warpbook as wb
from warpbook import faiss, released

FIRST, SECOND = Path(__file__).with_name("6a0575e"), Path(__file__).with_name("3c254ee")
ANSWERS = {folder: dict(np.load(folder / "answers.npz")) for folder in (FIRST, SECOND)}
PACKAGES = ("warpbook", "warpbook.bench", "warpbook.cluster", "warpbook.faiss", "warpbook.torch")


def assert_answers(index, folder, name, **options):
    distances, ids = index.search(ANSWERS[folder]["q"], 5, **options)
    assert_array_equal(ids, ANSWERS[folder][f"{name}_ids"])
    assert_allclose(distances, ANSWERS[folder][f"{name}_distances"], rtol=1e-4, atol=1e-5)


class Recording(pickle.Unpickler):
    """Notes each of our names that a pickle asks for. Those of functions that were not migrated become None."""

    def __init__(self, content):
        super().__init__(io.BytesIO(content))
        self.names = set()

    def find_class(self, module, name):
        if module.startswith("warpbook.bench.") or module.endswith(".calls"):
            return None
        if module.startswith("warpbook"):
            self.names.add((module, name))
        return super().find_class(module, name)


def python(*words, folder):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_first_releases_index_files_open(device):
    assert_answers(wb.IVFPQIndex.load(FIRST / "l2.index", device=device), FIRST, "l2")
    assert_answers(wb.IVFPQIndex.load(FIRST / "cosine.index", metric="cosine", device=device), FIRST, "cosine")


@pytest.mark.parametrize("path", sorted(SECOND.glob("*.index")), ids=lambda path: path.stem)
def test_the_second_releases_index_files_open(path, device):
    assert_answers(wb.load_index(path, device=device), SECOND, path.stem)


def test_the_first_releases_pickles_open():
    stored = pickle.loads((FIRST / "indexes.pickle").read_bytes())
    assert_answers(stored["ivfpq"], FIRST, "cosine")
    assert_answers(stored["flat"], FIRST, "flat")
    assert_array_equal(stored["sorted"].lower_bound([4, 50]), [2, 17])
    assert stored["geometry"] == wb.Geometry(6, 5, 4)
    stored = Recording((FIRST / "names.pickle").read_bytes()).load()
    assert stored["plan"](*np.ones((2, 6), np.float32), np.zeros(4, np.float32)).tolist() == [3, 3, 3, 3]
    for name, item in stored["names"].items():
        assert item is None or item is pkgutil.resolve_name(name)


@pytest.mark.gpu
def test_a_flat_index_that_was_pickled_on_a_gpu_opens():
    """It holds the numbers 0 to 1,099 as vectors of one value, which is enough for it to have packed them."""
    index = pickle.loads(gzip.decompress((FIRST / "flat-on-gpu.pickle.gz").read_bytes()))
    assert index.search([[7.25]], 3)[1].tolist() == [[7, 8, 6]]
    assert len(index) == 1100


def test_the_second_releases_pickles_open():
    (indexes, others), answers = pickle.loads((SECOND / "objects.pickle").read_bytes()), ANSWERS[SECOND]
    for name, index in indexes.items():
        assert_answers(index, SECOND, name)
    assert_allclose(others["opq"].apply(answers["q"]), answers["rotated"], atol=1e-5)
    assert_allclose(others["tables"]([1, 2, 3], [0, 2, 3]), answers["pooled"], atol=1e-5)
    assert_array_equal(others["id_set"].ids, [3, 5])
    assert others["times"].lower_bound(np.datetime64("2021")) == 1
    assert others["plan"].geometry == wb.Geometry(2, 2, 2)


def test_an_old_pickle_keeps_what_its_file_could_not_hold():
    index = wb.IVFIndex.__new__(wb.IVFIndex)
    index.__setstate__({"file": (SECOND / "int8.index").read_bytes(), "id_storage": "host", "next_id": 2**63 - 2})
    assert (index.id_storage, index.add(np.ones((1, 8))).tolist()) == ("host", [2**63 - 2])


def test_every_class_that_the_second_release_pickled_works(examples):
    torch = pytest.importorskip("torch")
    stored, q = pickle.loads((SECOND / "every_class.pickle").read_bytes()), np.eye(4, dtype=np.float32)
    for name, old in stored.items():
        assert type(old) is type(examples[name])
        pickle.dumps(old)
        if name.startswith("IDSelector"):
            flat, selectors = stored["IndexFlat"], (old, examples[name])
            assert_array_equal(*(flat.search(q, 9, params=faiss.SearchParameters(sel=each))[1] for each in selectors))
        elif hasattr(old, "search"):
            assert (old.search(q, 1)[1] >= 0).all()
    ids = torch.tensor([[1, 2]])
    assert_array_equal(stored["QuantizedEmbeddingBag"](ids), examples["QuantizedEmbeddingBag"](ids))
    assert_allclose(np.linalg.norm(stored["OPQMatrix"].apply(q), axis=1), 1, atol=1e-5)
    assert len(faiss.vector_to_array(stored["Clustering"].centroids)) == stored["Kmeans"].centroids.size == 8
    assert len(stored["Kmeans"].assign(q)[1]) == 4


@pytest.mark.parametrize("module", ["ops.ivfpq.index", "ops.knn.flat"])
def test_an_old_path_is_there_before_anything_has_imported_warpbook(module, tmp_path):
    name = released.OLD_PATHS["warpbook"][module][0]
    python("-c", f"import pickle; pickle.loads(b'cwarpbook.{module}\\n{name}\\n.')", folder=tmp_path)


def test_the_migration_lists_every_old_path():
    recording = Recording((FIRST / "names.pickle").read_bytes())
    recording.load()
    paths = [(f"{package}.{path}", names) for package, old in released.OLD_PATHS.items() for path, names in old.items()]
    assert recording.names <= {(module, name) for module, names in paths for name in names}


def test_new_pickles_name_only_public_paths(examples):
    recording = Recording(pickle.dumps(examples))
    assert recording.load().keys() == examples.keys()
    assert {(module, name) for module, name in recording.names if module not in PACKAGES} == set()


def test_every_public_class_has_an_example_or_holds_nothing_of_ours(examples):
    """Those without an example are made without arguments, or cannot be made or pickled."""
    for package in map(pkgutil.resolve_name, PACKAGES):
        for kind in (getattr(package, name) for name in package.__all__):
            if isinstance(kind, type) and kind.__name__ not in examples.keys() | WITHOUT_EXAMPLE:
                if kind.__getstate__ is faiss.IndexFlat.__getstate__:
                    continue  # which gives a file's bytes
                recording = Recording(pickle.dumps(kind()))
                recording.load()
                assert {module for module, _ in recording.names} <= set(PACKAGES), kind


WITHOUT_EXAMPLE = {
    "VectorTransform",  # abstract
    *("FileIOReader", "FileIOWriter", "PyCallbackIOReader", "PyCallbackIOWriter"),  # hold only a path or a function
    *("ShardedIVFIndex", "ShardedIVFPQIndex", "Suite"),  # belong to a running cluster or notebook
}


@pytest.mark.parametrize(("folder", "kind"), [(FIRST, "ShardedIVFPQIndex"), (SECOND, "ShardedIVFIndex")])
def test_a_sharded_index_opens(folder, kind):
    from distributed import Client

    from warpbook import cluster

    with Client(processes=False, dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0"):
        assert_answers(getattr(cluster, kind).load(folder / "sharded"), folder, "sharded", nprobe=4)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packed_tables_keep_their_bytes(bits, device):
    answers = ANSWERS[FIRST]
    assert_array_equal(wb.quantize_rowwise(answers["x"], bits, device=device), answers[f"packed{bits}"])
    assert_array_equal(wb.dequantize_rowwise(answers[f"packed{bits}"], bits, device=device), answers[f"restored{bits}"])


def test_a_bags_state_loads():
    torch = pytest.importorskip("torch")
    from warpbook.torch import QuantizedEmbeddingBag

    bag = QuantizedEmbeddingBag(300, 8, bits=4)
    bag.load_state_dict(torch.load(SECOND / "bag.pt"))
    assert_allclose(bag(torch.tensor([[1, 2]])), ANSWERS[SECOND]["bag"], atol=1e-5)


def test_a_result_folder_opens(tmp_path):
    shutil.copytree(FIRST / "lab" / "result", tmp_path / "result")
    python("-m", "warpbook", "compare", "result", "result", folder=tmp_path)
    python("-m", "warpbook", "report", "result", folder=tmp_path)
    assert "lower_bound" in (tmp_path / "result" / "report.html").read_text()
