"""Patch `cudagraph-reuse`: a new thread takes over the CUDA graphs of one that has ended.

Upstream: each thread begins with no graphs. A server with a thread for each request warms up at every request.
Patch: keep an ended worker's tree manager for each device, and give it to the next thread that calls a graph there.
We keep it only if we can see that none of its graphs depends on its thread.
Fallback: stands aside with `cudagraph-sharing`.
Remove when: torch shares recordings between threads.
"""

import dis
import weakref
from collections import defaultdict
from itertools import pairwise
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from autopatch.core.edits import Edits
from autopatch.core.steps import Step

from .cudagraph_sharing import threads
from .cudagraph_sharing.threads import CONTAINERS, LOCKS, Graph, ThreadGraphs

_MOST_RECORDINGS = 32  # of one graph for different weights or sizes, before we stop reusing it


class _Left(NamedTuple):
    """What an ended thread had on one device."""

    container: Any
    lock: Any
    recordings: Any


_left: defaultdict[int, list[_Left]] = defaultdict(list)  # by device
_is_reusable: weakref.WeakKeyDictionary[Graph, bool] = weakref.WeakKeyDictionary()
_piling_up: weakref.WeakSet[Graph] = weakref.WeakSet()  # graphs that threads keep recording anew
_must_drop: weakref.WeakKeyDictionary[ThreadGraphs, set[int]] = weakref.WeakKeyDictionary()  # each thread's devices


def apply(trees: Any, edits: Edits) -> None:
    edits.add(threads.before_recording, _take_over)
    edits.add(threads.at_thread_end, _keep)
    edits.wrap(trees, "CUDAGraphTreeManager.record_function", _set_thread_up)
    edits.wrap(trees, "reset_cudagraph_trees", _reset)
    edits.on_undo(_left.clear)


def _take_over(own: ThreadGraphs, graph: Graph, model: Any, static_inputs: Any, options: dict[str, Any]) -> None:
    device = options["device_index"]
    if not own.is_worker:
        return
    if graph not in _is_reusable:
        _is_reusable[graph] = graph.is_inductors and _depends_on_no_thread(model, static_inputs, options)
    if not _is_reusable[graph]:
        _must_drop.setdefault(own, set()).add(device)
    elif device not in own.state[CONTAINERS] and _left[device]:
        try:
            left = _left[device].pop()
        except IndexError:  # another new thread was first
            return
        own.state[CONTAINERS][device] = left.container
        own.state[LOCKS][device] = left.lock
        own.recordings[device] = left.recordings
        if (manager := left.container.tree_manager) is not None:
            manager.current_gen = 0  # no thread counts that number, so its first call here begins a step
            manager._autopatch_is_reused = True


def _keep(graphs: ThreadGraphs) -> None:
    for device, recordings in graphs.recordings.items():
        container = graphs.state[CONTAINERS].get(device)
        is_reusable = device not in _must_drop.get(graphs, ()) and _piling_up.isdisjoint(list(recordings))
        if container is not None and recordings and is_reusable:
            _left[device].append(_Left(container, graphs.state[LOCKS][device], recordings))


def _depends_on_no_thread(model: Any, static_inputs: Any, options: dict[str, Any]) -> bool:
    """Gradients stay in a training graph's memory, and a KV cache is too large for `_set_thread_up` to copy."""
    updates_state = set(options.get("mutated_input_idxs", static_inputs)) & set(static_inputs)
    return bool(options["is_inference"]) and not updates_state and not _may_call_custom_ops(model)


def _may_call_custom_ops(model: Any) -> bool:
    """A custom op may read its thread's state. We look for `ops.NAMESPACE` in each function of inductor's module."""
    if type(model) not in (FunctionType, MethodType):
        return True
    module = model.__globals__
    if "inductor_entry" in module:  # under `cpp_wrapper`, the calls are in C++ code that we cannot see
        return True
    functions = [value for value in (model, *module.values()) if type(value) in (FunctionType, MethodType)]
    codes = [one.__code__ for one in functions if getattr(one, "__globals__", None) is module]
    steps = [step for code in codes if "ops" in code.co_names for step in dis.get_instructions(code)]
    names = [step.argval for step in steps if step.opcode in dis.hasname]
    return any(name == "ops" and after not in ("aten", "inductor", "prims") for name, after in pairwise(names))


def _set_thread_up(manager: Any, /, new_inputs: list[Any], function_id: Any) -> Step:
    """If an ended thread did the warm-up, run once more. cuBLAS and cuDNN set each thread up, which ends a capture."""
    function = manager.ids_to_funcs[function_id]
    graph = threads.graphs_by_code.get(id(function.model))
    if hasattr(manager, "_autopatch_is_reused") and graph is not None and _is_reusable.get(graph):
        earlier = manager.roots if manager.current_node is None else manager.current_node.children
        sizes = [other for other in manager.ids_to_funcs.values() if other.model is function.model]
        if len(earlier[function_id]) + len(sizes) > _MOST_RECORDINGS:  # as when each thread brings new weights
            _piling_up.add(graph)
        _run_on_copies(function, new_inputs, manager.device_index)
    return (yield)


def _run_on_copies(function: Any, inputs: list[Any], device: int) -> None:
    weights = set(function.static_input_idxs)  # the code may overwrite any other input
    copy = torch._inductor.utils.clone_preserve_strides
    copies = [copy(one) if torch.is_tensor(one) and at not in weights else one for at, one in enumerate(inputs)]
    # This keeps the random state of the current device, so that must be the graph's.
    with torch.accelerator.device_index(device), torch._inductor.cudagraph_trees.preserve_rng_state():
        function.model(copies)


def _reset() -> Step:
    yield
    _left.clear()
