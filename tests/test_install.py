"""Old or mismatched GPU packages are named, with the command that mends them."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

from warpbook.runtime import install

ROOT = Path(__file__).parents[1]


@pytest.fixture
def installed(monkeypatch, tmp_path):
    def pretend(versions, torch_cuda=None):
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch/__init__.py").write_text("raise SystemExit('imported')")
        (tmp_path / "torch/version.py").write_text(f"debug = False\ncuda: Optional[str] = {torch_cuda!r}\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "torch", raising=False)
        monkeypatch.setattr(install, "_version", versions.get)

    return pretend


def test_colab_is_told_to_upgrade_the_cupy_that_it_has(installed):
    installed({"cupy-cuda12x": "14.0.1", "cuda-core": "0.3.2", "torch": "2.10.0+cu128"}, "12.8")
    problem = install.outdated("14.0.1")
    assert "CuPy is 14.0.1" in problem and "cuda-core is 0.3.2" in problem
    assert '`pip install "cupy-cuda12x[ctk]>=14.2" "cuda-core[cu12]>=1.2" "torch==2.10.0+cu128"`' in problem
    assert install.mismatch() is None


@pytest.mark.parametrize(
    ("cupy", "core", "fine"),
    [("14.2.0", "1.2.0", True), ("15.0.0a1", "1.10.0", True), ("13.6.0", "1.2.0", False), ("14.2.0", None, False)],
)
def test_versions_compare_as_numbers(installed, cupy, core, fine):
    installed({"cuda-core": core})
    assert (install.outdated(cupy) is None) == fine


@pytest.mark.parametrize(
    ("versions", "torch_cuda", "advice"),
    [
        ({}, None, "nvidia-smi"),
        ({}, "12.6", "cupy-cuda12x"),
        ({}, "13.0", "cupy-cuda13x"),
        ({"cupy-cuda12x": "14.0.1"}, None, "cupy-cuda12x"),
        ({"cupy": "14.0.1"}, None, "conda install"),
    ],
)
def test_the_hint_follows_what_is_installed(installed, versions, torch_cuda, advice):
    installed(versions, torch_cuda)
    assert advice in install.hint()


def test_a_cupy_for_another_cuda_than_pytorchs_is_replaced(installed):
    installed({"cupy-cuda12x": "14.2.0", "cupy-cuda13x": "14.2.0"}, "12.8")
    assert 'pip uninstall -y cupy-cuda12x cupy-cuda13x && pip install "cupy-cuda12x' in install.mismatch()


def test_every_way_to_install_has_the_floors_that_are_checked():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    text = " ".join(name for names in extras.values() for name in names) + (ROOT / "environment.yml").read_text()
    assert set(re.findall(r"cupy\S*?>=([\d.]+)", text)) == {install.OLDEST_CUPY}
    assert set(re.findall(r"cuda-core\S*?[>=]=(\d+\.\d+)", text)) == {install.OLDEST_CUDA_CORE}
