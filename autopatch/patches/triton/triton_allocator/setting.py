"""Keeps the user's allocator in a Setting, and passes Triton's requests on to it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import wrapt

from autopatch.core.edits import Args, Edits, Kwargs
from autopatch.settings.store import Setting, shared

_undone_by: list[Edits] = []  # the patch's edits, once they know how to give the allocator back
_setting = Setting(None)
# The allocator being run. It may call the one that it replaced, which must not pass the request back.
_running: ContextVar[Any] = ContextVar("autopatch.allocator", default=None)


def _run(allocator: Any, *args: Any, **kwargs: Any) -> Any:
    outer = _running.get()
    try:
        _running.set(allocator)
        return allocator(*args, **kwargs)
    finally:
        _running.set(outer)


class _UntilNextAssignment(wrapt.ObjectProxy):  # type: ignore[misc]
    """What `_allocator` holds: an allocator that gives way once a newer one reaches this context."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        newest = _setting.read()
        is_called_by_newer = _running.get() is not None
        return _run(self.__wrapped__ if newest is None or is_called_by_newer else newest, *args, **kwargs)


def allocate(raise_as_stock: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Answer a request on a thread that has set no allocator of its own."""
    running = _running.get()
    found = _setting.read() if running is None else getattr(shared.get(_setting), "value", None)
    if found is None or found is running:
        return raise_as_stock(*args, **kwargs)
    return _run(found, *args, **kwargs)


def assign(allocator: Any, allocation: Any, stock_set: Callable[[Any], None], edits: Edits) -> None:
    if edits not in _undone_by:
        _undone_by[:] = [edits]
        edits.on_undo(partial(_give_back, allocation, stock_set))
    if type(allocator) is _UntilNextAssignment:  # the user saved it from `_allocator.get()`, and is restoring it
        allocator = allocator.__wrapped__
    if allocator is None or type(allocator) is allocation.NullAllocator:
        _setting.clear()
        stock_set(allocator)
    else:
        _setting.assign(allocator, "triton.set_allocator")
        stock_set(_UntilNextAssignment(allocator))


def _give_back(allocation: Any, stock_set: Callable[[Any], None]) -> None:
    is_ours = type(allocation._allocator.get()) in (_UntilNextAssignment, allocation.NullAllocator)
    if is_ours and _setting.read() is not None:
        stock_set(_setting.read())
    _setting.clear()
    _setting.share(None)
