"""Machines that the tests seldom run on, with a stand-in for CUDA: two GPUs, shared memory, and a forked child."""

import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import warpbook as wb
from warpbook.ops.quantize.flags import take_shortcut
from warpbook.runtime import devices, install, memory, tensors
from warpbook.runtime.call import Call
from warpbook.runtime.flags import host_flag
from warpbook.runtime.lazy import cp
from warpbook.runtime.shortcuts import Launcher, Shortcuts


class Runtime:
    """As CUDA 12's behaves: choosing a GPU makes a context on it."""

    def __init__(self):
        self.current, self.contexts, self.integrated, self.forked, self.waited_for = 0, set(), False, False, []

    def getDeviceCount(self):
        return 2

    def getDevice(self):
        if self.forked:
            raise type("CUDARuntimeError", (RuntimeError,), {"status": 3})("cudaErrorInitializationError")
        return self.current

    def setDevice(self, gpu):
        self.current = gpu
        self.contexts.add(gpu)

    def getDeviceProperties(self, gpu):
        sizes = dict.fromkeys(["sharedMemPerBlockOptin", "multiProcessorCount", "l2CacheSize", "totalGlobalMem"], 1)
        return {"name": b"NVIDIA GB10", "major": 12, "minor": 1, "integrated": self.integrated, **sizes}

    def memGetInfo(self):
        return 2_000_000, 10**11

    def streamIsCapturing(self, stream):
        return False

    def streamSynchronize(self, stream):
        self.waited_for.append((self.current, stream))


class GpuArray:
    shape, strides, dtype, itemsize, flags = (4,), (4,), np.float32, 4, SimpleNamespace(c_contiguous=True)

    def __init__(self, gpu, start):
        self.data = SimpleNamespace(device_id=gpu, ptr=start)


@pytest.fixture
def cuda(monkeypatch):
    """Each GPU's current stream has the handle 100 more than its number."""
    runtime, pool = Runtime(), SimpleNamespace(total_bytes=lambda: 0, free_bytes=lambda: 0)
    driver = SimpleNamespace(
        cuDevicePrimaryCtxGetState=lambda gpu: (0, 0, gpu in runtime.contexts),
        cuCtxSetCurrent=lambda context: setattr(runtime, "current", 0),
    )
    module = SimpleNamespace(
        runtime=runtime,
        get_current_stream=lambda: SimpleNamespace(ptr=100 + runtime.current),
        get_allocator=lambda: None,
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=GpuArray, __version__=install.OLDEST_CUPY))
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", driver)
    monkeypatch.setitem(vars(cp), "cuda", module)
    monkeypatch.setitem(vars(cp), "get_default_memory_pool", lambda: pool)
    monkeypatch.setattr(install, "outdated", lambda version: None)
    monkeypatch.setattr(install, "mismatch", lambda: None)
    monkeypatch.setattr(devices, "_is_forked", False)
    monkeypatch.setattr("warpbook.runtime.call._cupy_leftovers", SimpleNamespace(tidy=lambda: None))
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.delenv("WARPBOOK_DEVICE", raising=False)
    devices._forget_gpus()
    yield runtime
    devices._forget_gpus()


@pytest.mark.parametrize("in_use", [set(), {0}])
def test_a_call_on_the_second_gpu_makes_no_context_on_the_first(cuda, in_use):
    cuda.contexts |= in_use
    with Call(None, GpuArray(1, 1024)) as call:
        assert call.card.index == cuda.current == 1
    assert (cuda.current, cuda.contexts) == (0, in_use | {1})


@pytest.mark.parametrize("check", [False, True])
def test_a_shortcut_serves_a_gpu_that_is_not_current(cuda, check, monkeypatch):
    launches, shortcuts, operands = [], Shortcuts(), (GpuArray(1, 1024), GpuArray(1, 2048))
    launcher = Launcher(lambda stream, *addresses: launches.append((cuda.current, stream)))
    monkeypatch.setitem(vars(host_flag), "byte", (np.zeros(1, bool), 0))
    shortcuts.learn("options", operands, launcher, operands, operands[-1])
    assert take_shortcut(shortcuts, "options", operands, check) is operands[-1]
    assert launches == [(1, 101)]
    assert cuda.waited_for == launches * check
    assert (cuda.current, cuda.contexts) == (0, {1})
    assert shortcuts.take("options", (GpuArray(0, 1024), GpuArray(0, 2048))) is None


def test_pytorch_is_asked_about_the_gpu_of_the_call(cuda, monkeypatch):
    cached = {0: 0, 1: 10**10}
    asked = SimpleNamespace(
        is_initialized=lambda: True, memory_reserved=lambda gpu=0: cached[gpu], memory_allocated=lambda gpu=0: 0
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=asked))
    cp.cuda.get_allocator = lambda: tensors.allocate
    with devices.OnGpu(1):
        assert memory.scratch_budget(devices.choose_card("cuda:1"), None) == memory.DEFAULT_SCRATCH_BYTES


@pytest.mark.parametrize(("integrated", "budget"), [(False, 1_000_000), (True, 400_000_000)])
def test_a_card_that_shares_the_hosts_memory_may_use_the_page_cache(cuda, integrated, budget, monkeypatch):
    cuda.integrated = integrated
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=800_000_000))
    assert memory.scratch_budget(devices.choose_card("cuda"), None) == budget


@pytest.mark.filterwarnings("error")
def test_a_forked_child_works_on_the_cpu_unless_it_asks_for_the_gpu(cuda, monkeypatch):
    card = devices.choose_card(None)
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    devices._warn_of_unused_gpu.cache_clear()
    cuda.forked = True
    devices._forget_gpus()
    assert wb.lower_bound([1, 2, 3], [2]).tolist() == [1]
    for device, operand in (("cuda", None), (card, None), (None, GpuArray(0, 1024))):
        with pytest.raises(ValueError, match="'spawn'"), Call(device, operand):
            pass
