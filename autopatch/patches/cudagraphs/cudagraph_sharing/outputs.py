"""Moves a worker's outputs out of its graphs' memory, which its next step overwrites.

An output that is found in use may be in another thread's hands already, so moving it synchronizes the device. From then
on, and as long as it goes on outliving its step, that output is moved as soon as it is made, when nobody else has it.
"""

from __future__ import annotations

import sys
from typing import Any

from autopatch.core import log
from autopatch.core.edits import Args, Kwargs

_PATIENCE = 16  # steps for which we go on moving an output at once, after it was last found in use


def before_call(manager: Any) -> None:
    if manager is not None and manager.current_node is not None and manager.can_start_new_generation():
        _move_those_in_use(manager, None)
        # The graphs' buffers are the same on every stream, and the last step may have been an ended thread's.
        stream = sys.modules["torch"].accelerator.current_stream(manager.device_index)
        if stream != vars(manager).setdefault("_autopatch_stream", stream):
            stream.wait_stream(manager._autopatch_stream)
            manager._autopatch_stream = stream


def after_call(manager: Any) -> None:
    if manager is None:
        return
    if "_autopatch_stream" not in vars(manager):
        manager._autopatch_stream = sys.modules["torch"].accelerator.current_stream(manager.device_index)
    node = manager.current_node
    if getattr(node, "_autopatch_steps_left", 0):
        node._autopatch_steps_left -= 1
        storages = [found for _, index, found in _live([node]) if index in node._autopatch_kept]
        node._autopatch_moved = [*map(sys.modules[_REFERENCES].StorageWeakRef, storages)] or node._autopatch_moved
        _move(manager, storages, is_private=True)


def before_handing_on(manager: Any, answer: Any) -> None:
    if manager is not None and manager.current_node is not None:
        _move_those_in_use(manager, answer)


_REFERENCES = "torch.multiprocessing.reductions"


def _move_those_in_use(manager: Any, answer: Any) -> None:
    last = manager.current_node
    if not all(reference.expired() for reference in getattr(last, "_autopatch_moved", ())):
        last._autopatch_steps_left = _PATIENCE
    live = _live(last._path_from_root)
    if not live or not hasattr(live[0][2], "_swap_data_ptr_"):  # compat/ copies where torch cannot move
        return
    # Gradients, and what a backward pass is yet to read, belong to the training loop unless they are its answer.
    torch = sys.modules["torch"]
    leaves = torch.utils._pytree.tree_leaves(answer)
    answered = {torch._C._storage_id(leaf) for leaf in leaves if torch.is_tensor(leaf) and torch._C._has_storage(leaf)}
    in_use = []
    for node, index, storage in live:
        is_gradient = manager.id_to_mode[node.wrapped_function.id].name == "BACKWARD"
        if storage._cdata in answered or not (is_gradient or manager.running_forwards_with_pending_backwards):
            in_use.append((node, index, storage))
    if kept := {index for node, index, _ in in_use if node is last}:
        last._autopatch_kept = kept | getattr(last, "_autopatch_kept", set())
        last._autopatch_moved = []
        last._autopatch_steps_left = _PATIENCE
    _move(manager, [storage for _, _, storage in in_use], is_private=False)


def _live(nodes: Any) -> list[tuple[Any, int, Any]]:
    """Return the node, index and storage of each output that something still refers to."""
    storage_at = sys.modules["torch"].UntypedStorage._new_with_weak_ptr
    return [
        (node, index, storage_at(address))
        for node in nodes
        for index, reference in enumerate(node.outputs_weakrefs)
        if reference is not None and (address := reference()) is not None
    ]


def _move(manager: Any, storages: list[Any], *, is_private: bool) -> None:
    def synchronize() -> None:
        if storages and not is_private:
            torch.accelerator.synchronize(manager.device_index)

    torch = sys.modules["torch"]
    moving = {storage._cdata: storage for storage in storages}
    synchronize()  # the output may have been made on another stream
    try:
        copies = [storage.clone() for storage in moving.values()]
    except torch.OutOfMemoryError:
        log.warn_once("there is no memory to move a CUDA graph's output, so the next call overwrites it as on stock")
        return
    synchronize()  # a reader on any stream must find the copy complete
    for storage, copy in zip(moving.values(), copies, strict=True):
        storage._swap_data_ptr_(copy)
    synchronize()  # a reader that took the old address must have finished with it
    # To torch, each now looks like an output that its user has dropped.
    for node, index, storage in _live(manager.current_node._path_from_root):
        if storage._cdata in moving:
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
        for _, _, storage in _live(manager.current_node._path_from_root):
            storage._autopatch_pool = manager.graph  # an empty graph, whose only use is to hold the memory
    return wrapped(*args, **kwargs)
