"""Patch `fx-turns`: an FX trace does not disturb other threads.

A trace patches `nn.Module.__call__` and more for the whole process, and a compile takes those patches
off and puts them back. So traces and compiles take turns, and a trace's patches act only on those who take part in it.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import wrapt

from ..core import problems
from ..core.edits import Edits, expect, expect_function
from ..core.locks import ForkSafeLock
from ..core.work import COMPILE, TRACE, Turn, Work, fact, here
from . import traces

PATIENCE = 30.0  # the holder may be waiting for the very thread that wants a turn
# By waiter and holder. Compiles wait for each other on stock too, and inductor hands no compile to another thread.
_SAFE_WAITS = {("compile", "compile"), ("compile", "lowering"), ("lowering", "lowering")}

_turn = Turn()
_thread = threading.local()


@contextmanager
def turn(activity: str) -> Iterator[None]:
    before, here.works = here.works, traces.works()
    try:
        with _turn.take(functools.partial(_wait, activity)):
            yield
    finally:
        here.works = before


def _wait(activity: str, lock: ForkSafeLock) -> bool:
    while not lock.acquire(0):
        may_be_awaited = hasattr(_thread, "gave_up") or (lock.purpose == "trace" and _is_autograd_thread())
        if may_be_awaited and (activity, lock.purpose) not in _SAFE_WAITS:
            return False
        if lock.acquire(PATIENCE):
            break
        if (activity, lock.purpose) not in _SAFE_WAITS:
            _thread.gave_up = True  # it may be a helper that we do not know of, so it never waits again
            problems.warn_once(
                f"a {activity} waited {PATIENCE:g} s for another thread's {lock.purpose}, and went on beside it "
                "as on stock torch. If one waits for the other, set AUTOPATCH_DISABLE=fx-turns."
            )
    lock.purpose = activity
    return True


def _is_autograd_thread() -> bool:
    """Such a thread runs the backward pass of a traced function while the tracer waits for it."""
    in_backward = sys.modules["torch"]._C._current_graph_task_id() != -1
    return in_backward and type(threading.current_thread()).__name__ == "_DummyThread"


class _CompileLock(wrapt.ObjectProxy):  # type: ignore[misc]
    """Dynamo's lock, preceded by a turn: a trace may compile, so the turn has to come first."""

    def __init__(self, lock: Any) -> None:
        super().__init__(lock)
        self._self_entered: list[ExitStack] = []  # only the lock's holder touches it

    def __enter__(self) -> Any:
        lock = self.__wrapped__
        with ExitStack() as steps:
            if not lock._is_owned():
                if fact(COMPILE):  # a helper cannot compile until its compile ends, and must not hold a turn till then
                    with lock:
                        pass
                steps.enter_context(turn("compile"))
            entered = steps.enter_context(lock)
            steps.enter_context(Work({COMPILE: True}))
            self._self_entered.append(steps.pop_all())
        return entered

    def __exit__(self, *exception: object) -> None:
        self._self_entered.pop().close()


def apply_to_dynamo(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame, "compile_lock")
    expect(convert_frame.compile_lock, "_is_owned", "__enter__")
    edits.set(convert_frame, "compile_lock", _CompileLock(convert_frame.compile_lock))


def confine_patches(symbolic_trace: Any, edits: Edits) -> None:
    expect(symbolic_trace, "_Patcher")
    patch_method = expect_function(symbolic_trace._Patcher, "patch_method", "self", "cls", "name", "new_fn")

    @edits.replacing(symbolic_trace._Patcher, "patch_method")
    def patch_for_this_trace(self: Any, cls: type, name: str, new_fn: Any, *args: Any, **kwargs: Any) -> Any:
        trace, unpatched = fact(TRACE), getattr(cls, name)

        @functools.wraps(new_fn)
        def if_in_trace(*args: Any, **kwargs: Any) -> Any:
            return (new_fn if fact(trace) or fact(trace, among=traces.works()) else unpatched)(*args, **kwargs)

        return patch_method(self, cls, name, new_fn if trace is None else if_in_trace, *args, **kwargs)
