import numpy as np
import pytest

from warpbook.ops.quantize import plan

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
    tiles = plan.tiles
    monkeypatch.setattr(plan, "tiles", lambda card, rows, *rest: tiles(card, 10**9, *rest))
