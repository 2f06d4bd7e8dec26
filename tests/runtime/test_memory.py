"""A card that is nearly full. It is only made to seem so, since other processes may be using it."""

import pytest

import warpbook as wb
from warpbook.runtime import memory
from warpbook.runtime.call import Call

torch = pytest.importorskip("torch")


@pytest.mark.large
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_search_finds_room_in_what_torch_has_cached(library, monkeypatch):
    import cupy as cp

    pool, x = cp.get_default_memory_pool(), torch.randn(500_000, 128, device="cuda")
    x = x if library == "torch" else cp.from_dlpack(x)
    pool.free_all_blocks()
    torch.cuda.empty_cache()
    torch.empty(2_100_000_000, dtype=torch.uint8, device="cuda")
    size = torch.cuda.memory_reserved() + pool.total_bytes() + (16 << 20)

    def free_bytes():
        return size - torch.cuda.memory_reserved() - pool.used_bytes()

    monkeypatch.setattr(memory, "free_gpu_bytes", free_bytes)
    with Call(None, x) as call:
        assert memory.scratch_budget(call.card, None) == memory.DEFAULT_SCRATCH_BYTES
    assert wb.knn(x[:2000], x, 10)[1][:, 0].tolist() == list(range(2000))
    assert free_bytes() >= pool.free_bytes()
