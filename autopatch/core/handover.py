"""Our wrappers of `Thread.start` and `ThreadPoolExecutor.submit`, through which patches hand state to other threads."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .edits import Edits

Task = Callable[..., Any]

# Each gets a thread that is about to start, and whether a pool is starting it. A pool's thread takes nothing over for
# good, since each of its tasks brings its own. Each may return a function for that thread to call first.
to_threads: list[Callable[[Any, bool], Callable[[], object] | None]] = []
# Each gets a task that is being submitted, and returns that same task or a wrapper of it.
to_tasks: list[Callable[[Task], Task]] = []

# Its tasks are pickled for another interpreter, which has its own torch.
_INTERPRETER_POOL = getattr(concurrent.futures, "InterpreterPoolExecutor", None) or ()


class _Thread(threading.local):
    is_submitting = False


_here = _Thread()


def thread_starts(edits: Edits) -> None:
    # `run` is left alone: subclasses override it, and replacing it on the instance makes reference cycles.
    @edits.replacing(threading.Thread, "start")
    def start(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if edits.is_on and getattr(self, "_ident", True) is None:
            for hand_over in to_threads:
                if take_over := hand_over(self, _here.is_submitting):
                    vars(self).setdefault("_autopatch_first_calls", []).append(take_over)
        return start.__wrapped__(self, *args, **kwargs)

    @edits.replacing(threading.Thread, "_bootstrap_inner")
    def bootstrap(self: Any, /) -> Any:
        first_calls = self.__dict__.pop("_autopatch_first_calls", None)
        while first_calls:
            first_calls.pop()()
        return bootstrap.__wrapped__(self)

    @edits.replacing(ThreadPoolExecutor, "submit")
    def submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        task = fn
        for hand_over in to_tasks:
            task = hand_over(task)
        if task is fn or not edits.is_on or isinstance(self, _INTERPRETER_POOL):
            return submit.__wrapped__(self, fn, *args, **kwargs)
        try:
            _here.is_submitting = True
            return submit.__wrapped__(self, task, *args, **kwargs)
        finally:
            _here.is_submitting = False
