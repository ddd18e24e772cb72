"""What a context reads for a setting, and where an assignment goes. docs/settings.md has the rules."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any

from autopatch.core.unsafe import running_context

from . import contexts
from .raised_limits import RaisedLimit
from .views import (
    EMPTY,
    NOTHING,
    Before,
    Block,
    Override,
    Overrides,
    View,
    current,
    end_block,
    is_in_open_patch,
    next_number,
    replaced,
    set_view,
    still_in_force,
)

shared: Overrides = {}  # what a context reads unless it has or inherits an override
_shared_number = next_number()  # it changes whenever `shared` does
_get_view = current.get

# A weak reference to the context that read a setting, and the override that it found if that was not its own.
Read = tuple[Callable[[], Context | None], Override | None]
_NEVER_READ: Read = type(None), None


class Setting:
    __slots__ = ("_for_all", "base", "is_raised", "last_read", "raised", "shared_value")

    def __init__(self, base: Any, *, is_limit: bool = False) -> None:
        self.base = base  # what a context reads when nothing is set
        self.raised = RaisedLimit(self._publish) if is_limit else None
        self.last_read: ContextVar[Read] = ContextVar("autopatch.last_read", default=_NEVER_READ)
        self._for_all: Override | None = None  # the latest shared assignment
        # These two repeat what `shared` has, to save the commonest read a lookup.
        self.shared_value = base
        self.is_raised = False

    def read(self) -> Any:
        return self.read_in(_get_view())

    def read_in(self, view: View) -> Any:
        found = self.find(view)
        return self.base if found is None else found.value

    def find(self, view: View) -> Override | None:
        """Return the context's own override, else the inherited one, else the shared one."""
        own = view.own.get(self)
        if own is not None and own.until is NOTHING:
            return own
        everyones = shared_as_seen(view).get(self)
        for override in (own, self.inherited_in(view)):
            if override is not None and (override.until is NOTHING or override.until is everyones):
                return override
        return everyones

    def inherited_in(self, view: View) -> Override | None:
        override = view.inherited.get(self)
        return still_in_force(override) if view.task is None else override

    def assign(self, value: Any, origin: Any) -> bool:
        """Handle an assignment by the user's code. Return False if it stays with this thread or task."""
        view = _get_view()
        own = view.own.get(self)
        if own is not None and is_in_open_patch(own):  # so it ends with that patch
            self.set_own(Override(value, "patch", origin, own.block, own.below))
            return False
        context = running_context()
        new = Override(value, "assigned", origin)
        is_task = contexts.is_task(context)
        has_read = self.last_read.get()[0]() is context
        # A task that has read the setting may be about to restore it, so no other task may save its value meanwhile.
        is_shared = not has_read if is_task else contexts.counts_as_main_thread()
        if is_shared:
            self._assign_for_all(view, context, new, is_task)
        else:
            self._assign_privately(view, context, new, is_task)
        return is_shared

    def _assign_for_all(self, view: View, context: Context, new: Override, is_task: bool) -> None:
        previous = self._for_all
        if previous is not None and previous.kind == "assigned":
            new.before = None if is_task else previous.before
            if new.before is not None and self.same(new.value, new.before.saved):
                new.value = self.base
            if self.same(new.value, self.base) and not self.same(new.value, previous.value):
                new.kind = "default"
        elif self.is_raised and not is_task:  # the main thread may have saved a limit that is raised for a moment
            new.before = self._before(view, context, new.value)
        new.reaches_threads = False  # they read it as the shared value, and so they follow later assignments
        self.share(new)
        if view is not EMPTY or is_task:  # a context always reads what it has assigned
            if (frozen := shared_as_seen(view)) is not shared:
                frozen[self] = new
            own = replaced(view.own, self, new if is_task else None)
            set_view(own, replaced(view.inherited, self, None), view.frozen, view.task)

    def _assign_privately(self, view: View, context: Context, new: Override, is_task: bool) -> None:
        own = view.own.get(self)
        before = None if own is None else own.before
        if before is not None and before.context() is context:
            is_restore = self.same(new.value, before.saved) or self.same(new.value, before.value)
        else:
            before = self._before(view, context, new.value)
            is_restore = False
        if not is_restore:
            new.before = before
            self.set_own(new)
        elif is_task:  # it goes on reading what it has assigned, as on stock
            new.reaches_threads = False
            self.set_own(new)
        else:
            self._restore_on_worker(before, new)
        if self.raised is not None:
            raises = not is_restore and _is_higher(new.value, before.limit, self.meaning(self.base))
            self.raised.set(context, Override(new.value, "raised", new.origin) if raises else None)

    def _before(self, view: View, context: Context, value: Any) -> Before:
        """Note what the context has now, as it begins to assign this setting."""
        found = self.find(view)
        now = self.meaning(self.base if found is None else found.value)
        reader, seen = self.last_read.get()
        saved = seen.value if seen is not None and seen.kind != "default" and reader() is context else NOTHING
        self.last_read.set((reader, None))  # one read saves the value for one restore
        own = copy.copy(view.own.get(self))
        if own is not None:
            own.before = None  # or a chain of copied contexts would keep all of their values alive
        return Before(
            context=weakref.ref(context),
            own=own,
            value=NOTHING if self.same(value, now) else now,
            saved=saved,
            limit=0 if found is None or found.kind == "raised" else now,
        )

    def _restore_on_worker(self, before: Before, new: Override) -> None:
        """The worker follows the main thread again, so it does not keep a value that was set only for a moment."""
        self.set_own(before.own)
        if not self.same(new.value, before.saved) and not self.same(new.value, self.read()):
            # Stock would give it this value too. So it keeps that until the shared value changes again.
            new.until = shared.get(self)
            self.set_own(new)

    def assign_for_torch(self, value: Any) -> None:
        """Handle a write by torch's own code. It is never shared, and lasts until torch writes the old value back."""
        view = _get_view()
        before = self.meaning(self.read_in(view))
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
        self._for_all = new
        self._publish()

    def _publish(self) -> None:
        global _shared_number
        while True:
            new = self._everyones()
            value = self.base if new is None else new.value
            number = next_number()
            # No call stands between these writes, so neither a signal nor another thread can come between them.
            if new is not None:
                shared[self] = new
            elif self in shared:
                del shared[self]
            self.shared_value = value
            self.is_raised = new is not None and new.kind == "raised"
            _shared_number = number
            if new is self._everyones():  # or else another thread has changed it meanwhile
                return

    def _everyones(self) -> Override | None:
        assigned = self._for_all
        if self.raised is None or (assigned is not None and assigned.kind == "assigned"):
            return assigned
        return self.raised.highest or assigned

    def clear(self) -> None:
        """Take back this context's assignment."""
        if contexts.counts_as_main_thread():
            self.share(None)
        self.set_own(None)

    def set_own(self, new: Override | None) -> None:
        view = _get_view()
        set_view(replaced(view.own, self, new), view.inherited, view.frozen, view.task)

    def assignment_in(self, view: View) -> Override | None:
        """Return the assignment that the context has or inherited, beneath any patch."""
        override = view.own.get(self) or view.inherited.get(self)
        while override is not None and override.block is not None:
            override = override.below
        return override if override is not None and override.until is NOTHING else None

    def meaning(self, value: Any) -> Any:
        """Return the value that a reader would end up with. It differs only where `base` is a placeholder."""
        return value

    def same(self, left: Any, right: Any) -> bool:
        left = self.meaning(left)
        right = self.meaning(right)
        # An equal list is another list: the context must read back the very one it assigned.
        return left is right or (type(left) is type(right) and isinstance(left, (int, float, str)) and left == right)


def _is_higher(value: Any, *others: Any) -> bool:
    return all(isinstance(number, (int, float)) for number in (value, *others)) and bool(value > max(others))


def shared_as_seen(view: View) -> Overrides:
    frozen = None if view.frozen is None else view.frozen.overrides
    return shared if frozen is None else frozen


def fingerprint() -> object:
    """Return an object that stays equal only as long as this context reads the same values."""
    view = _get_view()
    if view is EMPTY:
        return _shared_number
    # Another thread's block, compile or task can end while `view` and `shared` stay as they are.
    inherited = [id(still_in_force(override)) for override in view.inherited.values()] if view.inherited else None
    return _shared_number, view.number, view.frozen and view.frozen.overrides is None, inherited
