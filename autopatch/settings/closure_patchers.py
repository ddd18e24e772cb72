"""`_make_closure_patcher`, by which each call of a `dynamic=` function, even a warm one, sets its option.

Under `settings-store` that is a block. Up to torch 2.11 it sets process-wide values and puts the old ones back, so
other threads compile under the wrong ones. There, patch `dynamic-option` keeps them to the call and its helpers.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..core import scopes, tricks, versions
from ..core.edits import Edits, expect, expect_function
from ..core.scopes import here
from . import context
from .context import Scope, Value, View
from .store import Setting
from .threads import follow_helpers

Change = Callable[[], Callable[[], None]]


def apply_per_call(upstream: Any, edits: Edits) -> None:
    versions.SETTINGS_PER_PROCESS.or_not_needed()
    expect(upstream, "ConfigModule", "_UNSET_SENTINEL")
    follow_helpers(edits)
    wrap(upstream, edits, partial(_for_call, upstream._UNSET_SENTINEL, edits))


def wrap(upstream: Any, edits: Edits, make: Callable[[dict[Any, Any], set[str], Change], Change]) -> None:
    stock = expect_function(upstream.ConfigModule, "_make_closure_patcher", "self")

    @edits.replacing(upstream.ConfigModule, "_make_closure_patcher")
    def make_patcher(self: Any, /, **changes: Any) -> Change:
        by_id = {id(entry := self._config[key]): (entry, value) for key, value in changes.items()}
        return make(by_id, make_patcher.patches, stock(self, **changes))


def as_block(changes: dict[Any, Any], in_force: set[str], stock: Change) -> Change:
    values = {entry.user_override: Value(v, "patch", "an argument of torch.compile") for entry, v in changes.values()}
    get_view, set_view = context.current.get, context.current.set

    def change() -> Callable[[], None]:
        """Runs on every call, so open_block and close_block are inlined."""
        if not in_force:
            return stock()
        outer, scope = get_view(), Scope(values)
        set_view(inner := View(((scope, values), *outer.own), outer.inherited, outer.hold))

        def revert() -> None:
            if get_view() is inner:
                scope.open, scope.block = False, None
                set_view(outer)
            else:
                context.close_block(scope)

        return revert

    return change if all(isinstance(setting, Setting) for setting in values) else stock


def _for_call(unset: object, edits: Edits, changes: dict[Any, Any], in_force: set[str], stock: Change) -> Change:
    def read(entry: Any) -> Any:
        return _home(entry).get(id(entry), vars(entry).get("user_override", unset))

    def write(entry: Any, value: Any) -> None:
        if facts := _home(entry):
            facts[id(entry)] = value
        else:
            vars(entry)["user_override"] = value

    for entry, _ in changes.values():
        if not isinstance(getattr(type(entry), "user_override", None), property):
            tricks.add_properties(entry, edits, user_override=property(read, write))
    facts = {key: value for key, (_, value) in changes.items()}
    return lambda: scopes.Scope(facts.copy()).open().close if in_force else stock()


def _home(entry: Any) -> dict[Any, Any]:
    for work in here.scopes:
        if id(entry) in (facts := work.values):
            return facts
    return {}
