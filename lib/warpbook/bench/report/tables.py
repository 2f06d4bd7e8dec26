"""A run's rows as the report's tables show them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from warpbook.bench.harness import records
from warpbook.bench.report import style
from warpbook.bench.report.style import cell_text, column_title

_MEASURED = ["time_us", "noise", "host_time_us", "samples", "percent_of_limit", "speedup"]
_KEY_FIGURES = re.compile(r"time_us|percent_of_limit|speedup|recall|(\w+_)?error(_\w+)?|\w+_mb|bytes_per_value|.*: .*")
_NAMES = ("impl", "primitive", "loss", "")
_PROSE = ("notes", "reason", "code", "chosen")
USUAL = 0.6  # a value that so many of a suite's cases have goes without saying


@dataclass(frozen=True)
class Table:
    """Cells as text. The page sorts and filters by reading the numbers back."""

    titles: list[str]
    numeric: list[bool]
    rows: list[list[str]]
    roles: list[str]  # of each column: any of "axis", "name", "prose" and "detail" (shown on request)
    labels: list[str]  # of each row's case, for the filter; may be empty
    shared: str  # the parameters that all rows have in common, and that so get no column
    axes: dict[str, str]  # the title of each parameter

    @classmethod
    def of(cls, frame: pd.DataFrame, axes: Sequence[str] = (), labels: Iterable[str] = ()) -> Table:
        """With `labels`, the rows are a suite's."""
        cases = list(labels)
        columns = {name: [cell_text(value, exactly=name in axes) for value in frame[name]] for name in frame}
        constant = style.constants(frame, axes)
        kept = [name for name, cells in columns.items() if any(cells) and name not in constant]
        return cls(
            titles=[column_title(str(name)) for name in kept],
            numeric=[frame[name].infer_objects().dtype.kind in "iuf" for name in kept],
            rows=[list(row) for row in zip(*(columns[name] for name in kept), strict=True)],
            roles=["axis" if name in axes else _role(str(name), bool(cases)) for name in kept],
            labels=cases,
            shared=style.settings(frame.iloc[0].to_dict(), constant) if constant else "",
            axes={name: column_title(name) for name in axes},
        )


def _role(column: str, in_suite: bool) -> str:
    if column in _NAMES:
        return "name"
    is_detail = in_suite and column != "notes" and not _KEY_FIGURES.fullmatch(column)
    return " ".join(["prose"] * (column.rpartition(": ")[2] in _PROSE) + ["detail"] * is_detail)


def in_full(rows: pd.DataFrame, axes: list[str], counted: Collection[int]) -> pd.DataFrame:
    """`counted` are the rows of the headline's mean, by their index."""
    extra = [name for name in rows if name not in (*records.COLUMNS, *records.TRAILING, *axes)]
    return rows.assign(notes=_notes(rows, counted)).reindex(
        columns=["case", *axes, "impl", *_MEASURED, *extra, "notes"]
    )


def side_by_side(parts: Mapping[str, pd.DataFrame], axes: list[str], counted: Mapping[str, set[int]]) -> pd.DataFrame:
    indexed = {
        name: rows.assign(notes=_notes(rows, counted[name])).set_index(["case", "impl"], drop=False)
        for name, rows in parts.items()
    }
    frame = pd.concat(indexed.values()).drop_duplicates(["case", "impl"])[["case", *axes, "impl"]]
    for column in ("time_us", "percent_of_limit", "speedup", "notes"):
        for name, rows in indexed.items():
            frame[f"{name}: {column_title(column)}"] = rows[column]
    return frame


def _notes(rows: pd.DataFrame, counted: Collection[int]) -> pd.Series[str]:
    on_gpu = (rows["device"] != "cpu").any()

    def note(row: pd.Series[Any]) -> str:
        if row["status"] != "ok":
            return f"{row['status']}: {row['reason']}"
        marks = {
            f"in the headline, against {row['best_peer']}": row.name in counted,
            "inexact": row["reason"],
            "with transfers": row["transfers"],
            "on the CPU": row["device"] == "cpu" and on_gpu,
        }
        return ", ".join([*(mark for mark, applies in marks.items() if applies), *row["disturbed"].split()])

    return rows.apply(note, axis=1)


def case_names(run: records.Results, notebook: str) -> dict[str, str]:
    """For each case's label, the few words that tell it from the others, such as "knn, 1 query"."""
    names, table = {}, run.tables[notebook]
    for suite, described in run.info["notebooks"][notebook].get("suites", {}).items():
        cases = table[table["suite"] == suite].drop_duplicates("case")
        axes = [axis for axis in described["axes"] if axis in cases]
        shares = {axis: cases[axis].value_counts(normalize=True) for axis in axes}
        title = suite.replace("_", " ") if suite.startswith(notebook) else f"{notebook} {suite.replace('_', ' ')}"
        for row in cases.to_dict("records"):
            unusual = [axis for axis in axes if shares[axis].get(row[axis], 1) <= USUAL]
            names[row["case"]] = ", ".join([title, *(style.phrase(axis, row[axis]) for axis in unusual)])
    return names
