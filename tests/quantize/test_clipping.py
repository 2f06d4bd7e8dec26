"""clip="best" lowers each row's error, keeps the format, and gives the same bytes everywhere."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import warpbook as wb


def row_errors(x, format, device, clip):
    packed = wb.quantize_rowwise(x, **format, clip=clip, device=device)
    decoded = wb.dequantize_rowwise(packed, **format, columns=x.shape[1], device="cpu")
    return np.square(decoded.astype(np.float64) - x).sum(axis=1)


def assert_sound(x, format, device):
    assert (row_errors(x, format, device, "best") <= row_errors(x, format, device, "none")).all()
    found = wb.quantize_rowwise(x, **format, clip="best", device=device)
    np.testing.assert_array_equal(found, wb.quantize_rowwise(x[::-1], **format, clip="best", device="cpu")[::-1])


@pytest.mark.parametrize(("bits", "most"), [(4, 0.91), (2, 0.68)])
def test_error_on_normal_rows(bits, most, device, rng):
    x = rng.standard_normal((2000, 128), np.float32)
    best, default = (row_errors(x, {"bits": bits}, device, clip).sum() for clip in ("best", "none"))
    assert np.sqrt(best / default) < most


@pytest.mark.parametrize("bits", [2, 4])
def test_it_matches_a_grid_of_both_ends(bits, rng):
    x = rng.standard_t(5, (30, 100)).astype(np.float32)
    low, high = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True)
    least = np.inf
    for below in np.linspace(0, 0.45, 25):
        for above in np.linspace(0, 0.45, 25):
            bias, scale = low + below * (high - low), (1 - below - above) * (high - low) / (2**bits - 1)
            decoded = np.rint((x - bias) / scale).clip(0, 2**bits - 1) * scale + bias
            least = np.minimum(least, np.square(decoded - x).sum(axis=1))
    assert row_errors(x, {"bits": bits}, "cpu", "best").sum() < 1.02 * least.sum()


@pytest.mark.parametrize("columns", [1, 2, 7, 64, 301, 3000])
@pytest.mark.usefixtures("full_tiles")
def test_never_worse_on_hard_rows(columns, format, device, rng):
    noise, levels = rng.standard_normal((8, columns)), np.logspace(-8, 4, 8)[:, None]
    x = np.vstack(
        [
            noise,
            0 * noise[:1],
            levels * (1 + noise * 2.0**-11),  # a range that the bias's rounding can swallow
            noise * np.logspace(-44, -3, 8)[:, None],  # subnormal values, ranges and scales
            rng.integers(0, 4, noise.shape),  # exact already, and full of ties
            rng.standard_cauchy(noise.shape).clip(-1e4, 1e4),
        ]
    )
    assert_sound(x.astype(np.float32), format, device)


@settings(max_examples=15)
@given(st.data())
def test_never_worse_on_any_table(format, device, data):
    shape = data.draw(st.tuples(st.integers(1, 4), st.integers(1, 40)))
    assert_sound(data.draw(arrays(np.float32, shape, elements=st.floats(-60_000, 60_000, width=32))), format, device)


@pytest.mark.sanitize
@pytest.mark.parametrize(("rows", "columns"), [(35, 129), (3, 3001), (2, 70_001)])
@pytest.mark.usefixtures("full_tiles")
def test_every_kernel_on_every_path(rows, columns, path, rng):
    x, format = rng.standard_normal((rows, columns)).astype(np.float16), {"bits": 4}
    assert_sound(x, format, path)
    assert row_errors(x, format, path, "best").sum() < 0.9 * row_errors(x, format, path, "none").sum()


def test_bad_rows_are_still_refused(device):
    x = np.float32([[0, 1, 5], [1, np.nan, 2], [0, 1, 1e9]])
    with pytest.raises(ValueError, match="row 1 of x holds NaN"):
        wb.quantize_rowwise(x, 4, clip="best", device=device)
    best, default = (wb.quantize_rowwise(x, 4, clip=clip, check=False, device=device) for clip in ("best", "none"))
    np.testing.assert_array_equal(best[1:], default[1:])
