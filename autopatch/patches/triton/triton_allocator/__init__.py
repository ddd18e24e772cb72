"""Patch `triton-allocator`: `triton.set_allocator` follows the rules of a setting.

Upstream: from Triton 3.5 the allocator is in a ContextVar, so one that is set at start-up reaches no worker thread.
Patch: the user's allocator is a Setting. `_allocator` stays a real ContextVar, since other libraries test for that, and
what it holds passes each request on. Inductor sets it before each launch, and still does so directly.
Fallback: declines if `_allocation` has changed shape.
Remove when: Triton's allocator has a process-wide default.
"""

from __future__ import annotations

import inspect
from functools import partial
from types import ModuleType
from typing import Any

from autopatch.core.edits import Edits, expect, expect_function, load
from autopatch.core.stack import caller
from autopatch.patches.config.assignments import is_torch
from autopatch.patches.config.discovery import require_per_context_allocator

_SETTING = "triton.triton_allocator.setting"


def apply(triton: Any, edits: Edits) -> None:
    allocation = require_per_context_allocator(triton)
    expect(allocation, "NullAllocator")
    null_class = allocation.NullAllocator
    stock_set = expect_function(allocation, "set_allocator", "allocator")

    @edits.replacing(null_class, "__call__")
    def fall_back(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock = partial(fall_back.__wrapped__, self)
        return load(_SETTING).allocate(stock, args, kwargs) if edits.is_on else stock(*args, **kwargs)

    @edits.replacing(allocation, "set_allocator")
    def set_allocator(allocator: Any) -> None:
        if not edits.is_on or is_torch(caller().f_globals.get("__name__") or ""):
            stock_set(allocator)
        else:
            load(_SETTING).assign(allocator, allocation, stock_set, edits)

    edits.set(triton, "set_allocator", set_allocator)
    if type(earlier := allocation._allocator.get()) is not null_class:  # set before install()
        set_allocator(earlier)


def apply_to_inductor(heuristics: Any, edits: Edits) -> None:
    """Inductor sets an allocator before each kernel. Give it stock's function, so that none of our code runs there."""
    expect(heuristics, "triton")
    allocation = require_per_context_allocator(heuristics.triton)
    triton: Any = ModuleType("triton")
    triton.__getattr__ = partial(getattr, heuristics.triton)
    triton.set_allocator = inspect.unwrap(allocation.set_allocator)
    edits.set(heuristics, "triton", triton)
