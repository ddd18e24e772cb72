"""`_make_closure_patcher`, by which each call of a `dynamic=` function, even a warm one, sets its option.

Under `settings-store` that is a block. Up to torch 2.11 it sets process-wide values and puts the old ones back, so
other threads compile under the wrong ones. There, patch `dynamic-option` keeps them to the call and its helpers.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from autopatch.core import unsafe, versions
from autopatch.core.edits import Edits, expect, expect_function
from autopatch.core.scopes import Scope, here
from autopatch.settings.store import Block, Setting, begin_block, end_block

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
    values = {entry.user_override: value for entry, value in changes.values()}

    def change() -> Callable[[], None]:
        if not in_force:
            return stock()
        block = Block(patch=object)  # there is no patch object that could be gone
        begin_block(block, values, "an argument of torch.compile")
        return partial(end_block, block)

    return change if all(isinstance(setting, Setting) for setting in values) else stock


def _for_call(unset: object, edits: Edits, changes: dict[Any, Any], in_force: set[str], stock: Change) -> Change:
    def read(entry: Any) -> Any:
        return _home(entry).get(id(entry), vars(entry).get("user_override", unset))

    def write(entry: Any, value: Any) -> None:
        if values := _home(entry):
            values[id(entry)] = value
        else:
            vars(entry)["user_override"] = value

    for entry, _ in changes.values():
        if not isinstance(getattr(type(entry), "user_override", None), property):
            unsafe.add_properties(entry, edits, user_override=property(read, write))
    values = {key: value for key, (_, value) in changes.items()}
    return lambda: Scope(values.copy()).open().close if in_force else stock()


def _home(entry: Any) -> dict[Any, Any]:
    for scope in here.scopes:
        if id(entry) in (values := scope.values):
            return values
    return {}
