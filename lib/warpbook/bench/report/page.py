"""report.html, README.md and headline.png, from the folders of one or more runs."""

from __future__ import annotations

import base64
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import pandas as pd

from warpbook.bench.harness import records, session
from warpbook.bench.harness.records import Results
from warpbook.bench.report import headline, plots
from warpbook.bench.report.style import cell_text, column_title

REFERENCE_RUN = "h100"  # it comes with the repository, and is not the user's to report on unasked
_MEASURED = ["time_us", "noise", "host_time_us", "samples", "percent_of_limit", "speedup"]
_LIMITS = {"gb_per_s": "GB/s", "tflop_per_s": "TFLOP/s"}


@dataclass(frozen=True)
class Table:
    """Cells as text. The page sorts by reading the numbers back."""

    titles: list[str]
    numeric: list[bool]
    rows: list[list[str]]
    roles: list[str]  # of each column: "axis", "main" (which a phone shows too), "detail" (shown on request) or ""
    labels: list[str]  # of each row's case, for the filter; may be empty
    shared: str  # the parameters that all rows have in common, and that so get no column

    @classmethod
    def of(cls, frame: pd.DataFrame, axes: Sequence[str] = (), labels: Iterable[str] = ()) -> Table:
        columns = {name: [cell_text(value, exactly=name in axes) for value in frame[name]] for name in frame}
        constant = [name for name in axes if len(set(columns[name])) == 1]
        kept = [name for name, cells in columns.items() if any(cells) and name not in constant]
        numeric = [frame[name].infer_objects().dtype.kind in "iuf" for name in kept]
        rows = [list(row) for row in zip(*(columns[name] for name in kept), strict=True)]
        titles = [column_title(str(name)) for name in kept]
        roles = ["axis" if name in axes else _role(str(name)) for name in kept]
        shared = ", ".join(f"{name} {columns[name][0]}" for name in constant if columns[name][0])
        return cls(titles, numeric, rows, roles, list(labels), shared)


def _role(column: str) -> str:
    if column in ("impl", "time_us", "notes") or column.endswith((f": {column_title('time_us')}", ": notes")):
        return "main"
    return "" if column in ("percent_of_limit", "speedup", "recall") or ": " in column else "detail"


class Report:
    def __init__(self, folders: Sequence[str | Path]) -> None:
        self.runs: dict[str, Results] = {}
        for folder in folders:
            path = Path(folder).expanduser()
            name = next(p.name for p in records.numbered(path.resolve()) if p.name not in self.runs)
            self.runs[name] = Results.read(path)
        self.notebooks = list(dict.fromkeys(name for run in self.runs.values() for name in _shown(run)))
        self.standings = {
            (origin, notebook, name): standing
            for origin in records.ORIGINS
            for notebook in self.notebooks
            for name, run in self.runs.items()
            if notebook in run.tables and (standing := headline.Standing.of(run, notebook, origin))
        }
        # Runs on different kinds of data are parts of one report, and have nothing to set side by side.
        self.side_by_side = len({key[:2] for key in self.standings}) < len(self.standings)
        self.chart = headline.draw(self.runs, self.standings) if self.standings else None

    @classmethod
    def from_notebook(cls) -> Report:
        """Of the run in progress; else of the notebook's parameter `runs`; else of each notebook's latest run."""
        if in_progress := session.runner_settings().out:
            return cls([in_progress])
        if chosen := session.check_parameters().get("runs"):
            return cls(chosen)
        results = records.results_folder()
        own = [path.parent for path in sorted(results.glob("*/run.json")) if path.parent.name != REFERENCE_RUN]
        own = [folder for folder in own if any(folder.glob("*.csv"))]
        return cls([records.gather(own, results / "latest")] if own else [])

    def show(self, frame: pd.DataFrame | None = None) -> None:
        """In a notebook: one of the report's tables, or by default its first chart."""
        if frame is not None and len(frame):
            plots.display({"text/html": str(_template("table.html").module.table(self._table(frame)))})  # type: ignore[attr-defined]
        elif frame is None and self.chart:
            plots.display_png(self.chart, "headline")

    def summary(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "data": origin,
                "primitive": notebook,
                "run": run,
                "speedup": standing.speedup,
                "percent_of_limit": standing.share,
                "cases_compared": len(standing.compared),
                "cases": len(standing.rows),
                "cases_lost": len(standing.losses),
                "best_peer": standing.peers,
                "checks": "FAILED" if standing.broken else "passed",
            }
            for (origin, notebook, run), standing in self.standings.items()
        )

    def losses(self) -> pd.DataFrame:
        """Each case of any suite on which the best peer is faster, the worst first."""
        rows = [
            {"data": origin, "primitive": notebook, "run": run}
            | {name: row[name] for name in ("speedup", "time_us", "best_peer")}
            | {"peer_time_us": row["time_us"] * row["speedup"], "case": row["case"]}
            for (origin, notebook, run), standing in self.standings.items()
            for row in standing.losses.to_dict("records")
        ]
        return pd.DataFrame(sorted(rows, key=lambda row: row["speedup"]))

    def problems(self) -> pd.DataFrame:
        """Notebooks that stopped, then rows without a time. Rows with one reason share a line."""
        lines: list[dict[Any, Any]] = []
        for name, run in self.runs.items():
            for notebook, failure in run.failures.items():
                lines.append({"run": name, "primitive": notebook, "impl": "", "status": "failed", "reason": failure})
            rows = run.rows[run.rows["status"] != "ok"]
            rows = rows.assign(fine=~records.is_broken(rows))
            for _, group in rows.groupby(["fine", "status", "notebook", "impl", "reason"]):
                first = group.iloc[0]
                lines.append(
                    {"run": name, "primitive": first["notebook"], **first[["impl", "status", "reason"]].to_dict()}
                    | {"cases": first["case"] + (f" and {len(group) - 1} more" if len(group) > 1 else "")}
                )
        return pd.DataFrame(lines)

    def machines(self) -> pd.DataFrame:
        facts = {}
        for name, run in self.runs.items():
            info = run.info
            described = {key: info.get(key) for key in ("date", "preset")} | info.get("options", {})
            described |= info.get("hardware", {})
            for key, rate in info.get("limits", {}).items():
                what, _, unit = key.partition("_")
                described[f"measured {what} rate"] = f"{cell_text(rate)} {_LIMITS[unit]}"
            described |= info.get("versions", {}) | {key: info.get(key) for key in ("commit", "source_hash")}
            facts[name] = {key.replace("_", " "): str(value) for key, value in described.items() if value is not None}
        return pd.DataFrame(facts).reset_index(names="")

    def write(self, out: str | Path | None = None, *, link_plots: bool = False) -> Path:
        """Writes into `out`; by default into the run's folder or, for several runs, a new one under results/."""
        if out is None and len(self.runs) == 1:
            (out,) = (run.folder for run in self.runs.values())
        elif out is None:
            out = next(path for path in records.numbered(records.results_folder() / "report") if not path.exists())
        folder = Path(out).expanduser()
        for path in (folder / "README.md", folder / "report.html"):
            if path.exists() and not re.search(rb"(\A# |<title>)warpbook: ", path.read_bytes()):
                raise ValueError(f"{path} is not a report's, so it is left alone; choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        if self.chart:
            (folder / "headline.png").write_bytes(self.chart)
        rows = pd.concat([run.rows for run in self.runs.values()])
        page = {
            "devices": list(dict.fromkeys(records.device_label(run.info) for run in self.runs.values())),
            "runs": self.runs,
            "chart": self.chart and folder / "headline.png",
            "timed": int((rows["status"] == "ok").sum()),
            "disturbed": int((rows["disturbed"] != "").sum()),
            "contested": sum(len(standing.with_peer) for standing in self.standings.values()),
            "broken": int(records.is_broken(rows).sum()),
            "stopped": sum(len(run.failures) for run in self.runs.values()),
            "sections": [(name, self._figures(name, folder), self._suites(name)) for name in self.notebooks],
            **{part: self._table(getattr(self, part)()) for part in ("summary", "losses", "problems", "machines")},
            "picture": partial(_link, folder) if link_plots else _embedded,
            "link": partial(_link, folder),
        }
        for name in ("report.html", "README.md"):
            records.write_text(folder / name, _template(name).render(page))
        return folder / "report.html"

    def _table(self, frame: pd.DataFrame) -> Table:
        return Table.of(frame.drop(columns="run") if not self.side_by_side and "primitive" in frame else frame)

    def _figures(self, notebook: str, folder: Path) -> list[dict[str, Any]]:
        """Plots of one title, from each run, go together.

        Those outside `folder` are copied into it, since a link to them would name the folders on the way.
        """
        figures: dict[str, dict[str, Any]] = {}
        for name, run in self.runs.items():
            for plot in run.info["notebooks"].get(notebook, {}).get("plots", []):
                path = run.folder / "plots" / Path(plot["file"]).name
                if path.is_file() and not path.resolve().is_relative_to(folder.resolve()):
                    (folder / "plots" / name).mkdir(parents=True, exist_ok=True)
                    path = shutil.copyfile(path, folder / "plots" / name / path.name)
                if path.is_file():
                    figures.setdefault(plot["title"], {**plot, "files": {}})["files"][name] = path
        return list(figures.values())

    def _suites(self, notebook: str) -> dict[str, Table]:
        parts: dict[str, dict[str, pd.DataFrame]] = {}
        axes: dict[str, list[str]] = {}
        for name, run in self.runs.items():
            for suite, described in run.info["notebooks"].get(notebook, {}).get("suites", {}).items():
                if notebook in run.tables and len(rows := run.tables[notebook].query("suite == @suite")):
                    parts.setdefault(suite, {})[name] = rows
                    axes[suite] = list(dict.fromkeys([*axes.get(suite, []), *described["axes"]]))
        tables = {}
        for suite, by_run in parts.items():
            if self.side_by_side:
                frames = {suite: _side_by_side(by_run, axes[suite])}
            else:
                frames = {
                    f"{suite} ({name})" if len(by_run) > 1 else suite: _in_full(rows, axes[suite])
                    for name, rows in by_run.items()
                }
            for title, frame in frames.items():
                tables[title] = Table.of(frame.drop(columns="case"), axes[suite], frame["case"])
        return tables


def _link(folder: Path, path: Path) -> str:
    return quote(path.resolve().relative_to(folder.resolve()).as_posix())


def _embedded(path: Path) -> str:
    return "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()


def _shown(run: Results) -> list[str]:
    """The notebooks that have something to say, which after `--filter` not all have."""
    return [name for name, table in run.tables.items() if len(table) or name in run.failures]


def _in_full(rows: pd.DataFrame, axes: list[str]) -> pd.DataFrame:
    extra = [name for name in rows if name not in (*records.COLUMNS, *records.TRAILING, *axes)]
    return rows.assign(notes=_notes(rows)).reindex(columns=["case", *axes, "impl", *_MEASURED, *extra, "notes"])


def _side_by_side(parts: dict[str, pd.DataFrame], axes: list[str]) -> pd.DataFrame:
    indexed = {name: rows.set_index(["case", "impl"], drop=False) for name, rows in parts.items()}
    frame = pd.concat(indexed.values()).drop_duplicates(["case", "impl"])[["case", *axes, "impl"]]
    for column in ("time_us", "percent_of_limit", "speedup", "notes"):
        for name, rows in indexed.items():
            frame[f"{name}: {column_title(column)}"] = _notes(rows) if column == "notes" else rows[column]
    return frame


def _notes(rows: pd.DataFrame) -> pd.Series[str]:
    def note(row: pd.Series[Any]) -> str:
        if row["status"] != "ok":
            return f"{row['status']}: {row['reason']}"
        marks = {
            "inexact": row["reason"],
            "with transfers": row["transfers"],
            "on the CPU": row["device"] == "cpu" and (rows["device"] != "cpu").any(),
        }
        return ", ".join([*(mark for mark, applies in marks.items() if applies), *row["disturbed"].split()])

    return rows.apply(note, axis=1)


def _markdown(value: object) -> str:
    """Text that GitHub shows as it is: no table cell ends, and no tag, link, emphasis or formula starts."""
    text = " ".join(str(value).split())
    text = re.sub(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text.replace("&", "&amp;"))
    return text.replace("<", "&lt;").replace(">", "&gt;")


def _template(name: str) -> jinja2.Template:
    markdown = name.endswith(".md")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("warpbook.bench.report"),
        autoescape=not markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["text"] = _markdown
    return environment.get_template(f"{name}.jinja")
