"""`autopatch.pin`."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any

from autopatch import pins
from autopatch.core.errors import AutopatchError
from autopatch.patches.triton import describe
from autopatch.patches.triton.state import by_tuner_id, state_of
from autopatch.pins import in_force
from autopatch.pins.pin_file import Pin


def pin(kernel: Any, config: dict[str, Any], where: str) -> None:
    if not config:
        raise AutopatchError("autopatch.pin needs at least one value, such as pin(kernel, BLOCK=64)")
    values = describe.items(config)
    if isinstance(kernel, str):
        in_force.from_code.put(Pin(kernel, values, where=where))
        live = [state.tuner() for state in list(by_tuner_id.values())]
        affected = [tuner for tuner in live if tuner is not None and fnmatchcase(describe.name(tuner), kernel)]
    else:
        tuner = _find_tuner(kernel)
        affected = [tuner]
        new = Pin(describe.name(tuner), values, where=where)
        in_force.require_in_grid(new, new.kernel, describe.values(tuner.configs))
        in_force.by_function[tuner.base_fn] = new
    pins.exist = True
    for tuner in affected:
        tuner.cache.clear()  # warm launches never look at pins
        state_of(tuner).checked_run = None


def _find_tuner(kernel: Any) -> Any:
    inner = kernel
    while inner is not None and not hasattr(inner, "prune_configs"):
        inner = getattr(inner, "fn", None)  # through triton.heuristics and the like
    if inner is None:
        raise AutopatchError(f"autopatch.pin needs a @triton.autotune kernel or its name, not {kernel!r}")
    return inner
