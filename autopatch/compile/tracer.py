"""`Tracer.trace`, where `fx-turns` and `tracing-flags` each have a step."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from ..core.edits import Edits, expect, expect_function
from ..settings.threads import follow_helpers
from . import flags, fx_turns, traces


def for_flags(symbolic_trace: Any, edits: Edits) -> None:
    flags.apply_to_fx(symbolic_trace, edits)
    _wrap(symbolic_trace, edits)


def for_turns(symbolic_trace: Any, edits: Edits) -> None:
    fx_turns.confine_patches(symbolic_trace, edits)
    _wrap(symbolic_trace, edits)


def _wrap(symbolic_trace: Any, edits: Edits) -> None:
    expect(symbolic_trace, "Tracer")
    stock = expect_function(symbolic_trace.Tracer, "trace", "self")
    follow_helpers(edits)

    @edits.replacing(symbolic_trace.Tracer, "trace")
    def trace(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as steps:
            if "fx-turns" in trace.patches:
                steps.enter_context(fx_turns.turn("trace"))
            if "tracing-flags" in trace.patches:
                steps.enter_context(flags.raised("_is_fx_tracing_flag"))
            with traces.tracing(self):
                return stock(self, *args, **kwargs)
