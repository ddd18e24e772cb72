"""Patch `cudagraph-sharing`: any number of threads can call one `reduce-overhead` graph, and each gets its own answer.

Upstream: each thread records its own graphs. But any thread's call ends every thread's step, a worker's next step
overwrites the answer that it has handed on, and a new thread begins with no graphs.
Patch: count steps for each thread, and hand an ended thread's graphs to the next (threads.py). Move a worker's
outputs out of its graphs' memory if they are still in use (outputs.py).
Fallback: stands aside on an untested release.
Remove when: torch does those three things.
"""

import dis
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import pairwise
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakValueDictionary

import torch

from autopatch.core.edits import Args, Edits, Kwargs

from . import outputs, streams, threads

_MOST_RECORDINGS = 32  # of one graph for different weights or sizes, before we stop handing it on


@dataclass(eq=False)
class _Graph:
    """One compiled graph, for all threads. Each thread's recording of it is freed with it."""

    is_pure: bool | None = None  # whether a later thread can replay it. A worker's first call finds out
    piles_up: bool = False  # whether threads keep recording it anew, as when each brings new weights or sizes


_graphs: WeakValueDictionary[int, _Graph] = WeakValueDictionary()  # by id of the compiled code


def apply(trees: Any, edits: Edits) -> None:
    threads.count_steps(trees, edits)
    edits.set(trees.CUDAGraphTreeManager, "stream", streams.CAPTURE_STREAM)
    edits.wrap(trees, "cudagraphify_impl", _find_recording, "model", "inputs", "static_input_idxs")
    edits.wrap(trees, "CUDAGraphTreeManager.record_function", _record, "new_inputs", "function_id")
    edits.wrap(trees, "CUDAGraphTreeManager.shutdown", outputs.keep_memory)
    edits.wrap(trees, "TreeManagerContainer._finalize_tree_manager", outputs.keep_memory)
    # One thread's reset would turn this off for all, and the other threads' graphs would then fail an assertion.
    owner = trees if hasattr(trees, "_set_cached_tensors_enabled") else torch._C  # the latter from torch 2.16
    edits.wrap(owner, "_set_cached_tensors_enabled", lambda wrapped, _, args, kwargs: args[0] and wrapped(True))

    @edits.replacing(trees.CUDAGraphTreeManager, "run", "new_inputs", "function_id")
    def run(self: Any, new_inputs: list[Any], function_id: Any) -> Any:
        if self.current_gen != self.get_curr_generation() and edits.is_on:
            if threads.current().is_worker and self.can_start_new_generation():
                outputs.begin_step(self)
                streams.wait_for_last_step(self)
            # torch would end the last step here too, but only after a round of checks that takes longer than all ours.
            is_replay = self.path_state is trees.ExecutionState.EXECUTION and function_id in self.roots
            if is_replay and not self.current_node.children.get(function_id):
                self.try_end_curr_execution()
        result = run.__wrapped__(self, new_inputs, function_id)
        if hasattr(self._current_node, "_autopatch_kept") and edits.is_on:
            outputs.move_at_once(self.current_node)
        return result

    @edits.replacing(Future, "set_result")
    def set_result(self: Any, /, result: Any) -> Any:
        try:
            for manager in threads.managers_of_worker() if edits.is_on else ():
                outputs.end_task(manager, result)
        except Exception as error:  # a device error, which whoever waits for the future must get
            return self.set_exception(error)
        return set_result.__wrapped__(self, result)


def outlast_threads(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """torch keeps each recording in a `threading.local`. We hold the graph too, so that it outlasts a thread."""
    run = wrapped(*args, **kwargs)
    run._autopatch_graph = _graphs[id(args[0])] = _Graph()
    return run


def _find_recording(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """Inductor asks for this once on each thread, and then calls it with none of our code in between."""
    model, first_inputs, static_input_idxs = args
    graph = _graphs.get(id(model)) or _Graph(is_pure=False)

    def find(inputs: list[Any]) -> Any:
        own = threads.current()
        if graph not in own.recordings:
            own.recordings[graph] = wrapped(model, inputs, static_input_idxs, **kwargs)
            if own is threads.here.graphs and not kwargs["is_inference"]:
                threads.lend_to_backward_passes(own)
        if own.is_worker and graph.is_pure is None:
            # Gradients stay in a training graph's memory, a KV cache is too large for `_record` to copy,
            # and a custom op may read its thread's state.
            updates_state = set(kwargs["mutated_input_idxs"]) & set(static_input_idxs)
            graph.is_pure = kwargs["is_inference"] and not updates_state and not _calls_custom_ops(model)
        if not graph.is_pure or graph.piles_up:
            own.is_reusable = False
        return own.recordings[graph]

    # `backend="cudagraphs"` asks once for all threads, and autograd's threads run the backward passes of many.
    if id(model) not in _graphs or threads.current() is not threads.here.graphs:
        return lambda inputs: find(inputs)(inputs)
    return find(first_inputs)


def _calls_custom_ops(model: Any) -> bool:
    """Look for `ops.NAMESPACE` in inductor's generated module, which has a function for each partition."""
    module = getattr(model, "__globals__", {})
    if "inductor_entry" in module:  # under `cpp_wrapper`, the calls are in C++ code that we cannot see
        return True
    functions = [value for value in (model, *module.values()) if type(value) in (FunctionType, MethodType)]
    codes = [one.__code__ for one in functions if getattr(one, "__globals__", None) is module]
    steps = [step for code in codes if "ops" in code.co_names for step in dis.get_instructions(code)]
    names = [step.argval for step in steps if step.opcode in dis.hasname]
    return any(name == "ops" and after not in ("aten", "inductor", "prims") for name, after in pairwise(names))


def _record(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    """If an ended thread did the warm-up, run once more. cuBLAS and cuDNN set each thread up, which ends a capture."""
    inputs, function_id = args
    function = manager.ids_to_funcs[function_id]
    graph = _graphs.get(id(function.model))
    if threads.here.has_inherited and graph and graph.is_pure:
        earlier = manager.roots if manager.current_node is None else manager.current_node.children
        sizes = [other for other in manager.ids_to_funcs.values() if other.model is function.model]
        graph.piles_up |= len(earlier[function_id]) + len(sizes) > _MOST_RECORDINGS
        weights = set(function.static_input_idxs)  # the code may overwrite any other input
        copy = torch._inductor.utils.clone_preserve_strides
        spare = [copy(one) if torch.is_tensor(one) and at not in weights else one for at, one in enumerate(inputs)]
        with torch._inductor.cudagraph_trees.preserve_rng_state():
            function.model(spare)
    return wrapped(*args)
