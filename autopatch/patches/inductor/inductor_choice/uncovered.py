"""Warns once of each way in which torch chooses by timing where pins do not reach."""

from __future__ import annotations

import sys
from typing import Any

from autopatch import pins
from autopatch.core import log
from autopatch.core.edits import Edits
from autopatch.core.errors import NotNeeded
from autopatch.core.scopes import scope_value
from autopatch.core.stack import outside_caller
from autopatch.core.steps import Step
from autopatch.patches.inductor.kernel_names import IS_CANDIDATE

# Settings with which torch chooses by timing where we do not reach: (module, path, value).
_UNCOVERED = (
    ("torch", "backends.cudnn.benchmark", True),
    ("torch._inductor.config", "benchmark_combo_kernel", True),
    ("torch._inductor.config", "pipeline_max_autotune_gemm", True),
    ("torch._functorch.config", "activation_memory_budget_runtime_estimator", "profile"),
)
_HARMLESS = (".pad_mm", ".multi_kernel", ".wrapper_benchmark")  # we decide for the first two; the last only prints


def apply(benchmarking: Any, edits: Edits) -> None:
    """Torch calls this at each timing that it knows can change numbers."""
    if not hasattr(benchmarking, "may_ban_benchmarking"):
        raise NotNeeded("this torch does not tell such timings from others")
    edits.wrap(benchmarking, "may_ban_benchmarking", _warn_of_timing)


def _warn_of_timing(*args: Any, **kwargs: Any) -> Step:
    yield
    caller = outside_caller("torch._inductor.runtime.benchmarking", "contextlib", "torch._inductor.utils")
    module = str(caller and caller.f_globals.get("__name__"))
    if module.startswith("torch.") and not module.endswith(_HARMLESS) and not scope_value(IS_CANDIDATE):
        _warn(f"a timing in {module}")


def warn_of_settings() -> None:
    for module, path, timed in _UNCOVERED:
        value: Any = sys.modules.get(module)
        for name in path.split("."):
            value = getattr(value, name, None)
        if value == timed:
            _warn(f"{module}.{path} = {timed!r}")
    if (tunable := sys.modules.get("torch.cuda.tunable")) and _is_on(tunable):
        _warn("TunableOp")


def _is_on(tunable: Any) -> bool:
    return bool(sys.modules["torch"].cuda.is_initialized() and tunable.is_enabled() and tunable.tuning_is_enabled())


def _warn(cause: str) -> None:
    if pins.cover_inductor or pins.asked_for(pins_too=False):
        log.warn_once(
            f"with {cause}, torch makes a choice by timing that pins, recording, agreement and "
            "AUTOPATCH_UNPINNED do not cover, so results may differ between processes"
        )
