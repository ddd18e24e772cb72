"""A cached graph neither brings back an overruled choice nor takes a pin to another run.

Graphs that are made under pins or a mode have cache keys of their own, and carry the answers that went into them.
"""

from __future__ import annotations

import sys
from typing import Any

from autopatch.core import events
from autopatch.core.edits import Edits
from autopatch.core.steps import Step
from autopatch.patches.inductor import graph_keys
from autopatch.patches.inductor.kernel_names import label
from autopatch.pins import decide
from autopatch.pins.launch import ChoiceKey, Items

from . import uncovered
from .choices import here


def apply(codecache: Any, edits: Edits) -> None:
    graph_keys.add_to_keys(codecache, edits, "autopatch_choices")
    edits.wrap(codecache, "FxGraphHashDetails.__init__", _warn_of_settings)
    edits.wrap(codecache, "GuardedCache.iterate_over_candidates", _candidates_that_stand, stays_outermost=True)
    edits.wrap(sys.modules["torch._inductor.output_code"], "CompiledFxGraph.__init__", _carry_answers)


def _warn_of_settings(*args: Any, **kwargs: Any) -> Step:
    yield
    uncovered.warn_of_settings()


def _carry_answers(graph: Any, /, *args: Any, **kwargs: Any) -> Step:
    yield
    graph._autopatch_answers = [(tuple(asked), config) for asked, config in dict.fromkeys(here.answers)]
    here.answers = ()
    uncovered.warn_of_settings()


def _candidates_that_stand(*args: Any, **kwargs: Any) -> Step:
    def stands(candidate: Any) -> bool:
        return all(_stands(ChoiceKey(*asked), config) for asked, config in _answers_in(candidate[0]))

    return filter(stands, (yield))


def _answers_in(entry: Any) -> list[tuple[Any, Items]]:
    """AOTAutograd's entries may hold their graphs, instead of looking them up."""
    held = [getattr(getattr(entry, part, None), "result", None) for part in ("compiled_fw", "compiled_bw")]
    return [answer for graph in (entry, *held) for answer in getattr(graph, "_autopatch_answers", ())]


def _stands(asked: ChoiceKey, config: Items) -> bool:
    """Whether a cached graph's choice still holds. If no pin or peer overrules it, it counts as our winner."""

    def fits(other: Items) -> bool:
        return dict(other).keys() == dict(config).keys()

    answer = decide.ask(asked, fits)
    stands = decide.tell(asked, config, fits) == config if answer is None else answer.config in (config, ())
    if stands:
        events.count(events.kernels, label(asked.name), **{answer.how if answer else "tuned": 1})
    return stands
