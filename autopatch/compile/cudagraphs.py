"""Patch `cudagraph-threads`: mode="reduce-overhead" works on any thread.

Up to torch 2.12, only the thread that imported `cudagraph_trees` gets the state that it needs.
"""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from typing import Any

from ..core import tricks, versions
from ..core.edits import Edits, NotNeeded, expect, expect_function
from ..core.work import Turn
from ..settings.threads import follow_helpers

_capturing = Turn()  # one thread's synchronize would spoil another's capture
_THREAD_STATE: dict[str, Any] = {
    "tree_manager_containers": dict,
    "tree_manager_locks": lambda: defaultdict(threading.Lock),
}


def apply(trees: Any, edits: Edits) -> None:
    if hasattr(trees, "_initialize_tls"):
        raise NotNeeded("each thread gets its state in this torch")
    expect(trees, "CUDAGraphTreeManager", "local")
    get_obj = expect_function(trees, "get_obj", "local", "attr_name")
    native = sys.modules["torch"]._C
    expect(native, "_is_key_in_tls", "_stash_obj_in_tls")
    for name in _THREAD_STATE.keys() & vars(trees.local):  # what the import has stashed for this thread
        _pay_for_stash(getattr(trees.local, name))

    @edits.replacing(trees, "get_obj")
    def get_or_make(local: Any, attr_name: str) -> Any:
        if not hasattr(local, attr_name) and not native._is_key_in_tls(attr_name):
            for name, make in _THREAD_STATE.items():
                setattr(local, name, state := make())
                _pay_for_stash(state)
                native._stash_obj_in_tls(name, state)  # how autograd's threads find it
        return get_obj(local, attr_name)

    follow_helpers(edits)
    for name in ("__init__", "run_eager", "record_function"):
        _one_at_a_time(trees.CUDAGraphTreeManager, name, edits)


def _pay_for_stash(state: object) -> None:
    """In these releases the stash takes no reference, but drops one when its thread ends. That corrupts memory."""
    if versions.STASH_DROPS_A_REFERENCE.holds():
        tricks.add_reference(state)


def _one_at_a_time(manager_class: type, name: str, edits: Edits) -> None:
    method = expect_function(manager_class, name, "self")

    @edits.replacing(manager_class, name)
    def locked(*args: Any, **kwargs: Any) -> Any:
        with _capturing.take():
            return method(*args, **kwargs)
