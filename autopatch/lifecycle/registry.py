"""Applies each patch once its targets are imported, and knows what state it is in."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from autopatch.core import events, log, options, versions
from autopatch.core.edits import Edits
from autopatch.core.errors import Declined, NotNeeded, Unsuitable
from autopatch.core.locks import Lock

from . import selection
from .catalog import PATCHES, Mode, Patch, Stage
from .modules import has_run

State = Literal["applied", "not needed", "waiting", "disabled", "declined", "bypassed"]

_lock = Lock()  # a stage imports no part of torch or Triton, so this lock cannot deadlock with an import


class PatchStatus(NamedTuple):
    name: str
    state: State
    reason: str


class _Progress:
    def __init__(self, patch: Patch) -> None:
        self.patch = patch
        self.edits = Edits()
        self.awaited = list(patch.stages)
        self.state: State = "waiting"
        self.reason = ""

    @_lock.guard
    def apply(self, stage: Stage, function: Callable[[Any, Edits], None]) -> None:
        if stage not in self.awaited:  # another thread was first
            return
        try:
            function(sys.modules[stage.modules[0]], self.edits)
        except NotNeeded as why:
            self.note_not_needed(str(why))
        else:
            self.state = "applied"
            self.reason = self.patch.purpose
        self.awaited.remove(stage)

    def note_not_needed(self, reason: str) -> None:
        if self.state == "waiting":
            self.state = "not needed"
            self.reason = reason

    @_lock.guard
    def decline(self, reason: str) -> bool:
        """End the patch whole, and with it those that build on it. Return False if it had ended already."""
        if self.state in ("disabled", "declined"):
            return False
        for other in _progress.values():
            if other.patch.requires == self.patch.name:
                other.decline(f"needs {self.patch.name}, which is declined")
        self.stop("declined", reason)
        events.declined[self.patch.name] = reason
        return True

    def stop(self, state: State, reason: str) -> None:
        self.awaited = []
        self.edits.undo()
        self.state = state
        self.reason = reason

    @_lock.guard
    def status(self) -> PatchStatus:
        if self.edits.bypassed:
            return PatchStatus(self.patch.name, "bypassed", self.edits.bypassed)
        reason = f"{self.awaited[0].modules[0]} is not imported yet" if self.state == "waiting" else self.reason
        return PatchStatus(self.patch.name, self.state, reason)


_progress: dict[str, _Progress] = {}


@_lock.guard
def start(chosen: options.Options) -> None:
    _progress.update((patch.name, _Progress(patch)) for patch in PATCHES)
    events.disabled.update(selection.left_out(chosen))
    for name, reason in events.disabled.items():
        _progress[name].stop("disabled", reason)


@_lock.guard
def stop() -> None:
    for progress in reversed(_progress.values()):
        progress.stop("disabled", "autopatch is uninstalled")
    for notes in (_progress, events.disabled, events.declined, events.untested):
        notes.clear()


def statuses() -> list[PatchStatus]:
    advance()  # an import that was under way at install() has not told us of its end
    return [progress.status() for progress in list(_progress.values())]


def advance() -> None:
    """Apply each stage that is needed by now, and whose modules have all run to their end."""
    for progress in list(_progress.values()):
        for stage in list(progress.awaited):
            if versions.is_too_old("torch"):
                _stand_aside(progress, "torch")
            elif has_run(stage.library):
                _consider(progress, stage)


def _consider(progress: _Progress, stage: Stage) -> None:
    patch = progress.patch
    is_due = all(map(has_run, stage.modules))
    if versions.is_too_old(stage.library):
        _stand_aside(progress, stage.library)
    elif reason := patch.why_not_needed():
        if is_due:
            progress.note_not_needed(reason)
        if is_due and not isinstance(patch.needed, Mode):
            progress.awaited = []
    elif patch.tested_only and not versions.is_trusted(stage.library):
        _stand_aside(progress, stage.library)
    elif is_due:
        _apply(progress, stage)


def _stand_aside(progress: _Progress, library: str) -> None:
    """That is no cause for a warning yet. `untested-warning` gives one when a second thread comes."""
    release = f"{library} {versions.loaded(library)}"
    if progress.decline(f"not tested with {release}"):
        events.untested.add(release)
        for message in unhonoured():
            log.suspect_later(message)


def _apply(progress: _Progress, stage: Stage) -> None:
    patch = progress.patch
    try:
        # We import outside our lock, as an import may wait.
        module = import_module(f"autopatch.patches.{patch.folder}.{patch.name.replace('-', '_')}")
        progress.apply(stage, attrgetter(stage.function)(module))
    except Exception as error:  # anything that escapes would leave torch unimportable
        reason = str(error) if isinstance(error, Declined) else f"{type(error).__name__}: {error}"
        if progress.decline(reason) and not isinstance(error, Unsuitable):
            advice = f"To accept that, set AUTOPATCH_DISABLE={patch.name}"
            log.suspect_later(f"patch {patch.name} declined: {reason}. {advice}")


def unhonoured() -> list[str]:
    """Return a message for each pin or mode that the user has asked for, and whose patch is off but not by name."""
    return [
        f"patch {name} stands aside ({progress.reason}), so it cannot honour {mode.text}"
        for name, progress in list(_progress.items())
        if progress.state == "declined" or progress.reason == selection.NOT_IN_ONLY
        if (mode := progress.patch.honours) and mode.is_on()
    ]


def changes() -> dict[str, Edits]:
    """Return what each patch has changed so far."""
    return {name: progress.edits for name, progress in _progress.items()}
