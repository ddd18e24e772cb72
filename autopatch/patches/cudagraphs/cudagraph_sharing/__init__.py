"""Patch `cudagraph-sharing`: any number of threads can call one `reduce-overhead` graph, and each gets its own answer.

Upstream: each thread records its own graphs. But any thread's call ends every thread's step, and a worker's next step
overwrites the answer that it has handed on.
Patch: count steps for each thread (generations.py). Copy a worker's outputs out of its graphs' memory if they are still
in use at its next step (outputs.py), or when its pool task ends (pool_tasks.py).
Fallback: stands aside on an untested release, where `cudagraph-copies` takes its place.
Remove when: torch does those two things.
"""

from typing import Any

import torch

from autopatch.core import unsafe
from autopatch.core.edits import Edits
from autopatch.core.steps import Step, answer

from . import generations, outputs, pool_tasks, streams, threads


def apply(trees: Any, edits: Edits) -> None:
    def find_recording(model: Any, inputs: Any, static_input_idxs: Any, **kwargs: Any) -> Step:
        return answer(threads.find_recording(cudagraphify_impl.__wrapped__, model, inputs, static_input_idxs, kwargs))

    generations.count_for_each_thread(trees, edits)
    edits.set(trees.CUDAGraphTreeManager, "stream", streams.CAPTURE_STREAM)
    cudagraphify_impl = edits.wrap(trees, "cudagraphify_impl", find_recording)
    edits.wrap(trees, "reset_cudagraph_trees", _reset)
    edits.wrap(trees, "CUDAGraphTreeManager.shutdown", outputs.keep_memory)
    edits.wrap(trees, "TreeManagerContainer._finalize_tree_manager", outputs.keep_memory)
    owner = trees if hasattr(trees, "_set_cached_tensors_enabled") else torch._C  # the latter from torch 2.16
    edits.wrap(owner, "_set_cached_tensors_enabled", _never_disable)
    replaying = trees.ExecutionState.EXECUTION
    here = threads.here

    @edits.replacing(trees.CUDAGraphTreeManager, "run")
    def run(self: Any, /, new_inputs: list[Any], function_id: Any) -> Any:
        if not edits.is_on:
            return run.__wrapped__(self, new_inputs, function_id)
        if here.may_be_in_new_task:
            pool_tasks.watch()
        if self.current_gen != self.get_curr_generation():
            if (here.graphs or threads.current()).is_worker:
                streams.wait_for_last_step(self)
                if self._current_node is not None and self.can_start_new_generation():
                    outputs.begin_step(self)
            # torch would end the last step here too, but only after a round of checks that takes longer than all ours.
            is_replay = self.path_state is replaying and function_id in self.roots
            if is_replay and not self._current_node.children.get(function_id):
                self.try_end_curr_execution()
        result = run.__wrapped__(self, new_inputs, function_id)
        kept = getattr(self._current_node, "_autopatch_kept", None)
        return result if kept is None else kept.copy(self, function_id, result)


def apply_to_inductor(compile_fx: Any, edits: Edits) -> None:
    """torch imports the trees only inside this function, so we must wrap it earlier."""
    edits.wrap(compile_fx, "cudagraphify", threads.note_graph)


def _never_disable(enabled: bool, /) -> Step:
    """One thread's reset would turn this off for all, and the other threads' graphs would then fail an assertion."""
    return (yield) if enabled else None


def _reset() -> Step:
    """torch shuts down this thread's tree managers, but only if they are in its C++ thread-locals too."""
    graphs = threads.here.graphs
    is_missing = graphs is not None and unsafe.can_unstash() and not torch._C._is_key_in_tls(threads.CONTAINERS)
    try:
        if graphs is not None and is_missing:
            unsafe.stash(threads.CONTAINERS, graphs.state[threads.CONTAINERS])
        yield
    finally:
        if is_missing:
            unsafe.unstash(threads.CONTAINERS)
    generations.forget_marks()
    if graphs is not None:
        graphs.recordings.clear()
