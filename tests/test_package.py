"""What the package exports, what importing it costs, and that the manual's examples run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import warpbook

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if EXAMPLE.search(page.read_text())]


def test_the_public_names():
    assert set(warpbook.__all__) == {
        *("knn", "FlatIndex", "rerank", "kmeans", "IVFPQIndex", "quantize_rowwise", "dequantize_rowwise"),
        *("lower_bound", "upper_bound", "binary_search", "SortedIndex", "gemm", "GemmPlan", "Geometry"),
        *("read_vectors", "iter_vectors", "IVFIndex", "build_index", "load_index", "IdSet", "range_search"),
        *("knn_graph", "embedding_bag", "EmbeddingTables", "searchsorted"),
    }


def test_importing_loads_no_package_but_numpy():
    code = "import sys, numpy; known = set(sys.modules); import warpbook; print(*set(sys.modules) - known)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    packages = {name.partition(".")[0] for name in loaded if not name.startswith(("_", "cython"))}
    assert packages - sys.stdlib_module_names - {"numpy"} == {"warpbook"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path):
    code = "\n".join(EXAMPLE.findall(page.read_text()))
    environment = os.environ | {"WARPBOOK_DEVICE": "cpu", "MPLBACKEND": "agg"}
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []
