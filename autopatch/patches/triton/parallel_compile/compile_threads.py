"""How many of a grid's configs compile at once, and which come first."""

from __future__ import annotations

import math
from typing import Any

from autopatch.core import cpus, options, ranks

MOST_THREADS = 16


def in_process() -> int:
    """For all launches together."""
    return options.current.compile_threads or min(cpus.for_this_rank(), MOST_THREADS)


def for_grid(size: int) -> int:
    """Where ranks share CPUs, more threads would only compile what the next rank is compiling."""
    if cpus.for_this_rank() < cpus.usable():
        size = math.ceil(size / _ranks_sharing_cache())
    return max(1, min(in_process(), size))


def from_this_ranks_share(configs: list[Any]) -> list[Any]:
    """Ranks start at different places, so that each finds most of the grid in the cache folder."""
    sharing = _ranks_sharing_cache()
    start = (ranks.rank() or 0) % sharing * len(configs) // sharing
    return configs[start:] + configs[:start]


def _ranks_sharing_cache() -> int:
    return 1 if options.current.rank_mode == "mpmd" or ranks.rank() is None else ranks.on_host()
