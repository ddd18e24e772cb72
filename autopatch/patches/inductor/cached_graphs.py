"""For `inductor-choice`: a cached graph neither brings back an overruled choice nor takes a pin to another run.

Graphs that are made under pins or a mode have cache keys of their own, and carry the answers that went into them.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from autopatch.core import events
from autopatch.core.edits import Edits, expect, expect_function
from autopatch.pins import decide
from autopatch.pins.launch import ChoiceKey, Items

from . import graph_keys, uncovered
from .choices import here
from .kernel_names import label


def check_cached(codecache: Any, edits: Edits) -> None:
    graph_keys.apply(codecache, edits)
    expect(codecache, "GuardedCache")
    graph_class = sys.modules["torch._inductor.output_code"].CompiledFxGraph
    stock_init = expect_function(graph_class, "__init__", "self")
    stock_candidates = expect_function(codecache.GuardedCache, "iterate_over_candidates").__func__

    @edits.replacing(graph_class, "__init__")
    def carry_answers(self: Any, /, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        self._autopatch_answers = [(tuple(asked), config) for asked, config in dict.fromkeys(here.baked)]
        here.baked = ()
        uncovered.warn_of_settings()

    def candidates(cls: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        for candidate in stock_candidates(cls, *args, **kwargs):
            if all(_stands(ChoiceKey(*asked), config) for asked, config in _answers_in(candidate[0])):
                yield candidate

    edits.set(codecache.GuardedCache, "iterate_over_candidates", classmethod(candidates))


def _answers_in(entry: Any) -> list[tuple[Any, Items]]:
    """AOTAutograd's entries may hold their graphs, instead of looking them up."""
    held = [getattr(getattr(entry, part, None), "result", None) for part in ("compiled_fw", "compiled_bw")]
    return [answer for graph in (entry, *held) for answer in getattr(graph, "_autopatch_answers", ())]


def _stands(asked: ChoiceKey, config: Items) -> bool:
    """If nothing overrules it, the cached answer is this process's winner."""

    def fits(other: Items) -> bool:
        return dict(other).keys() == dict(config).keys()

    answer = decide.ask(asked, fits)
    stands = decide.tell(asked, config, fits) == config if answer is None else answer.config in (config, ())
    if stands:
        events.count(events.kernels, label(asked.name), **{answer.how if answer else "tuned": 1})
    return stands
