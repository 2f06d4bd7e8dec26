"""A suite: cases × implementations, each checked and then timed, into one table."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

import pandas as pd

from warpbook.bench.harness import implementation, limits, machine, records, session
from warpbook.bench.harness.cases import Case, Work, Wrong, call_by_name, label, missing
from warpbook.bench.harness.checking import Referee, Rules
from warpbook.bench.harness.implementation import Implementation, Trial, verdict
from warpbook.bench.harness.parameters import unknown
from warpbook.bench.harness.timing import Series
from warpbook.bench.report import plots
from warpbook.runtime.checks import one_of

Row = dict[str, Any]
SAVE_EVERY_S = 5  # what a killed kernel loses at most


class Suite:
    """One operation on a list of cases. docs/benchmarking.md describes every argument.

    `inputs` returns a dict, whose values each implementation is called with, in order. All other
    callbacks name what they want: a parameter of the case, an input, `case`, `output` or `expected`.

    >>> run = wb.bench.start("sums", device="cpu", out="results")
    >>> suite = wb.bench.Suite(
    ...     "sum",
    ...     wb.bench.grid(size=[10, 1000]),
    ...     inputs=lambda size: {"x": np.ones(size)},
    ...     check=lambda output, size: output == size,
    ...     work=lambda size: wb.bench.Work(bytes=8 * size),
    ...     samples=3,
    ... )
    >>> suite.add("mine", np.sum)
    >>> suite.run()["status"].tolist()
    ['ok', 'ok']
    """

    def __init__(
        self,
        name: str,
        cases: Iterable[Case],
        *,
        inputs: Callable[..., Mapping[str, Any]],
        check: Callable[..., Any],
        work: Callable[..., Work],
        oracle: Callable[..., Any] | None = None,
        vary: Callable[..., Mapping[str, Any]] | None = None,
        memory: Callable[..., float] | None = None,
        writes: Sequence[str] = (),
        warmups: int = 1,
        samples: int | None = None,
        batch: int = 1,
        keep_samples: bool = False,
        headline: bool = True,
        extensible: bool = True,
        profile: bool = True,
        origin: str = "synthetic",
    ) -> None:
        one_of(origin, "origin", records.ORIGINS)
        self.name, self._origin = name, origin
        self._run = session.current(name)
        self._cases = {label(name, case): dict(case) for case in cases}
        self._case_columns = list(dict.fromkeys(key for case in self._cases.values() for key in case))
        if clash := set(self._case_columns) & {*records.COLUMNS, *records.TRAILING}:
            raise ValueError(f"a case's parameter may not be called {clash.pop()!r}: every table has that column")
        self._inputs, self._work, self._memory = inputs, work, memory
        self._rules = Rules(check, oracle, vary, [writes] if isinstance(writes, str) else list(writes))
        self._warmups, self._samples, self._batch, self._keep_samples = warmups, samples, batch, keep_samples
        self._headline, self._profile = headline, profile and self._run.settings.profile
        self._implementations: dict[str, Implementation] = {}
        self._from_command_line = self._run.settings.impl if extensible else []
        self._measured: set[str] = set()
        self._rows: dict[str, dict[str, Row]] = {}  # by case and implementation
        self._plots: dict[str, Callable[[], None]] = {}
        self._missing: list[str] = []  # cases that an interrupted `run` did not reach

    def add(self, name: str, function: Callable[..., Any], **options: Any) -> None:
        """Enters an implementation, or replaces the one of that name. Only `function` is timed.

        The options are `peer`, `exact`, `setup`, `reset`, `result`, `columns`, `when`, `work`, `arrays`, `cpu`,
        `transfers`, `samples` and `once`.
        """
        impl = Implementation(name, function, **options)
        one_of(impl.arrays, "arrays", ("numpy", "torch", None))
        if name in self._implementations:
            self._forget(name)
        self._implementations[name] = impl

    def remove(self, name: str) -> None:
        """Withdraws an implementation, with its rows and its part in the saved plots."""
        if name not in self._implementations:
            raise unknown("implementation", name, self._implementations)
        del self._implementations[name]
        self._forget(name)
        self._redraw()

    def _forget(self, name: str) -> None:
        self._measured.discard(name)
        for rows in self._rows.values():
            rows.pop(name, None)
            records.add_speedups(rows.values())
        if self._rows:
            self._save()

    def _redraw(self) -> None:
        for draw in self._plots.values():
            draw()

    def run(self) -> pd.DataFrame:
        """Measures what was added since the last call (else everything), saves the table and redraws the plots."""
        for impl in map(implementation.load, self._from_command_line):
            if self._implementations.setdefault(impl.name, impl) is not impl:
                raise ValueError(f"--impl: the name {impl.name!r} is taken; rename the function")
        added = list(self._implementations.values())
        implementations = [impl for impl in added if impl.name not in self._measured] or added
        chosen = [name for name in self._cases if re.search(self._run.settings.filter, name)]
        saved_at, self._missing = monotonic(), chosen
        try:
            for number, name in enumerate(chosen):
                self._run.limits  # noqa: B018 - measured before any inputs take the memory
                self._run.show_progress(f"{number + 1}/{len(chosen)} {name}")
                rows = self._rows.setdefault(name, {})
                rows.update({row["impl"]: row for row in self._run_case(name, implementations)})
                records.add_speedups(rows.values())
                self._missing = chosen[number + 1 :]
                if monotonic() - saved_at > SAVE_EVERY_S:
                    self._save()
                    saved_at = monotonic()
        finally:
            self._run.show_progress("")
            self._save()
        self._measured.update(impl.name for impl in implementations)
        self._redraw()
        return self.table

    @property
    def table(self) -> pd.DataFrame:
        """One row per case and implementation."""
        table = records.table_of(self._all_rows())
        return table if len(table) else table.reindex(columns=[*table.columns, *self._case_columns])

    @property
    def samples(self) -> pd.DataFrame:
        """With `keep_samples`, one row per sample."""
        samples = [
            (row["case"], row["impl"], number, *times)
            for row in self._all_rows()
            for number, times in enumerate(zip(*row.get("_samples", {}).values(), strict=True))
        ]
        return pd.DataFrame(samples, columns=["case", "impl", "sample", "time_us", "host_time_us"])

    def summary(self, *columns: str) -> None:
        """Shows the table as people read it: a line per case, a column of `columns` per implementation."""
        plots.show_summary(self.table, self._case_columns, columns or ("time_us",), self._run.label)

    def plot(
        self,
        x: str | Sequence[str],
        y: str = "time_us",
        *,
        title: str,
        caption: str = "",
        panels: str | None = None,
        where: Mapping[str, Any] | Callable[[pd.DataFrame], Any] | None = None,
        kind: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """Shows and saves `y` against `x` as "lines", "points" or "bars", with the limit where `y` has one."""
        chart = plots.Chart([x] if isinstance(x, str) else list(x), y, panels, where, kind, labels or {})

        def draw() -> None:
            if (figure := chart.draw(table := self.table)) is not None:
                plots.publish(figure, title, caption, chart.constants(table, self._case_columns))

        self._plots[title] = draw
        draw()

    def _save(self) -> None:
        description = {"headline": self._headline, "origin": self._origin, "axes": self._case_columns}
        self._run.record_rows(self.name, self._all_rows(), **description, missing=len(self._missing))

    def _all_rows(self) -> list[Row]:
        return [row for rows in self._rows.values() for row in rows.values()]

    def _run_case(self, name: str, implementations: list[Implementation]) -> list[Row]:
        case = self._cases[name]
        values = {"case": case, **case}
        trials = [
            Trial(impl, self._blank_row(name, impl), self._run.on_gpu)
            for impl in implementations
            if impl.when is None or call_by_name(impl.when, values)
        ]
        if not trials:
            return []
        try:
            self._require_memory(values)
            inputs = call_by_name(self._inputs, values)
            if not isinstance(inputs, Mapping):
                raise TypeError(f"inputs returned a {type(inputs).__name__}; it must return a dict of named inputs")
            work = call_by_name(self._work, {**values, **inputs})
            referee = Referee(self._run, self._rules, case, inputs)
        except Exception as error:
            outcome = verdict(error, excusable=True)
            return [trial.row | outcome for trial in trials]
        referee.check_first_calls(trials)
        if self._run.on_gpu:
            machine.wait_for_idle_threads()
        for on_cpu in (False, True):  # apart, since a CPU library's idle threads spin and would slow our launches
            self._time_all([trial for trial in trials if trial.ok and trial.impl.cpu == on_cpu], work, referee)
        return [trial.row for trial in trials]

    def _blank_row(self, name: str, impl: Implementation) -> Row:
        device = "cpu" if impl.cpu else self._run.device
        traits = {"suite": self.name, "role": impl.role, "exact": impl.exact, "transfers": impl.transfers}
        return {"case": name, "impl": impl.name, "device": device, "status": "ok", **self._cases[name], **traits}

    def _require_memory(self, values: Mapping[str, Any]) -> None:
        if self._memory is not None:
            needed = call_by_name(self._memory, values)
        else:
            needed = 0 if missing(self._work, values) else call_by_name(self._work, values).bytes
        machine.release_cached_memory(self._run.xp)
        if needed > 1e8 and needed > (free := machine.free_bytes(self._run.xp)):
            raise MemoryError(f"needs {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")

    def _time_all(self, trials: list[Trial], work: Work, referee: Referee) -> None:
        """Every sample of a newcomer's is checked. Of ours and the peers', the last is."""
        series = {trial: self._series(trial) for trial in trials}
        checked = {trial: partial(referee.checked_sample, trial, series[trial]) for trial in trials}
        for trial in trials:
            with trial.guarded(), referee.watching(trial):
                if trial.impl.once:
                    series[trial].end_with(*trial.first_call_us)
                else:
                    series[trial].warm_up(self._warmups, trial.first_call_us)
        while unfinished := [trial for trial in trials if trial.ok and not series[trial].done]:
            for trial in unfinished:
                with trial.guarded():
                    series[trial].take_turn(checked[trial] if trial.distrusted else None)
        for trial in (trial for trial in trials if trial.ok):
            own_work = call_by_name(trial.impl.work, referee.values) if trial.impl.work else work
            with trial.guarded():
                if trial.distrusted:
                    referee.probe(trial, series[trial])
                elif not series[trial].slow:
                    series[trial].add(checked[trial]())
                self._fill_row(trial.row, series[trial], own_work)
                if self._profile:
                    call = trial.prepare()
                    with self._run.timer.profiled(f"{trial.row['case']}/{trial.impl.name}"):
                        call()

    def _series(self, trial: Trial) -> Series:
        impl = trial.impl
        fixed = self._run.settings.trials or impl.samples or self._samples
        return Series(
            self._run.timer,
            trial.prepare,
            self._run.monitor.disturbances,
            repeatable=impl.reset is None,
            on_device=self._run.on_gpu and not impl.cpu and not impl.transfers,
            peer=impl.peer,
            fixed=fixed - (not trial.distrusted) if fixed else None,  # the checked sample comes last
            may_stop_early=not self._run.settings.trials,
            batch=1 if impl.reset else self._batch,
            paired=self._keep_samples,
        )

    def _fill_row(self, row: Row, series: Series, work: Work) -> None:
        columns = series.columns()
        did_the_work = not row.get("reason")  # an inexact row that missed the check has no floor
        if did_the_work and (times := self._run.times_too_fast(work, columns["time_us"])):
            raise Wrong(f"is {times:,.1f} times as fast as the hardware allows, unless `work` counts too much")
        row.update(columns)
        row.update(work.throughputs(row["time_us"]))
        if did_the_work and (limit_us := limits.limit_us(work, self._run.limits)):
            row.update(limit_us=limit_us, percent_of_limit=100 * limit_us / row["time_us"])
        if row["device"] != "cpu":
            row["disturbed"] = " ".join(sorted(series.disturbances or self._run.monitor.disturbances()))
        if self._keep_samples:
            kept = {"samples_us": series.times, "host_samples_us": series.host_times or series.times}
            row["_samples"] = {name: [round(time, 2) for time in times] for name, times in kept.items()}
