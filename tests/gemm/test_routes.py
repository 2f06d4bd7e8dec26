"""The rule that picks a kernel, and every kind of plan that it can pick."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import warpbook as wb
from warpbook.datasets.operands import operand
from warpbook.ops.gemm import costs
from warpbook.ops.gemm.geometry import Matrix, product_of
from warpbook.ops.gemm.plan import THIN_TILINGS, choose, describe, scratch_bytes, with_splits
from warpbook.ops.gemm.tilings import Staged, Thin, Tiled, Wide
from warpbook.runtime.devices import Card, choose_card

H100 = Card(0, "NVIDIA H100 80GB HBM3", 90, 90, 132, 227 << 10, 50 << 20, 80 << 30)


def route_of(card, product, route="auto"):
    return describe(choose(card, product, route), product)[0]


def plain(*sizes, dtype="float32"):
    return product_of(wb.Geometry(*sizes, dtype=dtype))


@pytest.mark.parametrize(
    ("sizes", "dtype", "auto", "native"),
    [
        ((5000, 3000, 2000), "float32", "tiles", "tiles"),
        ((1024, 1024, 100_000), "float32", "split-k", "split-k"),
        ((8000, 128, 256), "float32", "wide tiles", "wide tiles"),
        ((5000, 4, 3000), "float32", "vector", "vector"),
        ((16, 5000, 3000), "float32", "thin", "thin"),
        ((100_000, 300, 2), "float32", "cublas", "thin"),
        ((3000, 3000, 3000), "float64", "cublas", "float64 tiles"),
        ((3000, 2, 3000), "float64", "cublas", "vector"),
    ],
)
def test_routes_on_an_h100(sizes, dtype, auto, native):
    found = [route_of(H100, plain(*sizes, dtype=dtype), route) for route in ("auto", "native", "cublas")]
    assert found == [auto, native, "cublas"]


@pytest.mark.parametrize(
    ("name", "capability", "large", "thin"),
    [
        ("NVIDIA A100-SXM4-40GB", 80, "tiles", "cublas"),
        ("NVIDIA H200", 90, "tiles", "vector"),
        ("Tesla T4", 75, "cublas", "cublas"),
        ("NVIDIA T400", 75, "cublas", "cublas"),
        ("NVIDIA H20", 90, "cublas", "cublas"),
        ("NVIDIA GeForce RTX 4090", 89, "cublas", "cublas"),
    ],
)
def test_slow_float16_or_float64_goes_to_cublas(name, capability, large, thin):
    card = replace(H100, name=name, capability=capability, arch=90 if capability == 90 else min(capability, 80))
    assert [route_of(card, plain(6000, n, 6000)) for n in (6000, 4)] == [large, thin]
    assert route_of(card, plain(6000, 6000, 6000), "native") == "tiles"


@pytest.mark.parametrize("sizes", [(1024, 1024, 1024), (1500, 1400, 20_000), (30_000, 400, 200)], ids=str)
def test_the_steady_route_is_not_expected_to_lose_to_cublas_on_hard_values(sizes):
    product = plain(*sizes)
    assert costs.native(H100, product, choose(H100, product, "steady")).worst <= costs.cublas_at_best(H100, product)


def test_only_a_measured_card_risks_both_splits_in_one_wave():
    product, unmeasured = plain(1024, 1500, 2048), replace(H100, name="NVIDIA A100-SXM4-40GB", capability=80, arch=80)
    assert [route_of(H100, product, route) for route in ("auto", "steady")] == ["tiles", "wide tiles"]
    assert choose(unmeasured, product, "auto") == choose(unmeasured, product, "steady")


def test_a_slice_of_a_card_has_its_part_of_the_bandwidth():
    product = plain(50_000, 1, 5000)
    whole, part = (costs.cublas_at_best(card, product) for card in (H100, replace(H100, sm_count=33)))
    assert 3.5 < part / whole <= 4


def test_strides_that_blas_cannot_read_stay_with_us():
    product = plain(2000, 2000, 2000, dtype="float64")._replace(a=Matrix(2000, 2000, -1, 0))
    assert route_of(H100, product) == "float64 tiles"


SIZES = st.integers(0, 20).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))


@given(SIZES, SIZES, SIZES)
def test_scratch_stays_near_the_operands_and_under_two_gigabytes(card, m, n, k):
    assume(4 * (m * k + k * n + m * n) <= card.memory_bytes)  # terabytes would be cut into millions of launches
    scratch = scratch_bytes(card, plain(m, n, k), choose(card, plain(m, n, k), "native"))
    padded = 4 * (m + n + 254) * (k + 63)
    assert scratch < min(2e9, 1.2 * padded + 40e6)


@given(st.tuples(*[st.integers(1, 300)] * 3), st.sampled_from("CF"), st.sampled_from("CF"))
def test_any_small_shape_by_the_rule(device, assert_accurate, sizes, a_order, b_order):
    (m, n, k), rng = sizes, np.random.default_rng(0)
    a, b = rng.random((m, k), "float32").copy(a_order), rng.random((k, n), "float32").copy(b_order)
    assert_accurate(wb.gemm(a, b, route="native", device=device), a, b)


@pytest.fixture
def multiply_by(insist_on, assert_accurate):
    def multiply(plan, a, b):
        insist_on(plan)
        old = np.ones((len(a), b.shape[1]), a.dtype)
        first, second = (wb.gemm(a, b, old.copy(), alpha=0.3, beta=-2, device="cuda") for _ in range(2))
        assert_accurate(first, a, b, old, 0.3, -2)
        np.testing.assert_array_equal(first, second)

    return multiply


PLANS = {
    "tiles": Tiled(64, packs_a=True, swapped=False, k_per_split=704),
    "as read": Tiled(64, packs_a=False, swapped=False, k_per_split=704),
    "split-k": Tiled(32, packs_a=False, swapped=True, k_per_split=192, splits=4),
    "wide": Wide(64, swapped=True, k_per_split=384, splits=2),
    "small": Thin(16, 16, 1, 2, 704),
    "vector": Thin(16, 8, 8, 2, 256, 3),
    "staged": Staged(k_per_split=704),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_each_kind_of_plan_gives_the_same_answer_every_time(gpu_path, plan, multiply_by):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, 652), "f8" if isinstance(plan, Staged) else "f4") for rows in (150, 140))
    a[5, 0] = a[-20:, 0] = 1e15  # leaves the wide split something to do
    b[:100, 0] = 0
    multiply_by(plan, a, b.T)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["signed", "attention", "loss_gradient", "wide_exponent"])
@pytest.mark.parametrize(("packs_a", "order"), [(True, "C"), (False, "C"), (False, "F")])
def test_hoppers_tiles_of_128_columns(kind, packs_a, order, multiply_by):
    if choose_card("cuda").arch != 90:
        pytest.skip("needs Hopper")
    a, b = operand(kind, 152, 1400).copy(order), operand("signed", 140, 1400, seed=1).T
    for splits in (1, 3):
        multiply_by(with_splits(Tiled(128, packs_a, swapped=False), 1400, splits), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [*THIN_TILINGS, Staged()], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", [(140, 36, 2500), (141, 35, 2499)], ids=["in vectors", "strided"])
def test_each_direct_tiling_reads_each_layout(tiling, dtype, sizes, multiply_by):
    (m, n, k), rng = sizes, np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, "f8" if isinstance(tiling, Staged) else dtype) for shape in ((m, k), (k, n)))
    for splits, (a_order, b_order) in zip((1, 2, 3, 1), ("CC", "CF", "FC", "FF"), strict=True):
        multiply_by(with_splits(tiling, k, splits), a.copy(a_order), b.copy(b_order))
