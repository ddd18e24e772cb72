"""One setting: what a context reads, and where an assignment goes. Knows nothing of torch."""

from __future__ import annotations

import os
import threading
from typing import Any

from ..core import options
from ..core.locks import Lock
from . import context
from .context import EMPTY, FOREVER, Layers, Scope, Value, View, current, shared

_get_view = current.get
_sharing = Lock()
_NOTHING = object()


def assignments_are_shared() -> bool:
    main = threading.main_thread()
    return (
        options.current.share == "all"
        or threading.get_ident() == main.ident
        # gevent gives each greenlet its own ident. After a fork, only the process id is up to date.
        or threading.get_native_id() in (main.native_id, os.getpid())
    )


class Setting:
    __slots__ = ("_epoch", "_everyones", "base")

    def __init__(self, base: Any) -> None:
        self.base = base  # what `get` returns when nothing is set
        self._everyones = base  # saves the commonest read a lookup in `shared`
        self._epoch: Scope | None = None

    def get(self) -> Any:
        view = _get_view()
        if view is EMPTY:
            return self._everyones
        for layer in view.layers:
            if self in layer[1]:
                return self._read(view)
        return self._everyones if view.hold.shared is None else self._read(view)

    def share(self, new: Value | None) -> None:
        """Set the process-wide value, or take it back."""
        with _sharing:
            if new is None:
                shared.pop(self, None)
            else:
                shared[self] = new
            self._everyones = self.base if new is None else new.value

    def find(self, view: View) -> Value | None:
        for scope, values in view.layers:
            if self in values and (scope.open or view.hold.keeps(scope)):
                return values[self]
        frozen = view.hold.shared
        return (shared if frozen is None else frozen).get(self)

    def meaning(self, value: Any) -> Any:
        """The value that a reader would end up with; it differs only where `base` is a placeholder."""
        return value

    def same(self, left: Any, right: Any) -> bool:
        left, right = self.meaning(left), self.meaning(right)
        # An equal list is another list: the context must read back the very one it assigned.
        return left is right or (type(left) is type(right) and isinstance(left, int | float | str) and left == right)

    def assign(self, value: Any, origin: str) -> None:
        """An assignment by the user's code."""
        view = current.get()
        if self._replace_in_block(view, Value(value, "patch", origin)):
            return
        own, mine = self._without_mine(view.visible(view.own))
        if assignments_are_shared():
            self._publish(Value(value, "assigned", origin))
            if view.hold.shared is not None:  # frozen, but a context always reads what it assigned
                own = ((view.hold, {self: Value(value, "assigned", origin)}), *own)
            context.show(own, self._without(view.inherited), view.hold)
            return
        under = self._read(View(own, view.inherited, view.hold))
        new = Value(value, "assigned", origin, under if mine is None else mine.covered)
        changes_back = self.same(value, new.covered) and not self.same(value, self._read(view))
        if not changes_back:
            if self.same(value, new.covered):
                new = new._replace(covered=_NOTHING)  # the context chose this value itself, so no restore removes it
            if own and own[-1][0] is FOREVER:
                own = (*own[:-1], (FOREVER, {**own[-1][1], self: new}))
            else:
                own = (*own, (FOREVER, {self: new}))
        elif not self.same(value, under):
            # Restores a saved value that is out of date by now: it holds until the next shared assignment.
            self._epoch = self._epoch or Scope()
            own = ((self._epoch, {self: new}), *own)
        context.show(own, view.inherited, view.hold)

    def clear(self) -> None:
        """Take back this context's assignment."""
        view = current.get()
        if assignments_are_shared():
            self.share(None)
        context.show(self._without(view.own), view.inherited, view.hold)

    def borrow(self, value: Any) -> None:
        """A write by torch's own code: it lasts until torch writes the old value back, or the compile ends."""
        view = current.get()
        before, in_compile = self._read(view), view.hold.shared is not None
        if self.same(value, before):
            return
        for index, (scope, values) in enumerate(view.own):
            if self in values and scope.open:
                mine, rest = values[self], view.own[:index] + view.own[index + 1 :]
                if in_compile and view.hold.keeps(scope):
                    break  # older than the compile, which must leave it as it is
                if mine.kind == "torch":
                    if not self.same(value, mine.covered):
                        rest = ((scope, {self: mine._replace(value=value)}), *rest)
                    elif scope is not view.hold:
                        scope.open = False
                    context.show(rest, view.inherited, view.hold)
                    return
                if self._replace_in_block(view, mine._replace(value=value)):
                    return
                break
        layer = (view.hold if in_compile else Scope(), {self: Value(value, "torch", "torch's own code", before)})
        context.show((layer, *view.own), view.inherited, view.hold)

    def _read(self, view: View) -> Any:
        found = self.find(view)
        return self.base if found is None else found.value

    def _publish(self, new: Value) -> None:
        self.share(None if self in shared and self.same(new.value, self.base) else new)
        epoch, self._epoch = self._epoch, None
        if epoch is not None:
            epoch.open = False

    def _replace_in_block(self, view: View, new: Value) -> bool:
        """A write inside a patch of this key ends with the patch."""
        for index, (scope, values) in enumerate(view.own):
            if self in values and scope.block is not None:
                above = self._without(view.own[:index])
                context.show(
                    (*above, (scope, {**values, self: new}), *view.own[index + 1 :]), view.inherited, view.hold
                )
                return True
        return False

    def _without_mine(self, own: Layers) -> tuple[Layers, Value | None]:
        mine = [values[self] for _, values in own if self in values]
        return self._without(own), (mine[-1] if mine else None)

    def _without(self, layers: Layers) -> Layers:
        kept = []
        for scope, values in layers:
            if self in values:
                values = {setting: value for setting, value in values.items() if setting is not self}
            if values or scope.block is not None:
                kept.append((scope, values))
        return tuple(kept)
