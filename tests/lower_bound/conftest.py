import numpy as np
import pytest

from warpbook.ops.lower_bound import api, plan
from warpbook.runtime.shortcuts import Shortcuts


@pytest.fixture(autouse=True)
def nothing_learnt(monkeypatch):
    """Tests change the plan's constants, which a shortcut takes for fixed."""
    monkeypatch.setattr(api, "_shortcuts", Shortcuts())


@pytest.fixture
def xp(device):
    return pytest.importorskip("cupy") if device == "cuda" else np


def hold_to_route(name, monkeypatch):
    """Takes that route for as few keys and needles as a test can afford."""
    if name != "by warps":
        monkeypatch.setattr(plan, "WARPS_PER_SM", 0)
    monkeypatch.setattr(plan, "QUICK_COPY_BYTES", plan.NO_LIMIT)
    if name == "sampled":
        monkeypatch.setattr(plan, "RESIDENT_BYTES", 32)
        monkeypatch.setattr(plan, "RUN_BYTES", plan.NO_LIMIT)
        monkeypatch.setattr(plan, "NEEDLES_TO_SAMPLE", 0)
    if name in ("resident", "sampled"):
        monkeypatch.setattr(plan, "RESIDENT_KEYS_PER_NEEDLE", 10**6)
    else:
        monkeypatch.setattr(plan, "RESIDENT_BYTES", 0)
    if name == "guided":
        monkeypatch.setattr(plan, "NEEDLES_FOR_A_GUIDE", 1)
        monkeypatch.setattr(plan, "NEEDLES_PER_ENTRY", 0)
        monkeypatch.setattr(plan, "NEEDLES_PER_SAMPLE", 0.01)


@pytest.fixture
def guided(monkeypatch):
    hold_to_route("guided", monkeypatch)


NAMES = ("by warps", "by threads", "resident", "sampled", "guided")
ROUTES = [pytest.param(name, marks=pytest.mark.gpu) for name in NAMES]


@pytest.fixture(params=["cpu", *ROUTES])
def route(request, monkeypatch):
    """A device, with the GPU once on each of its routes."""
    hold_to_route(request.param, monkeypatch)
    return "cpu" if request.param == "cpu" else "cuda"
