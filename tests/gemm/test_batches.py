"""Batch axes, vectors and the bias, against `numpy.matmul` in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import warpbook as wb
from warpbook.ops.gemm import plan
from warpbook.ops.gemm.batches import View, pieces, product_of_views

pytestmark = pytest.mark.usefixtures("prefer_tiles")

ROUTES = ["native", "cublas"]


def random(*shape, dtype="float32"):
    return np.asarray(np.random.default_rng(shape).standard_normal(shape), dtype)


def check(result, a, b, bias=0.0, old=0.0):
    a, b = a.astype(np.longdouble), b.astype(np.longdouble)
    exact, size = a @ b + bias + old, abs(a) @ abs(b) + abs(bias) + abs(old)
    assert result.shape == exact.shape
    assert (abs(result - exact) <= (1e-6 if result.dtype == np.float32 else 1e-14) * size).all()


def shuffled(put, x, rng):
    """The same values on the device, with the axes in any order and direction in memory."""
    order, flips = rng.permutation(x.ndim), tuple(slice(None, None, rng.choice([1, 1, -1])) for _ in x.shape)
    return put(x[(*flips, ...)].transpose(order).copy()).transpose(*np.argsort(order).tolist())[(*flips, ...)]


@pytest.mark.parametrize("route", ROUTES)
@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=5, max_side=3),
    st.sampled_from(["float32", "float64"]),
    st.integers(0, 1000),
)
def test_any_shapes_that_matmul_takes_with_any_strides(device, put, get, route, shapes, dtype, seed):
    rng, full = np.random.default_rng(seed), shapes.result_shape
    bias_shape = [rng.choice([1, size]) for size in full[rng.integers(len(full) + 1) :]]
    a, b, bias, old = (random(*shape, dtype=dtype) for shape in (*shapes.input_shapes, bias_shape, full))
    placed = [shuffled(put, x, rng) for x in (a, b, old, bias)]
    wb.gemm(*placed, beta=1, route=route, device=device)
    check(get(placed[2]), a, b, bias, old)


def test_cublas_takes_a_batch_whose_stacked_rows_it_could_not_read(device, put, get):
    a, b = random(2, 1, 4, 1, 5), random(1, 3, 4, 5, 1)
    check(get(wb.gemm(put(a), put(b), route="cublas", device=device)), a, b)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("a_batch", "b_batch", "bias_shape"),
    [((2,), (2,), (36,)), ((2, 1), (3,), (2, 1, 132, 1)), ((), (2,), (2, 132, 36)), ((2,), (), ())],
    ids=["pairs", "crossed", "one a", "one b"],
)
def test_batches_of_tiles(path, put, get, a_batch, b_batch, bias_shape):
    a, b, bias = random(*a_batch, 132, 68), random(*b_batch, 68, 36), random(*bias_shape)
    check(get(wb.gemm(put(a), put(b), bias=put(bias), route="native", device=path)), a, b, bias)


@pytest.mark.parametrize("route", ROUTES)
def test_attention_reads_its_heads_where_they_lie(device, put, get, route):
    tokens = random(2, 40, 3, 20)
    heads, placed = tokens.swapaxes(1, 2), put(tokens).swapaxes(1, 2)
    scores = wb.gemm(placed, placed.swapaxes(2, 3), route=route, device=device)
    check(get(scores), heads, heads.swapaxes(2, 3))
    mixed = put(np.empty_like(tokens))
    wb.gemm(scores.swapaxes(2, 3), placed, out=mixed.swapaxes(1, 2), route=route, device=device)
    check(get(mixed).swapaxes(1, 2), get(scores).swapaxes(2, 3), heads)


@pytest.mark.parametrize("n", [3, 40])
def test_a_long_sum_adds_the_bias_once(device, n):
    for dtype in ("float32", "float64"):
        a, b, bias = random(2, 20, 4500, dtype=dtype), random(2, 4500, n, dtype=dtype), 100 * random(n, dtype=dtype)
        check(wb.gemm(a, b, bias=bias, route="native", device=device), a, b, bias)


@pytest.mark.gpu
def test_little_scratch_means_pieces(monkeypatch):
    monkeypatch.setattr(plan, "MAX_SCRATCH", 300_000)
    a, b, bias = random(3, 600, 70), random(3, 70, 590), random(3, 600, 590)
    check(wb.gemm(a, b, bias=bias, route="native", device="cuda"), a, b, bias)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("k", "alpha"), [(0, 1), (3, 0)])
def test_an_empty_sum_leaves_the_bias(device, k, alpha, route):
    a, b = np.full((2, 1, k), np.nan), np.full((k, 2), np.nan)
    assert wb.gemm(a, b, bias=[1, 2], alpha=alpha, route=route, device=device).tolist() == [[[1, 2]]] * 2


def test_an_empty_batch(device):
    assert wb.gemm(random(0, 1, 2, 3), random(5, 3, 4), device=device).shape == (0, 5, 2, 4)


@pytest.mark.parametrize("route", ROUTES)
def test_a_repeated_call_takes_its_own_values_and_scalars(device, put, get, route):
    for value, alpha, beta in [(1, 1, 0), (2, 3, 0), (3, 0, 0), (4, 2.5, 2), (5, 0, 1), (6, 0, 3), (7, 1, 1)]:
        a, c = put(np.full((2, 3, 3), value if alpha else np.nan, "f8")), put(np.full((2, 3), 1.0 if beta else np.nan))
        wb.gemm(a, put(np.ones(3)), c, put(np.full(3, 0.5)), alpha=alpha, beta=beta, route=route, device=device)
        assert (get(c) == 3 * value * alpha + beta + 0.5).all()
    with pytest.raises(ValueError, match="c overlaps bias"):
        wb.gemm(a, put(np.ones(3)), c, c[1], beta=1, route=route, device=device)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((random(2, 3, 4), random(3, 4, 5)), {}, ValueError, "must broadcast"),
        ((np.float32(1), random(1)), {}, ValueError, r"a has shape \(\)"),
        ((random(3, 4), random(4, 5)), {"bias": random(3)}, ValueError, r"bias has shape \(3,\).*\(3, 5\)"),
        ((random(3, 4), random(4, 5)), {"bias": random(2, 3, 5)}, ValueError, "bias has shape"),
        ((random(3, 4), random(4, 5)), {"bias": np.ones(5)}, TypeError, "bias holds float64"),
        ((random(3, 4), random(4)), {"out": random(3, 1)}, ValueError, r"out has shape \(3, 1\)"),
        ((random(3, 4), random(4)), {"out": random(3), "beta": 1}, ValueError, "pass it as c"),
        ((random(3, 4), random(4), random(3)), {"out": random(3)}, ValueError, "pass it as c"),
    ],
)
def test_mistakes(device, arguments, options, error, message):
    with pytest.raises(error, match=message):
        wb.gemm(*arguments, **options, device=device)


def product_of(a, b):
    views = [View(x.shape, tuple(step // 4 for step in x.strides)) for x in (a, b, a @ b)]
    return product_of_views(views[0], views[1], None, views[2], np.dtype("float32"))


def test_a_batch_that_shares_b_is_one_tall_product():
    product = product_of(random(2, 3, 5, 4), random(4, 6))
    assert (product.sizes, product.axes) == ((30, 6, 4), ())


def test_axes_that_carry_on_from_each_other_are_one():
    assert [axis.size for axis in product_of(random(2, 3, 5, 4), random(2, 3, 4, 6)).axes] == [6]


@pytest.mark.parametrize("most", [1, 20_000, 200_000])
def test_pieces_cover_c_once(most):
    product, covered = product_of(random(3, 300, 2), random(3, 2, 270)), np.zeros((3, 300, 270), int)
    for piece, offsets in pieces(product, 1, lambda x: x.count * x.c.rows * x.c.columns <= most):
        first, top, left = np.unravel_index(offsets[3], covered.shape)
        assert offsets[:2] == (first * 600 + top * 2, first * 540 + left)
        covered[first : first + piece.count, top : top + piece.c.rows, left : left + piece.c.columns] += 1
    assert (covered == 1).all()
