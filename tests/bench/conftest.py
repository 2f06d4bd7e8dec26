import os
import subprocess
import sys

import nbformat
import numpy as np
import pytest

from warpbook import bench
from warpbook.bench.harness import limits, session

RATES = {"copy_gb_per_s": 10.0, "float32_tflop_per_s": 0.1, "float64_tflop_per_s": 0.05}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(session, "_current", None)


@pytest.fixture
def start(monkeypatch):
    """Starts a run whose limits are known, and cost nothing to find."""
    monkeypatch.setattr(limits, "measure", lambda *_: RATES)
    return lambda name="double", device="cpu", out="run": bench.start(name, device=device, out=out)


@pytest.fixture
def doubling():
    """A suite for out = 2x, on the run that was started last."""

    def make(sizes=(1000,), name="double", **options):
        xp = session.current(name).xp

        def inputs(n):
            return {"x": xp.arange(1, n + 1, dtype=np.float32), "out": xp.empty(n, np.float32)}

        defaults = {
            "inputs": inputs,
            "check": lambda output, x: (output == x + x).all(),
            "work": lambda n: bench.Work(bytes=8 * n),
            "samples": 3,
        }
        return bench.Suite(name, bench.grid(n=list(sizes)), **defaults | options)

    return make


@pytest.fixture
def write_notebook(tmp_path):
    """Writes notebooks/NAME.ipynb, whose first cell holds the parameters, and its smoke params."""

    def write(name, *cells, params="", tagged=0):
        nodes = [nbformat.v4.new_code_cell(cell) for cell in cells]
        nodes[tagged].metadata.tags = ["parameters"]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        for folder in ("notebooks", "params/smoke"):
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        notebook = nbformat.v4.new_notebook(cells=nodes, metadata={"kernelspec": kernel})
        nbformat.write(notebook, tmp_path / "notebooks" / f"{name}.ipynb")
        (tmp_path / "params" / "smoke" / f"{name}.yaml").write_text(params)

    return write


@pytest.fixture
def command():
    """Runs `python -m MODULE ...` on the CPU, with this interpreter as the `python3` kernel."""

    def run(*arguments, module="warpbook", timeout=300, **variables):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
        environment = os.environ | {"WARPBOOK_DEVICE": "cpu", "PATH": path} | variables
        line = [sys.executable, "-m", module, *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, timeout=timeout, env=environment)

    return run
