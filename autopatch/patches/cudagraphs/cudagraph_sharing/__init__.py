"""Patch `cudagraph-sharing`: any number of threads can call one `reduce-overhead` graph, and each gets its own answer.

Upstream: each thread records its own graphs. But any thread's call ends every thread's step, a worker's next step
overwrites the answer that it has handed on, and a new thread begins with no graphs.
Patch: count steps for each thread, and hand an ended thread's graphs to the next (threads.py). Move a worker's
outputs out of its graphs' memory if they are still in use (outputs.py).
Fallback: stands aside on an untested release.
Remove when: torch does those three things.
"""

from __future__ import annotations

import dis
import inspect
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from itertools import pairwise
from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs, expect

from . import outputs, streams, threads

_TORCHS_OWN = ("aten", "inductor", "prims")  # namespaces under `torch.ops`


class _Graph:
    """One compiled graph, for all threads. Each thread's recording of it is freed with it."""

    __slots__ = ("__weakref__", "cudagraphify", "device", "has_custom_ops", "is_inference")
    cudagraphify: Callable[[Any], Any]
    device: int
    has_custom_ops: bool
    is_inference: bool

    def __call__(self, inputs: list[Any]) -> Any:
        own = threads.current(will_train=not self.is_inference)
        call = own.recordings.get(self) or own.recordings.setdefault(self, self.cudagraphify(inputs))
        if not own.is_worker:
            return call(inputs)
        if self.has_custom_ops:
            own.is_reusable = False
        manager = own.manager(self.device)
        outputs.before_call(manager)
        result = call(inputs)
        outputs.after_call(manager or own.manager(self.device))  # a thread's first call makes its manager
        return result


_graphs: weakref.WeakValueDictionary[int, _Graph] = weakref.WeakValueDictionary()  # by id of the compiled code


def apply(trees: Any, edits: Edits) -> None:
    expect(trees, "local", "MarkStepBox", "CUDAGraphTreeManager.live_cudagraph_pool_storages_in_curr_execution")
    threads.count_steps(trees, edits)
    edits.set(trees.CUDAGraphTreeManager, "stream", property(lambda manager: vars(manager)["stream"], streams.assign))
    edits.wrap(trees, "cudagraphify_impl", _shared_graph, "model", "inputs", "static_input_idxs")
    edits.wrap(trees, "CUDAGraphTreeManager.record_function", _record, "new_inputs", "function_id")
    edits.wrap(trees, "CUDAGraphTreeManager.shutdown", outputs.keep_memory)
    edits.wrap(trees, "TreeManagerContainer._finalize_tree_manager", outputs.keep_memory)

    @edits.replacing(Future, "set_result")
    def set_result(self: Any, /, result: Any) -> Any:
        try:
            for manager in threads.managers_of_worker() if edits.is_on else ():
                outputs.before_handing_on(manager, result)
        except Exception as error:  # a device error, which whoever waits for the future must get
            return self.set_exception(error)
        return set_result.__wrapped__(self, result)


def outlast_threads(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """torch keeps each recording in a `threading.local`. We hold the graph too, so that it outlasts a thread."""
    run = wrapped(*args, **kwargs)
    run._autopatch_graph = _graphs[id(args[0])] = _Graph()
    return run


def _shared_graph(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    model, _, *rest = args
    graph = _graphs.get(id(model)) or _Graph()
    graph.cudagraphify = lambda inputs: wrapped(model, inputs, *rest, **kwargs)
    graph.device = kwargs["device_index"]
    graph.is_inference = kwargs["is_inference"]
    if not hasattr(graph, "has_custom_ops"):
        graph.has_custom_ops = _calls_custom_ops(model)
    return graph


def _calls_custom_ops(model: Any) -> bool:
    """A custom op may read its thread's state, and a replay on a later thread would repeat what it read."""
    module = getattr(model, "__globals__", {})  # inductor's generated code, which has a function for each partition
    for function in (model, *module.values()):
        if (inspect.isfunction(function) or inspect.ismethod(function)) and getattr(
            function, "__globals__", None
        ) is module:
            code = function.__code__
            steps = dis.get_instructions(code) if "ops" in code.co_names else ()
            names = [step.argval for step in steps if step.opcode in dis.hasname]
            if any(name == "ops" and library not in _TORCHS_OWN for name, library in pairwise(names)):
                return True
    return False


def _record(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    """If an ended thread did the warm-up, run once more. cuBLAS and cuDNN set each thread up, which ends a capture."""
    inputs, function_id = args
    if threads.has_inherited():
        function = manager.ids_to_funcs[function_id]
        spare = [value.clone() if at in function.mutated_input_idxs else value for at, value in enumerate(inputs)]
        with sys.modules[threads.TREES].preserve_rng_state():
            function.model(spare)
    return wrapped(*args)
