"""Patch `dynamic-option`: `torch.compile(dynamic=...)` holds for the calling thread alone.

Up to torch 2.11 each call of such a function, even a warm one, sets process-wide settings and puts the old values back.
So other threads compile under the wrong ones, and calls that overlap can leave them changed for good.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..edits import Edits, NotNeeded, expect, expect_function, is_release


class _Thread(threading.local):
    def __init__(self) -> None:
        self.overrides: dict[int, Any] = {}  # by id of the entry


_thread = _Thread()


def _read(unset: object, entry: Any) -> Any:
    return _thread.overrides.get(id(entry), vars(entry).get("user_override", unset))


def _write(entry: Any, value: Any) -> None:
    if id(entry) in _thread.overrides:
        _thread.overrides[id(entry)] = value
    else:
        vars(entry)["user_override"] = value


def apply(eval_frame: Any, edits: Edits) -> None:
    if not is_release(sys.modules["torch"].__version__, "2.8", "2.9", "2.10", "2.11"):
        raise NotNeeded("this torch keeps the option per context")
    upstream = sys.modules["torch.utils._config_module"]
    expect(upstream, "ConfigModule", "_ConfigEntry", "_UNSET_SENTINEL")
    make_patcher = expect_function(upstream.ConfigModule, "_make_closure_patcher", "self")
    user_override = property(functools.partial(_read, upstream._UNSET_SENTINEL), _write)
    per_thread = type("PerThreadEntry", (upstream._ConfigEntry,), {"user_override": user_override})

    @edits.replacing(upstream.ConfigModule, "_make_closure_patcher")
    def make_thread_patcher(self: Any, **changes: Any) -> Any:
        change_process, overrides = make_patcher(self, **changes), {}
        for key, value in changes.items():
            entry = self._config[key]
            overrides[id(entry)] = value
            if edits.active and type(entry) is upstream._ConfigEntry:
                entry.__class__ = per_thread
                edits.on_undo(functools.partial(setattr, entry, "__class__", upstream._ConfigEntry))

        def change_thread() -> Callable[[], None]:
            outer = _thread.overrides
            _thread.overrides = outer | overrides
            return functools.partial(setattr, _thread, "overrides", outer)

        return lambda: change_thread() if edits.active else change_process()
