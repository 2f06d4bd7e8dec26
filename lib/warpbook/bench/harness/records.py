"""A run's folder: run.json, and for each notebook a CSV and Google Benchmark's JSON."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from warpbook.bench.harness.privacy import without_paths
from warpbook.runtime.files import replacing

FORMAT = 1
RECALL_MARGIN = 0.01  # two trainings of one index differ by about this much
ORIGINS = ("real", "synthetic", "hard")  # of a suite's data, in the order that the report gives them
COLUMNS = (
    *("case", "impl", "device", "status", "reason"),
    *("time_us", "noise", "host_time_us", "samples", "percent_of_limit"),
)
# These follow the case's own columns. They say how a row is to be judged.
TRAILING = ("speedup", "best_peer", "limit_us", "enqueue_us", "suite", "role", "exact", "transfers", "disturbed")
_TEXT = ("case", "impl", "device", "status", "reason", "best_peer", "suite", "role", "disturbed")
# A spreadsheet runs text that starts like this, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def table_of(rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(list(rows))
    own = [name for name in table.columns if name not in COLUMNS + TRAILING and not name.startswith("_")]
    table = table.reindex(columns=[*COLUMNS, *own, *TRAILING])
    for name in _TEXT:
        table[name] = table[name].astype(object).fillna("")
    return table.astype({"exact": bool, "transfers": bool})


def add_speedups(rows: Iterable[dict[str, Any]]) -> None:
    """Holds each row against the fastest peer that passed the check, on the same device and side of the bus.

    An inexact peer counts as having passed if its recall is high enough. Failing that, a row is held against any
    inexact peer; failing that, against one on the CPU.
    """
    timed = [row for row in rows if row["status"] == "ok"]
    for row in timed:
        rivals = [
            (peer["device"] != row["device"], not is_as_good(peer, row), peer["time_us"], peer["impl"])
            for peer in timed
            if peer["role"] == "peer" and (peer["transfers"] == row["transfers"] or peer["device"] == "cpu")
        ]
        for stale in ("speedup", "best_peer"):  # a peer may have been withdrawn
            row.pop(stale, None)
        if rivals:
            *_, time_us, name = min(rivals)
            row.update(speedup=time_us / row["time_us"], best_peer=name)


def is_as_good(peer: Mapping[Any, Any], row: Mapping[Any, Any]) -> bool:
    """Whether a peer's answer may stand beside a row's: it is right, or finds nearly as many neighbours."""
    if pd.isna(recall := peer.get("recall", math.nan)):
        return not peer.get("reason")
    own = row.get("recall", math.nan)
    return bool(recall >= (1 if pd.isna(own) else own) - RECALL_MARGIN)


def is_broken(table: pd.DataFrame) -> pd.Series[bool]:
    """Rows that fail a run: ours and the user's, wrong or failed."""
    return table["status"].isin(["wrong", "failed"]) & (table["role"] != "peer")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return "'" + value if _FORMULA.match(value) else value
    if isinstance(value, float) and value == value:
        return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"
    return value


def _uncell(value: Any) -> Any:
    guarded = isinstance(value, str) and value.startswith("'") and _FORMULA.match(value)
    return value[1:] if guarded else value


def write_csv(path: Path, table: pd.DataFrame) -> None:
    cleaned = cache(without_paths)  # it asks the file system, and most texts repeat
    cells = table.astype(object).map(lambda value: _cell((cleaned if type(value) is str else without_paths)(value)))
    cells = cells.rename(columns=_cell)
    write_text(path, cells.to_csv(index=False, lineterminator="\n"))


def read_csv(path: Path) -> pd.DataFrame:
    text = dict.fromkeys(_TEXT, str)
    table = pd.read_csv(path, dtype=text, keep_default_na=False, na_values=[""])
    if absent := [name for name in COLUMNS + TRAILING if name not in table]:
        raise ValueError(f"{path} is not a table of results: it has no column {absent[0]!r}")
    return table_of(table.map(_uncell).rename(columns=_uncell).to_dict("records"))  # type: ignore[arg-type]


def write_google_json(path: Path, rows: Iterable[Mapping[str, Any]], run: Mapping[str, Any]) -> None:
    context = {
        "date": run["date"],
        "executable": path.with_suffix(".ipynb").name,
        "num_cpus": run["hardware"]["cpu_cores"],
        "device": run["hardware"]["name"],
        "library_build_type": "release",
        "json_schema_version": 1,
    }
    entries = ",\n".join(json.dumps(without_paths(_google_entry(row)), separators=(",", ":")) for row in rows)
    write_text(path, f'{{"context":{json.dumps(context)},\n"benchmarks":[\n{entries}\n]}}\n')


def _google_entry(row: Mapping[str, Any]) -> dict[str, Any]:
    name = f"{row['case']}/{row['impl']}"
    entry: dict[str, Any] = {
        **{"name": name, "run_name": name, "run_type": "iteration"},
        **{"repetitions": 1, "repetition_index": 0, "threads": 1},
        "iterations": row.get("samples", 0),
        "real_time": round(row.get("time_us", 0), 3),
        "cpu_time": round(row.get("host_time_us", 0), 3),
        "time_unit": "us",
    }
    if row["status"] == "skipped":
        entry |= {"skipped": True, "skip_message": row["reason"]}
    elif row["status"] != "ok":
        entry |= {"error_occurred": True, "error_message": row["reason"]}
    if "gb_per_s" in row:
        entry["bytes_per_second"] = round(row["gb_per_s"] * 1e9)
    return {**entry, **row.get("_samples", {})}


def read_info(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    try:
        info = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"{folder} is not a run's folder: it has no run.json") from None
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(info, dict) or info.get("format") != FORMAT:
        raise ValueError(f"{path} is not in format {FORMAT}, which this version of warpbook reads")
    return info


def update_info(folder: Path, notebook: str | None = None, /, **fields: Any) -> dict[str, Any]:
    """Sets fields of run.json, or of one notebook's entry in it."""
    path = folder / "run.json"
    info: dict[str, Any] = read_info(folder) if path.exists() else {"format": FORMAT, "notebooks": {}}
    (info["notebooks"].setdefault(notebook, {}) if notebook else info).update(without_paths(fields))
    write_text(path, json.dumps(info, indent=1, default=str) + "\n")
    return info


def numbered(folder: Path) -> Iterator[Path]:
    yield folder
    for number in itertools.count(2):
        yield folder.with_name(f"{folder.name}-{number}")


def results_folder() -> Path:
    """`results/` here, or beside `notebooks/` for a kernel that JupyterLab started in there."""
    in_notebooks = Path.cwd().name == "notebooks" and Path("../params").is_dir()
    return Path("../results" if in_notebooks else "results")


def slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9_]+", text.lower()))[:80]


@dataclass(frozen=True)
class Results:
    """A run, read back from its folder."""

    folder: Path
    info: dict[str, Any]
    tables: dict[str, pd.DataFrame]

    @classmethod
    def read(cls, folder: Path) -> Results:
        info = read_info(folder)
        paths = {name: folder / f"{name}.csv" for name in info["notebooks"]}
        return cls(folder, info, {n: read_csv(path) for n, path in paths.items() if path.exists()})

    @property
    def rows(self) -> pd.DataFrame:
        shared = [*COLUMNS, *TRAILING]
        parts = [t[shared].assign(notebook=name) for name, t in self.tables.items() if len(t)]
        return pd.concat(parts, ignore_index=True) if parts else table_of([]).assign(notebook="")

    def suites(self, notebook: str, origin: str) -> dict[str, Any]:
        """A notebook's suites on one kind of data. A folder that does not say counts as synthetic."""
        described = self.info["notebooks"][notebook].get("suites", {})
        return {name: suite for name, suite in described.items() if suite.get("origin", "synthetic") == origin}

    def missing(self, notebook: str) -> dict[str, int]:
        """How many cases each interrupted suite lacks."""
        suites = self.info["notebooks"][notebook].get("suites", {})
        return {name: suite["missing"] for name, suite in suites.items() if suite.get("missing")}

    def data(self, notebook: str, parameters: tuple[str, ...] = ("data", "model")) -> str:
        """The names of the file and the model that a notebook was given."""
        given = self.info["notebooks"].get(notebook, {}).get("parameters", {})
        return ", ".join(str(given[name]) for name in parameters if given.get(name))

    @property
    def failures(self) -> dict[str, str]:
        """Why each notebook that did not reach its end stopped."""
        entries = self.info["notebooks"].items()
        return {name: entry["failure"] for name, entry in entries if entry.get("failure")}


def device_label(info: Mapping[str, Any]) -> str:
    hardware = info.get("hardware")
    if hardware is None:
        return "no device"
    return f"CPU run ({hardware['name']})" if hardware["device"] == "cpu" else str(hardware["name"])
