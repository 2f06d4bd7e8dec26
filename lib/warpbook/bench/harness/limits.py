"""The hardware's limits, measured in the run that is held against them."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from warpbook.bench.harness import machine
from warpbook.bench.harness.cases import Work
from warpbook.bench.harness.timing import HostTimer

# How far an honest time can fall below the limit. A GPU's L2 is about twice as fast as its memory. A CPU's rates are
# NumPy's, perhaps on one core, and its caches are not flushed.
GPU_MARGIN, CPU_MARGIN = 2, 10 * (os.cpu_count() or 1)


def measure(xp: Any, timer: HostTimer, free_bytes: int) -> dict[str, float]:
    on_gpu = xp is not np
    source = xp.arange(min(2**30 if on_gpu else 2**26, free_bytes // 8) // 8, dtype=np.int64)
    target = xp.empty_like(source)
    limits = {"copy_gb_per_s": 2 * source.nbytes / _best_us(timer, partial(xp.copyto, target, source)) / 1e3}
    for unit in ("float16", "float32", "float64") if on_gpu else ("float32", "float64"):
        limits[f"{unit}_tflop_per_s"] = _product_rate(xp, timer, unit, (2048, 4096, 8192) if on_gpu else (768,))
    if on_gpu:
        target = target[: 2**23]
        pinned = np.frombuffer(xp.cuda.alloc_pinned_memory(target.nbytes), np.int64, target.size)
        upload = partial(target.set, pinned, xp.cuda.get_current_stream())
        # One host buffer can be a fifth slower than the next, so a copy alone would give no floor.
        limits["bus_gb_per_s"] = max(target.nbytes / _best_us(timer, upload) / 1e3, machine.link_gb_per_s(xp))
        limits |= peaks(limits, machine.memory_gb_per_s(xp), machine.teracycles_per_s(xp))
    return {name: float(f"{rate:.4g}") for name, rate in limits.items()}


def peaks(measured: Mapping[str, float], memory_gb_per_s: float, teracycles_per_s: float) -> dict[str, float]:
    """The rates that no kernel can pass, as it may pass a copy or cuBLAS.

    A multiprocessor does a power of two of operations in each cycle, and cuBLAS reaches more than half of that.
    """
    found = {"peak_memory_gb_per_s": max(memory_gb_per_s, measured["copy_gb_per_s"])}
    for name, rate in measured.items():
        if name.endswith("tflop_per_s") and teracycles_per_s:
            found[f"peak_{name}"] = teracycles_per_s * 2 ** math.ceil(math.log2(rate / teracycles_per_s))
    return found


def _best_us(timer: HostTimer, call: Callable[[], Any]) -> float:
    """A limit is what the device can do, so a disturbed sample must not lower it."""
    call()
    return min(timer.cold_us(call, 1, enqueue_us=100) for _ in range(6))


def _product_rate(xp: Any, timer: HostTimer, dtype: str, sizes: tuple[int, ...]) -> float:
    """Grows a product until it fills the device or takes long, as float64 does on a small card."""
    rates = []
    for size in sizes:
        # Random operands: tensor cores draw less power, and so run faster, on zeros.
        a, b = (xp.random.default_rng(0).random((2, size, size), np.float32) - 0.5).astype(dtype)
        time_us = _best_us(timer, partial(xp.matmul, a, b.T, out=xp.empty_like(a)))
        rates.append(2 * size**3 / time_us / 1e6)
        if time_us > 2000:
            break
    return max(rates)


def limit_us(work: Work, limits: Mapping[str, float]) -> float:
    """The least time in which this device could do the work."""
    best = {**limits, **{name.removeprefix("peak_"): rate for name, rate in limits.items() if "peak_" in name}}
    passes, rate = work.passes, best.get(f"{work.unit}_tflop_per_s")
    if rate is None or (rate / passes < best["float32_tflop_per_s"] and work.unit == "float16"):
        passes, rate = 1, best["float32_tflop_per_s"]  # no tensor cores, or slow ones
    return max(
        work.bytes / best.get("memory_gb_per_s", best["copy_gb_per_s"]) / 1e3,
        work.flops * passes / rate / 1e6,
        work.transferred / limits.get("bus_gb_per_s", np.inf) / 1e3,
        work.floor_us,
    )


def times_too_fast(work: Work, time_us: float, limits: Mapping[str, float], on_gpu: bool) -> float:
    """How many times a time beats the hardware, or 0 if it is believable. A notebook's own floor is no hardware."""
    times = limit_us(replace(work, floor_us=0), limits) / max(time_us, 1e-3)
    return times if times > (GPU_MARGIN if on_gpu else CPU_MARGIN) else 0
