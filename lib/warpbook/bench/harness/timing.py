"""Times calls: cold between events on a GPU, else on the host's clock, until the noise is low."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import kernel

LOW_NOISE = 0.01  # noise at which more samples would not move a median by anything that matters
SAMPLES_PER_TURN = 5  # implementations take turns, so that a drifting clock treats them alike
SLOW_US = 50_000  # a peer this slow is sampled once: a launch is nothing beside it, and `compare` never judges it
SHORTEST_HOLD_US, LONGEST_HOLD_US = 30, 2000
STEP_US = 400  # what a host takes to queue the steps before and after a checked call
HOST_WINDOW_S = 0.5  # a host's speed wanders, so that samples taken close together agree too well
PEER_HOST_WINDOW_S = 0.1
Step = Callable[[], None] | None  # untimed, right before the clock starts or right after it stops


class HostTimer:
    """The host's clock, with nothing left running before or after."""

    waited_for_host = False  # whether the GPU could have been waiting for the host during the last cold sample

    def drain(self) -> None:
        """Waits for all queued work."""

    def wall_us(
        self, call: Callable[[], Any], count: int = 1, before: Step = None, after: Step = None
    ) -> tuple[float, float]:
        """Per call, back to back: the time until the work is done, and until the call returns."""
        if before:
            before()
        self.drain()
        start = perf_counter()
        for _ in range(count):
            call()
        queued = perf_counter()
        self.drain()
        done = perf_counter()
        if after:
            after()
        return (done - start) / count * 1e6, (queued - start) / count * 1e6

    def cold_us(
        self, call: Callable[[], Any], count: int, enqueue_us: float, before: Step = None, after: Step = None
    ) -> float:
        return self.wall_us(call, count, before, after)[0]

    @contextlib.contextmanager
    def profiled(self, name: str) -> Iterator[None]:
        yield


class DeviceTimer(HostTimer):
    """CUDA events around a call that starts with a flushed L2 and is already queued."""

    def __init__(self, cupy: Any, card: Card) -> None:
        self._cuda = cupy.cuda
        self._device = cupy.cuda.Device()
        self._flush = cupy.empty(2 * card.l2_bytes, np.uint8)
        self._hold = kernel(card, Path(__file__).parent / "kernels/timing.cu", "hold")
        self._start, self._stop = cupy.cuda.Event(), cupy.cuda.Event()

    def drain(self) -> None:
        self._device.synchronize()

    def hold(self, microseconds: float) -> None:
        self._hold(1, int(microseconds * 1000))

    def cold_us(
        self, call: Callable[[], Any], count: int, enqueue_us: float, before: Step = None, after: Step = None
    ) -> float:
        stream = self._cuda.get_current_stream()
        hold_us = min(2 * count * enqueue_us + SHORTEST_HOLD_US, LONGEST_HOLD_US)
        if before:  # the host does its queueing first, so that this step comes as late as it can
            self.hold(hold_us + STEP_US)
            before()
        self._flush.data.memset_async(0, self._flush.nbytes, stream)
        self.hold(SHORTEST_HOLD_US if before else hold_us)
        self._start.record(stream)
        for _ in range(count):
            call()
        self._stop.record(stream)
        self.waited_for_host = self._start.done
        if after:
            after()
        self.drain()
        return float(self._cuda.get_elapsed_time(self._start, self._stop)) * 1000 / count

    @contextlib.contextmanager
    def profiled(self, name: str) -> Iterator[None]:
        self.drain()
        self._cuda.runtime.profilerStart()
        self._cuda.nvtx.RangePush(name)
        try:
            yield
            self.drain()
        finally:
            self._cuda.nvtx.RangePop()
            self._cuda.runtime.profilerStop()


def noise_of(samples: list[float]) -> float:
    """The interquartile range over the median."""
    if len(samples) < 2:
        return 0.0
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return (high - low) / median if median else 0.0


@dataclass
class Series:
    """The samples of one implementation on one case."""

    timer: HostTimer
    prepare: Callable[[], Callable[[], Any]]  # untimed; returns the call to time
    watch: Callable[[], set[str]] = set  # what disturbs the device now
    repeatable: bool = True  # False if every call needs its own `prepare`
    on_device: bool = True
    peer: bool = False
    fixed: int | None = None
    may_stop_early: bool = True  # whether a slow peer may have fewer than the `fixed` samples
    batch: int = 1
    paired: bool = False  # take a host-clock sample beside each device sample
    times: list[float] = field(default_factory=list)
    host_times: list[float] = field(default_factory=list)
    disturbances: set[str] = field(default_factory=set)
    enqueue_us: float = 0.0
    spent_s: float = 0.0
    slow: bool = False  # whether one call, on the host's clock, is the only sample
    _waited_for_host: int = 0  # samples
    _back_to_back_us: float = 0.0

    def warm_up(self, calls: int, first_call_us: tuple[float, float] = (math.inf, math.inf)) -> None:
        for _ in range(calls - 1):
            self.prepare()()
        wall, self.enqueue_us = self.timer.wall_us(self.prepare())
        self._back_to_back_us = wall
        quicker = min(first_call_us, (wall, self.enqueue_us))  # either may have compiled or allocated
        if self.peer and quicker[0] > SLOW_US and self.may_stop_early:
            self.end_with(*quicker)
        elif self.on_device and self.repeatable and wall < 1000:
            count = min(20, int(2000 / max(wall, 1)))
            bursts = [self.timer.wall_us(self.prepare(), count) for _ in range(3)]
            self._back_to_back_us = statistics.median(done for done, _ in bursts)
            self.enqueue_us = statistics.median(queued for _, queued in bursts)
        elif self.on_device and wall < 20_000:  # a first warm call may still be growing the pool
            self._back_to_back_us, self.enqueue_us = self.timer.wall_us(self.prepare())

    def end_with(self, wall_us: float, enqueue_us: float) -> None:
        self.times, self.fixed, self.slow = [wall_us], 1, True
        self._back_to_back_us, self.enqueue_us = wall_us, enqueue_us

    @property
    def is_easily_disturbed(self) -> bool:
        """Whether a busy host would move the median: the samples are very few, or include the host's work."""
        if self.peer or not self.times:
            return len(self.times) < 2
        return not self.on_device or self._waited_for_host > len(self.times) / 2

    @property
    def done(self) -> bool:
        count = len(self.times)
        if self.fixed is not None:
            return count >= self.fixed
        least = 3 if self.peer else 5
        if self._waited_for_host > count / 2:
            return count >= least and self.spent_s > (PEER_HOST_WINDOW_S if self.peer else HOST_WINDOW_S)
        if count < 10:
            return count >= least and self.spent_s > (0.03 if self.peer else 0.15)
        noise = noise_of(self.times)
        # `compare` judges all but peers, so a noisy median of theirs is worth more time.
        budget_s = 0.1 if noise > 3 * LOW_NOISE and not self.peer else 0.03
        return count >= 200 or self.spent_s > budget_s or noise < LOW_NOISE

    def measure(self, call: Callable[[], Any], count: int, before: Step = None, after: Step = None) -> float:
        if self.on_device:
            return self.timer.cold_us(call, count, self.enqueue_us, before, after)
        return self.timer.wall_us(call, count, before, after)[0]

    def sample(self) -> float:
        return self.measure(self.prepare(), self.batch)

    def add(self, time_us: float) -> None:
        self.times.append(time_us)
        if self.on_device:
            self._waited_for_host += self.timer.waited_for_host
            if self.paired:
                self.host_times.append(self.timer.wall_us(self.prepare(), self.batch)[0])

    def take_turn(self, sample: Callable[[], float] | None = None) -> None:
        start = perf_counter()
        for _ in range(SAMPLES_PER_TURN):
            if self.done:
                break
            self.add((sample or self.sample)())
            self.spent_s += (now := perf_counter()) - start
            start = now
        self.disturbances |= self.watch()

    def columns(self) -> dict[str, float]:
        median = statistics.median(self.times)
        host = {"host_time_us": self._back_to_back_us, "enqueue_us": self.enqueue_us}
        return {
            "time_us": median,
            "noise": noise_of(self.times),
            "samples": len(self.times),
            **(host if self.on_device else {"host_time_us": median}),
        }


def median_us(timer: HostTimer, call: Callable[[], Any]) -> float:
    series = Series(timer, lambda: call)
    series.warm_up(2)
    while not series.done:
        series.take_turn()
    return statistics.median(series.times)
