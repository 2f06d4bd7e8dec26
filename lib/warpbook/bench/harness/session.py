"""One notebook's part in a run: its parameters, device and folder."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveInt

from warpbook.bench.harness import latest, limits, machine, parameters, privacy, records
from warpbook.bench.harness.cases import Work
from warpbook.bench.harness.timing import DeviceTimer, HostTimer, median_us
from warpbook.runtime.devices import choose_card

# The runner's settings reach the kernel in this variable, so that no executed notebook holds a path.
SETTINGS_VARIABLE = "WARPBOOK_RUN"
_INHERITED_DEVICE = os.environ.get("WARPBOOK_DEVICE", "")


class Settings(BaseModel):
    """What the command line decides for every notebook."""

    notebook: str | None = None
    out: str | None = None
    device: str | None = None
    trials: PositiveInt | None = None
    filter: str = ""
    impl: list[str] = []
    profile: bool = False
    progress_file: str | None = None


class Run:
    """What `start` returns. Notebooks use `xp`, `device`, `on_gpu`, `by_hand`, `limits`, `time_us` and `finish`."""

    def __init__(self, name: str, settings: Settings, values: dict[str, Any]) -> None:
        self.name, self.settings = name, settings
        card = choose_card(settings.device)
        self.on_gpu = card is not None
        history = shell().history_manager.input_hist_parsed if shell() else []
        self.by_hand = settings.notebook is None and not any(cell.startswith(parameters.INJECTED) for cell in history)
        self.device = "cpu" if card is None else f"cuda:{card.index}" if card.index else "cuda"
        self.xp: Any = np if card is None else sys.modules["cupy"]
        if card is not None:
            self.xp.cuda.Device(card.index).use()
        self.timer = HostTimer() if card is None else DeviceTimer(self.xp, card)
        self.monitor = machine.Monitor(self.xp)
        self.rows: dict[str, list[dict[str, Any]]] = {}  # by suite
        self._suites: dict[str, dict[str, Any]] = {}
        self._plots: dict[str, dict[str, str]] = {}
        self._status: Any = None
        self._status_shown = 0.0

        hardware = machine.hardware(self.xp)
        self.folder = self._claim_folder(hardware)
        # The runner has hashed the data already, once for all its notebooks.
        given = {"parameters": privacy.published(values)} if settings.notebook else privacy.described(values)
        date = datetime.now(UTC).isoformat(timespec="seconds")
        info = records.update_info(self.folder, name, **given, date=date, failure="did not reach its end")
        if "hardware" not in info:
            info = records.update_info(self.folder, date=date, hardware=hardware, **machine.software())
        elif info["hardware"]["name"] != hardware["name"]:
            raise ValueError(f"{self.folder} holds a run on {info['hardware']['name']}; choose another `out`")
        self.label, self._info = records.device_label(info), info

    def _claim_folder(self, hardware: dict[str, Any]) -> Path:
        """By hand, notebooks share the first folder that has no results of their name yet."""
        out = self.settings.out
        default = records.results_folder() / f"{records.slug(hardware['name']) if self.on_gpu else 'cpu'}-notebooks"
        for folder in records.numbered(Path(out).expanduser().resolve() if out else default):
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (folder / f"{self.name}.csv").touch(exist_ok=False)
                break
            if self.settings.notebook:  # the runner looks for the results in its own folder
                raise FileExistsError(f"{out} already holds results of {self.name}")
        records.write_csv(folder / f"{self.name}.csv", records.table_of([]))
        if shell() is not None and not self.settings.notebook:
            latest.remember(folder)
        return folder.resolve()

    def __repr__(self) -> str:
        return f"<{self.name} on {self.label}>"

    @cached_property
    def limits(self) -> dict[str, float]:
        """The device's measured and peak rates, found once per run."""
        if "limits" not in self._info:
            self.show_progress("measuring the limits")
            measured = limits.measure(self.xp, self.timer, machine.free_bytes(self.xp))
            self._info = records.update_info(self.folder, limits=measured)
            self.show_progress("")
        return dict(self._info["limits"])

    def times_too_fast(self, work: Work, time_us: float) -> float:
        """0 for a believable time. The rates are measured again first, since the device may have been busy."""
        if not limits.times_too_fast(work, time_us, self.limits, self.on_gpu):
            return 0
        again = limits.measure(self.xp, self.timer, machine.free_bytes(self.xp))
        best = {name: max(rate, again.get(name, 0)) for name, rate in self.limits.items()}
        return limits.times_too_fast(work, time_us, best, self.on_gpu)

    def time_us(self, call: Callable[[], Any]) -> float:
        """The median cold time of a call that gets no row, such as a floor to hold others against."""
        return median_us(self.timer, call)

    def record_rows(self, suite: str, rows: list[dict[str, Any]], **description: Any) -> None:
        self.rows[suite], self._suites[suite] = rows, description
        every_row = [row for rows in self.rows.values() for row in rows]
        records.write_csv(self.folder / f"{self.name}.csv", records.table_of(every_row))
        records.write_google_json(self.folder / f"{self.name}.json", every_row, self._info)
        records.update_info(self.folder, self.name, suites=self._suites)

    def record_plot(self, title: str, caption: str, png: bytes) -> None:
        """Saves a plot, in place of an earlier one of the same title."""
        first_choice = Path("plots", f"{self.name}-{records.slug(title)}")
        taken = {plot["file"] for other, plot in self._plots.items() if other != title}
        file = next(f for path in records.numbered(first_choice) if (f := f"{path.as_posix()}.png") not in taken)
        (self.folder / "plots").mkdir(exist_ok=True)
        (self.folder / file).write_bytes(png)
        self._plots[title] = {"file": file, "title": title, "caption": caption}
        records.update_info(self.folder, self.name, plots=list(self._plots.values()))

    def show_progress(self, text: str) -> None:
        """One line that is rewritten in place, in the runner's bar or in the notebook. "" clears it."""
        if text and monotonic() - self._status_shown < 0.2:
            return
        self._status_shown = monotonic() if text else 0.0
        if self.settings.progress_file:
            Path(self.settings.progress_file).write_text(text, "utf-8", errors="replace")
        elif shell() is not None:
            from IPython.display import display

            line = {"text/plain": text}
            self._status = self._status or display(line, raw=True, display_id=True)
            self._status.update(line, raw=True)
            self._status = self._status if text else None

    def finish(self) -> None:
        """Marks the notebook as complete, and fails it if a row of ours or the user's is wrong or failed."""
        records.update_info(self.folder, self.name, failure=None)
        table = records.table_of(row for rows in self.rows.values() for row in rows)
        broken = table[records.is_broken(table)]
        if len(broken) and self.settings.notebook is None:  # the runner gives its own verdict
            first = broken.iloc[0]
            raise AssertionError(
                f"{len(broken)} wrong or failed; the first is {first['impl']} on {first['case']}: {first['reason']}"
            )


_current: Run | None = None


def runner_settings() -> Settings:
    return Settings(**json.loads(os.environ.get(SETTINGS_VARIABLE, "{}")))


def shell() -> Any:
    """The IPython shell that we run in, or None."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def check_parameters() -> dict[str, Any]:
    """Validates the notebook's parameters, and rebinds each to its converted value."""
    if shell() is None:
        return {}
    namespace = shell().user_ns
    declared, passed = parameters.in_history(shell().history_manager.input_hist_parsed[:-1])
    given = {name: namespace[name] for name in [*declared, *passed] if name in namespace}
    values = parameters.validate(given, declared)
    namespace.update(values)
    return values


def start(name: str, *, device: str | None = None, out: str | os.PathLike[str] | None = None) -> Run:
    """Call it in the cell after the parameters: it checks them, picks the device and makes the folder.

    Results are saved under `name` in the folder `out`. Returns the run, which has `xp`, `device` and `finish`.

    >>> wb.bench.start("mine", device="cpu", out="results").device
    'cpu'
    """
    global _current
    values = check_parameters()
    chosen = {key: values[key] for key in parameters.COMMON if values.get(key)}
    chosen |= {key: str(value) for key, value in (("device", device), ("out", out)) if value}
    settings = Settings(**chosen | runner_settings().model_dump(exclude_defaults=True))
    if shell() is not None:  # calls on host arrays follow, until the cell is run again with another device
        os.environ["WARPBOOK_DEVICE"] = settings.device or _INHERITED_DEVICE
    _current = Run(settings.notebook or name, settings, values)
    if shell() is not None and not settings.notebook:  # the runner names the folder itself
        print(f"Results go to {_current.folder.parent.name}/{_current.folder.name}")
    return _current


def current(name: str) -> Run:
    """The run that was started last, else a new one of this name."""
    return _current or start(name)
