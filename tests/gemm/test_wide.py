"""The wide split: every layout, the ends of float32's range, and how tasks reach it from the float16 split."""

from itertools import product

import numpy as np
import pytest

import warpbook as wb
from warpbook.ops.gemm import tilings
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


@pytest.mark.parametrize(
    ("a_exponents", "b_exponents"),
    [
        ((-149, -120), (60, 90)),
        ((60, 90), (-149, -120)),
        ((-60, 60), (-60, 60)),
        ((-149, 100), (0, 1)),
        ((0, 1), (0, 120)),
    ],
    ids=str,
)
def test_the_ends_of_the_range(gpu_path, insist_on, assert_accurate, a_exponents, b_exponents):
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(1, 2, (70, 200)) * 2.0 ** rng.integers(*x, (70, 200)) for x in (a_exponents, b_exponents))
    a, b = a.astype("float32"), b.astype("float32").T
    insist_on(with_splits(Wide(64, False), 200, 1))
    assert_accurate(wb.gemm(a, b, device="cuda"), a, b)


@pytest.mark.parametrize("small", [1, 2.0**-70, 2.0**-100])
@pytest.mark.parametrize("place", [0, 70, 199])
def test_a_large_value_leaves_the_sums_around_it_whole(gpu_path, insist_on, assert_accurate, small, place):
    a, b = small * normal(70, 200), normal(200, 60, seed=1)
    a[::3, place], b[place, ::2] = 2.0**90, 0
    insist_on(with_splits(Wide(64, False), 200, 1))
    assert_accurate(wb.gemm(a, b, device="cuda"), a, b)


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
