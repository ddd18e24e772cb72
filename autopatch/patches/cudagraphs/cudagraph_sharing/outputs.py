"""Moves a worker's outputs out of its graphs' memory, which its next step overwrites.

An output that is found in use may be in another thread's hands already, so moving it synchronizes the device. From then
on, and as long as it goes on outliving its step, that output is moved as soon as it is made, when nobody else has it.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import islice
from typing import Any
from weakref import WeakSet

import torch

from autopatch.core import log
from autopatch.core.edits import Args, Kwargs

_PATIENCE = 64  # steps for which we go on moving an output at once, after it was last found in use
_MOST_PARTS = 2000  # of an answer that we search for tensors. It may be huge, or contain itself
_Output = tuple[Any, int, Any]  # a node of torch's tree, the index of one of its outputs, and that output's storage


@dataclass
class _Kept:
    """The outputs of one node that have lately outlived their step."""

    indices: set[int] = field(default_factory=set)
    steps_left: int = _PATIENCE
    of_last_step: WeakSet[Any] = field(default_factory=WeakSet)


def begin_step(manager: Any) -> None:
    _move_those_in_use(manager, vars(manager).pop("_autopatch_answers", ()))


def end_task(manager: Any, answer: Any) -> None:
    """A backward pass may yet need a training output at its address. So such an answer moves only at the next step."""
    if manager.current_node is not None and type(manager.mode).FORWARD in manager.id_to_mode.values():
        parts = [answer]
        for part in parts:  # the list grows as we go
            if isinstance(part, (list, tuple, dict)):
                parts += islice(part.values() if isinstance(part, dict) else part, _MOST_PARTS - len(parts))
            elif isinstance(part, torch.Tensor) and torch._C._has_storage(part):
                vars(manager).setdefault("_autopatch_answers", WeakSet()).add(part.untyped_storage())
    _move_those_in_use(manager, ())


def _move_those_in_use(manager: Any, answers: Container[Any]) -> None:
    last = manager.current_node
    if last is None or not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):  # compat/ copies where torch cannot move
        return
    is_recorded = hasattr(last, "path_weakrefs")  # or else it is a warm-up
    if is_recorded and not answers and _has_left_nothing(manager, last):
        return
    modes = {node: _mode(manager, node) for node in last._path_from_root}
    count = Counter(modes.values())
    passed_on = _inputs_of_later_graphs(last) if is_recorded else set()  # these must stay at their recorded addresses
    moving = []
    for node, mode in modes.items():
        # Gradients, and what a backward pass may yet read, belong to the training loop.
        is_result = mode != "BACKWARD" and count["FORWARD"] == count["BACKWARD"]
        for _, index, storage in _live(node) if is_result or answers else ():
            moves_at_once = is_result and storage._cdata not in passed_on
            if moves_at_once and is_recorded:
                vars(node).setdefault("_autopatch_kept", _Kept()).indices.add(index)
            # A training loop must not synchronize at each step, unless a task has handed the output on.
            if moves_at_once or storage in answers or (is_result and not count["FORWARD"]):
                moving.append((node, index, storage))
    _move(moving, is_private=False)


def _has_left_nothing(manager: Any, last: Any) -> bool:
    """Take a quick look, since most steps leave nothing behind but gradients."""
    levels = len(last.path_weakrefs) - (_mode(manager, last) == "BACKWARD")
    return not any(last.path_weakrefs[level][at]() for level, at in last.live_indices_after_graph if level < levels)


def _inputs_of_later_graphs(last: Any) -> set[int]:
    places = [place for node in last._path_from_root for place in node.live_cudagraph_managed_path_refs if place]
    return {last.path_weakrefs[level][at]() for level, at in places}


def move_at_once(node: Any) -> None:
    kept = node._autopatch_kept
    if moving := [output for output in _live(node) if output[1] in kept.indices]:
        kept.steps_left = _PATIENCE if kept.of_last_step else kept.steps_left - 1
        kept.of_last_step = WeakSet(storage for _, _, storage in moving)
        _move(moving, is_private=True)
    if not kept.steps_left:
        del node._autopatch_kept


def _mode(manager: Any, node: Any) -> Any:
    return manager.id_to_mode[node.wrapped_function.id].name


def _live(node: Any) -> list[_Output]:
    addresses = enumerate(reference and reference() for reference in node.outputs_weakrefs)
    return [(node, index, torch.UntypedStorage._new_with_weak_ptr(address)) for index, address in addresses if address]


def _move(outputs: list[_Output], *, is_private: bool) -> None:
    def synchronize() -> None:
        if outputs and not is_private:
            torch.accelerator.synchronize(outputs[0][2].device)

    synchronize()  # the output may have been made on another stream
    try:
        copies = {storage: storage.clone() for storage in {storage for _, _, storage in outputs}}
    except torch.OutOfMemoryError:
        log.warn_once("there is no memory to move a CUDA graph's output, so the next call overwrites it as on stock")
        return
    synchronize()  # a reader on any stream must find the copy complete
    for storage, copy in copies.items():
        storage._swap_data_ptr_(copy)
    synchronize()  # a reader that took the old address must have finished with it
    for node, index, _ in outputs:  # to torch, each now looks like an output that its user has dropped
        node.outputs_weakrefs[index].remove_extra_reference()
        node.outputs_weakrefs[index].swap_weakref(torch.UntypedStorage()._weak_ref())
        node.tensor_weakrefs[index] = None
        if (cached := getattr(node, "cached_tensor_outputs", None)) and cached[index] is not None:
            torch._C._remove_cached_tensor(cached[index])
            cached[index] = None


def keep_memory(wrapped: Any, owner: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wrap the end of a tree manager, so that its memory is freed only with the last output that lies in it."""
    manager = getattr(owner, "tree_manager", owner)
    if manager is not None and manager.current_node is not None:
        for node in manager.current_node._path_from_root:
            for _, _, storage in _live(node):
                storage._autopatch_pool = manager.graph  # that graph is empty. Its only use is to hold the memory
    return wrapped(*args, **kwargs)
