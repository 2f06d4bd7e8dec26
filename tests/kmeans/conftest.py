from types import SimpleNamespace

import numpy as np
import pytest

from warpbook.ops.kmeans import cpu, gpu


def parts_on(device):
    """The device's module, with functions that move arrays there and back."""
    if device == "cpu":
        return SimpleNamespace(**vars(cpu), put=np.ascontiguousarray, get=np.asarray)
    import cupy as cp

    return SimpleNamespace(**vars(gpu), put=lambda array: cp.asarray(np.ascontiguousarray(array)), get=cp.asnumpy)


@pytest.fixture
def on_device(device):
    return parts_on(device)


@pytest.fixture
def on_path(path):
    return parts_on(path)
