"""Turns autopatch on and off."""

from __future__ import annotations

import sys
from types import ModuleType

from . import options, problems, registry
from .catalog import PATCHES
from .diagnostics import allocator_conf
from .locks import ForkSafeLock
from .ranks import identity
from .registry import PatchStatus

_lock = ForkSafeLock()
_installed = False


def before_import() -> None:
    """Called by the hook just before torch's or Triton's own code runs."""
    if _hook_is_armed():
        install()


def after_import(module: ModuleType) -> None:
    """The import that triggered the hook was under way before wrapt could watch for it."""
    if _installed:
        import wrapt

        wrapt.notify_module_loaded(module)


def install() -> None:
    global _installed
    with _lock:
        if _installed:
            return
        options.current = chosen = options.parse()
        if chosen.enabled:
            problems.reset(be_strict=chosen.strict)
            _check_environment(chosen)
            registry.start(chosen.disable)
            _installed = True
            if chosen.report:
                from .diagnostics import exit_report

                exit_report.arrange()
        _disarm_hook()


def uninstall() -> None:
    global _installed
    with _lock:
        _disarm_hook()
        registry.stop()
        options.current = options.Options()
        _installed = False


def status() -> list[PatchStatus]:
    if _installed:
        return registry.statuses()
    chosen = options.parse()
    if not chosen.enabled or not _hook_is_armed():
        reason = "autopatch is not installed in this interpreter" if chosen.enabled else "AUTOPATCH=0"
        return [PatchStatus(patch.name, "disabled", reason) for patch in PATCHES]
    return [
        PatchStatus(patch.name, "disabled", "named in AUTOPATCH_DISABLE")
        if patch.name in chosen.disable
        else PatchStatus(patch.name, "waiting", "neither torch nor Triton is imported yet")
        for patch in PATCHES
    ]


def _check_environment(chosen: options.Options) -> None:
    for message in options.unknown_variables() + allocator_conf.at_import():
        problems.suspect(message)
    identity.check(chosen)
    if chosen.pins or chosen.record or "autopatch.pins.table" in sys.modules:
        from .pins import table

        table.load(chosen)


def _hook_is_armed() -> bool:
    return bool(getattr(sys.modules.get("_autopatch_hook"), "armed", False))


def _disarm_hook() -> None:
    # The finder stays on sys.meta_path: removing it could make another thread's import skip a finder.
    if hook := sys.modules.get("_autopatch_hook"):
        vars(hook)["armed"] = False
