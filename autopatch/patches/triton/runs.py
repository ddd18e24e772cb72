"""Whose `Autotuner.run` a tuner has: Triton's, ours, or that of another library."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from autopatch.core.scopes import scope_value

from .state import state_of

our_runs: set[Any] = set()  # the functions that we have put in the place of `Autotuner.run`


def is_foreign(tuner: Any) -> bool:
    """Whether another library's `run` is tuning, so that we have not seen the launch or do not know its key."""
    state = state_of(tuner)
    return state.has_own_key or (type(tuner).run not in our_runs and scope_value(state.thread) is None)


def is_tritons_run(function: Any) -> bool:
    """Whether nothing lies around Triton's own `run` but wrappers that only lock, as ours and fla's do."""
    while type(function) is FunctionType:
        if is_from(function, "triton.runtime.autotuner") and function.__code__.co_name == "run":
            return True
        if not (is_from(function, "autopatch.") or (is_from(function, "fla.") and hasattr(function, "serialized"))):
            break
        function = function.__wrapped__  # type: ignore[attr-defined]
    return False


def whose_run(tuner: Any) -> str:
    run = type(tuner).run
    return f"{getattr(run, '__module__', '')}.{getattr(run, '__qualname__', 'run')}"


def is_from(function: Any, module: str) -> bool:
    """We go by the function's globals, since `functools.wraps` copies `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(module)
