"""A step of `cudagraph-sharing`: up to torch 2.12 an output cannot be moved later, so a worker gets copies at once."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs
from autopatch.core.errors import NotNeeded
from autopatch.patches.cudagraphs.cudagraph_sharing import threads


def apply(trees: Any, edits: Edits) -> None:
    if hasattr(sys.modules["torch"].UntypedStorage, "_swap_data_ptr_"):
        raise NotNeeded("this torch can move an output")
    edits.wrap(trees, "cudagraphify_impl", _copy_for_workers)


def _copy_for_workers(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    call = wrapped(*args, **kwargs)
    return partial(_call_and_copy, call) if kwargs["is_inference"] else call


def _call_and_copy(call: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
    """The copies keep their strides, and what they share with each other and with the inputs."""
    if not threads.current().is_worker:
        return call(inputs)
    torch = sys.modules["torch"]
    storage_id = torch._C._storage_id
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]  # the call empties `inputs`
    outputs = call(inputs)
    input_storages = set(map(storage_id, tensors))
    storages = [storage_id(value) if isinstance(value, torch.Tensor) else None for value in outputs]

    copies = list(outputs)
    copied_storages = {}
    for index, (value, storage) in enumerate(zip(outputs, storages, strict=True)):
        if storage is None or storage in input_storages:
            continue
        if value.is_contiguous() and not value.storage_offset() and storages.count(storage) == 1:
            copies[index] = value.clone()
            continue
        if storage not in copied_storages:
            copied_storages[storage] = value.untyped_storage().clone()
        view = copied_storages[storage], value.storage_offset(), value.shape, value.stride()
        copies[index] = value.new_empty(0).set_(*view)
    return copies
