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
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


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


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=name_of)
def test_the_examples_of_a_page_run(page, tmp_path):
    code = "\n".join(EXAMPLE.findall(page.read_text()))
    environment = os.environ | {"WARPBOOK_DEVICE": "cpu", "MPLBACKEND": "agg"}
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_their_headings(page):
    def prose(path):
        return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)

    def anchors(path):
        return {
            re.sub(r"[^\w -]", "", line).replace(" ", "-") for line in re.findall(r"(?m)^#+ (.*)", prose(path).lower())
        }

    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
