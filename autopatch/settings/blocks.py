"""`config.patch` and its fast twin: values that end with a block, in every context that they reached.

torch ends a patch by assigning the old value, which would leave an override that hides later assignments.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ..edits import Edits, expect, expect_function
from . import context
from .context import Scope, Value, Values, View
from .store import Setting

# While this is set, writes to settings are collected here, with this origin, instead of being assignments.
recording: ContextVar[tuple[Values, str] | None] = ContextVar("autopatch.recording", default=None)


def apply(config_module: Any, edits: Edits) -> None:
    expect(config_module, "ContextDecorator")
    _scope_patches(config_module.ConfigModule, config_module.ContextDecorator, edits)
    _scope_closure_patchers(config_module.ConfigModule, edits)


def _record(values: Values, origin: str, step: Callable[..., Any], *args: Any) -> Any:
    token = recording.set((values, origin))
    try:
        return step(*args)
    finally:
        recording.reset(token)


def _scope_patches(config_class: Any, decorator_class: Any, edits: Edits) -> None:
    make_patch = expect_function(config_class, "patch", "self")

    class ScopedPatch(decorator_class):  # type: ignore[misc]
        """Runs torch's own patch, and catches what it writes. One object may be in use on many threads."""

        def __init__(self, stock: Any, origin: str) -> None:
            self._stock, self._origin = stock, origin

        def __getattr__(self, name: str) -> Any:
            return getattr(object.__getattribute__(self, "_stock"), name)

        def __enter__(self) -> Any:
            values: Values = {}
            scope = context.open_block(self, values)
            try:
                return _record(values, self._origin, self._stock.__enter__)
            except BaseException:
                context.close_block(scope)
                raise

        def __exit__(self, *exception: Any) -> Any:
            for scope, _ in context.current.get().own:
                if scope.block is self:
                    context.close_block(scope)
                    break
            return _record({}, self._origin, self._stock.__exit__, *exception)

    @edits.replacing(config_class, "patch")
    def patch(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        return ScopedPatch(make_patch(self, *args, **kwargs), f"{caller.f_code.co_filename}:{caller.f_lineno}")


def _scope_closure_patchers(config_class: Any, edits: Edits) -> None:
    make_patcher = expect_function(config_class, "_make_closure_patcher", "self")
    get_view, set_view = context.current.get, context.current.set

    @edits.replacing(config_class, "_make_closure_patcher")
    def _make_closure_patcher(self: Any, /, **changes: Any) -> Any:
        stock_change = make_patcher(self, **changes)
        settings = [self._config[key].user_override for key in changes]
        if not all(isinstance(setting, Setting) for setting in settings):
            return stock_change
        values = {
            setting: Value(value, "patch", "an argument of torch.compile")
            for setting, value in zip(settings, changes.values(), strict=True)
        }

        def change() -> Any:
            """Runs on every call of a `dynamic=False` function, so open_block and close_block are inlined."""
            if not edits.active:
                return stock_change()
            outer, scope = get_view(), Scope(values)
            inner = View(((scope, values), *outer.own), outer.inherited, outer.hold)
            set_view(inner)

            def revert() -> None:
                if get_view() is inner:
                    scope.open, scope.block = False, None
                    set_view(outer)
                else:
                    context.close_block(scope)

            return revert

        return change
