"""Searches that wait at the same time are answered together, each as it would have been alone."""

import asyncio
import gc
import multiprocessing
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import warpbook as wb
from warpbook.index import batching, replies

WAIT = 60


class Gate:
    """Holds up an index's searches until it is opened, and notes how many queries each had."""

    def __init__(self, index):
        self.answer, self.sizes, self.reached, self.opened = index._answer, [], threading.Event(), threading.Event()
        index._answer = self
        self.first = index.submit(np.zeros((1, index.dim)), 1)
        assert self.reached.wait(WAIT)

    def __call__(self, queries, *arguments, **options):
        self.reached.set()
        assert self.opened.wait(WAIT)
        self.sizes.append(len(queries))
        return self.answer(queries, *arguments, **options)


@pytest.fixture
def index(vectors):
    index = wb.FlatIndex(8, device="cpu")
    index.add(vectors(50), attributes={"tenant": np.arange(50) % 5})
    return index


@pytest.mark.parametrize("kind", ["flat", "int8", "refined"])
def test_each_request_gets_what_it_would_alone(make, vectors):
    index, random, shop = make(), np.random.default_rng(0), wb.IdSet(range(0, 100, 2))
    index.add(vectors(200), np.arange(200) // 2, attributes={"tenant": np.arange(200) % 5})
    requests = []
    for seed in range(120):
        queries = vectors(1 + seed % 2, seed).astype([np.float32, np.float64][seed % 7 == 0])
        choices = [
            {},
            {"distinct": True},
            {"allow": shop},
            {"deny": random.choice(100, 50)},
            {"allow": [wb.IdSet(random.choice(100, 9)) for _ in queries]},
            {"where": {"tenant": seed % 5}},
            {"where": [{"tenant": {"$gt": seed % 3}} for _ in queries], "deny": shop},
            {"where": [None for _ in queries]},
        ]
        requests.append((queries, int(random.choice([1, 7])), choices[random.integers(len(choices))]))
    alone, gate = [index.search(queries, k, **options) for queries, k, options in requests], Gate(index)
    futures = [index.submit(queries, k, **options) for queries, k, options in requests]
    gate.opened.set()
    for future, wanted in zip(futures, alone, strict=True):
        for part, wanted_part in zip(future.result(WAIT), wanted, strict=True):
            np.testing.assert_array_equal(part, wanted_part, strict=True)
    assert len(gate.sizes) < len(requests) / 2


def test_threads_are_answered_together_unasked(index, vectors):
    queries = vectors(16, seed=1)
    wanted, gate = index.search(queries, 3, return_distances=False), Gate(index)
    with ThreadPoolExecutor(16) as pool:
        found = pool.map(lambda query: index.search(query[None], 3, return_distances=False), queries)
        while index._batcher._queue.qsize() < 15:  # one caller is alone, and searches by itself
            threading.Event().wait(0.001)
        gate.opened.set()
        found = list(found)
    np.testing.assert_array_equal(np.vstack(found), wanted)
    assert sorted(gate.sizes) == [1, 1, 15] and all(ids.base is None for ids in found if ids is not found[0])


def test_a_thread_that_stopped_waiting_holds_up_no_other(index, vectors, monkeypatch):
    def interrupted(reply):
        raise KeyboardInterrupt

    gate, queries = Gate(index), vectors(4)
    index._batcher._is_crowded = True
    with monkeypatch.context() as patch:
        patch.setattr(replies.Reply, "result", interrupted)
        with pytest.raises(KeyboardInterrupt):
            index.search(queries[:1], 1)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda query: index.search(query[None], 1)[1].item(), queries, timeout=WAIT)
        while index._batcher._queue.qsize() < 5:
            threading.Event().wait(0.001)
        gate.opened.set()
        assert list(found) == [0, 1, 2, 3]


def test_a_bad_or_cancelled_request_fails_alone(index, vectors):
    query, gate, mine = vectors(1), Gate(index), {"tenant": 0}
    gate.first.add_done_callback(lambda _: sys.exit())
    good = [index.submit(query, 1, where=mine)]
    bad = {
        "row 0 of queries holds NaN": index.submit(query * np.nan, 1, where=mine),
        "names 'typo'": index.submit(query, 1, where={"typo": 0}),
        "empty condition": index.submit(query, 1, where={}),
        "7 columns": index.submit(query[:, 1:], 1, where=mine),
        "k is 0": index.submit(query, 0),
        "nprobe": index.submit(query, 1, nprobe=3),
    }
    assert index.submit(query, 1, where=mine).cancel()
    good.append(index.submit(query, 1, where=mine))
    query[:], mine["tenant"] = np.nan, 1  # the caller's own are free again
    gate.opened.set()
    assert [future.result(WAIT)[1].tolist() for future in good] == [[[0]]] * 2
    for message, future in bad.items():
        assert message in str(future.exception(WAIT))


def test_a_thread_with_a_bad_request_fails_alone(index, vectors):
    gate, query = Gate(index), vectors(1)
    index._batcher._is_crowded = True
    options = [{"where": {"tenant": 1}}, {"where": {}}, {"allow": [0.5]}, {"where": {"tenant": "1"}}, {"deny": [0]}]
    with ThreadPoolExecutor(5) as pool:
        mine, empty, fraction, text, denied = (pool.submit(index.search, query, 1, **own) for own in options)
        while index._batcher._queue.qsize() < 4:
            threading.Event().wait(0.001)
        gate.opened.set()
    assert mine.result()[1] % 5 == 1 and denied.result()[1] > 0
    assert [type(future.exception()) for future in (empty, fraction, text)] == [ValueError, TypeError, TypeError]


@pytest.mark.parametrize("error", [asyncio.CancelledError, KeyboardInterrupt])
def test_nothing_that_a_callback_or_an_argument_raises_ends_the_worker(index, vectors, error):
    def fail(*_):
        raise error

    gate, k = Gate(index), type("Failing", (), {"__index__": fail})()
    gate.first.add_done_callback(fail)
    index._batcher._is_crowded = True
    with ThreadPoolExecutor(1) as pool:
        failing = pool.submit(index.search, vectors(1), k)
        while not index._batcher._queue.qsize():
            threading.Event().wait(0.001)
        gate.opened.set()
        assert isinstance(failing.exception(WAIT), error)
    assert index.submit(vectors(1), 1).result(WAIT)[1] == 0


def test_a_full_queue_makes_a_caller_wait_but_not_a_callback(index, vectors, monkeypatch):
    monkeypatch.setattr(batching, "MOST_WAITING", 2)
    query, gate, later = vectors(1), Gate(index), []
    gate.first.add_done_callback(lambda _: later.extend([index.submit(query, 1), index.search(query, 1)]))
    futures = [index.submit(query, 1) for _ in range(2)]
    (third := threading.Thread(target=lambda: futures.append(index.submit(query, 1)))).start()
    third.join(0.1)
    assert third.is_alive()
    gate.opened.set()
    third.join(WAIT)
    assert [future.result(WAIT)[1].item() for future in futures] == [0, 0, 0]
    assert later[0].result(WAIT)[1] == later[1][1] == 0


@pytest.mark.parametrize("wrap", [asyncio.wrap_future, lambda future: future])
def test_asyncio_awaits_it(index, vectors, wrap):
    async def main():
        return await asyncio.gather(*(wrap(index.submit(row[None], 1)) for row in vectors(50)))

    assert [ids.item() for _, ids in asyncio.run(main())] == list(range(50))


def test_an_answer_is_a_whole_future_from_whenever_it_is_first_looked_at(index, vectors):
    gate, told = Gate(index), []
    early, late, bad = (index.submit(vectors(1) * factor, 1) for factor in (1, 1, np.nan))
    assert gate.first.running() and not gate.first.cancel() and not early.running() and not early.done()
    gate.opened.set()
    assert wait([early, index.submit(vectors(1), 2)], WAIT).not_done == set()
    late.add_done_callback(told.append)
    assert told == [late] and late.result(0)[1] == 0 and isinstance(bad.exception(0), ValueError)


def test_awaiting_passes_on_errors_and_cancelling_either_way(index, vectors):
    async def main():
        gate = Gate(index)
        futures = [index.submit(vectors(1) * factor, 1) for factor in (1, 1, np.nan, 1)]
        tasks = [asyncio.ensure_future(future) for future in (*futures, futures[-1], index.submit(vectors(1), 0))]
        await asyncio.sleep(0)
        tasks[0].cancel(), futures[1].cancel()
        await asyncio.sleep(0)
        assert futures[0].cancelled()
        gate.opened.set()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), WAIT)

    kinds = [asyncio.CancelledError, asyncio.CancelledError, ValueError, tuple, tuple, ValueError]
    assert list(map(type, asyncio.run(main()))) == kinds


def test_the_worker_ends_and_the_index_is_freed(vectors):
    index = wb.FlatIndex(8, device="cpu")
    gc.disable()
    try:
        index.submit(vectors(1), 1).result(WAIT)
        worker, reference = index._batcher._worker, weakref.ref(index)
        del index
        worker and worker.join(WAIT)
        assert reference() is None and not (worker and worker.is_alive())
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_worker(index, vectors):
    gate = Gate(index)
    del index._answer
    child = multiprocessing.get_context("fork").Process(target=lambda: index.submit(vectors(1), 1).result(20))
    child.start()
    child.join(WAIT)
    gate.opened.set()
    assert child.exitcode == 0


PROGRAM = """
import atexit, signal, threading
import warpbook as wb

signal.signal(signal.SIGINT, signal.default_int_handler)
index = wb.FlatIndex(1, device="cpu")
index.add([[0], [1]])
futures = [index.submit([[1]], 1) for _ in range(2000)]
atexit.register(lambda: print(all(future.done() for future in futures), index.submit([[1]], 1).result()[1]))

def search():
    while True:
        index.search([[1]], 1)

for _ in range({threads}):
    threading.Thread(target=search, daemon=True).start()
threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
search()
"""


@pytest.mark.parametrize("threads", [0, 8])
def test_a_program_ends_after_ctrl_c_with_its_futures_done(threads):
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(threads=threads)], capture_output=True, text=True, timeout=WAIT
    )
    assert ended.stdout == "True [[1]]\n" and "KeyboardInterrupt" in ended.stderr
