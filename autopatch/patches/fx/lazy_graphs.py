"""Patch `fx-lazy-code`: threads can make the first call of one graph together.

Upstream: FX generates a graph's Python code at that call, and renames the graph's nodes while it does.
Patch: one thread at a time generates a graph's code.
Fallback: declines if `_real_recompile` is missing.
Remove when: FX locks it.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from autopatch.core import locks
from autopatch.core.edits import Edits, expect, expect_function
from autopatch.core.locks import Activity, run_locked, single_flight
from autopatch.patches.config.threads import follow_helpers

_GENERATING = Activity(
    "first call of an FX graph", lambda holder: locks.SHORT_WAIT, "Both generate its code, as on stock."
)


def apply(lazy_graph_module: Any, edits: Edits) -> None:
    expect(lazy_graph_module, "_LazyGraphModule")
    generate = expect_function(lazy_graph_module._LazyGraphModule, "_real_recompile", "self")
    follow_helpers(edits)

    @edits.replacing(lazy_graph_module._LazyGraphModule, "_real_recompile")
    def generate_alone(self: Any) -> Any:
        return run_locked(single_flight(id(self)), _GENERATING, partial(generate, self))
