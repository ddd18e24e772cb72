"""Who is running: the main thread itself, one of its tasks, or a worker thread.

A task is any other `contextvars.Context` on the main thread. Asyncio, trio and greenlet give one to each of theirs.
"""

from __future__ import annotations

import os
import sys
import threading
from contextvars import Context

from autopatch.core import options
from autopatch.core.locks import after_fork
from autopatch.core.unsafe import running_context

main_context: Context | None = None  # the main thread's own, once we have seen it


class _Thread(threading.local):
    def __init__(self) -> None:
        # We go by the native id, since gevent gives each greenlet its own ident.
        self.is_main = threading.get_native_id() in (threading.main_thread().native_id, os.getpid())


this_thread = _Thread()


def is_main_thread() -> bool:
    return this_thread.is_main


def counts_as_main_thread() -> bool:
    return this_thread.is_main or options.current.share == "all"


def is_task(context: Context) -> bool:
    """Whether the running context is a task of the main thread."""
    global main_context
    if context is main_context or not this_thread.is_main:
        return False
    if main_context is None and not _was_entered(context) and not _is_in_greenlet():
        main_context = context
    return context is not main_context


def _was_entered(context: Context) -> bool:
    """A task runs inside its context's `run`, which refuses a second call. A thread's own context is never entered."""
    try:
        context.run(tuple)
    except RuntimeError:
        return True
    return False


def _is_in_greenlet() -> bool:
    getcurrent = getattr(sys.modules.get("greenlet"), "getcurrent", None)
    return getcurrent is not None and getcurrent().parent is not None


def _become_main_thread() -> None:
    """The thread or task that has forked is the child's main program."""
    global main_context
    this_thread.is_main = True
    main_context = running_context()


after_fork(_become_main_thread)
