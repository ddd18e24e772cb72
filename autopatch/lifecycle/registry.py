"""Applies each patch once its targets are imported, and knows what state it is in."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, NamedTuple

from autopatch.core import events, log, versions
from autopatch.core.edits import Edits
from autopatch.core.errors import Declined, NotNeeded, Untested
from autopatch.core.locks import Lock
from autopatch.core.options import Options

from .catalog import PATCHES, Patch, Step

State = Literal["applied", "not needed", "waiting", "disabled", "declined", "bypassed"]

_lock = Lock()  # steps import no part of torch or Triton, so this lock cannot deadlock with an import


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

    @_lock.guard
    def take(self, step: Step, apply: Callable[[Any, Edits], None]) -> None:
        if step not in self.awaited:  # another thread was first
            return
        try:
            apply(sys.modules[step.modules[0]], self.edits)
        except NotNeeded as why:
            if self.state == "waiting":
                self.state = "not needed"
                self.reason = str(why)
        else:
            self.state = "applied"
            self.reason = self.patch.purpose
        self.awaited.remove(step)

    @_lock.guard
    def decline(self, step: Step, reason: str) -> bool:
        is_first = step in self.awaited
        if is_first:
            self.stop("declined", reason)
        return is_first

    def stop(self, state: State, reason: str) -> None:
        """End the patch whole, and with it those that build on it."""
        for other in _progress.values():
            if other.patch.requires == self.patch.name and other.state != "disabled":
                other.stop(state, f"needs {self.patch.name}, which is {state}")
        self.edits.undo()
        self.awaited = []
        self.state = state
        self.reason = reason
        if state == "declined":
            events.declined[self.patch.name] = reason

    @_lock.guard
    def status(self) -> PatchStatus:
        if self.edits.bypassed:
            return PatchStatus(self.patch.name, "bypassed", self.edits.bypassed)
        reason = f"{self.awaited[0].modules[0]} is not imported yet" if self.state == "waiting" else self.reason
        return PatchStatus(self.patch.name, self.state, reason)


_progress: dict[str, _Progress] = {}
_have_run: dict[str, ModuleType] = {}  # Python marks these as finished only after our loader has returned


@_lock.guard
def start(chosen: Options) -> None:
    _progress.update((patch.name, _Progress(patch)) for patch in PATCHES)
    for patch in PATCHES:
        if reason := patch.why_disabled(chosen):
            _progress[patch.name].stop("disabled", reason)


@_lock.guard
def stop() -> None:
    for progress in reversed(_progress.values()):
        progress.awaited = []
        progress.edits.undo()
    _progress.clear()
    events.declined.clear()


def statuses() -> list[PatchStatus]:
    advance()  # an import that was under way at install() has not told us of its end
    return [progress.status() for progress in list(_progress.values())]


def advance(has_run: ModuleType | None = None) -> None:
    """Take each step whose modules have all run to their end."""
    if has_run is not None:
        _have_run[has_run.__name__] = has_run
    for progress in list(_progress.values()):
        for step in list(progress.awaited):
            library = step.modules[0].partition(".")[0]
            if versions.is_too_old("torch"):
                _attempt(progress, step, "torch")
            elif all(map(_has_run, (library, *step.modules))):
                _attempt(progress, step, library)


def _has_run(name: str) -> bool:
    if (module := sys.modules.get(name)) is None:
        return False
    return _have_run.get(name) is module or not getattr(getattr(module, "__spec__", None), "_initializing", False)


def _attempt(progress: _Progress, step: Step, library: str) -> None:
    try:
        if versions.is_too_old(library):
            versions.TESTED[library].or_untested()
        apply = _load(progress.patch, step, library)  # outside the lock, as an import may wait
        progress.take(step, apply)
    except Exception as error:  # anything that escapes would leave torch unimportable
        reason = str(error) if isinstance(error, Declined) else f"{type(error).__name__}: {error}"
        if not progress.decline(step, reason):
            return
        if isinstance(error, Untested):
            for message in unhonoured():
                log.suspect_later(message)
        else:
            name = progress.patch.name
            log.suspect_later(f"patch {name} declined: {reason}. To accept that, set AUTOPATCH_DISABLE={name}")


def reconsider() -> None:
    """After the program has added pins: take the steps of the patches that were not needed without them."""
    for progress in list(_progress.values()):
        if progress.state == "not needed" and progress.patch.honours and not progress.patch.why_not_needed():
            progress.awaited = list(progress.patch.steps)
            progress.state = "waiting"
    advance()


def unhonoured() -> list[str]:
    """A message for each pin or mode that the user has asked for, and whose patch stands aside."""
    return [
        f"patch {name} stands aside ({progress.reason}), so it cannot honour {mode.text}"
        for name, progress in list(_progress.items())
        if progress.state == "declined" and (mode := progress.patch.honours) and mode.is_on()
    ]


def changes() -> dict[str, Edits]:
    """What each patch has changed so far."""
    return {name: progress.edits for name, progress in _progress.items()}


def _load(patch: Patch, step: Step, library: str) -> Callable[[Any, Edits], None]:
    if reason := patch.why_not_needed():

        def not_needed(module: Any, edits: Edits) -> None:
            raise NotNeeded(reason)

        return not_needed
    if patch.tested_only:
        versions.TESTED[library].or_untested()
    own = f".{patch.folder}.{patch.name.replace('-', '_')}."
    module, _, function = (step.function if step.function.startswith(".") else own + step.function).rpartition(".")
    return getattr(import_module(module, "autopatch.patches"), function)  # type: ignore[no-any-return]
