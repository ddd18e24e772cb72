"""The ways into inductor that do not pass dynamo: direct calls, AOTInductor and lazy backward compiles.

`inductor-turns` makes them take turns with all other compiles, and `settings-compile` freezes their settings.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..core.edits import Edits, NotNeeded, expect_function
from ..core.locks import ForkSafeLock
from ..core.work import COMPILE, TRACE, Turn, fact
from ..settings import context
from ..settings.discovery import require_per_context_settings
from . import fx_turns, limit_hits


def for_settings(compile_fx: Any, edits: Edits) -> None:
    require_per_context_settings(sys.modules["torch.utils._config_module"])
    _wrap(compile_fx, "_compile_fx_inner", edits)


def for_turns(compile_fx: Any, edits: Edits) -> None:
    for name in ("compile_fx", "_compile_fx_inner"):
        _wrap(compile_fx, name, edits)


def for_report(compile_fx: Any, edits: Edits) -> None:
    _wrap(compile_fx, "_compile_fx_inner", edits)


def _wrap(compile_fx: Any, name: str, edits: Edits) -> None:
    stock = expect_function(compile_fx, name)

    @edits.replacing(compile_fx, name)
    def lower(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as steps:
            if "inductor-turns" in lower.patches:
                steps.enter_context(fx_turns.turn("lowering"))
            if "settings-compile" in lower.patches:
                steps.enter_context(context.compiling({}))
            if "limit-report" in lower.patches:
                return limit_hits.timed(None, partial(stock, *args, **kwargs))
            return stock(*args, **kwargs)


def for_backward(runtime_wrappers: Any, edits: Edits) -> None:
    if not hasattr(runtime_wrappers, "_AutogradBackwardCompiler"):
        raise NotNeeded("this torch has no one place where a backward graph is compiled")
    stock = expect_function(runtime_wrappers._AutogradBackwardCompiler, "get_or_compile", "self")

    @edits.replacing(runtime_wrappers._AutogradBackwardCompiler, "get_or_compile", hot=True)
    def compile_once(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.compiled_bw is not None or not compile_once.patches:
            return stock(self, *args, **kwargs)
        with vars(self).setdefault("_autopatch_turn", Turn()).take(_wait):  # it looks again for itself
            return stock(self, *args, **kwargs)


def _wait(lock: ForkSafeLock) -> bool:
    """The other thread's compile needs the turn that a compile or trace on this one holds."""
    return lock.acquire(0 if fact(COMPILE) or fact(TRACE) else 20 * fx_turns.PATIENCE)
