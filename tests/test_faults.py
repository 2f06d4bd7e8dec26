"""Ctrl-C and running out of memory, after which the library must still work."""

import gc
import signal
import threading
import time

import numpy as np
import pytest

import warpbook as wb
from warpbook.datasets import blobs


def repeated(rows, count):
    """A large table that takes no memory."""
    return np.broadcast_to(rows, (count, *rows.shape))


def long_add(x, device):
    index = wb.IVFPQIndex(64, 16, 8, device=device)
    index.train(x[:300])
    rows = repeated(x[0], 10**7)
    return lambda: index.add(rows, max_memory=1 << 20)


# Each makes a call that runs for well over the two seconds in which Ctrl-C must end it.
LONG_CALLS = {
    "knn": lambda x, device: lambda: wb.knn(x, repeated(x[0], 10**9), 1, device=device),
    "kmeans": lambda x, device: lambda: wb.kmeans(repeated(x[0], 10**8), 500, device=device, max_memory=50 << 20),
    "add": long_add,
    "quantize": lambda x, device: (
        lambda: wb.quantize_rowwise(repeated(x.ravel(), 10**4), 2, device=device, max_memory=1 << 22)
    ),
    "lower_bound": lambda x, device: (
        lambda: wb.binary_search([0.0], repeated(x[0, 0], 2 * 10**9), device=device, max_memory=1 << 20)
    ),
}


@pytest.fixture
def interruptible():
    """Lets Ctrl-C reach the call. A shell starts its background jobs with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # Python drops an exception in the collector's callbacks, and other tests leave some behind
    yield
    gc.enable()
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_ends_a_long_call(name, device, interruptible):
    x = blobs(5000, 64)
    call = LONG_CALLS[name](x, device)
    for _ in range(2 if device == "cuda" else 1):  # the first may end while kernels compile
        (timer := threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])).start()
        start = time.monotonic()
        try:
            with pytest.raises(KeyboardInterrupt):
                call()
        finally:
            timer.cancel()
    assert time.monotonic() - start < 2.5
    assert wb.knn(x[:3], x, 1, device=device)[1].tolist() == [[0], [1], [2]]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, device: wb.knn(x, x, 10**14, device=device),
        lambda x, device: wb.quantize_rowwise(repeated(x[0], 10**14), device=device),
        lambda x, device: wb.lower_bound(x[0], repeated(x[0], 10**14), device=device),
        lambda x, device: wb.gemm(repeated(x[0], 10**7), repeated(x[0], 10**7).T, device=device),
        lambda x, device: wb.IVFPQIndex(8, 2, 2, device=device).reserve(10**14),
    ],
    ids=["knn", "quantize", "lower_bound", "gemm", "reserve"],
)
def test_a_size_beyond_memory_is_refused_with_the_bytes_needed(call, device):
    x = np.eye(8, dtype=np.float32)
    with pytest.raises(MemoryError, match=r"(\d+,){4}\d+ bytes"):
        call(x, device)
    assert wb.gemm(x, x, device=device).tolist() == x.tolist()
