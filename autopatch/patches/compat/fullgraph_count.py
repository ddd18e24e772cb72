"""Patch `fullgraph-count`: a warm `fullgraph=True` call does not fail with "found no compiled frames".

Upstream: one call at a time counts its frames in a process-wide counter. It switches the counter off twice, and the
second time may hit another thread's count.
Patch: only the thread that counts may switch it off.
Fallback: declines if the counter's setter is missing.
Remove when: torch 2.14 is no longer supported.
"""

from __future__ import annotations

from threading import get_ident
from typing import Any

from autopatch.core.edits import Edits

_OFF = -1


def apply(eval_frame: Any, edits: Edits) -> None:
    counting_thread: int | None = None

    @edits.replacing(eval_frame, "set_fullgraph_compiled_frame_count")
    def swap_own_count(count: int, /) -> Any:
        nonlocal counting_thread
        swap = swap_own_count.__wrapped__
        if not edits.is_on:
            return swap(count)
        if count != _OFF:
            before = swap(count)  # changes nothing while another call counts
            if before == _OFF:
                counting_thread = get_ident()
            return before
        if counting_thread != get_ident():
            return _OFF
        counting_thread = None
        return swap(_OFF)
