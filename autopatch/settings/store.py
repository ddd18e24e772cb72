"""What a context reads for a setting, and where an assignment goes. Knows nothing of torch.

The main thread's assignments are in one dict, `shared`. All else that a context sees is in one ContextVar, `current`.
Neither a View nor its dicts change once they are set, so a copied context keeps its values, as on stock.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from itertools import count
from typing import Any, Literal

from autopatch.core import options
from autopatch.core.locks import after_fork

# "default" is a shared value that was changed back. "function" is a limit that came with a compiled function.
Kind = Literal["assigned", "patch", "torch", "function", "default"]
_NOTHING: Any = object()
_next_number = count().__next__


class Block:
    """How long some overrides last in the threads that inherit them: a patch, a pool task, or a write by torch."""

    __slots__ = ("has_ended", "patch", "replaced")

    def __init__(self, patch: Callable[[], object] | None = None) -> None:
        self.has_ended = False
        self.patch = patch  # a weak reference. Once that patch is gone, nothing will end the block
        self.replaced: dict[Setting, Override | None] = {}  # the overrides that the context had before the block


class Override:
    __slots__ = ("below", "block", "covered", "draft", "kind", "origin", "until", "value")

    def __init__(
        self,
        value: Any,
        kind: Kind,
        origin: Any,
        block: Block | None = None,
        below: Override | None = None,
        draft: Any = None,
    ) -> None:
        self.value = value
        self.kind = kind
        self.origin = origin  # its text is str(origin)
        self.block = block
        self.below = below  # what others read once the block has ended, or while this is a draft
        self.draft = draft  # see tasks.py
        self.covered = _NOTHING  # what the context read before. Assigning that again removes the override
        self.until = _NOTHING  # if set, the override holds only while this is the shared one


Overrides = dict["Setting", Override]


class Frozen:
    """A copy of `shared` for one compile. The compile's end empties it for every thread that it has reached."""

    __slots__ = ("overrides",)

    def __init__(self, overrides: Overrides) -> None:
        self.overrides: Overrides | None = overrides


class View:
    __slots__ = ("frozen", "inherited", "number", "own", "task")

    def __init__(self, own: Overrides, inherited: Overrides, frozen: Frozen | None, task: Block | None) -> None:
        self.number = _next_number()
        self.own = own
        self.inherited = inherited  # from whoever started this thread or submitted this task
        self.frozen = frozen
        self.task = task  # set in a pool task or compile, which keeps inherited values after their block ends


EMPTY = View({}, {}, None, None)
current: ContextVar[View] = ContextVar("autopatch.settings", default=EMPTY)
shared: Overrides = {}
_shared_number = _next_number()  # it changes whenever `shared` does
_with_drafts: set[Setting] = set()
_get_view = current.get


class Setting:
    __slots__ = ("base", "has_drafts", "shared_value")

    def __init__(self, base: Any) -> None:
        self.base = base  # what a context reads when nothing is set
        # These two repeat what `shared` has, to save the commonest read a lookup.
        self.shared_value = base
        self.has_drafts = False

    def read(self) -> Any:
        return self.read_in(_get_view())

    def read_in(self, view: View) -> Any:
        found = self.find(view)
        return self.base if found is None else found.value

    def find(self, view: View) -> Override | None:
        """The context's own override, else the inherited one, else the shared one."""
        own = view.own.get(self)
        if own is not None and own.until is _NOTHING:
            return own
        everyones = self.shared_in(view)
        for override in (own, self.inherited_in(view)):
            if override is not None and (override.until is _NOTHING or override.until is everyones):
                return override
        return everyones

    def shared_in(self, view: View) -> Override | None:
        override = shared_as_seen(view).get(self)
        while override is not None and override.draft is not None and _thread.is_main and override.draft.is_open():
            override = override.below
        return override

    def inherited_in(self, view: View) -> Override | None:
        override = view.inherited.get(self)
        return still_in_force(override) if view.task is None else override

    def assign(self, value: Any, origin: Any) -> None:
        """Handle an assignment by the user's code."""
        view = _get_view()
        own = view.own.get(self)
        if own is not None and is_in_open_patch(own):  # so it ends with that patch
            self.set_own(Override(value, "patch", origin, own.block, own.below))
        elif assignments_are_shared():
            self._assign_for_all(view, value, origin)
        else:
            self._assign_privately(view, own, value, origin)

    def _assign_for_all(self, view: View, value: Any, origin: Any) -> None:
        previous = shared.get(self)
        if previous is not None and previous.kind == "assigned" and self.same(value, self.base):
            new = Override(self.base, "default", origin)
        else:
            new = Override(value, "assigned", origin)
        self.share(new)
        if view is not EMPTY:  # a context always reads what it assigned
            shared_as_seen(view)[self] = new
            set_view(_with(view.own, self, None), _with(view.inherited, self, None), view.frozen, view.task)

    def _assign_privately(self, view: View, own: Override | None, value: Any, origin: Any) -> None:
        new = Override(value, "assigned", origin)
        has_override = own is not None and own.kind == "assigned" and own.until is _NOTHING
        covered = own.covered if own is not None and has_override else self.read_in(view)
        if not self.same(value, covered):
            new.covered = covered
        elif not self.same(value, self.read_in(view)):  # the worker is restoring a value that it had saved
            without = View(_with(view.own, self, None), view.inherited, view.frozen, view.task)
            if self.same(value, self.read_in(without)):
                self.set_own(None)
                return
            new.until = shared.get(self)  # the saved value is out of date by now
        self.set_own(new)

    def assign_for_torch(self, value: Any) -> None:
        """Handle a write by torch's own code. It is never shared, and lasts until torch writes the old value back."""
        view = _get_view()
        before = self.read_in(view)
        if self.same(value, before):
            return
        own = view.own.get(self)
        if own is None or own.block is None or own.block.has_ended:
            block = Block()
            block.replaced[self] = own
            new = Override(value, "torch", "torch's own code", block, own or self.inherited_in(view))
            new.covered = before
        elif self.same(value, own.covered):
            end_block(own.block)
            return
        else:
            new = Override(value, "torch", own.origin, own.block, own.below)
            new.covered = own.covered
        self.set_own(new)

    def share(self, new: Override | None) -> None:
        """Set the value for every thread, or take it back."""
        global _shared_number
        value = self.base if new is None else new.value
        number = _next_number()
        has_drafts = new is not None and new.draft is not None
        if has_drafts:
            _with_drafts.add(self)
        # No call stands between these writes, so neither a signal nor another thread can come between them.
        if new is not None:
            shared[self] = new
        elif self in shared:
            del shared[self]
        self.shared_value = value
        self.has_drafts = has_drafts
        _shared_number = number
        if not has_drafts:
            _with_drafts.discard(self)

    def clear(self) -> None:
        """Take back this context's assignment."""
        if assignments_are_shared():
            self.share(None)
        self.set_own(None)

    def set_own(self, new: Override | None) -> None:
        view = _get_view()
        set_view(_with(view.own, self, new), view.inherited, view.frozen, view.task)

    def assignment_in(self, view: View) -> Override | None:
        """The worker's assignment that the context has or inherited, beneath any patch."""
        override = view.own.get(self) or view.inherited.get(self)
        while override is not None and override.block is not None:
            override = override.below
        return override if override is not None and override.until is _NOTHING else None

    def meaning(self, value: Any) -> Any:
        """The value that a reader would end up with. It differs only where `base` is a placeholder."""
        return value

    def same(self, left: Any, right: Any) -> bool:
        left = self.meaning(left)
        right = self.meaning(right)
        # An equal list is another list: the context must read back the very one it assigned.
        return left is right or (type(left) is type(right) and isinstance(left, (int, float, str)) and left == right)


def begin_block(block: Block, values: dict[Setting, Any], origin: Any) -> None:
    view = _get_view()
    own = view.own.copy()
    for setting, value in values.items():
        below = block.replaced[setting] = own.get(setting)
        if below is None and view.inherited:
            below = setting.inherited_in(view)
        if below is not None:
            _skip_ended_blocks(below)
        own[setting] = Override(value, "patch", origin, block, below)
    current.set(View(own, view.inherited, view.frozen, view.task))


def end_block(block: Block) -> None:
    block.has_ended = True
    view = _get_view()
    own = view.own.copy()
    for setting, replaced in block.replaced.items():
        if replaced is None:
            own.pop(setting, None)
        else:
            own[setting] = replaced
    set_view(own, view.inherited, view.frozen, view.task)


def shared_as_seen(view: View) -> Overrides:
    frozen = None if view.frozen is None else view.frozen.overrides
    return shared if frozen is None else frozen


def fingerprint() -> object:
    """Return an object that stays equal only as long as this context reads the same values."""
    view = _get_view()
    if view is EMPTY and not _with_drafts:
        return _shared_number
    # Another thread's block, compile or task can end while `view` and `shared` stay as they are.
    inherited = [id(still_in_force(override)) for override in view.inherited.values()] if view.inherited else None
    drafts = [id(setting.shared_in(view)) for setting in _with_drafts.copy()] if _with_drafts else None
    return _shared_number, view.number, view.frozen and view.frozen.overrides is None, inherited, drafts


def is_in_open_patch(override: Override) -> bool:
    block = override.block
    return block is not None and not block.has_ended and block.patch is not None and block.patch() is not None


def still_in_force(override: Override | None) -> Override | None:
    while override is not None and override.block is not None and override.block.has_ended:
        override = override.below
    return override


def _skip_ended_blocks(override: Override | None) -> None:
    """Otherwise a chain of threads, each started inside a patch, would keep all of its ancestors' values alive."""
    while override is not None:
        override.below = still_in_force(override.below)
        override = override.below


def set_view(own: Overrides, inherited: Overrides, frozen: Frozen | None, task: Block | None) -> None:
    # EMPTY keeps a context on the fast paths once its last patch has ended.
    current.set(View(own, inherited, frozen, task) if own or inherited or frozen or task else EMPTY)


def _with(overrides: Overrides, setting: Setting, new: Override | None) -> Overrides:
    changed = overrides.copy()
    if new is None:
        changed.pop(setting, None)
    else:
        changed[setting] = new
    return changed


class _Thread(threading.local):
    def __init__(self) -> None:
        # By native id, since gevent gives each greenlet its own ident. After a fork, only the process id is current.
        self.is_main = threading.get_native_id() in (threading.main_thread().native_id, os.getpid())


_thread = _Thread()
after_fork(_thread.__init__)  # type: ignore[misc]


def is_main_thread() -> bool:
    return _thread.is_main


def assignments_are_shared() -> bool:
    return _thread.is_main or options.current.share == "all"
