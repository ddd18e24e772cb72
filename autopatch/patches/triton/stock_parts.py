"""Whether a part of a tuning is Triton's own, or a library's or the user's."""

from __future__ import annotations

import inspect
import sys
from typing import Any


def has_stock_bench(tuner: Any) -> bool:
    """A library's own `_bench`, in a subclass or in the place of Triton's, may skip configs."""
    return is_tritons_own(getattr(tuner._bench, "__func__", None), "triton.runtime.autotuner")


def uses_default_benchmarker(tuner: Any) -> bool:
    """Then every config is sure to be launched."""
    if not has_stock_bench(tuner):
        return False
    if tuner._do_bench is None:
        benchmarker = tuner.do_bench
    elif _only_wraps_the_default(tuner._do_bench):
        benchmarker = sys.modules["triton"].runtime.driver.active.get_benchmarker()
    else:
        return False
    return is_tritons_own(benchmarker, "triton.testing") and benchmarker.__name__ == "do_bench"


def is_tritons_own(function: Any, module: str) -> bool:
    """Our own wrappers aside."""
    while _is_from(function, "autopatch."):
        function = getattr(function, "__wrapped__", None)
    return _is_from(function, module)


def _only_wraps_the_default(do_bench: Any) -> bool:
    """fla gives each kernel a `do_bench` that calls the default one, and then shrinks CUDA's stack again."""
    if not _is_from(do_bench, "fla.") or not do_bench.__qualname__.startswith("restore_cuda_stack."):
        return False
    return inspect.getclosurevars(do_bench).nonlocals.get("do_bench", True) is None


def _is_from(function: Any, module: str) -> bool:
    """By its globals, since `functools.wraps` copies `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(module)
