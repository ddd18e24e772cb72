"""Patch `limit-report`: each compile leaves an event with its cause and outcome, and a limit hit is explained.

Upstream: a recompile, a skipped frame and a suppressed error are silent or nearly so, unless TORCH_LOGS was set ahead.
Patch: note them for the report as they pass. limit_hits.py logs one more warning at a function's first hit.
Fallback: declines if `exceeds_recompile_limit` or `_compile` has changed shape.
Remove when: never; it is a feature.
"""

from __future__ import annotations

import inspect
import re
import sys
import time
from types import FunctionType, MethodType
from typing import Any

from autopatch.core import events
from autopatch.core.edits import Edits
from autopatch.core.errors import Declined
from autopatch.core.scopes import Scope, scope_value
from autopatch.core.shapes import expect, expect_function
from autopatch.core.stack import outside_caller
from autopatch.core.steps import Step
from autopatch.patches.config import assignments, notes
from autopatch.patches.dynamo import frames, stance_hooks

from . import limit_hits, rejections

# Usual names in a decorator's closure.
_WRAPPED = ("fn", "func", "function", "f", "forward", "module", "model")
_NOTHING_TO_COMPILE = re.compile("no content in function call|No ops traced|No graph captured", re.IGNORECASE)
_SKIPPED_EARLY = re.compile("tracing is disabled|dispatch mode")


class _Compile:
    """What is learnt during one compile."""

    def __init__(self, name: str, label: str = "") -> None:
        self.scope = Scope({_Compile: self})
        self.name = name
        self.label = label
        self.owner = 0  # the id of the module whose method this is
        self.cause = ""  # stays empty if dynamo turns the frame down at a glance
        self.hit_limit = False
        self.why_skipped = ""


def apply(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame.exc, "SkipFrame", "Unsupported", "UserError")
    expect(sys.modules["torch._dynamo.utils"], "graph_break_reasons")
    caller = inspect.unwrap(expect_function(convert_frame, "_compile", "code")).__code__
    if not {"code", "recompile_reason"} <= {*caller.co_varnames, *caller.co_cellvars}:
        raise Declined("convert_frame._compile does not keep a recompile_reason")
    edits.wrap(convert_frame, "exceeds_recompile_limit", _check_limit)
    edits.wrap(convert_frame.exc, "SkipFrame.__init__", _note_skip)
    frames.wrap_compile(edits, _note_compile)
    frames.wrap_miss(edits, _note_early_skip)
    note_rejections = edits.share_later(rejections.rejected_calls)
    edits.share(stance_hooks.new_stances)
    edits.add(stance_hooks.before_set_stance, lambda stance: stance == "fail_on_recompile" and note_rejections())


def apply_to_inductor(compile_fx: Any, edits: Edits) -> None:
    edits.wrap(compile_fx, "_compile_fx_inner", _note_direct_compile)


def _check_limit(cache_size: Any, *args: Any, **kwargs: Any) -> Step:
    verdict = yield
    exceeded, limit = verdict
    variables = getattr(outside_caller(), "f_locals", {})  # `_compile` does not pass the failed guard
    if current := scope_value(_Compile):
        current.cause = events.first_guard(variables.get("recompile_reason") or "", variables["code"])
        current.hit_limit = exceeded
        _note_cause(current, cache_size.num_cache_entries_with_same_id_matched_objs, limit)
    return verdict


def _note_skip(skip: Any, /, *args: Any, **kwargs: Any) -> Step:
    """Note why a frame is skipped. Dynamo catches this exception, and older releases drop its reason."""
    yield
    if current := scope_value(_Compile):
        current.why_skipped = str(skip)


def _note_cause(current: _Compile, earlier_variants: int, limit: str) -> None:
    of_limit = earlier_variants + (not current.hit_limit), sys.modules["torch._dynamo.config"].recompile_limit
    events.note_variant(current.name, current.label, current.owner, current.cause, of_limit)
    events.count(events.functions, current.name, **{"limit_hits" if current.hit_limit else "compiles": 1})
    if assignments.workers_have_assigned:
        notes.note_those_unseen_here()
    if current.hit_limit:
        limit_hits.tell(current.name, limit, current.cause)
    else:
        events.begin(current.scope, "compile", current.name, current.cause, current.label)


def _note_early_skip(callback: Any, /, frame: Any, *args: Any, **kwargs: Any) -> Step:
    result = yield
    reason = getattr(result, "skip_reason", None) or ""  # from torch 2.13
    if _SKIPPED_EARLY.search(reason):
        current = _describe(frame.f_code, frame.f_locals)
        events.note_not_compiled(current.name, current.label, "skipped", reason)
    return result


def note_shared(frame: Any) -> None:
    """Note that this thread has waited for another thread's compile, and will run that code."""
    current = _describe(frame.f_code, frame.f_locals)
    events.count(events.functions, current.name, duplicates_avoided=1)
    events.add(
        "compile", current.name, 0.0, "another thread's compile", "shared", label=current.label, waited=_waited()
    )


def _note_compile(
    code: Any,
    globals: Any,
    locals: Any,
    builtins: Any,
    closure: Any,
    compiler_fn: Any,
    one_graph: bool,
    *args: Any,
    **kwargs: Any,
) -> Step:
    exc = sys.modules["torch._dynamo.exc"]

    def outcome_of(result: Any, error: BaseException | None) -> tuple[str, str]:
        if current.hit_limit:
            return "limit hit", ""
        if error is not None:
            must_compile = one_graph or getattr(kwargs.get("convert_frame_box"), "error_on_graph_break", False)
            runs_eagerly = isinstance(error, (exc.Unsupported, exc.UserError)) and not must_compile
            return "skipped" if runs_eagerly else "failed", f"{type(error).__name__}: {error}"
        if result.guarded_code is not None:
            return "compiled", ""
        return "empty" if _NOTHING_TO_COMPILE.search(current.why_skipped) else "skipped", current.why_skipped

    current = _describe(code, locals)
    return _timed(current, outcome_of, _waited())


def _note_direct_compile(*args: Any, **kwargs: Any) -> Step:
    """Note a compile that does not pass through dynamo, such as that of a backward graph."""
    if scope_value(_Compile):
        return (yield)
    is_backward = sys.modules["torch"]._C._current_graph_task_id() != -1
    current = _Compile("a backward graph" if is_backward else "a direct call of inductor")
    current.cause = "first call"

    def begin_and_lower() -> Step:
        events.begin(current.scope, "compile", current.name, current.cause)
        return (yield)

    def outcome_of(result: Any, error: BaseException | None) -> tuple[str, str]:
        return ("failed", f"{type(error).__name__}: {error}") if error else ("compiled", "")

    return (yield from _timed(current, outcome_of, 0.0, begin_and_lower()))


def _timed(current: _Compile, outcome_of: Any, waited: float, step: Step | None = None) -> Step:
    graph_breaks = getattr(sys.modules.get("torch._dynamo.utils"), "graph_break_reasons", [])
    breaks_before = len(graph_breaks)
    is_nested = scope_value(_Compile) is not None
    started = time.perf_counter()

    def note(result: Any, error: BaseException | None) -> None:
        seconds = time.perf_counter() - started
        if not is_nested:
            events.note_compile_time(current.name, seconds)
        if current.cause:
            outcome, reason = outcome_of(result, error)
            breaks = graph_breaks[breaks_before:]
            for found in breaks:
                place = f"{found.user_stack[-1].filename}:{found.user_stack[-1].lineno}" if found.user_stack else ""
                events.note_break(current.name, place, str(found.reason))
            details = {"label": current.label, "reason": reason, "waited": waited, "graph_breaks": len(breaks)}
            events.add("compile", current.name, seconds, current.cause, outcome, **details)

    try:
        result = yield from current.scope.around(step)
    except Exception as error:
        note(None, error)
        raise
    note(result, None)
    return result


def _waited() -> float:
    """Return how long this thread has waited for dynamo's lock."""
    miss = frames.here.miss
    return 0.0 if miss is None else time.perf_counter() - miss.began


def _describe(code: Any, variables: dict[str, Any]) -> _Compile:
    """A decorator's `wrapper` tells a user nothing, so look for the module or function behind it."""
    current = _Compile(events.function_name(code))
    module_class = sys.modules["torch"].nn.Module
    first = variables.get(code.co_varnames[0]) if code.co_varnames else None
    if type(first) is tuple and first and not code.co_argcount:  # *args
        first = first[0]
    wrapped = [variables.get(name) for name in _WRAPPED if name in code.co_freevars]
    is_method = code.co_varnames[:1] == ("self",) or any(type(value) is FunctionType for value in wrapped)
    for value in (first if is_method else None, *wrapped):
        owner = value.__self__ if type(value) is MethodType else value
        if issubclass(type(owner), module_class):  # isinstance could run the user's code
            current.label = type(owner).__name__
            current.owner = id(owner)
            break
        if type(value) is FunctionType and value is not first:
            current.label = value.__qualname__
            break
    return current
