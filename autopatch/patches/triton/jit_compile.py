"""Where `parallel-compile` meets a JITFunction: the `compile` that it calls for a kernel that it lacks."""

from __future__ import annotations

from functools import partial
from typing import Any

from autopatch.core.edits import Edits, expect
from autopatch.core.scopes import own_scopes, scope_value


def scope_key(jit: Any) -> object:
    """Under which a cold launch puts its GridCompile. Not the JITFunction itself, whose hash is that of its source."""
    return _CompileAttribute, id(jit)


class _CompileAttribute:
    """Each JITFunction keeps Triton's `compile` as an attribute of its own."""

    def __get__(self, jit: Any, owner: type | None = None) -> Any:
        if jit is None or "compile" not in vars(jit):
            raise AttributeError("compile")
        grid = scope_value(scope_key(jit), among=own_scopes())
        return vars(jit)["compile"] if grid is None else partial(grid.compile, vars(jit)["compile"])

    def __set__(self, jit: Any, value: Any) -> None:
        vars(jit)["compile"] = value

    def __delete__(self, jit: Any) -> None:
        del vars(jit)["compile"]


def apply(triton: Any, edits: Edits) -> None:
    expect(triton.runtime, "Heuristics", "JITFunction")
    expect(triton.compiler.compiler, "get_cache_invalidating_env_vars")
    edits.set(triton.runtime.JITFunction, "compile", _CompileAttribute())
