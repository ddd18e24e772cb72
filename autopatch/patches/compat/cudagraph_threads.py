"""Patch `cudagraph-threads`: `mode="reduce-overhead"` works on any thread.

Upstream: only the thread that imported `cudagraph_trees` has the thread-local state that it needs. Others assert.
Patch: do what torch 2.13 does. Each thread gets that state and its own recordings, and one thread at a time records.
Fallback: declines if `get_obj` or the tree manager has changed shape.
Remove when: torch 2.12 is no longer supported.
"""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from typing import Any

from autopatch.core import locks, unsafe
from autopatch.core.edits import Edits
from autopatch.core.helpers import follow_helpers
from autopatch.core.locks import Activity, Lock, locked
from autopatch.core.shapes import expect
from autopatch.core.steps import Step, answer

_THREAD_STATE: dict[str, Any] = {
    "tree_manager_containers": dict,
    "tree_manager_locks": lambda: defaultdict(threading.Lock),
}
_RECORDING = Activity("CUDA graph's warm-up or recording", lambda holder: locks.LONG_WAIT, "One of them may fail.")
_graph_capture_lock = Lock()


def apply(trees: Any, edits: Edits) -> None:
    expect(sys.modules["torch"]._C, "_is_key_in_tls", "_stash_obj_in_tls")
    for name in _THREAD_STATE.keys() & vars(expect(trees, "local")):  # what the import has stashed for this thread
        unsafe.pay_for_stash(getattr(trees.local, name))
    follow_helpers(edits)
    edits.wrap(trees, "get_obj", _get_or_make)

    def for_each_thread(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Step:
        own = threading.local()

        def run(new_inputs: list[Any]) -> Any:
            if not hasattr(own, "call"):
                own.call = cudagraphify_impl.__wrapped__(model, new_inputs, *args, **kwargs)
            return own.call(new_inputs)

        return answer(run)

    cudagraphify_impl = edits.wrap(trees, "cudagraphify_impl", for_each_thread)
    for step in ("__init__", "run_eager", "record_function"):
        edits.wrap(trees.CUDAGraphTreeManager, step, _record_alone, stays_outermost=True)


def _get_or_make(local: Any, attr_name: str) -> Step:
    if not hasattr(local, attr_name) and not sys.modules["torch"]._C._is_key_in_tls(attr_name):
        setattr(local, attr_name, _THREAD_STATE[attr_name]())
        unsafe.stash(attr_name, getattr(local, attr_name))
    return (yield)


def _record_alone(*args: Any, **kwargs: Any) -> Step:
    return locked(_graph_capture_lock, _RECORDING)
