"""`matmul` and `linear`, against PyTorch's own."""

import pytest

torch = pytest.importorskip("torch")
wbt = pytest.importorskip("warpbook.torch")
F, assert_close = torch.nn.functional, torch.testing.assert_close

SHAPES = [
    ((3, 4), (4, 5)),
    ((4,), (4, 5)),
    ((3, 4), (4,)),
    ((4,), (4,)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((4,), (2, 4, 5)),
    ((2, 1, 3, 4), (3, 4, 2)),
    ((0, 4), (4, 2)),
    ((2, 3, 0), (0, 2)),
]
LAYERS = [((3, 4), (5, 4), (5,)), ((2, 3, 4), (5, 4)), ((4,), (5, 4), (5,)), ((2, 1, 3, 4), (1, 4), (1,))]
CASES = [*(("matmul", shapes) for shapes in SHAPES), *(("linear", shapes) for shapes in LAYERS)]
THEIRS = {"matmul": torch.matmul, "linear": F.linear}
every_case = pytest.mark.parametrize(("name", "shapes"), CASES, ids=str)


def tensors(shapes, device, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype).to(device).requires_grad_() for shape in shapes]


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_and_gradients_are_torchs(name, shapes, dtype, device):
    inputs = tensors(shapes, device, dtype)
    ours, theirs = getattr(wbt, name)(*inputs), THEIRS[name](*inputs)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours.sin().sum(), inputs), torch.autograd.grad(theirs.sin().sum(), inputs))


@every_case
def test_first_second_and_forward_gradients_match_finite_differences(name, shapes, device):
    function, inputs = getattr(wbt, name), tensors(shapes, device)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@every_case
@pytest.mark.parametrize("mapped", [(0,), (1,), (-1,), (0, 1, -1)], ids=str)
def test_vmap_over_any_inputs_also_of_gradients(name, shapes, mapped, device):
    chosen = {place % len(shapes) for place in mapped}
    inputs = tensors([(*shape, 3) if place in chosen else shape for place, shape in enumerate(shapes)], device)
    axes = tuple(-1 if place in chosen else None for place in range(len(shapes)))

    def per_sample(function):
        gradient = torch.func.grad(lambda *x: function(*x).sin().sum(), tuple(range(len(shapes))))
        return torch.vmap(function, axes)(*inputs), torch.vmap(gradient, axes)(*inputs)

    assert_close(per_sample(getattr(wbt, name)), per_sample(THEIRS[name]))


@pytest.mark.parametrize("shapes", [((3, 4), (4, 5)), ((2, 3, 4), (4, 5), (5,)), ((2, 1, 3, 4), (3, 4, 2))], ids=str)
def test_opcheck(shapes, device):
    assert set(torch.library.opcheck(torch.ops.warpbook.matmul.default, tensors(shapes, device)).values()) == {
        "SUCCESS"
    }


class Attention(torch.nn.Module):
    def __init__(self, matmul, linear):
        super().__init__()
        torch.manual_seed(0)
        self.matmul, self.linear, self.layer = matmul, linear, torch.nn.Linear(8, 8)

    def forward(self, x):
        y = self.linear(x, self.layer.weight, self.layer.bias)
        return self.matmul(self.matmul(y, x.mT).softmax(-1), x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_model_compiles_whole(dynamic, device):
    ours, theirs = Attention(wbt.matmul, wbt.linear).to(device), Attention(torch.matmul, F.linear).to(device)
    torch.compiler.reset()
    compiled = torch.compile(
        ours, fullgraph=True, dynamic=dynamic, backend="inductor" if device == "cuda" else "aot_eager"
    )
    (x,) = tensors([(2, 5, 8)], device, torch.float32)
    assert_close(compiled(x), theirs(x))
    gradients = [torch.autograd.grad(model(x).sum(), [x, *model.parameters()]) for model in (compiled, theirs)]
    assert_close(*gradients)


def test_a_model_exports_with_any_batch_size(device):
    ours, theirs = Attention(wbt.matmul, wbt.linear).to(device), Attention(torch.matmul, F.linear).to(device)
    x, larger = tensors([(2, 5, 8), (7, 5, 8)], device, torch.float32)
    program = torch.export.export(ours, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert [node.target for node in program.graph.nodes].count(torch.ops.warpbook.matmul.default) == 3
    assert_close(program.module()(larger), theirs(larger))


def test_other_types_and_autocast_are_torchs(device):
    a, b = tensors([(3, 4), (4, 5)], device, torch.float32)
    assert torch.equal(wbt.matmul(a.bfloat16(), b.bfloat16()), a.bfloat16() @ b.bfloat16())
    with torch.autocast(device, torch.bfloat16):
        assert_close(wbt.linear(a, b.T), F.linear(a, b.T))
    with pytest.raises(RuntimeError, match=r"dtype|type"):
        wbt.matmul(a, b.double())
    with pytest.raises(ValueError, match=r"\(3, 4\)"):
        wbt.matmul(a, a)
