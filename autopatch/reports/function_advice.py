"""What to do about a function's recompiles. It goes by each failed guard's kind and source, and never by its text."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from autopatch.core.event_types import NUMBERS, is_stall

from . import dynamic_sources

NO_REMEDY = "autopatch has no tested remedy for this. The cause: {}"
_LAST_BATCH = "A batch had fewer rows than the ones before, as an epoch's last batch has."
_FOR_WARM_UP = {"size 1", "shape condition", "argument", "string", "model"}
_MOST_EVENTS = 200  # of one function
_MOST_CALLS = 12
_MOST_WRAPPERS = 3


class Remedies(NamedTuple):
    advice: list[tuple[str, str]]  # each function, and what to do
    dynamic_sources: list[str]
    no_limit_helps: set[str]  # functions that would use up any limit


class _Guard(NamedTuple):
    kind: str
    source: str
    text: str


class _Function:
    """One function's compiles that were no part of a warm-up."""

    def __init__(self) -> None:
        self.events: dict[tuple[str, str], dict[str, Any]] = {}  # by call and cause, since ranks repeat each other
        self.modules = 0
        self.classes: set[str] = set()
        self.is_across_threads = False
        self.is_compiled_anew = False  # the same call was its first call again, as after a reset

    def guards(self, *kinds: str) -> list[_Guard]:
        return [guard for event in self.events.values() for guard in event["failed"] if guard.kind in kinds]

    def stalls(self) -> list[dict[str, Any]]:
        return list(filter(is_stall, self.events.values()))


class Recompiles:
    """Takes one report at a time."""

    def __init__(self) -> None:
        self._functions: defaultdict[str, _Function] = defaultdict(_Function)
        self._already_dynamic: dict[str, None] = {}

    def add(self, report: dict[str, Any]) -> None:
        is_marked = report.get("ready_at") is not None
        dynamic = dynamic_sources.in_force(report)
        self._already_dynamic.update(dict.fromkeys(dynamic))
        first_calls: defaultdict[Any, list[bool]] = defaultdict(list)
        for event in report.get("events", ()):
            if event["kind"] != "compile" or event["outcome"] in ("shared", "failed"):
                continue
            function = self._functions[event["name"]]
            event = {"guards": _guards_of_old(event)} | event
            if event["cause"] == "first call":
                earlier = first_calls[event["name"], event["label"], event.get("call")]
                earlier.append(is_stall(event))
                # A model and the wrappers around it have one name, so one call may have a few such events.
                function.is_compiled_anew |= len(set(earlier)) > 1 or len(earlier) > _MOST_WRAPPERS
            is_wanted = event.get("after_ready") if is_marked else event["guards"]
            if (is_wanted or event["outcome"] == "limit hit") and len(function.events) < _MOST_EVENTS:
                failed = [_guard(guard, dynamic) for guard in event.get("sizes") or event["guards"]]
                function.events[event.get("call", ""), event["cause"]] = event | {"failed": failed}
        for entry in report["functions"]:
            function = self._functions[entry["function"]]
            function.modules = max(function.modules, entry.get("modules", 0))
            function.classes.update(entry.get("labels", ()))
            function.is_across_threads |= any(cause.get("across_threads", True) for cause in entry.get("causes", ()))

    def remedies(self, at_limit: set[str]) -> Remedies:
        advice = [
            (name, text)
            for name, function in self._functions.items()
            for text in _advise(function, has_hit_limit=name in at_limit)
        ]
        # A short batch passes through each part of a model, and is worth telling once.
        repeated = [pair for pair in advice if pair[1].startswith(_LAST_BATCH)][1:]
        advice = [pair for pair in advice if pair not in repeated]
        varying = [guard.source for function in self._functions.values() for guard in _to_make_dynamic(function)]
        patterns = dynamic_sources.patterns(varying)
        hopeless = {name for name, function in self._functions.items() if _floats(function) or _by_layer(function)}
        return Remedies(advice, [*self._already_dynamic, *patterns] if patterns else [], hopeless)


def _guards_of_old(event: dict[str, Any]) -> list[dict[str, str]]:
    """Up to autopatch 0.2 an event has only torch's text. We trust one form of it, which has no word of the user's."""
    is_mode = re.match(r"GLOBAL_STATE changed:[\w ]*(grad_mode|autocast)", event["cause"])
    return [{"kind": "mode", "source": "", "guard": event["cause"]}] if is_mode else []


def _guard(guard: dict[str, str], dynamic: list[str]) -> _Guard:
    """If a number is in `dynamic_sources` and still fixed in the guards, the code itself depends on its value."""
    is_fixed = guard["kind"] in NUMBERS and not dynamic_sources.can_add(guard["source"], dynamic)
    return _Guard("shape condition" if is_fixed else guard["kind"], guard["source"], guard["guard"])


def _to_make_dynamic(function: _Function) -> list[_Guard]:
    """A lone change to or from a size of 1 needs its own compile in any case."""
    guards = function.guards(*NUMBERS)
    return guards if function.stalls() or function.guards("size", "int") or len(guards) > 1 else []


def _floats(function: _Function) -> list[_Guard]:
    guards = function.guards("float")
    return guards if len(guards) > 1 or function.stalls() or _is_at_limit(function) else []


def _is_at_limit(function: _Function) -> bool:
    return any(event["outcome"] == "limit hit" for event in function.events.values())


def _by_layer(function: _Function) -> list[_Guard]:
    """Return the guards on an attribute that differs between the objects that share this function."""
    guards = function.guards("string", "shape condition", "argument", "other")
    own = [guard for guard in guards if guard.source.startswith("L['self'].")]
    is_part = any(event.get("part_of") for event in function.events.values())
    are_many = len(function.classes) == 1 and function.modules > 1
    return own if (are_many or (is_part and not function.classes)) and (len(own) > 1 or _is_at_limit(function)) else []


def _advise(function: _Function, *, has_hit_limit: bool) -> Iterator[str]:
    if _is_short_last_batch(function):
        yield _for_last_batch(function)
        return
    if guards := _to_make_dynamic(function):
        yield (
            f"A size or an int varies: {_names(guards)}. "
            "Set AUTOPATCH_CONFIG as below, so that compiler.dynamic_sources lets one compile serve all values."
        )
    if guards := _floats(function):
        yield (
            f"torch compiles again for each value of the float {_names(guards)}, so no limit is high enough. "
            "Pass a tensor in its place, as in lr=torch.tensor(0.01)."
        )
    if guards := _by_layer(function):
        yield _for_layers(function, guards)
    elif has_hit_limit and function.guards("model"):
        yield (
            "Different models share this function or the wrapper around it, and so one limit. "
            "Set the recompile limit to the number of models times the variants that each needs."
        )
    # One thread that switches between training and validation needs both variants, and no advice.
    if function.guards("mode") and function.is_across_threads:
        yield (
            "Two threads called it with different grad, inference or autocast modes. Those modes are per thread, "
            "so enter them in the function that serves a request, and warm up through that function."
        )
    elif function.guards("mode") and function.stalls():
        yield "The warm-up ran in another grad, inference or autocast mode than a later call. Warm up in that mode too."
    if function.guards("threads") and function.stalls():
        yield "The number of threads changed after the warm-up. Call torch.set_num_threads before it, and not again."
    yield from _for_warm_up(function)


def _is_short_last_batch(function: _Function) -> bool:
    """Training has recompiled once, for fewer rows in each of the tensors that differ."""
    guards = function.guards(*NUMBERS)
    events = [event for event in function.events.values() if set(event["failed"]) & set(guards)]
    # We write this text ourselves, before any comment of the user's.
    sizes = [re.match(r"tensor '.*?' size mismatch at index 0\. expected (\d+), actual (\d+)", g.text) for g in guards]
    is_shorter = all(found and int(found[2]) < int(found[1]) for found in sizes)
    is_one_call = len({event.get("call") for event in events}) == 1 and all(one in events for one in function.stalls())
    return bool(is_one_call and is_shorter and events[0].get("with_grad") and not function.is_across_threads)


def _for_last_batch(function: _Function) -> str:
    variable = "Set AUTOPATCH_CONFIG as below to compile once for both sizes. " if function.guards("size") else ""
    return (
        f"{_LAST_BATCH} That costs one more compile. "
        f"{variable}DataLoader(drop_last=True) avoids it{' too' if variable else ''}, but leaves those rows out."
    )


def _for_layers(function: _Function, guards: list[_Guard]) -> str:
    if not any(event.get("part_of") for event in function.events.values()):
        return (
            f"{function.modules} modules of this class share one function, and so one limit. "
            "If they are layers of one model, compile the whole model instead of each layer."
        )
    line = guards[0].text.rpartition("  # ")[2] if "  # " in guards[0].text else "the code that reads it"
    return (
        f"A graph break makes torch compile this part once for each layer, because {_names(guards)} differs between "
        f"layers. Put torch.compiler.disable on the call that reads it: {line}."
    )


def _for_warm_up(function: _Function) -> Iterator[str]:
    """List the calls that no other advice covers."""
    covered = set(_by_layer(function))
    lacking: dict[str, None] = {}
    hopeless = []
    for event in function.stalls():
        kinds = {guard.kind for guard in event["failed"] if guard not in covered}
        is_first = event["cause"] == "first call"
        if "other" in kinds or (is_first and function.is_compiled_anew):
            hopeless.append(event["cause"])
        elif event.get("call") and (is_first or kinds & _FOR_WARM_UP):
            lacking[event["call"] + _values_needed(event)] = None
    if lacking:
        calls = list(lacking)[:_MOST_CALLS]
        more = f", and {len(lacking) - len(calls)} more" if len(lacking) > len(calls) else ""
        yield f"The warm-up lacks these calls, so add them before autopatch.mark_ready(): {'; '.join(calls)}{more}."
    if hopeless:
        yield NO_REMEDY.format(" ".join(hopeless[0].split()))


def _values_needed(event: dict[str, Any]) -> str:
    """A call's text has shapes and keywords, but no values."""
    values = [g for g in event["failed"] if g.kind == "string" or (g.kind == "shape condition" and "(" not in g.source)]
    values = [guard for guard in values if not guard.text.startswith("tensor '")]
    return f" with each value of {_names(values)}" if values else ""


def _names(guards: list[_Guard]) -> str:
    names = list(dict.fromkeys(re.sub(r"^L\['(\w+)'\]", r"\1", guard.source) for guard in guards))
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
