"""Takes a worker's outputs out of its graphs' memory, which its next step overwrites.

An output that is found in use may be in another thread's hands already. So we *move* it: we copy its data, point the
same tensor at the copy, and synchronize the device. From then on, and as long as that output goes on being kept, the
graph's caller gets a copy at once. That needs no synchronize, and one batch serves all such outputs.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Container
from itertools import islice
from typing import Any
from weakref import WeakSet

import torch

from autopatch.core import log
from autopatch.core.steps import Step
from autopatch.patches.cudagraphs.copies import Copier

_PATIENCE = 64  # calls for which we go on copying at once, after a copy was last found in use
_MOST_PARTS = 2000  # of an answer that we search for tensors. It may be huge, or contain itself
_NO_MEMORY = "there is no memory to copy a CUDA graph's output, so the next call overwrites it as on stock"
_Output = tuple[Any, int, Any]  # a node of torch's tree, the index of one of its outputs, and that output's storage


class _Kept:
    """The outputs of one node that have lately been in use after their step."""

    def __init__(self, indices: set[int]) -> None:
        self.indices = indices
        self._copier: Copier | None = None
        self._leaves_nothing = False
        self._calls_left = _PATIENCE
        self._last_copy: Callable[[], Any] = type(None)  # a weak reference to one copy's storage, which stands for all

    def copy(self, manager: Any, function_id: Any, outputs: list[Any]) -> list[Any]:
        node = manager._current_node
        if node.wrapped_function.id != function_id or not self._are_from(node, outputs):
            return outputs  # torch has run the function without a graph, or an inner call has copied them
        if self._copier is None:
            self._copier = self._plan(manager, node, outputs)
        self._calls_left = self._calls_left - 1 if self._last_copy() is None else _PATIENCE
        if not self._calls_left:
            del node._autopatch_kept
        try:
            copies = self._copier.copy(outputs)
        except torch.OutOfMemoryError:
            log.warn_once(_NO_MEMORY)
            return outputs
        self._last_copy = weakref.ref(copies[self._copier.indices[0]].untyped_storage())
        if self._leaves_nothing:  # torch would find that out only by looking at each output
            manager.clear_current_path_state_and_set_to_none()
        return copies

    def _are_from(self, node: Any, outputs: list[Any]) -> bool:
        index = min(self.indices) if self._copier is None else self._copier.indices[0]
        return bool(torch._C._storage_address(outputs[index]) == node.outputs_weakrefs[index]())

    def _plan(self, manager: Any, node: Any, outputs: list[Any]) -> Copier:
        storages = {at: torch._C._storage_id(value) for at, value in enumerate(outputs) if torch.is_tensor(value)}
        kept = {storages[index] for index in self.indices}
        indices = {index for index, storage in storages.items() if storage in kept}  # with their views
        is_all = all(index in indices for _, index, _ in _live(node))
        self._leaves_nothing = is_all and node.parent is None and _mode(manager, node) == "INFERENCE"
        return Copier(outputs, indices)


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
    if last is None or not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):  # there, `cudagraph-copies` copies all
        return
    is_recorded = hasattr(last, "path_weakrefs")  # or else it is a warm-up
    if is_recorded and not answers and _has_left_nothing(manager, last):
        return
    modes = {node: _mode(manager, node) for node in last._path_from_root}
    count = Counter(modes.values())
    is_training = bool(count["FORWARD"])
    in_place = _needed_in_place(last, is_training) if is_recorded else set()
    moving = []
    for node, mode in modes.items():
        # Gradients, and what a backward pass may yet read, belong to the training loop.
        is_result = mode != "BACKWARD" and count["FORWARD"] == count["BACKWARD"]
        to_copy = set()
        for _, index, storage in _live(node) if is_result or answers else ():
            can_copy = is_result and storage._cdata not in in_place
            if can_copy and is_recorded:
                to_copy.add(index)
            # A training loop must not synchronize at each step, unless a task has handed the output on.
            if can_copy or storage in answers or (is_result and not is_training):
                moving.append((node, index, storage))
        if to_copy:
            node._autopatch_kept = _Kept(to_copy | getattr(getattr(node, "_autopatch_kept", None), "indices", set()))
    _move(moving)


def _has_left_nothing(manager: Any, last: Any) -> bool:
    """Take a quick look, since most steps leave nothing behind but gradients."""
    levels = len(last.path_weakrefs) - (_mode(manager, last) == "BACKWARD")
    return not any(last.path_weakrefs[level][at]() for level, at in last.live_indices_after_graph if level < levels)


def _needed_in_place(last: Any, is_training: bool) -> set[int]:
    """Return the outputs that a later graph of the step cannot take as a copy.

    A backward graph would be recorded again for each new address, and one that updates its input would not run at all.
    Any other graph is recorded once more, and then copies that input in.
    """
    places = [
        place
        for node in last._path_from_root
        for index, place in enumerate(node.live_cudagraph_managed_path_refs)
        if place and (is_training or index in node.wrapped_function.mutated_input_idxs)
    ]
    return {last.path_weakrefs[level][at]() for level, at in places}


def _mode(manager: Any, node: Any) -> Any:
    return manager.id_to_mode[node.wrapped_function.id].name


def _live(node: Any) -> list[_Output]:
    addresses = enumerate(reference and reference() for reference in node.outputs_weakrefs)
    return [(node, index, torch.UntypedStorage._new_with_weak_ptr(address)) for index, address in addresses if address]


def _move(outputs: list[_Output]) -> None:
    if not outputs:
        return
    device = outputs[0][2].device
    torch.accelerator.synchronize(device)  # the output may have been made on another stream
    try:
        copies = {storage: storage.clone() for storage in {storage for _, _, storage in outputs}}
    except torch.OutOfMemoryError:
        log.warn_once(_NO_MEMORY)
        return
    torch.accelerator.synchronize(device)  # a reader on any stream must find the copy complete
    for storage, copy in copies.items():
        storage._swap_data_ptr_(copy)
    torch.accelerator.synchronize(device)  # a reader that took the old address must have finished with it
    for node in {node for node, _, _ in outputs}:
        if getattr(node, "cached_tensor_outputs", None):
            node.remove_node_cached_tensors()  # they are the user's now. The next replay makes new ones
    for node, index, _ in outputs:  # to torch, each now looks like an output that its user has dropped
        node.outputs_weakrefs[index].remove_extra_reference()
        node.outputs_weakrefs[index].swap_weakref(torch.UntypedStorage()._weak_ref())
        node.tensor_weakrefs[index] = None


def keep_memory(owner: Any, /, *args: Any, **kwargs: Any) -> Step:
    """A step for the end of a tree manager, so that its memory is freed only with the last output that lies in it."""
    manager = getattr(owner, "tree_manager", owner)
    if manager is not None and manager.current_node is not None:
        for node in manager.current_node._path_from_root:
            for _, _, storage in _live(node):
                storage._autopatch_pool = manager.graph  # that graph is empty. Its only use is to hold the memory
    return (yield)
