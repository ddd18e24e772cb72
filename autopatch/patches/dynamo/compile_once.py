"""Patch `compile-once`: threads that miss the cache together share one compile.

Upstream: dynamo does not look at its cache again after it has waited for `compile_lock`, so each waiter compiles, and
spends the recompile limit.
Patch: look again, with the entries' own guards, and hand a waiter exactly what a lookup at that moment would have
found.
Fallback: stands aside on an untested release, since it mirrors dynamo's lookup.
Remove when: dynamo looks again under its lock.
"""

from __future__ import annotations

import sys
from threading import get_ident
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.shapes import expect
from autopatch.core.steps import Step

from . import duplicate_entries, entries, frames, limit_report


def apply(convert_frame: Any, edits: Edits) -> None:
    expect(convert_frame.config, "enable_compiler_collectives")
    can_stop_reordering = hasattr(frames.native(), "_set_lru_cache")  # from torch 2.10
    duplicate = duplicate_entries.prepare(edits)

    def reuse_or_compile(converter: Any, /, frame: Any, *args: Any, **kwargs: Any) -> Step:
        lookup = entries.current_lookup()
        if lookup is None or _ranks_compile_together(convert_frame):
            return (yield)
        entries.wait_until_filed()
        duplicate_entries.invalidate_those_that_never_match(frame.f_code)
        for code, guards, compile_id in entries.candidates(frame, lookup):
            if guards.check(frame.f_locals) and may_reuse(code):
                limit_report.note_shared(frame)
                return duplicate(code, guards, compile_id)
        return (yield)

    def may_reuse(code: Any) -> bool:
        """If the same miss keeps coming, dynamo's lookup disagrees with ours. Then we let dynamo compile."""
        nonlocal can_stop_reordering
        use = get_ident(), id(code)
        if use in entries.reused:
            if not can_stop_reordering:
                return False
            can_stop_reordering = False
            _stop_reordering(edits)
        entries.reused.add(use)
        return True

    edits.share(entries.cache_entries, convert_frame)
    frames.wrap_conversion(edits, reuse_or_compile)


def _ranks_compile_together(convert_frame: Any) -> bool:
    """With compiler collectives or guard collectives, a rank that skipped a compile could leave the others waiting."""
    guard_group = getattr(sys.modules.get("torch._dynamo.distributed"), "_GUARD_PG", None)
    return bool(convert_frame.config.enable_compiler_collectives) or guard_group is not None


def _stop_reordering(edits: Edits) -> None:
    """A hit moves its entry to the front, so a lookup on another thread can pass it by."""
    frames.native()._set_lru_cache(False)
    edits.on_undo(lambda: frames.native()._set_lru_cache(True))
    entries.reused.clear()
