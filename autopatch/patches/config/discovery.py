"""Finds where upstream keeps settings: whether per context, and in which config modules, now or later."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from autopatch.core import log
from autopatch.core.edits import Edits
from autopatch.core.errors import NotNeeded
from autopatch.core.shapes import expect
from autopatch.core.steps import Step

# The ContextVars that mark a config module's caches as dirty, each with the value that means so.
DIRTY_FLAGS = {"_hash_dirty_var": True, "_get_dict_dirty_keys_var": None}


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
    # We test the type, because isinstance would make every lazy module import its contents.
    found = {id(module): module for module in list(sys.modules.values()) if issubclass(type(module), base)}
    return list(found.values())


def is_never_shared(module: Any) -> bool:
    """We never share these settings. One thread's way to load a checkpoint could overwrite another thread's file."""
    return bool(module.__name__ == "torch.utils.serialization.config")


def for_every_config(config_module: Any, edits: Edits, visit: Callable[[Any], None]) -> None:
    def install_and_visit(module: Any, *args: Any, **kwargs: Any) -> Step:
        result = yield
        try:
            visit(module)
        except Exception as error:  # we are inside the import of `module`
            log.suspect_later(f"{module.__name__} is left as torch made it: {type(error).__name__}: {error}")
        return result

    edits.wrap(config_module, "install_config_module", install_and_visit)
    for module in loaded_configs():
        visit(module)


def forget_cached_keys() -> None:
    """Mark every module's hash and saved form as dirty, in every context."""
    for module in loaded_configs():
        state = vars(module)
        if "_is_dirty" in state:
            state["_is_dirty"] = True
        for name in DIRTY_FLAGS.keys() & state:
            setattr(module, name, ContextVar(name, default=DIRTY_FLAGS[name]))


def resolve(module: Any, key: str) -> tuple[str, str]:
    """Return the module's name and the key that an alias stands for, as far as loaded modules can tell."""
    name = module.__name__
    while (entry := getattr(sys.modules.get(name), "_config", {}).get(key)) and entry.alias:
        own = entry.alias.startswith(f"{name}.")
        name, key = (name, entry.alias.removeprefix(f"{name}.")) if own else entry.alias.rsplit(".", 1)
    return name, key
