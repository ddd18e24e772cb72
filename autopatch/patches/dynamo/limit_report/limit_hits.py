"""The warning at a function's first hit of a recompile limit."""

from __future__ import annotations

import os

from autopatch.core import events, log, options
from autopatch.core.event_types import LimitHit
from autopatch.patches.config.explain import Explanation, explain
from autopatch.patches.config.notes import private_assignments


def tell(function: str, limit: str, guard: str, *, is_part: bool) -> None:
    if function in events.limit_hits or len(events.limit_hits) >= events.MOST_ENTRIES:
        return
    in_force = explain(f"dynamo.{limit}")
    hit = events.limit_hits[function] = LimitHit(
        function=function,
        thread=events.thread_name(),
        limit=limit,
        value=in_force.value,
        source=in_force.source,
        last_failed_guard="none; nothing is compiled yet" if guard == "first call" else guard,
    )
    variants = events.variants.get(function) or events.Variants()
    names = f" ({', '.join(variants.labels)})" if variants.labels else ""
    lines = [
        f"{function}{names} hit {limit} on thread {hit['thread']}, so no more variants of it are compiled.",
        f"Limit in force: {in_force.value}, {in_force.source}",
        f"Last failed guard: {hit['last_failed_guard']}",
        _how_to_raise(options.variable_for(limit), in_force),
    ]
    if len(variants.owners) > 1:
        advice = "" if is_part else " If they are layers of one model, compile the whole model instead."
        lines.append(f"{len(variants.owners)} modules share this function, and so this limit.{advice}")
    for missed in private_assignments():
        if missed.name == in_force.name and isinstance(missed.value, int) and missed.value > in_force.value:
            lines.append(
                f"{missed.origin} set it to {missed.value}, but the limit in force ranks above that. "
                "AUTOPATCH_SHARE=all makes each thread's assignment count like the main thread's."
            )
            break
    if reason := events.declined.get("compile-once"):
        lines.append(f"Patch compile-once stands aside ({reason}), so threads may have compiled one variant twice.")
    log.logger.warning("autopatch: %s", "\n  ".join(map(log.printable, lines)))


def _how_to_raise(variable: str, in_force: Explanation) -> str:
    value = os.environ.get(variable, "").strip()
    if variable in options.changed_variables():
        return f"{variable} is {value} by now, but that came too late. Set it before torch is imported."
    if in_force.rule in ("default", "variable"):
        return f"To raise the limit, set {variable}." + (f" It must be higher than {value}." if value else "")
    if value:
        return f"That code outranks {variable}={value}. Drop it, or raise the limit there."
    return f"To raise the limit, set {variable} and drop that code, which outranks it."
