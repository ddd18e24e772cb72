"""Patch `inductor-pins`: pins with no key also hold under torch.compile.

Upstream: inductor builds its own tuner from a user's kernel, and never calls `Autotuner.run`.
Patch: dynamo traces a copy of the kernel whose grid is the pinned config alone.
Fallback: stands aside with a warning on an untested release, and declines if `call_triton_kernel` has changed shape.
Remove when: never; it is a feature.
"""

from __future__ import annotations

import copy
import sys
from types import SimpleNamespace
from typing import Any

from autopatch import pins
from autopatch.core import events
from autopatch.core.edits import Edits
from autopatch.core.steps import Step, with_arguments
from autopatch.patches.triton import describe
from autopatch.pins import in_force

from . import graph_keys


def apply(kernel_wrap: Any, edits: Edits) -> None:
    edits.wrap(kernel_wrap, "TritonHOPifier.call_triton_kernel", _trace_pinned_call)


def apply_to_keys(codecache: Any, edits: Edits) -> None:
    graph_keys.add_to_keys(codecache, edits, "autopatch_pins")


def _trace_pinned_call(tracer: Any, /, variable: Any, args: Any, kwargs: Any, *rest: Any, **keywords: Any) -> Step:
    narrowed = _narrow(variable.kernel, args, kwargs) if pins.exist else None
    if narrowed is not None:
        fields = {"kernel": narrowed, "kernel_idx": None, "grid": variable.grid}
        recreate = getattr(tracer, "recreate_variable", None)  # from torch 2.12
        variable = recreate(variable, **fields) if recreate else type(variable)(**fields)
    return (yield with_arguments(tracer, variable, args, kwargs, *rest, **keywords))


def _narrow(tuner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return a copy of the tuner whose grid is the pinned config alone, or None."""
    if not isinstance(tuner, sys.modules["triton"].runtime.autotuner.Autotuner) or len(tuner.configs) < 2:
        return None
    if tuner.early_config_prune or tuner.perf_model:
        return None  # torch prunes, then comes here again with what is left
    # The arguments are symbolic and the graph serves many keys, so no pin with a key can match.
    arguments = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
    tensors = {name: SimpleNamespace(dtype=value.dtype) for name, value in arguments.items() if hasattr(value, "dtype")}
    launch = describe.launch(tuner, tensors, tuner.configs)._replace(key={})
    if (place := in_force.find(launch)) is None:
        return None
    events.count(events.kernels, launch.kernel, pinned=1)
    narrowed = copy.copy(tuner)
    narrowed.configs = [tuner.configs[place]]
    narrowed.cache = {}
    return narrowed
