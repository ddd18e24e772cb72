"""Which patches the user has chosen, by AUTOPATCH_ONLY, AUTOPATCH_ENABLE and AUTOPATCH_DISABLE."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

from autopatch.core.options import Options

from .catalog import NAMES, PATCHES

NOT_IN_ONLY = "not named in AUTOPATCH_ONLY"
GROUPS = {"core": ("settings-*", "triton-allocator", "autotune-lock")}
# Every other patch relies on these: to stay out of dynamo's traces, to raise its errors, and to say that it is off.
_BASIC = ("own-frames", "deferred-errors", "untested-warning")


def matching(patterns: Iterable[str]) -> set[str]:
    expanded = [one for pattern in patterns for one in GROUPS.get(pattern, (pattern,))]
    return {name for pattern in expanded for name in NAMES if fnmatchcase(name, pattern)}


def left_out(chosen: Options) -> dict[str, str]:
    """Return the reason for each patch that is to stay off."""
    disabled = matching(chosen.disable)
    # An opt-in patch has to guess, so a wildcard in AUTOPATCH_ONLY does not turn it on.
    enabled = matching(chosen.enable) | set(chosen.only)
    wanted = _with_what_they_need(matching(chosen.only) | enabled) if chosen.only else set(NAMES)
    reasons = {}
    for patch in PATCHES:
        if patch.name in disabled:
            reasons[patch.name] = "named in AUTOPATCH_DISABLE"
        elif patch.is_opt_in and patch.name not in enabled:
            reasons[patch.name] = "opt-in: name it in AUTOPATCH_ENABLE"
        elif patch.name not in wanted:
            reasons[patch.name] = NOT_IN_ONLY
        elif patch.requires in reasons:
            reasons[patch.name] = f"needs {patch.requires}, which is disabled"
    return reasons


def _with_what_they_need(names: set[str]) -> set[str]:
    wanted = {*names, *_BASIC}
    for patch in reversed(PATCHES):  # a patch comes after the one that it requires
        if patch.name in wanted:
            wanted.update(filter(None, (patch.requires, *patch.brings)))
    return wanted
