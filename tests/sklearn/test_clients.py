"""The real UMAP and scanpy on our graphs, by the code of docs/clustering.md: `make test-clients`."""

import re
from pathlib import Path

import numpy as np
import pytest

PAGE = (Path(__file__).parents[2] / "docs/clustering.md").read_text()


def run_page(client):
    """The page's plain examples, and the one that imports `client`. Returns their variables."""
    pytest.importorskip(client)
    variables = {}
    for language, code in re.findall(r"^```(python|py)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        if language == "python" or f"import {client}" in code:
            exec(code, variables)
    return variables


def test_umap_weighs_our_graph_as_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    page = run_page("umap")
    options = {"n_neighbors": 15, "metric": "cosine", "transform_mode": "graph"}
    ours = page["umap"].UMAP(**options, precomputed_knn=(page["rows"], page["distances"])).fit(page["x"]).graph_
    own = page["umap"].UMAP(**options).fit(page["x"]).graph_  # which is exact for so few rows
    assert abs(ours - own).sum() < 0.01 * own.sum()
    beside_on_the_map = page["wb"].knn_graph(page["points"], 1)[1][:, 0]
    assert (page["labels"][beside_on_the_map] == page["labels"]).mean() > 0.98


def test_scanpy_makes_the_same_graph_as_with_scikit_learn():
    page = run_page("scanpy")
    from sklearn.neighbors import KNeighborsTransformer

    expected = page["sc"].AnnData(page["x"])
    page["sc"].pp.neighbors(expected, use_rep="X", transformer=KNeighborsTransformer(n_neighbors=15, metric="cosine"))
    for name in ("distances", "connectivities"):
        ours, theirs = page["cells"].obsp[name], expected.obsp[name]
        assert np.abs(ours - theirs).sum() < 0.001 * theirs.sum()
