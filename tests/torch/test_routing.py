"""`accelerate`. Without a GPU the same stand-ins take the place of PyTorch's CPU kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")
wbt = pytest.importorskip("warpbook.torch")
routing = pytest.importorskip("warpbook.torch.routing")


@pytest.fixture
def whole(device, monkeypatch):
    """Makes small whole numbers, whose products are exact, and has every product count as worth taking."""
    monkeypatch.setattr(routing, "DISPATCH_KEY", device.upper())
    monkeypatch.setattr(routing, "_has_gpu", lambda: True)
    monkeypatch.setattr(routing, "_pays", lambda a, _, b, __, gpu, rank: routing._is_well_formed(a, b, rank))
    torch.manual_seed(0)
    return lambda *shape: torch.randint(-9, 9, shape).float().to(device)


PRODUCTS = {
    "@": lambda a, b, c: a[0] @ b[0],
    "linear": lambda a, b, c: torch.nn.functional.linear(a, b[0].T, c[0, 0]),
    "einsum": lambda a, b, c: torch.einsum("bij,bjk->bik", a, b),
    "addmm": lambda a, b, c: torch.addmm(c[0], a[0], b[0], beta=3, alpha=-2),
    "addmm of a column": lambda a, b, c: torch.addmm(c[0, :, :1], a[0], b[0]),
    "addmm without its addend": lambda a, b, c: torch.addmm(c[0] * torch.nan, a[0], b[0], beta=0),
    "addmm_": lambda a, b, c: c[0].addmm_(a[0], b[0], beta=2),
    "addmm into its addend": lambda a, b, c: torch.addmm(c[0], a[0], b[0], out=c[0]),
    "mm out": lambda a, b, c: torch.mm(a[0], b[0], out=c[1]),
    "bmm out": lambda a, b, c: torch.bmm(a, b, out=c),
    "baddbmm": lambda a, b, c: torch.baddbmm(c[0], a, b, alpha=0.5),
    "baddbmm_": lambda a, b, c: c.baddbmm_(a, b),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_spelling_of_a_product_is_taken(name, whole):
    a, b, c = whole(2, 5, 7), whole(2, 7, 3), whole(2, 5, 3)
    expected = PRODUCTS[name](a, b, theirs := c.clone())
    with wbt.accelerate() as tally:
        assert torch.equal(PRODUCTS[name](a, b, c), expected)
    assert torch.equal(c, theirs)
    assert (tally.taken, tally.left) == (1, 0)


@pytest.mark.filterwarnings("error")
def test_the_backward_pass_and_other_threads_are_taken(whole):
    a, b = whole(5, 7).requires_grad_(), whole(7, 3).requires_grad_()
    expected = torch.autograd.grad((a @ b).square().sum(), (a, b))
    with wbt.accelerate() as tally, ThreadPoolExecutor(1) as thread:
        found = thread.submit(lambda: torch.autograd.grad((a @ b).square().sum(), (a, b))).result()
    assert all(map(torch.equal, found, expected))
    assert tally.taken == 3


def test_other_types_autocast_and_tf32_are_left(whole, device):
    a = whole(4, 4)
    with wbt.accelerate() as tally:
        a.double() @ a.double()
        with torch.autocast(device, torch.bfloat16):
            assert (a @ a).dtype == torch.bfloat16
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            a @ a
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False
    assert (tally.taken, tally.left) == (0, 3)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda a: torch.mm(a[0], a[0]),
        lambda a: torch.mm(a, a.mT),
        lambda a: torch.mm(a[0, 0], a[0].T),
        lambda a: torch.bmm(a[:1], a.mT),
        lambda a: torch.addmm(a, a[0], a[0].T),
        lambda a: torch.mm(a[0], a[0].T.double()),
    ],
)
def test_errors_stay_torchs(wrong, whole):
    with wbt.accelerate() as tally, pytest.raises(RuntimeError):
        wrong(whole(2, 3, 4))
    assert tally.taken == 0


def test_an_empty_out_is_resized(whole):
    a, out = whole(3, 3), whole(0)
    with wbt.accelerate():
        torch.mm(a, a, out=out)
    assert torch.equal(out, a @ a)


def test_switching_off_restores_everything(whole):
    a, before = whole(3, 3), torch._C._dispatch_dump_table("aten::mm")
    tally = wbt.enable()
    with pytest.raises(KeyError), wbt.accelerate():
        raise KeyError
    a @ a  # `enable` outlasts a block
    wbt.disable()
    wbt.disable()
    a @ a
    assert (tally.taken, torch._C._dispatch_dump_table("aten::mm")) == (1, before)


def test_without_a_gpu_nothing_changes(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    before = torch._C._dispatch_dump_table("aten::mm")
    with wbt.accelerate() as tally:
        torch.ones(3, 3) @ torch.ones(3, 3)
        assert torch._C._dispatch_dump_table("aten::mm") == before
    assert (tally.taken, tally.left) == (0, 0)


@pytest.mark.gpu
def test_only_large_products_are_taken_also_when_compiled():
    large, small = torch.randn(4096, 4096, device="cuda"), torch.randn(64, 64, device="cuda")
    with wbt.accelerate() as tally:
        small @ small
        found = torch.compile(lambda x: (x @ x).relu())(large)
    assert (tally.taken, tally.left) == (1, 1)
    torch.testing.assert_close(found.double(), (large.double() @ large.double()).relu(), rtol=0, atol=1e-3)
