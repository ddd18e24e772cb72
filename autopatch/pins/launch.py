"""What is to be chosen, as plain data, the same in every process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

Items = tuple[tuple[str, Any], ...]  # names with hashable values, sorted by name
UNSET = "None"  # how a value that a config leaves unset is written


class Launch(NamedTuple):
    kernel: str
    function: Any  # only compared, since kernels that one factory made share a name
    source: Any  # differs whenever the kernel's code does
    tuned_by: tuple[str, ...]
    key: dict[str, Any]
    dtypes: tuple[str, ...]
    device: str
    grid: list[Items]
    valid: list[Items]  # what the kernel's own pruning leaves, in the grid's order. Answers are places in this list


class ChoiceKey(NamedTuple):
    """A choice that inductor makes. Its answers are not a closed list, so the asker says which of them fit."""

    name: str  # for the reader
    id: str  # a digest of all that the answer depends on, but for the device
    device: str
    generated: bool = True  # or else a user's kernel

    def __str__(self) -> str:
        return f"{self.name} (id {self.id}) on {self.device}"


Fits = Callable[[Items], bool]


def has_values(config: Items, wanted: Items) -> bool:
    values = dict(config)
    return all(values.get(name, UNSET) == value for name, value in wanted)
