"""Patch `cudagraph-sharing`: any number of threads can call one `reduce-overhead` graph, and each gets its own answer.

A graph stays with its first caller, exactly as on stock, until a second thread calls it. From then on inference goes
through the device's shared lane. A training graph moves to the new thread, or else that thread runs without it.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from ..core import problems, tricks
from ..core.edits import Edits, expect, expect_function
from . import graph_lanes
from .graph_lanes import Lane, SharedLane

_STASHED = "autopatch_caller"
_MOST_MOVES = 2  # each costs a recording
_CALLS_WORTH_A_MOVE = 20


class _Caller:
    """A thread that calls graphs. Autograd's threads act for the one that started the backward pass."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.lanes: dict[int, Lane] = {}
        self.calls = 0  # of compiled functions
        self.serves = self.trains_without_graphs = False

    def begin_serving(self) -> None:
        """What it has returned may be in other threads' hands by now, so its own graphs must never run again."""
        if not self.serves:
            self.serves = True
            for lane in list(self.lanes.values()):
                lane.retire()


class _Thread(threading.local):
    caller: _Caller | None = None


_thread = _Thread()


def _find_caller() -> _Caller:
    native = sys.modules["torch"]._C
    if _thread.caller is None and native._is_key_in_tls(_STASHED):
        return native._get_obj_in_tls(_STASHED)  # type: ignore[no-any-return]
    if (caller := _thread.caller) is None:
        caller = _Caller()
        if native._current_graph_task_id() != -1:  # this thread will run others' backward passes too
            caller.serves = caller.trains_without_graphs = True
        else:
            tricks.stash(_STASHED, caller)
            _thread.caller = caller
    return caller


class _Graph:
    def __init__(self, trees: Any, model: Any, make: Callable[[Any], Any], facts: dict[str, Any]) -> None:
        self.trees, self.model, self.make = trees, model, make
        self.device, self.is_inference = facts["device_index"], facts["is_inference"]
        self.owner: _Caller | None = None
        self.moves = 0

    def __call__(self, inputs: list[Any]) -> Any:
        caller = _thread.caller or _find_caller()
        if caller.serves if self.is_inference else caller.trains_without_graphs:
            return self._as_guest(caller, inputs)
        if self.owner is not caller and not self._claim(caller):
            return self._as_guest(caller, inputs)
        if (lane := caller.lanes.get(self.device)) is None:
            lane = caller.lanes[self.device] = Lane(self.trees, self.device)
        with lane.lock:
            if self.owner is caller and not (self.is_inference and caller.serves):  # it may have changed meanwhile
                return (lane.recorded.get(id(self)) or lane.add(self, inputs))(inputs)
        return self._as_guest(caller, inputs)

    def _claim(self, caller: _Caller) -> bool:
        with graph_lanes.changing:
            if (before := self.owner) is not None:
                if self.is_inference or self.moves >= _MOST_MOVES:
                    return False
                self.moves += before.thread.is_alive() or before.calls < _CALLS_WORTH_A_MOVE
            self.owner = caller
        if before is not None and (lane := before.lanes.get(self.device)):
            lane.retire()
        return True

    def _as_guest(self, caller: _Caller, inputs: list[Any]) -> Any:
        if self.is_inference:
            self.owner = self.owner or caller
            self.owner.begin_serving()
            caller.begin_serving()
            return SharedLane.of(self.trees, self.device).run(self, inputs)
        caller.trains_without_graphs = True  # so that the backward pass does not record over passing addresses
        problems.warn_once(
            "several threads run one reduce-overhead model with gradients on, so all but one of them run it without "
            "CUDA graphs. If they do not train, use torch.no_grad() or torch.inference_mode()."
        )
        return self.model(inputs)


def apply(trees: Any, edits: Edits) -> None:
    expect(trees, "local", "get_obj", "MarkStepBox", "GenerationTracker", "CUDAGraphTreeManager")
    expect(trees.CUDAGraphTreeManager, "shutdown", "live_cudagraph_pool_storages_in_curr_execution")
    stock = expect_function(trees, "cudagraphify_impl", "model", "inputs", "static_input_idxs")
    stock_reset = expect_function(trees, "reset_cudagraph_trees")
    count_calls = _count_calls_per_thread(trees, edits)

    @edits.replacing(trees, "cudagraphify_impl")
    def cudagraphify(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        count_calls()
        return _Graph(trees, model, lambda inputs: stock(model, inputs, *args, **kwargs), kwargs)

    @edits.replacing(trees, "reset_cudagraph_trees")
    def reset() -> None:
        graph_lanes.retire_all(then=stock_reset)


def _count_calls_per_thread(trees: Any, edits: Edits) -> Callable[[], None]:
    """Each compiled call lets graphs reuse the last one's memory, even in the middle of another thread's call."""
    tracker, marks, manager = trees.GenerationTracker, trees.MarkStepBox, trees.CUDAGraphTreeManager
    stock = expect_function(manager, "get_curr_generation")

    def count() -> None:
        if (caller := _thread.caller) is not None:
            caller.calls += 1

    def generation() -> Any:
        if marks.mark_step_counter or type(tracker.generation) is int:
            return stock()
        return (_thread.caller or _find_caller()).calls

    edits.set(manager, "get_curr_generation", staticmethod(generation))
    edits.on_undo(lambda: setattr(tracker, "generation", int(tracker.generation)))
    return partial(tricks.watch_increments(count), tracker, "generation")
