"""Searches for data that breaks the promise: large products among small ones, and values too tiny for float16."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warpbook as wb
from warpbook.datasets.operands import OperandKind, operand
from warpbook.ops.gemm.plan import with_splits
from warpbook.ops.gemm.tilings import Tiled, Wide
from warpbook.runtime.devices import Card

pytestmark = pytest.mark.gpu

PROMISE = 2e-6
SPLITS_WORST = 1 + 2.0**-11 - 3 * 2.0**-23  # its high part is 1, and its low part is the largest that rounds down
SEEDS = st.integers(0, 2**16)
LENGTHS = st.sampled_from([20, 64, 68, 200, 1100])


@pytest.fixture
def check(insist_on, assert_accurate):
    """Multiplies rows of A by rows of Bᵀ on each split, either way round, and with A packed or not."""

    def multiply(a, b, columns=64):
        a, b = np.ascontiguousarray(a, np.float32), np.ascontiguousarray(b, np.float32).T
        for swapped in (False, True):
            for plan in (Tiled(columns, False, swapped), Tiled(columns, True, swapped), Wide(columns, swapped)):
                insist_on(with_splits(plan, len(b), 1))
                assert_accurate(wb.gemm(a, b, device="cuda"), a, b, float32_tolerance=PROMISE)

    return multiply


@pytest.mark.parametrize("kind", OperandKind.__args__)
@pytest.mark.parametrize("other", ["signed", "positive", "itself"])
def test_each_kind_of_operand(check, kind, other):
    check(operand(kind, 64, 600), operand(kind if other == "itself" else other, 64, 600, seed=1))


@pytest.mark.parametrize("k", [16, 64, 2048])
@pytest.mark.parametrize("sign", [1, -1])
def test_one_product_beside_equal_ones_that_fall_below_its_last_place(gpu_path, check, k, sign):
    """Every cut and every rounding then leans the same way. The small products run from 2^-32 to 2^-20 of the large."""
    a = np.repeat(2.0 ** np.linspace(-16, -10, 128)[:, None], k, 1)
    b = np.repeat(sign * 2.0 ** np.linspace(-16, -10, 63)[:, None], k, 1)
    a[:, 0] = b[:, 0] = 1
    check(a, b)


@given(SEEDS, LENGTHS, st.integers(1, 4), st.floats(0, 1))
def test_a_few_products_outweigh_the_rest(check, seed, k, spikes, jitter):
    rng = np.random.default_rng(seed)
    a, b = 2.0 ** rng.uniform(-15, -8, (2, 64, 1)) * (1 + jitter * rng.random((2, 64, k)))
    for x in (a, b):
        x[:, np.random.default_rng(seed).integers(0, k, spikes)] = 1 + jitter * rng.random((64, spikes))
    check(a, b)


@pytest.mark.parametrize("k", [32, 2048])
@pytest.mark.parametrize("spike", [1, 2, 4])
@pytest.mark.parametrize("shared", [0, 1, 2, 3, 4, 7, 11])
def test_even_operands_whose_large_values_seldom_meet(check, k, spike, shared):
    """The worst for a chain of two steps. They meet first in a spike, and then in `shared` more places."""
    small = spike**2 * 2.0 ** np.linspace(-27, -21, 128)[:, None]
    a, b = np.where(np.arange(32) % 2, 1, small), np.where(np.arange(32) % 2, small[::2], 1)
    for x in (a, b):
        x[:, 0], x[:, 1 : 1 + shared] = spike, 1
    check(np.tile(a, k // 32), np.tile(b, k // 32))


@given(SEEDS, st.sampled_from([32, 128, 1024]), st.floats(1, 6), st.floats(0, 0.5))
def test_even_operands_that_repeat_one_run(check, seed, k, spike, spread):
    """Every chain then makes the same error, and none averages out."""
    a, b = 1 + spread * np.random.default_rng(seed).random((2, 64, 32))
    a[:, 0] = b[:, 0] = spike
    check(np.tile(a, k // 32), np.tile(b, k // 32))


@given(SEEDS, LENGTHS, st.integers(8, 45), st.sampled_from([1, 2, 16, 64]), st.floats(0.05, 1))
def test_large_values_only_ever_meet_tiny_ones(check, seed, k, gap, period, density):
    """No row's peak says anything about the size of a result."""
    rng = np.random.default_rng(seed)
    large_in_a = (np.arange(k) // period + np.arange(k) % 16 // 15) % 2 == 0
    a, b = rng.uniform(1, 2, (2, 64, k)) * (rng.random((2, 64, k)) < density)
    tiny_a, tiny_b = 2.0 ** -rng.uniform(gap - 8, gap, (2, 64, 1))
    check(a * np.where(large_in_a, 1, tiny_a), b * np.where(large_in_a, tiny_b, 1))


@given(SEEDS, LENGTHS, st.integers(0, 45), st.integers(0, 45), st.floats(0.01, 1))
def test_any_spread_of_exponents(check, seed, k, a_spread, b_spread, density):
    rng = np.random.default_rng(seed)
    a, b = (rng.standard_normal((64, k)) * 2.0 ** rng.uniform(-x, x, (64, k)) for x in (a_spread, b_spread))
    check(a * (rng.random(a.shape) < density), b)


@pytest.mark.sanitize
@pytest.mark.parametrize("k", [70, 600, 1100])
@pytest.mark.parametrize(("tiny_in_a", "tiny_in_b"), [(6, 0), (0, 6), (6, 6), (200, 0)])
def test_a_zero_is_doubted_where_a_lost_value_meets_any_other(check, k, tiny_in_a, tiny_in_b):
    """Most results are truly zero. The others may be one product, which the split drops whole."""
    rng = np.random.default_rng(k)
    a, b = rng.uniform(1, 2, (2, 70, k)) * (rng.random((2, 70, k)) < 0.5 / k**0.5)
    for x, other, count in ((a, b, tiny_in_a), (b, a, tiny_in_b)):
        rows, places = rng.integers(70, size=count), np.r_[k - 1, rng.integers(k, size=count)][:count]
        x[rows, places], x[rows, places ^ 1] = 2.0**-60, 1
        other[rng.integers(70, size=count), places] = 1
    check(a, b)


def lost_beside_peaks(k, distance):
    """Sparse operands. Every ninth row of A has a value near 1, `distance` from a peak that meets only zeros."""
    rng = np.random.default_rng(k)
    a, b = rng.uniform(1, 2, (2, 300, k)) * (rng.random((2, 300, k)) < [[[0.3]], [[0.04]]])
    rows = np.arange(0, 300, 9)
    places = np.r_[k - 1, 4 * rng.integers(k // 4, size=len(rows) - 1) + 3]
    peaks = np.minimum(places ^ distance, k - 2)
    a[rows] *= np.arange(k) // 32 != places[:, None] // 32
    a[rows, places], a[rows, peaks], b[:, peaks] = 1.1, 2.0**40, 0
    return a, b


@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [32, 64, 128])
@pytest.mark.parametrize(("k", "distance"), [(72, 1), (600, 17), (2100, 9)])
def test_a_small_result_is_doubted_where_a_lost_value_meets_any_other(check, columns, k, distance):
    check(*lost_beside_peaks(k, distance), columns)


def test_lost_values_are_found_on_every_generation(gpu_path, check):
    check(*lost_beside_peaks(1100, 1))


@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [32, 64, 128])
@pytest.mark.parametrize("k", [72, 1100])
def test_a_row_whose_peak_meets_zeros_among_trusted_rows(check, columns, k):
    """The peak hides the rest of its step in half of the row's results. The other half are trusted."""
    rng = np.random.default_rng(k)
    a, b = rng.uniform(1, 2, (2, 300, k))
    a[::17, k - 2], b[:, k - 2] = 2.0**40, rng.integers(2, size=300)
    check(a, b, columns)


@pytest.mark.parametrize(("low", "high", "other"), [(-149, -100, 60), (-112, -90, -5), (60, 120, -110)])
def test_each_row_has_its_own_place_at_an_end_of_the_range(check, low, high, other):
    a, b = np.random.default_rng(0).standard_normal((2, 64, 200))
    check(a * 2.0 ** np.linspace(low, high, 64)[:, None], b * 2.0**other)


@settings(max_examples=15)
@given(SEEDS, st.floats(-0.04, 0.04), st.floats(-0.04, 0.04))
def test_magnitudes_that_grow_or_fade_along_k(check, seed, a_slope, b_slope):
    """A column's scale is guessed from its first values."""
    a, b = np.random.default_rng(seed).standard_normal((2, 64, 1100))
    check(a * 2.0 ** (a_slope * np.arange(1100)), b * 2.0 ** (b_slope * np.arange(1100)))


@pytest.mark.parametrize("k", [1, 16, 100, 1000])
def test_the_values_that_split_worst(check, k):
    """Their low parts are as large as can be, and lose their last bit."""
    values = 1 + np.r_[4060:4124] * 2.0**-23
    check(np.repeat(values[:, None], k, 1), np.repeat(values[:, None], k, 1))


@pytest.mark.parametrize("k", [32, 256, 2048])
@pytest.mark.parametrize("period", [16, 32, 128, 4096])
@pytest.mark.parametrize("later", [2.0**-12, 2.0**-14], ids=["cut off", "rounded away"])
def test_every_loss_leans_one_way(gpu_path, check, k, period, later):
    """A product that splits worst, beside ones that the tensor cores cut off, and then chains that each round away."""
    line, sweep = np.arange(k), 2.0 ** np.linspace(-1.1, 0, 64)[:, None]
    x = np.where(line % period < 16, 2.0**-12.2 * sweep, later * sweep**0.15)
    x[:, line % period == 0] = SPLITS_WORST
    check(x, x)


@pytest.mark.parametrize("lead", [1, 2, 4])
def test_every_loss_leans_one_way_between_even_operands(gpu_path, check, lead):
    line, small = np.arange(1024) % 32, lead**2 * 2.0 ** np.linspace(-26, -22, 128)[:, None]
    a, b = np.where(line < 19, SPLITS_WORST, small), np.where(line >= 13, SPLITS_WORST, small[::2])
    a[:, line == 15] = b[:, line == 15] = lead * SPLITS_WORST
    check(a, b)


@pytest.fixture
def slow_float64(monkeypatch):
    monkeypatch.setattr(Card, "has_fast_float64", property(lambda card: False))


@pytest.mark.sanitize
def test_a_card_with_slow_float64_sums_plainly_in_float32(slow_float64, check):
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 70, 300))
    a[:, ::2] *= 2.0**110
    a[:, 1::2] *= 2.0**-110
    b[:, ::2] *= 2.0**-110
    b[:, 1::2] *= 2.0**110
    check(a, b)


def test_infinity_and_nan_spread_in_float32_too(slow_float64, prefer_tiles):
    a, b = np.rint(3 * np.random.default_rng(0).standard_normal((2, 70, 90), "float32"))
    a[3, 5], a[40, 7], a[40, 80], a[69, 0], b[2, 30] = np.inf, np.inf, -np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = np.einsum("ik,jk->ij", a, b)
    np.testing.assert_array_equal(wb.gemm(a, b.T, route="native", device="cuda"), expected)
