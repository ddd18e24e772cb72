"""Patch `stance-blocks`: a worker's `with set_stance(...)` covers only that thread and its helpers.

Upstream: the stance and `error_on_graph_break` are process-wide, and blocks that overlap leave one behind.
Patch: a worker's block opens a scope. A plain call, and a block on the main thread, stay process-wide. Until a worker
sets a stance, the rest of dynamo's code for stances is left as it is.
Fallback: stands aside on an untested release, and declines if `set_stance` has changed shape.
Remove when: stances are per thread.
"""

from __future__ import annotations

import sys
from typing import Any

from autopatch.core import unsafe
from autopatch.core.edits import Edits
from autopatch.core.helpers import follow_helpers
from autopatch.core.scopes import Scope, assign_scope_value, scope_value
from autopatch.core.shapes import expect_function
from autopatch.patches.dynamo import stance_hooks
from autopatch.settings.contexts import counts_as_main_thread

from . import backward, stances
from .backward import ERROR_ON_GRAPH_BREAK, in_force


def apply(decorators: Any, edits: Edits) -> None:
    follow_helpers(edits)
    reach_backward_passes = edits.share_later(backward.backward_passes, sys.modules["torch"].autograd)
    wrap_stances = edits.share_later(stances.stances_by_thread, decorators)

    def notice_worker(stance: str) -> None:
        if not counts_as_main_thread():
            wrap_stances()
            reach_backward_passes()

    edits.share(stance_hooks.new_stances)
    edits.add(stance_hooks.before_set_stance, notice_worker)


def apply_to_graph_breaks(utils: Any, edits: Edits) -> None:
    if not hasattr(utils, "_error_on_graph_break"):  # it is there from torch 2.9
        return
    open_scopes: set[Scope] = set()
    reach_backward_passes = edits.share_later(backward.backward_passes, sys.modules["torch"].autograd)

    def read(shared: bool) -> bool:
        return bool(in_force(ERROR_ON_GRAPH_BREAK, shared)) if open_scopes else shared

    def assign(shared: bool, value: bool) -> bool:
        """Return what the whole process is to have."""
        if counts_as_main_thread():
            return value
        assign_scope_value(ERROR_ON_GRAPH_BREAK, value, read(shared), open_scopes)
        if scope_value(ERROR_ON_GRAPH_BREAK) is not None:
            reach_backward_passes()
        return shared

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
