"""Imports point one way, and each primitive keeps its insides to itself."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "lib" / "warpbook"
# A part may import those of later lines, and none of its own line.
LEVELS = [
    {"__main__"},
    {"cli"},
    {"bench", "commands"},
    {"cluster", "faiss", "sklearn", "torch"},
    {"__init__"},
    {"datasets", "index"},
    {"released"},
    {"ops"},
    {"search"},
    {"runtime"},
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def imported_modules(path):
    """Each module of warpbook that a file imports, as the parts of its name, in a function or at the top."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = alias.name if isinstance(node, ast.Import) else f"{node.module}.{alias.name}"
                package, *parts = name.split(".")
                if package == "warpbook":
                    place = PACKAGE.joinpath(*parts)
                    is_module = place.is_dir() or place.with_suffix(".py").exists()
                    yield tuple(parts if is_module else parts[:-1]) or ("__init__",)


@pytest.fixture(scope="module")
def imports():
    files = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}
    found = {(importer, imported) for importer, path in files.items() for imported in imported_modules(path)}
    assert (("cli",), ("commands",)) in found
    return sorted(found)


def test_imports_point_one_way(imports):
    assert [(one, other) for one, other in imports if one[0] != other[0] and LEVEL[one[0]] >= LEVEL[other[0]]] == []


def test_a_primitive_is_imported_only_through_its_package(imports):
    # An `autograd` module imports PyTorch, so its package cannot export it.
    insides = [(one, other) for one, other in imports if other[0] == "ops" and other[2:] not in ((), ("autograd",))]
    assert [(one, other) for one, other in insides if one[:2] != other[:2]] == []
