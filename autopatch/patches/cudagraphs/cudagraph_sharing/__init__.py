"""Patch `cudagraph-sharing`: any number of threads can call one `reduce-overhead` graph, and each gets its own answer.

Upstream: each thread records its own graphs. But any thread's call ends every thread's step, a worker's next step
overwrites the answer that it has handed on, and a new thread begins with no graphs.
Patch: count steps for each thread, and hand an ended thread's graphs to the next (threads.py). Move a worker's
outputs out of its graphs' memory if they are still in use (outputs.py).
Fallback: stands aside on an untested release.
Remove when: torch does those three things.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs, expect

from . import outputs, threads


class _Graph:
    """One compiled graph, for all threads. Each thread's recording of it is freed with it."""

    __slots__ = ("__weakref__", "cudagraphify", "device", "is_inference")
    cudagraphify: Callable[[Any], Any]
    device: int
    is_inference: bool

    def __call__(self, inputs: list[Any]) -> Any:
        own = threads.current(will_train=not self.is_inference)
        call = own.recordings.get(self) or own.recordings.setdefault(self, self.cudagraphify(inputs))
        if not own.is_worker:
            return call(inputs)
        outputs.before_call(own.manager(self.device))
        result = call(inputs)
        outputs.after_call(own.manager(self.device))
        return result


_graphs: weakref.WeakValueDictionary[int, _Graph] = weakref.WeakValueDictionary()  # by id of the compiled code


def apply(trees: Any, edits: Edits) -> None:
    expect(trees, "local", "MarkStepBox", "CUDAGraphTreeManager.live_cudagraph_pool_storages_in_curr_execution")
    threads.count_steps(trees, edits)
    edits.wrap(trees, "cudagraphify_impl", _shared_graph, "model", "inputs", "static_input_idxs")
    edits.wrap(trees, "CUDAGraphTreeManager.record_function", _record, "new_inputs", "function_id")
    edits.wrap(trees, "CUDAGraphTreeManager.shutdown", outputs.keep_memory)
    edits.wrap(trees, "TreeManagerContainer._finalize_tree_manager", outputs.keep_memory)

    @edits.replacing(Future, "set_result")
    def set_result(self: Any, /, result: Any) -> Any:
        try:
            for manager in threads.managers_of_worker() if edits.is_on else ():
                outputs.before_handing_on(manager, result)
        except Exception as error:  # from the device. Whoever waits for the future must hear of it
            return self.set_exception(error)
        return set_result.__wrapped__(self, result)


def apply_to_compile_fx(compile_fx: Any, edits: Edits) -> None:
    edits.wrap(compile_fx, "cudagraphify", _outlast_threads, "model")


def _outlast_threads(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """torch's function holds its callables only in a `threading.local`."""
    run = wrapped(*args, **kwargs)
    run._autopatch_graph = _graphs[id(args[0])] = _Graph()
    return run


def _shared_graph(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    model, _, *rest = args
    graph = _graphs.get(id(model)) or _Graph()
    graph.cudagraphify = lambda inputs: wrapped(model, inputs, *rest, **kwargs)
    graph.device = kwargs["device_index"]
    graph.is_inference = kwargs["is_inference"]
    return graph


def _record(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    """An earlier thread may have done the warm-up. cuBLAS and cuDNN set each thread up, which no capture allows."""
    inputs, function_id = args
    if threads.has_inherited():
        function = manager.ids_to_funcs[function_id]
        spare = [value.clone() if at in function.mutated_input_idxs else value for at, value in enumerate(inputs)]
        with sys.modules[threads.TREES].preserve_rng_state():
            function.model(spare)
    return wrapped(*args)
