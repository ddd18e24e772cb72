"""Turns autopatch on and off."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from autopatch.core import log, options, ranks
from autopatch.core.locks import Lock

from . import allocator_conf, registry
from .catalog import NAMES, PATCHES
from .registry import PatchStatus

_lock = Lock()
_installed = False

after_import = registry.advance  # the hook calls it, once a watched module has run


def install() -> None:
    global _installed
    with _lock:
        if _installed:
            return
        options.current = chosen = options.parse(NAMES)
        if chosen.enabled:
            log.reset(be_strict=chosen.strict)
            _check_environment(chosen)
            registry.start(chosen)
            _watch_imports()
            _installed = True
            if chosen.report:
                from autopatch.reports import writer

                writer.arrange()
        _disarm_hook()
    registry.advance()


def uninstall() -> None:
    global _installed
    with _lock:
        _disarm_hook()
        registry.stop()
        options.current = options.Options()
        _installed = False


def is_enabled() -> bool:
    return options.parse(NAMES).enabled


def status() -> list[PatchStatus]:
    if _installed:
        return registry.statuses()
    chosen = options.parse(NAMES)
    if not chosen.enabled or not getattr(sys.modules.get("_autopatch_hook"), "armed", False):
        reason = "autopatch is not installed in this interpreter" if chosen.enabled else "AUTOPATCH=0"
        return [PatchStatus(name, "disabled", reason) for name in NAMES]
    return [
        PatchStatus(patch.name, "disabled", reason)
        if (reason := patch.why_disabled(chosen))
        else PatchStatus(patch.name, "waiting", "neither torch nor Triton is imported yet")
        for patch in PATCHES
    ]


def _check_environment(chosen: options.Options) -> None:
    for message in options.unknown_variables() + allocator_conf.at_import():
        log.suspect(message)
    ranks.check(chosen)
    if chosen.pins or chosen.record or "autopatch.pins.in_force" in sys.modules:
        from autopatch.pins import in_force

        in_force.load(chosen)


def _watch_imports() -> None:
    hook: Any = sys.modules.get("_autopatch_hook") or import_module("sitecustomize_hook._autopatch_hook")
    hook.watched.update(name for patch in PATCHES for step in patch.steps for name in step.modules)
    hook.armed = False
    if sys.meta_path[0] is not hook.finder:  # in front, we see a module after other libraries' hooks have changed it
        sys.meta_path.insert(0, hook.finder)


def _disarm_hook() -> None:
    # The finder stays on sys.meta_path: removing it could make another thread's import skip a finder.
    if hook := sys.modules.get("_autopatch_hook"):
        vars(hook)["armed"] = False
