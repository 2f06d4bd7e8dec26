"""The harness itself: what it catches, what it times and what it records."""

import json
import time

import numpy as np
import pandas as pd
import pytest

from warpbook import bench
from warpbook.bench.harness import limits, machine, records, timing


def double(x, out):
    out[...] = 2 * x


def statuses(table):
    return dict(zip(table["impl"], table["status"], strict=True))


def test_a_function_that_changes_its_inputs_is_wrong_and_spoils_no_other_row(start, doubling, device):
    start(device=device)
    suite = doubling(check=lambda output, x: (output == x + x).all() and x.any())
    suite.add("zeroing", lambda x, out: (x.fill(0), out.fill(0), out)[-1])
    suite.add("mine", double)
    table = suite.run()
    assert statuses(table) == {"zeroing": "wrong", "mine": "ok"}
    assert table["reason"][0] == "changed its inputs: x"


def test_a_wrong_function_can_be_withdrawn_or_corrected(start, doubling):
    run, suite = start(), doubling([1, 2])
    for name in ("first", "second"):
        suite.add(name, lambda x, out: x)
    suite.run()
    suite.remove("first")
    suite.add("second", double, when=lambda n: n == 2)
    suite.run()
    run.finish()
    assert records.read_csv(run.folder / "double.csv")[["impl", "status"]].to_numpy().tolist() == [["second", "ok"]]
    with pytest.raises(ValueError, match="first"):
        suite.remove("first")


def test_wrong_nan_writing_and_idle_implementations_are_caught(start, doubling, device):
    run = start(device=device)
    suite = doubling()

    def one_element_off(x, out):
        double(x, out)
        out[-1] += 1

    suite.add("warpbook", double)
    suite.add("idle", lambda x, out: None)  # right after a right answer was left in `out`
    suite.add("one element off", one_element_off)
    suite.add("nan", lambda x, out: out.fill(np.nan))
    suite.add("allocating", lambda x, out: 2 * x)
    suite.add("idle and allocating", lambda x, out: run.xp.empty_like(x))
    table = suite.run()

    assert set(table.loc[table["status"] == "ok", "impl"]) == {"warpbook", "allocating"}
    wrong = table[table["status"] == "wrong"]
    assert len(wrong) == 4
    assert wrong[["time_us", "gb_per_s", "percent_of_limit"]].isna().all(axis=None)
    with pytest.raises(AssertionError, match="4 wrong or failed; the first is idle on double/n:1000"):
        run.finish()


def test_an_input_updated_in_place_is_restored_for_each_check(start, device):
    xp = start(device=device).xp
    suite = bench.Suite(
        "increment",
        [{}],
        inputs=lambda: {"c": xp.zeros(4)},
        check=lambda output: (output == 1).all(),
        work=bench.Work,
        writes=["c"],
        samples=2,
    )
    suite.add("first", lambda c: xp.add(c, 1, out=c))
    suite.add("idle", lambda c: None)
    suite.add("second", lambda c: xp.add(c, 1, out=c))
    assert statuses(suite.run()) == {"first": "ok", "idle": "wrong", "second": "ok"}


def raising(error):
    def function():
        raise error

    return function


def test_a_peers_trouble_is_a_row_and_does_not_fail_the_run(start, doubling):
    run = start()
    suite = doubling()
    suite.add("missing", double, peer=True, setup=lambda: __import__("no_such_peer"))
    suite.add("hungry", double, peer=True, setup=raising(MemoryError("9 TB")))
    suite.add("unwilling", double, peer=True, setup=raising(bench.Skip("no float32")))
    suite.add("crashing", lambda x, out: 1 / 0, peer=True)
    suite.add("mistaken", lambda x, out: x, peer=True)
    suite.add("absent", double, peer=True, when=lambda n: n < 10)
    suite.add("warpbook", double)
    assert suite.run()[["impl", "status", "reason"]].to_numpy().tolist() == [
        ["missing", "skipped", "no_such_peer is not installed"],
        ["hungry", "skipped", "out of memory: 9 TB"],
        ["unwilling", "skipped", "no float32"],
        ["crashing", "failed", "ZeroDivisionError: division by zero"],
        ["mistaken", "wrong", "failed the check"],
        ["warpbook", "ok", ""],
    ]
    run.finish()


def test_an_implementation_that_fails_while_timed_gets_no_time(start, doubling):
    start()
    suite, calls = doubling(), iter(range(3))
    suite.add("mine", lambda x, out: 2 * x + 0 * next(calls))
    (row,) = suite.run().itertuples()
    assert row.status == "failed" and np.isnan(row.time_us)


def test_the_best_peer_is_the_fastest_that_passed_and_an_inexact_one_keeps_its_recall(start, doubling):
    def check(output, x):
        if (recall := (output == 2 * x).mean()) < 1:
            raise bench.Wrong("missed some", recall=recall)
        return {"recall": recall}

    def slow(x, out):
        time.sleep(0.002)
        return 2 * x

    start()
    suite = doubling(check=check)
    suite.add("warpbook", double, columns={"route": "native"})
    suite.add("rough", lambda x, out: np.minimum(2 * x, 1000), peer=True, exact=False)
    suite.add("careful", slow, peer=True)
    ours, rough, careful = suite.run().itertuples()
    assert (rough.status, rough.recall, rough.reason) == ("ok", 0.5, "missed some")
    assert (ours.best_peer, ours.route, ours.recall) == ("careful", "native", 1)
    assert ours.speedup == careful.time_us / ours.time_us


def test_a_case_too_large_is_skipped_with_its_size_and_never_made(start, doubling, device):
    start(device=device)
    suite = doubling([10**13], inputs=lambda: pytest.fail("made the inputs"))
    suite.add("warpbook", double)
    (row,) = suite.run().itertuples()
    assert row.status == "skipped" and "needs 80,000.0 GB" in row.reason


def test_warmups_samples_and_batches_are_counted_and_kept(start, doubling):
    start()
    suite, calls = doubling(warmups=5, samples=7, batch=10, keep_samples=True), []
    suite.add("mine", lambda x, out: calls.append(0) or 2 * x)
    (row,) = suite.run().itertuples()
    assert len(calls) == 1 + 5 + 7 * 10 + 10  # the last batch is on scaled inputs
    assert row.samples == len(suite.samples) == 7
    assert row.time_us == pytest.approx(suite.samples["time_us"].median(), abs=0.01)


def test_reset_is_untimed_and_comes_before_every_call(start, doubling, device):
    start(device=device)

    def fresh_list(x):
        time.sleep(0.03)
        return [], x

    def append(found, x):
        assert not found
        found.append(2 * x)

    suite = doubling()
    suite.add("mine", append, setup=lambda x: x, reset=fresh_list, result=lambda arguments: arguments[0][0])
    (row,) = suite.run().itertuples()
    assert row.status == "ok" and row.time_us < 30_000


def test_a_second_run_measures_only_the_newcomer_and_redraws(start, doubling):
    run = start()
    suite = doubling([10, 100])
    suite.add("warpbook", double)
    first = suite.run()
    suite.plot("n", title="Time")
    before = (run.folder / "plots" / "double-time.png").read_bytes()
    suite.add("mine", double)
    second = suite.run()
    assert list(second.loc[second["impl"] == "warpbook", "time_us"]) == list(first["time_us"])
    assert list(pd.read_csv(run.folder / "double.csv")["impl"]) == ["warpbook", "mine"] * 2
    assert (run.folder / "plots" / "double-time.png").read_bytes() != before


def test_the_files_have_the_fixed_columns_and_google_benchmarks_format(start, doubling, monkeypatch):
    monkeypatch.setenv("WARPBOOK_COMMIT", "abc123")
    run = start()
    for name in ("double", "again"):
        suite = doubling(name=name)
        suite.add("warpbook", double)
        suite.run()
    run.finish()

    table = pd.read_csv(run.folder / "double.csv")
    fixed = "case impl device status reason time_us noise host_time_us samples percent_of_limit n"
    assert list(table.columns[:11]) == fixed.split()
    assert list(table["case"]) == ["double/n:1000", "again/n:1000"]
    # 8,000 bytes at 10 GB/s take 0.8 µs.
    assert list(table["percent_of_limit"]) == pytest.approx(list(80 / table["time_us"]), rel=1e-4)
    entry = json.loads((run.folder / "double.json").read_text())["benchmarks"][0]
    assert (entry["name"], entry["time_unit"], entry["iterations"]) == ("double/n:1000/warpbook", "us", 3)
    info = records.read_info(run.folder)
    assert (info["format"], info["commit"], info["versions"]["numpy"]) == (1, "abc123", np.__version__)


def test_a_notebook_run_by_hand_never_replaces_earlier_results(start):
    assert [start(name, out=None).folder.name for name in "aba"] == ["cpu-notebooks"] * 2 + ["cpu-notebooks-2"]
    assert [start().folder.name for _ in range(2)] == ["run", "run-2"]


def test_after_an_interrupted_import_a_failure_says_to_restart(start, doubling, monkeypatch, tmp_path):
    (tmp_path / "slow_to_import.py").write_text("raise KeyboardInterrupt")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        __import__("slow_to_import")
    monkeypatch.setattr("sys.last_value", interrupt.value, raising=False)  # as IPython does
    start()
    (suite := doubling()).add("peer", lambda x, out: 1 / 0, peer=True)
    assert suite.run()["reason"][0].startswith("restart the kernel, since the import of slow_to_import was")


def test_a_callback_that_asks_for_an_unknown_name_is_told_the_choices(start, doubling):
    start()
    suite = doubling(check=lambda answer: True)
    suite.add("mine", double)
    assert "asks for 'answer'; it can have: case, n, x, out, output, history" in suite.run()["reason"][0]


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (bench.Work(bytes=3e9, flops=1e9), 1000),
        (bench.Work(bytes=3e6, flops=50e9), 1000),
        (bench.Work(flops=250e9, unit="float16", passes=3), 1000),
        (bench.Work(flops=50e9, unit="float16", passes=30), 1000),  # plain float32 would be faster
        (bench.Work(bytes=1e6, transferred=50e6), 1000),
        (bench.Work(bytes=1e6, floor_us=7), 7),
    ],
)
def test_the_limit_is_the_slowest_resource(work, expected):
    rates = {"copy_gb_per_s": 3000, "float16_tflop_per_s": 750, "float32_tflop_per_s": 50, "bus_gb_per_s": 50}
    assert limits.limit_us(work, rates) == pytest.approx(expected)


def test_on_a_gpu_the_limit_takes_the_peaks_that_the_clocks_allow():
    measured = {"copy_gb_per_s": 3015, "float16_tflop_per_s": 769.5, "float32_tflop_per_s": 52}  # an H100's
    rates = measured | limits.peaks(measured, 3352, 132 * 1980e-6)
    assert limits.limit_us(bench.Work(bytes=3352e6), rates) == pytest.approx(1000)
    assert limits.limit_us(bench.Work(flops=132 * 1980e3 * 256), rates) == pytest.approx(1000)
    assert limits.limit_us(bench.Work(flops=132 * 1980e3 * 4096, unit="float16"), rates) == pytest.approx(1000)
    assert limits.peaks(measured, 0, 0) == {"peak_memory_gb_per_s": 3015}


def test_a_long_call_may_be_made_only_once_and_is_still_checked(start, doubling):
    start()
    suite, calls = doubling(), []
    suite.add("warpbook", lambda x, out: calls.append(1) or 2 * x, once=True)
    suite.add("warpbook tripling", lambda x, out: 3 * x, once=True)
    table = suite.run()
    assert (list(table["status"]), table["samples"][0], calls) == (["ok", "wrong"], 1, [1])


@pytest.mark.parametrize(
    ("first_us", "may_stop_early", "times"),
    [(9e6, True, [1e6]), (9e5, True, [9e5]), (9e5, False, [1e6] * 5), (10, True, [1e6] * 5)],
)
def test_a_peer_that_is_slow_twice_keeps_the_quicker_call_unless_trials_are_given(first_us, may_stop_early, times):
    class Scripted(timing.HostTimer):
        def wall_us(self, *_):
            return 1e6, 1e6

    series = timing.Series(Scripted(), lambda: None, peer=True, fixed=5, may_stop_early=may_stop_early)
    series.warm_up(1, (first_us, first_us))
    while not series.done:
        series.take_turn()
    assert series.times == times


@pytest.mark.parametrize(("times", "count"), [([100.0], 10), ([100.0, 150.0], 200)])
def test_sampling_stops_when_quiet_and_goes_on_when_noisy(times, count, monkeypatch):
    class Scripted(timing.HostTimer):
        def cold_us(self, *_):
            return times[len(series.times) % len(times)]

    monkeypatch.setattr(timing, "perf_counter", lambda: 0.0)
    series = timing.Series(Scripted(), lambda: None)
    while not series.done:
        series.take_turn()
    assert series.columns()["samples"] == count
    assert series.columns()["noise"] == (0 if count == 10 else 50 / 125)


@pytest.mark.parametrize(("peer", "every", "count"), [(False, 1, 513), (True, 1, 103), (False, 4, 10)])
def test_a_row_that_mostly_includes_the_host_is_sampled_for_longer(peer, every, count, monkeypatch):
    class Scripted(timing.HostTimer):
        def cold_us(self, *_):
            self.waited_for_host = len(series.times) % every == 0
            return 100.0

    monkeypatch.setattr(timing, "perf_counter", lambda: len(series.times) / 1024)
    series = timing.Series(Scripted(), lambda: None, peer=peer)
    while not series.done:
        series.take_turn()
    assert len(series.times) == count


@pytest.mark.parametrize(("spinning_s", "waited_s"), [(0, 0.01), (0.14, 0.15), (np.inf, 0.3)])
def test_timing_waits_for_spinning_threads_but_not_for_ever(spinning_s, waited_s, monkeypatch):
    naps = []
    monkeypatch.setattr(machine, "sleep", naps.append)
    monkeypatch.setattr(machine, "process_time", lambda: 8 * min(sum(naps), spinning_s))
    machine.wait_for_idle_threads()
    assert sum(naps) == pytest.approx(waited_s)


@pytest.mark.parametrize(
    ("reasons", "clock", "processes", "expected"),
    [(0, 1980, 1, set()), (1, 300, 1, set()), (4, 1200, 1, {"throttled"}), (0, 1980, 2, {"shared"})],
)
def test_a_throttled_or_shared_card_is_noticed(reasons, clock, processes, expected, monkeypatch):
    monkeypatch.setattr(machine.pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", lambda _: reasons)
    monkeypatch.setattr(machine.pynvml, "nvmlDeviceGetClockInfo", lambda *_: clock)
    monkeypatch.setattr(machine.pynvml, "nvmlDeviceGetMaxClockInfo", lambda *_: 1980)
    monkeypatch.setattr(machine.pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: [0] * processes)
    monitor = machine.Monitor(np)
    monitor._card = "a card"
    assert monitor.disturbances() == expected


def test_a_pytorch_function_gets_tensors(start, doubling, device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    start(device=device)
    suite = doubling()
    suite.add("returning", lambda x, out: torch.mul(x, 2), arrays="torch")
    suite.add("in place", lambda x, out: torch.mul(x, 2, out=out), arrays="torch")
    suite.add("on the CPU", lambda x, out: torch.from_numpy(x) * 2, cpu=True)
    suite.add("tripling", lambda x, out: torch.mul(x, 3), arrays="torch")
    assert list(suite.run()["status"]) == ["ok", "ok", "ok", "wrong"]
