"""Patch `settings-threads`: a new thread, and each pool task, begins with its creator's settings.

Upstream: a thread begins with an empty context.
Patch: `Thread.start` and `ThreadPoolExecutor.submit` hand over our one ContextVar. For other patches, the same wrappers
hand over open scopes.
Fallback: declines if those functions have changed shape.
Remove when: `settings-store` and `triton-allocator` go.
"""

from __future__ import annotations

import concurrent.futures
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from typing import Any

from autopatch.core.edits import Edits, expect_function
from autopatch.core.scopes import Scopes, here, own_scopes, still_open
from autopatch.settings.handover import for_task, for_thread, run_task
from autopatch.settings.store import EMPTY, current

from .discovery import require_per_context_allocator, require_per_context_settings

_SETTINGS = "settings-threads"


def apply_for_torch(config_module: Any, edits: Edits) -> None:
    require_per_context_settings(config_module)
    follow_helpers(edits)


def apply_for_triton(triton: Any, edits: Edits) -> None:
    require_per_context_allocator(triton)
    follow_helpers(edits)


def follow_helpers(edits: Edits) -> None:
    """Each patch that opens a Scope, or takes a Hold, calls this."""
    _wrap_threads(edits)
    _wrap_pools(edits)


def _wrap_threads(edits: Edits) -> None:
    # `run` is left alone: subclasses override it, and replacing it on the instance makes reference cycles.
    stock_start = expect_function(threading.Thread, "start")
    stock_bootstrap = expect_function(threading.Thread, "_bootstrap_inner")

    @edits.replacing(threading.Thread, "start", hot=True)
    def start(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        view = current.get()
        if here.scopes and start.patches and getattr(self, "_ident", True) is None:
            self._autopatch_scopes = still_open(here.scopes)
        if view is not EMPTY and _SETTINGS in start.patches and getattr(self, "_ident", True) is None:
            if sys.version_info < (3, 14):
                self._autopatch_view = for_thread(view)
            elif self._context is None:  # a context that the caller chose is theirs
                self._context = copy_context() if sys.flags.thread_inherit_context else Context()
                self._context.run(current.set, for_thread(view))
        return stock_start(self, *args, **kwargs)

    @edits.replacing(threading.Thread, "_bootstrap_inner", hot=True)
    def bootstrap(self: Any) -> Any:
        if "_autopatch_scopes" in self.__dict__:
            here.scopes = self.__dict__.pop("_autopatch_scopes")
        if "_autopatch_view" in self.__dict__:
            current.set(self.__dict__.pop("_autopatch_view"))
        return stock_bootstrap(self)


def _wrap_pools(edits: Edits) -> None:
    stock = expect_function(ThreadPoolExecutor, "submit")
    # Its tasks are pickled for another interpreter, which has its own torch.
    foreign = getattr(concurrent.futures, "InterpreterPoolExecutor", None) or ()

    @edits.replacing(ThreadPoolExecutor, "submit", hot=True)
    def submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        view = current.get()
        scopes = here.scopes
        if (view is EMPTY and not scopes) or not submit.patches or isinstance(self, foreign):
            return stock(self, fn, *args, **kwargs)
        if scopes:
            args = (still_open(scopes), fn, *args)
            fn = _help
        try:
            # submit may start a worker, which must inherit nothing for life.
            here.scopes = ()
            current.set(EMPTY)
            if view is EMPTY or _SETTINGS not in submit.patches:
                return stock(self, fn, *args, **kwargs)
            return stock(self, run_task, for_task(view), view.frozen, fn, *args, **kwargs)
        finally:
            here.scopes = scopes
            current.set(view)


def _help(scopes: Scopes, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        here.scopes += scopes
        return task(*args, **kwargs)
    finally:
        here.scopes = own_scopes()
        del task, args, kwargs  # or a stored exception's traceback would keep them alive
