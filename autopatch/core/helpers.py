"""Hands a thread's open scopes to its helpers: the threads that it starts, and the pool tasks that it submits."""

from __future__ import annotations

import concurrent.futures
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .edits import Edits
from .scopes import Scopes, here, own_scopes, still_open

# Its tasks are pickled for another interpreter, which has its own torch.
FOREIGN_POOL = getattr(concurrent.futures, "InterpreterPoolExecutor", None) or ()


def follow_helpers(edits: Edits) -> None:
    """Make scopes reach helper threads. Each patch that opens a Scope, or takes a Hold, calls this."""
    edits.share(helpers)


def helpers(edits: Edits) -> None:
    # `run` is left alone: subclasses override it, and replacing it on the instance makes reference cycles.
    @edits.replacing(threading.Thread, "start")
    def start(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if here.scopes and edits.is_on and getattr(self, "_ident", True) is None:
            self._autopatch_scopes = still_open(here.scopes)
        return start.__wrapped__(self, *args, **kwargs)

    @edits.replacing(threading.Thread, "_bootstrap_inner")
    def bootstrap(self: Any) -> Any:
        if "_autopatch_scopes" in self.__dict__:
            here.scopes = self.__dict__.pop("_autopatch_scopes")
        return bootstrap.__wrapped__(self)

    @edits.replacing(ThreadPoolExecutor, "submit")
    def submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        scopes = here.scopes
        if not scopes or not edits.is_on or isinstance(self, FOREIGN_POOL):
            return submit.__wrapped__(self, fn, *args, **kwargs)
        try:
            here.scopes = ()  # submit may start a worker, which must share a scope only while it runs this task
            return submit.__wrapped__(self, _help, still_open(scopes), fn, *args, **kwargs)
        finally:
            here.scopes = scopes


def _help(scopes: Scopes, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        here.scopes += scopes
        return task(*args, **kwargs)
    finally:
        here.scopes = own_scopes()
        del task, args, kwargs  # or a stored exception's traceback would keep them alive
