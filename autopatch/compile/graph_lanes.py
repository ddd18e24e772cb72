"""A lane is one of torch's graph trees, with its memory pool: a thread's own, or one that threads share."""

from __future__ import annotations

import _thread
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import copy_context
from functools import cache, partial
from typing import Any

from ..core.locks import ForkSafeLock
from ..core.work import here

_CONTAINERS = "tree_manager_containers"  # where torch finds a thread's trees

changing = ForkSafeLock()  # which lanes there are, and who owns a graph
_lanes: weakref.WeakSet[Lane] = weakref.WeakSet()
_shared: dict[int, SharedLane] = {}
_in_shared = threading.local()


class Lane:
    def __init__(self, trees: Any, device: int, containers: dict[int, Any] | None = None) -> None:
        self.trees, self.device = trees, device
        self.containers = trees.get_obj(trees.local, _CONTAINERS) if containers is None else containers
        self.lock = threading.RLock()  # held during each call. CUDA does not survive a fork, so this need not
        self.recorded: dict[int, Any] = {}  # torch's callable, by id of our graph
        with changing:
            _lanes.add(self)

    def add(self, graph: Any, inputs: list[Any]) -> Any:
        self.recorded[id(graph)] = call = graph.make(inputs)
        weakref.finalize(graph, _forget, weakref.ref(self), id(graph))
        return call

    def retire(self) -> None:
        """Free its graphs once the call in flight has returned. Its memory goes with the last output that is in it."""
        with self.lock:
            manager = getattr(self.containers.pop(self.device, None), "tree_manager", None)
            if manager is not None and manager.graph is not None:
                for reference in manager.live_cudagraph_pool_storages_in_curr_execution():
                    storage = sys.modules["torch"].UntypedStorage._new_with_weak_ptr(reference)
                    storage._autopatch_pool = manager.graph  # an empty graph, whose only use is to hold the pool
                manager.shutdown()
            self.recorded.clear()


def _forget(lane: Callable[[], Lane | None], graph_id: int) -> None:
    getattr(lane(), "recorded", {}).pop(graph_id, None)


def retire_all(then: Callable[[], None]) -> None:
    with changing, ExitStack() as locks:  # `then` switches off what a new tree needs
        for lane in list(_lanes):
            locks.enter_context(lane.lock)
            lane.retire()
        then()


class SharedLane(Lane):
    """One call at a time, on the caller's stream, and the caller gets copies."""

    def __init__(self, trees: Any, device: int) -> None:
        super().__init__(trees, device, {})
        torch = sys.modules["torch"]
        self._done = torch.Event() if torch.accelerator.is_available() else None
        self._stream: Any = None

    @staticmethod
    def of(trees: Any, device: int) -> SharedLane:
        return _shared.get(device) or _shared.setdefault(device, SharedLane(trees, device))

    def run(self, graph: Any, inputs: list[Any]) -> Any:
        if hasattr(_in_shared, "lane"):  # a graph within a graph, whose outer one records it
            return graph.model(inputs)
        torch, state = sys.modules["torch"], vars(self.trees.local)
        stream: Any = self._done and torch.accelerator.current_stream(self.device)
        with self.lock:
            if self._done and self._stream is not None and stream != self._stream:
                stream.wait_event(self._done)
            own, state[_CONTAINERS], _in_shared.lane, self._stream = (
                state.get(_CONTAINERS),
                self.containers,
                self,
                stream,
            )
            try:
                return _copies(graph, self.recorded.get(id(graph)) or self.add(graph, inputs), inputs)
            finally:
                del state[_CONTAINERS], _in_shared.lane
                if own is not None:
                    state[_CONTAINERS] = own
                if self._done:
                    self._done.record(stream)


def _copies(graph: Any, call: Any, inputs: list[Any]) -> Any:
    """Of the outputs. They keep their strides and what they share, with each other and with the inputs."""
    torch = sys.modules["torch"]
    storage_of, may_return_inputs = torch._C._storage_id, getattr(graph, "returns_inputs", True)
    given = [value for value in inputs if isinstance(value, torch.Tensor)] if may_return_inputs else []
    outputs, theirs = call(inputs), set(map(storage_of, given))
    storages = [storage_of(value) if isinstance(value, torch.Tensor) else None for value in outputs]
    graph.returns_inputs = getattr(graph, "returns_inputs", False) or not theirs.isdisjoint(storages)
    copies, copied = list(outputs), {}
    for place, (value, storage) in enumerate(zip(outputs, storages, strict=True)):
        if storage is None or storage in theirs:
            continue
        if value.is_contiguous() and not value.storage_offset() and storages.count(storage) == 1:
            copies[place] = value.clone()
        else:
            if storage not in copied:
                copied[storage] = value.untyped_storage().clone()
            copies[place] = value.new_empty(0).set_(
                copied[storage], value.storage_offset(), value.shape, value.stride()
            )
    return copies


def warm_up_or_record(step: Callable[[], Any]) -> Any:
    """The shared lane does both on one thread: libraries set a thread up at its first call, which no capture allows."""
    if (lane := getattr(_in_shared, "lane", None)) is None:
        return step()
    torch, works, outcome = sys.modules["torch"], here.works, Future[Any]()
    in_inference_mode = torch.is_inference_mode_enabled()

    def as_the_caller() -> None:
        here.works, _in_shared.lane = works, lane
        setattr(lane.trees.local, _CONTAINERS, lane.containers)
        try:
            if lane._done:
                torch.accelerator.set_stream(lane._stream)
            with torch.inference_mode(in_inference_mode), torch.no_grad():
                outcome.set_result([step()])
        except BaseException as error:
            outcome.set_exception(error)

    _recorder().put(partial(copy_context().run, as_the_caller))
    return outcome.result().pop()  # the outputs must die with their call, or torch would record a longer path


@cache
def _recorder() -> queue.SimpleQueue[Callable[[], None]]:
    def serve() -> None:
        while True:
            tasks.get()()

    tasks = queue.SimpleQueue[Callable[[], None]]()
    _thread.start_new_thread(serve, ())  # not a threading.Thread, since some programs join every one of those
    return tasks
