"""Patch `triton-allocator`: `triton.set_allocator` follows the rules of a setting.

Triton's `_allocator` stays a real ContextVar, since other libraries test for that. What it holds,
its default included, passes each request on to the Setting.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import Any

from ..edits import Edits, expect, expect_function
from ..settings.context import Value, current, shared
from ..settings.discovery import require_per_context_allocator
from ..settings.origins import is_torch
from ..settings.store import Setting

_setting = Setting(None)
# The allocator being run. It may call the one that it replaced, which must not pass the request back.
_running: ContextVar[Any] = ContextVar("autopatch.allocator", default=None)


def _run(allocator: Any, *args: Any, **kwargs: Any) -> Any:
    token = _running.set(allocator)
    try:
        return allocator(*args, **kwargs)
    finally:
        _running.reset(token)


class _UntilNextAssignment:
    """What `_allocator` holds: an allocator that gives way once a newer one reaches this context."""

    __slots__ = ("allocator", "seen")

    def __init__(self, allocator: Any) -> None:
        self.allocator = allocator
        self.seen: Value | None = _setting.find(current.get())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        now = _setting.find(current.get())
        if now is None or now is self.seen or _running.get() is not None:
            return _run(self.allocator, *args, **kwargs)
        return _run(now.value, *args, **kwargs)


def apply(triton: Any, edits: Edits) -> None:
    allocation = require_per_context_allocator(triton)
    expect(allocation, "NullAllocator")
    null_class = allocation.NullAllocator
    set_allocator = expect_function(allocation, "set_allocator", "allocator")
    refuse = expect_function(null_class, "__call__", "self")

    @edits.replacing(null_class, "__call__")
    def fall_back_on_setting(self: Any, *args: Any, **kwargs: Any) -> Any:
        found = _setting.find(current.get()) if _running.get() is None else shared.get(_setting)
        if found is None or found.value is _running.get():
            return refuse(self, *args, **kwargs)
        return _run(found.value, *args, **kwargs)

    def assign(allocator: Any) -> None:
        chosen = allocator
        if isinstance(allocator, _UntilNextAssignment):  # saved from `_allocator.get()`, and now being restored
            allocator, chosen = allocator.allocator, allocator.seen and allocator.seen.value
        if chosen is None or type(chosen) is null_class:
            _setting.clear()
        else:
            _setting.assign(chosen, "triton.set_allocator")
        set_allocator(allocator if type(allocator) is null_class else _UntilNextAssignment(allocator))

    @edits.replacing(allocation, "set_allocator")
    def set_allocator_by_the_rules(allocator: Any) -> None:
        if not edits.active:
            set_allocator(allocator)
        elif is_torch(sys._getframe(1).f_globals.get("__name__") or ""):
            # Inductor sets its own before a launch. That stays in this context, as on stock.
            set_allocator(_UntilNextAssignment(allocator))
        else:
            assign(allocator)

    def give_back() -> None:
        if (allocator := _setting.get()) is not None:
            set_allocator(allocator)
        _setting.clear()
        _setting.share(None)

    edits.set(triton, "set_allocator", set_allocator_by_the_rules)
    edits.on_undo(give_back)
    if type(earlier := allocation._allocator.get()) is not null_class:  # set before install()
        assign(earlier)
