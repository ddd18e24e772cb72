"""Raises at `torch.compile`, or at a tuning, what could only be logged during an import."""

from __future__ import annotations

from typing import Any

from . import problems
from .edits import Edits, expect_function
from .ranks import caches
from .settings import environment


def check_at_compile(dynamo: Any, edits: Edits) -> None:
    optimize = expect_function(dynamo, "optimize")  # torch.compile itself is known to dynamo by identity

    @edits.replacing(dynamo, "optimize")
    def checked_optimize(*args: Any, **kwargs: Any) -> Any:
        environment.check_before_compile()
        caches.require_rank()
        problems.raise_deferred()
        return optimize(*args, **kwargs)

    # Pickle finds a function by its module and name, and eval_frame still holds the original.
    checked_optimize.__module__ = dynamo.__name__


def check_at_tuning(triton: Any, edits: Edits) -> None:
    tuner = triton.runtime.autotuner.Autotuner
    prune_configs = expect_function(tuner, "prune_configs", "self")  # the first thing that a tuning does

    @edits.replacing(tuner, "prune_configs")
    def checked_prune_configs(self: Any, *args: Any, **kwargs: Any) -> Any:
        problems.raise_deferred()
        return prune_configs(self, *args, **kwargs)
