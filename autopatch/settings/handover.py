"""What a new thread, a pool task and a compile each take from the context in which they begin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autopatch.core.steps import Step

from .store import shared_as_seen
from .views import Block, Frozen, Override, Overrides, View, current, set_view, still_in_force


def for_thread(view: View) -> View:
    """Make a new thread's view. It has each override of its starter, until that override's block ends."""
    inherited = view.inherited
    # A pool task keeps its submitter's patched values after that `patch` block ends.
    # A thread that the task starts keeps them until the task ends.
    if view.task is not None:
        inherited = {setting: _until_task_ends(override, view.task) for setting, override in inherited.items()}
    every = inherited | view.own
    return View({}, {setting: one for setting, one in every.items() if one.reaches_threads}, view.frozen, None)


def _until_task_ends(override: Override, task: Block) -> Override:
    if override.block is None:
        return override
    return Override(override.value, override.kind, override.origin, task, below=still_in_force(override))


def for_task(view: View) -> Overrides:
    """Return the overrides that a pool task inherits: those that its submitter has right now."""
    return _inherited_now(view) | view.own if view.inherited else view.own


def _inherited_now(view: View) -> Overrides:
    if view.task is not None:
        return view.inherited
    in_force = {setting: still_in_force(override) for setting, override in view.inherited.items()}
    return {setting: override for setting, override in in_force.items() if override is not None}


def run_task(
    inherited: Overrides, frozen: Frozen | None, task: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run a pool task with its submitter's overrides. What the task assigns stays with the worker afterwards."""
    worker = current.get()
    view = View(worker.own, inherited, frozen, Block())
    try:
        current.set(view)
        return task(*args, **kwargs)
    finally:
        view.task.has_ended = True  # type: ignore[union-attr]
        if current.get() is view:
            current.set(worker)
        else:
            set_view(current.get().own, worker.inherited, worker.frozen, worker.task)
        del task, args, kwargs  # or a stored exception's traceback would keep them alive


def with_fixed_values(*args: Any, **kwargs: Any) -> Step:
    """A step that runs a compile with one fixed set of values."""
    before = current.get()
    frozen = Frozen(shared_as_seen(before).copy())
    task = Block()
    try:
        current.set(View(before.own, _inherited_now(before), frozen, task))
        return (yield)
    finally:
        frozen.overrides = None
        task.has_ended = True
        after = before
        try:
            after = current.get()
        finally:
            current.set(before)  # first of all, in case of Ctrl-C
        if after.own is not before.own:
            _keep_users_changes(before, after)


def _keep_users_changes(before: View, after: View) -> None:
    """Keep what the user's code assigned during the compile, and drop what torch wrote."""
    own = after.own.copy()
    for setting, override in after.own.items():
        earlier = before.own.get(setting)
        if override.kind != "torch" or override is earlier or override.block is None:
            continue
        if earlier is None or earlier.block is not override.block:
            override.block.has_ended = True
            earlier = override.block.replaced[setting]
        if earlier is None:
            del own[setting]
        else:
            own[setting] = earlier
    set_view(own, before.inherited, before.frozen, before.task)
