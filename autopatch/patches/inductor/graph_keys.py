"""Graphs that are made under pins or a mode get cache keys of their own.

A triton_op's configs, for one, are no part of torch's own key.
"""

from __future__ import annotations

import sys
from typing import Any

from autopatch import pins
from autopatch.core import log
from autopatch.core.edits import Edits
from autopatch.core.steps import Step
from autopatch.pins import in_force


def add_to_keys(codecache: Any, edits: Edits, field: str) -> None:
    """Each patch has a field of its own, since a graph that was made without one of them is another graph."""

    def describe_graph(details: Any, /, *args: Any, **kwargs: Any) -> Step:
        yield
        if pins.asked_for():
            setattr(details, field, _mark())

    edits.wrap(codecache, "FxGraphHashDetails.__init__", describe_graph)
    edits.share(cache_bundles, codecache)


def cache_bundles(codecache: Any, edits: Edits) -> None:
    edits.wrap(sys.modules["torch._inductor.output_code"], "CompiledFxGraph.__init__", _mark_graph)
    edits.wrap(sys.modules["torch.compiler._cache"], "CacheArtifactManager.populate_caches", _warn_if_it_will_miss)


def _mark() -> str:
    return f"autopatch: {pins.asked_for()} {in_force.digest()}"


def _mark_graph(graph: Any, /, *args: Any, **kwargs: Any) -> Step:
    yield
    graph._autopatch_mark = _mark()


def _warn_if_it_will_miss(artifacts: Any, *args: Any, **kwargs: Any) -> Step:
    """A pickled graph lies in an inductor artifact, or with `bundled_autograd_cache` in one of AOTAutograd's."""
    mark = _mark().encode()
    contents = (one.content for kind in artifacts.values() for one in kind)
    if pins.asked_for() and any(b"CompiledFxGraph" in content and mark not in content for content in contents):
        log.warn_once(
            f"this cache bundle was not saved under the same {' and '.join(pins.asked_for())}, so its graphs will be "
            "compiled again. Call save_cache_artifacts in a run that has the same pins and AUTOPATCH_ variables."
        )
    return (yield)
