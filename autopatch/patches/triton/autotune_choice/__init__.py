"""Patch `autotune-choice`: pins, recording and agreement between ranks decide a Triton kernel's config.

Upstream: each process times the grid for itself, and the winner changes the order of additions.
Patch: a cold launch asks `pins/` before it tunes, and tells it the winner (choosing.py).
Fallback: declines if Autotuner has changed shape. foreign_runs.py reports a library that gets round it.
Remove when: never; it is a feature.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from autopatch.core.edits import Edits
from autopatch.core.shapes import expect, expect_only_parameters
from autopatch.patches.triton import autotuner, cold_launch
from autopatch.patches.triton.runs import our_runs

from . import choosing, foreign_runs


def apply(triton: Any, edits: Edits) -> None:
    expect(triton.runtime.errors, "OutOfResources", "PTXASError")
    expect(triton.compiler.errors, "CompileTimeAssertionFailure")
    expect_only_parameters(triton.runtime, "Autotuner.prune_configs", "kwargs")
    edits.share(autotuner.launches, triton)
    edits.add(cold_launch.ask_pins, choosing.ask)
    edits.add(cold_launch.share_winner, partial(choosing.share, edits))
    edits.wrap(triton.runtime, "Autotuner.prune_configs", partial(choosing.prune, edits))

    @edits.replacing(triton.runtime, "Autotuner.__getitem__")
    def launcher(self: Any, /, grid: Any) -> Any:
        if type(self).run in our_runs or not edits.is_on:
            return launcher.__wrapped__(self, grid)
        return foreign_runs.watched(self, launcher.__wrapped__(self, grid), edits)
