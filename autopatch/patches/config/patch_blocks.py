"""`config.patch`, as a block in the store.

torch ends a patch by assigning the old value, which would leave an override that hides later assignments. So we open a
block with the patch's values first. torch's own `__enter__` and `__exit__` validate, and write only into the block.
"""

from __future__ import annotations

import weakref
from contextvars import ContextVar
from functools import partial
from typing import Any

from autopatch.core.edits import Edits, expect, expect_function
from autopatch.core.stack import caller
from autopatch.settings.store import Block, Setting, begin_block, end_block

_entered: ContextVar[tuple[Block, ...]] = ContextVar("autopatch.patches", default=())  # the innermost first


class _Line:
    __slots__ = ("file", "line")

    def __init__(self, frame: Any) -> None:
        self.file = frame.f_code.co_filename
        self.line = frame.f_lineno

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def settings_of(module: Any, changes: dict[str, Any]) -> dict[Setting, Any]:
    """Aliases are followed. What is not a Setting, or no key at all, is left to torch."""
    values = {}
    for key, value in changes.items():
        owner = module
        entry = owner._config.get(key)
        while entry is not None and entry.alias is not None:
            owner, key = owner._get_alias_module_and_name(entry)
            entry = getattr(owner, "_config", {}).get(key)
        if entry is not None and isinstance(entry.user_override, Setting):
            values[entry.user_override] = value
    return values


def apply(config_module: Any, edits: Edits) -> None:
    expect(config_module, "ContextDecorator")
    expect(config_module.ConfigModule, "_get_alias_module_and_name")
    make_patch = expect_function(config_module.ConfigModule, "patch", "self")

    class ConfigPatch(config_module.ContextDecorator):  # type: ignore[misc]
        """One object may be in use on many threads."""

        def __init__(self, module: Any, stock: Any, origin: _Line) -> None:
            self._module = module
            self._stock = stock
            self._origin = origin
            self._reference = weakref.ref(self)

        def __getattr__(self, name: str) -> Any:
            return getattr(object.__getattribute__(self, "_stock"), name)

        def __enter__(self) -> Any:
            block = Block(self._reference)
            outer = _entered.get()
            try:
                begin_block(block, settings_of(self._module, self._stock.changes), self._origin)
                _entered.set((block, *outer))
                return self._stock.__enter__()
            except BaseException:
                end_block(block)
                _entered.set(outer)
                raise

        def __exit__(self, *exception: Any) -> Any:
            try:
                return self._stock.__exit__(*exception)
            finally:
                _leave(self._reference)

    @edits.replacing(config_module.ConfigModule, "patch", hot=True)
    def patch(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        stock = make_patch(self, *args, **kwargs)
        return ConfigPatch(self, stock, _Line(caller())) if patch.patches else stock


def wrap_closure_patcher(config_module: Any, edits: Edits) -> None:
    """Each call of a `dynamic=` function, even a warm one, sets its option through this."""
    stock = expect_function(config_module.ConfigModule, "_make_closure_patcher", "self")

    @edits.replacing(config_module.ConfigModule, "_make_closure_patcher")
    def make_patcher(self: Any, /, **changes: Any) -> Any:
        stock_change = stock(self, **changes)
        values = settings_of(self, changes)

        def change() -> Any:
            if not make_patcher.patches:
                return stock_change()
            block = Block(patch=object)  # there is no patch object that could be gone
            begin_block(block, values, "an argument of torch.compile")
            return partial(end_block, block)

        return change if len(values) == len(changes) else stock_change


def _leave(patch: object) -> None:
    entered = _entered.get()
    for index, block in enumerate(entered):
        if block.patch is patch:
            end_block(block)
            _entered.set(entered[:index] + entered[index + 1 :])
            return
