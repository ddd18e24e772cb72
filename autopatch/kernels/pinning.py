"""From a pin to a config of the kernel's grid; and `autopatch.pin`."""

from __future__ import annotations

import weakref
from fnmatch import fnmatchcase
from typing import Any

from .. import AutopatchError, options, problems
from ..pins import table
from ..pins.file import Pin, render_items
from .launch import Launch, has_values, identify, kernel_name, plain
from .state import by_tuner_id

# By function and not by name: kernels made by one factory share a name.
_by_function: weakref.WeakKeyDictionary[Any, Pin] = weakref.WeakKeyDictionary()
_matched: set[Pin] = set()


def pin(kernel: Any, config: dict[str, Any], where: str) -> None:
    if not options.parse().enabled:
        return
    if not config:
        raise AutopatchError("autopatch.pin needs at least one value, such as pin(kernel, BLOCK=64)")
    values = tuple((name, plain(config[name])) for name in sorted(config))
    if isinstance(kernel, str):
        table.from_code.put(Pin(kernel, values, where=where))
        affected = [tuner for tuner in _live_tuners() if fnmatchcase(kernel_name(tuner), kernel)]
    else:
        tuner = _find_tuner(kernel)
        new = Pin(kernel_name(tuner), values, where=where)
        _require_match(new, tuner)
        _by_function[tuner.base_fn] = new
        affected = [tuner]
    for tuner in affected:
        tuner.cache.clear()  # warm launches never look at pins


def pinned_config(launch: Launch) -> Any:
    """The config that a pin gives this launch, or None."""
    found = _by_function.get(launch.tuner.base_fn) or table.from_code.find(launch) or table.from_files.find(launch)
    if found is None:
        return None
    _matched.add(found)
    for config in launch.valid_configs:
        if has_values(config, found.config):
            return config
    _require_match(found, launch.tuner)
    problems.suspect(
        f"{found} is not used for {launch.kernel} with key {launch.key}: the kernel's own pruning rules it out",
        topic=(found, launch.kernel),
    )
    return None


def unmatched() -> list[Pin]:
    pins = [*table.from_files.pins.values(), *table.from_code.pins.values(), *_by_function.values()]
    return [pin for pin in pins if pin not in _matched]


def warn_of_impossible_keys(launch: Launch) -> None:
    for shape in table.from_files.shapes.get(launch.kernel, ()):
        if strangers := [name for name in shape.key_names if name not in launch.tuner.keys]:
            problems.suspect(
                f"a pin for {launch.kernel} can never match: its key names {', '.join(strangers)}, "
                f"but the kernel is tuned by {list(launch.tuner.keys)}"
            )


def _require_match(wanted: Pin, tuner: Any) -> None:
    if not any(has_values(config, wanted.config) for config in tuner.configs):
        listing = "".join(f"\n  {render_items(identify(config, []))}" for config in tuner.configs)
        raise AutopatchError(
            f"{wanted}: no config of {kernel_name(tuner)} has {render_items(wanted.config)}. Its grid is:{listing}"
        )


def _live_tuners() -> list[Any]:
    return [tuner for state in list(by_tuner_id.values()) if (tuner := state.tuner()) is not None]


def _find_tuner(kernel: Any) -> Any:
    inner = kernel
    while inner is not None and not hasattr(inner, "prune_configs"):
        inner = getattr(inner, "fn", None)  # through triton.heuristics and the like
    if inner is None:
        raise AutopatchError(f"autopatch.pin needs a @triton.autotune kernel or its name, not {kernel!r}")
    return inner
