"""The FX traces that are under way, and which threads take part in each.

Threads started and pool tasks submitted inside a trace are known as its helpers. A thread that gets work in another
way, as through a queue, joins when it is seen with the trace's modules or dispatch mode.
"""

from __future__ import annotations

import sys
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.helpers import follow_helpers
from autopatch.core.scopes import Scope, Scopes, here, still_open
from autopatch.core.steps import Step

under_way: set[Trace] = set()


class Trace(Scope):
    def __init__(self, tracer: Any) -> None:
        super().__init__({Trace: self, self: True})
        self.tracer = tracer
        self.enclosing: Scopes = here.scopes

    def join(self) -> None:
        """Make this thread a helper of the trace, until the trace ends."""
        here.scopes = (*still_open(here.scopes), self, *self.enclosing)


def follow_traces(edits: Edits) -> None:
    follow_helpers(edits)
    edits.share(traces, sys.modules["torch.fx._symbolic_trace"])


def traces(symbolic_trace: Any, edits: Edits) -> None:
    edits.wrap(symbolic_trace, "Tracer.trace", _note_trace)


def _note_trace(tracer: Any, /, *args: Any, **kwargs: Any) -> Step:
    trace = Trace(tracer)
    try:
        under_way.add(trace)
        return (yield from trace.around())
    finally:
        trace.tracer = None
        under_way.discard(trace)


def join_by_dispatch_mode() -> None:
    """Autograd's threads get make_fx's mode from the thread that started the backward pass."""
    if not under_way:
        return
    native = sys.modules["torch"]._C
    tracer = getattr(native._get_dispatch_mode(native._TorchDispatchModeKey.PROXY), "tracer", None)
    for trace in list(under_way):
        if tracer is not None and trace.tracer is tracer and trace not in here.scopes:
            trace.join()
