"""Copies a graph's outputs out of its memory, in as few kernel launches as we can."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch

_LARGE = 8 * 2**20  # bytes. A copy of its own moves such a tensor faster than a batch does


class Copier:
    """Works out once how to copy these outputs of one recording, whose layout is the same at each replay."""

    def __init__(self, outputs: Sequence[Any], indices: Collection[int]) -> None:
        self.indices = sorted(indices)
        self._batches: list[list[int]] = []
        self._singles: list[int] = []
        # A `clone` would change these outputs' strides, or what they share with each other.
        self._views: defaultdict[int, list[int]] = defaultdict(list)  # by storage
        storages = {index: torch._C._storage_id(outputs[index]) for index in self.indices}
        users = Counter(storages.values())
        small = defaultdict(list)
        for index, storage in storages.items():
            output = outputs[index]
            if users[storage] > 1 or output.storage_offset() or not output.is_contiguous():
                self._views[storage].append(index)
            elif output.nbytes < _LARGE:
                small[output.dtype].append(index)
            else:
                self._singles.append(index)
        for batch in small.values():
            if len(batch) > 1 and hasattr(torch, "_foreach_clone"):
                self._batches.append(batch)
            else:
                self._singles += batch

    def copy(self, outputs: Sequence[Any]) -> list[Any]:
        copies = list(outputs)
        for batch in self._batches:
            clones = torch._foreach_clone(list(map(outputs.__getitem__, batch)))
            if len(batch) == len(outputs):
                return list(clones)
            for index, clone in zip(batch, clones, strict=True):
                copies[index] = clone
        for index in self._singles:
            copies[index] = outputs[index].clone()
        for indices in self._views.values():
            storage = outputs[indices[0]].untyped_storage().clone()
            for index in indices:
                view = outputs[index]
                copies[index] = view.new_empty(0).set_(storage, view.storage_offset(), view.shape, view.stride())
        return copies
