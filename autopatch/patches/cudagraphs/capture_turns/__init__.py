"""Patch `capture-turns`: another thread's kernel tuning or device-wide synchronize does not end a graph capture.

Upstream: synchronizing a device ends any capture on it with an error, and each timing synchronizes.
Patch: a capture takes the device's lock, as both tuners' timings do. A synchronize waits only if there is a capture.
Fallback: stands aside on an untested release. After the deadline, the two overlap as on stock.
Remove when: a synchronize leaves out the streams that are being captured.
"""

from __future__ import annotations

from typing import Any

from autopatch.core.edits import Edits, later
from autopatch.core.helpers import follow_helpers

_WRAPPERS = "cudagraphs.capture_turns.wrappers"


def apply(torch: Any, edits: Edits) -> None:
    follow_helpers(edits)
    for capture in filter(None, (torch.cuda.graph, getattr(torch.accelerator, "Graph", None))):
        edits.wrap(capture, "__enter__", later(_WRAPPERS, "enter"))
        edits.wrap(capture, "__exit__", later(_WRAPPERS, "leave"))
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        if hasattr(torch._C, name):
            edits.wrap(torch._C, name, later(_WRAPPERS, "synchronize"))


def apply_to_inductor(heuristics: Any, edits: Edits) -> None:
    edits.wrap(heuristics, "CachingAutotuner.bench", later(_WRAPPERS, "time_apart"))
