"""Answers the small searches of concurrent callers together, since a batch costs little more than one query does.

A lone caller searches in its own thread. Any other leaves its request in a queue, which one worker thread empties
a batch at a time. The worker ends when it has been idle for a moment. At exit it answers what is waiting, and no more.
"""

import atexit
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np

from warpbook.index.attributes.conditions import Where, as_where
from warpbook.index.replies import Answer, Reply, Waker
from warpbook.runtime.arrays import ArrayLike, gpu_of, is_torch
from warpbook.runtime.checks import whole_number
from warpbook.runtime.forks import released_at_fork
from warpbook.search.filters import UNFILTERED, Filter, as_filter
from warpbook.search.vectors import as_vectors

MOST_QUERIES = 64  # in a request that joins others. A larger one keeps the card busy by itself.
MOST_TOGETHER = 1024  # requests in a batch
MOST_WAITING = 4096  # requests in the queue. A further caller waits for room.
IDLE_SECONDS = 0.1
RETRY_SECONDS = 0.001

Searcher = Callable[..., Any]  # takes queries, k and options, of which `where` may be a `Where`


class _Request(NamedTuple):
    search: Searcher
    queries: Any
    k: int
    filter: Filter
    where: Where | None
    options: dict[str, Any]
    group: Any  # equal for requests that can be answered by one search
    reply: Reply | Answer


Waiting = tuple[Any, ...]  # a request, or the arguments from which `_request` makes one


class Batcher:
    """It keeps no reference to an index, which is therefore freed as soon as its last name goes."""

    def __init__(self) -> None:
        self._at_fork_reinit()
        released_at_fork(self)

    def _at_fork_reinit(self) -> None:
        """A forked child has neither the worker nor the callers that were waiting."""
        self._queue: SimpleQueue[Waiting] = SimpleQueue()
        self._waker = Waker()
        self._worker: threading.Thread | None = None
        self._workers_ident: int | None = None
        self._starting, self._lone_caller = threading.Lock(), threading.Lock()
        self._is_crowded = self._is_closed = False

    def search(self, index: Any, queries: ArrayLike, k: int, options: dict[str, Any]) -> Any:
        """What `index._answer(queries, k, **options)` returns."""
        if not _can_join(queries, options) or get_ident() == self._workers_ident:
            return index._answer(queries, k, **options)
        if not self._is_crowded and self._lone_caller.acquire(blocking=False):
            try:
                return index._answer(queries, k, **options)
            finally:
                self._lone_caller.release()
        # A thread that has just woken is slow, so the worker checks it. But ids may belong to the caller's stream.
        reply = Reply(self._waker)
        waiting: Waiting | None = index, queries, k, options, True, reply
        if options.get("allow") is not None or options.get("deny") is not None:
            waiting = _request(index, queries, k, options, True, reply)
        if waiting:
            self._enqueue(waiting)
        else:
            reply.done.release()
        return reply.result()

    def submit(self, index: Any, queries: ArrayLike, k: int, options: dict[str, Any]) -> Answer:
        future = Answer()
        if request := _request(index, queries, k, options, _can_join(queries, options), future):
            self._enqueue(request)
        return future

    def _enqueue(self, request: Waiting) -> None:
        # A future's callback runs in the worker, which must not wait for itself.
        while self._queue.qsize() >= MOST_WAITING and get_ident() != self._workers_ident:
            time.sleep(RETRY_SECONDS)
        with self._starting:
            if self._worker is None and not self._is_closed:
                self._start()
            if self._worker is not None and not self._is_closed:
                return self._queue.put(request)
        _answer([request], self._waker)

    def _start(self) -> None:
        """A daemon, since other daemons could keep it busy for ever, and so keep the program from ending."""
        worker = threading.Thread(target=self._work, name="warpbook search", daemon=True)
        with suppress(RuntimeError):  # Python may start no thread once its main one has ended
            worker.start()
            self._worker, self._workers_ident = worker, worker.ident
            atexit.register(self._close)

    def _close(self) -> None:
        with self._starting:
            self._is_closed, worker = True, self._worker
        if worker is not None:
            worker.join()

    def _work(self) -> None:
        while True:
            try:
                _answer(self._next_batch(), self._waker)
            except Empty:
                self._waker.wake_all()
                with self._starting:
                    if self._queue.empty():
                        self._worker, self._workers_ident, self._is_crowded = None, None, False
                        atexit.unregister(self._close)
                        return

    def _next_batch(self) -> list[Waiting]:
        batch = [self._queue.get(timeout=IDLE_SECONDS)]
        batch += [self._queue.get() for _ in range(min(self._queue.qsize(), MOST_TOGETHER - 1))]
        self._is_crowded = len(batch) > 1  # then whoever comes back first should wait for the others too
        return batch


def _can_join(queries: ArrayLike, options: dict[str, Any]) -> bool:
    """Arrays on a GPU belong to their caller's stream, and the other options to the one call."""
    small = queries.ndim == 2 if type(queries) is np.ndarray else isinstance(queries, list | tuple)
    alone = options.get("out") is not None or options.get("max_memory") is not None or options.get("progress")
    return small and 0 < len(queries) <= MOST_QUERIES and not alone


def _request(
    index: Any, queries: ArrayLike, k: int, options: dict[str, Any], joins: bool, reply: Reply | Answer
) -> _Request | None:
    """It keeps its own filters and queries, unless those are a GPU's or PyTorch's, so the caller may reuse its own.

    If they are wrong there is none, and the reply has the error.
    """
    try:
        search, k, options, vectors = index._answer, whole_number(k, "k", at_least=1), options.copy(), queries
        if type(queries) is not np.ndarray or not joins or type(reply) is Answer:  # else its caller waits meanwhile
            vectors = as_vectors(queries, "queries", metric=index.metric)
            if joins or (gpu_of(queries) is None and not is_torch(queries)):
                queries = vectors.copy()
        allow, deny, where = options.pop("allow", None), options.pop("deny", None), options.pop("where", None)
        filter = UNFILTERED if allow is None and deny is None else as_filter(allow, deny, len(vectors), len(index))
        where = None if where is None else as_where(where, len(vectors))
        group: Any = reply
        if joins and not (where and None in where.conditions):
            forms = (allow is None) + 2 * (deny is None) + 4 * (where is None)
            hash(group := (search, k, vectors.dtype, vectors.shape[1], forms, *options, *options.values()))
    except BaseException as error:  # the worker must outlive it, and a thread that waits raises it again
        if type(reply) is Answer and not isinstance(error, Exception):
            raise
        reply._end(None, error)
        return None
    return _Request(search, queries, k, filter, where, options, group, reply)


def _answer(batch: list[Waiting], waker: Waker) -> None:
    groups, ended = defaultdict[Any, list[_Request]](list), list[Reply | Answer]()
    for waiting in batch:
        request = waiting if isinstance(waiting, _Request) else _request(*waiting)
        if request and request.reply._begin():
            groups[request.group].append(request)
        else:
            ended.append(waiting[-1])
    if ended:
        waker.wake(ended)
    for requests in groups.values():
        _answer_group(requests)
        waker.wake([request.reply for request in requests])


def _answer_group(requests: list[_Request]) -> None:
    """If a search fails, each half is tried again, until only the requests that fail alone are left."""
    try:
        results = _results(requests)
    except BaseException as error:  # whatever it is, its caller must not be left waiting
        if len(requests) == 1:
            return requests[0].reply._end(None, error)
    else:
        for request, result in zip(requests, results, strict=True):
            request.reply._end(result, None)
        return
    _answer_group(requests[: len(requests) // 2])
    _answer_group(requests[len(requests) // 2 :])


def _results(requests: list[_Request]) -> list[Any]:
    search, queries, k, filter, where, options, *_ = requests[0]
    if len(requests) == 1:
        return [search(queries, k, allow=filter.allow, deny=filter.deny, where=where, **options)]
    counts = [len(request.queries) for request in requests]
    allow = filter.allow if filter.allow is None else _joined([each.filter.allow for each in requests], counts)
    deny = filter.deny if filter.deny is None else _joined([each.filter.deny for each in requests], counts)
    if where is not None:
        where = Where.of_each(condition for request in requests for condition in _each_condition(request))
    queries = np.concatenate([request.queries for request in requests])
    found = search(queries, k, allow=allow, deny=deny, where=where, **options)
    stops = np.cumsum(counts).tolist()
    spans = list(map(slice, [0, *stops], stops))
    # Copies, since a view would lead to the other callers' results.
    if isinstance(found, tuple):
        return [(found[0][span].copy(), found[1][span].copy()) for span in spans]
    return [found[span].copy() for span in spans]


def _joined(sets: list[Any], counts: list[int]) -> Any:
    """One IdSet if all queries share it, or else one for each."""
    each: list[Any] = []
    for own, count in zip(sets, counts, strict=True):
        each += own if isinstance(own, tuple) else [own] * count
    return each[0] if len(set(each)) == 1 else each


def _each_condition(request: _Request) -> list[Any]:
    assert request.where is not None
    conditions, choices = request.where
    return conditions * len(request.queries) if choices is None else [conditions[choice] for choice in choices]
