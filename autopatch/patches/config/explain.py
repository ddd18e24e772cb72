"""What the calling thread reads for a setting, and by which rule."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextvars import ContextVar
from importlib import import_module
from typing import Any, Literal, NamedTuple

from autopatch.core.errors import AutopatchError
from autopatch.core.event_types import scalar
from autopatch.core.log import did_you_mean
from autopatch.core.setting_names import setting_name, split_setting
from autopatch.settings.store import Setting, shared_as_seen
from autopatch.settings.views import current

from . import assignments
from .discovery import loaded_configs, resolve
from .notes import latest_shared
from .settings_children.child import notes

Rule = Literal["forced", "patch", "own", "inherited", "shared", "raised", "parent", "variable", "default"]

_WORDS: dict[Rule, str] = {
    "forced": "forced by",
    "patch": "patched by",
    "own": "assigned in this context at",
    "inherited": "inherited from",
    "shared": "assigned for every thread at",
    "raised": "raised for every thread at",
    "parent": "assigned by a parent process at",
    "variable": "set by",
    "default": "left at",
}


class Explanation(NamedTuple):
    name: str
    value: Any
    rule: Rule
    origin: str  # a variable, or a file, line and thread

    @property
    def source(self) -> str:
        return f"{_WORDS[self.rule]} {self.origin}"

    def __str__(self) -> str:
        return f"{self.name} = {self.value!r}, {self.source}"


def explain(name: str) -> Explanation:
    try:
        module_name, key = split_setting(name.strip())
    except ValueError as error:
        raise AutopatchError(str(error)) from None
    module = import_module(module_name)
    if key not in module._config:
        known = (setting_name(module_name, other) for other in module._config)
        raise AutopatchError(f"this torch has no setting {name}.{did_you_mean(name, known)}")
    if module._config[key].alias:
        getattr(module, key)  # imports the module that it stands for
        module_name, key = resolve(module, key)
    return _explain(sys.modules[module_name], key)


def changed_settings() -> Iterator[Explanation]:
    """Yield each setting of the loaded config modules that is not at its default for the calling thread."""
    for module in loaded_configs():
        for key, entry in module._config.items():
            if entry.alias is None:
                found = _explain(module, key)
                if found.name in assignments.variables or (found.rule != "default" and found.value != entry.default):
                    yield found


def _explain(module: Any, key: str) -> Explanation:
    name = setting_name(module.__name__, key)
    value, rule, origin = _first_match(module, key, name)
    if rule in ("variable", "default") and (note := notes.get((module.__name__, key))):
        if note.origin:
            rule = "parent"
            origin = note.origin
        if note.stays:
            origin += "; the parent's own value stayed behind, as patch blocks, containers and callables do"
    return Explanation(name, value, rule, origin)


def _first_match(module: Any, key: str, name: str) -> tuple[Any, Rule, str]:
    unset = sys.modules["torch.utils._config_module"]._UNSET_SENTINEL
    entry = module._config[key]
    if hasattr(type(module), "_get_implied_value") and (implied := module._get_implied_value(key)) is not unset:
        return implied, "forced", "another setting of torch's"
    if entry.env_value_force is not unset:
        return entry.env_value_force, "forced", "one of torch's own variables"
    override = entry.user_override
    if isinstance(override, Setting) and (match := _match_in_store(override, unset)):
        return match
    if isinstance(override, Setting):
        value = override.read()  # not `get`, after which a task's assignment would stay with that task
        value = unset if override.same(value, unset) else value
    else:
        value = override.get() if isinstance(override, ContextVar) else override
    if value is not unset:
        rule: Rule = "own" if type(override) is ContextVar else "shared"
        assigned, origin = latest_shared((module.__name__, key))
        if origin is not None and assigned == scalar(value) != scalar(entry.default):
            return value, rule, str(origin)
        if value != entry.default:  # reading a container leaves a copy of the default here
            return value, rule, "a place that autopatch did not see (a patch, torch itself, or a change in place)"
    elif entry.env_value_default is not unset:
        return entry.env_value_default, "variable", assignments.variables.get(name, "one of torch's own variables")
    return entry.default if value is unset else value, "default", "torch's default"


def _match_in_store(setting: Setting, unset: object) -> tuple[Any, Rule, str] | None:
    view = current.get()
    found = setting.find(view)
    if found is None or found.kind == "default" or found.value is unset:
        return None
    if found is shared_as_seen(view).get(setting):
        rule: Rule = "raised" if found.kind == "raised" else "shared"
    elif found is view.own.get(setting):
        rule = "patch" if found.block else "own"
    else:
        rule = "inherited"
    return found.value, rule, str(found.origin)
