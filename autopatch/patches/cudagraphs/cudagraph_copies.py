"""Patch `cudagraph-copies`: a worker gets a copy of each CUDA graph output, where `cudagraph-sharing` cannot move them.

Upstream: a worker's next call overwrites the answer that it has handed on.
Patch: copy the outputs of each inference call on a worker. That depends on little of torch, so it also serves a release
that we have not tested. If the outputs cannot be protected, warn at a worker's first call.
Fallback: declines if inductor has no `cudagraphify`.
Remove when: torch protects a worker's outputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from autopatch.core import events, log
from autopatch.core.edits import Edits
from autopatch.core.errors import Declined
from autopatch.core.steps import Step
from autopatch.settings.contexts import is_main_thread

from .copies import Copier

_Call = Callable[[list[Any]], Any]
_is_copying: list[bool] = []  # it has an item once our step of `cudagraphify_impl` is in place


def apply(compile_fx: Any, edits: Edits) -> None:
    edits.wrap(compile_fx, "cudagraphify", _warn_if_unprotected)


def apply_to_trees(trees: Any, edits: Edits) -> None:
    try:
        edits.wrap(trees, "cudagraphify_impl", _copy_for_workers, stays_outermost=True)
    except Declined:  # a program with one thread has no use for a warning, so a worker's first call gives it
        return
    edits.add(_is_copying, True)


def _copy_for_workers(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Step:
    call = yield
    return partial(_call_and_copy, call) if kwargs.get("is_inference") else call


def _call_and_copy(call: _Call, inputs: list[Any]) -> Any:
    """The copies keep their strides, and what they share with each other. A view of an input stays one."""
    if is_main_thread():
        return call(inputs)
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]  # the call empties `inputs`
    outputs = call(inputs)
    of_inputs = set(map(torch._C._storage_id, tensors))
    indices = [
        index
        for index, value in enumerate(outputs)
        if isinstance(value, torch.Tensor) and torch._C._storage_id(value) not in of_inputs
    ]
    return Copier(outputs, indices).copy(outputs)


def _warn_if_unprotected(*args: Any, **kwargs: Any) -> Step:
    call: _Call = yield
    reason = events.declined.get("cudagraph-sharing")
    if reason is None or (_is_copying and kwargs.get("is_inference")):
        return call

    def warn_and_call(inputs: list[Any]) -> Any:
        if not is_main_thread() and torch._C._current_graph_task_id() == -1:  # autograd's threads are no workers
            log.suspect(
                f"a worker thread calls a CUDA graph whose outputs autopatch cannot protect ({reason}). Its next call "
                "overwrites them, so clone() each output before you hand it on. Upgrade autopatch, or try "
                "AUTOPATCH_UNTESTED=apply."
            )
        return call(inputs)

    return warn_and_call
