"""Turns a tuner's launch into the plain data that `pins/` takes."""

from __future__ import annotations

import numbers
import re
from typing import Any

from autopatch.core import redact
from autopatch.pins.launch import Items, Launch


def plain(value: Any) -> Any:
    """Return a hashable value that TOML and JSON can hold. A value of any other type becomes its name."""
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


def for_report(value: Any) -> Any:
    """Like `plain`, but a string that the user has passed is replaced by a digest."""
    if type(value).__name__ == "constexpr":
        value = value.value
    if isinstance(value, list | tuple):
        return tuple(map(for_report, value))
    is_name = type(value).__module__.partition(".")[0] in ("torch", "triton") or value is None or callable(value)
    return plain(value) if is_name else redact.in_value(plain(value))


def key_for_report(tuner: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: for_report(arguments[name]) for name in tuner.keys if name in arguments}


def items(values: dict[str, Any]) -> Items:
    return tuple((name, plain(values[name])) for name in sorted(values))


def values(configs: Any) -> list[Items]:
    return [items(config.all_kwargs()) for config in configs]


def name(tuner: Any) -> str:
    return function_name(tuner.base_fn)


def function_name(function: Any) -> str:
    module = function.__module__
    return f"{'__main__' if module == '__mp_main__' else module}.{function.__name__}"


def in_grid_order(tuner: Any, configs: Any) -> list[Any]:
    place = {id(config): index for index, config in enumerate(tuner.configs)}
    return sorted(configs, key=lambda config: place.get(id(config), len(place)))


def key(tuner: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    return dict(items({name: arguments[name] for name in tuner.keys if name in arguments}))


def dtypes(tuner: Any, arguments: dict[str, Any]) -> tuple[str, ...]:
    """Return the tensors' dtypes in the signature's order, however the arguments were passed."""
    given = [arguments[name] for name in tuner.arg_names if name in arguments]
    return tuple(str(value.dtype).removeprefix("torch.") for value in given if hasattr(value, "dtype"))


def launch(tuner: Any, arguments: dict[str, Any], valid: list[Any]) -> Launch:
    return Launch(
        kernel=name(tuner),
        function=tuner.base_fn,
        source=_source(tuner),
        tuned_by=tuple(tuner.keys),
        key=key(tuner, arguments),
        dtypes=dtypes(tuner, arguments),
        device=device(),
        grid=values(tuner.configs),
        valid=values(valid),
    )


def device() -> str:
    import torch  # only pins ask for the device, and a program may use Triton without torch

    backends = [backend for backend in (torch.cuda, torch.xpu) if backend.is_available()]
    return str(backends[0].get_device_name()) if backends else "cpu"


def _source(tuner: Any) -> Any:
    inner = tuner.fn
    while inner is not tuner.base_fn:
        if hasattr(type(inner), "cache_key"):
            return inner.cache_key  # covers the functions that the kernel calls
        inner = inner.fn
    code = tuner.base_fn.__code__  # Triton's interpreter has no such key
    constants = [constant for constant in code.co_consts if isinstance(constant, int | float | str)]
    return code.co_code.hex(), code.co_names, plain(constants)
