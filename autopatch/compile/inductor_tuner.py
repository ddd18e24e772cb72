"""Patch `inductor-autotune-lock`: threads that reach one of inductor's kernels together tune it once.

Tuning replaces the kernel's launchers in several steps and unloads the losers, so the whole first run is locked.
"""

from __future__ import annotations

from typing import Any

from ..edits import Edits, expect, expect_function
from ..locks import LockPerObject

_tuning = LockPerObject()


def apply(heuristics: Any, edits: Edits) -> None:
    expect(heuristics, "CachingAutotuner")
    tuner_class = heuristics.CachingAutotuner
    expect(tuner_class, "autotune_to_one_config")
    run = expect_function(tuner_class, "run", "self")

    @edits.replacing(tuner_class, "run")
    def run_tuned_once(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        launchers = self.launchers
        # The mark is on the launcher: a tuner is pickled, and drops its launchers for that.
        if len(launchers) == 1 and getattr(launchers[0], "_autopatch_won", None) is True:
            return run(self, *args, **kwargs)
        with _tuning[self]:
            result = run(self, *args, **kwargs)
            if len(self.launchers) == 1 and hasattr(self.launchers[0], "__dict__"):
                self.launchers[0]._autopatch_won = True
            return result
