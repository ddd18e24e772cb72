"""Graphs that are made under pins or a mode get cache keys of their own.

A triton_op's configs, for one, are no part of torch's own key.
"""

from __future__ import annotations

from typing import Any

from autopatch import pins
from autopatch.core.edits import Args, Edits, Kwargs


def add_to_keys(codecache: Any, edits: Edits, field: str) -> None:
    """Each patch has a field of its own, since a graph that was made without one of them is another graph."""

    def describe_graph(wrapped: Any, details: Any, args: Args, kwargs: Kwargs) -> None:
        wrapped(*args, **kwargs)
        if modes := pins.asked_for():
            from autopatch.pins import in_force

            setattr(details, field, (modes, in_force.digest()))

    edits.wrap(codecache, "FxGraphHashDetails.__init__", describe_graph)
