"""Each thread's CUDA graphs and its count of steps. An ended thread's go to the next new thread."""

import threading
import weakref
from collections import defaultdict
from typing import Any

import torch

from autopatch.core import unsafe
from autopatch.core.edits import Args, Edits, Kwargs, expect


class ThreadGraphs:
    def __init__(self, *, is_worker: bool) -> None:
        self.is_worker = is_worker
        # What torch keeps in its thread-locals.
        self.state: dict[str, Any] = {"tree_manager_containers": {}, "tree_manager_locks": defaultdict(threading.Lock)}
        self.recordings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # torch's callables
        self.calls = 0  # each call of a compiled function begins a step, unless the thread marks its steps


class _Thread(threading.local):
    graphs: ThreadGraphs | None = None
    has_inherited = False


here = _Thread()
_main = ThreadGraphs(is_worker=False)
_strays = ThreadGraphs(is_worker=False)  # for backward passes of threads that have called no graph
_spare: list[ThreadGraphs] = []
_marks: dict[ThreadGraphs, int] = {}  # each thread's latest `cudagraph_mark_step_begin()`


def current() -> ThreadGraphs:
    return here.graphs or _of_backward_pass() or _take()


def _of_backward_pass() -> ThreadGraphs | None:
    if torch._C._current_graph_task_id() == -1:
        return None
    return torch._C._get_obj_in_tls("autopatch_graphs") if torch._C._is_key_in_tls("autopatch_graphs") else _strays


def _take() -> ThreadGraphs:
    torchs = vars(torch._inductor.cudagraph_trees.local)
    if threading.current_thread() is threading.main_thread():
        graphs = _main
        graphs.state |= torchs
    else:
        try:
            graphs = _spare.pop()
            here.has_inherited = True
        except IndexError:
            graphs = ThreadGraphs(is_worker=True)
        vars(here)["end"] = end = threading.Event()  # any object will do that is freed when the thread ends
        weakref.finalize(end, _hand_on, graphs)
    torchs.update(graphs.state)
    for name, value in {**graphs.state, "autopatch_graphs": graphs}.items():
        unsafe.stash(name, value)  # for autograd's threads
    graphs.calls += 1
    here.graphs = graphs
    return graphs


def _hand_on(graphs: ThreadGraphs) -> None:
    """A custom op may read its thread's state, and a replay on a later thread would repeat what it read."""
    _marks.pop(graphs, None)
    if any(graph.calls_custom_ops for graph in graphs.recordings) or not graphs.state["tree_manager_containers"]:
        graphs.recordings.clear()
    else:
        _spare.append(graphs)


def managers_of_worker() -> list[Any]:
    containers = here.graphs.state["tree_manager_containers"] if here.graphs and here.graphs.is_worker else {}
    return [container.tree_manager for container in containers.values() if container.tree_manager]


class _Generation(int):
    """Counts each thread's calls. They add one to dynamo's generation, in closures that we cannot wrap."""

    def __add__(self, other: int) -> int:
        if graphs := here.graphs or _of_backward_pass():
            graphs.calls += 1
        return _Generation(int(self) + other)


def count_steps(trees: Any, edits: Edits) -> None:
    """Each graph's call asks for the step, so these two functions call no other in the usual case."""

    def get_curr_generation(manager: Any) -> Any:
        if type(tracker.generation) is int:  # we count from the first graph on, so other programs pay nothing
            tracker.generation = _Generation(tracker.generation)
        graphs = here.graphs or current()
        mark = _marks.get(graphs) or (_main in _marks and _mark_for_workers())
        return mark or (tracker.generation if graphs is _strays else graphs.calls)

    def user_invoked_mark_step(manager: Any) -> bool:
        return (here.graphs or current()) in _marks or (_main in _marks and _mark_for_workers() != 0)

    def mark_step_begin(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> None:
        wrapped()
        _marks[here.graphs or current()] = _marks[_strays] = trees.MarkStepBox.mark_step_counter

    tracker = expect(trees, "local", "MarkStepBox.mark_step_counter", "GenerationTracker")
    edits.set(trees.CUDAGraphTreeManager, "get_curr_generation", get_curr_generation)
    edits.set(trees.CUDAGraphTreeManager, "user_invoked_mark_step", user_invoked_mark_step)
    edits.wrap(trees, "mark_step_begin", mark_step_begin)
    edits.wrap(trees, "reset_cudagraph_trees", _reset)
    edits.on_undo(lambda: setattr(tracker, "generation", int(tracker.generation)))


def _mark_for_workers() -> int:
    """A main thread that has no graphs of its own can only mean its workers' steps."""
    return 0 if _main.recordings else _marks.get(_main, 0)


def _reset(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> None:
    wrapped()  # it shuts down only this thread's tree managers. The others go with the compiled code
    _marks.clear()
    if here.graphs is not None:
        here.graphs.recordings.clear()
