"""Patch `limit-report`: each compile leaves an event with its cause and outcome, and a limit hit is explained.

Upstream: a recompile, a skipped frame and a suppressed error are silent or nearly so, unless TORCH_LOGS was set ahead.
Patch: note them for the report as they pass. limit_hits.py logs one more warning at a function's first hit.
Fallback: declines if a function that it wraps has changed shape. If anything else has, recording stops with a warning.
Remove when: never; it is a feature.
"""

from __future__ import annotations

import re
import sys
from typing import Any

from autopatch.core import events, recording
from autopatch.core.edits import Edits
from autopatch.core.scopes import scope_value
from autopatch.core.shapes import expect
from autopatch.core.steps import Step
from autopatch.patches.dynamo import frames, stance_hooks

from . import calls, compiles, rejections, uncompiled
from .compiles import Compile
from .failed_guards import Variant

_SKIPPED_EARLY = re.compile("tracing is disabled|dispatch mode")


def apply(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame.exc, "SkipFrame", "Unsupported", "UserError")
    expect(sys.modules["torch._dynamo.utils"], "graph_break_reasons")
    expect(frames.native(), "_debug_get_cache_entry_list")
    past_the_limit = expect(frames.native(), "_FrameAction.RUN_ONLY")
    watch_lookups = edits.share_later(uncompiled.lookups)
    by_stance = {
        "fail_on_recompile": edits.share_later(rejections.rejected_calls),
        uncompiled.STANCE: edits.share_later(uncompiled.cold_functions),
    }

    def note_miss(callback: Any, /, frame: Any, *args: Any, **kwargs: Any) -> Step:
        if uncompiled.has_hit_a_limit:
            uncompiled.take_back(frame.f_code)
        result = yield
        if getattr(getattr(result, "frame_exec_strategy", None), "cur_action", None) == past_the_limit:
            uncompiled.has_hit_a_limit[:] = [True]
            uncompiled.count_call(uncompiled.PAST_THE_LIMIT, has_event=True)
            watch_lookups()
        elif _SKIPPED_EARLY.search(getattr(result, "skip_reason", None) or ""):  # from torch 2.13
            _note_early_skip(frame, result.skip_reason)
        return result

    def before_set_stance(stance: str) -> None:
        if type(stance) is str and stance in by_stance:
            by_stance[stance]()

    edits.wrap(convert_frame, "exceeds_recompile_limit", _begin)
    edits.wrap(sys.modules["torch._dynamo.guards"], "get_guard_fail_reason", _note_variant)
    edits.wrap(convert_frame.exc, "SkipFrame.__init__", _note_skip)
    frames.wrap_compile(edits, _note_compile)
    frames.wrap_miss(edits, note_miss)
    edits.share(stance_hooks.new_stances)
    edits.add(stance_hooks.before_set_stance, before_set_stance)


def apply_to_inductor(compile_fx: Any, edits: Edits) -> None:
    edits.wrap(compile_fx, "_compile_fx_inner", _note_direct_compile)


def _note_compile(
    code: Any, globals: Any, locals: Any, builtins: Any, closure: Any, compiler_fn: Any, one_graph: bool,
    *args: Any, **kwargs: Any
) -> Step:  # fmt: skip
    must_compile = one_graph or getattr(kwargs.get("convert_frame_box"), "error_on_graph_break", False)
    return Compile(code, locals, must_compile=bool(must_compile)).around()


def _note_variant(guard_manager: Any, code: Any, f_locals: Any, *args: Any, **kwargs: Any) -> Step:
    """Before a recompile, dynamo asks why each of the function's variants does not fit."""
    reason = yield
    if reason and (current := scope_value(Compile)) and not current.cause:
        current.variants.append(Variant(guard_manager, f_locals, reason))
    return reason


def _begin(cache_size: Any, *args: Any, **kwargs: Any) -> Step:
    """Dynamo checks the limit last of all before it traces a frame."""
    verdict = yield
    if (current := scope_value(Compile)) and current.code is not None:
        current.begin(cache_size, verdict)
        if (miss := frames.here.miss) is not None:
            uncompiled.note_warm(miss.callback)
    return verdict


def _note_skip(skip: Any, /, *args: Any, **kwargs: Any) -> Step:
    """Note why a frame is skipped. Dynamo catches this exception, and older releases drop its reason."""
    yield
    if current := scope_value(Compile):
        current.note_skip(skip)


@recording.guard
def _note_early_skip(frame: Any, reason: str) -> None:
    """A program may come here at each call, so a plain function that is listed already is only counted."""
    if row := events.not_compiled.get((events.function_name(frame.f_code), "skipped")):
        row["count"] += 1
        events.on_event()
    else:
        function = calls.describe(frame.f_code, frame.f_locals)
        events.note_not_compiled(function.name, function.label, "skipped", reason)


@recording.guard
def note_shared(frame: Any) -> None:
    """Note that this thread has waited for another thread's compile, and will run that code."""
    function = calls.describe(frame.f_code, frame.f_locals)
    events.count(events.functions, function.name, duplicates_avoided=1)
    cause = "another thread's compile"
    events.add("compile", function.name, 0.0, cause, "shared", label=function.label, waited=compiles.waited())


def _note_direct_compile(*args: Any, **kwargs: Any) -> Step:
    """Note a compile that does not pass through dynamo, such as that of a backward graph."""

    def begin_and_lower() -> Step:
        current.begin_without_dynamo()
        return (yield)

    if scope_value(Compile):
        return (yield)
    current = Compile()
    return (yield from current.around(begin_and_lower()))
