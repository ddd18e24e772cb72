"""Describes a launch and a config as plain data, the same in every process."""

from __future__ import annotations

import numbers
import re
from functools import cached_property
from typing import Any

from ..pins.file import Items


def plain(value: Any) -> Any:
    """A hashable value that TOML and JSON can hold. What they have no type for goes by its name."""
    if type(value).__name__ == "constexpr":
        value = value.value
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and value == value:  # NaN would never match itself
        return float(value)
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    if hasattr(value, "data_ptr"):  # printing a tensor would wait for the GPU
        return "tensor"
    return value if type(value) is str else re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def kernel_name(tuner: Any) -> str:
    module = tuner.base_fn.__module__
    return f"{'__main__' if module == '__mp_main__' else module}.{tuner.base_fn.__name__}"


def has_values(config: Any, wanted: Items) -> bool:
    values = config.all_kwargs()
    return all(plain(values.get(name)) == value for name, value in wanted)


def identify(config: Any, grid: list[Any]) -> Items:
    """Values that pick this config out of the grid, so also those that it leaves unset and another sets."""
    values = config.all_kwargs()
    names = {name for other in (config, *grid) for name in other.all_kwargs()}
    return tuple((name, plain(values.get(name))) for name in sorted(names))


class Launch:
    """One call of an autotuned kernel. Each fact is worked out only if someone asks."""

    def __init__(self, tuner: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.tuner, self.kwargs = tuner, kwargs
        self.kernel = kernel_name(tuner)
        self.arguments = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}

    @cached_property
    def key(self) -> dict[str, Any]:
        given = (name for name in self.tuner.keys if name in self.arguments and name in self.tuner.arg_names)
        return {name: plain(self.arguments[name]) for name in sorted(given)}

    @cached_property
    def dtypes(self) -> tuple[str, ...]:
        """In the order of the kernel's parameters, however they were passed."""
        values = (self.arguments[name] for name in self.tuner.arg_names if name in self.arguments)
        return tuple(str(value.dtype).removeprefix("torch.") for value in values if hasattr(value, "dtype"))

    @cached_property
    def device(self) -> str:
        import torch

        for backend in (torch.cuda, torch.xpu):
            if backend.is_available():
                return str(backend.get_device_name())
        return "cpu"

    @cached_property
    def valid_configs(self) -> list[Any]:
        """What the kernel's own pruning leaves, in the order of its grid."""
        place = {id(config): index for index, config in enumerate(self.tuner.configs)}
        return sorted(self.tuner.prune_configs(self.kwargs), key=lambda config: place.get(id(config), len(place)))
