import numpy as np
import pytest

from warpbook.runtime import devices, install
from warpbook.runtime.arrays import as_array, as_output
from warpbook.runtime.call import Call
from warpbook.runtime.checks import whole_number
from warpbook.runtime.memory import refuse_capture, scratch_budget


def double(x, *, device=None, out=None):
    with Call(device, x, out) as call:
        values = call.place(as_array(x, "x"))
        result = call.output(out, values.shape, values.dtype)
        result[...] = values * 2
        return call.result(result, out)


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "CUDA", "", 0])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(ValueError, match="must be 'cpu', 'cuda' or 'cuda:N'"):
        devices.choose_card(name)


def test_the_environment_chooses_when_the_call_does_not(monkeypatch):
    monkeypatch.setenv("WARPBOOK_DEVICE", "tpu")
    assert devices.choose_card("cpu") is None
    with pytest.raises(ValueError, match="WARPBOOK_DEVICE is 'tpu'"):
        devices.choose_card(None)


def test_a_gpu_without_cupy_is_an_error_if_asked_for_and_else_one_warning(monkeypatch):
    monkeypatch.delenv("WARPBOOK_DEVICE", raising=False)
    monkeypatch.setattr(devices, "gpu_problem", lambda: f"CuPy cannot be imported: {install.hint()}")
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    devices._warn_of_unused_gpu.cache_clear()
    with pytest.raises(ValueError, match=r"extra `cu1[23]`") as refused:
        devices.choose_card("cuda")
    assert install.hint() in str(refused.value)
    with pytest.warns(UserWarning, match="runs on the CPU") as warned:
        assert [devices.choose_card(None), devices.choose_card(None)] == [None, None]
    assert len(warned) == 1


@pytest.mark.gpu
def test_a_card_can_be_held_to_an_older_generation(monkeypatch):
    monkeypatch.setenv("WARPBOOK_ARCH", "75")
    assert (devices.choose_card("cuda").arch, devices.choose_card("cuda:0").max_shared) == (75, 65536)
    with pytest.raises(ValueError, match="cuda:99"):
        devices.choose_card("cuda:99")


@pytest.mark.parametrize(("value", "error"), [([[1], [2, 3]], ValueError), ("12", TypeError), (None, TypeError)])
def test_what_is_not_an_array_is_refused_by_name(value, error):
    with pytest.raises(error, match="queries"):
        as_array(value, "queries")


def test_an_output_must_be_writable():
    with pytest.raises(ValueError, match="read-only"):
        as_output(np.broadcast_to(1.0, 3), "out")
    with pytest.raises(ValueError, match="broadcast"):
        as_output(np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,)), "out")
    with pytest.raises(TypeError, match="list"):
        as_output([0.0], "out")


def test_whole_numbers():
    assert [whole_number(value, "k") for value in (3, np.int8(3), 1e9)] == [3, 3, 10**9]
    for value in (2.5, "3", True, None):
        with pytest.raises(TypeError, match="k is"):
            whole_number(value, "k")


def test_a_result_beyond_memory_is_refused_with_its_size(device):
    with Call(device) as call, pytest.raises(MemoryError, match="8,000,000,000,000,000 bytes"):
        call.output(None, (10**15,), np.int64)


def test_a_strided_out_is_filled_and_returned(device):
    buffer = np.zeros(6)
    assert double([1.0, 2.0, 3.0], device=device, out=buffer[::2]).base is buffer
    assert buffer.tolist() == [2, 0, 4, 0, 6, 0]


@pytest.mark.parametrize("home", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tensor_comes_back_as_a_tensor_where_it_was(device, home):
    torch = pytest.importorskip("torch")
    x = torch.nn.Parameter(torch.arange(12.0, device=home).reshape(3, 4))[1:].T
    out = torch.zeros(4, 2, device=home)
    assert torch.equal(double(x, device=device), 2 * x)
    assert torch.equal(double(x.bfloat16(), device=device), 2 * x)
    assert double(x[:0], device=device).shape == (0, 2)
    assert double(x.detach(), device=device, out=out) is out
    assert torch.equal(out, 2 * x)


@pytest.mark.gpu
def test_work_on_a_tensor_goes_on_torchs_stream():
    import cupy as cp

    torch = pytest.importorskip("torch")
    with torch.cuda.stream(stream := torch.cuda.Stream()), Call(None, torch.ones(1, device="cuda")):
        assert cp.cuda.get_current_stream().ptr == stream.cuda_stream
    with cp.cuda.Stream() as own:
        with Call(None, torch.ones(1, device="cuda")):
            assert cp.cuda.get_current_stream().ptr == 0
        assert cp.cuda.get_current_stream().ptr == own.ptr


@pytest.mark.gpu
def test_values_that_straddle_their_alignment_are_read():
    import cupy as cp

    raw = cp.asarray(np.frombuffer(b"\0" + np.float32([1, 2, 3]).tobytes(), np.uint8))
    assert double(raw[1:].view(np.float32)).tolist() == [2, 4, 6]


@pytest.mark.gpu
def test_scratch_is_bounded_and_refuses_capture():
    import cupy as cp

    assert 0 < scratch_budget(devices.choose_card("cuda"), None) <= 10**9
    with cp.cuda.Stream(non_blocking=True) as stream:
        refuse_capture("knn")
        stream.begin_capture()
        with pytest.raises(ValueError, match="CUDA graph"):
            refuse_capture("knn")
        stream.end_capture()
