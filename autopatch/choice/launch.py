"""A launch and its configs as plain data, the same in every process."""

from __future__ import annotations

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


def has_values(config: Items, wanted: Items) -> bool:
    values = dict(config)
    return all(values.get(name, UNSET) == value for name, value in wanted)
