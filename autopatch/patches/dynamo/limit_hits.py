"""Patch `limit-report`: counts and times compiles, and explains each function's first hit of a recompile limit.

Upstream: its warning does not say where the limit in force came from, or on which thread it was hit.
Patch: note each compile for the report, and log one more warning at a hit.
Fallback: declines if `exceeds_recompile_limit` or `_compile` has changed shape.
Remove when: never; it is a feature.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from autopatch.core import events, log, options
from autopatch.core.edits import Declined, Edits, expect_function
from autopatch.core.scopes import Scope, scope_value
from autopatch.core.stack import outside_caller
from autopatch.patches.config.assignments import private_assignments, thread_name


def apply(convert_frame: Any, edits: Edits) -> None:
    exceeds = expect_function(convert_frame, "exceeds_recompile_limit", "cache_size")
    caller = expect_function(convert_frame, "_compile", "code").__code__
    if not {"code", "recompile_reason"} <= {*caller.co_varnames, *caller.co_cellvars}:
        raise Declined("convert_frame._compile does not keep a recompile_reason")

    @edits.replacing(convert_frame, "exceeds_recompile_limit")
    def exceeds_and_tell(*args: Any, **kwargs: Any) -> Any:
        exceeded, limit = verdict = exceeds(*args, **kwargs)
        # `_compile` passes neither the function nor the failed guard.
        variables = getattr(outside_caller(), "f_locals", {})
        if "code" in variables:
            function = events.function_name(variables["code"])
            if exceeded:
                _tell(function, limit, variables.get("recompile_reason"))
            events.count(events.functions, function, **{"limit_hits" if exceeded else "compiles": 1})
        return verdict


def timed(code: Any, compile_it: Callable[[], Any]) -> Any:
    """`code` is None for a compile that does not pass dynamo, such as a backward graph's."""
    if scope_value(timed):
        return compile_it()
    started = time.perf_counter()
    try:
        return Scope({timed: True}).run(compile_it)
    finally:
        events.note_compile_time(code and events.function_name(code), time.perf_counter() - started)


def _tell(function: str, limit: str, reason: str | None) -> None:
    if function in events.limit_hits or len(events.limit_hits) >= events.MOST_ENTRIES:
        return
    from autopatch.patches.config.explain import explain

    in_force = explain(f"dynamo.{limit}")
    guard = (reason or "none; nothing is compiled yet").partition("\nUser stack trace")[0].strip()[:500]
    hit = events.limit_hits[function] = events.LimitHit(
        function=function,
        thread=thread_name(),
        limit=limit,
        value=in_force.value,
        source=in_force.source,
        last_failed_guard=guard,
    )
    advice = f"To raise the limit, set {options.variable_for(limit)}"
    lines = [
        f"{function} hit {limit} on thread {hit['thread']}, so no more variants of it are compiled.",
        f"Limit in force: {in_force.value}, {in_force.source}",
        f"Last failed guard: {guard}",
        f"{advice}."
        if in_force.rule in ("default", "variable")
        else f"{advice} and drop that code, which outranks it.",
    ]
    for missed in private_assignments(in_force.name):
        if isinstance(missed.value, int) and missed.value > in_force.value:
            lines.append(
                f"{missed.origin} set it to {missed.value}, but a worker thread's assignment reaches only what "
                "that thread starts or compiles. AUTOPATCH_SHARE=all makes it reach every thread."
            )
            break
    if reason := events.declined.get("compile-once"):
        lines.append(f"Patch compile-once stands aside ({reason}), so threads may have compiled one variant twice.")
    log.logger.warning("autopatch: %s", "\n  ".join(lines))
