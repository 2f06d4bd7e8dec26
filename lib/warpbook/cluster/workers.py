"""Calls that go straight to the workers, and what a worker keeps between them.

A task costs milliseconds in the scheduler, which is more than a search takes. So a plugin gives each worker one more
message handler, which the client reaches over Dask's own connections.
"""

import asyncio
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

import distributed
from distributed.core import clean_exception, error_message
from distributed.protocol import to_serialize

NAME = "warpbook"
POLL_SECONDS = 0.25  # between looks at who is left, while an answer is late
CONNECT_SECONDS = 5  # after which a worker counts as out of the client's reach
THREADS = 16  # on each worker, so that searches neither wait for a task nor for each other
MOST_LOSSES = 5  # in one call, which otherwise could go on killing workers for ever

Request = Callable[["Plugin"], Any]


class Lost(Exception):
    """These workers have left, or no longer hold what a call needs."""

    def __init__(self, *workers: str) -> None:
        super().__init__(*workers)
        self.workers = set(workers)


@dataclass(frozen=True)
class _Whole:
    """Dask pickles this in one piece, with its arrays uncopied, where it would walk through a tuple."""

    value: Any


class Plugin(distributed.WorkerPlugin):  # type: ignore[misc]
    """Keeps objects that must stay where they are, each for as long as the result of the task that made it.

    So Dask frees an index on a card when its client lets go of it or dies, but never moves or spills it.
    """

    name, idempotent = NAME, True

    def setup(self, worker: Any) -> None:
        self.worker, self.kept = worker, dict[str, Any]()
        self._threads = ThreadPoolExecutor(THREADS, NAME)
        worker.handlers[NAME] = self._answer

    def teardown(self, worker: Any) -> None:
        self.kept.clear()

    def transition(self, key: Any, start: str, finish: str, **details: Any) -> None:
        if finish in ("released", "forgotten"):
            self.kept.pop(key, None)

    def get(self, key: str) -> Any:
        """What a task has kept here."""
        return self._look_up(self.kept, key)

    def block(self, key: Any) -> Any:
        """A task's result."""
        return self._look_up(self.worker.data, key)

    def _look_up(self, place: Mapping[Any, Any], key: Any) -> Any:
        try:
            return place[key]
        except KeyError:
            raise Lost(self.worker.address) from None

    async def _answer(self, request: _Whole) -> Any:
        try:
            result = await asyncio.get_running_loop().run_in_executor(self._threads, request.value, self)
            return {"result": to_serialize(_Whole(result))}
        except Exception as error:
            return {"error": error_message(error)}


class Workers:
    """One client's way to its workers."""

    _of_clients: ClassVar["weakref.WeakKeyDictionary[Any, Workers]"] = weakref.WeakKeyDictionary()
    _registering = threading.Lock()

    def __init__(self, client: Any) -> None:
        client.register_plugin(Plugin())
        self._client = weakref.proxy(client)
        self._is_direct: dict[str, bool] = {}

    @classmethod
    def of(cls, client: Any) -> "Workers":
        with cls._registering:
            if client not in cls._of_clients:
                cls._of_clients[client] = cls(client)
            return cls._of_clients[client]

    def present(self, timeout: float) -> list[str]:
        """The workers' addresses, once there is one."""
        deadline = time.monotonic() + timeout
        while not (workers := self._client.nthreads()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the cluster has had no worker for {timeout:g} s, which is the timeout")
            time.sleep(POLL_SECONDS)
        return sorted(workers)

    def call(self, requests: Mapping[str, Request]) -> list[Any]:
        """Runs each worker's request, all at once. Returns every answer in their order, or raises."""
        answers = []
        for reply in self._client.sync(self._call, requests):
            if "error" in reply:
                raise clean_exception(**reply["error"])[1]
            answers.append(reply["result"].value)
        return answers

    async def _call(self, requests: Mapping[str, Request]) -> list[Any]:
        calls = {worker: asyncio.ensure_future(self._ask(worker, request)) for worker, request in requests.items()}
        try:
            # A machine that loses its power closes no connection, so only the scheduler can tell that it is gone.
            while calls and (await asyncio.wait(calls.values(), timeout=POLL_SECONDS))[1]:
                await self._require(worker for worker, call in calls.items() if not call.done())
            if broken := [worker for worker, call in calls.items() if isinstance(call.exception(), OSError)]:
                await asyncio.sleep(POLL_SECONDS)  # for the scheduler to notice too
                raise Lost(*broken)
            return [call.result() for call in calls.values()]
        finally:
            for call in calls.values():
                call.cancel()

    async def _require(self, workers: Iterable[str]) -> None:
        present = await self._client.scheduler.ncores()
        if gone := set(workers) - present.keys():
            raise Lost(*gone)

    async def _ask(self, worker: str, request: Request) -> Any:
        if worker not in self._is_direct:
            self._is_direct[worker] = self._client.direct_to_workers is not False and await self._reaches(worker)
        payload = to_serialize(_Whole(request))
        if self._is_direct[worker]:
            return await getattr(self._client.rpc(worker), NAME)(request=payload)
        return await self._client.scheduler.proxy(worker=worker, msg={"op": NAME, "request": payload})

    async def _reaches(self, worker: str) -> bool:
        """A firewall may leave only the scheduler open, which then passes calls on."""
        try:
            await asyncio.wait_for(self._client.rpc(worker).identity(), CONNECT_SECONDS)
        except OSError:
            return False
        return True


def surviving_losses(attempt: Callable[[set[str]], Any]) -> Any:
    """What `attempt` returns. After a loss it is called again, with the workers that were lost."""
    lost: set[str] = set()
    for _ in range(MOST_LOSSES):
        try:
            return attempt(lost)
        except Lost as loss:
            lost = loss.workers
    raise OSError(f"workers were lost {MOST_LOSSES} times during one call, last {', '.join(lost)}; see their logs")
