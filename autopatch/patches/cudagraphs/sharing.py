"""Patch `cudagraph-sharing`: any number of threads can call one `reduce-overhead` graph, and each gets its own answer.

Upstream: a graph has one recorded callable for all threads, and each call overwrites the last one's outputs.
Patch: the main thread keeps stock's behaviour while it is a graph's only caller. All other inference goes through the
device's shared pool, and gets copies. A training graph moves to a new thread, or else that thread runs without it.
Fallback: declines if cudagraph_trees has changed shape.
Remove when: torch records a graph for each thread, and its outputs outlast the next call.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from autopatch.core import log, unsafe
from autopatch.core.edits import Edits, expect, expect_function
from autopatch.core.scopes import here, scope_value

from . import cold_steps, pools
from .pools import Pool, SharedPool

_STASHED = "autopatch_caller"
_MOST_MOVES = 2  # each costs a recording
_CALLS_WORTH_A_MOVE = 20


class _Caller:
    """A thread that calls graphs. Autograd's threads act for the one that started the backward pass."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.pools: dict[int, Pool] = {}  # its own, by device
        self.calls = 0  # of compiled functions
        # A worker's answers go to other threads, which may read them after its next call.
        self.gets_copies = self.thread is not threading.main_thread()
        self.trains_without_graphs = False
        self.is_stashed = False

    def reach_backward_passes(self) -> None:
        if self is _thread.caller:
            unsafe.stash(_STASHED, self)
            self.is_stashed = True

    def begin_sharing(self) -> None:
        """What it has returned may be in other threads' hands by now, so its own graphs must never run again."""
        if not self.gets_copies:
            self.gets_copies = True
            for pool in list(self.pools.values()):
                pool.shut_down()


class _Thread(threading.local):
    caller: _Caller | None = None


_thread = _Thread()


def _find_caller() -> _Caller:
    native = sys.modules["torch"]._C
    if native._is_key_in_tls(_STASHED):
        return native._get_obj_in_tls(_STASHED)  # type: ignore[no-any-return]
    caller = _Caller()
    if native._current_graph_task_id() != -1:  # this thread will run others' backward passes too
        caller.gets_copies = True
        caller.trains_without_graphs = True
    else:
        _thread.caller = caller
    return caller


class _Graph:
    """What `cudagraphify_impl` returns."""

    def __init__(self, trees: Any, model: Any, cudagraphify: Callable[[Any], Any], options: dict[str, Any]) -> None:
        self.trees = trees
        self.model = model
        self.cudagraphify = cudagraphify
        self.device = options["device_index"]
        self.is_inference = options["is_inference"]
        self.activity = pools.calling(id(self))
        self.returns_inputs: bool | None = None
        self.owner: _Caller | None = None
        self.moves = 0

    def __call__(self, inputs: list[Any]) -> Any:
        if here.scopes and scope_value(Pool) is not None:  # a graph within a graph, whose outer one records it
            return self.model(inputs)
        caller = _thread.caller or _find_caller()
        only_serves = self.is_inference and caller.gets_copies
        if not caller.is_stashed and not only_serves:
            caller.reach_backward_passes()
        if not self.may_own(caller) or (self.owner is not caller and not self._claim(caller)):
            return self.call_as_non_owner(caller, inputs)
        if self.device not in caller.pools:
            caller.pools[self.device] = Pool(self.trees, self.device)
        return caller.pools[self.device].call(self, caller, inputs)

    def may_own(self, caller: _Caller) -> bool:
        return not (caller.gets_copies if self.is_inference else caller.trains_without_graphs)

    @pools.ownership.guard
    def _claim(self, caller: _Caller) -> bool:
        previous = self.owner
        if previous is not None:
            if self.is_inference or self.moves >= _MOST_MOVES:
                return False
            if previous.thread.is_alive() or previous.calls < _CALLS_WORTH_A_MOVE:
                self.moves += 1
        self.owner = caller
        if previous is not None and self.device in previous.pools:
            previous.pools[self.device].shut_down()
        return True

    def call_as_non_owner(self, caller: _Caller, inputs: list[Any]) -> Any:
        if self.is_inference:
            self.owner = self.owner or caller
            self.owner.begin_sharing()
            caller.begin_sharing()
            return SharedPool.of(self.trees, self.device).run(self, inputs)
        caller.trains_without_graphs = True  # so that the backward pass does not record over passing addresses
        log.warn_once(
            "several threads run one reduce-overhead model with gradients on, so all but one of them run it without "
            "CUDA graphs. If they do not train, use torch.no_grad() or torch.inference_mode()."
        )
        return self.model(inputs)


def apply(trees: Any, edits: Edits) -> None:
    expect(trees, "local", "get_obj", "MarkStepBox", "GenerationTracker", "CUDAGraphTreeManager")
    expect(trees.CUDAGraphTreeManager, "shutdown", "live_cudagraph_pool_storages_in_curr_execution")
    stock = expect_function(trees, "cudagraphify_impl", "model", "inputs", "static_input_idxs")
    stock_reset = expect_function(trees, "reset_cudagraph_trees")
    start_counting = _count_calls_per_thread(trees, edits)

    @edits.replacing(trees, "cudagraphify_impl")
    def cudagraphify(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        start_counting()
        return _Graph(trees, model, lambda inputs: stock(model, inputs, *args, **kwargs), kwargs)

    @edits.replacing(trees, "reset_cudagraph_trees")
    def reset() -> None:
        pools.reset(trees, stock_reset)

    cold_steps.wrap(trees, edits)


def _count_calls_per_thread(trees: Any, edits: Edits) -> Callable[[], None]:
    """Each compiled call lets graphs reuse the last one's memory, even in the middle of another thread's call.

    Counting starts with the first graph, so that other programs' warm calls do not pay for it.
    """
    tracker = trees.GenerationTracker
    stock_generation = expect_function(trees.CUDAGraphTreeManager, "get_curr_generation")
    tracker_class = tracker if isinstance(tracker, type) else type(tracker)  # an instance from torch 2.15
    stock_clear = expect_function(tracker, "clear")

    def count() -> None:
        if _thread.caller is not None:
            _thread.caller.calls += 1

    start_counting = partial(unsafe.watch_increments(count), tracker, "generation")

    def generation() -> Any:
        if trees.MarkStepBox.mark_step_counter or type(tracker.generation) is int:
            return stock_generation()
        return (_thread.caller or _find_caller()).calls

    def clear() -> None:
        """A reset puts a plain 0 there, though graphs that are in use outlive it."""
        was_counting = type(tracker.generation) is not int
        stock_clear()
        if was_counting:
            start_counting()

    edits.set(trees.CUDAGraphTreeManager, "get_curr_generation", staticmethod(generation))
    edits.set(tracker_class, "clear", staticmethod(clear))
    edits.on_undo(lambda: setattr(tracker, "generation", int(tracker.generation)))
    return start_counting
