"""Scopes and helpers.

A scope holds the state of one trace, compile or tuning, which unrelated threads must not see. A program may hand part
of that work to another thread and wait for the answer. So a thread that is started inside the scope, or a pool task
that is submitted there, is called a helper, and sees the scope's values until it closes.

Python runs a signal handler only at a call or a backward jump. So a `finally` here closes its scope by an assignment,
before it calls anything, and Ctrl-C cannot leave one open. Python 3.10 also runs one as an exception enters a
`finally`, unless that begins with a `try`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from threading import get_ident
from typing import Any

from .steps import Step, make_wrapper

_CLOSES_AT = "the value whose assignment closes this scope"


class Scope:
    """A closed scope has no values, on any thread that it has reached."""

    __slots__ = ("thread", "values")

    def __init__(self, values: dict[Any, Any]) -> None:
        self.values = values
        self.thread = get_ident()

    def is_mine(self) -> bool:
        return self.thread == get_ident()

    def around(self, step: Step | None = None) -> Step:
        """Keep the scope open during a step, or else during the call that is being wrapped."""
        try:
            here.scopes = (self, *here.scopes)
            return (yield) if step is None else (yield from step)
        finally:
            try:
                self.values = {}
            finally:
                here.scopes = still_open(here.scopes)

    def run(self, function: Callable[[], Any]) -> Any:
        return make_wrapper(function, [self.around])()

    def open(self) -> Scope:
        """Use this only where upstream has separate calls to enter and to leave. Use `around` everywhere else."""
        here.scopes = (self, *here.scopes)
        return self

    def close(self) -> None:
        self.values = {}
        here.scopes = still_open(here.scopes)


Scopes = tuple[Scope, ...]  # the innermost first


class _Thread(threading.local):
    scopes: Scopes = ()


here = _Thread()


def still_open(scopes: Scopes) -> Scopes:
    return tuple([scope for scope in scopes if scope.values])


def own_scopes() -> Scopes:
    """Return the scopes that this thread has opened itself, without those that it sees as a helper."""
    return tuple([scope for scope in here.scopes if scope.values and scope.is_mine()])


def scope_value(key: object, default: Any = None, among: Scopes | None = None) -> Any:
    for scope in here.scopes if among is None else among:
        values = scope.values  # read once, since another thread may close the scope
        if key in values:
            return values[key]
    return default


def assign_scope_value(key: object, value: Any, current: Any, open_scopes: set[Scope]) -> None:
    """Stand in for a global that upstream assigns and later restores. Meanwhile, a scope of this thread holds it."""
    own = next((scope for scope in own_scopes() if key in scope.values), None)
    if own is None:
        if value != current:
            scope = Scope({key: value, _CLOSES_AT: current})
            open_scopes.add(scope)
            scope.open()
    elif own.values.get(_CLOSES_AT, _CLOSES_AT) == value:
        own.close()
        open_scopes.discard(own)
    else:
        own.values[key] = value
