"""report.html, README.md and headline.png, from the folders of one or more runs."""

from __future__ import annotations

import base64
import os
import re
import shutil
from collections.abc import Sequence
from functools import cache, partial
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import pandas as pd

from warpbook.bench.harness import latest, records, session
from warpbook.bench.harness.records import Results
from warpbook.bench.report import headline, plots, tables
from warpbook.bench.report.style import cell_text
from warpbook.bench.report.tables import Table

_LIMITS = {"gb_per_s": "GB/s", "tflop_per_s": "TFLOP/s"}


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
        self._case_names = cache(lambda run, notebook: tables.case_names(self.runs[run], notebook))
        self.chart = headline.draw(self.runs, self.standings) if self.standings else None

    @classmethod
    def from_notebook(cls) -> Report:
        """Of the run in progress; else of the notebook's parameter `runs`; else of each notebook's latest run."""
        if in_progress := session.runner_settings().out:
            return cls([in_progress])
        if chosen := session.check_parameters().get("runs"):
            return cls(chosen)
        return cls([folder] if (folder := latest.find()) else [])

    def show(self, frame: pd.DataFrame | None = None) -> None:
        """In a notebook: one of the report's tables, or by default its first chart."""
        if frame is not None and len(frame):
            plots.display({"text/html": str(_template("table.html").module.table(self._table(frame)))})  # type: ignore[attr-defined]
        elif frame is None and self.chart:
            plots.display_png(self.chart, "headline")

    def show_link(self, page: Path) -> None:
        """In a notebook: a link to the page that `write` made."""
        path = Path(os.path.relpath(page)).as_posix()
        name = f"{page.parent.name}/{page.name}"
        # The runner's notebooks are published, and lie beside the page.
        target = page.name if session.runner_settings().out else quote(path)
        plots.display({"text/html": f'Wrote <a href="{target}">{escape(name)}</a>', "text/plain": f"Wrote {name}"})

    def summary(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "primitive": notebook,
                "data": origin,
                "source": self.runs[run].data(notebook).replace(":queries=", ", ") if origin == "real" else "",
                "run": run,
                "speedup": standing.speedup,
                "percent_of_limit": standing.share,
                "cases_compared": len(standing.compared),
                "cases": len(standing.rows),
                "cases_lost": len(standing.losses),
                "best_peer": standing.peers,
                "checks": standing.checks,
            }
            for (origin, notebook, run), standing in self.standings.items()
        )

    def losses(self) -> pd.DataFrame:
        """Each case of any suite on which the best peer is faster, the worst first."""
        rows = [
            {
                "loss": f"{self._case_names(run, notebook)[row['case']]}: {row['speedup']:.2g}× {row['best_peer']}"
                + ", which missed the check" * (not row["as_good"]),
                "data": origin,
                "run": run,
                "time_us": row["time_us"],
                "peer_time_us": row["time_us"] * row["speedup"],
            }
            for (origin, notebook, run), standing in self.standings.items()
            for row in standing.losses.to_dict("records")
        ]
        return pd.DataFrame(sorted(rows, key=lambda row: row["peer_time_us"] / row["time_us"]))

    def problems(self) -> pd.DataFrame:
        """Notebooks that stopped, then rows without a time. Rows with one reason share a line."""
        lines: list[dict[Any, Any]] = []
        for name, run in self.runs.items():
            for notebook, failure in run.failures.items():
                lines.append({"primitive": notebook, "impl": "", "status": "failed", "reason": failure, "run": name})
            rows = run.rows[run.rows["status"] != "ok"]
            rows = rows.assign(fine=~records.is_broken(rows))
            for _, group in rows.groupby(["fine", "status", "notebook", "impl", "reason"]):
                first = group.iloc[0]
                case = self._case_names(name, first["notebook"]).get(first["case"], first["case"])
                lines.append(
                    {"primitive": first["notebook"], **first[["impl", "status", "reason"]].to_dict(), "run": name}
                    | {"cases": case + (f", and {len(group) - 1} more" if len(group) > 1 else "")}
                    | {"data": run.data(first["notebook"], ("data",))}
                )
        return pd.DataFrame(lines)

    def machines(self) -> pd.DataFrame:
        facts = {}
        for name, run in self.runs.items():
            info = run.info
            dates = sorted(filter(None, (entry.get("date", info.get("date")) for entry in info["notebooks"].values())))
            described = {
                "date": " to ".join(dict.fromkeys(dates[:1] + dates[-1:])) or None,
                "preset": info.get("preset"),
            }
            described |= info.get("options", {})
            described |= info.get("hardware", {})
            for key, rate in info.get("limits", {}).items():
                what, _, unit = key.removeprefix("peak_").partition("_")
                described[f"{'peak' if key.startswith('peak_') else 'measured'} {what} rate"] = (
                    f"{cell_text(rate)} {_LIMITS[unit]}"
                )
            described |= info.get("versions", {}) | {key: info.get(key) for key in ("commit", "source_hash")}
            facts[self._title(name)] = {
                key.replace("_", " "): str(value) for key, value in described.items() if value is not None
            }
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
            "sections": [
                (name, self._figures(name, folder), self._suites(name), self._files(name, folder))
                for name in self.notebooks
            ],
            **{part: self._table(getattr(self, part)()) for part in ("summary", "losses", "problems", "machines")},
            "picture": partial(_link, folder) if link_plots else _embedded,
            "link": partial(_link, folder),
            "small": link_plots,
        }
        for name in ("report.html", "README.md"):
            records.write_text(folder / name, _template(name).render(page))
        return folder / "report.html"

    def _table(self, frame: pd.DataFrame) -> Table:
        return Table.of(frame.drop(columns="run") if not self.side_by_side and "run" in frame else frame)

    def _title(self, name: str) -> str:
        """Runs side by side go by their folders' names, and the parts of one report by their data."""
        titles = {}
        for own, run in self.runs.items():
            files = (run.data(notebook, ("data",)).partition(":queries=")[0] for notebook in run.tables)
            titles[own] = ", ".join(dict.fromkeys(filter(None, files)))
        if self.side_by_side or len(set(titles.values())) < len(titles):
            return name
        return f"on {titles[name] or 'built-in data'}"

    def _beside(self, path: Path, folder: Path, place: str) -> Path:
        """A run's file within the report's `folder`. A link to one outside would name the folders on the way."""
        if path.resolve().is_relative_to(folder.resolve()):
            return path
        (folder / place).mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(path, folder / place / path.name)

    def _files(self, notebook: str, folder: Path) -> dict[str, Path]:
        return {
            f"{notebook}.csv" + f" ({self._title(name)})" * (len(self.runs) > 1): self._beside(
                path, folder, f"tables/{name}"
            )
            for name, run in self.runs.items()
            if (path := run.folder / f"{notebook}.csv").is_file()
        }

    def _figures(self, notebook: str, folder: Path) -> list[dict[str, Any]]:
        """Plots of one title, from each run, go together."""
        figures: dict[str, dict[str, Any]] = {}
        for name, run in self.runs.items():
            for plot in run.info["notebooks"].get(notebook, {}).get("plots", []):
                path = run.folder / "plots" / Path(plot["file"]).name
                if path.is_file():
                    files = figures.setdefault(plot["title"], {**plot, "files": {}})["files"]
                    files[self._title(name)] = self._beside(path, folder, f"plots/{name}")
        return list(figures.values())

    def _suites(self, notebook: str) -> dict[str, Table]:
        parts: dict[str, dict[str, pd.DataFrame]] = {}
        axes: dict[str, list[str]] = {}
        for name, run in self.runs.items():
            for suite, described in run.info["notebooks"].get(notebook, {}).get("suites", {}).items():
                if notebook in run.tables and len(rows := run.tables[notebook].query("suite == @suite")):
                    parts.setdefault(suite, {})[name] = rows
                    axes[suite] = list(dict.fromkeys([*axes.get(suite, []), *described["axes"]]))
        counted: dict[str, set[int]] = {name: set() for name in self.runs}
        for (_, own, name), standing in self.standings.items():
            counted[name].update(standing.compared.index if own == notebook else ())
        shown = {}
        for suite, by_run in parts.items():
            if self.side_by_side:
                frames = {suite: tables.side_by_side(by_run, axes[suite], counted)}
            else:
                frames = {
                    suite + f" {self._title(name)}" * (len(by_run) > 1): tables.in_full(
                        rows, axes[suite], counted[name]
                    )
                    for name, rows in by_run.items()
                }
            for title, frame in frames.items():
                shown[title] = Table.of(frame.drop(columns="case"), axes[suite], frame["case"])
        return shown


def _link(folder: Path, path: Path) -> str:
    return quote(path.resolve().relative_to(folder.resolve()).as_posix())


def _embedded(path: Path) -> str:
    return "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()


def _shown(run: Results) -> list[str]:
    """The notebooks that have something to say, which after `--filter` not all have."""
    return [name for name, table in run.tables.items() if len(table) or name in run.failures or run.missing(name)]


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
