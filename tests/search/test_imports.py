"""`search/` lies below the primitives, and other packages use only what `ops.knn` exports."""

import ast
from pathlib import Path

import warpbook
from warpbook.ops import knn

PACKAGE = Path(warpbook.__file__).parent


def imports(folder):
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("warpbook"):
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def test_search_imports_only_the_runtime():
    assert {name.split(".")[1] for _, name in imports(PACKAGE / "search")} == {"runtime", "search"}


def test_nothing_imports_the_insides_of_knn():
    outside = {name for file, name in imports(PACKAGE) if PACKAGE / "ops" / "knn" not in file.parents}
    used = {name.removeprefix("warpbook.ops.knn.") for name in outside if name.startswith("warpbook.ops.knn.")}
    assert used and used <= set(knn.__all__)
