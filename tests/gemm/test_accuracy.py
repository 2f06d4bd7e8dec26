"""Every element is within the bound, on every route, at awkward sizes and on hard data."""

import numpy as np
import pytest

import warpbook as wb

pytestmark = pytest.mark.usefixtures("prefer_tiles")


def badly_scaled(rng, shape):
    return rng.standard_normal(shape) * 2.0 ** rng.integers(-50, 50, (shape[0], 1))


def few_tiny(rng, shape):
    return rng.standard_normal(shape) * rng.choice([1, 0, 1e-7, 1e-25], shape, p=[0.9, 0.08, 0.01, 0.01])


def one_spike(rng, shape):
    values = rng.uniform(0.5, 1, shape)
    values[:, 0] *= 2**9
    return values


# Each makes rows × k values, for A and for B's transpose.
DATA = {
    "signed": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: rng.random(shape),
    "constant": lambda rng, shape: np.full(shape, 0.1),
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.02),
    "badly scaled": badly_scaled,
    "few tiny": few_tiny,
    "one spike": one_spike,
    "heavy tail": lambda rng, shape: rng.lognormal(0, 3, shape),
    "wide": lambda rng, shape: rng.standard_normal(shape) * 2.0 ** rng.integers(-40, 40, shape),
}


def operands(m, n, k, data="signed", dtype="float32"):
    rng = np.random.default_rng(0)
    return DATA[data](rng, (m, k)).astype(dtype), DATA[data](rng, (n, k)).astype(dtype).T


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("shape", [(130, 140, 64), (140, 130, 1100), (64, 4, 3000)], ids=str)
def test_hard_data(device, shape, data, assert_accurate):
    a, b = operands(*shape, data)
    assert_accurate(wb.gemm(a, b, route="native", device=device), a, b)


@pytest.mark.parametrize(
    "shape", [(127, 129, 63), (128, 128, 512), (129, 255, 513), (257, 135, 65), (136, 137, 577)], ids=str
)
def test_sizes_beside_each_tile_size(path, shape, assert_accurate):
    a, b = operands(*shape)
    assert_accurate(wb.gemm(a, b, route="native", device=path), a, b)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 1, 999), (15, 9, 17), (33, 17, 129), (7, 301, 255), (133, 131, 1)], ids=str
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_and_thin_sizes(device, shape, dtype, assert_accurate):
    a, b = operands(*shape, dtype=dtype)
    assert_accurate(wb.gemm(a, b, route="native", device=device), a, b)


@pytest.mark.parametrize("data", ["positive", "constant"])
@pytest.mark.parametrize(("m", "n", "k"), [(72, 72, 40_000), (8, 4, 500_000)])
def test_long_sums(device, m, n, k, data, assert_accurate):
    a, b = operands(m, n, k, data)
    assert_accurate(wb.gemm(a, b, route="native", device=device), a, b)


def test_long_float64_sums(device, assert_accurate):
    a, b = operands(8, 4, 300_000, "positive", "float64")
    assert_accurate(wb.gemm(a, b, route="native", device=device), a, b)


@pytest.mark.parametrize("data", ["signed", "positive"])
def test_norm_wise_error(device, data):
    a, b = operands(256, 256, 1024, data)
    exact = a.astype(np.float64) @ b
    assert np.linalg.norm(wb.gemm(a, b, route="native", device=device) - exact) <= 3e-7 * np.linalg.norm(exact)


@pytest.mark.parametrize("exponent", [20, 40, 100])
@pytest.mark.parametrize("rows", [1, 130], ids=["one result", "many results"])
def test_small_values_that_meet_large_ones(path, exponent, rows, assert_accurate):
    a, b = operands(130, 130, 100)
    a[:, :2] = a[-rows:] = b[:2] = b[:, 77] = 0
    a[-rows:, :2] = 2.0**exponent, 1.1 * 2.0**-exponent
    b[:2, 77] = 1.3 * 2.0**-exponent, 2.0**exponent
    assert_accurate(wb.gemm(a, b, route="native", device=path), a, b)


@pytest.mark.parametrize(("a_scale", "b_scale"), [(2.0**120, 2.0**-120), (2.0**-140, 2.0**100), (2.0**-58, 2.0**-58)])
def test_the_ends_of_the_range(device, a_scale, b_scale, assert_accurate):
    a, b = operands(130, 130, 70)
    a, b = np.float32(a_scale) * a, np.float32(b_scale) * b
    assert_accurate(wb.gemm(a, b, route="native", device=device), a, b)


@pytest.mark.parametrize("n", [4, 140])
def test_infinity_and_nan_spread_as_in_plain_arithmetic(device, n):
    a, b = (np.rint(3 * x) for x in operands(150, n, 600))
    a[3, 5], a[40, 7], a[40, 590], a[149, 0], b[300, 2] = np.inf, np.inf, -np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = np.einsum("ik,kj->ij", a, b)
    np.testing.assert_array_equal(wb.gemm(a, b, route="native", device=device), expected)


@pytest.mark.large
@pytest.mark.parametrize(("dtype", "size"), [("float32", 4097), ("float32", 8200), ("float64", 2050)])
def test_a_product_that_fills_the_card(dtype, size):
    import cupy as cp

    a, b = cp.random.default_rng(0).random((2, size, size), dtype=dtype)
    exact = a.astype("float64") @ b.astype("float64")
    error = abs(wb.gemm(a, b, route="native") / exact - 1).max()
    assert error <= (1e-6 if dtype == "float32" else 2e-14)  # the float64 reference has an error of its own


@pytest.mark.large
@pytest.mark.parametrize(("route", "n"), [("auto", 1), ("native", 1), ("native", 130)])
def test_more_than_two_billion_elements(route, n):
    import cupy as cp

    a = cp.zeros((2**16 + 1, 2**15), "float32")
    a[-1, -1] = 3
    c = wb.gemm(a, cp.full((2**15, n), 2, "float32"), route=route)
    assert not c[:-1].any()
    assert (c[-1] == 6).all()
