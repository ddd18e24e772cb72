"""Each thread's CUDA graphs and its count of steps. An ended thread's go to the next new thread."""

import threading
import weakref
from collections import defaultdict
from typing import Any

import torch

from autopatch.core import unsafe
from autopatch.core.edits import Args, Edits, Kwargs, expect

_MOST_IGNORED = 8  # marks of other threads, during a step that keeps growing
_LONGEST_STEP = 500  # graphs that we expect in a step, where no backward pass has shown how long steps are
_FOLLOWS_ALL = 1  # in place of a thread's own mark, which is negative
_STASHED_AS = "autopatch_graphs"


class ThreadGraphs:
    def __init__(self, *, is_worker: bool) -> None:
        self.is_worker = is_worker
        # What torch keeps in its thread-locals.
        self.state: dict[str, Any] = {"tree_manager_containers": {}, "tree_manager_locks": defaultdict(threading.Lock)}
        self.recordings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # torch's callables
        self.calls = 0  # each call of a compiled function begins a step, unless the thread marks its steps
        self.idle_marks = 1  # how many steps in a row it has marked with no graph of its own in between
        self.is_reusable = True  # whether a later thread may take all this over
        self.longest_training_step = 0  # in graphs
        self.ignored_marks: set[int] = set()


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
    return torch._C._get_obj_in_tls(_STASHED_AS) if torch._C._is_key_in_tls(_STASHED_AS) else _strays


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
        weakref.finalize(end, _hand_on, graphs).atexit = False
    torchs.update(graphs.state)
    graphs.calls += 1
    here.graphs = graphs
    return graphs


def lend_to_backward_passes(graphs: ThreadGraphs) -> None:
    for name, value in {**graphs.state, _STASHED_AS: graphs}.items():
        unsafe.stash(name, value)


def _hand_on(graphs: ThreadGraphs) -> None:
    for name in (*graphs.state, _STASHED_AS):
        unsafe.unstash(name)
    _marks.pop(graphs, None)
    if graphs.is_reusable and graphs.recordings:
        _spare.append(graphs)
    else:
        graphs.recordings.clear()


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
    def get_curr_generation(manager: Any) -> Any:
        """Each graph's call asks this twice, so in the usual case it calls no other function."""
        if type(tracker.generation) is int:  # we count from the first graph on, so other programs pay nothing
            tracker.generation = _Generation(tracker.generation)
        graphs = here.graphs or current()
        graphs.idle_marks = 0
        mark = _marks.get(graphs, 0)
        if mark == _FOLLOWS_ALL or graphs is _strays:
            return trees.MarkStepBox.mark_step_counter or tracker.generation  # as on stock
        if _main.idle_marks > 1:  # a main thread that marks steps in which it calls no graph means its workers' steps
            mark = min(mark, _marks.get(_main, 0))  # the later one, since torch counts marks down from zero
        return mark or graphs.calls

    def mark_step_begin(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> None:
        wrapped()
        graphs = here.graphs or current()
        graphs.idle_marks += 1
        _marks[graphs] = trees.MarkStepBox.mark_step_counter

    tracker = expect(trees, "local", "MarkStepBox.mark_step_counter", "GenerationTracker")
    edits.set(trees.CUDAGraphTreeManager, "get_curr_generation", get_curr_generation)
    edits.set(trees.CUDAGraphTreeManager, "user_invoked_mark_step", lambda manager: get_curr_generation(manager) < 0)
    edits.wrap(trees, "mark_step_begin", mark_step_begin)
    edits.wrap(trees, "CUDAGraphTreeManager.run_eager", _extend_step)
    edits.wrap(trees, "CUDAGraphTreeManager.record_function", _extend_step)
    edits.wrap(trees, "reset_cudagraph_trees", _reset)
    edits.on_undo(lambda: setattr(tracker, "generation", int(tracker.generation)))


def _extend_step(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    """A step that goes on gaining graphs while other threads mark steps must be relying on their marks to end it."""
    graphs = current()
    length = len(list(manager.current_node._path_from_root)) if manager.current_node else 0
    if manager.mode.name == "BACKWARD":
        graphs.longest_training_step = max(graphs.longest_training_step, length)
    awaits_backward = manager.running_forwards_with_pending_backwards and graphs not in _marks
    if length <= (graphs.longest_training_step if awaits_backward else _LONGEST_STEP):
        graphs.ignored_marks.clear()
    graphs.ignored_marks.add(torch._inductor.cudagraph_trees.MarkStepBox.mark_step_counter)
    if len(graphs.ignored_marks) > _MOST_IGNORED:
        _marks[graphs] = _FOLLOWS_ALL
    return wrapped(*args, **kwargs)


def _reset(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> None:
    wrapped()  # it shuts down only this thread's tree managers
    _marks.clear()
    for graphs in filter(None, (here.graphs, *_spare)):
        graphs.recordings.clear()
    _spare.clear()
