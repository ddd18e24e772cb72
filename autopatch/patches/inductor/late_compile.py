"""Patch `late-compile`: a thread can still compile after the main script has returned.

Upstream: from then on Python's pools take no more work, so inductor raises "cannot schedule new futures".
Patch: such work runs on the compiling thread.
Fallback: declines if inductor no longer uses ThreadPoolExecutor.
Remove when: inductor falls back by itself.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.errors import Declined
from autopatch.core.shapes import expect
from autopatch.core.steps import Step


def _main_has_returned() -> bool:
    return bool(getattr(threading, "_SHUTTING_DOWN", False))


class _LateFuture(Future[Any]):
    """Runs its task on the thread that first asks for the result."""

    def __init__(self, task: Callable[[], Any]) -> None:
        super().__init__()
        self._tasks = [task]

    def run(self) -> None:
        with suppress(IndexError):
            task = self._tasks.pop()
            try:
                self.set_result(task())
            except Exception as error:
                self.set_exception(error)

    def result(self, timeout: float | None = None) -> Any:
        self.run()
        return super().result(timeout)


class _BuildPool(ThreadPoolExecutor):
    """The submitter holds a file lock that the task needs, so a late task must wait until its result is wanted."""

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(fn, *args, **kwargs)
        except RuntimeError:
            if not _main_has_returned():
                raise
        return _LateFuture(partial(fn, *args, **kwargs))


class _PrecompilePool(_BuildPool):
    """The submitter waits with `as_completed`, which never asks for a result. So a late task must run at once."""

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(fn, *args, **kwargs)
        if isinstance(future, _LateFuture):
            future.run()
        return future


def apply(torch: Any, edits: Edits) -> None:
    """Dynamo imports this module, and importing it after the main script has returned is an error."""
    with suppress(RuntimeError):  # it is too late already, and the user's `import torch` need not hear of it
        import concurrent.futures.process  # noqa: F401


def _replace_pools(module: Any, pool_class: type, edits: Edits) -> None:
    if getattr(module, "ThreadPoolExecutor", None) is not ThreadPoolExecutor:
        raise Declined(f"{module.__name__} does not use ThreadPoolExecutor")
    edits.set(module, "ThreadPoolExecutor", pool_class)


def apply_to_select_algorithm(select_algorithm: Any, edits: Edits) -> None:
    _replace_pools(select_algorithm, _PrecompilePool, edits)


def apply_to_async_compile(async_compile: Any, edits: Edits) -> None:
    _replace_pools(async_compile, _BuildPool, edits)
    expect(async_compile, "AsyncCompile.pool").cache_clear()  # one made before install()
    edits.wrap(async_compile, "AsyncCompile.use_process_pool", _unless_late)


def _unless_late(*args: Any, **kwargs: Any) -> Step:
    return not _main_has_returned() and (yield)
