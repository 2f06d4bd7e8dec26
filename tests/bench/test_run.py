"""`warpbook run` with real kernels: users' notebooks and functions, and what can go wrong."""

import hashlib
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from typer.testing import CliRunner

from warpbook.bench.harness import privacy, records, runner
from warpbook.cli import app

MANUAL = Path(__file__).parents[2] / "docs" / "benchmarking.md"
# Starts a process of its own, says so, and never ends.
ENDLESS = """
import os, pathlib, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
pathlib.Path("pids.part").write_text(f"{os.getpid()} {child.pid}")
os.rename("pids.part", "pids")
time.sleep(200)
"""


def examples(heading):
    section = MANUAL.read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def survivors():
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in map(int, Path("pids").read_text().split()) if alive(pid)]


@pytest.fixture
def invoke(write_notebook):
    """Runs the command in this process, with a report notebook that costs no imports."""
    write_notebook("report", "n = 1")
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda *arguments: CliRunner().invoke(app, ["run", "--device", "cpu", *arguments])
    signal.signal(signal.SIGTERM, handler)


def test_the_manuals_notebook_is_picked_up_with_the_users_functions(write_notebook, command, tmp_path):
    cells = examples("A new benchmark")
    cells = [re.sub(r'suite.add\("torch".*\n', "", cell) for cell in cells]  # importing it takes seconds
    write_notebook("running_sum", *cells, params="rows: [10, 2e1, 30]\ndtype: FLOAT64", tagged=1)
    Path("k.py").write_text("def right(x, out): return x.cumsum(1)\ndef idle(x, out): pass\ndef crash(x, out): 1 / 0")
    misspelt = command("run", "--impl=k.py:rihgt")
    assert misspelt.returncode == 2 and "did you mean 'right'" in misspelt.stderr and not Path("results").exists()
    impls = [f"--impl=k.py:{name}" for name in ("right", "idle", "crash")]
    done = command("run", *impls, "--filter", "rows:[12]0", "--trials", "4", "--profile", MPLBACKEND="pdf")

    assert done.returncode == 1 and "idle is wrong on running_sum/rows:10/dtype:float64" in done.stdout
    (folder,) = Path("results").iterdir()
    table = pd.read_csv(folder / "running_sum.csv")
    assert list(table["status"]) == ["ok", "ok", "wrong", "failed"] * 2
    assert set(table["rows"]) == {10, 20} and set(table["samples"].dropna()) == {4}
    assert "image/png" in (folder / "running_sum.ipynb").read_text("utf-8")
    page = (folder / "report.html").read_text("utf-8")
    assert "Bandwidth by size" in page and "ZeroDivisionError" in page
    assert not [path for path in folder.glob("*.*") if str(tmp_path).encode() in path.read_bytes()]


USES_DATA = """
import warnings
cases = bench.grid(file=[data])
suite = bench.Suite("s", cases, inputs=lambda: {}, check=lambda: True, work=lambda: bench.Work(bytes=1))
suite.add("opens", lambda: open(data + ".absent"))
suite.run()
bench.show(bench.subplots()[0], title=f"Of {data}", caption=data)
print(data), warnings.warn(data), display(data, run.folder)
exec(compile("raise OSError(data)", data + ".py", "exec"))
"""


def test_no_result_names_a_folder_of_this_machine(write_notebook, invoke, tmp_path_factory):
    private = tmp_path_factory.mktemp("outside") / "Zoë Secret" / "clients"
    private.mkdir(parents=True)
    np.save(private / "private.npy", np.ones((3, 2)))
    start = 'from warpbook import bench\nbench.harness.limits.measure = lambda *_: {}\nrun = bench.start("own")'
    write_notebook("own", "data: str = None", start, USES_DATA)
    result = invoke("own", "--data", str(private / "private.npy"), "--out", str(private / "run"))
    assert "OSError: private.npy" in result.output
    assert CliRunner().invoke(app, ["report", str(private / "run"), "--out", "page"]).exit_code == 0

    files = [*(private / "run").rglob("*.*"), *Path("page").rglob("*.*")]
    assert {"own.ipynb", "own.csv", "own.json", "README.md", "own-of-private-npy.png"} <= {file.name for file in files}
    assert not [file.name for file in files if re.search(b"Secret|clients|outside0", file.read_bytes())]
    entry = records.read_info(private / "run")["notebooks"]["own"]
    assert entry["parameters"]["data"] == "private.npy"
    assert entry["data_sha256"] == hashlib.sha256((private / "private.npy").read_bytes()).hexdigest()


def test_only_paths_lose_their_folders():
    Path("clients/acme").mkdir(parents=True)
    Path("clients/acme/x.csv").touch()
    assert privacy.published({"data": "./clients/acme/x.csv:columns=a/b"}) == {"data": "x.csv:columns=a/b"}
    assert privacy.without_paths(f"\x1b[32m{np.__file__}:3, {Path.home()}") == "\x1b[32mnumpy/__init__.py:3, ~"
    others = ["gemm/m:1/n:2", "3 GB/s", "a / b", "</td>", "https://example.org/tmp/x", "clients/acme", "\\n"]
    assert privacy.without_paths(others) == others


def test_plain_papermill_refuses_a_misspelt_parameter(write_notebook, command):
    write_notebook("plain", "rows = 1", 'from warpbook import bench\nrun = bench.start("plain")')
    done = command("notebooks/plain.ipynb", "out.ipynb", "-p", "rowz", "5", module="papermill")
    assert done.returncode == 1 and "did you mean 'rows'" in done.stderr


def test_each_fault_fails_its_own_notebook_in_one_line(write_notebook, invoke):
    write_notebook("dies", "n = 1", "import os; os._exit(9)")
    write_notebook("exits", "n = 1", "import sys; sys.exit(0)", "n")
    write_notebook("raises", "n = 1", "{}['key']")
    write_notebook(
        "works", "shapes: list[tuple[int, int]] = []", "assert shapes == [[1, 2]]", params="shapes: [[1, 2]]"
    )
    result = invoke("--out", "run")
    assert result.exit_code == 1
    assert result.output.splitlines()[1:4] == [
        "dies: FAILED: its kernel died (run/dies.ipynb)",
        "exits: FAILED: exited before its last cell (run/exits.ipynb)",
        "raises: FAILED: KeyError: 'key' (run/raises.ipynb)",
    ]
    assert list(records.Results.read(Path("run")).failures) == ["dies", "exits", "raises"]
    assert Path("run/dies.ipynb").exists()


def test_a_timeout_stops_the_notebook(write_notebook, invoke):
    write_notebook("endless", "n = 1", ENDLESS)
    earlier = set(psutil.Process().children())
    result = invoke("--timeout", "1.5")
    assert result.exit_code == 1 and "endless: FAILED: passed the timeout of 1.5 s" in result.output
    assert set(psutil.Process().children()) <= earlier


def test_ctrl_c_ends_a_run_keeps_its_results_and_a_second_run_does_not_collide(write_notebook, invoke):
    write_notebook("a_quick", "n = 1")
    write_notebook("endless", "n = 1", ENDLESS)
    process = subprocess.Popen(
        [sys.executable, "-m", "warpbook", "run", "--device", "cpu", "--out", "run"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    try:
        while not Path("pids").exists():
            assert process.poll() is None
            time.sleep(0.05)
        assert "another run is writing" in invoke("a_quick", "--out", "run", "--overwrite").output
        assert invoke("a_quick").exit_code == 0
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=2)
    finally:
        process.terminate()
    assert process.returncode == 130 and "Traceback" not in output
    assert not survivors()
    assert records.Results.read(Path("run")).failures == {"endless": "was interrupted"}
    assert Path("run/a_quick.ipynb").exists() and not Path("run/.running").exists()


@pytest.fixture
def no_kernels(monkeypatch, write_notebook):
    started = []
    monkeypatch.setattr(runner, "execute", lambda notebook, target, *_: started.append(target) or target.touch())
    write_notebook("a", "rows = 1")
    write_notebook("b", "rows = 1")
    return started


def test_a_new_run_never_destroys_an_earlier_one_unasked(no_kernels, invoke):
    assert [invoke().exit_code for _ in range(3)] == [0] * 3
    assert len(list(Path("results").iterdir())) == 3

    invoke("--out", "run")
    Path("run/notes.txt").write_text("mine")
    assert "pass --overwrite" in invoke("--out", "run").output
    assert invoke("a", "--out", "run", "--overwrite").exit_code == 0
    assert {path.name for path in Path("run").iterdir()} == {"a.ipynb", "report.ipynb", "run.json", "notes.txt"}
    assert list(json.loads(Path("run/run.json").read_text())["notebooks"]) == ["a"]

    assert "is not from an earlier run" in invoke("--out", "notebooks", "--overwrite").output
    assert Path("notebooks/a.ipynb").stat().st_size > 0


def test_update_runs_one_notebook_again_and_keeps_the_others(no_kernels, invoke):
    invoke("--out", "run")
    for name in "ab":
        records.write_csv(Path(f"run/{name}.csv"), records.table_of([]))
    assert "has the options {}, and this one" in invoke("a", "--out", "run", "--update", "--trials", "1").output
    assert "needs --out" in invoke("a", "--update").output
    assert Path("run/a.csv").exists()

    assert invoke("a", "--out", "run", "--update", "-p", "rows=2").exit_code == 0
    assert [path.name for path in Path("run").glob("*.csv")] == ["b.csv"]
    entries = records.read_info(Path("run"))["notebooks"]
    assert {name: entry["parameters"] for name, entry in entries.items()} == {"a": {"rows": 2}, "b": {}}

    records.update_info(Path("run"), hardware={"name": "another card"})
    assert "has the hardware 'another card'" in invoke("b", "--out", "run", "--update").output
    assert Path("run/b.csv").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "rowz=1"], "did you mean 'rows'"),
        (["-p", "rows=many"], "parameter rows = 'many'"),
        (["-p", "rows"], "must read NAME=VALUE"),
        (["gem"], "did you mean 'gemm'"),
        (["--preset", "smok"], "did you mean 'smoke'"),
        (["--device", "tpu"], "device is 'tpu'"),
        (["--trials", "0"], "greater than 0"),
        (["--filter", "("], "not a regular expression"),
        (["--impl", "absent.py:f"], "no file 'absent.py'"),
        (["--impl", f"{__file__}:examples"], "needs one notebook"),
    ],
)
def test_a_mistake_is_one_line_before_anything_starts(no_kernels, invoke, arguments, message):
    result = invoke(*arguments)
    assert result.exit_code == 2 and message in result.output and result.output.count("\n") == 1
    assert not no_kernels and not Path("results").exists()


def test_init_copies_the_notebooks_once_and_run_prefers_the_copies(monkeypatch):
    assert CliRunner().invoke(app, ["init", "lab"]).exit_code == 0
    Path("lab/notebooks/gemm.ipynb").unlink()
    assert "nothing was copied" in CliRunner().invoke(app, ["init", "lab"]).output
    monkeypatch.chdir("lab")
    paths = [job.path for job in runner.plan([], "smoke", {})]
    assert paths == [Path("notebooks", f"{name}.ipynb") for name in runner._ORDER if name != "gemm"]
