"""Makes `get_hash`, `save_config` and inductor's cache keys agree with what the thread reads.

torch caches them until the same context assigns, but now a value can change from outside. They are
wanted a few times per compile, so we recompute them: a stale one would put wrong code on disk.
"""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from typing import Any

from autopatch.core.edits import Declined, Edits, expect_function

from .discovery import loaded_configs


class _PrivateDigest:
    """In the place of a config module of torch 2.12, which keeps one digest for all threads."""

    _is_dirty = True

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def apply(config_module: Any, edits: Edits) -> None:
    config_class = config_module.ConfigModule
    get_hash = expect_function(config_class, "get_hash", "self")
    get_dict = expect_function(config_class, "_get_dict", "self")
    if not {"_is_dirty", "_hash_dirty_var"} & set(inspect.unwrap(get_hash).__code__.co_names):
        raise Declined("ConfigModule.get_hash has no dirty flag that we know")

    @edits.replacing(config_class, "get_hash")
    def fresh_hash(self: Any) -> Any:
        if "_hash_dirty_var" not in vars(self):
            return get_hash(_PrivateDigest(self))
        self._hash_dirty_var.set(True)
        return get_hash(self)

    @edits.replacing(config_class, "_get_dict")
    def fresh_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "_get_dict_dirty_keys_var" in vars(self):
            self._get_dict_dirty_keys_var.set(None)  # None means that every key is dirty
        return get_dict(self, *args, **kwargs)

    edits.on_undo(forget_cached_keys)


def forget_cached_keys() -> None:
    """Mark every module's caches as stale, in every context."""
    for module in loaded_configs():
        state = vars(module)
        if "_is_dirty" in state:
            state["_is_dirty"] = True
        for name, stale in (("_hash_dirty_var", True), ("_get_dict_dirty_keys_var", None)):
            if name in state:
                state[name] = ContextVar(state[name].name, default=stale)
