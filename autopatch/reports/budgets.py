"""`autopatch.budget`: compares the events of a block with what a test allows."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

from autopatch.core import events, log
from autopatch.core.errors import AutopatchError
from autopatch.core.event_types import Event, labelled

_NO_COMPILE = ("shared", "empty", "rejected", "limit hit", "uncompiled")  # outcomes
_MOST_LISTED = 20  # uncompiled calls, which a loop may make by the thousand


def check_limits(**limits: object) -> None:
    for name, limit in limits.items():
        if limit is not None and (type(limit) is not int or limit < 0):
            raise AutopatchError(f"a budget's {name} must be a whole number, 0 or more, and not {limit!r}")


def why_nothing_compiles() -> str:
    """With torch.compile switched off, every budget would hold."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "TORCHDYNAMO_DISABLE=1 switches torch.compile off"
    if getattr(sys.modules.get("torch._dynamo.config"), "disable", False):
        return "TORCH_COMPILE_DISABLE or torch._dynamo.config.disable switches torch.compile off"
    if getattr(getattr(eval_frame, "_stance", None), "stance", None) == "force_eager":
        return "the stance force_eager switches torch.compile off"
    return ""


def excess(ended: list[Event], began: float, compiles: int | None, graph_breaks: int | None) -> str:
    """Return the message for a block that has gone over its budget, or an empty string."""
    running = [entry for entry in events.under_way() if entry["start"] >= began]  # on other threads
    work: list[Any] = [*(event for event in ended if event["outcome"] not in _NO_COMPILE), *running]
    uncompiled = [event for event in ended if event["outcome"] in ("limit hit", "uncompiled")]
    breaks = {found["where"]: found["reason"] for event in ended for found in event["breaks"]}
    lines = []
    if compiles is not None and len(work) > compiles:
        lines.append(f"compiles: {len(work)}, but the budget is {compiles}")
        lines += (line for event in work for line in _describe(event))
    if graph_breaks is not None and len(breaks) > graph_breaks:
        lines.append(f"graph breaks: {len(breaks)}, but the budget is {graph_breaks}")
        lines += (f"  {where}: {reason}" for where, reason in breaks.items())
    if uncompiled:
        lines.append(f"uncompiled calls: {len(uncompiled)}, and a budget allows none")
        lines += (line for event in uncompiled[:_MOST_LISTED] for line in _describe(event))
    return "\n".join(map(log.printable, lines))


def _describe(event: Any) -> Iterator[str]:
    yield f"  {event['kind']} of {labelled(event['label'], event['name'])}: {event.get('outcome', 'still running')}"
    if event.get("where"):
        yield f"    called at {event['where']}" + (f" with {event['call']}" if event["call"] else "")
    for cause in [guard["guard"] for guard in event.get("guards", ())] or [event["cause"]]:
        yield f"    cause: {cause}"
