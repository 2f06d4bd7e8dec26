"""`help()` on any public name explains it, with an example that runs."""

import doctest
import importlib
import inspect

import numpy as np
import pytest

import warpbook as wb

MODULES = [importlib.import_module(f"warpbook{part}") for part in ("", ".bench", ".cluster", ".sklearn", ".torch")]
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
DEFINED = {name: item for name, item in PUBLIC.items() if inspect.isclass(item) or inspect.isfunction(item)}


def members(item):
    """A class's own public methods and properties, inherited ones included."""
    classes = [base for base in getattr(item, "__mro__", ()) if base.__module__.startswith("warpbook")]
    names = {name for base in classes for name in vars(base) if not name.startswith("_")}
    found = (getattr(item, name) for name in sorted(names))
    return [member for member in found if inspect.isroutine(member) or isinstance(member, property)]


@pytest.mark.parametrize("name", DEFINED)
def test_a_public_name_has_help_with_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.setattr(wb.bench.harness.session, "_current", None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WARPBOOK_DEVICE", "cpu")
    item, runner = DEFINED[name], doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert ">>>" in item.__doc__
    assert [getattr(member, "fget", member).__name__ for member in members(item) if not inspect.getdoc(member)] == []
    for part in (item, *members(item)):
        runner.run(doctest.DocTestParser().get_doctest(inspect.getdoc(part), {"wb": wb, "np": np}, name, None, 0))
    assert runner.failures == 0
