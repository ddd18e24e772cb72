"""What one context has of its own, and what it has inherited.

All of that is one View in one ContextVar. Neither a View nor its dicts change once they are set, so a copied context
keeps its values, as on stock.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context, ContextVar
from itertools import count
from typing import Any, Literal, NamedTuple

# "default" is a shared value that was assigned back. "raised" is a limit that a thread or task has raised for all.
Kind = Literal["assigned", "patch", "torch", "raised", "default"]
NOTHING: Any = object()
next_number = count().__next__


class Block:
    """How long some overrides last in the threads that inherit them: a patch, a pool task, or a write by torch."""

    __slots__ = ("has_ended", "patch", "replaced")

    def __init__(self, patch: Callable[[], object] | None = None) -> None:
        self.has_ended = False
        self.patch = patch  # a weak reference. Once that patch is gone, nothing will end the block
        self.replaced: dict[Any, Override | None] = {}  # by setting: the context's own override before the block


class Before(NamedTuple):
    """What a context had when it began to assign a setting. Assigning `value` or `saved` again is a restore."""

    context: Callable[[], Context | None]  # a weak reference
    own: Override | None  # an override that came with the copy of another context
    value: Any  # what it read then. NOTHING if it assigned that same value, and so has nothing to restore
    saved: Any  # another thread's value that its code had read, or NOTHING
    limit: Any  # a limit must be higher than this to count as raised


class Override:
    __slots__ = ("before", "below", "block", "covered", "kind", "origin", "reaches_threads", "until", "value")

    def __init__(
        self, value: Any, kind: Kind, origin: Any, block: Block | None = None, below: Override | None = None
    ) -> None:
        self.value = value
        self.kind = kind
        self.origin = origin  # its text is str(origin)
        self.block = block
        self.below = below  # what other threads read once the block has ended
        self.before: Before | None = None  # for an assignment by the user's code
        self.covered = NOTHING  # for a write by torch: the value that torch will write back
        self.until = NOTHING  # if set, the override holds only while this is the shared one
        self.reaches_threads = True  # whether the threads that the context starts inherit it


Overrides = dict[Any, Override]  # by Setting


class Frozen:
    """A copy of the shared overrides for one compile. The compile's end empties it for every thread that has it."""

    __slots__ = ("overrides",)

    def __init__(self, overrides: Overrides) -> None:
        self.overrides: Overrides | None = overrides


class View:
    __slots__ = ("frozen", "inherited", "number", "own", "task")

    def __init__(self, own: Overrides, inherited: Overrides, frozen: Frozen | None, task: Block | None) -> None:
        self.number = next_number()
        self.own = own
        self.inherited = inherited  # from whoever started this thread or submitted this pool task
        self.frozen = frozen
        self.task = task  # set in a pool task or compile, which keeps inherited values after their block ends


EMPTY = View({}, {}, None, None)
current: ContextVar[View] = ContextVar("autopatch.settings", default=EMPTY)


def set_view(own: Overrides, inherited: Overrides, frozen: Frozen | None, task: Block | None) -> None:
    # EMPTY keeps a context on the fast paths once its last patch has ended.
    current.set(View(own, inherited, frozen, task) if own or inherited or frozen or task else EMPTY)


def replaced(overrides: Overrides, setting: Any, new: Override | None) -> Overrides:
    """Return a copy in which the setting has this override, or none."""
    changed = overrides.copy()
    if new is None:
        changed.pop(setting, None)
    else:
        changed[setting] = new
    return changed


def begin_block(block: Block, values: dict[Any, Any], origin: Any) -> None:
    view = current.get()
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
    view = current.get()
    own = view.own.copy()
    for setting, earlier in block.replaced.items():
        if earlier is None:
            own.pop(setting, None)
        else:
            own[setting] = earlier
    set_view(own, view.inherited, view.frozen, view.task)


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
