"""What a thread is part of: a trace, a compile or a tuning, its own or that of the thread that it helps.

A program may hand part of such work to another thread and wait for it. So state that we keep from other threads is a
fact of the work, which its helpers see too, and a lock that is held around other people's code is a Turn.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from .locks import ForkSafeLock, after_fork

TRACE, COMPILE = "trace", "compile"  # facts that several folders ask for
_ENDS_AT = "the value whose assignment ends this work"


class Work:
    """It begins when it is made. Once it has ended it has no facts, on any thread that it has reached."""

    __slots__ = ("facts", "helpers", "thread")

    def __init__(self, facts: dict[Any, Any]) -> None:
        self.facts, self.thread = facts, get_ident()
        self.helpers: tuple[int, ...] = ()  # the threads that have joined it
        here.works = (self, *here.works)

    def end(self, *exception: object) -> None:
        self.facts = {}
        here.works = unfinished(here.works)

    def __enter__(self) -> Work:
        return self

    __exit__ = end


Works = tuple[Work, ...]  # the innermost first


class _Thread(threading.local):
    works: Works = ()


here = _Thread()


def unfinished(works: Works) -> Works:
    return tuple([work for work in works if work.facts])


def join(works: Works) -> None:
    here.works += works
    for work in works:
        if get_ident() not in work.helpers:
            work.helpers = (*work.helpers[-255:], get_ident())


def own_works() -> Works:
    """Those that this thread began itself."""
    return tuple([work for work in here.works if work.thread == get_ident() and work.facts])


def fact(key: object, default: Any = None, among: Works | None = None) -> Any:
    for work in here.works if among is None else among:
        if key in (facts := work.facts):
            return facts[key]
    return default


def assign_fact(key: object, value: Any, current: Any, under_way: set[Work]) -> None:
    """For a global that upstream assigns, and later assigns back. In between, it is a fact of this thread's work."""
    own = next((work for work in own_works() if key in work.facts), None)
    if own is None:
        if value != current:
            under_way.add(Work({key: value, _ENDS_AT: current}))
    elif own.facts.get(_ENDS_AT, _ENDS_AT) == value:
        under_way.discard(own)
        own.end()
    else:
        own.facts[key] = value


class Turn:
    """One piece of work at a time. Its helpers do not wait for it, but take turns among themselves."""

    def __init__(self) -> None:
        self._lock = ForkSafeLock()

    @contextmanager
    def take(self, wait: Callable[[ForkSafeLock], bool] = ForkSafeLock.acquire) -> Iterator[None]:
        """`wait` acquires the lock, or gives up and returns False: then the work goes on beside the other."""
        holder, lock = fact(self, (None, self._lock))
        if holder == get_ident():
            yield
            return
        taken = wait(lock)
        try:
            with Work({self: (get_ident(), ForkSafeLock())}):
                yield
        finally:
            if taken:
                lock.release()


class TurnPerObject:
    """Kept off the objects, so that they can still be copied and pickled."""

    def __init__(self) -> None:
        self._turns: weakref.WeakKeyDictionary[Any, Turn] = weakref.WeakKeyDictionary()

    def __getitem__(self, owner: object) -> Turn:
        return self._turns.setdefault(owner, Turn())


class Sides:
    """Kinds of work that keep out of each other's way. Work of one kind overlaps, and what is nested does not wait."""

    def __init__(self) -> None:
        self._forget()
        after_fork(self._forget)

    def _forget(self) -> None:
        self._changed = threading.Condition()
        self._inside: dict[object, str] = {}

    @contextmanager
    def enter(self, side: str, wait: Callable[[Callable[[float], bool]], object]) -> Iterator[None]:
        """`wait` gets a function that waits so many seconds for the other side to leave."""
        changed, inside, ticket = self._changed, self._inside, object()

        def until_free(seconds: float) -> bool:
            return changed.wait_for(lambda: set(inside.values()) <= {side}, min(seconds, threading.TIMEOUT_MAX))

        with changed:
            if not fact(self):
                wait(until_free)
            inside[ticket] = side
        try:
            with Work({self: True}):
                yield
        finally:
            if changed is self._changed:  # or else we are in a fork, where a lost thread may hold it
                with changed:
                    del inside[ticket]
                    changed.notify_all()
