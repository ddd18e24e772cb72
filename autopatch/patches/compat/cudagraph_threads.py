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
from functools import partial
from typing import Any

from autopatch.core import locks, unsafe
from autopatch.core.edits import Args, Edits, Kwargs, expect
from autopatch.core.helpers import follow_helpers
from autopatch.core.locks import Activity, Lock, run_locked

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
    edits.wrap(trees, "get_obj", _get_or_make, "local", "attr_name")
    edits.wrap(trees, "cudagraphify_impl", _for_each_thread, "model", "inputs")
    for step in ("__init__", "run_eager", "record_function"):
        edits.wrap(trees.CUDAGraphTreeManager, step, _record_alone)


def _get_or_make(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    local, name = args
    if not hasattr(local, name) and not sys.modules["torch"]._C._is_key_in_tls(name):
        setattr(local, name, _THREAD_STATE[name]())
        unsafe.stash(name, getattr(local, name))
    return wrapped(local, name)


def _for_each_thread(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    model, _, *rest = args
    own = threading.local()

    def run(inputs: list[Any]) -> Any:
        if not hasattr(own, "call"):
            own.call = wrapped(model, inputs, *rest, **kwargs)
        return own.call(inputs)

    return run


def _record_alone(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    return run_locked(_graph_capture_lock, _RECORDING, partial(wrapped, *args, **kwargs))
