"""QuantizedEmbeddingBag and QuantizedEmbedding stand in for PyTorch's modules."""

import copy
import io
import pickle

import pytest

import warpbook as wb

torch = pytest.importorskip("torch")
from warpbook.torch import QuantizedEmbedding, QuantizedEmbeddingBag  # noqa: E402


@pytest.fixture
def place(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    torch.manual_seed(0)
    return device


def some_bags(place):
    return torch.tensor([3, 49, 7, 0, 49, 49, 12], device=place), torch.tensor([0, 3, 3, 4, 6, 7], device=place)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": -1}, {"include_last_offset": True}], ids=str)
def test_it_pools_as_the_float_module_does(mode, options, place):
    trained = torch.nn.EmbeddingBag(50, 13, mode=mode, **options, device=place)
    bag = QuantizedEmbeddingBag.from_float(trained, bits=4, clip="best")
    trained.weight.data = wb.dequantize_rowwise(wb.quantize_rowwise(trained.weight, 4, clip="best"), 4, columns=13)
    ids, offsets = some_bags(place)
    weights = torch.rand(7, device=place, requires_grad=True) if mode == "sum" else None
    for arguments in ((ids, offsets, weights), (ids.int(), offsets.int())):
        torch.testing.assert_close(bag(*arguments), trained(*arguments))
    trained.include_last_offset = False  # means nothing for rows of ids, but makes PyTorch 2.9 drop the last
    torch.testing.assert_close(bag(ids[:6].view(2, 3)), trained(ids[:6].view(2, 3)))


def test_max_norm_is_applied_without_changing_the_module(place):
    trained = torch.nn.EmbeddingBag(50, 16, max_norm=4.0, device=place)
    before = trained.weight.clone()
    bag = QuantizedEmbeddingBag.from_float(trained, bits=8)
    assert torch.equal(trained.weight, before)
    torch.testing.assert_close(bag(*some_bags(place)), trained(*some_bags(place)), atol=0.02, rtol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_results_have_the_type_of_the_model(dtype, place):
    dtype, trained = getattr(torch, dtype), torch.nn.EmbeddingBag(50, 16)
    bag = QuantizedEmbeddingBag.from_float(trained).to(place)
    expected = bag(*some_bags(place)).to(dtype)
    torch.testing.assert_close(bag.to(dtype)(*some_bags(place)), expected, atol=0, rtol=0)
    assert QuantizedEmbeddingBag.from_float(trained.to(place, dtype))(*some_bags(place)).dtype == dtype


def test_the_table_is_kept_in_the_state_dict(place):
    bag = QuantizedEmbeddingBag.from_float(torch.nn.EmbeddingBag(50, 16, device=place), bits=2)
    torch.save(bag.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh = QuantizedEmbeddingBag(50, 16, bits=2, device=place)
    assert list(state) == ["packed"] and not fresh(*some_bags(place)).any()
    fresh.load_state_dict(state)
    for other in (fresh, copy.deepcopy(bag)):
        assert torch.equal(other(*some_bags(place)), bag(*some_bags(place)))
    with pytest.raises(RuntimeError, match="size mismatch"):
        QuantizedEmbeddingBag(50, 16, bits=4).load_state_dict(state)


def test_it_is_whole_under_compile_and_export(place):
    bag = QuantizedEmbeddingBag.from_float(torch.nn.EmbeddingBag(50, 16, include_last_offset=True, device=place))
    inputs = some_bags(place)
    for whole in (torch.compile(bag, fullgraph=True, backend="aot_eager"), torch.export.export(bag, inputs).module()):
        assert torch.equal(whole(*inputs), bag(*inputs))
    arguments = (bag.packed, 4, *inputs, None, "sum", None, True, "float16", 16, torch.float16)
    torch.library.opcheck(torch.ops.warpbook.embedding_bag, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_ragged_bags_replay_in_a_graph(place):
    bag = QuantizedEmbeddingBag.from_float(torch.nn.EmbeddingBag(50, 16, device=place))
    ids, offsets = torch.randint(50, (9000,), device=place), torch.tensor([0, 5, 8000], device=place)
    bag(ids, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        pooled = bag(ids, offsets)
    for second in (7000, 1):
        ids.random_(50)
        offsets[1] = second
        graph.replay()
        assert torch.equal(pooled, bag(ids, offsets))


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_an_embedding_gives_the_decoded_rows(bits, shape, place):
    trained = torch.nn.Embedding.from_pretrained(torch.randn(6, 13, device=place), padding_idx=2)
    table = QuantizedEmbedding.from_float(trained, bits)
    trained.weight.data = wb.dequantize_rowwise(wb.quantize_rowwise(trained.weight, bits), bits, columns=13)
    ids = torch.randint(6, shape, device=place)
    for given in (ids, ids.int(), ids.transpose(0, -1), torch.full_like(ids, 2)):
        torch.testing.assert_close(table(given), trained(given))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_an_embedding_is_stored_compiled_and_traced(place):
    table = QuantizedEmbedding.from_float(torch.nn.Embedding(50, 16, padding_idx=0, device=place))
    example, ids = torch.randint(50, (2, 3), device=place), torch.randint(50, (4, 5), device=place)
    assert not table(example * 0).any()
    loaded = QuantizedEmbedding(50, 16, device=place)
    loaded.load_state_dict(table.state_dict())
    exported = torch.export.export(table, (ids * 0,)).module()
    compiled = torch.compile(table, fullgraph=True, backend="aot_eager")
    for other in (loaded, pickle.loads(pickle.dumps(table)), exported, compiled, torch.jit.trace(table, example)):
        assert torch.equal(other(ids), table(ids))


def test_bad_arguments():
    class Scaled(torch.nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    with pytest.raises(TypeError, match="own forward would be lost"):
        QuantizedEmbedding.from_float(Scaled(2, 2))
    with pytest.raises(IndexError, match="is 5; packed has 5 rows"):
        QuantizedEmbedding(5, 4)(torch.tensor([0, 5]))
    with pytest.raises(TypeError, match="module is a Linear"):
        QuantizedEmbeddingBag.from_float(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="padding_idx is 5"):
        QuantizedEmbeddingBag(5, 4, padding_idx=5)
    with pytest.raises(IndexError, match=r"ids\[0, 1\] is 5"):
        QuantizedEmbeddingBag(5, 4)(torch.tensor([[0, 5]]))
