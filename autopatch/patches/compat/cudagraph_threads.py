"""Patch `cudagraph-threads`: `mode="reduce-overhead"` works on any thread.

Upstream: only the thread that imported `cudagraph_trees` has the thread-local state that it needs. Others assert.
Patch: make that state for each thread at its first use, and let one thread at a time capture on a device.
Fallback: declines if `get_obj` has changed shape.
Remove when: torch 2.12 is no longer supported.
"""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from typing import Any

from autopatch.core import unsafe
from autopatch.core.edits import Edits, expect, expect_function
from autopatch.patches.cudagraphs import cold_steps

_THREAD_STATE: dict[str, Any] = {
    "tree_manager_containers": dict,
    "tree_manager_locks": lambda: defaultdict(threading.Lock),
}


def apply(trees: Any, edits: Edits) -> None:
    expect(trees, "local")
    get_obj = expect_function(trees, "get_obj", "local", "attr_name")
    native = sys.modules["torch"]._C
    expect(native, "_is_key_in_tls", "_stash_obj_in_tls")
    for name in _THREAD_STATE.keys() & vars(trees.local):  # what the import has stashed for this thread
        unsafe.pay_for_stash(getattr(trees.local, name))

    @edits.replacing(trees, "get_obj")
    def get_or_make(local: Any, attr_name: str) -> Any:
        if not hasattr(local, attr_name) and not native._is_key_in_tls(attr_name):
            state = _THREAD_STATE[attr_name]()
            setattr(local, attr_name, state)
            unsafe.stash(attr_name, state)
        return get_obj(local, attr_name)

    cold_steps.wrap(trees, edits)
