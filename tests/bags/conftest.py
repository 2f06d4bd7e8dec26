from types import SimpleNamespace

import numpy as np
import pytest

import warpbook as wb

FORMATS = [(2, "float16"), (4, "float16"), (8, "float16"), (8, "float32")]


@pytest.fixture(params=FORMATS, ids=lambda pair: f"{pair[0]}-{pair[1]}")
def format(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def xp(device):
    """The array library of the device."""
    return np if device == "cpu" else pytest.importorskip("cupy")


@pytest.fixture
def make_table(rng):
    """A packed table, the options that describe it, and the values that it decodes to."""

    def make(rows, columns, bits=4, scale_dtype=None):
        options = {"scale_dtype": scale_dtype, "columns": columns}
        packed = wb.quantize_rowwise(rng.standard_normal((rows, columns)), bits, scale_dtype=scale_dtype, device="cpu")
        values = wb.dequantize_rowwise(packed, bits, **options, device="cpu").astype(np.float64)
        return SimpleNamespace(packed=packed, bits=bits, options=options, values=values)

    return make


@pytest.fixture
def assert_pooled():
    """Holds a result against a plain loop over the bags in float64."""

    def check(found, values, ids, bounds, weights=None, mode="sum", padding_id=None):
        found = found if isinstance(found, np.ndarray) else found.get()
        assert found.shape == (len(bounds) - 1, values.shape[1]) and found.dtype == np.float32
        for bag, row in enumerate(found):
            places = np.arange(bounds[bag], bounds[bag + 1])
            places = places[ids[places] != padding_id]
            rows = values[ids[places]] * (1 if weights is None else weights[places, None])
            expected = getattr(rows, mode)(axis=0) if len(rows) else 0
            slack = 1e-6 * abs(rows).max(axis=1, initial=0).sum() / (max(1, len(rows)) if mode != "sum" else 1)
            np.testing.assert_allclose(row, expected, rtol=0, atol=slack, err_msg=f"bag {bag}")

    return check
