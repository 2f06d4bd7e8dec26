"""Spreads NumPy work over the machine's cores. Threads are enough, because NumPy's loops release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

MAX_THREADS = 8  # beyond these, threads mostly wait for the GIL between NumPy's calls


def core_count() -> int:
    """The threads that a call may use. `OMP_NUM_THREADS` lowers it, as it does for BLAS and PyTorch."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, MAX_THREADS, int(asked) if asked.isdecimal() else cores))


def on_cores(work: Callable[[Chunk], Result], chunks: Iterable[Chunk], most_threads: int) -> Iterator[Result]:
    """`map(work, chunks)` on several threads. It runs only a little ahead, so an error or Ctrl-C ends it soon."""
    if most_threads <= 1 or (threads := min(most_threads, core_count())) == 1:
        yield from map(work, chunks)
        return
    with ThreadPoolExecutor(threads, "warpbook-cpu") as pool:
        running: deque[Future[Result]] = deque()
        for chunk in chunks:
            running.append(pool.submit(work, chunk))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        for future in running:
            yield future.result()
