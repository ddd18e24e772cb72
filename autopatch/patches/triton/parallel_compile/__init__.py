"""Patch `parallel-compile`: a cold kernel's grid compiles on several threads, before anything is timed.

Upstream: the Autotuner compiles each config when it comes to time it.
Patch: ask the JITFunction for each config ahead, and keep each compile in a future (grid.py). When Triton asks for that
compile, it gets the future's kernel or error. So heuristics, code generation and hooks stay on the launching thread.
Fallback: stands aside on an untested release. `grid.why_serial` lists the other cases that compile as on stock.
Remove when: Triton compiles a grid in parallel by default.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from autopatch.core.edits import Edits, expect, later, load
from autopatch.core.scopes import here
from autopatch.patches.triton import autotuner, steps

_WRAPPERS = "triton.parallel_compile.wrappers"


def apply(triton: Any, edits: Edits) -> None:
    expect(triton.runtime, "Heuristics", "JITFunction")
    expect(triton.compiler.compiler, "get_cache_invalidating_env_vars")
    edits.share(autotuner.launches, triton)
    edits.set(steps, "compile_grid", lambda *args: load(_WRAPPERS).compile_grid(*args))
    edits.set(triton.runtime.JITFunction, "compile", _CompileAttribute())
    edits.wrap(triton.runtime, "Autotuner._bench", later(_WRAPPERS, "note_config"))
    edits.wrap(triton.runtime, "Autotuner.warmup", later(_WRAPPERS, "warm_up"))
    edits.wrap(triton.runtime, "Autotuner.prune_configs", later(_WRAPPERS, "prune"))


class _CompileAttribute:
    """Each JITFunction keeps Triton's `compile` as an attribute of its own."""

    def __get__(self, jit: Any, owner: type | None = None) -> Any:
        if jit is None or "compile" not in vars(jit):
            raise AttributeError("compile")
        grid = load(_WRAPPERS).own_grid() if here.scopes else None
        return partial(grid.compile, vars(jit)["compile"]) if grid and grid.jit is jit else vars(jit)["compile"]

    def __set__(self, jit: Any, value: Any) -> None:
        vars(jit)["compile"] = value

    def __delete__(self, jit: Any) -> None:
        del vars(jit)["compile"]
