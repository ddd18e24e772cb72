"""Patch `settings-threads`: a new thread, and each pool task, begins with its creator's settings.

Upstream: a thread begins with an empty context.
Patch: `Thread.start` and `ThreadPoolExecutor.submit` hand over our one ContextVar.
Fallback: declines if those functions have changed shape.
Remove when: `settings-store` and `triton-allocator` go.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from autopatch.core import handover
from autopatch.core.edits import Edits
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
    edits.share(handover.thread_starts)
    edits.add(handover.to_threads, _to_thread)
    edits.add(handover.to_tasks, _to_task)


def _to_thread(thread: Any, is_pools: bool) -> Callable[[], object] | None:
    view = current.get()
    if view is EMPTY:
        return None
    view = EMPTY if is_pools else for_thread(view)
    if sys.version_info < (3, 14):
        return partial(current.set, view)
    if thread._context is None:  # a context that the caller chose is theirs
        thread._context = copy_context() if sys.flags.thread_inherit_context else Context()
        thread._context.run(current.set, view)
    return None


def _to_task(task: handover.Task) -> handover.Task:
    view = current.get()
    return task if view is EMPTY else partial(run_task, for_task(view), view.frozen, task)
