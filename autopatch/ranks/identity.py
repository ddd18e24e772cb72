"""Which rank this process is."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import AutopatchError, options

# Rank and world size from torchrun, Slurm, Open MPI, MPICH and Intel MPI, MVAPICH, and PMIx.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMIX_RANK", "PMIX_SIZE"),
)


def process_group() -> Any:
    """`torch.distributed`, if its default group exists."""
    distributed: Any = sys.modules.get("torch.distributed")
    return distributed if hasattr(distributed, "is_initialized") and distributed.is_initialized() else None


def rank() -> int | None:
    if options.current.rank is not None:
        return options.current.rank
    if distributed := process_group():
        return int(distributed.get_rank())
    return launcher_rank()


def launcher_rank() -> int | None:
    return _from_launcher()[1]


def check(chosen: options.Options) -> None:
    """Raise if the rank is outside the world."""
    name, number, size_name, size = _from_launcher() if chosen.rank_mode != "off" else ("", None, "", None)
    if chosen.rank is not None:
        # A launcher's size may count something else, such as the nodes that each start several ranks.
        name, number, size = "AUTOPATCH_RANK", chosen.rank, None
    if chosen.world_size is not None:
        size_name, size = "AUTOPATCH_WORLD_SIZE", chosen.world_size
    if number is not None and size is not None and number >= size:
        raise AutopatchError(f"{name}={number} is outside {size_name}={size}: ranks go from 0 to {size - 1}")


def _from_launcher() -> tuple[str, int | None, str, int | None]:
    for rank_name, size_name in _LAUNCHERS:
        if (number := _number(rank_name)) is not None:
            return rank_name, number, size_name, _number(size_name)
    return "", None, "", None


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None  # some trainers export RANK=-1 for "not distributed"
