"""Turns the text of an AUTOPATCH_CONFIG value into the type that its key takes. Nothing is evaluated."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

from autopatch.core.options import BOOLEANS

_SCALARS = {type(None): "none", bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def convert(text: str, default: Any, annotation: Any) -> Any:
    types, choices = _allowed(annotation)
    types.add(type(default))
    if types == {type(None)}:  # no annotation, so go by the look of the text
        types = set(_SCALARS)
    if not types & (set(_SCALARS) - {type(None)}):
        raise ValueError("only scalar settings can be set from the environment")
    word = text.lower()
    if type(None) in types and word in ("none", "null"):
        return None
    for number in (int, float):
        if number in types:
            with suppress(ValueError):
                return number(text)
    if bool in types and word in BOOLEANS:
        return BOOLEANS[word]
    if choices:
        if text in choices:
            return text
        raise ValueError(f"expected one of {', '.join(choices)}")
    if str in types:
        return text
    raise ValueError("expected " + " or ".join(words for kind, words in _SCALARS.items() if kind in types))


def _allowed(annotation: Any) -> tuple[set[Any], list[str]]:
    """The types that an annotation admits, and its literal strings if it admits no others."""
    if isinstance(annotation, str):  # from __future__ import annotations
        words = re.findall(r"\w+", annotation.replace("Optional", "None"))
        names = {"None": type(None), "bool": bool, "int": int, "float": float, "str": str, "Literal": str}
        return {names.get(word, object) for word in words}, []
    if get_origin(annotation) is Literal:
        return set(map(type, get_args(annotation))), [item for item in get_args(annotation) if isinstance(item, str)]
    if getattr(get_origin(annotation), "__name__", "Union") in ("Union", "UnionType") and get_args(annotation):
        parts = [_allowed(part) for part in get_args(annotation)]
        choices = [] if str in get_args(annotation) else [choice for _, some in parts for choice in some]
        return set().union(*(types for types, _ in parts)), choices
    return {annotation}, []
