"""Patch `jit-report`: each compile of a `@triton.jit` kernel leaves an event that says which argument caused it.

Upstream: a kernel compiles again, in silence, for each new constexpr, dtype, alignment and kind of integer.
Patch: wrap the one method that only a miss calls (compiles.py). A warm launch meets none of this.
Fallback: declines if that method has changed shape.
Remove when: never; it is a feature.
"""

from __future__ import annotations

from typing import Any

from autopatch.core.edits import Args, Edits, Kwargs
from autopatch.core.errors import NotNeeded
from autopatch.patches.triton.autotuner import load


def apply(triton: Any, edits: Edits) -> None:
    if not hasattr(triton.runtime.JITFunction, "_do_compile"):
        raise NotNeeded("Triton 3.4 has no method that only a miss calls")
    parameters = "key", "signature", "device", "constexprs", "options", "attrs"
    edits.wrap(triton.runtime, "JITFunction._do_compile", _later("compile_kernel"), *parameters)
    edits.wrap(triton.runtime, "Autotuner.warmup", _later("warm_up"))
    edits.wrap(triton.compiler, "ASTSource.make_ir", _later("generate_code"))


def _later(name: str) -> Any:
    def wrapper(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        return getattr(load("jit_report.compiles"), name)(wrapped, instance, args, kwargs)

    return wrapper
