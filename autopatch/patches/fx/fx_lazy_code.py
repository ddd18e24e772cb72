"""Patch `fx-lazy-code`: threads can make the first call of one graph together.

Upstream: FX generates a graph's Python code at that call, and renames the graph's nodes while it does.
Patch: one thread at a time generates a graph's code.
Fallback: stands aside on an untested release, and declines if `_real_recompile` is missing.
Remove when: FX locks it.
"""

from __future__ import annotations

from typing import Any

from autopatch.core import locks
from autopatch.core.edits import Edits
from autopatch.core.helpers import follow_helpers
from autopatch.core.locks import Activity, locked, single_flight
from autopatch.core.steps import Step

_GENERATING = Activity(
    "first call of an FX graph", lambda holder: locks.SHORT_WAIT, "Both generate its code, as on stock."
)


def apply(lazy_graph_module: Any, edits: Edits) -> None:
    follow_helpers(edits)
    edits.wrap(lazy_graph_module, "_LazyGraphModule._real_recompile", _generate_alone)


def _generate_alone(graph: Any, /, *args: Any, **kwargs: Any) -> Step:
    return locked(single_flight(id(graph)), _GENERATING)
