"""A graph pool is one of torch's CUDAGraphTreeManagers, with its memory: a thread's own, or one that threads share."""

from __future__ import annotations

import sys
import time
import weakref
from _queue import SimpleQueue  # gevent replaces queue.SimpleQueue
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from autopatch.core import locks
from autopatch.core.locks import Activity, Hold, Lock, run_locked
from autopatch.core.native_threads import start_native_thread
from autopatch.core.scopes import Scope, here, scope_value

from .outputs import call_and_copy

_CONTAINERS = "tree_manager_containers"  # the thread-local in which torch finds a thread's tree managers
_LONGEST_REPLAY = 0.1  # seconds. A call that takes longer is warming up, and may be compiling

ownership = Lock()  # guards which pools there are, and who owns a graph
_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_shared: dict[int, SharedPool] = {}


def calling(graph_id: int) -> Activity:
    def deadline(holder: Hold) -> float:
        """Wait for a call of the same graph and for a capture, but not for another graph's warm-up."""
        is_slow = time.monotonic() - holder.since > _LONGEST_REPLAY
        if is_slow and holder.subject not in (graph_id, None) and not holder.values.get(_CAPTURING):
            return 0
        return locks.SHORT_WAIT

    return Activity("CUDA graph call", deadline, _ADVICE)


_CAPTURING = "is capturing"
_ADVICE = "That call ran without its CUDA graph. If one waits for the other, set AUTOPATCH_DISABLE=cudagraph-sharing."
_SHUTTING_DOWN = Activity("reset", lambda holder: 0, "")


class Pool:
    @ownership.guard
    def __init__(self, trees: Any, device: int, containers: dict[int, Any] | None = None) -> None:
        self.trees = trees
        self.device = device
        self.containers = trees.get_obj(trees.local, _CONTAINERS) if containers is None else containers
        self.lock = Lock()  # held during each call
        self.recorded: dict[int, Any] = {}  # torch's callable, by the id of our graph
        self.must_shut_down = False
        _pools.add(self)

    def call(self, graph: Any, caller: Any, inputs: list[Any]) -> Any:
        """Only its owner calls, so the lock is busy only with a shut-down, or with a call around this one.

        It is no Hold, whose cost would show in every call of a program that has one thread.
        """
        try:
            if not self.lock.acquire(False):
                return graph.model(inputs)
            if graph.owner is not caller or not graph.may_own(caller):  # another thread has come meanwhile
                return graph.call_as_non_owner(caller, inputs)
            return self.callable_for(graph, inputs)(inputs)
        finally:
            try:  # noqa: SIM105, since a signal handler could run inside suppress()
                self.lock.release()
            except RuntimeError:  # we never got it
                pass
            if self.must_shut_down:
                self._shut_down_if_idle()

    def callable_for(self, graph: Any, inputs: list[Any]) -> Any:
        if id(graph) not in self.recorded:
            self.recorded[id(graph)] = graph.cudagraphify(inputs)
            weakref.finalize(graph, _forget, weakref.ref(self), id(graph))
        return self.recorded[id(graph)]

    def shut_down(self) -> None:
        """Free its graphs now, or else leave that to the call in flight."""
        self.must_shut_down = True
        self._shut_down_if_idle()

    def _shut_down_if_idle(self) -> None:
        if self.lock._is_owned():  # we are inside the call in flight
            return
        try:
            if self.lock.acquire(False) and self.must_shut_down:
                self.must_shut_down = False
                run_locked(self.lock, _SHUTTING_DOWN, self._free_graphs)  # a waiter's deadline needs a Hold
        finally:
            try:  # noqa: SIM105
                self.lock.release()
            except RuntimeError:
                pass

    def _free_graphs(self) -> None:
        """The memory goes with the last output that is in it."""
        container = self.containers.pop(self.device, None)
        manager = getattr(container, "tree_manager", None)
        if manager is not None and manager.graph is not None:
            for reference in manager.live_cudagraph_pool_storages_in_curr_execution():
                storage = sys.modules["torch"].UntypedStorage._new_with_weak_ptr(reference)
                storage._autopatch_pool = manager.graph  # an empty graph, whose only use is to hold the memory
            manager.shutdown()
        self.recorded.clear()


def _forget(pool_reference: Callable[[], Pool | None], graph_id: int) -> None:
    if pool := pool_reference():
        pool.recorded.pop(graph_id, None)


@ownership.guard
def reset(trees: Any, stock_reset: Callable[[], None]) -> None:
    for pool in list(_pools):
        pool.shut_down()  # it waits for nothing
    own_containers = vars(trees.local).get(_CONTAINERS)
    if all(pool.containers is own_containers and not pool.must_shut_down for pool in _pools):
        stock_reset()
    else:
        # torch's reset would also turn cached tensors off for the process, under another thread's tree manager.
        trees.MarkStepBox.mark_step_counter = 0


class SharedPool(Pool):
    """One call at a time, on the caller's stream, and the caller gets copies."""

    def __init__(self, trees: Any, device: int) -> None:
        super().__init__(trees, device, containers={})
        torch = sys.modules["torch"]
        self._last_call = torch.Event() if torch.accelerator.is_available() else None
        self._stream: Any = None
        self._cold_steps = SimpleQueue[Callable[[], None] | None]()
        self._has_recorder = False
        self._is_abandoned = False

    @staticmethod
    def of(trees: Any, device: int) -> SharedPool:
        pool = _shared.get(device)
        return pool if pool and not pool._is_abandoned else SharedPool._make(trees, device)

    @staticmethod
    @ownership.guard
    def _make(trees: Any, device: int) -> SharedPool:
        if device not in _shared or _shared[device]._is_abandoned:
            _shared[device] = SharedPool(trees, device)
        return _shared[device]

    def run(self, graph: Any, inputs: list[Any]) -> Any:
        hold = Hold(graph.activity, subject=id(graph))
        try:
            return hold.run(self._replay, hold, graph, inputs)
        finally:
            if self.must_shut_down:
                self._shut_down_if_idle()

    def _replay(self, hold: Hold, graph: Any, inputs: list[Any]) -> Any:
        is_held = hold.acquire(self.lock)
        hold.values[Pool] = self
        if not is_held or self._is_abandoned:
            return graph.model(inputs)
        if self._last_call is not None:
            stream = sys.modules["torch"]._C._accelerator_getStream(self.device)
            if self._stream is not None and stream != self._stream:
                stream.wait_event(self._last_call)
            self._stream = stream
        # Point torch's thread-local at the shared tree manager for this call.
        thread_state = vars(self.trees.local)
        own_containers = thread_state.get(_CONTAINERS)
        try:
            thread_state[_CONTAINERS] = self.containers
            return call_and_copy(graph, self.callable_for(graph, inputs), inputs)
        finally:
            if own_containers is None:
                del thread_state[_CONTAINERS]
            else:
                thread_state[_CONTAINERS] = own_containers
            if self._last_call is not None:
                self._last_call.record(self._stream)

    def _free_graphs(self) -> None:
        if not self._is_abandoned:
            super()._free_graphs()

    def run_on_recorder(self, step: Callable[[], Any]) -> Any:
        """One thread warms up and records: libraries set a thread up at its first call, which no capture allows."""
        torch = sys.modules["torch"]
        scopes = here.scopes
        in_inference_mode = torch.is_inference_mode_enabled()
        outcome = SimpleQueue[tuple[list[Any], BaseException | None]]()

        def as_the_caller() -> None:
            here.scopes = scopes
            setattr(self.trees.local, _CONTAINERS, self.containers)
            try:
                if self._stream is not None:
                    torch.accelerator.set_stream(self._stream)
                with torch.inference_mode(in_inference_mode), torch.no_grad():
                    result = [step()]
            except BaseException as error:
                outcome.put(([], error))
            else:
                outcome.put((result, None))

        try:
            if not self._has_recorder:
                start_native_thread(partial(_serve, self._cold_steps))
                self._has_recorder = True
            self._cold_steps.put(partial(copy_context().run, as_the_caller))
            result, error = outcome.get()  # no deadline: this is the caller's own call
        except BaseException:
            self._is_abandoned = True  # Ctrl-C. The recorder goes on, so nobody else may use this tree manager
            self._cold_steps.put(None)
            raise
        if error is not None:
            raise error
        return result.pop()  # the outputs must die with their call, or torch would record a longer path


def _serve(steps: SimpleQueue[Callable[[], None] | None]) -> None:
    while step := steps.get():
        step()
        del step  # it holds the call's inputs


def warm_up_or_record(step: Callable[[], Any], *, is_capture: bool = False) -> Any:
    pool = scope_value(Pool)
    if not isinstance(pool, SharedPool):
        return Scope({Pool: True}).run(step)  # for graphs within this one
    scope_value(pool.lock).values[_CAPTURING] = is_capture
    return pool.run_on_recorder(step)
