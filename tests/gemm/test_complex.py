"""Complex products, against NumPy's own in a wider type."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import warpbook as wb
from warpbook.ops.gemm import plan
from warpbook.runtime.devices import choose_card

SCALARS = st.sampled_from([0, 1, -0.5, 1j, 0.3 - 2j, 1e-9 + 1e-9j])
LAYOUTS = st.sampled_from(["rows", "columns", "spaced"])


def normal(*shape, dtype="complex64", seed=0):
    real, imaginary = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return (real + 1j * imaginary).astype(dtype)


def laid_out(put, x, layout):
    if layout == "columns":
        return put(x.swapaxes(-1, -2).copy()).swapaxes(-1, -2)
    return put(x[..., ::-1].repeat(2, -1))[..., ::-2] if layout == "spaced" else put(x)


def assert_close(result, a, b, alpha=1, addends=()):
    assert result.dtype == a.dtype
    tolerance = 1e-6 if a.dtype == np.complex64 else 1e-14
    a, b = a.astype(np.clongdouble), b.astype(np.clongdouble)
    error = result - (alpha * (a @ b) + sum(addends))
    allowed = tolerance * (abs(alpha) * (abs(a) @ abs(b)) + sum(map(abs, addends)))
    assert (np.maximum(abs(error.real), abs(error.imag)) <= allowed).all()


@pytest.mark.parametrize("route", ["native", "cublas"])
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@given(
    sizes=st.tuples(*[st.sampled_from([1, 3, 18])] * 3),
    batches=st.sampled_from([((), ()), ((3,), ()), ((), (3,)), ((2, 1), (3,))]),
    layouts=st.tuples(LAYOUTS, LAYOUTS, LAYOUTS),
    scalars=st.tuples(SCALARS, SCALARS),
    biased=st.booleans(),
)
def test_any_layout_and_scalars(device, put, get, route, dtype, sizes, batches, layouts, scalars, biased):
    (m, n, k), (alpha, beta) = sizes, scalars
    a, b = normal(*batches[0], m, k, dtype=dtype), normal(*batches[1], k, n, dtype=dtype, seed=1)
    old, bias = normal(*(a @ b).shape, dtype=dtype, seed=2), normal(m, 1, dtype=dtype, seed=3)
    arrays = [
        laid_out(put, x, layout) for x, layout in zip((a, b, old if beta else np.nan * old), layouts, strict=True)
    ]
    result = wb.gemm(*arrays, put(bias) if biased else None, alpha=alpha, beta=beta, route=route, device=device)
    assert_close(get(result), a, b, alpha, [beta * old.astype(np.clongdouble), biased * bias])


@pytest.mark.parametrize("spread", [0, 40])
def test_on_the_tensor_cores(path, prefer_tiles, spread):
    a, b = normal(130, 70), normal(70, 41, seed=1)
    a *= 2.0 ** np.random.default_rng(0).integers(-spread, spread + 1, a.shape)
    assert_close(wb.gemm(a, b, alpha=2 - 1j, route="native", device=path), a, b, 2 - 1j)


@pytest.mark.gpu
def test_copies_too_large_for_the_scratch_are_made_in_panels(fresh_plans, monkeypatch):
    monkeypatch.setattr(plan, "MAX_SCRATCH", 20_000)
    a, b = normal(300, 9).copy("F"), normal(9, 280, seed=1)
    assert_close(wb.gemm(a, b, route="native", device="cuda"), a, b)


def test_vectors_lists_and_empty_sums(device):
    assert wb.gemm([1j, 2], [1j, 1], bias=1j, device=device) == 1 + 1j
    assert wb.gemm(np.ones((1, 2), "complex64"), [1, 1j], device=device).dtype == np.complex64
    c = np.ones((2, 3), "complex64")
    assert (wb.gemm(normal(2, 0), normal(0, 3), c, beta=1j, device=device) == 1j).all()


def test_real_and_complex_do_not_mix(device):
    real = np.ones((2, 2), "float32")
    with pytest.raises(TypeError, match="b holds complex64"):
        wb.gemm(real, normal(2, 2), device=device)
    with pytest.raises(TypeError, match="must be a real number"):
        wb.gemm(real, real, alpha=1j, device=device)
    with pytest.raises(ValueError, match="float32's range"):
        wb.gemm(normal(2, 2), normal(2, 2), alpha=1e39j, device=device)


def test_conjugate_views_and_gradients(device):
    torch = pytest.importorskip("torch")
    wbt = pytest.importorskip("warpbook.torch")
    a, b, bias = (torch.tensor(normal(*x, dtype="complex128"), device=device) for x in ((2, 3, 4), (5, 4), (5,)))
    torch.testing.assert_close(wb.gemm(a.conj(), b.mH, device=device), a.conj() @ b.mH)
    inputs = [x.requires_grad_() for x in (a, b, bias)]
    assert torch.autograd.gradcheck(wbt.linear, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradcheck(
        lambda a, b, bias: wb.gemm(a, b.mH, bias=bias, alpha=1 + 2j, device=device), inputs, fast_mode=True
    )


@pytest.mark.gpu
def test_accelerate_takes_large_products():
    torch = pytest.importorskip("torch")
    wbt = pytest.importorskip("warpbook.torch")
    a = torch.tensor(normal(1536, 1536), device="cuda")
    if not plan.microseconds_saved(choose_card("cuda"), a.shape, a.stride(), a.shape, a.stride(), "complex64"):
        pytest.skip("this card leaves them to cuBLAS")
    with wbt.accelerate() as tally:
        result = torch.addmm(a[0], a.mH, a.conj(), alpha=1j, beta=2j)
    wide = a.to(torch.complex128)
    exact, size = torch.addmm(wide[0], wide.mH, wide.conj(), alpha=1j, beta=2j), abs(wide).T @ abs(wide)
    assert tally.taken == 1
    assert (abs(result - exact) <= 1e-6 * size).all()
