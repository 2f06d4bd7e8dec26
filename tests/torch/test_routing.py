"""`accelerate`. Without a GPU the same stand-ins take the place of PyTorch's CPU kernels."""

import subprocess
import sys
import threading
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
    monkeypatch.setattr(routing, "_pays", lambda a, _, b, __, gpu, rank, dtype: routing._is_well_formed(a, b, rank))
    torch.manual_seed(0)
    yield lambda *shape: torch.randint(-9, 9, shape).float().to(device)
    monkeypatch.setattr(routing, "_is_only_thread", lambda: True)  # the test runner has threads, which do not multiply
    wbt.disable()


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


def test_forward_gradients_pass(whole):
    a, change = whole(3, 3), whole(3, 3)
    with wbt.accelerate() as tally, torch.autograd.forward_ad.dual_level():
        found = torch.autograd.forward_ad.unpack_dual(torch.autograd.forward_ad.make_dual(a, change) @ a)
        assert tally.taken and not tally.left and torch.equal(found.tangent, change @ a)


SWITCHING = """
import threading, torch, warpbook.torch as wbt
from concurrent.futures import ThreadPoolExecutor
from warpbook.torch import routing

routing.DISPATCH_KEY, routing._has_gpu = "{device}".upper(), lambda: True
a, before = torch.ones(8, 8, device="{device}"), torch._C._dispatch_dump_table("aten::mm")

def multiply():
    a @ a
    started.wait()
    while not done.is_set():
        assert (a @ a).sum() == 512

def switch():
    started.wait()
    for _ in range(20):
        with wbt.accelerate():
            assert (a @ a).sum() == 512

for _ in range(20):  # each time, the stand-ins go in while products are running
    started, done = threading.Barrier(4, timeout=60), threading.Event()
    with ThreadPoolExecutor(4) as threads:
        products = [threads.submit(multiply) for _ in range(2)]
        errors = [future.exception() for future in [threads.submit(switch) for _ in range(2)]]
        done.set()
    assert errors + [future.exception() for future in products] == [None] * 4
    wbt.disable()
    assert torch._C._dispatch_dump_table("aten::mm") == before
"""


def test_switching_while_other_threads_multiply(device):
    ran = subprocess.run([sys.executable, "-c", SWITCHING.format(device=device)], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_beside_other_threads_nothing_is_taken_once_it_is_off(whole):
    a, done = whole(3, 3), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(done.wait)
        with wbt.accelerate() as first:
            a @ a
        a @ a
        with wbt.accelerate() as second:
            a @ a
        done.set()
    assert first == second == routing.Tally(taken=1, left=0)


@pytest.mark.parametrize("place", ["around", "decorator", "block"])
def test_the_compiler_traces_no_product_of_ours(place, whole):
    def with_graph_break(x):
        for _ in range(3):
            x = (x @ x).sign()
            torch._dynamo.graph_break()
        return x

    def in_a_block(x):
        with wbt.accelerate():
            return with_graph_break(x)

    a = whole(4, 4)
    expected = with_graph_break(a)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(with_graph_break, backend="eager")
    if place == "block":
        found = torch.compile(in_a_block, backend="eager")(a)
    elif place == "decorator":
        found = torch.compile(lambda x: wbt.accelerate()(with_graph_break)(x), backend="eager")(a)
    else:
        with wbt.accelerate():
            found = compiled(a)
        assert torch._dynamo.utils.counters["frames"]["total"] == 1
    assert torch.equal(found, expected) and routing._switch.tally.taken == 3 and not routing._switch.on


def test_switching_off_restores_everything(whole, monkeypatch):
    monkeypatch.setattr(routing, "_is_only_thread", lambda: True)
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


@pytest.mark.parametrize("name", PRODUCTS)
def test_conjugate_views_are_taken(name, whole):
    a, b, c = (torch.complex(whole(*shape), whole(*shape)) for shape in ((2, 7, 5), (2, 7, 3), (2, 5, 3)))
    expected = PRODUCTS[name](a.mH, b.conj(), c.clone())
    with wbt.accelerate() as tally:
        torch.testing.assert_close(PRODUCTS[name](a.mH, b.conj(), c), expected, rtol=0, atol=0, equal_nan=True)
    assert tally.taken == 1


def test_a_product_without_room_for_scratch_stays_with_pytorch(whole, monkeypatch):
    def no_room(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr(routing, "gemm", no_room)
    a = whole(4, 4)
    expected = a @ a
    with wbt.accelerate() as tally:
        assert torch.equal(a @ a, expected)
    assert (tally.taken, tally.left) == (0, 1)
