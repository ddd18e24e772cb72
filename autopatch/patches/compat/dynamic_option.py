"""Patch `dynamic-option`: `torch.compile(dynamic=...)` holds for the calling thread alone.

Upstream: each call of such a function sets process-wide values and puts the old ones back, so other threads compile
under the wrong ones.
Patch: those values live in a scope of the call, which its helpers share.
Fallback: declines if `_make_closure_patcher` has changed shape.
Remove when: torch 2.11 is no longer supported.
"""

from __future__ import annotations

from typing import Any

from autopatch.core import unsafe
from autopatch.core.edits import Edits
from autopatch.core.helpers import follow_helpers
from autopatch.core.scopes import Scope, here
from autopatch.core.shapes import expect
from autopatch.core.steps import Step


def apply(config_module: Any, edits: Edits) -> None:
    expect(config_module, "ConfigModule", "_UNSET_SENTINEL")
    unset = config_module._UNSET_SENTINEL
    follow_helpers(edits)

    def read(entry: Any) -> Any:
        return _scope_values(entry).get(id(entry), vars(entry).get("user_override", unset))

    def write(entry: Any, value: Any) -> None:
        if values := _scope_values(entry):
            values[id(entry)] = value
        else:
            vars(entry)["user_override"] = value

    def make_patcher(module: Any, /, **changes: Any) -> Step:
        stock_change = yield
        values = {}
        for key, value in changes.items():
            entry = module._config[key]
            values[id(entry)] = value
            if not isinstance(getattr(type(entry), "user_override", None), property):
                unsafe.add_properties(entry, edits, user_override=property(read, write))

        def change() -> Any:
            return Scope(values.copy()).open().close if edits.is_on else stock_change()

        return change

    edits.wrap(config_module, "ConfigModule._make_closure_patcher", make_patcher)


def _scope_values(entry: Any) -> dict[Any, Any]:
    """Return the values of the innermost scope that sets this entry."""
    for scope in here.scopes:
        values = scope.values
        if id(entry) in values:
            return values
    return {}
