"""Patch `fullgraph-count`: a warm `fullgraph=True` call does not fail with "found no compiled frames".

In torch 2.12 to 2.14, one call at a time counts its frames in a process-wide counter. It switches the counter
off twice, and the second time may hit another thread's count. So only the thread that counts may switch it off.
"""

from __future__ import annotations

import sys
from threading import get_ident
from typing import Any

from ..edits import Edits, NotNeeded, expect_function, is_release

_OFF = -1


def apply(eval_frame: Any, edits: Edits) -> None:
    if not is_release(sys.modules["torch"].__version__, "2.12", "2.13", "2.14"):
        raise NotNeeded("this torch has no process-wide frame count")
    swap = expect_function(eval_frame, "set_fullgraph_compiled_frame_count")
    counting_thread: int | None = None

    @edits.replacing(eval_frame, "set_fullgraph_compiled_frame_count")
    def swap_own_count(count: int) -> Any:
        nonlocal counting_thread
        if count != _OFF:
            before = swap(count)  # changes nothing while another call counts
            if before == _OFF:
                counting_thread = get_ident()
            return before
        if counting_thread != get_ident():
            return _OFF
        counting_thread = None
        return swap(_OFF)
