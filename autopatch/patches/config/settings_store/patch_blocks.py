"""Makes each `config.patch` a block in the store.

torch ends a patch by assigning the old value, which would leave an override that hides later assignments. So we open a
block with the patch's values first. torch's own `__enter__` and `__exit__` validate, and write only into the block.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.shapes import expect
from autopatch.core.stack import caller
from autopatch.core.steps import Step
from autopatch.settings.store import Setting
from autopatch.settings.views import Block, begin_block, end_block

_entered: ContextVar[tuple[Block, ...]] = ContextVar("autopatch.patches", default=())  # the innermost first


class _Line:
    __slots__ = ("file", "line")

    def __init__(self, frame: Any) -> None:
        self.file = frame.f_code.co_filename
        self.line = frame.f_lineno

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def _entries(module: Any, changes: dict[str, Any]) -> Iterator[tuple[Any, str, Any, Any]]:
    """Yield the module, key, entry and value of each change, and of what it is an alias of. Skip unknown keys."""
    for key, value in changes.items():
        owner = module
        while (entry := getattr(owner, "_config", {}).get(key)) is not None:
            yield owner, key, entry, value
            if entry.alias is None:
                break
            owner, key = owner._get_alias_module_and_name(entry)


def wrap_patch(config_module: Any, edits: Edits) -> None:
    expect(config_module, "ContextDecorator")
    expect(config_module.ConfigModule, "_get_alias_module_and_name")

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
                values = {}
                for owner, key, entry, value in _entries(self._module, self._stock.changes):
                    if getattr(entry, "deprecated", False):
                        owner._warn_if_deprecated(key, entry)  # it warns once, and from here it names the user's line
                    if isinstance(entry.user_override, Setting):
                        values[entry.user_override] = value
                begin_block(block, values, self._origin)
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

    @edits.replacing(config_module, "ConfigModule.patch")
    def patch(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        stock = patch.__wrapped__(self, *args, **kwargs)
        return ConfigPatch(self, stock, _Line(caller())) if edits.is_on else stock


def wrap_closure_patcher(config_module: Any, edits: Edits) -> None:
    """Each call of a `dynamic=` function, even a warm one, sets its option through this."""

    def make_patcher(module: Any, /, **changes: Any) -> Step:
        stock_change = yield
        values = {entry.user_override: value for _, _, entry, value in _entries(module, changes)}

        def change() -> Any:
            if not edits.is_on:
                return stock_change()
            block = Block(patch=object)  # there is no patch object that could be gone
            begin_block(block, values, "an argument of torch.compile")
            return partial(end_block, block)

        return change if all(isinstance(setting, Setting) for setting in values) else stock_change

    edits.wrap(config_module, "ConfigModule._make_closure_patcher", make_patcher)


def _leave(patch: object) -> None:
    entered = _entered.get()
    for index, block in enumerate(entered):
        if block.patch is patch:
            end_block(block)
            _entered.set(entered[:index] + entered[index + 1 :])
            return
