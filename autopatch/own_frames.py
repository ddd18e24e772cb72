"""Keeps autopatch's own frames out of dynamo's way.

After a graph break, dynamo tries to compile each Python function that runs, ours included.
"""

from __future__ import annotations

import inspect
import sys
from types import CodeType
from typing import Any

from .edits import Declined, Edits, F, expect, expect_function

_CONVERT_FRAME = "torch/_dynamo/convert_frame.py"
_marked: set[CodeType] = set()
_eval_frame: Any = None


def never_compiled(function: F) -> F:
    """Keep dynamo out of this function and all that it calls: it holds a lock that must not precede dynamo's."""
    _marked.add(function.__code__)
    if _eval_frame is not None:
        _skip_recursively(function.__code__)
    return function


def part_of_convert_frame(function: F) -> F:
    """For a wrapper that sits between dynamo's callback and its caller.

    Dynamo finds that caller by skipping frames whose file name contains convert_frame.py's. If it found
    our wrapper instead, `torch.compiler.disable(recursive=False)` would stop working.
    """
    code = function.__code__
    function.__code__ = code.replace(co_filename=f"{code.co_filename} (in {_CONVERT_FRAME})")
    return function


def see_past_wrappers(convert_frame: Any, edits: Edits) -> None:
    """Newer releases skip only frames with exactly that name, and then ask this function about the next."""
    if _CONVERT_FRAME in inspect.unwrap(convert_frame.ConvertFrameAssert.__call__).__code__.co_consts:
        return
    if not hasattr(convert_frame, "nonrecursive_disable_skip"):
        raise Declined("convert_frame finds its caller in a way that we do not know")
    skip_for = convert_frame.nonrecursive_disable_skip

    @edits.replacing(convert_frame, "nonrecursive_disable_skip")
    def skip_for_real_caller(caller: Any) -> Any:
        while caller is not None and _CONVERT_FRAME in caller.f_code.co_filename.replace("\\", "/"):
            caller = caller.f_back
        return skip_for(caller)


def skip_package(trace_rules: Any, edits: Edits) -> None:
    expect_function(trace_rules, "add")("autopatch")


def skip_marked_functions(eval_frame: Any, edits: Edits) -> None:
    import torch._C._dynamo.eval_frame as native

    expect(native, "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
    edits.set(sys.modules[__name__], "_eval_frame", native)
    for code in list(_marked):
        _skip_recursively(code)


def _skip_recursively(code: CodeType) -> None:
    skip = _eval_frame._FrameAction.SKIP
    _eval_frame.set_code_exec_strategy(code, _eval_frame._FrameExecStrategy(skip, skip))
