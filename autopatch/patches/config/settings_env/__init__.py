"""Patch `settings-env`: limits and other settings can come from the environment.

Upstream: few keys have a variable, and the recompile limits have none.
Patch: the limit variables and AUTOPATCH_CONFIG go into torch's own slot for defaults from the environment. It is
process-wide on every torch, and ranks below anything that code assigns.
Fallback: declines if a config entry has changed shape.
Remove when: never; it is a feature.
"""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from typing import Any

from autopatch.core import log, options
from autopatch.core.edits import Edits
from autopatch.core.errors import AutopatchError
from autopatch.core.options import variable_for
from autopatch.core.setting_names import setting_name, split_setting
from autopatch.core.shapes import expect
from autopatch.core.steps import Step
from autopatch.patches.config.assignments import LIMITS, variables
from autopatch.patches.config.discovery import for_every_config, forget_cached_keys, resolve
from autopatch.patches.config.watching import assignments_outside_the_store

from .values import convert

DYNAMO = "torch._dynamo.config"

_pending: list[options.ConfigItem] = []  # AUTOPATCH_CONFIG items whose module is not imported yet


def apply(config_module: Any, edits: Edits) -> None:
    expect(config_module._ConfigEntry, "env_value_default", "alias")
    edits.changed.append((config_module._ConfigEntry, "env_value_default"))
    edits.share(assignments_outside_the_store, config_module)
    _pending[:] = options.current.config
    for cleanup in (variables.clear, _pending.clear, forget_cached_keys):
        edits.on_undo(cleanup)
    for_every_config(config_module, edits, partial(_fill, edits=edits))
    forget_cached_keys()


def apply_to_dynamo(dynamo: Any, edits: Edits) -> None:
    edits.wrap(dynamo, "optimize", _check_first)


def _check_first(*args: Any, **kwargs: Any) -> Step:
    check_before_compile()
    return (yield)


def check_before_compile() -> None:
    # An unknown key must not go unnoticed just because nothing has imported its module.
    while _pending:
        item = _pending[0]
        try:
            import_module(split_setting(item.name)[0])
        except ImportError:
            log.defer(f"AUTOPATCH_CONFIG names {item.name}, but this torch has no such config module")
        _pending[:] = [other for other in _pending if other is not item]
    dynamo = sys.modules[DYNAMO]
    variable = variables.get("dynamo.fail_on_recompile_limit_hit")
    if variable and dynamo.fail_on_recompile_limit_hit and dynamo.suppress_errors:
        raise AutopatchError(
            f"{variable} asks for an error at the recompile limit, but torch._dynamo.config.suppress_errors "
            "is on, and torch does not allow both. Turn one of them off."
        )


def _fill(module: Any, edits: Edits) -> None:
    for item in list(_pending):
        name, key = split_setting(item.name)
        if name == module.__name__:
            _pending.remove(item)
            _fill_item(module, key, item, edits)
    if module.__name__ == DYNAMO:
        _fill_limits(module, edits)


def _fill_item(module: Any, key: str, item: options.ConfigItem, edits: Edits) -> None:
    if key not in module._config:
        hint = log.did_you_mean(item.name, (setting_name(module.__name__, known) for known in module._config))
        log.defer(f"AUTOPATCH_CONFIG names {item.name}, which this torch does not have.{hint}")
        return
    name, key = resolve(module, key)
    target = module if name == module.__name__ else sys.modules.get(name)
    if target is None or not hasattr(target, "_config"):
        _pending.append(item._replace(name=setting_name(name, key)))
        return
    entry = target._config[key]
    try:
        _set_default(target, key, convert(item.text, entry.default, entry.value_type), "AUTOPATCH_CONFIG", edits)
    except ValueError as error:
        log.defer(f"AUTOPATCH_CONFIG has {item.name}={item.text}, which is not valid: {error}")


def _fill_limits(dynamo: Any, edits: Edits) -> None:
    for key in LIMITS:
        if (value := getattr(options.current, key)) is not None:
            _set_default(dynamo, key, value, variable_for(key), edits)
    limit = options.current.recompile_limit
    cap = "accumulated_recompile_limit"
    if limit is not None and f"dynamo.{cap}" not in variables and dynamo._config[cap].default < limit:
        _set_default(dynamo, cap, limit, variable_for("recompile_limit"), edits)  # or it would cap the limit


def _set_default(module: Any, key: str, value: Any, variable: str, edits: Edits) -> None:
    if module.__name__ == DYNAMO and key in LIMITS and value < 0:
        raise ValueError("expected a whole number, 0 or more")
    entry = module._config[key]
    edits.on_undo(partial(setattr, entry, "env_value_default", entry.env_value_default))
    entry.env_value_default = value
    variables[setting_name(module.__name__, key)] = variable
