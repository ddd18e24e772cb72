"""The object that stands in each config entry where torch keeps a ContextVar."""

from __future__ import annotations

import copy
import sys
import weakref
from contextvars import ContextVar
from functools import partial
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.unsafe import PassesForContextVar, running_context
from autopatch.patches.config import assignments, notes
from autopatch.settings import contexts
from autopatch.settings.store import Setting, shared
from autopatch.settings.views import EMPTY, current, is_in_open_patch

_IMMUTABLE = (int, float, type(None), str, tuple)
_LIMITS = {("torch._dynamo.config", "recompile_limit"), ("torch._dynamo.config", "accumulated_recompile_limit")}
_get_view = current.get
_this_thread = contexts.this_thread


class ConfigSetting(Setting, PassesForContextVar):
    """A Setting with those methods of a ContextVar that torch calls."""

    __slots__ = ("entry", "place", "stock", "unset")

    @property
    def name(self) -> str:
        return str(self.stock.name)

    def __init__(self, place: assignments.Place, entry: Any, unset: object) -> None:
        self.place = place
        self.entry = entry
        self.stock = entry.user_override
        self.unset = unset
        super().__init__(self._nothing_set(), is_limit=place in _LIMITS)

    def _nothing_set(self) -> Any:
        """For a container, this is a copy of the default. torch would give each context a copy of its own."""
        is_container = self.entry.env_value_default is self.unset and not isinstance(self.entry.default, _IMMUTABLE)
        return copy.deepcopy(self.entry.default) if is_container else self.unset

    def meaning(self, value: Any) -> Any:
        if value is not self.unset:
            return value
        return self.entry.default if self.entry.env_value_default is self.unset else self.entry.env_value_default

    def get(self) -> Any:
        view = _get_view()
        is_plain = view is EMPTY or not (self in view.own or self in view.inherited or view.frozen)
        if is_plain and not _this_thread.is_main and self not in shared and self.last_read.get()[1] is None:
            return self.base  # a worker has nothing to save here, and torch reads many such settings at each call
        context = running_context()
        if is_plain and context is contexts.main_context and not self.is_raised:
            return self.shared_value
        if contexts.main_context is None:
            contexts.is_task(context)  # this finds the main thread's own context
        # The user's code may be saving the value, to restore it later. That decides where its assignments go.
        found = shared.get(self) if is_plain else self.find(view)
        others = None if found is view.own.get(self) else found
        reader, seen = self.last_read.get()
        if (seen is not others or reader() is not context) and assignments.is_read_by_user(sys._getframe(1)):
            self.last_read.set((weakref.ref(context), others))
        return self.base if found is None else found.value

    def set(self, value: Any) -> None:
        own = _get_view().own.get(self)
        if own is not None and own.value is value and is_in_open_patch(own):
            return  # torch is entering or leaving that patch
        frame = sys._getframe(1)
        caller = frame.f_code.co_name
        if caller == "__delattr__":
            return  # `del` hides the key, until mock.patch assigns it back
        if caller != "__setattr__" and value is self.read():
            return  # torch is only taking a token, or restoring what has not changed
        if value is self.unset:
            value = self._nothing_set()
        origin = assignments.find_origin(frame)
        if origin is None:
            self.assign_for_torch(value)
            return
        if origin.setter == "load_config" and value == self.meaning(self.read()):
            return  # it assigns every key. Overriding them all would hide later assignments
        if not self.assign(value, origin):
            notes.note(self.place, self.entry, value, origin, is_shared=False)
        notes.warn_if_it_overrides_a_variable(self.place, self.entry, value, origin)

    def reset(self, token: object) -> None:
        """torch sets the old value before it resets, which is all that a Setting needs."""


class LateSetting(ConfigSetting):
    """A setting that was in use before `install()`. If nothing else is set, a context keeps its earlier value."""

    __slots__ = ()

    def get(self) -> Any:
        value = super().get()
        if value is self.base and (earlier := self.stock.get()) is not self.unset:
            return earlier
        return value


def adopt(module: Any, kind: type[ConfigSetting], unset: object, edits: Edits) -> None:
    adopted: list[ConfigSetting] = []
    edits.on_undo(partial(_give_back, adopted))
    if "__getattr__" not in vars(module):
        # A module's own lookup builds an error message for each read of a setting, which torch then discards.
        # An object's lookup finds the same attributes, and the time that it saves pays for `get`.
        edits.set(type(module), "__getattribute__", object.__getattribute__)
    for key, entry in module._config.items():
        if entry.alias is None and type(entry.user_override) is ContextVar:
            setting = kind((module.__name__, key), entry, unset)
            _take_earlier_value(setting)
            adopted.append(setting)
            entry.user_override = setting


def _take_earlier_value(setting: ConfigSetting) -> None:
    earlier = setting.stock.get()
    if earlier is setting.unset:
        return
    setting.stock.set(setting.unset)
    if setting.base is not setting.unset and earlier == setting.base:
        setting.base = earlier  # it has only been read so far, and the reader may still hold it
        setting.share(None)
    else:
        setting.assign(earlier, "code that ran before autopatch.install()")


def _give_back(adopted: list[ConfigSetting]) -> None:
    for setting in adopted:
        setting.stock.set(setting.get())
        setting.entry.user_override = setting.stock
        setting.share(None)
