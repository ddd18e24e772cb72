"""Patch `fx-lazy-code`: threads can make the first call of one graph together.

FX generates a graph's Python code at that call, and renames the graph's nodes while it does.
"""

from __future__ import annotations

from typing import Any

from ..core.edits import Edits, expect, expect_function
from ..core.work import TurnPerObject
from ..settings.threads import follow_helpers

_generating = TurnPerObject()


def apply(lazy_graph_module: Any, edits: Edits) -> None:
    expect(lazy_graph_module, "_LazyGraphModule")
    generate = expect_function(lazy_graph_module._LazyGraphModule, "_real_recompile", "self")
    follow_helpers(edits)

    @edits.replacing(lazy_graph_module._LazyGraphModule, "_real_recompile")
    def generate_alone(self: Any) -> Any:
        with _generating[self].take():
            return generate(self)
