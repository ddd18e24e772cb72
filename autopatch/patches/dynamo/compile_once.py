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
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from autopatch.core import versions
from autopatch.core.edits import Edits, expect
from autopatch.core.locks import after_fork
from autopatch.core.scopes import Scope, own_scopes, scope_value
from autopatch.patches.fx import traces

from . import compile_events
from .one_shot_entries import OneShotEntries

_DEFAULT_REGION = -1


class _Lookup(NamedTuple):
    """What dynamo's lookup goes by, besides the guards."""

    backend: Any
    region: int

    def would_find(self, entry: _Lookup) -> bool:
        return entry.region in (self.region, _DEFAULT_REGION) and (
            entry.backend is self.backend
            or (type(entry.backend) is type(self.backend) and entry.backend == self.backend)
        )


class _Compiles:
    """But for `lookup_scope`, used only under `compile_lock`."""

    def start(self, convert_frame: Any, native: Any, edits: Edits) -> None:
        self._dynamo = convert_frame
        self.one_shots = OneShotEntries(convert_frame, native, edits)
        self._entries = native._debug_get_cache_entry_list
        self._edits = edits
        self.current_region = getattr(native, "get_eval_frame_isolate_recompiles_id", lambda: _DEFAULT_REGION)
        self._set_lru = getattr(native, "_set_lru_cache", None)  # from torch 2.10
        self.forget()

    def lookup_scope(self, callback: Any) -> Scope:
        """Before the lock, because up to torch 2.14 another thread's call changes the region while this one waits."""
        return Scope({_Lookup: _Lookup(_backend_of(callback), self.current_region())})

    def reuse_or(self, convert: Callable[[], Any], frame: Any) -> Any:
        lookup = scope_value(_Lookup, among=own_scopes())
        # With compiler collectives, a rank that skipped a compile would leave the others waiting.
        if lookup is None or self._dynamo.config.enable_compiler_collectives:
            return convert()
        self.wait_until_filed()
        self.one_shots.invalidate_used(frame.f_code)
        if found := self._find(frame, lookup):
            code, guards, compile_id = found
            compile_events.note_shared(frame)
            one_shot = self.one_shots.make(guards)
            label = f"Torch-Compiled Region: {compile_id}"
            return self._dynamo.wrap_guarded_code(self._dynamo.GuardedCode(code, one_shot, compile_id, label))
        result = convert()
        if result.guarded_code is not None:
            self._note(frame, result.guarded_code, lookup)
        return result

    def forget(self) -> None:
        self._unfiled: tuple[Any, Any, int] | None = None  # the newest result and its frame's code, weakly; its thread
        self._lent: set[tuple[int, int, int]] = set()

    def _note(self, frame: Any, guarded_code: Any, lookup: _Lookup) -> None:
        guarded_code.guard_manager._autopatch_lookup = lookup
        self._unfiled = weakref.ref(guarded_code), weakref.ref(frame.f_code), threading.get_ident()
        self._lent.clear()

    def wait_until_filed(self) -> None:
        """Dynamo's C code files a result in the cache a moment after the lock is released."""
        deadline = time.monotonic() + 2  # in case an interrupt made that thread drop the result
        while not self._is_filed() and time.monotonic() < deadline:
            time.sleep(0.0002)
        self._unfiled = None

    def _is_filed(self) -> bool:
        if self._unfiled is None or self._unfiled[2] == threading.get_ident():
            return True
        result = self._unfiled[0]()
        code = self._unfiled[1]()
        if result is None or code is None:
            return True
        return any(entry.guard_manager is result.guard_manager for entry in self._entries(code))

    def _find(self, frame: Any, lookup: _Lookup) -> Any:
        entries = [
            (filed.region != lookup.region, entry)
            for entry in self._entries(frame.f_code)
            if (filed := getattr(entry.guard_manager, "_autopatch_lookup", None)) and lookup.would_find(filed)
        ]
        for _, entry in sorted(entries, key=lambda pair: pair[0]):
            guards = entry.guard_manager
            code = entry.code
            if code is not None and guards.check(frame.f_locals):
                loan = threading.get_ident(), id(code), traces.ended
                # If the same miss keeps coming, dynamo's lookup disagrees with ours, and it wins.
                if loan not in self._lent or self._stop_reordering():
                    self._lent.add(loan)
                    return code, guards, entry.compile_id
        return None

    def _stop_reordering(self) -> bool:
        """A hit moves its entry to the front, so a lookup on another thread can pass it by. True the first time."""
        set_lru = self._set_lru
        self._set_lru = None
        if set_lru is not None:
            set_lru(False)
            self._edits.on_undo(lambda: set_lru(True))
            self._lent.clear()
        return set_lru is not None


compiles = _Compiles()
after_fork(compiles.forget)


def prepare(convert_frame: Any, edits: Edits) -> None:
    versions.TESTED["torch"].or_untested()
    expect(convert_frame, "GuardedCode", "wrap_guarded_code")
    native = sys.modules["torch"]._C._dynamo.eval_frame
    expect(native, "_debug_get_cache_entry_list")
    compiles.start(convert_frame, native, edits)


def _backend_of(callback: Any) -> Any:
    link = (
        "_torchdynamo_orig_backend" if hasattr(callback, "_torchdynamo_orig_backend") else "_torchdynamo_orig_callable"
    )
    while hasattr(callback, link):
        callback = getattr(callback, link)
    return callback
