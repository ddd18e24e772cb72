"""Patch `own-frames`: dynamo never compiles autopatch's own code.

Upstream: after a graph break, dynamo tries to compile each Python function that runs.
Patch: add our package to the folders that it skips. Under a function marked `never_compiled`, it skips everything.
Fallback: declines if `trace_rules.add` or the frame strategies have changed shape.
Remove when: no wrapper of ours can run inside a compiled function.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

from autopatch.core.edits import Edits
from autopatch.core.shapes import expect, expect_function

F = TypeVar("F", bound=Callable[..., Any])

_marked: set[CodeType] = set()
_native: list[Any] = []  # dynamo's C module, once the patch applies


def never_compiled(function: F) -> F:
    """Keep dynamo out of this function and all that it calls: it holds a lock that must not precede dynamo's."""
    _marked.add(function.__code__)
    _skip_recursively(function.__code__)
    return function


def apply(trace_rules: Any, edits: Edits) -> None:
    native = sys.modules["torch"]._C._dynamo.eval_frame
    expect(native, "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
    expect_function(trace_rules, "add")("autopatch")
    edits.changed.append((trace_rules, "SKIP_DIRS"))
    _native.append(native)
    edits.on_undo(_native.clear)
    for code in list(_marked):
        _skip_recursively(code)


def _skip_recursively(code: CodeType) -> None:
    for native in _native:
        skip = native._FrameAction.SKIP
        native.set_code_exec_strategy(code, native._FrameExecStrategy(skip, skip))
