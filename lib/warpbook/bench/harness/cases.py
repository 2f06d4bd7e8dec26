"""Cases: the dicts of parameters that a suite runs, their labels and the work in them."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from warpbook.runtime.checks import one_of

Case = Mapping[str, Any]


class Skip(Exception):
    """Raised to leave a case or an implementation out. The row keeps the reason.

    >>> raise wb.bench.Skip("needs a GPU")
    Traceback (most recent call last):
    warpbook.bench.Skip: needs a GPU
    """


class Wrong(AssertionError):
    """Raised by a check. Keyword arguments, such as `recall=0.9`, become columns of the row.

    >>> wb.bench.Wrong("misses neighbours", recall=0.9).columns
    {'recall': 0.9}
    """

    def __init__(self, reason: str, **columns: Any) -> None:
        super().__init__(reason)
        self.columns = columns


@dataclass(frozen=True, kw_only=True)
class Work:
    """What one call must do at least. The slowest of these at the measured rates is its limit.

    `bytes` move through device memory, `flops` take `passes` operations each on `unit`, and `transferred` bytes cross
    the bus. `floor_us` is a limit measured some other way, and `rates` names further amounts to show per second.

    >>> wb.bench.Work(bytes=2e9).throughputs(time_us=1000)
    {'gb_per_s': 2000.0}
    """

    bytes: float = 0
    flops: float = 0
    unit: str = "float32"
    passes: float = 1
    transferred: float = 0
    floor_us: float = 0
    rates: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        one_of(self.unit, "unit", ("float16", "float32", "float64"))

    def throughputs(self, time_us: float) -> dict[str, float]:
        """Each amount per second, by column, for a call that took `time_us`."""
        amounts = {"gb_per_s": self.bytes / 1e9, "tflop_per_s": self.flops / 1e12, **self.rates}
        return {name: amount / time_us * 1e6 for name, amount in amounts.items() if amount}


def grid(**axes: Any) -> list[dict[str, Any]]:
    """Every combination of the axes, as a list of cases. An axis that is not a list stays fixed.

    >>> wb.bench.grid(rows=[10, 100], dim=8)
    [{'rows': 10, 'dim': 8}, {'rows': 100, 'dim': 8}]
    """
    values = [axis if isinstance(axis, list | range) else [axis] for axis in axes.values()]
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*values)]


def label(suite: str, case: Case) -> str:
    return "/".join([suite, *(f"{name}:{value}" for name, value in case.items())])


def missing(function: Callable[..., Any], values: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in values
        and parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]


def call_by_name(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    """Calls a function with those of the values that its parameters name."""
    if absent := missing(function, values):
        name = getattr(function, "__name__", "a function")
        raise TypeError(f"{name} asks for {absent[0]!r}; it can have: {', '.join(values)}")
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return function(**{k: v for k, v in values.items() if k != "case" or k in parameters})
    return function(**{name: values[name] for name in parameters if name in values})
