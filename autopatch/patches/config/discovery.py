"""Finds where upstream keeps settings: whether per context, and in which config modules, now or later."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from autopatch.core import log
from autopatch.core.edits import Edits, NotNeeded, expect, expect_function

_visits: dict[str, Callable[[Any], None]] = {}  # by patch


def require_per_context_settings(config_module: Any) -> None:
    expect(config_module, "ConfigModule", "_ConfigEntry")
    if getattr(config_module, "ContextVar", None) is not ContextVar:
        raise NotNeeded("settings are process-wide in this torch")


def require_per_context_allocator(triton: Any) -> Any:
    allocation = triton.runtime._allocation
    expect(allocation, "_allocator")
    if getattr(allocation, "ContextVar", None) is not ContextVar:
        raise NotNeeded("the allocator is process-wide in this Triton")
    return allocation


def loaded_configs() -> list[Any]:
    base = getattr(sys.modules.get("torch.utils._config_module"), "ConfigModule", ())
    # By type: isinstance would wake every lazy module.
    found = {id(module): module for module in list(sys.modules.values()) if issubclass(type(module), base)}
    return list(found.values())


def has_settings_store() -> bool:
    return "settings-store" in _visits


def for_every_config(config_module: Any, edits: Edits, visit: Callable[[Any], None]) -> None:
    stock = expect_function(config_module, "install_config_module", "module")

    @edits.replacing(config_module, "install_config_module")
    def install(module: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(module, *args, **kwargs)
        try:
            for patch in ("settings-store", "settings-env", "settings-children"):
                if patch in install.patches:
                    _visits[patch](module)
        except Exception as error:  # we are inside the import of `module`
            log.suspect_later(f"{module.__name__} is left as torch made it: {type(error).__name__}: {error}")
        return result

    _visits[edits.patch] = visit
    edits.on_undo(lambda: _visits.pop(edits.patch, None))
    for module in loaded_configs():
        visit(module)
