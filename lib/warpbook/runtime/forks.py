"""Locks that survive `fork`. A child has only the thread that forked, so nothing would release the others' locks."""

import os
from typing import Any, TypeVar
from weakref import WeakSet

Lock = TypeVar("Lock")

_locks: WeakSet[Any] = WeakSet()


def released_at_fork(lock: Lock) -> Lock:
    """Returns this `threading.Lock` or `RLock`, which a forked child will find free."""
    _locks.add(lock)
    return lock


def _release_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # as `logging` does for its handlers


os.register_at_fork(after_in_child=_release_all)
