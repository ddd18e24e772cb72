"""Whether a part of a tuning is Triton's own, or a library's or the user's."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from .runs import is_from


def has_stock(tuner: Any, method: str) -> bool:
    """Whether that method is Triton's own, and not a subclass's or one that a library has put in its place."""
    return is_tritons_own(getattr(getattr(tuner, method), "__func__", None), "triton.runtime.autotuner")


def jit_function(tuner: Any) -> Any:
    """Return the tuner's JITFunction, or None if a wrapper around it might launch when it is asked only to compile."""
    runtime = sys.modules["triton"].runtime
    inner = tuner.fn
    while type(inner) is runtime.Heuristics:
        inner = inner.fn
    run = getattr(getattr(inner, "run", None), "__func__", None)
    return inner if run is runtime.JITFunction.run else None


def device_of(tuner: Any) -> Any:
    """Return the current device. A kernel that needs no driver counts as being on device 0."""
    return 0 if jit_function(tuner) is None else sys.modules["triton"].runtime.driver.active.get_current_device()


def uses_default_benchmarker(tuner: Any) -> bool:
    """Whether Triton's own benchmarker times the configs, in which case each of them is sure to be launched."""
    if not has_stock(tuner, "_bench"):
        return False
    if tuner._do_bench is None:
        benchmarker = tuner.do_bench
    elif _only_wraps_the_default(tuner._do_bench):
        benchmarker = sys.modules["triton"].runtime.driver.active.get_benchmarker()
    else:
        return False
    return is_tritons_own(benchmarker, "triton.testing") and benchmarker.__name__ == "do_bench"


def is_tritons_own(function: Any, module: str) -> bool:
    """Whether the function, beneath any wrappers of ours, comes from this module of Triton's."""
    while is_from(function, "autopatch."):
        function = getattr(function, "__wrapped__", None)
    return is_from(function, module)


def _only_wraps_the_default(do_bench: Any) -> bool:
    """fla gives each kernel a `do_bench` that calls the default one, and then shrinks CUDA's stack again."""
    if not is_from(do_bench, "fla.") or not do_bench.__qualname__.startswith("restore_cuda_stack."):
        return False
    return inspect.getclosurevars(do_bench).nonlocals.get("do_bench", True) is None
