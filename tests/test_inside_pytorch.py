"""Programs that mix our calls with PyTorch's own streams, memory, graphs and gradients."""

from functools import partial

import numpy as np
import pytest

import warpbook as wb

torch = pytest.importorskip("torch")


def normal(*shape, seed=0, device="cuda"):
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)


def stall():
    """Keeps PyTorch's current stream busy for about 50 ms."""
    torch.cuda._sleep(10**8)


@pytest.fixture
def pool():
    import cupy as cp

    cp.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()
    return cp.get_default_memory_pool()


WRITERS = {
    "gemm": lambda x, out: wb.gemm(x, x, out),
    "knn": lambda x, out: wb.knn(x, x, 4, out=(out, torch.empty_like(out, dtype=torch.int64))),
    "dequantize": lambda x, out: wb.dequantize_rowwise(wb.quantize_rowwise(x), 8, check=False, out=out),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_gradient_that_needs_an_overwritten_tensor_is_refused(name, device):
    x, out, w = normal(4, 4, device=device), normal(4, 4, device=device), normal(4, 4, device=device).requires_grad_()
    for _ in range(2):  # the second call may take the fast path
        loss = (w * out).sum()
        WRITERS[name](x, out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.gpu
def test_results_and_scratch_come_from_torch(pool):
    x, held = normal(4096, 512), pool.total_bytes()
    before = torch.cuda.memory_allocated()
    results = [wb.gemm(x, x.T), *wb.knn(x, x, 10), wb.quantize_rowwise(x), *wb.kmeans(x, 8)]
    assert pool.total_bytes() == held
    assert torch.cuda.memory_allocated() - before >= sum(result.nbytes for result in results)
    del results
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
@pytest.mark.parametrize("call", [lambda x: wb.gemm(x, x), lambda x: wb.knn(x, x, 512)[0]], ids=["gemm", "knn"])
def test_record_stream_keeps_a_result_alive(call):
    x, other, side = normal(512, 512), normal(512, 512, seed=1), torch.cuda.Stream()
    expected = call(x).clone()
    result = call(x)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        stall()
        late = result.clone()
    result.record_stream(side)
    del result
    for _ in range(4):
        call(other)
    torch.cuda.synchronize()
    assert torch.equal(late, expected)


def sorted_keys(count):
    return normal(count, seed=3).sort().values


def bags(x):
    ids = (x[:, :7].abs() * 100).long().clamp(max=len(x) - 1)
    return wb.embedding_bag(wb.quantize_rowwise(x, check=False), 8, ids, check=False)


CAPTURED = {
    "gemm": lambda: lambda x: wb.gemm(x, x, route="native").relu(),
    "gemm through cuBLAS": lambda: lambda x: wb.gemm(x, x, route="cublas"),
    "batched gemm": lambda: lambda x: wb.gemm(x.view(16, 256, 256), x.view(16, 256, 256).mT, bias=x[0, :256]),
    "quantizers": lambda: lambda x: wb.dequantize_rowwise(wb.quantize_rowwise(x, check=False), 8, check=False),
    "bags": lambda: bags,
    "lower_bound": lambda: partial(wb.lower_bound, sorted_keys(1 << 22)),
    "SortedIndex": lambda: wb.SortedIndex(sorted_keys(1 << 20)).upper_bound,
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CAPTURED)
def test_a_graph_replays_a_call_and_overwrites_nothing_else(name):
    call, x, graph = CAPTURED[name](), normal(1024, 1024), torch.cuda.CUDAGraph()
    call(x)
    with torch.cuda.graph(graph):
        captured = call(x)
    later = [call(normal(1024, 1024, seed=seed)) for seed in (1, 2, 3)]
    copies = [result.clone() for result in later]
    x.copy_(normal(1024, 1024, seed=4))
    graph.replay()
    assert torch.equal(captured, call(x))
    assert all(map(torch.equal, later, copies))


@pytest.mark.gpu
def test_a_tensor_beyond_memory_is_both_kinds_of_error():
    column = torch.ones(1, 1, device="cuda").expand(10**6, 1)
    with pytest.raises(MemoryError, match="4,000,000,000,000 bytes") as raised:
        wb.gemm(column, column.T)
    assert isinstance(raised.value, torch.cuda.OutOfMemoryError)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("changing", ["stream", "size"])
def test_memory_does_not_grow_from_call_to_call(library, changing, pool):
    import cupy as cp

    x = normal(600_000, 128)
    torch.cuda.synchronize()
    x, held = (x, torch.cuda.memory_reserved) if library == "torch" else (cp.from_dlpack(x), pool.total_bytes)
    streams = [torch.cuda.stream(torch.cuda.Stream()) if library == "torch" else cp.cuda.Stream() for _ in range(30)]
    before, most = held(), 0
    for number in range(30):
        with streams[number if changing == "stream" else 0]:
            wb.knn(x[:1000], x[: 300_000 + 10_000 * number] if changing == "size" else x, 10)
        most = max(most, held() - before)
    assert most < 10**9  # kept for each call, it would be several times that


@pytest.mark.gpu
def test_a_product_on_a_fresh_stream_does_not_wait():
    x = normal(1024, 1024)
    wb.gemm(x, x)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(2 * 10**9)
        wb.gemm(x, x)
        assert not stream.query()
    stream.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("first", ["torch", "cupy"])
def test_mixed_inputs_order_both_streams(first):
    import cupy as cp

    x = normal(64, 64).round()
    ones, out = cp.ones((64, 64), "float32"), torch.zeros_like(x)
    late, expected = torch.zeros_like(x), x.sum(1, keepdim=True).expand(64, 64)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cp.cuda.Stream(non_blocking=True):
        stall()
        late += x
        if first == "torch":
            result = wb.gemm(late, ones)
        else:
            result = torch.as_tensor(wb.gemm(ones, late.T).T.get(), device="cuda")
        assert torch.equal(result, expected)

        stall()
        out.fill_(7)  # the only tensor of the next call is its output
        wb.gemm(ones, ones, out)
        assert out.unique().tolist() == [64]


@pytest.mark.gpu
def test_a_stream_set_by_use_stays_current():
    import cupy as cp

    (own := cp.cuda.Stream(non_blocking=True)).use()
    try:
        wb.knn(normal(4, 4), normal(4, 4), 1)
        assert cp.cuda.get_current_stream().ptr == own.ptr
    finally:
        cp.cuda.Stream.null.use()


@pytest.mark.gpu
def test_a_result_can_be_changed_in_place_inside_a_model():
    w = normal(8, 8).requires_grad_()
    distances, _ = wb.knn(normal(8, 8), normal(8, 8), 8)
    expected = distances.clone()
    distances.mul_(w).sum().backward()
    np.testing.assert_array_equal(w.grad.cpu(), expected.cpu())
