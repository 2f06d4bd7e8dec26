"""The notebooks, run through papermill from an installed wheel in an empty folder."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import numpy as np
import pytest

import warpbook as wb
from warpbook.bench.harness import records
from warpbook.bench.report.page import Report

ROOT = Path(__file__).parents[2]
PRIMITIVES = ["knn", "kmeans", "search", "ivfpq", "cluster", "quantize", "bags", "lower_bound", "gemm", "models"]


@pytest.mark.parametrize("name", [*PRIMITIVES, "report"])
def test_notebooks_are_stored_without_outputs(name):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_the_wheel_runs_the_smoke_preset_in_an_empty_folder(command, tmp_path_factory):
    pytest.importorskip("hatchling")
    build = tmp_path_factory.mktemp("build")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", build], cwd=ROOT, check=True)
    (wheel,) = build.glob("*.whl")
    site = build / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    sources = ROOT / "lib"
    for path in sources.rglob("*"):
        if path.suffix in (".py", ".cu", ".cuh", ".jinja", ".typed"):
            assert (site / path.relative_to(sources)).exists()
    where = "from warpbook.bench.harness import runner; print(runner.PACKAGED)"
    found = subprocess.check_output(
        [sys.executable, "-c", where], env=os.environ | {"PYTHONPATH": str(site)}, text=True
    )
    assert Path(found.strip()) == site / "warpbook"

    done = command("run", timeout=900, PYTHONPATH=str(site))
    assert done.returncode == 0, done.stdout + done.stderr

    (folder,) = Path("results").iterdir()
    results = records.Results.read(folder)
    assert list(results.tables) == PRIMITIVES and results.info["preset"] == "smoke"
    lines = Report([folder]).summary().groupby("data")["primitive"].agg(list).to_dict()
    assert lines == {"synthetic": PRIMITIVES, "hard": ["knn", "bags", "lower_bound", "gemm"], "real": ["models"]}
    page = (folder / "report.html").read_text("utf-8")
    for name, table in results.tables.items():
        assert (table.loc[table["impl"] == "warpbook", "status"] == "ok").any()
        assert set(table["device"]) == {"cpu"}
        plots = results.info["notebooks"][name]["plots"]
        assert plots and all((folder / plot["file"]).exists() for plot in plots)
        assert f">{name}</h2>" in page
        outputs = [
            output for cell in nbformat.read(folder / f"{name}.ipynb", 4).cells for output in cell.get("outputs", [])
        ]
        assert [output.text for output in outputs if output.get("name") == "stderr"] == [], f"{name} warns"
    for path in folder.glob("*.*"):
        assert not any(f"{local}/".encode() in path.read_bytes() for local in (site, Path.cwd(), sys.prefix)), path


def test_searches_of_your_own_vectors_are_reported_as_real(command):
    np.save("own.npy", np.random.default_rng(0).standard_normal((400, 8), np.float32))
    done = command("run", "knn", "search", "ivfpq", "--data", "own.npy", "--trials", 1, "--out", "own")
    assert done.returncode == 0, done.stdout + done.stderr
    lines = Report(["own"]).summary()[["data", "primitive"]].to_numpy().tolist()
    assert lines == [["real", "knn"], ["real", "search"], ["real", "ivfpq"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", PRIMITIVES)
def test_by_hand_the_cell_for_your_own_kernel_runs(name, command):
    done = command(ROOT / "notebooks" / f"{name}.ipynb", "out.ipynb", module="papermill")  # with no parameters
    assert done.returncode == 0, done.stderr
    table = records.read_csv(Path("results/cpu-notebooks", f"{name}.csv"))
    assert set(table.loc[table["impl"] == "mine", "status"]) == {"ok"}
    if name == "search":
        names = {"wb": wb, "x": np.random.default_rng(0).standard_normal((2000, int(table["dim"][0])), np.float32)}
        for line in table["code"].dropna().unique():
            exec(line, names)
            assert names["index"].search(names["x"][7:8], 1)[1] == 7
