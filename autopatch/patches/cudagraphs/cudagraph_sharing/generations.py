"""Says when a thread's step ends. torch calls the number of a step its generation, and has one for all threads.

With no marks, each thread's own calls begin its steps. With marks, a thread follows all of them as on stock, unless it
has marked its current step itself.
"""

from typing import Any

import torch

from autopatch.core.edits import Edits
from autopatch.core.shapes import expect
from autopatch.core.steps import Step

from . import threads
from .threads import ThreadGraphs, here

_own_marks: dict[int, int] = {}  # by id of a thread's graphs: its latest `cudagraph_mark_step_begin()`


class _Generation(int):
    """Counts each thread's calls. They add one to dynamo's generation, in closures that we cannot wrap."""

    def __add__(self, other: int) -> int:
        if graphs := here.graphs or threads.of_backward_pass():
            graphs.calls += 1
        return _Generation(int(self) + other)


def count_for_each_thread(trees: Any, edits: Edits) -> None:
    tracker = expect(trees, "local", "MarkStepBox.mark_step_counter", "GenerationTracker")
    marks = trees.MarkStepBox

    @edits.replacing(trees, "CUDAGraphTreeManager.get_curr_generation")
    def get_curr_generation() -> Any:
        """Each graph's call asks this twice, so in the usual case it calls no other function."""
        if type(tracker.generation) is int:  # we count from the first graph on, so other programs pay nothing
            tracker.generation = _Generation(tracker.generation)
        graphs = here.graphs or threads.current()
        if marks.mark_step_counter:  # torch counts marks down from zero
            return _own_marks.get(id(graphs), marks.mark_step_counter)
        return tracker.generation if graphs is threads.of_unknown_thread else graphs.calls

    @edits.replacing(trees, "mark_step_begin")
    def mark_step_begin() -> None:
        mark_step_begin.__wrapped__()
        _own_marks[id(here.graphs or threads.current())] = marks.mark_step_counter

    edits.wrap(trees, "CUDAGraphTreeManager.run_eager", _notice_a_new_step)
    edits.wrap(trees, "CUDAGraphTreeManager.record_function", _notice_a_new_step)
    edits.add(threads.at_thread_end, _forget_own_mark)
    edits.on_undo(lambda: setattr(tracker, "generation", int(tracker.generation)))


def _notice_a_new_step(manager: Any, /, new_inputs: list[Any], function_id: Any) -> Step:
    """Some programs mark a warm-up on the worker, and later call `cudagraph_mark_step_begin()` on another thread.

    If we went on ignoring those marks, the worker's step would never end. So its own mark stops counting once it
    records the same graph again, on inputs that do not come from this step.
    """
    graphs = threads.current()
    latest_mark = torch._inductor.cudagraph_trees.MarkStepBox.mark_step_counter
    if manager.current_node is not None and _own_marks.get(id(graphs), latest_mark) != latest_mark:
        is_repeat = any(node.wrapped_function.id == function_id for node in manager.current_node._path_from_root)
        is_from_this_step = manager.current_node._is_cuda_graph_recorded_tensor
        if is_repeat and not any(is_from_this_step(value) for value in new_inputs if torch.is_tensor(value)):
            _forget_own_mark(graphs)
    return (yield)


def _forget_own_mark(graphs: ThreadGraphs) -> None:
    _own_marks.pop(id(graphs), None)


def forget_marks() -> None:
    if not torch._inductor.cudagraph_trees.MarkStepBox.mark_step_counter:
        _own_marks.clear()
