"""Patch `untested-warning`: on a release that we have not tested, a second thread is told which patches are off.

Upstream: nothing. Patches that depend on upstream's control flow stand aside on such a release.
Patch: warn once, when a thread other than the main one first compiles a function or launches a Triton kernel. A program
with one thread needs none of those patches, and hears nothing.
Fallback: declines, with a warning, if it cannot see a compile or a launch.
Remove when: never; it is a feature.
"""

from __future__ import annotations

import sys
from typing import Any

from autopatch.core import events, log
from autopatch.core.edits import Edits
from autopatch.core.steps import Step
from autopatch.patches.dynamo import frames
from autopatch.settings.contexts import is_main_thread

_has_warned: list[bool] = []


def apply(convert_frame: Any, edits: Edits) -> None:
    frames.wrap_miss(edits, _warn_at_compile)
    edits.on_undo(_has_warned.clear)


def apply_to_triton(triton: Any, edits: Edits) -> None:
    @edits.replacing(triton.runtime, "KernelInterface.__getitem__")
    def launcher(self: Any, /, grid: Any) -> Any:
        if not _has_warned and not is_main_thread() and edits.is_on:
            _warn()
        return launcher.__wrapped__(self, grid)

    edits.on_undo(_has_warned.clear)


def _warn_at_compile(*args: Any, **kwargs: Any) -> Step:
    if not _has_warned and not is_main_thread():
        _warn()
    return (yield)


def _warn() -> None:
    native = sys.modules.get("torch._C")
    if getattr(native, "_current_graph_task_id", lambda: -1)() != -1:  # autograd's threads run for a one-thread program
        return
    log.suspect(
        f"a second thread compiles or launches kernels, but autopatch is not tested with "
        f"{' and '.join(sorted(events.untested))}, so these patches are off: {', '.join(events.declined)}. "
        "Keep your own locks, and upgrade autopatch or try AUTOPATCH_UNTESTED=apply.",
        topic=_warn,
    )
    _has_warned.append(True)
