"""Where CUDA graphs are warmed up and captured. Three patches have steps here.

`cudagraph-threads`: up to torch 2.12, only the thread that imported `cudagraph_trees` gets the state that it needs.
`capture-turns`: a capture and another thread's tuning wait for each other. `cudagraph-sharing` is in graph_callers.py.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import defaultdict
from functools import partial
from typing import Any

from autopatch.core import devices, unsafe
from autopatch.core.edits import Edits, NotNeeded, expect, expect_function
from autopatch.core.locks import Hold, run_locked
from autopatch.patches.config.threads import follow_helpers

from . import pools, sharing

_THREAD_STATE: dict[str, Any] = {
    "tree_manager_containers": dict,
    "tree_manager_locks": lambda: defaultdict(threading.Lock),
}


def for_threads(trees: Any, edits: Edits) -> None:
    if hasattr(trees, "_initialize_tls"):
        raise NotNeeded("each thread gets its state in this torch")
    expect(trees, "local")
    get_obj = expect_function(trees, "get_obj", "local", "attr_name")
    native = sys.modules["torch"]._C
    expect(native, "_is_key_in_tls", "_stash_obj_in_tls")
    for name in _THREAD_STATE.keys() & vars(trees.local):  # what the import has stashed for this thread
        unsafe.pay_for_stash(getattr(trees.local, name))

    @edits.replacing(trees, "get_obj")
    def get_or_make(local: Any, attr_name: str) -> Any:
        if not hasattr(local, attr_name) and not native._is_key_in_tls(attr_name):
            setattr(local, attr_name, state := _THREAD_STATE[attr_name]())
            unsafe.stash(attr_name, state)
        return get_obj(local, attr_name)

    wrap_cold_steps(trees, edits)


def for_sharing(trees: Any, edits: Edits) -> None:
    sharing.apply(trees, edits)
    wrap_cold_steps(trees, edits)


def wrap_cold_steps(trees: Any, edits: Edits) -> None:
    expect(trees, "CUDAGraphTreeManager")
    follow_helpers(edits)
    for name in ("__init__", "run_eager", "record_function"):
        _wrap_cold_step(trees.CUDAGraphTreeManager, name, edits)


def _wrap_cold_step(manager_class: type, name: str, edits: Edits) -> None:
    stock = expect_function(manager_class, name, "self")

    @edits.replacing(manager_class, name)
    def cold_step(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(stock, self, *args, **kwargs)
        if "cudagraph-sharing" in cold_step.patches:
            call = partial(pools.warm_up_or_record, call, is_capture=name == "record_function")
        if cold_step.patches & {"cudagraph-threads", "capture-turns"}:
            # Each step synchronizes, which would spoil another thread's capture.
            device = (*args, *kwargs.values())[0] if name == "__init__" else self.device_index
            call = partial(run_locked, devices.device_lock(device), devices.CAPTURE, call)
        return call()


def for_users_captures(graphs: Any, edits: Edits) -> None:
    """Upstream enters and leaves in two calls. If Ctrl-C lands between them, others wait out one deadline."""
    expect(graphs, "graph")
    stock_enter = expect_function(graphs.graph, "__enter__", "self")
    stock_exit = expect_function(graphs.graph, "__exit__", "self")
    holds: weakref.WeakKeyDictionary[Any, Hold] = weakref.WeakKeyDictionary()
    follow_helpers(edits)

    @edits.replacing(graphs.graph, "__enter__")
    def enter(self: Any) -> Any:
        device = getattr(getattr(self, "capture_stream", None), "device_index", 0)
        hold = holds[self] = Hold(devices.CAPTURE)
        try:
            hold.acquire(devices.device_lock(device))
            return stock_enter(self)
        except BaseException:
            hold.release()
            raise

    @edits.replacing(graphs.graph, "__exit__")
    def leave(self: Any, *exception: Any) -> Any:
        hold = holds.get(self) or Hold(devices.CAPTURE)  # it may have been entered before install()
        return hold.run(stock_exit, self, *exception)
