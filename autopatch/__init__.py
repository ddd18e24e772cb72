"""Makes torch.compile and Triton safe to use from threads and ranks.

Installing the package is enough. These functions are for programs that want to ask or to steer;
each imports what it needs, so that `import autopatch` costs nothing and changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from autopatch.core.about import __version__ as __version__
from autopatch.core.errors import AutopatchError

if TYPE_CHECKING:
    from autopatch.core.event_types import Event
    from autopatch.lifecycle.registry import PatchStatus
    from autopatch.patches.config.explain import Explanation
    from autopatch.reports.process import Report

__all__ = ["AutopatchError", "explain", "install", "mark_ready", "pin", "report", "status", "uninstall", "watch"]


def install() -> None:
    """Apply the patches, as the start-up hook does. Safe to call twice, and after torch was imported and configured."""
    from autopatch.lifecycle import switch

    switch.install()


def uninstall() -> None:
    """Undo every patch. The calling thread keeps the settings that it sees. Call it while other threads are idle."""
    from autopatch.lifecycle import switch

    switch.uninstall()


def status() -> list[PatchStatus]:
    """Return each patch's `name`, `state` and `reason`."""
    from autopatch.lifecycle import switch

    return switch.status()


def pin(kernel: object, /, **config: object) -> None:
    """Make an autotuned Triton kernel use the first config of its grid that has these values, and time nothing.

    `kernel` is the kernel, or its name as "module.function", with shell-style wildcards if you like.
    """
    from autopatch.core import log, stack
    from autopatch.lifecycle import registry, switch
    from autopatch.patches.triton.autotune_choice import pinning

    if switch.is_enabled():
        caller = stack.caller()
        pinning.pin(kernel, config, f"autopatch.pin at {caller.f_code.co_filename}:{caller.f_lineno}")
        registry.advance()
        for message in registry.unhonoured():
            log.suspect(message)


def explain(setting: str) -> Explanation:
    """Return the `value`, `rule` and `origin` that this thread has for a setting such as "dynamo.recompile_limit"."""
    from autopatch.patches.config import explain

    return explain.explain(setting)


def report() -> Report:
    """Return this process's patches, changed settings, compiles, limit hits, tunings and pins, ready for JSON."""
    from autopatch.reports import process

    return process.build(status())


def mark_ready() -> None:
    """Say that warm-up is over. From here on each compile or tuning is a stall, also in processes forked later."""
    from autopatch.core import events
    from autopatch.lifecycle import switch

    if switch.is_enabled():
        events.mark_ready()
        events.on_event()


@contextmanager
def watch() -> Iterator[list[Event]]:
    """Collect the compiles and tunings that end during the block, on any thread, as the report's dicts."""
    from autopatch.core import events

    watched: list[Event] = []
    try:
        events.watchers[id(watched)] = watched
        yield watched
    finally:
        events.watchers.pop(id(watched), None)
