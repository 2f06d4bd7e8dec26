"""What a caller waits on while its search is answered with others, and how those who wait are woken.

The interpreter's lock lets one request be handled at a time, so whatever is done for each one sets the ceiling.
"""

import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from warpbook.runtime.forks import released_at_fork

RESUMING_SECONDS = 0.02  # the longest that the worker waits for those whom it has answered to have their turn

_changing = released_at_fork(threading.RLock())  # any Answer


class Reply:
    """What `search` waits on."""

    __slots__ = ("_error", "_result", "_waker", "done")

    def __init__(self, waker: "Waker") -> None:
        self.done, self._waker = threading.Lock(), waker
        self.done.acquire()

    def _begin(self) -> bool:
        return True

    def _end(self, result: Any, error: BaseException | None) -> None:
        self._result, self._error = result, error

    def result(self) -> Any:
        self.done.acquire()
        self._waker.wake_next()
        if self._error is not None:
            raise self._error
        return self._result


class Answer(Future[Any]):
    """A future that asyncio can await as it is. `wrap_future` wakes the event loop for each, and this once a batch.

    It gets a Future's own state only when one of those methods looks for it. That is a dozen objects, which would keep
    the garbage collector busy.
    """

    _is_whole = _has_begun = False
    _outcome: tuple[Any, BaseException | None] | None = None
    _awaiting: tuple[Any, ...] = ()  # asyncio's futures

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        with _changing:
            if not self._is_whole:
                whole: Future[Any] = Future()
                if self._has_begun:
                    whole.set_running_or_notify_cancel()
                if self._outcome:
                    _settle(whole, *self._outcome)
                vars(self).update(vars(whole), _is_whole=True)
        return object.__getattribute__(self, name)

    def _begin(self) -> bool:
        """False if it has been cancelled."""
        with _changing:
            self._has_begun, is_whole = True, self._is_whole
        return not is_whole or self.set_running_or_notify_cancel()

    def _end(self, result: Any, error: BaseException | None) -> None:
        with _changing:
            self._outcome, is_whole = (result, error), self._is_whole
        if is_whole:
            # A future lets a callback's `sys.exit()` or CancelledError through, which would end the worker.
            with suppress(BaseException):
                _settle(self, result, error)

    def __await__(self) -> Generator[Any, None, Any]:
        waiter = sys.modules["asyncio"].get_running_loop().create_future()
        with _changing:
            self._awaiting += (waiter,)  # before the look, since the worker ends it and then reads these
        if not (self.done() if self._is_whole else self._outcome):
            try:
                yield from waiter
            except BaseException:
                self.cancel()
                raise
        if self._outcome and self._outcome[1] is None:
            return self._outcome[0]
        try:
            return self.result()
        except CancelledError:
            raise sys.modules["asyncio"].CancelledError from None


def _settle(future: Future[Any], result: Any, error: BaseException | None) -> None:
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


class Waker:
    """Each thread wakes another. Woken all together, each would fall asleep again, on the interpreter's lock."""

    def __init__(self) -> None:
        self._wakings = deque[Callable[[], None]]()

    def wake(self, replies: list[Reply | Answer]) -> None:
        """Wakes the threads and asyncio tasks that wait for these, and lets them have their turn before it returns.

        They tend to ask again at once. A search that began without them would share the interpreter with them, and
        then be followed by another.
        """
        threads, by_loop, turns = list[Callable[[], None]](), defaultdict[Any, list[Any]](list), SimpleQueue[None]()
        for reply in replies:
            if isinstance(reply, Reply):
                threads.append(reply.done.release)
            else:
                for waiter in reply._awaiting:
                    by_loop[waiter.get_loop()].append(waiter)

        def report() -> None:
            self.wake_next()
            turns.put(None)

        if awaited := int(bool(threads)):
            threads.append(report)
            self._wakings.extend(threads)
            if len(self._wakings) <= len(threads):  # or else earlier ones are still waking one another
                self.wake_next()
        for loop, waiters in by_loop.items():
            with suppress(RuntimeError):  # it has been closed
                loop.call_soon_threadsafe(_resume, loop, waiters, turns)
                awaited += 1
        try:
            for _ in range(awaited if len(replies) > 1 or len(self._wakings) > 1 else 0):
                turns.get(timeout=RESUMING_SECONDS)
        except Empty:
            self.wake_all()

    def wake_all(self) -> None:
        """A thread that was interrupted wakes nobody."""
        while self._wakings:
            self.wake_next()

    def wake_next(self) -> None:
        try:  # noqa: SIM105, `suppress` takes longer than the waking
            self._wakings.popleft()()
        except IndexError:
            pass


def _resume(loop: Any, waiters: Iterable[Any], turns: SimpleQueue[None]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
    loop.call_soon(turns.put, None)  # after their tasks
