"""Where CUDA graphs are warmed up and captured. Three patches have steps here.

`cudagraph-threads`: up to torch 2.12, only the thread that imported `cudagraph_trees` gets the state that it needs.
`capture-turns`: a capture and another thread's tuning wait for each other. `cudagraph-sharing` is in graph_callers.py.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..core import devices, tricks
from ..core.edits import Edits, NotNeeded, expect, expect_function
from ..core.work import Turn
from ..settings.threads import follow_helpers
from . import graph_callers, graph_lanes

_one_at_a_time = Turn()  # one thread's synchronize would spoil another's capture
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
        tricks.pay_for_stash(getattr(trees.local, name))

    @edits.replacing(trees, "get_obj")
    def get_or_make(local: Any, attr_name: str) -> Any:
        if not hasattr(local, attr_name) and not native._is_key_in_tls(attr_name):
            setattr(local, attr_name, state := _THREAD_STATE[attr_name]())
            tricks.stash(attr_name, state)
        return get_obj(local, attr_name)

    wrap_cold_steps(trees, edits)


def for_sharing(trees: Any, edits: Edits) -> None:
    graph_callers.apply(trees, edits)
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
        step = partial(stock, self, *args, **kwargs)
        with ExitStack() as waits:
            if "cudagraph-threads" in cold_step.patches:
                waits.enter_context(_one_at_a_time.take())
            if "capture-turns" in cold_step.patches and name != "__init__":  # that one uses torch.cuda.graph
                waits.enter_context(devices.capturing(self.device_index))
            return graph_lanes.warm_up_or_record(step) if "cudagraph-sharing" in cold_step.patches else step()


def for_users_captures(graphs: Any, edits: Edits) -> None:
    expect(graphs, "graph")
    stock_enter, stock_exit = (expect_function(graphs.graph, name, "self") for name in ("__enter__", "__exit__"))
    under_way: weakref.WeakKeyDictionary[Any, ExitStack] = weakref.WeakKeyDictionary()
    follow_helpers(edits)

    @edits.replacing(graphs.graph, "__enter__")
    def enter(self: Any) -> Any:
        device = getattr(getattr(self, "capture_stream", None), "device_index", 0)
        with ExitStack() as waits:
            waits.enter_context(devices.capturing(device))
            entered = stock_enter(self)
            under_way[self] = waits.pop_all()
        return entered

    @edits.replacing(graphs.graph, "__exit__")
    def leave(self: Any, *exception: Any) -> Any:
        with under_way.pop(self, ExitStack()):
            return stock_exit(self, *exception)
