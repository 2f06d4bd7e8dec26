"""layout="tbe" holds the bytes of the fused layout, with the scale and bias first and zeros at the end."""

import numpy as np
import pytest

import warpbook as wb


def as_tbe(fused):
    rows = np.roll(fused, 4, axis=-1)
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % 16)])


@pytest.mark.sanitize
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("shape", [(70, 1), (9, 12), (2, 3, 129), (5, 128), (2, 20_001), (2, 120_003)], ids=str)
def test_both_ways(shape, bits, device, xp, rng):
    x, options = rng.standard_normal(shape, np.float32), {"layout": "tbe", "device": device}
    x.flat[0] = np.nan
    fused = wb.quantize_rowwise(x, bits, scale_dtype="float16", check=False, device="cpu")
    expected = as_tbe(fused)
    for spacing in (1, 2):
        out = xp.full((*expected.shape[:-1], expected.shape[-1] * spacing), 7, np.uint8)[..., ::spacing]
        packed = wb.quantize_rowwise(xp.asarray(x), bits, check=False, out=out, **options)
        assert packed.tolist() == expected.tolist()

    values = wb.dequantize_rowwise(fused, bits, scale_dtype="float16", columns=shape[-1], device="cpu")
    options["columns"] = shape[-1]
    for rows in (packed, xp.asarray(expected), xp.asarray(np.roll(fused, 4, axis=-1))):  # the last has no padding
        np.testing.assert_array_equal(wb.dequantize_rowwise(rows, bits, **options).tolist(), values)
    if len(shape) == 2:
        found = wb.dequantize_rowwise(xp.asarray(expected), bits, rows=[1, 99], check=False, **options)
        np.testing.assert_array_equal(found.tolist(), [values[1], values[1] * np.nan])


def test_the_best_range_is_the_same(device, rng):
    x = rng.standard_normal((9, 50), np.float32)
    found = wb.quantize_rowwise(x, 4, layout="tbe", clip="best", device=device)
    np.testing.assert_array_equal(found, as_tbe(wb.quantize_rowwise(x, 4, clip="best", device="cpu")))


def test_errors(device, rng):
    with pytest.raises(ValueError, match="row 1 of x holds NaN"):
        wb.quantize_rowwise([[1, 2], [3, np.nan]], layout="tbe", device=device)
    with pytest.raises(ValueError, match="with layout='tbe' it must be float16"):
        wb.quantize_rowwise([[1, 2]], 8, scale_dtype="float32", layout="tbe")
    with pytest.raises(ValueError, match="layout is 'TBE'"):
        wb.quantize_rowwise([[1, 2]], layout="TBE")
    fused = wb.quantize_rowwise(rng.standard_normal((100, 24)), 4, device="cpu")
    with pytest.raises(ValueError, match="give columns"):
        wb.dequantize_rowwise(fused, 4, layout="tbe")
    with pytest.raises(ValueError, match=r"begins with the scale .* layout that it was packed with"):
        wb.dequantize_rowwise(fused, 4, layout="tbe", columns=24, device=device)
