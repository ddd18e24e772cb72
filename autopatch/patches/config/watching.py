"""Notes where the user's code assigns a setting that is not in our store, as up to torch 2.11."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.stack import caller
from autopatch.settings.contexts import counts_as_main_thread
from autopatch.settings.store import Setting

from . import assignments, notes
from .discovery import for_every_config, is_never_shared


def assignments_outside_the_store(config_module: Any, edits: Edits) -> None:
    def watch_if_needed(module: Any) -> None:
        is_in_store = any(isinstance(entry.user_override, Setting) for entry in module._config.values())
        if not is_in_store and not is_never_shared(module):
            _watch(type(module), edits)  # each config module has a class of its own

    for_every_config(config_module, edits, watch_if_needed)


def _watch(config_class: Any, edits: Edits) -> None:
    @edits.replacing(config_class, "__setattr__")
    def watched(self: Any, /, name: str, value: Any) -> None:
        entry = self._config.get(name) if edits.is_on else None
        if getattr(entry, "deprecated", False):
            self._warn_if_deprecated(name, entry)  # it warns once, and from here it names the user's line
        watched.__wrapped__(self, name, value)
        if entry is not None and entry.alias is None and (origin := assignments.find_origin(caller())):
            place = self.__name__, name
            is_shared = counts_as_main_thread() or not isinstance(entry.user_override, ContextVar)
            notes.note(place, entry, value, origin, is_shared=is_shared)
            notes.warn_if_it_overrides_a_variable(place, entry, value, origin)
