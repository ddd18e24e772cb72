"""Patch `fx-turns`: an FX trace does not disturb other threads.

A trace patches `nn.Module.__call__` and more for the whole process, and a compile takes those patches
off and puts them back. So traces and compiles take turns, and a trace's patches act on its thread alone.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any

from .. import problems
from ..edits import Edits, expect, expect_function
from ..locks import ForkSafeLock

PATIENCE = 30.0  # a traced function may be waiting for the very thread that wants a turn
traces_ended = 0


class _Thread(threading.local):
    trace: object = None  # stands for the outermost trace that this thread is in
    turns: tuple[bool, ...] = ()  # for each `with compile_lock` that it is in: did it get a turn?


class _Turn:
    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._holder = ""
        self._overdue = False

    def take(self, activity: str) -> bool:
        if self._lock.is_mine():
            return self._lock.acquire()
        if not self._lock.acquire(0) and not self._wait(activity):
            return False
        self._holder, self._overdue = activity, False
        return True

    def give_back(self) -> None:
        self._lock.release()

    def _wait(self, activity: str) -> bool:
        while True:
            both_compile = activity == self._holder == "compile"  # they wait for each other on stock torch too
            if not both_compile and (self._overdue or (self._holder == "trace" and _is_autograd_thread())):
                return False
            if self._lock.acquire(PATIENCE):
                return True
            if not activity == self._holder == "compile":
                self._overdue = True
                problems.warn_once(
                    f"a {activity} waited {PATIENCE:g} s for another thread's {self._holder}, and went on beside it "
                    "as on stock torch. If one waits for the other, set AUTOPATCH_DISABLE=fx-turns."
                )


def _is_autograd_thread() -> bool:
    """Such a thread runs the backward pass of a traced function while the tracer waits for it."""
    in_backward = sys.modules["torch"]._C._current_graph_task_id() != -1
    return in_backward and type(threading.current_thread()).__name__ == "_DummyThread"


_turn, _thread = _Turn(), _Thread()


class _CompileLock:
    """Dynamo's lock, preceded by a turn: a trace may compile, so the turn has to come first."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)

    def __enter__(self) -> Any:
        taken = not self._lock._is_owned() and _turn.take("compile")
        try:
            entered = self._lock.__enter__()
        except BaseException:
            if taken:
                _turn.give_back()
            raise
        _thread.turns += (taken,)
        return entered

    def __exit__(self, *exception: object) -> None:
        self._lock.__exit__(*exception)
        taken, _thread.turns = _thread.turns[-1], _thread.turns[:-1]
        if taken:
            _turn.give_back()


def apply_to_dynamo(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame, "compile_lock")
    expect(convert_frame.compile_lock, "_is_owned", "__enter__")
    edits.set(convert_frame, "compile_lock", _CompileLock(convert_frame.compile_lock))


def apply_to_fx(symbolic_trace: Any, edits: Edits) -> None:
    expect(symbolic_trace, "Tracer", "_Patcher")
    trace = expect_function(symbolic_trace.Tracer, "trace", "self")
    patch_method = expect_function(symbolic_trace._Patcher, "patch_method", "self", "cls", "name", "new_fn")

    @edits.replacing(symbolic_trace.Tracer, "trace")
    def trace_in_turn(*args: Any, **kwargs: Any) -> Any:
        global traces_ended
        if _thread.trace is not None:
            return trace(*args, **kwargs)
        taken = not _thread.turns and _turn.take("trace")  # inside a compile, that has settled the matter
        _thread.trace = object()
        try:
            return trace(*args, **kwargs)
        finally:
            _thread.trace = None
            traces_ended += 1
            if taken:
                _turn.give_back()

    @edits.replacing(symbolic_trace._Patcher, "patch_method")
    def patch_for_this_thread(self: Any, cls: type, name: str, new_fn: Any, *args: Any, **kwargs: Any) -> Any:
        owner, unpatched = _thread.trace, getattr(cls, name)

        @functools.wraps(new_fn)
        def by_thread(*args: Any, **kwargs: Any) -> Any:
            return (new_fn if _thread.trace is owner else unpatched)(*args, **kwargs)

        return patch_method(self, cls, name, new_fn if owner is None else by_thread, *args, **kwargs)
