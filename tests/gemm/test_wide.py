"""The wide split: every layout, the ends of float32's range, and how tasks reach it from the float16 split."""

from itertools import product

import numpy as np
import pytest

import warpbook as wb
from warpbook.ops.gemm import gpu, tilings
from warpbook.ops.gemm.arguments import KERNELS
from warpbook.ops.gemm.plan import with_splits
from warpbook.ops.gemm.tilings import Tiled, Wide
from warpbook.runtime.devices import choose_card

pytestmark = pytest.mark.gpu


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def laid_out(x, layout):
    x = pytest.importorskip("cupy").array(x)
    return x.repeat(2, 1)[::-1].copy()[::-1, ::2] if layout == "spaced" else x.copy(layout)


@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [32, 64, 128])
@pytest.mark.parametrize(("m", "n", "k"), [(132, 136, 100), (131, 35, 67)], ids=["in fours", "one by one"])
def test_each_layout(gpu_path, insist_on, assert_accurate, columns, m, n, k):
    if columns == 128 and choose_card("cuda").arch != 90:
        pytest.skip("needs Hopper")
    a, b = normal(m, k), normal(k, n, seed=1)
    for splits, layouts in enumerate([*product("CF", repeat=2), ("spaced", "spaced")]):
        insist_on(with_splits(Wide(columns, False), k, 1 + splits % 2))
        assert_accurate(wb.gemm(laid_out(a, layouts[0]), laid_out(b, layouts[1])).get(), a, b)


@pytest.fixture
def assert_split_holds(gpu_path, insist_on, assert_accurate, tmp_path, monkeypatch):
    """Checks a product on a kernel that has no plain arithmetic to fall back on."""
    if choose_card("cuda").arch == 75:
        pytest.skip("Turing has no bfloat16")
    (source := tmp_path / "wide.cu").write_text(
        gpu.WIDE.read_text().replace("if (are_finite)", "if (true)").replace('#include "', f'#include "{KERNELS}/')
    )
    assert "if (true)" in source.read_text()
    monkeypatch.setattr(gpu, "WIDE", source)

    def check(a, b):
        a, b = a.astype("float32"), b.astype("float32")
        for swapped in (False, True):
            insist_on(with_splits(Wide(64, swapped), len(b), 1))
            assert_accurate(wb.gemm(a, b, device="cuda"), a, b)

    return check


def powers(low, high, *shape, seed=0):
    rng = np.random.default_rng(seed)
    return rng.choice([-1, 1], shape) * rng.uniform(1, 1.999, shape) * 2.0 ** rng.integers(low, high + 1, shape)


RANGES = [(-149, -120, 60, 90), (-149, -135, 120, 127), (-60, 56, -60, 56), (-149, 118, 0, 0), (-149, 55, -149, 55)]


@pytest.mark.parametrize("exponents", RANGES, ids=str)
def test_the_ends_of_the_range(assert_split_holds, exponents):
    assert_split_holds(powers(*exponents[:2], 70, 200), powers(*exponents[2:], 200, 70, seed=1))


@pytest.mark.parametrize("peak", [2.0**90, np.finfo("float32").max])
@pytest.mark.parametrize(("small", "other"), [(0, 0), (-100, 0), (-110, 20), (-140, 40)])
def test_a_peak_leaves_the_sums_around_it_whole(assert_split_holds, peak, small, other):
    """In half of the columns it meets zeros, so that the results rest on the smallest values."""
    a, b = powers(small - 9, small, 70, 200), powers(other - 9, other, 200, 60, seed=1)
    for rows, place in enumerate([0, 70, 199]):
        a[rows::4, place], b[place] = peak, np.arange(60) % 2 * 0.99
    assert_split_holds(a, b)


def test_both_operands_have_a_rest_in_one_stage(assert_split_holds):
    a, b = powers(-149, -115, 70, 100), powers(-149, -115, 100, 70, seed=1)
    a[:, ::2], b[1::2] = powers(115, 127, 70, 50), powers(115, 127, 50, 70, seed=1)
    assert_split_holds(a, b)


@pytest.mark.sanitize
@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("hard", [0, 0.1, 0.7, 1])
def test_each_result_is_stored_once_whichever_split_takes_it(
    gpu_path, insist_on, monkeypatch, assert_accurate, sampled, hard
):
    """With beta = 1, a result that both splits stored, or neither, is wrong. A hard matrix has one hard warp."""
    monkeypatch.setattr(tilings, "LEAST_WORK_AFTER_SAMPLE", 0 if sampled else np.inf)
    count = 3 * choose_card("cuda").sm_count + 2
    a, b, old = normal(count, 40, 24), normal(count, 24, 20, seed=1), normal(count, 40, 20, seed=2)
    a[np.random.default_rng(0).random(count) < hard, 20, 0], b[:, 0] = 2.0**50, 0
    insist_on(with_splits(Tiled(32, False, False), 24, 1))
    first, second = (wb.gemm(a, b, old.copy(), beta=1, device="cuda") for _ in range(2))
    assert_accurate(first, a, b, old, beta=1)
    np.testing.assert_array_equal(first, second)


@pytest.mark.sanitize
@pytest.mark.parametrize(("k", "splits", "hard_rows"), [(1100, 1, [5]), (2100, 2, [5, 100, 140]), (1030, 1, [130])])
def test_a_few_tasks_in_doubt_are_cut_into_pieces(gpu_path, insist_on, assert_accurate, k, splits, hard_rows):
    a, b, old = normal(150, k), normal(k, 30, seed=1), normal(150, 30, seed=2)
    a[hard_rows, ::1000], b[::1000] = 2.0**50, 0
    insist_on(with_splits(Tiled(32, False, False), k, splits))
    first, second = (wb.gemm(a, b, old.copy(), alpha=0.7, beta=1, device="cuda") for _ in range(2))
    assert_accurate(first, a, b, old, 0.7, 1)
    np.testing.assert_array_equal(first, second)
    a[hard_rows, -1] = np.inf
    np.testing.assert_array_equal(wb.gemm(a, b, device="cuda")[hard_rows], np.inf * b[[-1] * len(hard_rows)])
