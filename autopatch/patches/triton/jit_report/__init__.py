"""Patch `jit-report`: each compile of a `@triton.jit` kernel leaves an event that says which argument caused it.

Upstream: a kernel compiles again, in silence, for each new constexpr, dtype, alignment and kind of integer.
Patch: wrap the one method that only a miss calls (compiles.py). A warm launch meets none of this.
Fallback: declines if that method has changed shape.
Remove when: never; it is a feature.
"""

from __future__ import annotations

from typing import Any

from autopatch.core.edits import Edits, later
from autopatch.core.errors import NotNeeded


def apply(triton: Any, edits: Edits) -> None:
    if not hasattr(triton.runtime.JITFunction, "_do_compile"):
        raise NotNeeded("Triton 3.4 has no method that only a miss calls")
    parameters = "key", "signature", "device", "constexprs", "options", "attrs"
    edits.wrap(
        triton.runtime, "JITFunction._do_compile", later("triton.jit_report.compiles", "compile_kernel"), *parameters
    )
    edits.wrap(triton.runtime, "Autotuner.warmup", later("triton.jit_report.compiles", "warm_up"))
    edits.wrap(triton.compiler, "ASTSource.make_ir", later("triton.jit_report.compiles", "generate_code"))
