"""A call works as the manual's tables spell it: `name=value` may be given by position, unless it follows a `*`."""

import inspect
import re
from pathlib import Path

import pytest

import warpbook as wb

PAGES = [page for page in Path(__file__).parents[1].glob("docs/*.md") if page.stem not in ("cluster", "faiss")]
SPELLED = re.compile(r"^\| \[?`(?:wb\.)?(\w+)(?:`\]\(\S+\)`)?\(([^`]*)\)`", re.MULTILINE)
CALLS = sorted({call for page in PAGES for call in SPELLED.findall(page.read_text())})
OWNERS = wb, wb.FlatIndex(1, device="cpu"), wb.IVFIndex(1, 1, device="cpu")


def by_position(function):
    parameters = inspect.signature(function).parameters.values()
    return {(place, x.name) for place, x in enumerate(parameters) if x.kind == x.POSITIONAL_OR_KEYWORD}


def test_the_tables_are_found():
    assert {"knn", "FlatIndex"} <= {name for name, _ in CALLS}


@pytest.mark.parametrize(("name", "spelled"), [call for call in CALLS if any(hasattr(x, call[0]) for x in OWNERS)])
def test_defaults_may_be_given_by_position(name, spelled):
    given = [re.fullmatch(r"(\w+)=.+", argument) for argument in spelled.partition("*")[0].split(", ")]
    wanted = {(place, match[1]) for place, match in enumerate(given) if match}
    assert any(wanted <= by_position(getattr(owner, name)) for owner in OWNERS if callable(getattr(owner, name, None)))
