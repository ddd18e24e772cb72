"""The values of a worker's open blocks, which its helpers and its backward passes see too."""

from __future__ import annotations

import sys
from typing import Any

from autopatch.core import unsafe
from autopatch.core.edits import Args, Edits, Kwargs
from autopatch.core.locks import Lock
from autopatch.core.scopes import Scope, assign_scope_value, here, scope_value

STANCE = "stance"
_STRICT = "error_on_graph_break"
_STASHED = "autopatch_blocks"
lock = Lock()


def in_force(key: str, otherwise: Any) -> Any:
    native = sys.modules["torch"]._C
    scopes = here.scopes
    if native._is_key_in_tls(_STASHED):
        scopes += native._get_obj_in_tls(_STASHED)
    return scope_value(key, otherwise, scopes)


def read_strictness(shared: bool) -> Any:
    return in_force(_STRICT, shared)


def assign_strictness(shared: bool, value: bool, open_scopes: set[Scope], edits: Edits) -> None:
    assign_scope_value(_STRICT, value, in_force(_STRICT, shared), open_scopes)
    if scope_value(_STRICT) is not None:
        reach_backward_passes(edits)


@lock.guard
def reach_backward_passes(edits: Edits) -> None:
    """A backward pass may run on autograd's threads, which see only what its starter has put in torch's thread-locals.

    We wrap backward passes only from a worker's first block on, so that other programs do not pay for it.
    """
    edits.share(backward_passes, sys.modules["torch"].autograd)


def backward_passes(autograd: Any, edits: Edits) -> None:
    edits.wrap(autograd, "_engine_run_backward", _run_backward)


def _run_backward(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    if scope_value(STANCE) is None and scope_value(_STRICT) is None:
        return wrapped(*args, **kwargs)
    try:
        unsafe.stash(_STASHED, here.scopes)
        return wrapped(*args, **kwargs)
    finally:
        unsafe.unstash(_STASHED)
