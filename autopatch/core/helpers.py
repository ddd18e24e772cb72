"""Hands a thread's open scopes to its helpers: the threads that it starts, and the pool tasks that it submits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from . import handover
from .edits import Edits
from .scopes import Scopes, here, own_scopes, still_open


def follow_helpers(edits: Edits) -> None:
    """Make scopes reach helper threads. Each patch that opens a Scope, or takes a Hold, calls this."""
    edits.share(helpers)


def helpers(edits: Edits) -> None:
    edits.share(handover.thread_starts)
    edits.add(handover.to_threads, _to_thread)
    edits.add(handover.to_tasks, _to_task)


def _to_thread(thread: Any, is_pools: bool) -> Callable[[], object] | None:
    return partial(setattr, here, "scopes", still_open(here.scopes)) if here.scopes and not is_pools else None


def _to_task(task: handover.Task) -> handover.Task:
    return partial(_help, still_open(here.scopes), task) if here.scopes else task


def _help(scopes: Scopes, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        here.scopes += scopes
        return task(*args, **kwargs)
    finally:
        here.scopes = own_scopes()
        del task, args, kwargs  # or a stored exception's traceback would keep them alive
