"""Notes where the user's code assigns a setting, so that we can warn if that overrides a variable."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.stack import caller
from autopatch.patches.config import assignments, notes
from autopatch.settings.contexts import counts_as_main_thread


def watch_assignments(config_class: Any, edits: Edits) -> None:
    """Each config module has a class of its own."""

    @edits.replacing(config_class, "__setattr__", "name", "value")
    def watched(self: Any, name: str, value: Any) -> None:
        entry = self._config.get(name) if edits.is_on else None
        if getattr(entry, "deprecated", False):
            self._warn_if_deprecated(name, entry)  # it warns once, and from here it names the user's line
        watched.__wrapped__(self, name, value)
        if entry is not None and entry.alias is None and (origin := assignments.find_origin(caller())):
            place = self.__name__, name
            is_shared = counts_as_main_thread() or not isinstance(entry.user_override, ContextVar)
            notes.note(place, entry, value, origin, is_shared=is_shared)
            notes.warn_if_it_overrides_a_variable(place, entry, value, origin)
