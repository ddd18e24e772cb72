"""Patch `stance-blocks`: a worker's `with set_stance(...)` covers only that thread and its helpers.

Upstream: the stance and `error_on_graph_break` are process-wide, and blocks that overlap leave one behind.
Patch: a worker's block opens a scope. A plain call, and a block on the main thread, stay process-wide.
Fallback: stands aside on an untested release, and declines if `set_stance` has changed shape.
Remove when: stances are per thread.
"""

from __future__ import annotations

import sys
from typing import Any

from autopatch.core import unsafe
from autopatch.core.edits import Edits, expect, expect_function, later, load
from autopatch.core.helpers import follow_helpers
from autopatch.core.scopes import Scope
from autopatch.settings.contexts import counts_as_main_thread

_STANCES = "dynamo.stance_blocks.stances"


def apply(decorators: Any, edits: Edits) -> None:
    expect(sys.modules["torch._dynamo.eval_frame"], "_stance", "_callback_from_stance")
    expect(sys.modules["torch"].autograd, "_engine_run_backward")
    stock_set = expect_function(decorators, "_set_stance", "stance")
    follow_helpers(edits)
    edits.wrap(decorators, "_set_stance", later(_STANCES, "set_stance", edits, stock_set))
    edits.wrap(decorators, "set_stance.__enter__", later(_STANCES, "enter", edits, stock_set))
    edits.wrap(decorators, "set_stance.__exit__", later(_STANCES, "leave", edits, stock_set))


def apply_to_graph_breaks(utils: Any, edits: Edits) -> None:
    open_scopes: set[Scope] = set()

    def read(shared: bool) -> bool:
        return bool(load("dynamo.stance_blocks.workers").read_strictness(shared) if open_scopes else shared)

    def assign(shared: bool, value: bool) -> bool:
        """Returns what the whole process is to have."""
        if counts_as_main_thread():
            return value
        load("dynamo.stance_blocks.workers").assign_strictness(shared, value, open_scopes, edits)
        return shared

    if hasattr(utils, "_error_on_graph_break"):  # from torch 2.9
        edits.set(utils, "_autopatch_read", read)
        edits.set(utils, "_autopatch_assign", assign)
        for donor in (_get_error_on_graph_break, _set_error_on_graph_break):
            unsafe.swap_code(expect_function(utils, donor.__name__), donor, edits)


# torch's functions get the code of the next two, so these names are globals of `torch._dynamo.utils`.
_error_on_graph_break: bool
_autopatch_read: Any
_autopatch_assign: Any


def _get_error_on_graph_break() -> Any:
    return _autopatch_read(_error_on_graph_break)  # noqa: F821


def _set_error_on_graph_break(value: bool) -> None:
    global _error_on_graph_break
    before = _error_on_graph_break
    shared = _autopatch_assign(before, value)  # noqa: F821
    if shared != before:  # a worker writes nothing, so it cannot undo the main thread's change
        _error_on_graph_break = shared
