"""Turns autopatch on and off."""

from __future__ import annotations

import os
import re
import sys

from autopatch.core import log, options, ranks, recording, versions
from autopatch.core.locks import Lock
from autopatch.reports import gates

from . import import_watcher, registry, selection, variables
from .catalog import NAMES
from .registry import PatchStatus

_NOT_INSTALLED = "autopatch is not installed in this interpreter"

_lock = Lock()
_is_installed = False
_is_decided = False  # install() or uninstall() has run, so the hook has nothing left to do

exec_watched_module = import_watcher.exec_watched_module  # for the import that the hook has caught


def install_for_hook() -> None:
    if not _is_decided:
        install()


def install() -> None:
    _start()
    registry.advance()


@_lock.guard
def _start() -> None:
    global _is_installed, _is_decided
    if _is_installed:
        return
    chosen = options.current = variables.parse()
    if chosen.enabled:
        options.note_variables()
        log.reset(be_strict=chosen.strict, show_info=chosen.log == "info")
        _check_environment(chosen)
        registry.start(chosen)
        for message in registry.unhonoured():
            log.suspect(message)
        import_watcher.start()
        _is_installed = True
        if chosen.report:
            from autopatch.reports import writer

            writer.arrange(registry.statuses)
    _is_decided = True


@_lock.guard
def uninstall() -> None:
    global _is_installed, _is_decided
    _is_decided = True
    registry.stop()
    options.current = options.NOT_READ
    _is_installed = False


def is_enabled() -> bool:
    """Once the variables have been read, a change of them is meant for child processes."""
    return (variables.parse() if options.current is options.NOT_READ else options.current).enabled


def status() -> list[PatchStatus]:
    if _is_installed:
        return registry.statuses()
    chosen = variables.parse()
    will_install = not _is_decided and getattr(sys.modules.get("_autopatch_hook"), "armed", False)
    if not (chosen.enabled and will_install):
        reason = _NOT_INSTALLED if chosen.enabled else "AUTOPATCH=0"
        return [PatchStatus(name, "disabled", reason) for name in NAMES]
    left_out = selection.left_out(chosen)
    return [
        PatchStatus(name, "disabled", left_out[name])
        if name in left_out
        else PatchStatus(name, "waiting", "neither torch nor Triton is imported yet")
        for name in NAMES
    ]


def why_not_recording(*, kernels_too: bool) -> str:
    """Return why this process does not record its compiles, or an empty string if it does."""
    patches = status()
    if not is_enabled():
        return "AUTOPATCH=0 turns autopatch off"
    if patches[0].reason == _NOT_INSTALLED:
        return f"{_NOT_INSTALLED}. Call autopatch.install() first, or see what `autopatch doctor` says"
    state = {
        "patches": [patch._asdict() for patch in patches],
        "libraries": list(filter(versions.loaded, versions.TESTED)),
        "stopped_recording": recording.stopped_by,
    }
    return gates.why_not_recorded(state, kernels_too=kernels_too)


def _check_environment(chosen: options.Options) -> None:
    messages = variables.unknown_variables() + variables.unknown_patches(chosen)
    if any(re.search("ALLOC|TORCH.*CONF", name.upper()) for name in os.environ):  # also where one is misspelt
        from . import allocator_conf

        messages += allocator_conf.at_import()
    for message in messages:
        log.suspect(message)
    if chosen.rank_mode != "off" or chosen.rank is not None:
        ranks.check(chosen)
    if chosen.pins or chosen.record or "autopatch.pins.in_force" in sys.modules:
        from autopatch.pins import in_force

        in_force.load(chosen)
