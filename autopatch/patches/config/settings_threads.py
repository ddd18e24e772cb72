"""Patch `settings-threads`: a new thread, and each pool task, begins with its creator's settings.

Upstream: a thread begins with an empty context.
Patch: `Thread.start` and `ThreadPoolExecutor.submit` hand over our one ContextVar.
Fallback: declines if those functions have changed shape.
Remove when: `settings-store` and `triton-allocator` go.
"""

from __future__ import annotations

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.helpers import FOREIGN_POOL
from autopatch.settings.handover import for_task, for_thread, run_task
from autopatch.settings.views import EMPTY, current

from .discovery import require_per_context_allocator, require_per_context_settings


def apply(config_module: Any, edits: Edits) -> None:
    require_per_context_settings(config_module)
    edits.share(settings)


def apply_to_triton(triton: Any, edits: Edits) -> None:
    require_per_context_allocator(triton)
    edits.share(settings)


def settings(edits: Edits) -> None:
    @edits.replacing(threading.Thread, "start")
    def start(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        view = current.get()
        if view is not EMPTY and edits.is_on and getattr(self, "_ident", True) is None:
            if sys.version_info < (3, 14):
                self._autopatch_view = for_thread(view)
            elif self._context is None:  # a context that the caller chose is theirs
                self._context = copy_context() if sys.flags.thread_inherit_context else Context()
                self._context.run(current.set, for_thread(view))
        return start.__wrapped__(self, *args, **kwargs)

    @edits.replacing(threading.Thread, "_bootstrap_inner")
    def bootstrap(self: Any) -> Any:
        if "_autopatch_view" in self.__dict__:
            current.set(self.__dict__.pop("_autopatch_view"))
        return bootstrap.__wrapped__(self)

    @edits.replacing(ThreadPoolExecutor, "submit")
    def submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        view = current.get()
        if view is EMPTY or not edits.is_on or isinstance(self, FOREIGN_POOL):
            return submit.__wrapped__(self, fn, *args, **kwargs)
        try:
            current.set(EMPTY)  # submit may start a worker, which must have these settings only while it runs this task
            return submit.__wrapped__(self, run_task, for_task(view), view.frozen, fn, *args, **kwargs)
        finally:
            current.set(view)
