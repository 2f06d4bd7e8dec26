"""The report and `compare`, on runs whose times are given."""

import contextlib
import csv
import re
import shutil
import time
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from warpbook import bench
from warpbook.bench.harness import latest, records, timing
from warpbook.bench.report import plots
from warpbook.bench.report.page import Report
from warpbook.cli import app

LABELS = ["<script>alert(1)</script>", "a|b", "$x^$", "=1+1", "'=2", "*a* [b](c) `d`"]


@pytest.fixture
def saved(start, doubling, monkeypatch):
    """Saves a run in which each implementation takes the given µs on each case, or is wrong where that is None."""

    def save(out, times, noise=0.0, hardware=None):
        run = start(out=out)
        suite, last = doubling(range(1, len(times["warpbook"]) + 1)), {}
        for name, own in times.items():

            def call(x, out, own=own):
                last["time_us"] = own[len(x) - 1]
                return x if last["time_us"] is None else 2 * x

            suite.add(
                name,
                call,
                when=lambda n, own=own: n <= len(own),
                peer=name.startswith(("cupy", "peer")),
                transfers=name.endswith("host"),
            )

        def wall_us(_, call, count=1, before=None, after=None):
            for step in filter(None, (before, call, after)):
                step()
            return last["time_us"], 0

        monkeypatch.setattr(timing.HostTimer, "wall_us", wall_us)
        monkeypatch.setattr(timing, "noise_of", lambda _: noise)
        suite.run()
        records.update_info(run.folder, run.name, failure=None)
        if hardware:
            records.update_info(run.folder, hardware={"device": "cuda", "name": hardware})

    return save


OLD = {"warpbook": [100, 2], "warpbook from host": [100, 2], "cupy": [100, 2], "mine": [100, 2]}


@pytest.mark.parametrize(
    ("change", "options", "status", "text"),
    [
        ({}, {}, 0, "8 unchanged. Passed."),
        ({"warpbook": [109, 2.9]}, {}, 0, "+9.0%"),
        ({"warpbook": [50, 2]}, {}, 0, "faster"),
        ({"warpbook": [120, 2]}, {}, 1, "+20.0%  FAIL: slower"),
        ({"warpbook": [100, 3.1]}, {}, 1, "FAIL: slower"),
        ({"warpbook": [120, 2]}, {"noise": 0.07}, 0, "Passed."),
        ({"mine": [120, 2]}, {}, 1, "FAIL: slower"),
        ({"cupy": [200, None]}, {}, 0, "warning: slower"),
        ({"warpbook from host": [200, 2]}, {}, 0, "warning: slower"),
        ({"warpbook": [None, 2]}, {}, 1, "FAIL: wrong (failed the check)"),
        ({"warpbook": [100]}, {}, 1, "FAIL: lost"),
        ({"warpbook": [300, 2]}, {"hardware": "Tesla T4"}, 2, "Not judged"),
    ],
)
def test_compare(saved, change, options, status, text):
    saved("old", OLD)
    saved("new", OLD | change, **options)
    result = CliRunner().invoke(app, ["compare", "old", "new"])
    assert result.exit_code == status and text in result.output
    assert ("FAIL" in result.output) == (status == 1)


def test_compare_takes_a_threshold_and_fails_a_notebook_that_stopped(saved):
    saved("old", OLD)
    saved("new", OLD | {"warpbook": [120, 2]})
    command = ["compare", "old", "new", "--threshold", "0.25"]
    assert CliRunner().invoke(app, command).exit_code == 0
    records.update_info(Path("new"), "double", failure="its kernel died")
    assert CliRunner().invoke(app, command).exit_code == 1
    assert "has no run.json" in CliRunner().invoke(app, ["compare", "old", "."]).output


@pytest.mark.parametrize(
    ("contents", "data", "status"),
    [("a", "renamed.npy", 1), ("b", "x.npy", 2), ("a", "x.npy:other", 2), (None, None, 2)],
)
def test_compare_judges_only_runs_on_the_same_data(saved, contents, data, status):
    saved("old", OLD)
    saved("new", OLD | {"warpbook": [120, 2]})
    records.update_info(Path("old"), "double", data_sha256="a", parameters={"data": "x.npy"})
    records.update_info(Path("new"), "double", data_sha256=contents, parameters={"data": data})
    result = CliRunner().invoke(app, ["compare", "old", "new"])
    assert result.exit_code == status and "+20.0%" in result.output and "Passed" not in result.output
    assert ("ran on different data" in result.output) == (status == 2) == ("FAIL" not in result.output)


@pytest.mark.parametrize(
    ("error", "sizes", "checks"),
    [
        (bench.Skip, [2], "nothing ran"),
        (bench.Skip, [1, 2], "passed, but 1 skipped"),
        (KeyboardInterrupt, [1, 2, 3], "interrupted: double lacks 2 cases"),
        (KeyboardInterrupt, [2], "interrupted: double lacks 1 case"),
    ],
)
def test_the_checks_did_not_pass_where_they_did_not_run(start, doubling, error, sizes, checks):
    def double(x, out):
        if len(x) == 2:
            raise error("no")
        return x + x

    start().finish()  # the cell is run again afterwards
    (suite := doubling(sizes, origin="real")).add("warpbook", double)
    with contextlib.suppress(KeyboardInterrupt):
        suite.run()
    assert checks in list(Report(["run"]).summary()["checks"])


def test_a_summary_gives_each_reason_and_names_what_all_rows_share(start, monkeypatch):
    def absent():
        raise ModuleNotFoundError(name="faiss")

    start()
    monkeypatch.setattr(plots, "display", (shown := []).append)
    suite = bench.Suite("s", bench.grid(n=[1, 2], k=7), inputs=lambda: {}, check=lambda output: output, work=bench.Work)
    suite.add("peer", absent, peer=True)
    suite.add("mine", lambda: False)
    suite.run()
    suite.summary()
    assert "all rows: k 7" in shown[0]["text/html"]
    assert re.findall("<li>(.*?)</li>", shown[0]["text/html"]) == [
        "peer (skipped, 2 rows): faiss is not installed: pip install faiss-cpu",
        "mine (wrong, 2 rows): failed the check",
    ]


def test_labels_that_would_touch_are_left_out(start):
    start()
    figure, axes = bench.subplots()
    axes.set(xlim=(0, 1000), xticks=[0, 500, 512, 1000])
    notes = [axes.annotate("128", (x, 0.5)) for x in (100, 105, 800)]
    bench.show(figure, title="Crowded")
    assert [note.get_visible() for note in notes] == [True, False, True]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0", "500", "1000"]


def test_the_report_says_how_we_stand_and_where_we_lose(saved):
    saved("run", {"warpbook": [10, 10, None], "cupy": [180, 5, 1]})
    report = Report(["run"])
    (line,) = report.summary().itertuples()
    assert (line.speedup, line.best_peer, line.checks) == (pytest.approx(3), "cupy", "FAILED")
    assert report.losses()[["loss", "peer_time_us"]].to_numpy().tolist() == [["double, n 2: 0.5× cupy", 5]]
    page = report.write().read_text("utf-8")
    assert re.findall(r'(?:src|href)="(?!data:|#)([^"]*)', page) == ["double.csv"]
    for text in (page, Path("run/README.md").read_text("utf-8")):
        assert text.count("in the headline, against cupy") == 2
        assert all(part in text for part in ("CPU run", "double, n 2", "double, n 3", "failed the check"))
    assert Path("run/headline.png").read_bytes().startswith(b"\x89PNG")


def test_a_report_can_link_its_pictures(saved):
    saved("run", {"warpbook": [10], "cupy": [20]})
    assert CliRunner().invoke(app, ["report", "run"]).exit_code == 0
    assert CliRunner().invoke(app, ["report", "run", "--link-plots"]).exit_code == 0
    assert re.findall(r'src="([^"]*)', Path("run/report.html").read_text("utf-8")) == ["headline.png"]


def test_several_runs_stand_side_by_side_in_a_folder_of_their_own(saved):
    saved("a/run", {"warpbook": [11, 12]}, hardware="Tesla T4")
    saved("b/run", {"warpbook": [21]}, hardware="NVIDIA H100")
    assert CliRunner().invoke(app, ["report", "a/run", "b/run"]).exit_code == 0
    text = Path("results/report/README.md").read_text("utf-8")
    assert "Tesla T4 and NVIDIA H100" in text and "|1|warpbook|11|21|" in text
    assert not Path("a/run/report.html").exists()


def test_by_hand_the_report_has_the_latest_run_of_each_notebook_and_never_the_reference(start, doubling):
    def by_hand(name, n, out=None):
        run = start(name, out=out)
        latest.remember(run.folder)  # as in a notebook
        (suite := doubling([n], name)).add("warpbook", lambda x, out: 2 * x)
        suite.run()
        suite.plot("n", title="Time")
        run.finish()

    shutil.copytree(Path(__file__).parents[1] / "released/6a0575e/lab/result", "results/h100")
    assert not Report.from_notebook().runs
    for name, n in (("knn", 1), ("knn", 2), ("ivfpq", 3)):
        by_hand(name, n)
    for _ in range(2):
        (run,) = Report.from_notebook().runs.values()
        assert list(run.rows["case"]) == ["knn/n:2", "ivfpq/n:3"]
        assert len(list(run.folder.glob("plots/*.png"))) == 2
    assert Path("results/cpu-notebooks/knn.csv").exists()

    by_hand("knn", 4)
    (run,) = Report.from_notebook().runs.values()
    assert [run.folder] == list(Path("results").glob("latest*")) and list(run.rows["case"]) == ["knn/n:4", "ivfpq/n:3"]
    by_hand("knn", 5, "mine")
    by_hand("knn", 6, "mine")
    assert "knn/n:6" in list(Report.from_notebook().runs["latest"].rows["case"])
    assert "knn/n:5" in Path("mine/knn.csv").read_text()

    shutil.rmtree("mine-2")  # which leaves the only copy of its results in `latest`
    by_hand("knn", 7)
    assert list(Report.from_notebook().runs) == ["latest-2"]
    assert "knn/n:6" in Path("results/latest/knn.csv").read_text()


def test_the_headline_counts_only_cases_that_the_strongest_peer_was_tried_on(saved):
    times = {"warpbook": [10, 10, 10], "cupy": [200, 80, 200], "peer of two cases": [20, None]}
    saved("run", times)
    (line,) = Report(["run"]).summary().itertuples()
    assert (line.speedup, line.cases_compared, line.cases) == (pytest.approx(4), 2, 3)


def test_suites_that_share_no_peer_each_have_their_own_strongest(start, doubling):
    start()
    for name, peers in {"part": "ab", "rest of the part": "a", "whole": "cd"}.items():
        suite = doubling([1, 2], name)
        suite.add("warpbook", lambda x, out: 2 * x)
        for peer in peers:
            suite.add(peer, lambda x, out, peer=peer: time.sleep(0.02 * (peer in "ac")) or x + x, peer=True)
        suite.run()
    (standing,) = Report(["run"]).standings.values()
    assert list(standing.compared["suite"]) == ["part", "part", "whole", "whole"]


def test_real_data_leads_and_hard_data_has_its_own_figure(start, doubling):
    start()
    for origin, sizes in {"hard": [1], "synthetic": [1, 2], "real": [1, 2, 3]}.items():
        suite = doubling(sizes, origin, origin=origin, headline=origin != "hard")
        suite.add("warpbook", lambda x, out: 2 * x)
        suite.add("peer", lambda x, out: x + x, peer=True)
        suite.run()
    summary = Report(["run"]).summary()
    assert summary[["data", "cases_compared"]].to_numpy().tolist() == [["real", 3], ["synthetic", 2], ["hard", 1]]
    with pytest.raises(ValueError, match="origin"):
        doubling(origin="random")


@pytest.mark.parametrize(
    ("ours", "theirs", "counts"), [(None, 0.995, True), (1.0, 0.98, False), (0.9, 0.895, True), (0.9, 0.85, False)]
)
def test_an_inexact_peer_counts_at_nearly_our_recall(ours, theirs, counts):
    row = {"status": "ok", "device": "cuda", "transfers": False, "role": "peer"}
    rows = [
        row | {"impl": "warpbook", "role": "ours", "time_us": 1, "recall": ours},
        row | {"impl": "inexact", "time_us": 2, "recall": theirs, "reason": "misses some"},
        row | {"impl": "exact", "time_us": 9},
    ]
    records.add_speedups(rows)
    assert rows[0]["best_peer"] == ("inexact" if counts else "exact")


def test_a_report_never_replaces_somebody_elses_readme(saved):
    saved("run", {"warpbook": [1]})
    Path("README.md").write_text("mine")
    assert CliRunner().invoke(app, ["report", "run", "--out", "."]).exit_code == 2
    assert Path("README.md").read_text() == "mine"


def test_labels_stay_text_in_html_markdown_plots_and_csv(start):
    run = start()
    cases = bench.grid(label=LABELS)
    suite = bench.Suite("echo", cases, inputs=lambda: {}, check=lambda: True, work=bench.Work, samples=1)
    for name in LABELS:
        suite.add(name, lambda: 1)
    suite.run()
    # As a formula, $x^$ would not parse.
    suite.plot("label", title=LABELS[2], caption=LABELS[0], panels="impl", where={"impl": LABELS[2]})
    page = Report([run.folder]).write().read_text("utf-8")

    assert LABELS[0] not in page and "&lt;script&gt;alert(1)" in page
    markdown = (run.folder / "README.md").read_text("utf-8")
    cells = re.findall(r"<td>(.*?)</td>", MarkdownIt().enable("table").render(markdown))
    assert {label.replace("<", "&lt;").replace(">", "&gt;") for label in LABELS} <= set(cells)
    assert not re.search(r"(?<!\\)\$", markdown)
    with (run.folder / "double.csv").open(encoding="utf-8") as file:
        assert not any(cell.startswith("=") for line in csv.reader(file) for cell in line)
    assert list(pd.unique(records.read_csv(run.folder / "double.csv")["impl"])) == LABELS
