"""Patch `settings-store`: what the main thread assigns reaches every thread.

Upstream: from torch 2.12 each key's override is a ContextVar, so an assignment stays in the context that made it.
Patch: put a Setting (settings/store.py) where torch keeps that ContextVar. torch still does all the rest: aliases,
forced values, deprecations and validation.
Fallback: declines if a config entry or ConfigModule has changed shape.
Remove when: torch's assignments are process-wide again.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.errors import Declined
from autopatch.core.shapes import expect, expect_function
from autopatch.patches.config.discovery import for_every_config, is_never_shared, require_per_context_settings

from . import cache_keys, entries, patch_blocks


def apply(config_module: Any, edits: Edits) -> None:
    require_per_context_settings(config_module)
    unset = expect(config_module, "_UNSET_SENTINEL")
    sample = config_module._ConfigEntry(expect_function(config_module, "Config")(default=0), "sample")
    expect(sample, "user_override", "env_value_default", "default", "alias")
    if not isinstance(sample.user_override, ContextVar):
        raise Declined("a config entry's user_override is not a ContextVar")
    kind: type[entries.ConfigSetting] = entries.LateSetting

    def adopt(module: Any) -> None:
        if not is_never_shared(module):
            entries.adopt(module, kind, unset, edits)
            cache_keys.adopt(module, edits)

    edits.changed.append((config_module._ConfigEntry, "user_override"))
    patch_blocks.wrap_patch(config_module, edits)
    patch_blocks.wrap_closure_patcher(config_module, edits)
    cache_keys.check_shape(config_module, edits)
    for_every_config(config_module, edits, adopt)
    kind = entries.ConfigSetting
