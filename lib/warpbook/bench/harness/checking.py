"""Checks the answers to one case: each implementation's first, and those of its timed calls, on inputs that change."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from warpbook.bench.harness import arrays, machine
from warpbook.bench.harness.cases import Case, Wrong, call_by_name
from warpbook.bench.harness.implementation import Trial, one_line
from warpbook.bench.harness.session import Run
from warpbook.bench.harness.timing import Series

KEPT_OUTPUT_BYTES = 1 << 28  # a larger output of ours or a peer's is neither copied nor kept
LEFT_RUNNING = "left work running on another stream or thread"
Values = Mapping[str, Any]


@dataclass(frozen=True)
class Rules:
    """The arguments of `Suite` that say what a right answer is."""

    check: Callable[..., Any]
    oracle: Callable[..., Any] | None
    vary: Callable[..., Values] | None
    writes: Sequence[str]


@dataclass
class Change:
    """New values for some inputs, and once the oracle has seen them, all that a check can ask for."""

    inputs: Values
    values: Values | None = None


class Answer:
    """What a call returned, and a copy of it from the moment at which the clock stopped."""

    def __init__(self, trial: Trial, call: Callable[[], Any], written: str | None) -> None:
        self.call, self._trial, self._written = call, trial, written
        self.live: Any = None
        self.copy: Any = None

    def __call__(self) -> None:
        self.live = None  # so that the calls of a batch reuse one block of memory
        self.live = self.call()

    def freeze(self) -> None:
        if self.live is None and self._written is not None:
            self.live = self._trial.values[self._written]
        self.copy = arrays.copied(self.live, None if self._trial.distrusted else KEPT_OUTPUT_BYTES)


class Referee:
    """Holds one case's inputs. Its methods raise `Wrong`, and leave the inputs as they found them."""

    def __init__(self, run: Run, rules: Rules, case: Case, inputs: Values) -> None:
        self._run, self._rules, self._case, self._inputs = run, rules, case, inputs
        self._originals = {name: inputs[name].copy() for name in rules.writes}
        self._written = "out" if "out" in inputs else next(iter(rules.writes), None)
        self._read_only = {name: value for name, value in inputs.items() if name not in ("out", *rules.writes)}
        self.values = self._with_expected()
        self._shared: Change | None = None

    def check_first_calls(self, trials: Sequence[Trial]) -> None:
        kept = []  # so that no allocator hands a right answer to the next `empty`
        for trial in trials:
            with trial.guarded(), self.watching(trial):
                self._clear()
                trial.set_up(self._case, self._inputs)
                answer = Answer(trial, trial.prepare(), self._written)
                is_timed = trial.impl.once and not trial.distrusted  # and poisoning waits at every allocation
                with contextlib.nullcontext() if is_timed else arrays.poisoned_allocations(self._run.xp):
                    trial.first_call_us = self._run.timer.wall_us(answer, 1, after=answer.freeze)
                trial.describe(answer.live, answer.call)
                self._judge(trial, answer, self.values)
                if getattr(answer.live, "nbytes", 0) < KEPT_OUTPUT_BYTES:
                    kept.append(answer)
                del answer

    def watching(self, trial: Trial) -> contextlib.AbstractContextManager[None]:
        """Only a newcomer's function is watched, since a copy of the largest inputs would not fit."""
        return arrays.inputs_unchanged(self._read_only if trial.distrusted else {})

    def checked_sample(self, trial: Trial, series: Series) -> float:
        """The time of a call whose answer is right. A newcomer gets new inputs each time; the others share one set."""
        if trial.distrusted:
            change = self._change()
        elif self._rules.vary is None and trial.impl.reset is None:
            return series.sample()  # calls may build on each other, as adds to one index do, so only the first is known
        elif trial.sees_changes:
            change = self._shared = self._shared or self._change()
        else:
            change = Change({}, self.values)
        with self._changed(change) as old:
            change.values = change.values or self._with_expected()
            answer, time_us = self._time(trial, series, old, change.inputs)
            self._judge(trial, answer, change.values, "a timed call on new inputs" if old else "a timed call")
        if self._rules.writes and series.batch > 1:  # only one call's update can be checked
            return series.sample()
        return time_us

    def probe(self, trial: Trial, series: Series) -> None:
        """In a suite that does not say how its inputs may vary: scales them, and looks for the old answer.

        Scaled inputs may break a rule of the operation's, so no other fault counts.
        """
        if self._rules.vary is not None or not trial.impl.exact:
            return
        self._clear()
        change = Change(arrays.scaled({name: value for name, value in self._inputs.items() if name != "out"}))
        with self._changed(change) as old:
            try:
                values = self._with_expected()
                answer, _ = self._time(trial, series, old, change.inputs)
            except Exception:
                return
            if self._passes(trial, answer, values):
                return
            if self._was_unfinished(answer):
                raise Wrong(LEFT_RUNNING)
        if self._passes(trial, answer, self.values):
            raise Wrong("gave the old answer for new inputs: it remembers, or does not wait for the current stream")

    def _change(self) -> Change:
        if self._rules.vary is None:
            return Change({}, self.values)
        self._clear()
        return Change(call_by_name(self._rules.vary, self.values))

    def _with_expected(self) -> Values:
        values = {"case": self._case, **self._case, **self._inputs}
        if self._rules.oracle is not None:
            values["expected"] = call_by_name(self._rules.oracle, values)
        return values

    def _put(self, values: Values) -> None:
        for name, value in values.items():
            self._inputs[name][...] = value

    def _clear(self) -> None:
        self._put(self._originals)
        if "out" in self._inputs and "out" not in self._originals:
            arrays.poison(self._inputs["out"])

    @contextlib.contextmanager
    def _changed(self, change: Change) -> Iterator[Values]:
        """In place, so that an answer cannot be filed under an address. Yields the old values."""
        self._clear()
        old = {name: self._inputs[name].copy() for name in change.inputs}
        try:
            self._put(change.inputs)
            yield old
        finally:
            self._put(old)

    def _time(self, trial: Trial, series: Series, old: Values, new: Values) -> tuple[Answer, float]:
        if not trial.sees_changes and (new or self._rules.writes):
            trial.set_up(self._case, self._inputs)
        answer = Answer(trial, trial.prepare(), self._written)
        if trial.impl.reset is not None:  # it may have written into them
            old = new = {}
        with self.watching(trial):
            if self._run.on_gpu and series.is_easily_disturbed:
                machine.wait_for_idle_threads()
            # The new values arrive as the clock starts, so work on a stream that does not wait reads the old ones.
            self._put(old)
            self._run.timer.drain()
            count = 1 if self._rules.writes else series.batch
            return answer, series.measure(answer, count, partial(self._put, new), answer.freeze)

    def _columns(self, trial: Trial, answer: Answer, values: Values) -> Values:
        if answer.copy is None:
            raise Wrong("returned nothing")
        if isinstance(answer.copy, Iterator):
            raise Wrong("returned an iterator, whose work is still to do")
        output = arrays.convert(trial.result(answer.copy, answer.call), self._run.xp.__name__)
        history = values.get("history", trial.history)
        outcome = call_by_name(self._rules.check, {**values, "output": output, "history": history})
        if not isinstance(outcome, Mapping) and outcome is not None and not outcome:
            raise Wrong("failed the check")
        return outcome if isinstance(outcome, Mapping) else {}

    def _passes(self, trial: Trial, answer: Answer, values: Values) -> bool:
        try:
            self._columns(trial, answer, values)
        except Exception:
            return False
        return True

    def _was_unfinished(self, answer: Answer) -> bool:
        machine.wait_for_idle_threads()  # which also keeps a stray thread from spoiling the next row
        self._run.timer.drain()
        return not arrays.same(answer.live, answer.copy)

    def _judge(self, trial: Trial, answer: Answer, values: Values, which: str = "") -> None:
        try:
            columns = self._columns(trial, answer, values)
        except AssertionError as error:
            if trial.distrusted and self._was_unfinished(answer):
                raise Wrong(LEFT_RUNNING) from None
            reason = one_line(error) or "failed the check"
            reason = f"{which}: {reason}" if which else reason
            if trial.distrusted or not trial.row.get("reason"):
                trial.row.update(_plain(getattr(error, "columns", {})), reason=reason)
            if trial.impl.exact or answer.copy is None:
                raise Wrong(reason) from None
        else:
            if trial.distrusted or not which:
                trial.row.update(_plain(columns))


def _plain(columns: Values) -> dict[str, Any]:
    """Python numbers in place of the 0-d arrays that reductions return."""
    return {name: value.item() if getattr(value, "ndim", None) == 0 else value for name, value in columns.items()}
