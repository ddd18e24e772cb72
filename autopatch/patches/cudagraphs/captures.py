"""Patch `capture-turns`: a CUDA graph capture and another thread's kernel tuning do not overlap.

Upstream: a timing synchronizes the device, which ends any capture on it with an error.
Patch: `torch.cuda.graph` takes the device's lock, as inductor's captures (cold_steps.py) and both tuners' timings do.
Fallback: declines if `torch.cuda.graph` has changed shape. After the deadline, the two overlap as on stock.
Remove when: timings synchronize only their own stream.
"""

from __future__ import annotations

import weakref
from typing import Any

from autopatch.core import devices
from autopatch.core.edits import Edits, expect, expect_function
from autopatch.core.locks import Hold
from autopatch.patches.config.threads import follow_helpers


def apply(graphs: Any, edits: Edits) -> None:
    """Upstream enters and leaves in two calls. If Ctrl-C lands between them, others wait out one deadline."""
    expect(graphs, "graph")
    stock_enter = expect_function(graphs.graph, "__enter__", "self")
    stock_exit = expect_function(graphs.graph, "__exit__", "self")
    holds: weakref.WeakKeyDictionary[Any, Hold] = weakref.WeakKeyDictionary()
    follow_helpers(edits)

    @edits.replacing(graphs.graph, "__enter__")
    def enter(self: Any) -> Any:
        device = getattr(getattr(self, "capture_stream", None), "device_index", 0)
        hold = holds[self] = Hold(devices.CAPTURE)
        try:
            hold.acquire(devices.device_lock(device))
            return stock_enter(self)
        except BaseException:
            hold.release()
            raise

    @edits.replacing(graphs.graph, "__exit__")
    def leave(self: Any, *exception: Any) -> Any:
        hold = holds.get(self) or Hold(devices.CAPTURE)  # it may have been entered before install()
        return hold.run(stock_exit, self, *exception)
