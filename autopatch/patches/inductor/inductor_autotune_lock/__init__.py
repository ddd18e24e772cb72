"""Patch `inductor-autotune-lock`: threads that reach one of inductor's kernels together tune it once.

Upstream: CachingAutotuner replaces its launchers with no lock, so two threads can leave an unloaded kernel as the
winner.
Patch: each step that replaces the launchers takes that kernel's lock. `run` stays as it is, so a warm launch meets none
of this.
Fallback: stands aside on an untested release, and declines if one of those steps is missing.
Remove when: CachingAutotuner locks its tuning.
"""

from __future__ import annotations

from typing import Any

from autopatch.core.edits import Edits, expect, later
from autopatch.core.helpers import follow_helpers


def apply(heuristics: Any, edits: Edits) -> None:
    edits.share(tuning_steps, heuristics)


def tuning_steps(heuristics: Any, edits: Edits) -> None:
    tuner = expect(heuristics, "CachingAutotuner")
    # Where there are two, the outer one is called at each launch of a kernel that it leaves alone.
    inner = "_coordinate_descent_tuning"
    descent = inner if hasattr(tuner, inner) else "coordinate_descent_tuning"
    combos = ["_combo_sequential_autotune"] if hasattr(tuner, "_combo_sequential_autotune") else []
    follow_helpers(edits)
    for step in ("precompile", "autotune_to_one_config", descent, *combos):
        edits.wrap(tuner, step, later("inductor.inductor_autotune_lock.once", "run", step))
