"""Patch `cudagraph-threads`: mode="reduce-overhead" works on any thread.

Up to torch 2.12, only the thread that imported `cudagraph_trees` gets the state that it needs.
"""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from typing import Any

from ..edits import Edits, NotNeeded, expect, expect_function
from ..locks import ForkSafeLock

_capturing = ForkSafeLock()  # one thread's synchronize would spoil another's capture
_THREAD_STATE: dict[str, Any] = {
    "tree_manager_containers": dict,
    "tree_manager_locks": lambda: defaultdict(threading.Lock),
}


def apply(trees: Any, edits: Edits) -> None:
    if hasattr(trees, "_initialize_tls"):
        raise NotNeeded("each thread gets its state in this torch")
    expect(trees, "CUDAGraphTreeManager")
    get_obj = expect_function(trees, "get_obj", "local", "attr_name")
    native = sys.modules["torch"]._C
    expect(native, "_is_key_in_tls", "_stash_obj_in_tls")

    @edits.replacing(trees, "get_obj")
    def get_or_make(local: Any, attr_name: str) -> Any:
        if not hasattr(local, attr_name) and not native._is_key_in_tls(attr_name):
            for name, make in _THREAD_STATE.items():
                setattr(local, name, make())
                native._stash_obj_in_tls(name, getattr(local, name))  # how autograd's threads find it
        return get_obj(local, attr_name)

    for name in ("__init__", "run_eager", "record_function"):
        _one_at_a_time(trees.CUDAGraphTreeManager, name, edits)


def _one_at_a_time(manager_class: type, name: str, edits: Edits) -> None:
    method = expect_function(manager_class, name, "self")

    @edits.replacing(manager_class, name)
    def locked(*args: Any, **kwargs: Any) -> Any:
        with _capturing:
            return method(*args, **kwargs)
