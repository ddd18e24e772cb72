"""Patch `triton-allocator`: `triton.set_allocator` follows the rules of a setting.

Triton's `_allocator` stays a real ContextVar, since other libraries test for that. What it holds,
its default included, passes each request on to the allocator that is in force.
"""

from __future__ import annotations

from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

import wrapt

from ..core.edits import Edits, expect, expect_function
from ..core.own_frames import outside_caller
from ..settings.context import shared
from ..settings.discovery import require_per_context_allocator
from ..settings.origins import is_torch
from ..settings.store import Setting, assignments_are_shared

_setting = Setting(None)
# The allocator being run. It may call the one that it replaced, which must not pass the request back.
_running: ContextVar[Any] = ContextVar("autopatch.allocator", default=None)
# Inductor sets an allocator before each launch. It gets this in place of `triton`, so that no code of ours runs then.
_for_inductor: Any = ModuleType("triton")


def _forget_inductors() -> ContextVar[Any]:
    """In every context at once, by a new variable. Each context has inductor's until a newer one reaches it."""
    variable = ContextVar[Any]("autopatch.inductors_allocator", default=None)
    _for_inductor.set_allocator = variable.set
    return variable


_inductors = _forget_inductors()


def _run(allocator: Any, *args: Any, **kwargs: Any) -> Any:
    token = _running.set(allocator)
    try:
        return allocator(*args, **kwargs)
    finally:
        _running.reset(token)


class _UntilNextAssignment(wrapt.ObjectProxy):  # type: ignore[misc]
    """What `_allocator` holds: an allocator that gives way once a newer one reaches this context."""

    def __init__(self, allocator: Any) -> None:
        super().__init__(allocator)
        self._self_older = _inductors.get()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        newer = _setting.get() if _inductors.get() in (None, self._self_older) else _inductors.get()
        return _run(self.__wrapped__ if newer is None or _running.get() is not None else newer, *args, **kwargs)


def apply(triton: Any, edits: Edits) -> None:
    allocation = require_per_context_allocator(triton)
    expect(allocation, "NullAllocator")
    null_class = allocation.NullAllocator
    set_allocator = expect_function(allocation, "set_allocator", "allocator")
    refuse = expect_function(null_class, "__call__", "self")

    @edits.replacing(null_class, "__call__")
    def fall_back(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _running.get() is None:
            found = _inductors.get() or _setting.get()
        else:
            found = getattr(shared.get(_setting), "value", None)
        if found is None or found is _running.get():
            return refuse(self, *args, **kwargs)
        return _run(found, *args, **kwargs)

    def assign(allocator: Any) -> None:
        global _inductors
        if type(allocator) is _UntilNextAssignment:  # saved from `_allocator.get()`, and now being restored
            allocator = allocator.__wrapped__
        if allocator is None or type(allocator) is null_class:
            _setting.clear()
            set_allocator(allocator)
            return
        _setting.assign(allocator, "triton.set_allocator")
        if assignments_are_shared():
            mine, _inductors = _inductors.get(), _forget_inductors()
            _inductors.set(mine)  # for when this assignment is taken back
        set_allocator(_UntilNextAssignment(allocator))

    @edits.replacing(allocation, "set_allocator")
    def set_allocator_by_the_rules(allocator: Any) -> None:
        if is_torch(str(getattr(outside_caller(), "f_globals", {}).get("__name__"))):
            _inductors.set(allocator)
        else:
            assign(allocator)

    def give_back() -> None:
        if (allocator := _setting.get() or _inductors.get()) is not None:
            set_allocator(allocator)
        _setting.clear()
        _setting.share(None)

    edits.set(triton, "set_allocator", set_allocator_by_the_rules)
    edits.on_undo(give_back)
    if type(earlier := allocation._allocator.get()) is not null_class:  # set before install()
        assign(earlier)


def apply_to_inductor(heuristics: Any, edits: Edits) -> None:
    expect(heuristics, "triton")
    require_per_context_allocator(heuristics.triton)
    _for_inductor.__getattr__ = partial(getattr, heuristics.triton)
    edits.set(heuristics, "triton", _for_inductor)
