"""Patch `settings-threads`: a new thread, and each pool task, begins with what its creator sees."""

from __future__ import annotations

import concurrent.futures
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from typing import Any

from ..edits import Edits, expect_function
from .context import EMPTY, current, for_thread, run_task
from .discovery import require_per_context_allocator, require_per_context_settings

_applied_with: Edits | None = None


def apply_for_torch(config_module: Any, edits: Edits) -> None:
    require_per_context_settings(config_module)
    _apply(edits)


def apply_for_triton(triton: Any, edits: Edits) -> None:
    require_per_context_allocator(triton)
    _apply(edits)


def _apply(edits: Edits) -> None:
    global _applied_with
    if _applied_with is not edits:
        _applied_with = edits
        _patch_threads(edits)
        _patch_pools(edits)


def _patch_threads(edits: Edits) -> None:
    # `run` is left alone: subclasses override it, and replacing it on the instance makes reference cycles.
    start = expect_function(threading.Thread, "start")

    @edits.replacing(threading.Thread, "start")
    def start_with_settings(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        view = current.get()
        if view is not EMPTY and edits.active and getattr(self, "_ident", True) is None:
            if sys.version_info < (3, 14):
                self._autopatch_view = for_thread(view)
            elif self._context is None:  # a context that the caller chose is theirs
                self._context = copy_context() if sys.flags.thread_inherit_context else Context()
                self._context.run(current.set, for_thread(view))
        return start(self, *args, **kwargs)

    if sys.version_info < (3, 14):
        bootstrap = expect_function(threading.Thread, "_bootstrap_inner")

        @edits.replacing(threading.Thread, "_bootstrap_inner")
        def bootstrap_with_settings(self: Any) -> Any:
            if "_autopatch_view" in self.__dict__:
                current.set(self.__dict__.pop("_autopatch_view"))
            return bootstrap(self)


def _patch_pools(edits: Edits) -> None:
    submit = expect_function(ThreadPoolExecutor, "submit")
    # Its tasks are pickled for another interpreter, which has its own torch.
    foreign = getattr(concurrent.futures, "InterpreterPoolExecutor", None) or ()

    @edits.replacing(ThreadPoolExecutor, "submit")
    def submit_with_settings(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        view = current.get()
        if view is EMPTY or not edits.active or isinstance(self, foreign):
            return submit(self, fn, *args, **kwargs)
        token = current.set(EMPTY)  # submit may start a worker, which must inherit nothing for life
        try:
            return submit(self, run_task, view.visible(view.layers), view.hold.shared, fn, *args, **kwargs)
        finally:
            current.reset(token)
