"""The device timer, and users' own kernels."""

import re
import runpy
import time
from pathlib import Path

import numpy as np
import pytest

from warpbook import bench

pytestmark = pytest.mark.gpu

SOURCE = r"""
extern "C" __global__ void twice(const float* x, float* out, int n, long long nanoseconds) {
  long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < nanoseconds);
  for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = 2 * x[i];
}
"""


def lasting(xp, microseconds):
    kernel = xp.RawKernel(SOURCE, "twice")
    return lambda x, out: kernel((1,), (1024,), (x, out, np.int32(x.size), np.int64(microseconds * 1000)))


# Both fit in one time slice, so tests that run beside this one do not stretch them.
@pytest.mark.parametrize("microseconds", [300, 800])
def test_a_raw_kernel_of_known_duration_is_timed_within_3_percent(start, doubling, microseconds):
    run = start(device="cuda")
    suite = doubling(samples=None)
    suite.add("mine", lasting(run.xp, microseconds))
    (row,) = suite.run().itertuples()
    assert row.status == "ok"
    assert row.time_us == pytest.approx(microseconds, rel=0.03)


def test_device_time_hides_a_slow_launch_and_host_time_shows_it(start, doubling):
    kernel = lasting(start(device="cuda").xp, 50)

    def slow_to_launch(x, out):
        until = time.perf_counter() + 300e-6
        while time.perf_counter() < until:
            pass
        kernel(x, out)

    suite = doubling(samples=15)
    suite.add("mine", slow_to_launch)
    (row,) = suite.run().itertuples()
    assert 50 < row.time_us < 100
    assert row.host_time_us > row.enqueue_us > 300


@pytest.mark.sanitize
def test_a_call_that_waits_for_the_device_is_timed(start, doubling):
    start(device="cuda")
    suite = doubling()
    suite.add("mine", lambda x, out: 2 * x.get())
    assert suite.run()["time_us"][0] > 0


def test_the_timer_knows_whether_the_hosts_work_was_counted(start):
    run = start(device="cuda")

    def counted(call):
        run.timer.cold_us(call, 1, 1000)
        return run.timer.waited_for_host

    assert counted(run.timer.drain)
    assert not all(counted(lambda: run.timer.hold(1)) for _ in range(20))


def test_a_copy_is_near_the_measured_limit_and_can_be_profiled(doubling):
    run = bench.start("double", device="cuda")
    run.settings.profile = True
    suite = doubling([2**26], samples=9)
    suite.add("mine", lambda x, out: run.xp.add(x, x, out=out))
    assert 30 < suite.run()["percent_of_limit"][0] < 110


def test_the_manuals_pytorch_raw_and_triton_kernels_join():
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    manual = (Path(__file__).parents[2] / "docs" / "benchmarking.md").read_text("utf-8")
    Path("manual.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), "utf-8")
    table = runpy.run_path("manual.py")["table"]
    assert list(table["reason"]) == [""] * 10
    assert set(table["impl"]) == {"mine", "torch", "my torch", "my kernel", "my triton"}
