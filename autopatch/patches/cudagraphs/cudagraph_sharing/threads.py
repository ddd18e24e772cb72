"""Each thread's tree managers and recordings."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from autopatch.core import unsafe, versions
from autopatch.core.steps import Step

# What torch keeps in its thread-locals. Each is a dict by device.
CONTAINERS = "tree_manager_containers"
LOCKS = "tree_manager_locks"
_STASHED_AS = "autopatch_graphs"


class Graph:
    """One compiled graph, for all threads. Each thread's recording of it is freed with it."""

    def __init__(self, *, is_inductors: bool) -> None:
        self.is_inductors = is_inductors


class ThreadGraphs:
    def __init__(self, *, is_worker: bool) -> None:
        self.is_worker = is_worker
        self.state: dict[str, Any] = {CONTAINERS: {}, LOCKS: defaultdict(threading.Lock)}
        # By device: the callable that torch has made for each graph.
        self.recordings: defaultdict[int, weakref.WeakKeyDictionary[Graph, Any]] = defaultdict(
            weakref.WeakKeyDictionary
        )
        self.calls = 1  # each call of a compiled function begins a step, unless the program marks its steps


class _Thread(threading.local):
    graphs: ThreadGraphs | None = None
    may_be_in_new_task = True  # see pool_tasks.py


here = _Thread()
graphs_by_code: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()  # by id of the compiled code
of_unknown_thread = ThreadGraphs(is_worker=False)  # for backward passes of threads that have called no graph

# Patches add their steps to these. The first gets the graph, its compiled code, its static inputs and torch's options.
before_recording: list[Callable[[ThreadGraphs, Graph, Any, Any, dict[str, Any]], None]] = []
at_thread_end: list[Callable[[ThreadGraphs], None]] = []


def current() -> ThreadGraphs:
    return here.graphs or of_backward_pass() or _make()


def of_backward_pass() -> ThreadGraphs | None:
    if torch._C._current_graph_task_id() == -1:
        return None
    return torch._C._get_obj_in_tls(_STASHED_AS) if torch._C._is_key_in_tls(_STASHED_AS) else of_unknown_thread


def _make() -> ThreadGraphs:
    torchs = vars(torch._inductor.cudagraph_trees.local)
    graphs = ThreadGraphs(is_worker=threading.current_thread() is not threading.main_thread())
    if graphs.is_worker:
        vars(here)["end"] = end = threading.Event()  # any object will do that is freed when the thread ends
        weakref.finalize(end, _end_thread, graphs).atexit = False
    else:
        graphs.state |= torchs
    torchs.update(graphs.state)
    here.graphs = graphs
    return graphs


def _end_thread(graphs: ThreadGraphs) -> None:
    for name in (*graphs.state, _STASHED_AS):
        unsafe.unstash(name)
    for step in at_thread_end:
        step(graphs)
    graphs.recordings.clear()


def note_graph(model: Any, *args: Any, **kwargs: Any) -> Step:
    """A step of inductor's `cudagraphify`, whose result lives as long as the compiled code is in use."""
    run = yield
    run._autopatch_graph = graphs_by_code[id(model)] = Graph(is_inductors=True)
    return run


def find_recording(make: Any, model: Any, first_inputs: Any, static_inputs: Any, options: dict[str, Any]) -> Any:
    """Inductor asks for this once on each thread, and then calls it with none of our code in between."""
    graph = graphs_by_code.get(id(model)) or Graph(is_inductors=False)
    device = options["device_index"]

    def find(inputs: list[Any]) -> Any:
        own = current()
        if graph not in own.recordings[device]:
            for step in before_recording:
                step(own, graph, model, static_inputs, options)
        if graph not in own.recordings[device]:  # a step may have found an ended thread's
            own.recordings[device][graph] = make(model, inputs, static_inputs, **options)
            if own is here.graphs and not options["is_inference"]:
                _reach_backward_passes(own)
        return own.recordings[device][graph]

    # Older releases and `backend="cudagraphs"` ask once for all threads. Autograd's threads serve many threads.
    if versions.CUDA_GRAPHS_ON_ONE_THREAD.holds() or not graph.is_inductors or current() is not here.graphs:
        return lambda inputs: find(inputs)(inputs)
    return find(first_inputs)


def _reach_backward_passes(graphs: ThreadGraphs) -> None:
    for name, value in {**graphs.state, _STASHED_AS: graphs}.items():
        unsafe.stash(name, value)
