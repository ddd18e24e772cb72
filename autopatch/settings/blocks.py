"""`config.patch`: values that end with a block, in every context that they reached.

torch ends a patch by assigning the old value, which would leave an override that hides later assignments.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ..core.edits import Edits, expect, expect_function
from ..core.own_frames import outside_caller
from . import context
from .context import Values

# While this is set, writes to settings are collected here, with this origin, instead of being assignments.
recording: ContextVar[tuple[Values, str] | None] = ContextVar("autopatch.recording", default=None)


def _record(values: Values, origin: str, step: Callable[..., Any], *args: Any) -> Any:
    token = recording.set((values, origin))
    try:
        return step(*args)
    finally:
        recording.reset(token)


def apply(config_module: Any, edits: Edits) -> None:
    expect(config_module, "ContextDecorator")
    config_class = config_module.ConfigModule
    make_patch = expect_function(config_class, "patch", "self")

    class ScopedPatch(config_module.ContextDecorator):  # type: ignore[misc]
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
        caller: Any = outside_caller()
        return ScopedPatch(make_patch(self, *args, **kwargs), f"{caller.f_code.co_filename}:{caller.f_lineno}")
