"""Takes the values of strings out of what we log and report. A string argument may be a request's text."""

from __future__ import annotations

import hashlib
import re
from typing import Any

HIDDEN = "<string>"

# A literal that has been cut off ends with its line. An apostrophe in a word opens none.
_LITERAL = r"""(?<!\w)b?(?:'(?:[^'\\\n]|\\.)*'?|"(?:[^"\\\n]|\\.)*"?)"""
_LITERAL_OR_COMMENT = re.compile(rf"{_LITERAL}|\s#[^\n]*")
# The keys of these mappings are names in the user's code.
_NAMESPACES = ("L", "G", "kwargs", "__dict__", "__kwdefaults__", "_modules", "_parameters", "_buffers")
_OPTIONS = r"\bparam_groups(?:'\])?\[\d+\]\["  # of an optimizer, such as 'lr'


def in_message(text: str) -> str:
    return re.sub(_LITERAL, HIDDEN, text)


def in_guard(guard: str, *keyword_dicts: str) -> str:
    """Keep the names of variables, attributes and keywords, and the comment that has the user's line of code."""
    namespace = "|".join(map(re.escape, (*_NAMESPACES, *keyword_dicts)))
    names_before = re.compile(
        rf"(\btensor |\b({namespace})(\'\])?(\[|\)\)\[\d+\] == )|\b(has|get)attr\(.*, |{_OPTIONS})$"
    )
    names_after = re.compile(rf", [\w.\[\]']*\b({namespace})('\])?\)")

    def replace(match: re.Match[str]) -> str:
        found = match[0]
        if found[0].isspace():
            return found
        before = guard[max(0, match.start() - 200) : match.start()]
        is_name = names_before.search(before) or names_after.match(guard, match.end())
        return found if is_name and re.fullmatch(r"'[\w.]*'", found) else HIDDEN

    # torch puts a tensor's source in quotes without escaping it. So we hide the strings in that source first.
    tensor = re.match(r"(.*?\btensor ')(.*?)(' [\w ]+ mismatch.*)", guard, re.DOTALL)
    if tensor is not None and "'" not in tensor[1][:-1] and '"' not in tensor[1]:
        return tensor[1] + in_guard(tensor[2], *keyword_dicts) + tensor[3]
    return _LITERAL_OR_COMMENT.sub(replace, guard)


def in_value(value: Any) -> Any:
    """Put a short digest in the place of each string, so that different values still look different."""
    if isinstance(value, tuple):
        return tuple(map(in_value, value))
    if isinstance(value, dict):
        return {name: in_value(item) for name, item in value.items()}
    if isinstance(value, str):
        return f"<string {hashlib.sha256(ascii(value).encode()).hexdigest()[:4]}>"
    return value
