import pytest


@pytest.fixture(autouse=True)
def on_each_device(device, monkeypatch):
    """Faiss's calls have no `device=`."""
    monkeypatch.setenv("WARPBOOK_DEVICE", device)


@pytest.fixture
def real():
    return pytest.importorskip("faiss", minversion="1.16")
