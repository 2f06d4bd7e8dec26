"""The report's first chart: how `warpbook` stands against its best peer and the limit, per primitive."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from warpbook.bench.harness.records import Results, device_label, is_as_good, is_broken
from warpbook.bench.report import plots
from warpbook.bench.report.style import INK, LOSS, MUTED, OURS, STYLE, number, png_of

WIDEST_SHARE = 130
HEADING_ROOM = 0.4  # lines, above each kind of data
TIE = 0.99  # one and the same call, timed twice, differs by about this much
_RUN_COLOURS = (OURS, "#0f8b8d", "#8e5bd0", "#7d8791", "#d9a400")


@dataclass(frozen=True)
class Standing:
    """One notebook of one run, on real, synthetic or hard data."""

    rows: pd.DataFrame  # those that the chart counts
    compared: pd.DataFrame  # of those, the ones on which the strongest peer ran too
    with_peer: pd.DataFrame  # the rows with a peer in any suite
    broken: bool
    checks: str  # in words

    @classmethod
    def of(cls, run: Results, notebook: str, origin: str) -> Standing | None:
        """None if the notebook has nothing on such data. One that stopped before its first row counts as synthetic."""
        suites, whole = run.suites(notebook, origin), run.tables[notebook]
        table = whole[whole["suite"].isin(suites)]
        missing = {name: count for name, count in run.missing(notebook).items() if name in suites}
        if table.empty and not missing and (len(whole) or origin != "synthetic"):
            return None
        # A user's own notebook has no `warpbook`, so its first implementation stands in.
        own = list(table.loc[table["role"] != "peer", "impl"].unique())
        subject = "warpbook" if "warpbook" in own else next(iter(own), "")
        rows = table[(table["impl"] == subject) & (table["status"] == "ok")]
        peers = table.set_index(["case", "impl"]).reindex(pd.MultiIndex.from_frame(rows[["case", "best_peer"]]))
        rows = rows.assign(
            same_device=peers["device"].to_numpy() == rows["device"],
            inexact=peers["reason"].to_numpy() != "",
            as_good=list(map(is_as_good, peers.to_dict("records"), rows.to_dict("records"))),
        )
        with_peer = rows.dropna(subset="speedup")
        if with_peer["same_device"].any():  # beating a CPU counts only where no GPU peer ran
            with_peer = with_peer[with_peer["same_device"]]
        shown = [name for name, suite in suites.items() if suite["headline"] or origin == "hard"]
        broken = bool(is_broken(table).any()) or notebook in run.failures
        fair = with_peer[with_peer["suite"].isin(shown) & with_peer["as_good"].astype(bool)]
        counted = [case for rivals in _contests(table) for case in _with_strongest_peer(fair, rivals)]
        checks = "FAILED" if broken else _checks(table[table["role"] != "peer"], missing)
        return cls(rows[rows["suite"].isin(shown)], fair[fair["case"].isin(counted)], with_peer, broken, checks)

    @property
    def peers(self) -> str:
        inexact = self.compared.groupby("best_peer")["inexact"].any()
        names = _main_peers(self.compared["best_peer"])
        return ", ".join(f"{name} (inexact)" if inexact[name] else name for name in names)

    @property
    def speedup(self) -> float:
        """The geometric mean."""
        return float(np.exp(np.log(self.compared["speedup"]).mean())) if len(self.compared) else np.nan

    @property
    def share(self) -> float:
        """The limits' sum over the times' sum, so that tiny cases, which only time a launch, weigh little."""
        rows = self.rows.dropna(subset="limit_us")
        return float(100 * rows["limit_us"].sum() / rows["time_us"].sum()) if len(rows) else np.nan

    @property
    def losses(self) -> pd.DataFrame:
        return self.with_peer[self.with_peer["speedup"] < TIE]


def _main_peers(best: Iterable[str]) -> list[str]:
    """Those that are the best on more than the odd case, the most often first."""
    counts = Counter(best)
    return [name for name, count in counts.most_common() if count >= counts.total() / 20]


def _checks(own: pd.DataFrame, missing: Mapping[str, int]) -> str:
    if missing:
        return "interrupted: " + ", ".join(
            f"{name} lacks {count} case{'s' * (count > 1)}" for name, count in missing.items()
        )
    skipped = (own["status"] == "skipped").sum()
    return "nothing ran" if skipped == len(own) else f"passed, but {skipped} skipped" if skipped else "passed"


def _contests(table: pd.DataFrame) -> list[pd.DataFrame]:
    """The rows, apart where suites share no peer: a whole network's peer cannot run on one of its products."""
    groups: list[set[str]] = []
    for _, peers in table[table["role"] == "peer"].groupby("impl"):
        suites = set(peers["suite"])
        groups = [*(own for own in groups if not own & suites), suites.union(*(own for own in groups if own & suites))]
    return [table[table["suite"].isin(suites)] for suites in groups]


def _with_strongest_peer(ours: pd.DataFrame, table: pd.DataFrame) -> list[str]:
    """The cases that the strongest peer was tried on: the one that, where it had rivals, was most often the best.

    Where it was wrong or cannot do the case, the best of the others is the strongest there is.
    """
    peers = table[(table["role"] == "peer") & (table["status"] == "ok") & table["case"].isin(ours["case"])]
    rivals = peers[peers.duplicated("case", keep=False)]
    if rivals.empty:
        return list(table["case"])
    won = rivals["impl"] == rivals["case"].map(ours.set_index("case")["best_peer"])
    strongest = won.groupby(rivals["impl"]).mean().idxmax()
    return list(table.loc[(table["impl"] == strongest) & (table["status"] != "failed"), "case"])


def draw(runs: Mapping[str, Results], standings: Mapping[tuple[str, str, str], Standing]) -> bytes:
    """`standings` is keyed by origin, notebook and run. Runs that share no line, being parts of one, look like one."""
    lines: dict[tuple[str, str], dict[str, Standing]] = {}
    drawn = {key: own for key, own in standings.items() if len(own.rows) or len(own.with_peer) or own.broken}
    for (origin, notebook, run), standing in (drawn or standings).items():
        lines.setdefault((origin, notebook), {})[run] = standing
    runs_per_line = max(map(len, lines.values()))
    colours = {name: _RUN_COLOURS[number % len(_RUN_COLOURS) * (runs_per_line > 1)] for number, name in enumerate(runs)}
    origins = list(dict.fromkeys(origin for origin, _ in lines))
    places = {line: number + HEADING_ROOM * origins.index(line[0]) for number, line in enumerate(lines)}
    top, bottom = -0.55 - HEADING_ROOM, max(places.values()) + 0.55
    with rc_context(STYLE):
        height = 1.15 + 0.2 * runs_per_line + (bottom - top) * (0.16 + 0.42 * runs_per_line)
        figure, (left, right) = plots.subplots(
            1, 2, height=height, sharey=True, width_ratios=(3, 2), gridspec_kw={"wspace": 0.07}
        )
        for line, own in lines.items():
            for place, (run, standing) in enumerate(own.items()):
                y = places[line] + 0.12 + (place - (len(own) - 1) / 2) * 0.85 / runs_per_line
                _draw_standing(left, right, standing, y, colours[run], 1 / runs_per_line)
            _label_line(left, places[line], own.values())
        for origin in origins:
            y = min(place for line, place in places.items() if line[0] == origin) - 0.5 - HEADING_ROOM
            for axes in (left, right):
                axes.axhspan(y, y + 0.8 * HEADING_ROOM, color="#e9ecef", linewidth=0, zorder=3)
            left.text(
                0.01,
                y + 0.4 * HEADING_ROOM,
                f"{origin.capitalize()} data",
                transform=left.get_yaxis_transform(),
                va="center",
                weight="bold",
            )
        left.set_yticks(list(places.values()), [notebook for _, notebook in lines], weight="bold", size=11, va="bottom")
        left.set(xscale="log", ylim=(bottom, top), xlabel="speed-up over the best peer")
        speedups = pd.concat([pd.Series([1.0]), *(standing.with_peer["speedup"] for standing in standings.values())])
        left.set_xlim(min(0.6, speedups.min() / 1.4), max(3, speedups.max() * 1.5))
        left.axvspan(left.get_xlim()[0], 1, color=LOSS, alpha=0.06, linewidth=0)
        left.axvline(1, color=INK, linewidth=1, zorder=1)
        plots.label_log_axis(left.xaxis, lambda value, _: f"{value:g}×")
        right.axvline(100, color=INK, linewidth=1, linestyle=(0, (4, 2)), zorder=1)
        right.set(xlim=(-3, np.clip(right.get_xlim()[1], 108, WIDEST_SHARE)), xlabel="share of the hardware's limit")
        right.set_xticks(range(0, 101, 25))
        right.xaxis.set_major_formatter("{x:g}%")
        for axes in (left, right):
            axes.grid(axis="y", visible=False)
            axes.tick_params(axis="y", length=0)
            axes.spines["left"].set_visible(False)
        dot: Any = {"linestyle": "none", "marker": "o"}
        keys = {
            f"{name}: {device_label(run.info)}": Line2D([], [], **dot, color=colours[name])
            for name, run in runs.items()
            if runs_per_line > 1
        } or {
            "one case": Line2D([], [], **dot, color=OURS, alpha=0.4, markersize=4),
            "a case that is not in the mean": Line2D([], [], **dot, color=MUTED, alpha=0.4, markersize=4),
            "a case that we lose": Line2D([], [], **dot, color=LOSS, markersize=4),
            "geometric mean (left), by total time (right)": Line2D([], [], linestyle="none", marker="D", color=OURS),
        }
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=2 if runs_per_line == 1 else 1)
        devices = " and ".join(dict.fromkeys(device_label(run.info) for run in runs.values()))
        if "CPU run" in devices:
            devices += ": on a CPU, this is the plain NumPy path and not the kernels"
        plots.add_heading(figure, "warpbook against the best peer and the hardware's limit", devices)
    return png_of(figure)


def _draw_standing(left: Axes, right: Axes, standing: Standing, y: float, colour: str, room: float) -> None:
    others = standing.with_peer.drop(standing.compared.index)["speedup"]
    _strip(left, y + 0.22 * room, others, np.nan, "×", MUTED, 0.04 * room)
    _strip(left, y, standing.compared["speedup"], standing.speedup, "×", colour, 0.09 * room)
    _strip(right, y, standing.rows["percent_of_limit"], standing.share, "%", colour, 0.09 * room)
    if standing.broken:
        left.text(0.01, y - 0.14, "FAILED", transform=left.get_yaxis_transform(), weight="bold", color=LOSS)


def _label_line(axes: Axes, y: float, standings: Collection[Standing]) -> None:
    """What the line's figure rests on."""
    peers = _main_peers(name for standing in standings for name in standing.compared["best_peer"])
    counts = list(dict.fromkeys(len(standing.compared) for standing in standings))  # one figure where runs agree
    cases = f"{' and '.join(map(str, counts))} case{'s' * (counts != [1])}"
    note = f"{cases} against {', '.join(peers[:2])}" if peers else "no peer to count"
    place: Any = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points", "ha": "right", "va": "top"}
    axes.annotate(textwrap.fill(note, 26, break_on_hyphens=False), (0, y), (-4, -1), **place, size=8, color=MUTED)


def _strip(
    axes: Axes, y: float, values: pd.Series[float], overall: float, unit: str, colour: str, reach: float
) -> None:
    edge = WIDEST_SHARE - 3 if unit == "%" else np.inf  # a share beyond the axis is drawn at its end
    values, place = values.clip(upper=edge), min(overall, edge)
    jitter = np.random.default_rng(0).uniform(-reach, reach, len(values))
    lost = (values < TIE) & (unit == "×")
    for chosen, shade, alpha in ((~lost, colour, 0.35), (lost, LOSS, 0.7)):
        axes.plot(values[chosen], y + jitter[chosen], "o", color=shade, alpha=alpha, markersize=4, markeredgewidth=0)
    if not np.isnan(overall):
        axes.plot(place, y, "D", color=colour, markersize=9, markeredgecolor="white", zorder=5)
        text = number(float(f"{overall:.2g}")) + unit
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.8, "alpha": 0.8}
        axes.annotate(text, (place, y), (0, 9), textcoords="offset points", ha="center", weight="bold", bbox=backing)
