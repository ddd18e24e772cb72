"""A trace replaces `Module.__call__` and `Module.__getattr__`. Uses that it cannot need get the original methods."""

from __future__ import annotations

import sys
from functools import update_wrapper
from typing import Any

from autopatch.core.scopes import scope_value
from autopatch.core.steps import Step, with_arguments
from autopatch.patches.fx import traces
from autopatch.patches.fx.traces import Trace


def confine(patcher: Any, /, cls: Any, name: str, new_fn: Any, *args: Any, **kwargs: Any) -> Step:
    """A step of `_Patcher.patch_method`."""
    trace = scope_value(Trace)
    # For any other module than its own, a symbolic trace's `__getattr__` does what the original does.
    if trace is not None and (name == "__call__" or _is_make_fx(trace.tracer)):
        new_fn = _Method(trace, new_fn, getattr(cls, name))
    return (yield with_arguments(patcher, cls, name, new_fn, *args, **kwargs))


class _Method:
    """Chooses the traced or the original method at lookup, so that no frame of ours shows in a node's stack trace."""

    def __init__(self, trace: Trace, traced: Any, untraced: Any) -> None:
        update_wrapper(self, traced)
        self._trace = trace
        self._traced = traced
        self._untraced = untraced

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        method = self._traced if _takes_part(self._trace, module) else self._untraced
        return method.__get__(module, owner)

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.__get__(module)(*args, **kwargs)


def _takes_part(trace: Trace, module: Any) -> bool:
    tracer = trace.tracer
    if tracer is not None and not scope_value(trace):
        if _is_make_fx(tracer):
            traces.join_by_dispatch_mode()
        elif _may_record(tracer, module):  # we cannot tell this thread from a helper, so it is traced as on stock
            trace.join()
    return bool(scope_value(trace))


def _is_make_fx(tracer: Any) -> bool:
    """Unlike a symbolic trace, make_fx records only the threads that have its dispatch mode."""
    return hasattr(tracer, "tensor_tracker")


def _may_record(tracer: Any, module: Any) -> bool:
    """FX's own tracer raises for a module that is no part of the traced model. A library's may accept any."""
    stock = sys.modules["torch.fx._symbolic_trace"].Tracer
    if any(getattr(type(tracer), name) is not getattr(stock, name) for name in ("path_of_module", "call_module")):
        return True
    return any(module is known for known in tracer.root.modules())
