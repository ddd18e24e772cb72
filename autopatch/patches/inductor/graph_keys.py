"""Graphs that are made under pins or a mode get cache keys of their own.

A step of `inductor-choice`, and of `inductor-pins`: a triton_op's configs are no part of torch's own key.
"""

from __future__ import annotations

from typing import Any

from autopatch import pins
from autopatch.core.edits import Edits, expect, expect_function


def apply(codecache: Any, edits: Edits) -> None:
    expect(codecache, "FxGraphHashDetails")
    stock = expect_function(codecache.FxGraphHashDetails, "__init__", "self")

    @edits.replacing(codecache.FxGraphHashDetails, "__init__")
    def describe_graph(self: Any, /, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if modes := pins.asked_for():
            from autopatch.pins import in_force

            self.autopatch = modes, in_force.digest(), sorted(describe_graph.patches)
        if "inductor-choice" in describe_graph.patches:
            from . import uncovered

            uncovered.warn_of_settings()
