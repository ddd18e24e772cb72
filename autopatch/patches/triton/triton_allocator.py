"""Patch `triton-allocator`: `triton.set_allocator` follows the rules of a setting.

Upstream: from Triton 3.5 the allocator is in a ContextVar, so one that is set at start-up reaches no worker thread.
Patch: the user's allocator is a Setting. `_allocator` stays a real ContextVar, since other libraries test for that, and
what it holds passes each request on. Inductor sets it before each launch, and still does so directly.
Fallback: declines if `_allocation` has changed shape.
Remove when: Triton's allocator has a process-wide default.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.shapes import expect, expect_function
from autopatch.core.stack import caller
from autopatch.patches.config.assignments import is_torch
from autopatch.patches.config.discovery import require_per_context_allocator
from autopatch.settings.store import Setting, shared

_setting = Setting(None)
# The allocator being run. It may call the one that it replaced, which must not pass the request back.
_running: ContextVar[Any] = ContextVar("autopatch.allocator", default=None)


def apply(triton: Any, edits: Edits) -> None:
    allocation = require_per_context_allocator(triton)
    null_class = expect(allocation, "NullAllocator")
    stock_set = expect_function(allocation, "set_allocator", "allocator")
    edits.on_undo(partial(_give_back, allocation, stock_set))

    @edits.replacing(null_class, "__call__")
    def fall_back(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Answer a request on a thread that has set no allocator of its own."""
        running = _running.get()
        found = _setting.read() if running is None else getattr(shared.get(_setting), "value", None)
        if found is None or found is running or not edits.is_on:
            return fall_back.__wrapped__(self, *args, **kwargs)
        return _run(found, *args, **kwargs)

    @edits.replacing(allocation, "set_allocator")
    def set_allocator(allocator: Any) -> None:
        if not edits.is_on or is_torch(caller().f_globals.get("__name__") or ""):
            stock_set(allocator)
            return
        if type(allocator) is _UntilNextAssignment:  # the user saved it from `_allocator.get()`, and is restoring it
            allocator = allocator.__wrapped__
        if allocator is None or type(allocator) is null_class:
            _setting.clear()
            stock_set(allocator)
        else:
            _setting.assign(allocator, "triton.set_allocator")
            stock_set(_UntilNextAssignment(allocator))

    if type(earlier := allocation._allocator.get()) is not null_class:  # it was set before install()
        set_allocator(earlier)


def apply_to_inductor(heuristics: Any, edits: Edits) -> None:
    """Inductor sets an allocator before each kernel. Give it stock's function, so that none of our code runs there."""
    expect(heuristics, "triton")
    allocation = require_per_context_allocator(heuristics.triton)
    triton: Any = ModuleType("triton")
    triton.__getattr__ = partial(getattr, heuristics.triton)
    triton.set_allocator = inspect.unwrap(allocation.set_allocator)
    edits.set(heuristics, "triton", triton)


class _UntilNextAssignment:
    """What `_allocator` holds: an allocator that gives way once a newer one reaches this context."""

    def __init__(self, allocator: Any) -> None:
        self.__wrapped__ = allocator

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        newest = _setting.read()
        is_called_by_newer = _running.get() is not None
        return _run(self.__wrapped__ if newest is None or is_called_by_newer else newest, *args, **kwargs)

    # Libraries look at what `_allocator` holds, so it passes for the user's allocator.
    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return bool(other == self.__wrapped__)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.__wrapped__)


def _run(allocator: Any, *args: Any, **kwargs: Any) -> Any:
    outer = _running.get()
    try:
        _running.set(allocator)
        return allocator(*args, **kwargs)
    finally:
        _running.set(outer)


def _give_back(allocation: Any, stock_set: Callable[[Any], None]) -> None:
    is_ours = type(allocation._allocator.get()) in (_UntilNextAssignment, allocation.NullAllocator)
    if is_ours and _setting.read() is not None:
        stock_set(_setting.read())
    _setting.clear()
    _setting.share(None)
