"""Plots and summaries of a suite's table, shown in the notebook and saved with the run."""

from __future__ import annotations

import base64
import math
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryFormatter
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.text import Annotation, Text
from matplotlib.transforms import Bbox

from warpbook.bench.harness import session
from warpbook.bench.harness.privacy import without_paths
from warpbook.bench.report import style
from warpbook.bench.report.style import INK, MUTED, STYLE, cell_text, colour, column_title, png_of, tick
from warpbook.runtime.checks import one_of

TITLE_LETTERS = 75  # that the titles of one row of panels have room for
WIDTH = 8.0  # inches
HEADING = 0.62  # inches above the axes, for the title and the device
_MARKERS = "osD^vP*X<>"
_BACKING = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}  # so that no line runs through a value
_LIMIT_LINE: Any = {"color": INK, "linestyle": (0, (4, 2)), "linewidth": 1.1, "label": "limit"}


def subplots(rows: int = 1, columns: int = 1, *, height: float = 3.8, **options: Any) -> tuple[Figure, Any]:
    """A figure in the house style, for a plot that `Suite.plot` cannot draw. Pass it to `show`.

    Returns the figure and its axes. `height` is in inches, and `options` go to Matplotlib's `subplots`.

    >>> figure, (left, right) = wb.bench.subplots(1, 2)
    """
    with rc_context(STYLE):
        figure = Figure((WIDTH, height + HEADING), layout="constrained")
        return figure, figure.subplots(rows, columns, **options)


def add_heading(figure: Figure, title: str, subtitle: str) -> None:
    height = figure.get_figheight()
    figure.set_layout_engine("constrained", rect=(0.005, 0.005, 0.985, 0.995 - HEADING / height))
    figure.text(0.012, 1 - 0.1 / height, title, va="top", size=12, weight="bold", color=INK)
    figure.text(0.012, 1 - 0.36 / height, subtitle, va="top", size=9, color=MUTED)
    for text in figure.findobj(Text):
        if "\\mathdefault" not in text.get_text():
            text.set_parse_math(False)


def show(figure: Figure, *, title: str, caption: str = "") -> None:
    """Titles a figure, names the device on it, shows it, and saves it for the report.

    >>> run = wb.bench.start("squares", device="cpu", out="results")
    >>> figure, axes = wb.bench.subplots()
    >>> lines = axes.plot([1, 4, 9])
    >>> wb.bench.show(figure, title="Squares", caption="They grow.")
    """
    publish(figure, title, caption)


def publish(figure: Figure, title: str, caption: str, settings: str = "") -> None:
    run, title = session.current("plots"), without_paths(title)
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            if isinstance(axis.get_major_formatter(), ticker.LogFormatterMathtext):
                label_log_axis(axis)
        if heading := axes.get_title():
            axes.set_title("")
            grid = axes.get_gridspec()
            if grid and len(heading) * grid.ncols > TITLE_LETTERS:
                heading = ",\n".join(heading.rsplit(", ", 1))
            axes.set_title(heading, loc="left", size=10, weight="bold", color=INK)
    for legend in figure.findobj(Legend):
        legend.set_frame_on(legend.axes is not None)  # inside the axes, a legend needs its backing
        legend.get_frame().set_edgecolor("none")
    subtitle = f"{run.label}; {without_paths(settings)}" if settings else run.label
    add_heading(figure, title, textwrap.shorten(subtitle, 125, placeholder=" …"))
    png = png_of(figure, _thin_out_labels)
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close(figure)
    run.record_plot(title, caption, png)
    display_png(png, title)


def _thin_out_labels(figure: Figure) -> None:
    """Drops each label of a tick or a point that touches an earlier one, in a figure that has been laid out."""
    for axes in figure.axes:
        notes = [
            text for text in axes.texts if isinstance(text, Annotation) and not axes.containers
        ]  # not bars' values
        low, high = sorted(axes.get_xlim())
        ticks = [text for text in axes.get_xticklabels() if low <= text.get_position()[0] <= high]
        named = isinstance(axes.xaxis.get_major_formatter(), StrCategoryFormatter)  # a name cannot be guessed
        for texts, gap in ((notes, 3), ([] if named else ticks, 5)):
            taken: list[Bbox] = []
            for text in texts:
                box = text.get_window_extent().padded(gap)
                if text.get_rotation() == 0 and any(map(box.overlaps, taken)):
                    text.set_visible(False)
                else:
                    taken.append(box)


def display_png(png: bytes, title: str) -> None:
    display({"image/png": base64.b64encode(png).decode(), "text/plain": title}, {"image/png": {"width": 800}})


def display(bundle: Mapping[str, str], metadata: Mapping[str, Any] | None = None) -> None:
    if session.shell() is not None:
        sys.modules["IPython"].display.display(bundle, raw=True, metadata=metadata)


def label_log_axis(axis: Axis, formatter: Callable[..., str] = tick) -> None:
    low, high = sorted(axis.get_view_interval())
    crowded = high > (80 if axis.axis_name == "x" and len(axis.axes.figure.axes) > 1 else 300) * low  # type: ignore[attr-defined]
    steps = (1,) if crowded else (1, 2, 5) if high > 4 * low else (1, 1.5, 2, 3, 4, 5, 6, 8)
    axis.set_major_locator(ticker.LogLocator(subs=steps))
    axis.set_major_formatter(formatter)
    axis.set_minor_locator(ticker.NullLocator())


def show_summary(table: pd.DataFrame, case_columns: list[str], columns: Sequence[str], device: str) -> None:
    if table.empty:
        return
    constant = style.constants(table, case_columns) if table["case"].nunique() > 1 else []
    varying = [name for name in case_columns if name not in constant]
    lines: dict[str, dict[tuple[str, str], str]] = {}
    for row in table.to_dict("records"):
        line = lines.setdefault(row["case"], {("", name): cell_text(row[name], exactly=True) for name in varying})
        for name in columns:
            line[column_title(name), row["impl"]] = cell_text(row.get(name)) if row["status"] == "ok" else row["status"]
    summary = pd.DataFrame(list(lines.values())).fillna("")
    groups = ["", *map(column_title, columns)]
    filled: list[Any] = [key for key in summary.columns if summary[key].any()]
    order = sorted(filled, key=lambda key: groups.index(key[0]))
    summary = summary[order].set_axis(pd.MultiIndex.from_tuples(order, names=[None, None]), axis=1)
    html = summary.to_html(index=False, border=0).replace("\n", "").replace("  ", "")
    heading = "; all rows: ".join(filter(None, [device, style.settings(table.iloc[0].to_dict(), constant)]))
    reasons = "".join(f"<li>{escape(line)}</li>" for line in _reasons(table))
    html = f"<p>{escape(heading)}</p>{html}" + (f"<ul>{reasons}</ul>" if reasons else "")
    display({"text/html": html.replace("$", "<span>$</span>"), "text/plain": device})


def _reasons(table: pd.DataFrame) -> list[str]:
    """Why rows have no time. Reasons that differ only in their figures share a line."""
    rows = table[table["status"] != "ok"]
    kinds = rows["reason"].astype(str).str.replace(r"\d[\d.,e+-]*", "", regex=True)
    lines = []
    for (status, _), group in rows.groupby([rows["status"], kinds], sort=False):
        count = f"{len(group)} row{'s' * (len(group) > 1)}"
        lines.append(f"{', '.join(group['impl'].unique())} ({status}, {count}): {group['reason'].iloc[0]}")
    return lines


@dataclass(frozen=True)
class Chart:
    """The arguments of `Suite.plot`."""

    x: list[str]
    y: str
    panels: str | None
    where: Mapping[str, Any] | Callable[[pd.DataFrame], Any] | None
    kind: str | None
    labels: Mapping[str, str]

    def draw(self, table: pd.DataFrame) -> Figure | None:
        """None if no row is left to draw, as after `--filter`."""
        one_of(self.kind, "kind", ("lines", "points", "bars", None))
        rows = self._select(table)
        if rows.empty:
            return None
        swept = len(self.x) == 1 and rows[self.x[0]].dtype.kind in "iuf" and rows[self.x[0]].nunique() > 1
        kind = self.kind or ("lines" if swept else "bars")
        parts = list(rows.groupby(self.panels, sort=False)) if self.panels else [(None, rows)]
        across = min(len(parts), 2 if kind == "bars" or len(parts) in (2, 4) else 3)
        down = math.ceil(len(parts) / across)
        impls = list(rows["impl"].unique())
        if kind == "bars":
            groups = max(len(part.groupby(self.x, dropna=False)) for _, part in parts)
            height = 0.85 + groups * (0.17 * len(impls) + 0.14)
        else:
            height = 3.4 if len(parts) == 1 else 2.7 if down == 1 else 2.3
        with rc_context(STYLE):
            shared: Any = {"sharex": True} if kind == "bars" else {"sharey": True}
            figure, grid = subplots(down, across, height=down * height + 0.4, squeeze=False, **shared)
            for axes, (value, part) in zip(grid.flat, parts, strict=False):
                if kind == "bars":
                    self._bars(axes, part, impls, rows)
                else:
                    self._marks(axes, part, impls, rows, joined=kind == "lines")
                if self.panels:
                    name = "" if isinstance(value, str) else f"{self._label(self.panels)} "
                    axes.set_title(name + cell_text(value, exactly=True), weight="bold")
            for axes in grid.flat[len(parts) :]:
                axes.remove()
            for axes in figure.axes:
                self._label_values(axes.xaxis if kind == "bars" else axes.yaxis)
            for first, *others in grid:
                if kind != "bars":
                    first.set_ylabel(textwrap.fill(self._label(self.y), 24 if down > 1 else 40))
                elif others and others[0].axes and _names(others[0]) == _names(first):
                    others[0].tick_params(labelleft=False)
            _add_legend(figure, rows, on_gpu=bool((table["device"] != "cpu").any()))
        return figure

    def constants(self, table: pd.DataFrame, case_columns: list[str]) -> str:
        """The parameters that all of the chart's rows share."""
        rows = self._select(table)
        shared = [name for name in style.constants(rows, case_columns) if name not in (*self.x, self.panels)]
        return style.settings(rows.iloc[0].to_dict(), shared)

    def _label(self, column: str) -> str:
        return self.labels.get(column) or style.axis_label(column)

    @property
    def _format(self) -> Callable[..., str]:
        timed = self.y in ("time_us", "host_time_us", "enqueue_us") and self.y not in self.labels
        return style.duration if timed else tick

    def _label_values(self, axis: Axis) -> None:
        if axis.get_scale() == "log":
            label_log_axis(axis, self._format)
        else:
            axis.set_major_locator(ticker.MaxNLocator(4 if self.panels else 6, steps=[1, 2, 2.5, 5, 10]))
            axis.set_major_formatter(self._format)

    def _select(self, table: pd.DataFrame) -> pd.DataFrame:
        rows = table[table["status"] == "ok"]
        if rows.empty or self.y not in rows:
            return rows[:0]
        if callable(self.where):
            rows = rows[self.where(rows)]
        elif self.where:
            for name, wanted in self.where.items():
                rows = rows[rows[name].isin(wanted if isinstance(wanted, list) else [wanted])]
        rows = rows.dropna(subset=[self.y])
        if self.y == "time_us":
            return rows.assign(_limit=rows["limit_us"])
        if self.y == "percent_of_limit" or "_per_" in self.y:
            per_item = self.y.startswith(("us_", "ms_", "ns_"))
            return rows.assign(_limit=rows[self.y] * (rows["percent_of_limit"] / 100) ** (1 if per_item else -1))
        return rows.assign(_limit=np.nan)

    def _limits(self, part: pd.DataFrame) -> pd.Series[float]:
        """Rows may differ in their work; the line follows the first implementation's."""
        return part.groupby(self.x, sort=False, dropna=False)["_limit"].first()

    def _marks(self, axes: Axes, part: pd.DataFrame, impls: list[str], rows: pd.DataFrame, joined: bool) -> None:
        (x,) = self.x
        for index, impl in enumerate(impls):
            own = part[part["impl"] == impl].sort_values(x)
            if own.empty:
                continue
            line = joined and not own[x].duplicated().any()
            size = 5 if len(own) < 40 else 3.5
            is_peer = own["role"].iloc[0] == "peer"  # its marks are larger and lie behind, so a tie shows both
            axes.plot(
                own[x],
                own[self.y],
                label=impl,
                color=colour(impl),
                linestyle="none" if not line else "-" if own["exact"].all() else ":",
                linewidth=2.2 if impl == "warpbook" else 1.4,
                marker=_MARKERS[index % len(_MARKERS)],
                markersize=1.45 * size if is_peer else size,
                alpha=1 if len(own) < 40 else 0.75,
                markerfacecolor=colour(impl) if own["exact"].all() else "white",
                zorder=4 if impl == "warpbook" else 2.5 if is_peer else 3,
            )
        limit = self._limits(part).dropna().sort_index()
        if self.y == "speedup":
            axes.axhline(1, **_LIMIT_LINE | {"label": "best peer"})
        elif len(limit) > 1 and joined:
            axes.plot(limit.index, limit, **_LIMIT_LINE)
        elif len(limit):
            axes.axhline(limit.min() if self.y == "time_us" else limit.max(), **_LIMIT_LINE)
        axes.set_xlabel(self._label(x))
        counts_up = rows[x].nunique() > 2 and (np.diff(np.unique(rows[x])) == 1).all()
        if _spread(rows[x]) >= 8 and not counts_up:
            axes.set_xscale("log")
        if joined and part[x].nunique() <= 12:
            axes.xaxis.set_major_locator(ticker.FixedLocator(sorted(part[x].unique())))
            axes.xaxis.set_minor_locator(ticker.NullLocator())
            axes.xaxis.set_major_formatter(tick)
        if _spread(rows[self.y], rows["_limit"]) > 20 and self.y != "percent_of_limit":
            axes.set_yscale("log")
        else:
            axes.update_datalim([(part[x].min(), 0)])
            axes.lines[0].sticky_edges.y.append(0)

    def _bars(self, axes: Axes, part: pd.DataFrame, impls: list[str], rows: pd.DataFrame) -> None:
        groups = list(part.groupby(self.x, sort=False, dropna=False))
        logarithmic = _spread(rows[self.y]) > 50 and self.y != "percent_of_limit"
        thickness = 0.82 / len(impls)
        for position, (_, group) in enumerate(groups):
            for impl, own in group.groupby("impl", sort=False):
                value, exact = own[self.y].median(), own["exact"].all()
                offset = (impls.index(str(impl)) - (len(impls) - 1) / 2) * thickness
                bar = axes.barh(position + offset, value, thickness * 0.9, color=colour(str(impl)), label=impl)
                bar[0].set(hatch="" if exact else "////", edgecolor="white", linewidth=0)
                axes.bar_label(bar, [self._format(float(f"{value:.3g}"))], padding=3, size=8, bbox=_BACKING)
        for position, limit in enumerate(self._limits(part)):
            if self.y == "speedup":
                axes.axvline(1, **_LIMIT_LINE | {"label": "best peer"}, zorder=0.9)
            elif not math.isnan(limit):
                axes.plot([limit, limit], [position - 0.5, position + 0.5], **_LIMIT_LINE)
        names = [", ".join(map(self._name, self.x, key)) for key, _ in groups]
        axes.set_yticks(range(len(groups)), names)
        axes.set(ylim=(len(groups) - 0.5, -0.5), xlabel=self._label(self.y), xmargin=0.26 if self.panels else 0.12)
        axes.tick_params(axis="y", length=0)
        axes.tick_params(axis="x", labelbottom=True)
        axes.grid(axis="y", visible=False)
        if logarithmic:
            axes.set_xscale("log")

    def _name(self, column: str, value: Any) -> str:
        return value if isinstance(value, str) else f"{self._label(column)} {cell_text(value, exactly=True)}"


def _names(axes: Axes) -> list[str]:
    return [text.get_text() for text in axes.get_yticklabels()]


def _spread(*columns: pd.Series[float]) -> float:
    values = pd.concat(columns).dropna()
    return float(values.max() / values.min()) if values.min() > 0 else 0.0


def _add_legend(figure: Figure, rows: pd.DataFrame, on_gpu: bool) -> None:
    found: dict[str, Any] = {}
    for axes in figure.axes:
        handles, names = axes.get_legend_handles_labels()
        found.update(zip(names, handles, strict=True))
    marks = {"inexact": ~rows["exact"], "on the CPU": (rows["device"] == "cpu") & on_gpu}
    order = [name for name in dict.fromkeys([*rows["impl"], *found]) if name in found]
    notes = [", ".join(mark for mark, holds in marks.items() if holds[rows["impl"] == name].any()) for name in order]
    texts = [f"{name} ({note})" if note else name for name, note in zip(order, notes, strict=True)]
    widths = [len(text) + 8 for text in texts]  # in characters, of which 115 fit a line
    across = len(texts) if sum(widths) < 115 else max(1, min(math.ceil(len(texts) / 2), 115 // max(widths)))
    figure.legend([found[name] for name in order], texts, loc="outside lower center", ncols=across)
