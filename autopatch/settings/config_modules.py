"""Patch `settings-store`: puts a Setting where torch keeps each key's ContextVar.

torch still does all the rest: aliases, forced values, deprecations, validation.
"""

from __future__ import annotations

import copy
import sys
from contextvars import ContextVar
from typing import Any

from ..core.edits import Declined, Edits, expect, expect_function
from ..core.tricks import PassesForContextVar
from . import blocks, cache_keys, closure_patchers, context
from .context import Value
from .discovery import for_every_config, require_per_context_settings
from .origins import find_writer
from .store import Setting

_IMMUTABLE = (int, float, type(None), str, tuple)


class ConfigSetting(Setting, PassesForContextVar):
    """Has the methods of a ContextVar that torch calls."""

    __slots__ = ("entry", "stock", "unset")

    @property
    def name(self) -> str:
        return str(self.stock.name)

    def __init__(self, entry: Any, unset: object) -> None:
        # torch would give each context its own copy of a default container.
        container = entry.env_value_default is unset and not isinstance(entry.default, _IMMUTABLE)
        super().__init__(copy.deepcopy(entry.default) if container else unset)
        self.entry, self.stock, self.unset = entry, entry.user_override, unset

    def meaning(self, value: Any) -> Any:
        if value is not self.unset:
            return value
        return self.entry.default if self.entry.env_value_default is self.unset else self.entry.env_value_default

    def set(self, value: Any) -> None:
        if (recording := blocks.recording.get()) is not None:
            values, origin = recording
            values[self] = Value(value, "patch", origin)
            return
        caller = sys._getframe(1).f_code.co_name
        # `del` hides the key until mock.patch assigns it back; _set_raw_values first sets what it has just read.
        if caller == "__delattr__" or (caller == "_set_raw_values" and value is self.get()):
            return
        if value is self.unset:
            value = self.base
        writer = find_writer()
        if writer is None or (writer.setter and context.current.get().hold.shared is not None):
            self.borrow(value)
        elif writer.setter != "load_config":
            self.assign(value, writer.origin)
        elif value != self.meaning(self.get()):
            # It assigns every key. Overriding them all would hide later assignments, and unshare the containers.
            self.assign(value, writer.origin)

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
        for entry in module._config.values():
            if entry.alias is None and type(entry.user_override) is ContextVar:
                setting = kind(entry, unset)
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
    blocks.apply(config_module, edits)
    closure_patchers.wrap(config_module, edits, closure_patchers.as_block)
    cache_keys.apply(config_module, edits)
    for_every_config(config_module, edits, adopt)
    kind = ConfigSetting


def _check_entry_shape(config_module: Any) -> None:
    sample = config_module._ConfigEntry(expect_function(config_module, "Config")(default=0), "sample")
    expect(sample, "user_override", "env_value_default", "default", "alias")
    if not isinstance(sample.user_override, ContextVar):
        raise Declined("a config entry's user_override is not a ContextVar")
