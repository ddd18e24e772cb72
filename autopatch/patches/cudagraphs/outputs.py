"""Copies a CUDA graph's outputs out of the memory that its next call overwrites."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def call_and_copy(graph: Any, call: Callable[[list[Any]], Any], inputs: list[Any]) -> list[Any]:
    """The copies keep their strides, and what they share with each other and with the inputs."""
    torch = sys.modules["torch"]
    storage_id = torch._C._storage_id
    # The call empties `inputs`. Most graphs return none of them, so look only until that is known.
    tensors = [] if graph.returns_inputs is False else [value for value in inputs if isinstance(value, torch.Tensor)]
    outputs = call(inputs)
    input_storages = set(map(storage_id, tensors))
    storages = [storage_id(value) if isinstance(value, torch.Tensor) else None for value in outputs]
    graph.returns_inputs = bool(graph.returns_inputs) or not input_storages.isdisjoint(storages)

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
