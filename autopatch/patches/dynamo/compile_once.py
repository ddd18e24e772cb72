"""Patch `compile-once`: threads that miss the cache together share one compile.

Upstream: dynamo does not look at its cache again after it has waited for `compile_lock`, so each waiter compiles, and
spends the recompile limit.
Patch: look again, with the entries' own guards, and hand a waiter exactly what a lookup at that moment would have
found.
Fallback: stands aside on an untested release, since it mirrors dynamo's lookup.
Remove when: dynamo looks again under its lock.
"""

from __future__ import annotations

from threading import get_ident
from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs, load

from . import entries, frames, limit_report


def apply(convert_frame: Any, edits: Edits) -> None:
    can_stop_reordering = hasattr(entries.native(), "_set_lru_cache")  # from torch 2.10

    def reuse_or_compile(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        frame = args[0]
        lookup = entries.current_lookup()
        # With compiler collectives, a rank that skipped a compile would leave the others waiting.
        if lookup is None or convert_frame.config.enable_compiler_collectives:
            return wrapped(*args, **kwargs)
        entries.wait_until_filed()
        if any(hasattr(entry.guard_manager, "_autopatch_is_spent") for entry in entries.of(frame.f_code)):
            load("dynamo.spare_entries").invalidate_spent(frame.f_code)
        for code, guards, compile_id in entries.candidates(frame, lookup):
            if guards.check(frame.f_locals) and may_lend(code):
                limit_report.note_shared(frame)
                return load("dynamo.spare_entries").lend(edits, code, guards, compile_id)
        return wrapped(*args, **kwargs)

    def may_lend(code: Any) -> bool:
        """If the same miss keeps coming, dynamo's lookup disagrees with ours. Then we let dynamo compile."""
        nonlocal can_stop_reordering
        loan = get_ident(), id(code)
        if loan in entries.lent:
            if not can_stop_reordering:
                return False
            can_stop_reordering = False
            _stop_reordering(edits)
        entries.lent.add(loan)
        return True

    edits.share(entries.cache_entries, convert_frame)
    frames.wrap_conversion(edits, reuse_or_compile)
    frames.wrap_miss(edits, entries.run_with_lookup)


def _stop_reordering(edits: Edits) -> None:
    """A hit moves its entry to the front, so a lookup on another thread can pass it by."""
    entries.native()._set_lru_cache(False)
    edits.on_undo(lambda: entries.native()._set_lru_cache(True))
    entries.lent.clear()
