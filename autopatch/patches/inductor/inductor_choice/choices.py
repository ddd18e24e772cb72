"""What the steps of `inductor-choice` share: name what inductor is about to choose, and take that to `pins/`."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from autopatch.core import events, recording
from autopatch.core.scopes import Scope, scope_value
from autopatch.patches.inductor.kernel_names import IS_CANDIDATE, digest, id_of, label, name_of
from autopatch.patches.triton import describe
from autopatch.pins import decide
from autopatch.pins.launch import ChoiceKey, Fits, Items

GRID = "autopatch_grid"  # in a kernel's inductor_meta: its configs, before the disk cache narrows them
WINNER_SHAPES_GRAPH = "the graph is being built from the winners of the kernels that are tuned now"  # a scope value


class _Thread(threading.local):
    answers: tuple[tuple[ChoiceKey, Items], ...] = ()  # answers that have gone into the graph that is being compiled


here = _Thread()


def choice_key(name: str, device_type: str, *inputs: Any, generated: bool = True) -> ChoiceKey:
    return ChoiceKey(name, digest(inputs), "cpu" if device_type == "cpu" else describe.device(), generated)


def about_kernel(tuner: Any, *more: Any) -> ChoiceKey:
    return choice_key(name_of(tuner), tuner.device_props.type, id_of(tuner), *more, generated=not tuner.custom_kernel)


def decided(
    asked: ChoiceKey, fits: Fits, tune: Callable[[], Items], first: Callable[[], Items], *, shapes_graph: bool = True
) -> Items:
    """`tune` returns nothing if it has no winner. An answer that `shapes_graph` becomes part of a cached graph."""
    if scope_value(IS_CANDIDATE):
        return tune()
    if answer := decide.ask(asked, fits):
        config = first() if answer.how == "first" else answer.config
        events.count(events.kernels, label(asked.name), **{answer.how: 1})
    else:
        started = time.perf_counter()
        if config := tune():
            _note_tuning(label(asked.name), time.perf_counter() - started)
            config = decide.tell(asked, config, fits)
    if config and (shapes_graph or scope_value(WINNER_SHAPES_GRAPH) or _compiles_kernels_into_graph()):
        here.answers += ((asked, config),)
    return config


@recording.guard
def _note_tuning(name: str, seconds: float) -> None:
    events.count(events.kernels, name, tuned=1, tuning_seconds=seconds)
    events.add("tuning", name, seconds, "first call", "tuned")


def run_timing(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return Scope({IS_CANDIDATE: True}).run(partial(function, *args, **kwargs))


def _compiles_kernels_into_graph() -> bool:
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return virtualized is not None and getattr(virtualized.V.graph, "cpp_wrapper", False) is True
