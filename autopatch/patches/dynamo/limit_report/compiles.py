"""Notes one compile for the report. Each function that reads dynamo's objects runs under `recording.guard`."""

from __future__ import annotations

import inspect
import re
import sys
import time
from types import CodeType
from typing import Any

from autopatch.core import events, recording, redact
from autopatch.core.event_types import FailedGuard, GraphBreak
from autopatch.core.scopes import Scope, scope_value
from autopatch.core.steps import Step, with_ending
from autopatch.patches.config import assignments, notes
from autopatch.patches.dynamo import frames

from . import calls, failed_guards, limit_hits

_NOTHING_TO_COMPILE = re.compile("no content in function call|No ops traced|No graph captured", re.IGNORECASE)
_MOST_IN_A_CAUSE = 8  # failed guards


class Compile:
    """What is learnt during one compile."""

    def __init__(self, code: CodeType | None = None, variables: Any = None, *, must_compile: bool = True) -> None:
        self.scope = Scope({Compile: self})
        self.code = code
        self.variables = variables
        self.must_compile = must_compile  # or else dynamo runs a frame that it cannot trace uncompiled
        self.function = calls.Function("")
        self.variants: list[failed_guards.Variant] = []
        self.cause = ""  # it stays empty if dynamo turns the frame down at a glance
        self.details: dict[str, Any] = {}
        self.hit_limit = False
        self.why_skipped = ""
        self.skipped_at: Any = None  # the user's stack
        self._is_nested = scope_value(Compile) is not None
        self._began = time.perf_counter()
        self._breaks_before = 0
        self._waited = waited()

    def around(self, step: Step | None = None) -> Step:
        return self.scope.around(with_ending(step, self._end))

    @recording.guard
    def find_cause(self) -> None:
        assert self.code is not None
        self.function = calls.describe(self.code, self.variables)
        failures, sizes = failed_guards.find_nearest(self.variants)
        self.variants.clear()
        is_another_model = any(one.kind == "model" and id(one.value) == self.function.module for one in failures)
        if is_another_model and self.function.is_behind_wrapper and not self.hit_limit:
            failures = []
        keywords = inspect.getargs(self.code).varkw or "kwargs"
        guards = [_without_strings(failure, keywords) for failure in failures]
        self.cause = _cause(guards)
        self.details = {"label": self.function.label, "guards": tuple(guards)}
        self.details["sizes"] = tuple(_without_strings(failure, keywords) for failure in sizes)
        if (wrapper := calls.compiled_call(sys._getframe())) is not None:
            variables = wrapper.f_locals
            compiled, _ = calls.compiled_function(variables.get("fn"))
            self.details["call"] = calls.arguments(variables.get("args", ()), variables.get("kwargs", {}))
            self.details["part_of"] = "" if _is_same(compiled, self.function) else compiled.name
        self.details["with_grad"] = sys.modules["torch"].is_grad_enabled()

    @recording.guard
    def begin(self, cache_size: Any, verdict: Any) -> None:
        self.hit_limit, limit = verdict
        self.find_cause()
        function = self.function
        variants = cache_size.num_cache_entries_with_same_id_matched_objs + (not self.hit_limit)
        of_limit = variants, sys.modules["torch._dynamo.config"].recompile_limit
        events.note_variant(function.name, function.label, function.module, self.cause, of_limit)
        events.count(events.functions, function.name, **{"limit_hits" if self.hit_limit else "compiles": 1})
        if assignments.workers_have_assigned:
            notes.note_those_unseen_here()
        self._breaks_before = len(_graph_breaks())
        if self.hit_limit:
            limit_hits.tell(function.name, limit, self.cause, is_part=bool(self.details.get("part_of")))
        else:
            events.begin(self.scope, "compile", function.name, self.cause, function.label)

    @recording.guard
    def begin_without_dynamo(self) -> None:
        is_backward = sys.modules["torch"]._C._current_graph_task_id() != -1
        self.function = calls.Function("a backward graph" if is_backward else "a direct call of inductor")
        self.cause = "first call"
        self._waited = 0.0
        self._breaks_before = len(_graph_breaks())
        events.begin(self.scope, "compile", self.function.name, self.cause)

    @recording.guard
    def note_skip(self, skip: BaseException) -> None:
        self.why_skipped = str(skip)
        self.skipped_at = sys.modules["torch"]._guards.TracingContext.extract_stack()

    @recording.guard
    def _end(self, result: Any, error: BaseException | None) -> None:
        seconds = time.perf_counter() - self._began
        name = self.function.name
        if not self._is_nested:
            events.note_compile_time(name, seconds)
        if not self.cause:
            return
        outcome, reason = self._outcome(result, error)
        found = [(one.user_stack, str(one.reason)) for one in _graph_breaks()[self._breaks_before :]]
        if outcome == "skipped" and (stack := getattr(error, "real_stack", None) or self.skipped_at):
            found.append((stack, reason))  # dynamo cannot resume after this break, as in a loop
        breaks = [GraphBreak(where=_place(stack), reason=events.gist(why)) for stack, why in found]
        details = self.details | {"reason": reason, "waited": self._waited, "breaks": breaks}
        events.add("compile", name, seconds, self.cause, outcome, **details)

    def _outcome(self, result: Any, error: BaseException | None) -> tuple[str, str]:
        if self.hit_limit:
            return "limit hit", ""
        if error is None:
            if self.code is None or result.guarded_code is not None:
                return "compiled", ""
            return "empty" if _NOTHING_TO_COMPILE.search(self.why_skipped) else "skipped", self.why_skipped
        outcome, reason = events.outcome_of(error)
        if self.must_compile:
            return outcome, reason
        exc = sys.modules["torch._dynamo.exc"]
        return "skipped" if isinstance(error, (exc.Unsupported, exc.UserError)) else outcome, reason


def _is_same(compiled: calls.Function, function: calls.Function) -> bool:
    """The rest of a method, after a graph break, has another name but the same module."""
    return (compiled.name == function.name and not compiled.module) or compiled.module == function.module != 0


def _without_strings(failure: failed_guards.Failure, keywords: str) -> FailedGuard:
    text = redact.in_guard(failure.text[:2000], keywords)[:500]
    return FailedGuard(kind=failure.kind, source=redact.in_guard(failure.source, keywords)[:500], guard=text)


def _cause(guards: list[FailedGuard]) -> str:
    """List the guards, and then torch's comment on the user's line for the first that has one."""
    parts = [guard["guard"].partition("  # ") for guard in guards]
    shown = [condition.strip() for condition, _, _ in parts]
    if len(shown) > _MOST_IN_A_CAUSE:  # then one layer stands for all
        shown = list({re.sub(r"\d+", "", text): text for text in shown}.values())[:_MOST_IN_A_CAUSE]
        shown.append(f"and {len(guards) - len(shown)} more")
    comment = next((f"  # {comment}" for _, _, comment in parts if comment), "")
    return "; ".join(shown) + comment or "first call"


def _graph_breaks() -> list[Any]:
    return getattr(sys.modules.get("torch._dynamo.utils"), "graph_break_reasons", [])


def _place(stack: Any) -> str:
    return f"{stack[-1].filename}:{stack[-1].lineno}" if stack else ""


def waited() -> float:
    """Return how long this thread has waited for dynamo's lock."""
    miss = frames.here.miss
    return 0.0 if miss is None else time.perf_counter() - miss.began
