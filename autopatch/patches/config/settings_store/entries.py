"""The object that stands in each config entry where torch keeps a ContextVar."""

from __future__ import annotations

import copy
import sys
from asyncio import _get_running_loop
from contextvars import ContextVar
from functools import partial
from typing import Any

from autopatch.core.edits import Edits, load
from autopatch.core.unsafe import PassesForContextVar
from autopatch.patches.config import assignments
from autopatch.settings.store import EMPTY, Setting, assignments_are_shared, current, is_in_open_patch

_IMMUTABLE = (int, float, type(None), str, tuple)
_get_view = current.get
_modules = sys.modules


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
        super().__init__(self._nothing_set())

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
        value = self.shared_value if is_plain and not self.has_drafts else self.read_in(view)
        may_be_in_task = _get_running_loop() is not None or "gevent.hub" in _modules
        if may_be_in_task and assignments.find_origin(sys._getframe(1)) is not None:
            from autopatch.settings import tasks

            tasks.note_read(self, value)
        return value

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
        if _get_running_loop() is not None or "gevent.hub" in _modules:
            from autopatch.settings import tasks

            tasks.assign(self, value, origin)
        else:
            self.assign(value, origin)
        if assignments.variables:
            load("config.notes").warn_if_it_overrides_a_variable(self.place, self.entry, value, origin)
        if not assignments_are_shared():
            load("config.notes").note(self.place, self.entry, value, origin, is_shared=False)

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
