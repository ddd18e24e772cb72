"""Patch `settings-env`: limits and other settings can come from the environment.

Upstream: few keys have a variable, and the recompile limits have none.
Patch: the limit variables and AUTOPATCH_CONFIG go into torch's own slot for defaults from the environment. It is
process-wide on every torch, and ranks below anything that code assigns.
Fallback: declines if a config entry has changed shape.
Remove when: never; it is a feature.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from autopatch.core import options
from autopatch.core.edits import Edits, expect
from autopatch.patches.config.assignments import LIMITS
from autopatch.patches.config.discovery import for_every_config, is_kept_apart
from autopatch.settings.store import Setting


def apply(config_module: Any, edits: Edits) -> None:
    expect(config_module, "ConfigModule", "_ConfigEntry")
    expect(config_module._ConfigEntry, "env_value_default", "alias")
    edits.changed.append((config_module._ConfigEntry, "env_value_default"))
    for_every_config(config_module, edits, partial(_watch_if_needed, edits=edits))
    if has_variables():
        from . import defaults

        defaults.apply(config_module, edits)


def has_variables() -> bool:
    return bool(options.current.config) or any(getattr(options.current, key) is not None for key in LIMITS)


def apply_to_dynamo(dynamo: Any, edits: Edits) -> None:
    if has_variables():
        from . import defaults

        defaults.check_at_each_compile(dynamo, edits)


def _watch_if_needed(module: Any, edits: Edits) -> None:
    """Where `settings-store` applies, it sees each assignment already."""
    is_in_store = any(isinstance(entry.user_override, Setting) for entry in module._config.values())
    if not is_in_store and not is_kept_apart(module):
        from . import watching

        watching.watch_assignments(type(module), edits)
