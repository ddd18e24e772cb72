"""Makes torch.compile and Triton safe to use from threads and ranks.

Installing the package is enough. These functions are for programs that want to ask or to steer;
each imports what it needs, so that `import autopatch` costs nothing and changes nothing.
PYTEST_DONT_REWRITE: pytest would warn if torch had imported us before it loads our plugin.
"""

from __future__ import annotations

import time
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

__all__ = [
    "AutopatchError",
    "budget",
    "explain",
    "install",
    "mark_ready",
    "pin",
    "report",
    "status",
    "uninstall",
    "watch",
]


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
        _warn_unless_recording("mark_ready()")
        events.mark_ready()
        events.on_event()


@contextmanager
def watch() -> Iterator[list[Event]]:
    """Collect the compiles, tunings and uncompiled calls of the block, on any thread, as the report's dicts."""
    from autopatch.core import events
    from autopatch.lifecycle import switch

    if switch.is_enabled():
        _warn_unless_recording("watch()")
    with events.watching() as watched:
        yield watched


@contextmanager
def budget(*, compiles: int | None = None, graph_breaks: int | None = None) -> Iterator[None]:
    """Raise AssertionError if the block, on any thread, goes over a limit or makes a call that runs uncompiled.

    Compiles include tunings and Triton's kernels. Graph breaks are counted by their place. None means no limit.
    """
    __tracebackhide__ = True
    from autopatch.core import events
    from autopatch.lifecycle import switch
    from autopatch.reports import budgets

    def require_recording() -> None:
        if reason := switch.why_not_recording(kernels_too=True) or budgets.why_nothing_compiles():
            raise AutopatchError(f"a budget cannot be checked, because {reason}")

    budgets.check_limits(compiles=compiles, graph_breaks=graph_breaks)
    require_recording()
    began = time.time()
    with events.watching() as watched:
        yield
    require_recording()
    if message := budgets.excess(watched, began, compiles, graph_breaks):
        raise AssertionError(f"over the compile budget\n{message}")


def _warn_unless_recording(function: str) -> None:
    from autopatch.core import log
    from autopatch.lifecycle import switch

    if reason := switch.why_not_recording(kernels_too=False):
        log.warn_once(f"{function} sees no compiles, because {reason}")
