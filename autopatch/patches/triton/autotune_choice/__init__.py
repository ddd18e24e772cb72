"""Patch `autotune-choice`: pins, recording and agreement between ranks decide a Triton kernel's config.

Upstream: each process times the grid for itself, and the winner changes the order of additions.
Patch: a cold launch asks `pins/` before it tunes, and tells it the winner (choosing.py).
Fallback: declines if Autotuner has changed shape. foreign_runs.py reports a library that gets round it.
Remove when: never; it is a feature.
"""

from __future__ import annotations

from typing import Any

from autopatch import pins
from autopatch.core.edits import Args, Edits, Kwargs, expect, load
from autopatch.patches.triton import autotuner, steps
from autopatch.patches.triton.runs import our_runs


def apply(triton: Any, edits: Edits) -> None:
    expect(triton.runtime.errors, "OutOfResources", "PTXASError")
    expect(triton.compiler.errors, "CompileTimeAssertionFailure")

    def ask_pins(launch: Any) -> Any:
        return load("triton.autotune_choice.choosing").ask(launch) if pins.asked_for() else None

    def share_winner(launch: Any, *, from_disk: bool) -> None:
        if pins.asked_for():
            load("triton.autotune_choice.choosing").share(launch, edits, from_disk=from_disk)

    def prune(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
        if not pins.asked_for():
            return wrapped(*args, **kwargs)
        return load("triton.autotune_choice.choosing").prune(wrapped, tuner, args, kwargs, edits)

    edits.share(autotuner.launches, triton)
    edits.set(steps, "ask_pins", ask_pins)
    edits.set(steps, "share_winner", share_winner)
    edits.wrap(triton.runtime, "Autotuner.prune_configs", prune, "kwargs")

    @edits.replacing(triton.runtime, "Autotuner.__getitem__")
    def launcher(self: Any, grid: Any) -> Any:
        if type(self).run in our_runs or not edits.is_on:
            return launcher.__wrapped__(self, grid)
        return load("triton.autotune_choice.foreign_runs").watched(self, launcher.__wrapped__(self, grid), edits)
