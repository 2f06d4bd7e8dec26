"""MIOpenGEMM's test of a result, against a reference that shares no code with the library."""

import numpy as np
import pytest

from warpbook.ops.gemm import api, costs, gpu
from warpbook.ops.gemm.tilings import Tiled
from warpbook.runtime.shortcuts import Shortcuts


@pytest.fixture
def fresh_plans(monkeypatch):
    """Plans every call anew, for a test that changes the rule."""
    monkeypatch.setattr(gpu, "prepare", gpu.prepare.__wrapped__)
    monkeypatch.setattr(gpu, "launcher", gpu.launcher.__wrapped__)
    monkeypatch.setattr(api, "_shortcuts", Shortcuts())


@pytest.fixture
def prefer_tiles(fresh_plans, monkeypatch):
    """Sends a product to the float16 split wherever that is allowed, though a test is too small for it to win."""
    estimate = costs.native

    def biased(card, product, plan):
        return costs.Estimate(
            *(time / (1e6 if isinstance(plan, Tiled) else 1) for time in estimate(card, product, plan))
        )

    monkeypatch.setattr(costs, "native", biased)


@pytest.fixture
def insist_on(fresh_plans, monkeypatch):
    """Makes every real product take one plan."""
    choose = gpu.choose

    def insist(plan):
        monkeypatch.setattr(gpu, "choose", lambda card, x, route: choose(card, x, route) if x.is_complex else plan)

    return insist


@pytest.fixture
def assert_accurate():
    def check(result, a, b, c=0.0, alpha=1.0, beta=0.0, float32_tolerance=1e-6):
        assert result.dtype == a.dtype
        wide, tolerance = (np.float64, float32_tolerance) if a.dtype == np.float32 else (np.longdouble, 1e-14)
        a, b, old = a.astype(wide), b.astype(wide), beta * np.asarray(c, wide) if beta else 0
        error = abs(result - (alpha * (a @ b) + old))
        allowed = tolerance * (abs(alpha) * (abs(a) @ abs(b)) + abs(old))
        assert (error <= allowed).all(), f"{np.max(error / np.maximum(allowed, 1e-300)):.3g} times the allowed error"

    return check


@pytest.fixture
def put(request):
    """Copies a NumPy array to the test's device."""
    device = request.getfixturevalue(
        next(name for name in ("path", "gpu_path", "device") if name in request.fixturenames)
    )
    return np.array if device == "cpu" else pytest.importorskip("cupy").array


@pytest.fixture
def get():
    return lambda array: array if isinstance(array, np.ndarray) else array.get()
