"""What is read, what is written, and what is refused."""

from itertools import product

import numpy as np
import pytest

import warpbook as wb

pytestmark = pytest.mark.usefixtures("prefer_tiles")

ROUTES = ["auto", "native", "cublas"]


def random(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("route", ROUTES)
def test_beta_zero_never_reads_c(device, put, get, route):
    c = put(np.float32([[np.nan]]))
    assert wb.gemm([[1, 2]], [[3], [4]], c, alpha=2, route=route, device=device) is c
    assert get(c).tolist() == [[22]]


@pytest.mark.parametrize("route", ROUTES)
def test_alpha_zero_never_reads_a_or_b(device, put, get, route):
    c = put(np.float32([[5]]))
    wb.gemm(put(np.float32([[np.nan, np.inf]])), [[1], [1]], c, alpha=0, beta=3, route=route, device=device)
    assert get(c).tolist() == [[15]]


@pytest.mark.parametrize(("old", "beta", "expected"), [(np.nan, 0, 0), (2, 1, 2), (2, -3, -6)])
def test_an_empty_sum_only_scales_c(device, old, beta, expected):
    c = np.full((3, 2), old, np.float64)
    wb.gemm(np.empty((3, 0)), np.empty((0, 2)), c, alpha=np.inf, beta=beta, device=device)
    assert (c == expected).all()


@pytest.mark.parametrize(("m", "n"), [(0, 4), (4, 0), (0, 0)])
def test_empty_results(device, m, n):
    assert wb.gemm(random(m, 3), random(3, n), device=device).shape == (m, n)


def test_lists_alone_are_float64(device):
    c = wb.gemm([[1, 2**30 + 1]], [[3], [1]], device=device)
    assert (c.dtype, c.tolist()) == (np.float64, [[2**30 + 4]])


VIEWS = {
    "column-major": lambda x, m, n: x.T[1 : m + 1, 2 : n + 2],
    "reversed": lambda x, m, n: x[:m, :n][::-1, ::-1],
    "stepped": lambda x, m, n: x[: 2 * m : 2, 1 : 2 * n : 2],
}


@pytest.mark.parametrize("route", ["native", "cublas"])
@pytest.mark.parametrize("shape", [(130, 135, 70), (70, 3, 41)], ids=str)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides_and_nothing_else_written(device, put, get, view, shape, route, assert_accurate):
    m, n, k = shape
    source, old = random(301, 301), random(303, 303)
    placed, c = put(source), put(old)
    wb.gemm(view(placed, m, k), view(placed, k, n), view(c, m, n), alpha=-1.5, beta=0.25, route=route, device=device)
    result = get(c)
    assert_accurate(view(result, m, n), view(source, m, k), view(source, k, n), view(old, m, n), -1.5, 0.25)
    view(result, m, n)[...] = view(old, m, n)
    np.testing.assert_array_equal(result, old)


@pytest.mark.parametrize("route", ["native", "cublas"])
def test_broadcast_operands(device, put, get, route, assert_accurate):
    row, xp = random(1, 70), np if device == "cpu" else pytest.importorskip("cupy")
    c = wb.gemm(
        xp.broadcast_to(put(row), (140, 70)), xp.broadcast_to(put(row).T, (70, 130)), route=route, device=device
    )
    assert_accurate(get(c), row, row.T)


def test_a_big_endian_c_is_updated_in_place(device):
    c = np.ones((1, 1), ">f4")
    wb.gemm(np.float32([[1, 2]]), np.array([[3], [4]], ">f4"), c, beta=2, device=device)
    assert c.tolist() == [[13]]


def test_blocks_of_one_matrix_may_interleave(device, put, get, assert_accurate):
    old = random(12, 12)
    x = put(old)
    wb.gemm(x[4:, :4], x[:4, 4:], x[4:, 4:], alpha=-1, beta=1, device=device)
    assert_accurate(get(x)[4:, 4:], old[4:, :4], old[:4, 4:], old[4:, 4:], -1, 1)


def test_overlap_is_refused_exactly_when_elements_are_shared(device, put, get):
    old = random(6, 6)
    for top, left, flip in product(range(4), range(4), (1, -1)):
        x, other = put(old), put(random(3, 3))
        operand, c = x[top : top + 3, left : left + 3][::flip], x[:3, :3]
        for name, operands in {"a": (operand, other), "b": (other, operand)}.items():
            if top < 3 and left < 3:
                with pytest.raises(ValueError, match=f"c overlaps {name}"):
                    wb.gemm(*operands, c, device=device)
                np.testing.assert_array_equal(get(x), old)
            else:
                wb.gemm(*operands, c, device=device)


A, B = random(2, 3), random(3, 4)
SLIDING = np.lib.stride_tricks.as_strided(np.zeros(8, "float32"), (2, 4), (4, 4))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((A, A), {}, ValueError, r"a has shape \(2, 3\) and b \(2, 3\)"),
        ((A[0, :2], B), {}, ValueError, r"a has shape \(2,\)"),
        ((A, B, random(4, 2)), {}, ValueError, r"must be \(2, 4\)"),
        ((A, B.astype("float64")), {}, TypeError, "a holds float32, b holds float64"),
        ((A, B, np.zeros((2, 4))), {}, TypeError, "c holds float64"),
        ((A.astype(int), B.astype(int)), {}, TypeError, "all float32 or all float64"),
        ((A, [[1j]] * 3), {}, TypeError, "b holds complex128"),
        ((A, B, [[0.0] * 4] * 2), {}, TypeError, "c is a list"),
        ((A, B, SLIDING), {}, ValueError, "its own memory"),
        ((A, B), {"beta": 1}, ValueError, "no c"),
        ((A, B), {"alpha": "2"}, TypeError, "alpha is '2'"),
        ((A, B), {"alpha": 1e39}, ValueError, "float32's range"),
        ((A, B), {"route": "fast"}, ValueError, "'auto', 'steady', 'native', 'cublas'"),
    ],
)
def test_mistakes(device, arguments, options, error, message):
    with pytest.raises(error, match=message):
        wb.gemm(*arguments, **options, device=device)
