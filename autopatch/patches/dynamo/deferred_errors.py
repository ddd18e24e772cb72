"""Patch `deferred-errors`: an error found during an import is raised at the next `torch.compile` or tuning.

Upstream: an exception from a post-import hook leaves torch unimportable for the rest of the process.
Patch: such errors are only logged then, and `torch._dynamo.optimize` raises them.
Fallback: declines if `optimize` is missing. The errors are still logged.
Remove when: never; it is a feature.
"""

from __future__ import annotations

from typing import Any

from autopatch.core import log, options
from autopatch.core.edits import Args, Edits, Kwargs


def apply(dynamo: Any, edits: Edits) -> None:
    @edits.replacing(dynamo, "optimize")  # torch.compile itself is known to dynamo by identity
    def checked_optimize(*args: Any, **kwargs: Any) -> Any:
        if edits.is_on:
            _check()
        return checked_optimize.__wrapped__(*args, **kwargs)

    # Pickle finds a function by its module and name, and eval_frame still holds the original.
    checked_optimize.__module__ = dynamo.__name__


def _check() -> None:
    options.warn_of_late_variables()
    if options.current.rank_mode == "mpmd":
        from autopatch.core import ranks

        ranks.require_rank_for_mpmd()
    log.raise_deferred()


def apply_to_triton(triton: Any, edits: Edits) -> None:
    edits.wrap(triton.runtime, "Autotuner.prune_configs", _raise_before_tuning)


def _raise_before_tuning(wrapped: Any, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    log.raise_deferred()
    return wrapped(*args, **kwargs)
