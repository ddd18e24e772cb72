"""Applies each patch when its target is imported, and knows what state it is in."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Literal, NamedTuple

from . import problems
from .catalog import PATCHES, Patch
from .edits import Declined, Edits, NotNeeded, Untested
from .locks import ForkSafeLock

State = Literal["applied", "not needed", "waiting", "disabled", "declined"]


class PatchStatus(NamedTuple):
    name: str
    state: State
    reason: str


class _Progress:
    def __init__(self, patch: Patch) -> None:
        self.patch = patch
        self.edits = Edits()
        self.awaited = list(patch.steps)
        self.state: State = "waiting"
        self.reason = ""

    def stop(self, state: State, reason: str) -> None:
        """End the patch whole, and with it those that build on it."""
        for other in _progress.values():
            if other.patch.requires == self.patch.name and other.state != "disabled":
                other.stop(state, f"needs {self.patch.name}, which is {state}")
        self.edits.undo()
        self.awaited, self.state, self.reason = [], state, reason

    def status(self) -> PatchStatus:
        reason = f"{self.awaited[0]} is not imported yet" if self.state == "waiting" else self.reason
        return PatchStatus(self.patch.name, self.state, reason)


_progress: dict[str, _Progress] = {}
_lock = ForkSafeLock()


def start(disabled: tuple[str, ...]) -> None:
    import wrapt

    with _lock:
        _progress.update((patch.name, _Progress(patch)) for patch in PATCHES)
        for name in disabled:
            _progress[name].stop("disabled", "named in AUTOPATCH_DISABLE")
    for progress in list(_progress.values()):
        for target in list(progress.awaited):
            wrapt.register_post_import_hook(functools.partial(_on_import, progress, target), target)


def stop() -> None:
    with _lock:
        for progress in reversed(_progress.values()):
            progress.awaited = []
            progress.edits.undo()
        _progress.clear()


def statuses() -> list[PatchStatus]:
    """Empty unless started."""
    with _lock:
        return [progress.status() for progress in _progress.values()]


def _on_import(progress: _Progress, target: str, module: ModuleType) -> None:
    if target not in progress.awaited:
        return
    patch = progress.patch
    try:
        # Outside the lock: an import can wait for another thread's import, which can wait for the lock.
        step = getattr(import_module(f"autopatch.{patch.module}"), patch.steps[target])
        with _lock:
            if target in progress.awaited:
                _take_step(progress, target, step, sys.modules.get(target, module))
    except Exception as error:  # anything that escapes would leave torch unimportable
        reason = str(error) if isinstance(error, Declined) else f"{type(error).__name__}: {error}"
        with _lock:
            progress.stop("declined", reason)
        if not isinstance(error, Untested):
            problems.suspect_later(
                f"patch {patch.name} declined: {reason}. To accept that, set AUTOPATCH_DISABLE={patch.name}"
            )


def _take_step(progress: _Progress, target: str, step: Callable[[ModuleType, Edits], None], module: ModuleType) -> None:
    try:
        step(module, progress.edits)
    except NotNeeded as why:
        if progress.state == "waiting":
            progress.state, progress.reason = "not needed", str(why)
    else:
        progress.state, progress.reason = "applied", progress.patch.purpose
    progress.awaited.remove(target)
