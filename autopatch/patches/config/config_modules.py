"""Patch `settings-store`: what the main thread assigns reaches every thread.

Upstream: from torch 2.12 each key's override is a ContextVar, so an assignment stays in the context that made it.
Patch: put a Setting (settings/store.py) where torch keeps that ContextVar. torch still does all the rest: aliases,
forced values, deprecations and validation.
Fallback: declines if a config entry or ConfigModule has changed shape.
Remove when: torch's assignments are process-wide again.
"""

from __future__ import annotations

import copy
import sys
from contextvars import ContextVar
from typing import Any

from autopatch.core.edits import Declined, Edits, expect, expect_function
from autopatch.core.unsafe import PassesForContextVar
from autopatch.settings.store import Setting, assignments_are_shared, current, is_in_open_patch, shared, shared_as_seen

from . import assignments, cache_keys, patch_blocks
from .discovery import for_every_config, require_per_context_settings

_IMMUTABLE = (int, float, type(None), str, tuple)


class ConfigSetting(Setting, PassesForContextVar):
    """Has the methods of a ContextVar that torch calls."""

    __slots__ = ("entry", "place", "stock", "unset")

    @property
    def name(self) -> str:
        return str(self.stock.name)

    def __init__(self, place: assignments.Place, entry: Any, unset: object) -> None:
        # torch would give each context its own copy of a default container.
        container = entry.env_value_default is unset and not isinstance(entry.default, _IMMUTABLE)
        super().__init__(copy.deepcopy(entry.default) if container else unset)
        self.place = place
        self.entry = entry
        self.stock = entry.user_override
        self.unset = unset

    def meaning(self, value: Any) -> Any:
        if value is not self.unset:
            return value
        return self.entry.default if self.entry.env_value_default is self.unset else self.entry.env_value_default

    def set(self, value: Any) -> None:
        view = current.get()
        own = view.own.get(self)
        if own is not None and own.value is value and is_in_open_patch(own):
            return  # as when torch enters or leaves that patch
        frame: Any = sys._getframe(1)
        caller = frame.f_code.co_name
        if caller == "__setattr__":
            frame = frame.f_back or frame
        # `del` hides the key until mock.patch assigns it back; _set_raw_values first sets what it has just read.
        elif caller == "__delattr__" or (caller == "_set_raw_values" and value is self.get()):
            return
        if value is self.unset:
            value = self.base
        origin = assignments.find_origin(frame)
        if origin is not None and origin.setter:
            if shared_as_seen(view) is not shared:
                origin = None  # a compile calls these setters for its own ends
            elif origin.setter == "load_config" and value == self.meaning(self.get()):
                return  # it assigns every key. Overriding them all would hide later assignments
        if origin is None:
            self.assign_for_torch(value)
        else:
            self.assign(value, origin)
        assignments.note(self.place, self.entry, value, origin, assignments_are_shared())

    def reset(self, token: object) -> None:
        """torch sets the old value before it resets, which is all that a Setting needs."""


class LateSetting(ConfigSetting):
    """For a module that was in use before `install()`: other contexts keep what they had set, as a last resort."""

    __slots__ = ()

    def get(self) -> Any:
        value = super().get()
        if value is self.base and (earlier := self.stock.get()) is not self.unset:
            return earlier
        return value


def apply(config_module: Any, edits: Edits) -> None:
    require_per_context_settings(config_module)
    expect(config_module, "_UNSET_SENTINEL")
    unset = config_module._UNSET_SENTINEL
    _check_entry_shape(config_module)
    adopted: list[ConfigSetting] = []
    kind: type[ConfigSetting] = LateSetting

    def adopt(module: Any) -> None:
        for key, entry in module._config.items():
            if entry.alias is None and type(entry.user_override) is ContextVar:
                setting = kind((module.__name__, key), entry, unset)
                if (earlier := setting.stock.get()) is not unset:
                    setting.stock.set(unset)
                    if setting.base is not unset and earlier == setting.base:
                        setting.base = earlier  # only read so far, and the reader may still hold it
                        setting.share(None)
                    else:
                        setting.assign(earlier, "code that ran before autopatch.install()")
                adopted.append(setting)
                entry.user_override = setting

    def give_back() -> None:
        for setting in adopted:
            setting.stock.set(setting.get())
            setting.entry.user_override = setting.stock
            setting.share(None)

    edits.on_undo(give_back)
    patch_blocks.apply(config_module, edits)
    patch_blocks.wrap_closure_patcher(config_module, edits)
    cache_keys.apply(config_module, edits)
    for_every_config(config_module, edits, adopt)
    kind = ConfigSetting


def _check_entry_shape(config_module: Any) -> None:
    sample = config_module._ConfigEntry(expect_function(config_module, "Config")(default=0), "sample")
    expect(sample, "user_override", "env_value_default", "default", "alias")
    if not isinstance(sample.user_override, ContextVar):
        raise Declined("a config entry's user_override is not a ContextVar")
