"""The highest value to which any thread or task has raised one limit."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextvars import Context

from autopatch.core.locks import Lock

from .views import Override

_lock = Lock()


class RaisedLimit:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.highest: Override | None = None
        self._on_change = on_change
        self._raises: list[tuple[weakref.ref[Context], Override]] = []  # the highest first

    @_lock.guard
    def set(self, context: Context, new: Override | None) -> None:
        """Replace what this context has raised the limit to. None takes it back."""
        raises = [(owner, override) for owner, override in self._raises if owner() is not context]
        if new is not None:
            raises.append((weakref.ref(context), new))
        raises.sort(key=lambda pair: pair[1].value, reverse=True)
        # A thread or task that has ended never takes its value back, so no lower value can show again.
        ended = next((place for place, (owner, _) in enumerate(raises) if owner() is None), len(raises))
        self._raises = raises[: ended + 1]
        highest = raises[0][1] if raises else None
        if highest is not self.highest:
            self.highest = highest
            self._on_change()
