"""The hardware's limits, measured in the run that is held against them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from warpbook.bench.cases import Work
from warpbook.bench.timing import HostTimer, median_us


def measure(xp: Any, timer: HostTimer, free_bytes: int) -> dict[str, float]:
    on_gpu = xp is not np
    size = min(2**30 if on_gpu else 2**26, free_bytes // 8)
    limits = {"copy_gb_per_s": 2 * size / _copy_us(xp, timer, size) / 1e3}
    for unit in ("float16", "float32", "float64") if on_gpu else ("float32", "float64"):
        limits[f"{unit}_tflop_per_s"] = _product_rate(xp, timer, unit, 8192 if on_gpu else 512)
    if on_gpu:
        size = min(size, 2**26)
        pinned = np.frombuffer(xp.cuda.alloc_pinned_memory(size), np.uint8, size)
        target, stream = xp.empty(size, np.uint8), xp.cuda.get_current_stream()
        time_us = min(timer.cold_us(lambda: target.set(pinned, stream), 1, 50) for _ in range(7))
        limits["bus_gb_per_s"] = size / time_us / 1e3
    return {name: float(f"{rate:.4g}") for name, rate in limits.items()}


def _copy_us(xp: Any, timer: HostTimer, size: int) -> float:
    source = xp.arange(size // 8, dtype=np.int64)
    target = xp.empty_like(source)
    return median_us(timer, lambda: xp.copyto(target, source), 7)


def _product_rate(xp: Any, timer: HostTimer, dtype: str, largest: int) -> float:
    """Grows a product until it fills the device or takes long, as float64 does on a small card."""
    size, best, time_us = largest // 4, 0.0, 0.0
    while size <= largest and time_us < 2000:
        # Random operands: tensor cores draw less power, and so run faster, on zeros.
        a, b = (xp.random.default_rng(0).random((2, size, size), np.float32) - 0.5).astype(dtype)
        c = xp.empty_like(a)
        time_us = median_us(timer, lambda a=a, b=b, c=c: xp.matmul(a, b.T, out=c), 5)  # type: ignore[misc]
        best = max(best, 2 * size**3 / time_us / 1e6)
        size *= 2
    return best


def limit_us(work: Work, limits: Mapping[str, float]) -> float:
    """The least time in which this device could do the work."""
    passes, rate = work.passes, limits.get(f"{work.unit}_tflop_per_s")
    if rate is None or (rate / passes < limits["float32_tflop_per_s"] and work.unit == "float16"):
        passes, rate = 1, limits["float32_tflop_per_s"]  # no tensor cores, or slow ones
    return max(
        work.bytes / limits["copy_gb_per_s"] / 1e3,
        work.flops * passes / rate / 1e6,
        work.transferred / limits.get("bus_gb_per_s", np.inf) / 1e3,
        work.floor_us,
    )
