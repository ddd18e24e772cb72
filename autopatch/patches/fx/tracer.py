"""`Tracer.trace`, where `fx-turns` and `tracing-flags` each have a step."""

from __future__ import annotations

from functools import partial
from typing import Any

from autopatch.core.edits import Edits, expect, expect_function
from autopatch.patches.compat import tracing_flags
from autopatch.patches.config.threads import follow_helpers

from . import traces, tracing_lock


def for_flags(symbolic_trace: Any, edits: Edits) -> None:
    tracing_flags.apply_to_fx(symbolic_trace, edits)
    _wrap(symbolic_trace, edits)


def for_lock(symbolic_trace: Any, edits: Edits) -> None:
    traces.confine_patches(symbolic_trace, edits)
    _wrap(symbolic_trace, edits)


def _wrap(symbolic_trace: Any, edits: Edits) -> None:
    expect(symbolic_trace, "Tracer")
    stock = expect_function(symbolic_trace.Tracer, "trace", "self")
    follow_helpers(edits)

    @edits.replacing(symbolic_trace.Tracer, "trace")
    def trace(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # From the innermost step to the outermost.
        call = partial(traces.run, self, partial(stock, self, *args, **kwargs))
        if "tracing-flags" in trace.patches:
            call = partial(tracing_flags.run_with_flag, "_is_fx_tracing_flag", call)
        if "fx-turns" in trace.patches:
            call = partial(tracing_lock.run, tracing_lock.TRACE, call)
        return call()
