"""Patch `fx-turns`: an FX trace does not disturb other threads.

Upstream: a trace patches `nn.Module.__call__` for the whole process, and traces that overlap leave it patched.
Patch: traces and compiles run one at a time (tracing_lock.py), and a trace's patches act only on the threads that take
part in it (traces.py). `tracing-flags` has a step in the same wrapper.
Fallback: declines if `Tracer.trace` or `_Patcher` has changed shape. After a deadline, they overlap as on stock.
Remove when: FX's patches are per thread.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from autopatch.core.edits import Edits, expect, expect_function
from autopatch.patches.config.threads import follow_helpers

from . import traces, tracing_lock

# `tracing-flags` adds its step here, so that this folder need not know of compat/.
inner_steps: dict[str, Callable[[Callable[[], Any]], Any]] = {}


def for_lock(symbolic_trace: Any, edits: Edits) -> None:
    traces.confine_patches(symbolic_trace, edits)
    wrap(symbolic_trace, edits)


def for_exports(proxy_tensor: Any, edits: Edits) -> None:
    """An export's pre-dispatch modes are one stack for the process. They are on it before and after `Tracer.trace`."""
    expect(proxy_tensor, "_MakefxTracer")
    stock = expect_function(proxy_tensor._MakefxTracer, "_trace_inner", "self")

    @edits.replacing(proxy_tensor._MakefxTracer, "_trace_inner")
    def trace_with_modes(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(stock, self, *args, **kwargs)
        return tracing_lock.run(tracing_lock.TRACE, call) if self.pre_dispatch else call()


def wrap(symbolic_trace: Any, edits: Edits) -> None:
    expect(symbolic_trace, "Tracer")
    stock = expect_function(symbolic_trace.Tracer, "trace", "self")
    follow_helpers(edits)

    @edits.replacing(symbolic_trace.Tracer, "trace")
    def trace(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # From the innermost step to the outermost.
        call = partial(traces.run, self, partial(stock, self, *args, **kwargs))
        if "tracing-flags" in trace.patches:
            call = partial(inner_steps["tracing-flags"], call)
        if "fx-turns" in trace.patches:
            call = partial(tracing_lock.run, tracing_lock.TRACE, call)
        return call()
