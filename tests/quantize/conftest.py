import numpy as np
import pytest

from warpbook.ops.quantize import gpu

FORMATS = [(2, "float16"), (4, "float16"), (8, "float16"), (8, "float32")]


@pytest.fixture(params=FORMATS, ids=lambda pair: f"{pair[0]}-{pair[1]}")
def format(request):
    """The keyword arguments of each of the four formats."""
    return dict(zip(("bits", "scale_dtype"), request.param, strict=True))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def xp(device):
    """The array library of the device."""
    return np if device == "cpu" else pytest.importorskip("cupy")


@pytest.fixture
def full_tiles(monkeypatch):
    """Gives a small table the tiles of a large one, instead of spreading it thinly over the card."""
    plan = gpu.plan
    monkeypatch.setattr(gpu, "plan", lambda card, rows, *rest: plan(card, 10**9, *rest))
