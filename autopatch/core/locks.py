"""Locks that survive Ctrl-C, `fork` and gevent. docs/contributing/how-it-works.md has the order in which to take them.

A lock is used in one of two ways: its `guard` around a few lines of our own, or a Hold around other people's code.
Each is a `_thread.RLock`, which gevent leaves alone, and which is taken and released with no Python code in between.
"""

from __future__ import annotations

import _thread
import os
import time
import weakref
from collections.abc import Callable, Hashable
from functools import partial, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

from . import log
from .scopes import Scope, here, scope_value, still_open
from .steps import Step, make_wrapper

P = ParamSpec("P")
T = TypeVar("T")

SHORT_WAIT = 30.0  # seconds, where the holder may well be waiting for the waiter
LONG_WAIT = 120.0  # seconds, where the holder is far more likely to be busy
_MOST_HOLDERS = 30  # a waiter that others keep overtaking waits for at most this many deadlines
_POLL = 0.02


def after_fork(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):  # not on Windows
        os.register_at_fork(after_in_child=action)


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock. A forked child keeps it if the forking thread held it, and finds it free otherwise."""

    holder: Hold | None = None  # the latest Hold that has taken it
    _is_owned: Callable[[], bool]  # RLock's own method, which says whether this thread holds it

    def __init__(self) -> None:
        _every_lock.add(self)

    def guard(self, function: Callable[P, T]) -> Callable[P, T]:
        """A decorator, in place of `with lock:`, which Ctrl-C can leave held on Python 3.14 (CPython issue 148874)."""

        @wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                if not self.acquire(True, SHORT_WAIT):  # a signal handler or a finalizer may be stalling its holder
                    log.warn_once(f"{function.__qualname__} waited {SHORT_WAIT:g} s for a lock, and went on without it")
                return function(*args, **kwargs)
            finally:
                try:  # noqa: SIM105, since a signal handler could run inside suppress()
                    self.release()
                except RuntimeError:  # we never got it
                    pass

        return guarded


_every_lock: weakref.WeakSet[Any] = weakref.WeakSet()
_NEVER_HELD = Lock()


def _free_locks_of_lost_threads() -> None:
    for lock in _every_lock:
        if not lock._is_owned():
            lock._at_fork_reinit()
            lock.holder = None


after_fork(_free_locks_of_lost_threads)


class Activity(NamedTuple):
    """What a lock is taken for."""

    name: str
    deadline: Callable[[Hold], float]  # seconds to wait for this holder. 0 means: go on at once, with no warning
    advice: str  # for the warning after the deadline


class Hold(Scope):
    """Holds one lock around other people's code. Acquire it inside `around`, which releases it whatever happens.

    The holder's helpers, and nested calls, do not wait for it. They take an inner lock instead, one at a time.
    """

    def __init__(self, activity: Activity) -> None:
        super().__init__({})
        self.activity = activity
        self.gave_up: set[int] = set()  # threads that stopped waiting. They may be helpers that we did not recognise
        self.since = 0.0
        self.has_waited = False
        self._lock = _NEVER_HELD

    def around(self, step: Step | None = None) -> Step:
        try:
            return (yield) if step is None else (yield from step)
        finally:
            # Not self.release(): a signal handler could run as that call begins.
            try:
                self.values = {}
                self._lock.release()
            except RuntimeError:  # we never got it
                pass
            self._lock = _NEVER_HELD
            here.scopes = still_open(here.scopes)

    def acquire(self, lock: Lock) -> bool:
        """Return False if the deadline has passed and we do not have the lock."""
        outer = scope_value(lock)
        self._lock = lock if outer is None else outer.inner_lock()
        is_held = self._lock.acquire(False) or self._wait()
        if is_held:
            self.since = time.monotonic()
            self._lock.holder = self
        self.values = {lock: self}
        self.open()
        return is_held

    def release(self) -> None:
        """Release the lock before `around` has ended, or where upstream has separate calls to enter and to leave."""
        step = self.around()
        next(step)
        step.close()

    def inner_lock(self) -> Lock:
        lock: Lock = vars(self).get("_inner") or vars(self).setdefault("_inner", Lock())
        return lock

    def _wait(self) -> bool:
        began = time.monotonic()
        self.has_waited = True
        while True:
            holder = self._lock.holder or self  # for an instant, a new lock has no holder yet
            deadline = self.activity.deadline(holder)
            if holder.values and (not deadline or self.thread in holder.gave_up):
                return False
            if self._lock.acquire(True, _POLL):
                return True
            now = time.monotonic()
            is_overdue = bool(holder.values) and now - max(began, holder.since) >= deadline
            if is_overdue or now - began >= _MOST_HOLDERS * max(deadline, _POLL):
                break
        if deadline:
            holder.gave_up.add(self.thread)
            log.warn_once(
                f"a {self.activity.name} waited {deadline:g} s for another thread's {holder.activity.name}, "
                f"and went on without it. {self.activity.advice}",
                topic=self.activity.advice,
            )
        return False


def locked(lock: Lock, activity: Activity, step: Step | None = None) -> Step:
    """Hold the lock during a step or the wrapped call. After the deadline, go on without the lock, as stock would."""
    hold = Hold(activity)

    def acquire_and_go_on() -> Step:
        hold.acquire(lock)
        return (yield) if step is None else (yield from step)

    return hold.around(acquire_and_go_on())


def run_locked(lock: Lock, activity: Activity, function: Callable[[], T]) -> T:
    """Do the same around a plain call."""
    result: T = make_wrapper(function, [partial(locked, lock, activity)])()
    return result


_flights: weakref.WeakValueDictionary[Hashable, Lock] = weakref.WeakValueDictionary()
_flights_lock = Lock()


@_flights_lock.guard
def single_flight(key: Hashable) -> Lock:
    """Return the lock for one piece of work. We do not store it on upstream's object, which must stay picklable."""
    return _flights.setdefault(key, Lock())
