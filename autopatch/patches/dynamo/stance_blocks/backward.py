"""Makes a worker's open blocks reach its backward passes.

Those may run on autograd's threads, which see only what the worker has put in torch's thread-locals.
"""

from __future__ import annotations

import sys
from itertools import chain
from typing import Any

from autopatch.core import unsafe
from autopatch.core.edits import Edits
from autopatch.core.scopes import Scopes, here, scope_value
from autopatch.core.shapes import expect

STANCE = "stance"
ERROR_ON_GRAPH_BREAK = "error_on_graph_break"
_STASHED = "autopatch_blocks"

under_way: dict[int, Scopes] = {}  # by id of its arguments: the blocks of each backward pass that has begun in one


def in_force(key: str, otherwise: Any) -> Any:
    scopes = here.scopes
    if under_way:
        native = sys.modules["torch"]._C
        if native._is_key_in_tls(_STASHED):
            scopes += native._get_obj_in_tls(_STASHED)
        elif not unsafe.can_unstash() and native._current_graph_task_id() != -1:
            # We stash nothing up to torch 2.12. There these blocks reach every backward pass, as they do on stock.
            scopes += tuple(chain.from_iterable(under_way.copy().values()))
    return scope_value(key, otherwise, scopes)


def backward_passes(autograd: Any, edits: Edits) -> None:
    expect(sys.modules["torch"]._C, "_is_key_in_tls", "_get_obj_in_tls", "_stash_obj_in_tls")

    @edits.replacing(autograd, "_engine_run_backward")
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if scope_value(STANCE) is None and scope_value(ERROR_ON_GRAPH_BREAK) is None:
            return run_backward.__wrapped__(*args, **kwargs)
        try:
            under_way[id(kwargs)] = here.scopes
            if unsafe.can_unstash():
                unsafe.stash(_STASHED, here.scopes)
            return run_backward.__wrapped__(*args, **kwargs)
        finally:
            unsafe.unstash(_STASHED)
            under_way.pop(id(kwargs), None)
