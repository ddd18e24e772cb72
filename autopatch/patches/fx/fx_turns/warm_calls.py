"""Keeps a compiled function warm while another thread's trace has wrapped functions that it guards on.

A symbolic trace wraps the functions of `math`, and those named in `torch.fx.wrap`, for the whole process. The wrappers
pass ordinary values on. So the function gets a duplicate entry whose guards accept them, which serves later traces too.
"""

from __future__ import annotations

import re
from types import FunctionType, ModuleType
from typing import Any

from autopatch.patches.dynamo import entries
from autopatch.patches.dynamo.duplicate_entries import Duplicate

_SOURCE = re.compile(r"([GL])\['(\w+)'\]((?:\.\w+)*)")  # such as G['math'].sqrt


def find(frame: Any, duplicate: Duplicate) -> Any:
    """Return the result for this miss if only FX's wrappers have caused it, and None otherwise."""
    lookup = entries.current_lookup()
    for code, guards, compile_id in entries.candidates(frame, lookup) if lookup else ():
        root = _accepting_wrappers(guards, {"G": guards.global_scope["G"], "L": frame.f_locals})
        if root is not None and root.check(frame.f_locals):
            return duplicate(code, guards, compile_id, root)
    return None


def _accepting_wrappers(guards: Any, scopes: dict[str, dict[str, Any]]) -> Any:
    """Copy the guards, to accept FX's wrappers in the place of the originals. Return None if none is wrapped."""
    wrapped: list[tuple[dict[str, Any], str, Any]] = []

    def keep(node: Any) -> bool:
        namespace, name = _place_of(node.get_source(), scopes)
        original = _beneath_wrapper(namespace.get(name))
        if original is None or not _accepts(node, original):
            return True
        wrapped.append((namespace, name, original))
        return False

    def are_still_wrapped(_: object) -> bool:
        return all(_beneath_wrapper(namespace.get(name)) is original for namespace, name, original in wrapped)

    root = guards.root.clone_manager(keep)
    entries.add_guard(root, are_still_wrapped, "no FX trace is under way")
    return root if wrapped else None


def _accepts(node: Any, value: Any) -> bool:
    """Whether the node's guards pass for the value. We can check only a function's fixed parts, such as `__code__`."""
    for child in node.get_child_managers():
        part = child.get_source().removeprefix(f"{node.get_source()}.")
        if part not in ("__code__", "__name__", "__module__") or not _accepts(child, getattr(value, part, None)):
            return False
    return all(guard(value) for guard in node.get_leaf_guards())


def _place_of(source: str, scopes: dict[str, dict[str, Any]]) -> tuple[dict[str, Any], str]:
    """Return the module's dict and the name in it that a guard's source stands for. FX replaces nothing else."""
    match = _SOURCE.fullmatch(source)
    if match is None or (match[1] == "L" and not match[3]):
        return {}, ""
    namespace = scopes[match[1]]
    name = match[2]
    for attribute in match[3].split(".")[1:]:
        if not issubclass(type(namespace.get(name)), ModuleType):
            return {}, ""
        namespace = vars(namespace[name])
        name = attribute
    return namespace, name


def _beneath_wrapper(value: Any) -> Any:
    is_fxs = type(value) is FunctionType and value.__globals__.get("__name__") == "torch.fx._symbolic_trace"
    return vars(value).get("__wrapped__") if is_fxs else None
