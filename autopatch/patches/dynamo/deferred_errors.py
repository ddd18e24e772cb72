"""Patch `deferred-errors`: an error found during an import is raised at the next `torch.compile` or tuning.

Upstream: an exception from a post-import hook leaves torch unimportable for the rest of the process.
Patch: such errors are only logged then, and `torch._dynamo.optimize` raises them.
Fallback: declines if `optimize` is missing. The errors are still logged.
Remove when: never; it is a feature.
"""

from __future__ import annotations

from typing import Any

from autopatch.core import log, ranks
from autopatch.core.edits import Edits
from autopatch.core.steps import Step


def apply(dynamo: Any, edits: Edits) -> None:
    edits.wrap(dynamo, "optimize", _raise_before_compile)  # torch.compile itself is known to dynamo by identity


def apply_to_triton(triton: Any, edits: Edits) -> None:
    edits.wrap(triton.runtime, "Autotuner.prune_configs", _raise_before_tuning)


def _raise_before_compile(*args: Any, **kwargs: Any) -> Step:
    ranks.require_rank_for_mpmd()
    log.raise_deferred()
    return (yield)


def _raise_before_tuning(*args: Any, **kwargs: Any) -> Step:
    log.raise_deferred()
    return (yield)
