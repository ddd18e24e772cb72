"""Keeps the main thread's asyncio tasks and greenlets from saving each other's passing values.

A task that reads a setting and then assigns it may be about to restore it. So its assignment is a draft: other threads
see it at once, but the rest of the main thread sees it only if the task ends without having restored the old value.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from .store import Override, Setting, current, is_in_open_patch, is_main_thread, shared

# The values that each task has read of a setting while it had no draft of it. It may restore any of them.
_saved: weakref.WeakKeyDictionary[Any, dict[Setting, list[Any]]] = weakref.WeakKeyDictionary()
_MOST_SAVED = 16


class Draft:
    def __init__(self, task: Any, replaced: Override | None) -> None:
        self.task: Callable[[], Any] = weakref.ref(task)
        self.replaced = replaced  # the override that the task's context had before

    def is_open(self) -> bool:
        task = self.task()
        return task is not None and not (task.done() if hasattr(task, "done") else task.dead)


def current_task() -> Any:
    """Return the main thread's running task or greenlet. Return None on other threads, and outside a task."""
    if not is_main_thread():
        return None
    asyncio = sys.modules.get("asyncio")
    if asyncio is not None and asyncio._get_running_loop() is not None:
        return asyncio.current_task()
    greenlet = sys.modules["greenlet"].getcurrent() if "gevent.hub" in sys.modules else None
    return greenlet if greenlet is not None and greenlet.parent is not None else None


def note_read(setting: Setting, value: Any) -> None:
    task = current_task()
    if task is not None and _draft_of(task, setting) is None:
        values = _saved.setdefault(task, {}).setdefault(setting, [])
        if not any(setting.same(value, known) for known in values):
            values[:] = [*values[-_MOST_SAVED:], value]


def assign(setting: Setting, value: Any, origin: Any) -> None:
    """Handle an assignment by the user's code. It becomes a draft only if this task has read the setting before."""
    task = current_task() if _saved else None
    saved = None if task is None else _saved.get(task, {}).get(setting)
    own = current.get().own.get(setting)
    if not saved or (own is not None and is_in_open_patch(own)):
        setting.assign(value, origin)
        return
    draft = _draft_of(task, setting) or Draft(task, own)
    others = _without(draft, shared.get(setting))
    if any(setting.same(value, known) for known in saved):
        setting.share(others)
        setting.set_own(draft.replaced)
        if not setting.same(value, setting.read()):  # the saved value is out of date by now
            restored = Override(value, "assigned", origin)
            restored.until = setting.shared_in(current.get())
            setting.set_own(restored)
    else:
        setting.share(Override(value, "assigned", origin, below=others, draft=draft))
        setting.set_own(Override(value, "assigned", origin, draft=draft))


def _draft_of(task: Any, setting: Setting) -> Draft | None:
    own = current.get().own.get(setting)
    while own is not None and own.block is not None:
        own = own.below
    draft: Draft | None = None if own is None else own.draft
    return draft if draft is not None and draft.task() is task else None


def _without(draft: Draft, top: Override | None) -> Override | None:
    """The shared overrides of a setting, latest first, without this draft and without what can never show again."""
    drafts = []
    while top is not None and top.draft is not None and top.draft.is_open():
        if top.draft is not draft:
            drafts.append(top)
        top = top.below
    if top is not None and top.draft is not None:
        top = Override(top.value, top.kind, top.origin)
    for link in reversed(drafts):
        top = Override(link.value, link.kind, link.origin, below=top, draft=link.draft)
    return top
