"""Locks that survive `fork`. The order in which to take them is in docs/how-it-works.md."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any


def after_fork(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):  # not on Windows
        os.register_at_fork(after_in_child=action)


class ForkSafeLock:
    """A re-entrant lock. A forked child keeps it if the forking thread held it, and finds it free otherwise."""

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()
        self.purpose = ""  # the holder may tell waiters what it is doing
        _every_lock.add(self)

    def acquire(self, timeout: float = -1) -> bool:
        return bool(self._lock.acquire(True, min(timeout, threading.TIMEOUT_MAX)))

    def release(self) -> None:
        self._lock.release()

    def is_mine(self) -> bool:
        return bool(self._lock._is_owned())

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


_every_lock: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _free_locks_of_lost_threads() -> None:
    for lock in _every_lock:
        if not lock.is_mine():
            lock._lock = threading.RLock()


after_fork(_free_locks_of_lost_threads)
