"""Patch `inductor-choice`, what its steps share: says what inductor is about to choose, and takes that to `choice/`."""

from __future__ import annotations

import hashlib
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from autopatch.core import events, options
from autopatch.core.edits import NotNeeded
from autopatch.core.scopes import Scope, scope_value
from autopatch.patches.triton import describe
from autopatch.pins import decide, in_force
from autopatch.pins.launch import Fits, Items, Question

PATCH = "inductor-choice"
GRID = "autopatch_grid"  # in a kernel's inductor_meta: its configs, before the disk cache narrows them
TIMING = "timing for a question"  # a fact: kernels that are built only to be timed are not asked about
# These say where a kernel runs and is kept, or what is logged of it, not what it is.
_INCIDENTAL = re.compile(r"^(kernel_(name|num_gb|flop)|backend_hash|store_cubin|device|profile_.*|.*_caches?)$")


class _Thread(threading.local):
    baked: tuple[tuple[Question, Items], ...] = ()  # answers that have gone into the graph that is being compiled


here = _Thread()


def require_a_mode() -> None:
    if not is_asked_for():
        raise NotNeeded("no pins for inductor, recording, agreement or AUTOPATCH_UNPINNED are asked for")


def is_asked_for() -> bool:
    return bool(in_force.cover_inductor or decide.asked_for(pins_too=False) or options.current.unpinned == "error")


def question(name: str, device_type: str, *facts: Any, generated: bool = True) -> Question:
    return Question(name, _digest(facts), "cpu" if device_type == "cpu" else describe.device(), generated)


def about_kernel(tuner: Any, *more: Any) -> Question:
    return question(name_of(tuner), tuner.device_props.type, id_of(tuner), *more, generated=not tuner.custom_kernel)


def id_of(tuner: Any) -> str:
    code = re.sub(r"def \w+", "def", tuner.fn.src, count=1)  # its name has its number in the graph
    metas = tuner.inductor_meta, tuner.triton_meta
    essentials = [{name: value for name, value in meta.items() if not _INCIDENTAL.match(name)} for meta in metas]
    return _digest((code, tuner.size_hints, essentials))


def _digest(facts: Any) -> str:
    return hashlib.sha256(repr(_in_order(facts)).encode()).hexdigest()[:24]


def name_of(tuner: Any) -> str:
    return re.sub(r"_\d+$", "", str(tuner.inductor_meta.get("kernel_name", tuner.fn.__name__)))


def _in_order(value: Any) -> Any:
    """The same in every process, whatever its hash seed."""
    if isinstance(value, dict):
        return sorted((str(key), _in_order(item)) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, list | tuple):
        return list(map(_in_order, value))
    return describe.plain(value)


def decided(
    asked: Question, fits: Fits, tune: Callable[[], Items], first: Callable[[], Items], *, bakes: bool = True
) -> Items:
    """`tune` returns nothing if it has no winner. An answer that `bakes` becomes part of a cached graph."""
    if scope_value(TIMING):
        return tune()
    if answer := decide.ask(asked, fits):
        config = first() if answer.how == "first" else answer.config
        events.count(events.kernels, label(asked.name), **{answer.how: 1})
    else:
        started = time.perf_counter()
        if config := tune():
            events.count(events.kernels, label(asked.name), tuned=1, tuning_seconds=time.perf_counter() - started)
            config = decide.tell(asked, config, fits)
    if config and (bakes or _compiles_kernels_into_graph()):
        here.baked += ((asked, config),)
    return config


def run_timing(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return Scope({TIMING: True}).run(function, *args, **kwargs)


def label(name: str) -> str:
    return f"inductor:{name}"


def _compiles_kernels_into_graph() -> bool:
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return virtualized is not None and getattr(virtualized.V.graph, "cpp_wrapper", False) is True
