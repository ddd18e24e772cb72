"""Cache entries that run a waiter's one call and never match again.

Dynamo can run compiled code for a miss only by filing a new entry. Giving it the original's guards
would count against the limits, and would escape invalidation, which knows one entry for each guard.
A one-shot entry sinks behind the real entries as they are hit, and is invalidated at the function's next miss.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

from autopatch.core.edits import Edits, expect, expect_function


def never_match(guards: Any, reason: str) -> None:
    try:
        guards.root.add_lambda_guard(lambda _: False, [reason], None)
    except TypeError:  # older releases take no user stack
        guards.root.add_lambda_guard(lambda _: False, [reason])


class OneShotEntries:
    def __init__(self, convert_frame: Any, native: Any, edits: Edits) -> None:
        guards = sys.modules["torch._dynamo.guards"]
        expect(guards, "DeletedGuardManagerWrapper", "CheckFunctionManager")

        class OneShotGuards(guards.DeletedGuardManagerWrapper):  # type: ignore[misc, name-defined]
            _autopatch_uncounted = True

            def __init__(self) -> None:
                super().__init__("autopatch ran one waiting call through this entry")
                never_match(self, self.invalidation_reason)
                self.diff_guard_root = self.root  # what skip_guard_eval_unsafe checks

            def populate_diff_guard_manager(self) -> None:
                """Keep the guard that fails."""

        self._class = OneShotGuards
        self._guards = guards
        self._native = native
        OneShotGuards()  # decline now, if it cannot be built
        self._leave_out_of_counts(convert_frame, edits)
        self._leave_out_of_reasons(guards, edits)
        self._invalidate_with_original(guards.CheckFunctionManager, edits)

    def make(self, original: Any) -> Any:
        one_shot = self._class()
        vars(original).setdefault("_autopatch_one_shots", []).append(one_shot)
        return one_shot

    def invalidate_used(self, code: Any) -> None:
        for entry in self._native._debug_get_cache_entry_list(code):
            if isinstance(entry.guard_manager, self._class) and entry.code is not None:
                self._invalidate(entry.guard_manager, entry.guard_manager)

    def empty_all(self, code: Any) -> list[Any]:
        """Make all its entries match nothing and count for nothing. Returns what a lookup may still be reading."""
        parts = []
        for entry in self._native._debug_get_cache_entry_list(code):
            if entry.code is not None:
                guards = entry.guard_manager
                parts += [entry.code, guards, guards.root, guards.diff_guard_root]
                self._invalidate(guards, self._class())
            entry.guard_manager._autopatch_uncounted = True
        return parts

    def _invalidate(self, guards: Any, one_shot: Any) -> None:
        """The entry drops its code, and lookups pass it without running a guard."""
        if hasattr(self._guards, "_invalidate_cache_entry"):  # newer releases
            self._guards._invalidate_cache_entry(guards, one_shot)
        elif guards.cache_entry is not None and guards.extra_state is not None:
            guards.extra_state.invalidate(guards.cache_entry, one_shot)

    def _leave_out_of_counts(self, convert_frame: Any, edits: Edits) -> None:
        compute_cache_size = expect_function(convert_frame, "compute_cache_size", "frame")

        def real(entries: list[Any]) -> list[Any]:
            return [entry for entry in entries if not hasattr(entry.guard_manager, "_autopatch_uncounted")]

        @edits.replacing(convert_frame, "compute_cache_size")
        def count_real_entries(frame: Any, entries: Any, *total: int) -> Any:
            in_every_region = real(self._native._debug_get_cache_entry_list(frame.f_code))
            if total:
                return compute_cache_size(frame, real(entries), len(in_every_region))
            chain = None  # up to torch 2.12, a linked list
            for entry in in_every_region:
                chain = SimpleNamespace(guard_manager=entry.guard_manager, next=chain)
            return compute_cache_size(frame, chain)

    def _leave_out_of_reasons(self, guards: Any, edits: Edits) -> None:
        get_reason = expect_function(guards, "get_guard_fail_reason", "guard_manager")

        @edits.replacing(guards, "get_guard_fail_reason")
        def reason_of_real_entry(guard_manager: Any, *args: Any, **kwargs: Any) -> Any:
            return "" if hasattr(guard_manager, "_autopatch_uncounted") else get_reason(guard_manager, *args, **kwargs)

    def _invalidate_with_original(self, manager_class: Any, edits: Edits) -> None:
        """Or its one-shot entries would keep the compiled graph alive after its module is gone."""
        invalidate = expect_function(manager_class, "invalidate", "self")

        @edits.replacing(manager_class, "invalidate")
        def invalidate_with_one_shots(manager: Any, *args: Any, **kwargs: Any) -> None:
            for one_shot in getattr(getattr(manager, "guard_manager", None), "_autopatch_one_shots", ()):
                self._invalidate(one_shot, one_shot)
            invalidate(manager, *args, **kwargs)
