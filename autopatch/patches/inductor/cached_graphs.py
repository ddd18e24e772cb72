"""Patch `inductor-choice`: a cached graph neither brings back an overruled choice nor takes a pin to another run.

Graphs that are made under pins or a mode have cache keys of their own, and carry the answers that went into them.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from autopatch.core import events, log
from autopatch.core.edits import Edits, NotNeeded, expect, expect_function
from autopatch.core.scopes import scope_value
from autopatch.core.stack import outside_caller
from autopatch.pins import decide, in_force
from autopatch.pins.launch import Items, Question

from .choices import PATCH, TIMING, here, label, require_a_mode

# Settings with which torch chooses by timing where we do not reach: (module, path, value).
_UNCOVERED = (
    ("torch", "backends.cudnn.benchmark", True),
    ("torch._inductor.config", "benchmark_combo_kernel", True),
    ("torch._inductor.config", "pipeline_max_autotune_gemm", True),
    ("torch._functorch.config", "activation_memory_budget_runtime_estimator", "profile"),
)
_HARMLESS = (".pad_mm", ".multi_kernel", ".wrapper_benchmark")  # we decide for the first two; the last only prints


def separate_keys(codecache: Any, edits: Edits) -> None:
    """Also a step of `inductor-pins`: a triton_op's configs are no part of torch's own key."""
    expect(codecache, "FxGraphHashDetails")
    stock = expect_function(codecache.FxGraphHashDetails, "__init__", "self")

    @edits.replacing(codecache.FxGraphHashDetails, "__init__")
    def describe_graph(self: Any, /, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if modes := decide.asked_for():
            self.autopatch = modes, in_force.digest(), sorted(describe_graph.patches)
        if PATCH in describe_graph.patches:
            _warn_of_settings()


def check_cached(codecache: Any, edits: Edits) -> None:
    require_a_mode()
    separate_keys(codecache, edits)
    expect(codecache, "GuardedCache")
    graph_class = sys.modules["torch._inductor.output_code"].CompiledFxGraph
    stock_init = expect_function(graph_class, "__init__", "self")
    stock_candidates = expect_function(codecache.GuardedCache, "iterate_over_candidates").__func__

    @edits.replacing(graph_class, "__init__")
    def carry_answers(self: Any, /, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        self._autopatch_answers = [(tuple(asked), config) for asked, config in dict.fromkeys(here.baked)]
        here.baked = ()
        _warn_of_settings()

    def candidates(cls: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        for candidate in stock_candidates(cls, *args, **kwargs):
            if all(_stands(Question(*asked), config) for asked, config in _answers_in(candidate[0])):
                yield candidate

    edits.set(codecache.GuardedCache, "iterate_over_candidates", classmethod(candidates))


def _answers_in(entry: Any) -> list[tuple[Any, Items]]:
    """AOTAutograd's entries may hold their graphs, instead of looking them up."""
    held = [getattr(getattr(entry, part, None), "result", None) for part in ("compiled_fw", "compiled_bw")]
    return [answer for graph in (entry, *held) for answer in getattr(graph, "_autopatch_answers", ())]


def _stands(asked: Question, config: Items) -> bool:
    """If nothing overrules it, the cached answer is this process's winner."""

    def fits(other: Items) -> bool:
        return dict(other).keys() == dict(config).keys()

    answer = decide.ask(asked, fits)
    stands = decide.tell(asked, config, fits) == config if answer is None else answer.config in (config, ())
    if stands:
        events.count(events.kernels, label(asked.name), **{answer.how if answer else "tuned": 1})
    return stands


def warn_of_timings(benchmarking: Any, edits: Edits) -> None:
    """Torch calls this at each timing that it knows can change numbers."""
    require_a_mode()
    if not hasattr(benchmarking, "may_ban_benchmarking"):
        raise NotNeeded("this torch does not tell such timings from others")
    stock = expect_function(benchmarking, "may_ban_benchmarking")

    @edits.replacing(benchmarking, "may_ban_benchmarking")
    def warn_and_ban() -> None:
        stock()
        caller = outside_caller(benchmarking.__name__, "contextlib", "torch._inductor.utils")
        module = str(caller and caller.f_globals.get("__name__"))
        if module.startswith("torch.") and not module.endswith(_HARMLESS) and not scope_value(TIMING):
            _warn(f"a timing in {module}")


def _warn_of_settings() -> None:
    for module, path, timed in _UNCOVERED:
        value: Any = sys.modules.get(module)
        for name in path.split("."):
            value = getattr(value, name, None)
        if value == timed:
            _warn(f"{module}.{path} = {timed!r}")
    if (tunable := sys.modules.get("torch.cuda.tunable")) and _is_on(tunable):
        _warn("TunableOp")


def _is_on(tunable: Any) -> bool:
    return bool(sys.modules["torch"].cuda.is_initialized() and tunable.is_enabled() and tunable.tuning_is_enabled())


def _warn(cause: str) -> None:
    if in_force.cover_inductor or decide.asked_for(pins_too=False):
        log.warn_once(
            f"with {cause}, torch makes a choice by timing that pins, recording, agreement and "
            "AUTOPATCH_UNPINNED do not cover, so results may differ between processes"
        )
