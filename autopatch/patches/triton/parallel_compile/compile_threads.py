"""How many of a grid's configs compile at once, and which come first."""

from __future__ import annotations

import math
from typing import Any

from autopatch.core import cpus, options, ranks

MOST_THREADS = 16


def in_process() -> int:
    """How many configs may compile at once, over all launches of this process."""
    return options.current.compile_threads or min(cpus.for_this_rank(), MOST_THREADS)


def for_grid(size: int) -> int:
    """Where ranks share CPUs, more threads would only compile what the next rank is compiling."""
    if cpus.for_this_rank() < cpus.usable():
        size = math.ceil(size / _ranks_sharing_cache())
    return max(1, min(in_process(), size))


def in_compile_order(configs: list[Any]) -> list[Any]:
    """The order changes no result, since the configs are timed in the grid's order afterwards."""
    sharing = _ranks_sharing_cache()
    if sharing == 1:  # the slowest compile begins first, so that the others run beside it
        return sorted(configs, key=_elements_per_warp, reverse=True)
    # Ranks start at different places, so that each finds most of the grid in the cache folder.
    start = (ranks.rank() or 0) % sharing * len(configs) // sharing
    return configs[start:] + configs[:start]


def _elements_per_warp(config: Any) -> float:
    """Triton unrolls a block into each thread's code, so a compile takes longer the more elements a warp has."""
    sizes = [value for value in config.kwargs.values() if type(value) is int and 1 < value < 2**20]
    return sum(map(math.log2, sizes)) - math.log2(config.num_warps or 1)


def _ranks_sharing_cache() -> int:
    return 1 if options.current.rank_mode == "mpmd" or ranks.rank() is None else ranks.on_host()
