"""Each thread's CUDA graphs and its count of steps. An ended thread's go to the next new thread."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import defaultdict
from typing import Any

from autopatch.core import unsafe
from autopatch.core.edits import Args, Edits, Kwargs

TREES = "torch._inductor.cudagraph_trees"
_STASHED = "autopatch_graphs"


class ThreadGraphs:
    def __init__(self, *, is_worker: bool) -> None:
        self.is_worker = is_worker
        # What torch keeps in its thread-locals.
        self.state: dict[str, Any] = {"tree_manager_containers": {}, "tree_manager_locks": defaultdict(threading.Lock)}
        self.recordings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # torch's callables
        self.calls = 0  # each call of a compiled function begins a step, unless the thread marks its steps
        self.marks = 0
        self.is_reusable = True  # false once it has a graph that may depend on its thread

    def manager(self, device: int) -> Any:
        return getattr(self.state["tree_manager_containers"].get(device), "tree_manager", None)


class _Thread(threading.local):
    graphs: ThreadGraphs | None = None
    has_inherited = False
    is_stashed = False


_thread = _Thread()
_main = ThreadGraphs(is_worker=False)
_strays = ThreadGraphs(is_worker=False)  # for backward passes of threads that have called no graph
_workers: list[ThreadGraphs] = []
_spare: list[ThreadGraphs] = []


def current(*, will_train: bool = False) -> ThreadGraphs:
    graphs = _thread.graphs or _of_backward_pass() or _take()
    if will_train and not _thread.is_stashed and graphs is _thread.graphs:  # autograd's threads will act for this one
        for name, value in {**graphs.state, _STASHED: graphs}.items():
            unsafe.stash(name, value)
        _thread.is_stashed = True
    tracker = sys.modules[TREES].GenerationTracker
    if type(tracker.generation) is int:  # we count only from the first graph on, so that other programs pay nothing
        tracker.generation = _Generation(tracker.generation)
        graphs.calls += 1
    return graphs


def _of_backward_pass() -> ThreadGraphs | None:
    native = sys.modules["torch"]._C
    if native._current_graph_task_id() == -1:
        return None
    return native._get_obj_in_tls(_STASHED) if native._is_key_in_tls(_STASHED) else _strays


def _take() -> ThreadGraphs:
    torchs = vars(sys.modules[TREES].local)
    if threading.current_thread() is threading.main_thread():
        graphs = _main
        graphs.state |= {name: torchs[name] for name in graphs.state.keys() & torchs}
    else:
        try:
            graphs = _spare.pop()
            _thread.has_inherited = True
        except IndexError:
            _workers.append(graphs := ThreadGraphs(is_worker=True))
        graphs.calls += 1
        graphs.marks = 0
        vars(_thread)["end"] = end = threading.Event()  # any object will do that is freed when the thread ends
        weakref.finalize(end, _hand_on, graphs)
    torchs.update(graphs.state)
    _thread.graphs = graphs
    return graphs


def _hand_on(graphs: ThreadGraphs) -> None:
    if graphs.is_reusable:
        _spare.append(graphs)
    else:
        _workers.remove(graphs)
        graphs.recordings.clear()


def has_inherited() -> bool:
    return _thread.has_inherited


def managers_of_worker() -> list[Any]:
    graphs = _thread.graphs
    return [*map(graphs.manager, graphs.state["tree_manager_containers"])] if graphs and graphs.is_worker else []


class _Generation(int):
    """Counts each thread's calls. They add one to dynamo's generation, in closures that we cannot wrap."""

    def __add__(self, other: int) -> int:
        if graphs := _thread.graphs or _of_backward_pass():
            graphs.calls += 1
        return _Generation(int(self) + other)


def count_steps(trees: Any, edits: Edits) -> None:
    def marks(manager: Any) -> int:
        graphs = manager._autopatch_graphs
        if graphs is _strays:
            return int(trees.MarkStepBox.mark_step_counter)
        # A main thread that has no graphs of its own can only mean its workers' steps.
        return int(graphs.marks or (_main.marks if _main.marks and not _main.recordings else 0))

    def step(manager: Any) -> Any:
        graphs = manager._autopatch_graphs
        return marks(manager) or (trees.GenerationTracker.generation if graphs is _strays else graphs.calls)

    edits.set(trees.CUDAGraphTreeManager, "_autopatch_graphs", _strays)
    edits.set(trees.CUDAGraphTreeManager, "get_curr_generation", step)
    edits.set(trees.CUDAGraphTreeManager, "user_invoked_mark_step", lambda manager: marks(manager) != 0)
    edits.wrap(trees, "CUDAGraphTreeManager.__init__", _note_thread)
    edits.wrap(trees, "mark_step_begin", _mark)
    edits.wrap(trees, "reset_cudagraph_trees", _reset)
    edits.on_undo(lambda: setattr(trees.GenerationTracker, "generation", int(trees.GenerationTracker.generation)))


def _note_thread(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> None:
    manager._autopatch_graphs = current()
    wrapped(*args, **kwargs)


def _mark(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> None:
    wrapped()
    current().marks = sys.modules[TREES].MarkStepBox.mark_step_counter  # no mark has had this number before


def _reset(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> None:
    wrapped()  # it shuts down only this thread's tree managers. The others go with the compiled code
    if _thread.graphs is not None:
        _thread.graphs.recordings.clear()
    for graphs in (_main, *_workers):
        graphs.marks = 0
