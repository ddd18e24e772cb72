"""Makes `get_hash`, `save_config` and inductor's cache keys agree with what the thread reads.

torch caches them until the same context assigns, but with us a value can also change from outside.
"""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.errors import Declined
from autopatch.core.shapes import expect_function
from autopatch.core.steps import Step, with_arguments
from autopatch.core.unsafe import PassesForContextVar
from autopatch.patches.config.discovery import DIRTY_FLAGS, forget_cached_keys
from autopatch.settings.store import fingerprint


class _DirtyFlag(PassesForContextVar):
    """Stands in for a ContextVar that says whether a cache is dirty. It also says so after a change from outside."""

    def __init__(self, name: str) -> None:
        self._dirty = DIRTY_FLAGS[name]
        self.name = name
        self.renew()

    def renew(self) -> None:
        """Mark the cache as dirty in every context."""
        self._state: ContextVar[tuple[object, Any]] = ContextVar(self.name, default=(None, self._dirty))

    def get(self) -> Any:
        seen, value = self._state.get()
        now = fingerprint()
        if seen == now:
            return value
        self._state.set((now, self._dirty))
        return self._dirty

    def set(self, value: Any) -> None:
        # This keeps the fingerprint from before torch filled its cache, so a change meanwhile is not missed.
        seen, known = self._state.get()
        if value is not known:
            self._state.set((seen, value))


def adopt(module: Any, edits: Edits) -> None:
    for name in DIRTY_FLAGS.keys() & vars(module):
        edits.set(type(module), name, _flag_property(module, name))  # each config module has a class of its own


def _flag_property(module: Any, name: str) -> property:
    """Some libraries put a new ContextVar in the place of torch's. With that, a thread would use a stale cache key."""
    flag = _DirtyFlag(name)

    def replace(module: Any, variable: Any) -> None:
        vars(module)[name] = variable  # it is in force only after `uninstall()`
        flag.renew()

    return property({module: flag}.get, replace)  # a dict's `get` is quicker than a function of ours


def check_shape(config_module: Any, edits: Edits) -> None:
    names = inspect.unwrap(expect_function(config_module, "ConfigModule.get_hash")).__code__.co_names
    if "_is_dirty" in names:
        edits.wrap(config_module, "ConfigModule.get_hash", _hash_afresh)
    elif "_hash_dirty_var" not in names:
        raise Declined("ConfigModule.get_hash has no dirty flag that we know")
    edits.on_undo(forget_cached_keys)


def _hash_afresh(module: Any, /) -> Step:
    """torch 2.12 keeps one digest for all threads, so we must compute this thread's each time."""
    return (yield with_arguments(_WithoutDigest(module)))


class _WithoutDigest:
    _is_dirty = True

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
