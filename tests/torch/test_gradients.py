"""No call drops a gradient in silence, and no trace keeps an example's answer."""

import io

import numpy as np
import pytest

import warpbook as wb

torch = pytest.importorskip("torch")
wbt = pytest.importorskip("warpbook.torch")
forward_ad, assert_close = torch.autograd.forward_ad, torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")


@pytest.fixture
def normal(device):
    torch.manual_seed(0)
    return lambda *shape, **options: torch.randn(shape, device=device, **options)


def test_gemm_trains_a_layer(normal, device):
    x, layer = normal(3, 4), torch.nn.Linear(4, 5, device=device)
    with torch.no_grad():
        expected = wb.gemm(x, layer.weight.T)
    for _ in range(2):  # the second call could take the fast path
        found = wb.gemm(x, layer.weight.T)
        assert torch.equal(found, expected)
        found.sum().backward()
    assert_close(layer.weight.grad, 2 * x.sum(0).expand(5, 4))


@pytest.mark.parametrize(
    "shapes",
    [((2, 3, 4), (4, 5), (3, 1)), ((4,), (2, 4, 5), (2, 5)), ((2, 3, 4), (4,), (3,)), ((4,), (4,), ())],
    ids=str,
)
def test_gemms_gradients_match_finite_differences(shapes, normal):
    a, b, bias = inputs = [normal(*shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def product(a, b, bias):
        return wb.gemm(a, b, bias=bias, alpha=-2)

    assert_close(product(*inputs), -2 * a @ b + bias)
    assert torch.autograd.gradcheck(product, inputs, fast_mode=True, check_forward_ad=True)


def test_gemm_takes_other_arrays_beside_a_tensor_that_needs_a_gradient(normal):
    a = normal(2, 3, requires_grad=True)
    wb.gemm(a, np.ones((3, 2), "float32"), bias=[1, 2]).sum().backward()
    assert a.grad.unique().tolist() == [2]


def bags(x, **options):
    table, ids = wb.quantize_rowwise(x.detach()), x.detach().argsort()
    return wb.embedding_bag(table, 8, ids, weights=x, **options)


def tables(x, **options):
    ids, offsets = x.detach().argsort().flatten(), torch.arange(0, 17, 4, device=x.device)
    return wb.EmbeddingTables([(wb.quantize_rowwise(x.detach()), 8)])(ids, offsets, x.flatten(), **options)


def flat_index():
    index = wb.FlatIndex(4)
    index.add(np.eye(4, dtype="float32"))
    return index


IN_PLACE = {
    "gemm": lambda x, out: wb.gemm(x, x, out, beta=1),
    "GemmPlan": lambda x, out: wb.GemmPlan(wb.Geometry(4, 4, 4))(x.flatten(), x.flatten(), out.flatten()),
    "knn": lambda x, out: wb.knn(x, x, 4, out=(out, torch.empty_like(out, dtype=torch.int64))),
    "embedding_bag": lambda x, out: bags(x, out=out),
    "EmbeddingTables": lambda x, out: tables(x, out=out),
}


@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize("followed", [0, 1], ids=["input", "output"])
def test_writing_in_place_is_refused(name, followed, normal):
    x, out = arguments = normal(4, 4), normal(4, 4)
    arguments[followed].requires_grad_()
    with torch.no_grad():
        IN_PLACE[name](x, out)
        out.zero_()
    with pytest.raises(ValueError, match="is written in place"):
        IN_PLACE[name](x, out)
    assert not out.any()


WITHOUT_GRADIENT = {
    "knn": lambda x: wb.knn(x, x, 2)[0],
    "knn's database": lambda x: wb.knn(x.detach(), x, 2)[0],
    "knn_graph": lambda x: wb.knn_graph(x, 2)[0],
    "range_search": lambda x: wb.range_search(x, x, 100)[1],
    "rerank": lambda x: wb.rerank(x, x, x.detach().argsort(), 2)[0],
    "an index": lambda x: flat_index().search(x, 2)[0],
    "embedding_bag": bags,
    "EmbeddingTables": tables,
}


@pytest.mark.parametrize("name", WITHOUT_GRADIENT)
def test_a_gradient_that_we_lack_is_an_error_once_it_is_asked_for(name, normal):
    call, x = WITHOUT_GRADIENT[name], normal(4, 4, requires_grad=True)
    expected = call(x.detach())
    for _ in range(2):
        found = call(x)
        assert torch.equal(found, expected)
        with pytest.raises(NotImplementedError, match="has no gradient"):
            (found.mul_(2).sum() + x.sum()).backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has no gradient"):
        call(forward_ad.make_dual(x.detach(), normal(4, 4)))


def test_ids_codes_and_centres_are_constants(normal):
    x = normal(4, 4, requires_grad=True)
    assert not any(y.requires_grad for y in (wb.knn(x, x, 2)[1], wb.quantize_rowwise(x), *wb.kmeans(x, 2)))


@pytest.mark.parametrize("offsets", [None, [0, 0, 2, 6]], ids=str)
@pytest.mark.parametrize("last", [False, True])
def test_the_modules_weights_get_their_gradient(offsets, last, normal, device):
    options = {"mode": "sum", "padding_idx": 2, "include_last_offset": last and offsets is not None}
    trained = torch.nn.EmbeddingBag(9, 5, **options, device=device)
    bag = wbt.QuantizedEmbeddingBag.from_float(trained)
    trained.weight.data = wb.dequantize_rowwise(bag.packed, 4, columns=5)
    ids = torch.tensor([3, 2, 8, 0, 3, 1], device=device).view(-1 if offsets else (2, 3))
    offsets, weights = offsets and torch.tensor(offsets, device=device), normal(*ids.shape, requires_grad=True)
    assert_close(*(torch.autograd.grad(x(ids, offsets, weights).sin().sum(), weights) for x in (bag, trained)))


def test_a_trace_follows_its_inputs_also_once_saved(normal, device):
    bag = wbt.QuantizedEmbeddingBag.from_float(torch.nn.EmbeddingBag(9, 4, device=device))
    ids, offsets = torch.tensor([3, 2, 8, 0, 3, 1], device=device), torch.tensor([0, 1, 4], device=device)
    for call, example, other in (
        (bag, (ids[:3], offsets[:2]), (ids.flip(0), offsets)),
        (lambda a, b: wb.gemm(a, b, alpha=2), (normal(3, 4), normal(4)), (normal(5, 4), normal(4))),
        (lambda a, b: wbt.linear(a, b), (normal(3, 4), normal(2, 4)), (normal(5, 4), normal(2, 4))),
    ):
        call(*example)
        torch.jit.save(torch.jit.trace(call, example), file := io.BytesIO())
        assert torch.equal(torch.jit.load(io.BytesIO(file.getvalue()))(*other), call(*other))


UNTRACEABLE = WITHOUT_GRADIENT | {
    "quantize_rowwise": wb.quantize_rowwise,
    "kmeans": lambda x: wb.kmeans(x, 2),
    "lower_bound": lambda x: wb.lower_bound(x[0].sort().values, x[1, 1]),
    "gemm in place": lambda x: wb.gemm(x, x, torch.empty_like(x)),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_a_call_that_a_trace_would_freeze_is_refused(name, normal):
    UNTRACEABLE[name](x := normal(4, 4))
    with pytest.raises(TypeError, match="is being traced"):
        torch.jit.trace(UNTRACEABLE[name], x)
