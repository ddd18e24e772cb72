"""Which rank this process is."""

from __future__ import annotations

import os
import re
import sys
from typing import Any, NamedTuple

from . import options
from .errors import AutopatchError


class _Launcher(NamedTuple):
    rank: str = ""
    world_size: str = ""
    ranks_on_host: str = ""


# The innermost launcher first: mpirun's ranks inherit SLURM_PROCID from a batch script, and torchrun's from either.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_SIZE"),  # DeepSpeed
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),  # MPICH, Intel MPI, and srun --mpi=pmi2
    _Launcher("PMIX_RANK"),  # PMIx has no variable for the size
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)
# Lightning starts ranks without RANK. They inherit the variables of any launcher that has started their parent.
_LIGHTNING = _Launcher("LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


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
    launcher = _launcher()
    if launcher is not _LIGHTNING:
        return _number(launcher.rank)
    node = _number("NODE_RANK") or 0
    nodes = _number("SLURM_JOB_NUM_NODES") or 0
    on_each_node = stated_on_host() or (world_size() // nodes if nodes > node else 0)
    return None if node and not on_each_node else node * on_each_node + (_number(launcher.rank) or 0)


def stated_on_host() -> int | None:
    """How many ranks share this host, if a launcher says so."""
    # Slurm has a list by node, such as "8(x3),2". The others have one number.
    runs = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", os.environ.get(_launcher().ranks_on_host, ""))
    node = _number("SLURM_NODEID") or 0
    for index, (count, repeats) in enumerate(runs):
        node -= int(repeats or 1)
        if int(count) and (node < 0 or index == len(runs) - 1):
            return int(count)
    return None


def starts_ranks_as_its_children() -> bool:
    """This is true of torchrun and DeepSpeed. Their ranks have only the CPUs that the launcher itself has."""
    return _launcher().rank == "RANK" and _launcher().ranks_on_host in os.environ


def on_host() -> int:
    """How many ranks share this host. If no launcher says so, we guess the whole world, up to eight."""
    if stated := stated_on_host():
        return stated
    return min(world_size(), 8)


def world_size() -> int:
    group = process_group()
    return options.current.world_size or (group and group.get_world_size()) or _number(_launcher().world_size) or 1


def spans_hosts() -> bool:
    """Whether the launcher's variables show that the job has several hosts."""
    nodes = _number("SLURM_STEP_NUM_NODES") or _number("SLURM_JOB_NUM_NODES") or _number("SLURM_NNODES")
    stated = stated_on_host()
    if stated and world_size() > 1:
        return world_size() > stated
    return (nodes or 1) > 1


# A rank's children have no process group, so this variable tells them their parent's rank and its launcher's rank.
HANDED_DOWN = "_AUTOPATCH_CACHE_RANK"


def own_or_parents_rank() -> int | None:
    if options.current.rank is None and process_group() is None:
        parents, _, parents_launcher = os.environ.get(HANDED_DOWN, "").partition(",")
        if parents.isdecimal() and parents_launcher == str(launcher_rank()):
            return int(parents)
    return rank()


def require_rank_for_mpmd() -> None:
    """We cannot check this at import, since a launcher imports torch too, and has no rank."""
    if options.current.rank_mode == "mpmd" and own_or_parents_rank() is None:
        raise AutopatchError(
            "AUTOPATCH_RANKS=mpmd, but this process has no rank. Set AUTOPATCH_RANK, call init_process_group "
            "first, or start it with torchrun, srun or mpirun."
        )


def check(chosen: options.Options) -> None:
    """Raise if the rank is outside the world."""
    name, size_name, _ = _launcher() if chosen.rank_mode != "off" else _Launcher()
    number = _number(name)
    size = _number(size_name)
    if chosen.rank is not None:
        # A launcher's size may count something else, such as the nodes that each start several ranks.
        name = "AUTOPATCH_RANK"
        number = chosen.rank
        size = None
    if chosen.world_size is not None:
        size_name = "AUTOPATCH_WORLD_SIZE"
        size = chosen.world_size
    if number is not None and size is not None and number >= size:
        raise AutopatchError(f"{name}={number} is outside {size_name}={size}: ranks go from 0 to {size - 1}")


def _launcher() -> _Launcher:
    """Find the innermost launcher. If it sets two sets of variables, as `srun --mpi=pmix` does, take the fuller."""
    present = [launcher for launcher in _LAUNCHERS if _number(launcher.rank) is not None]
    same = [launcher for launcher in present if _agrees(launcher, present[0])]
    found = max(same, key=lambda launcher: sum(name in os.environ for name in launcher), default=_Launcher())
    is_lightning = None not in map(_number, ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE")) and found.rank != "RANK"
    if is_lightning and _number("WORLD_SIZE") != _number(found.world_size):
        return _LIGHTNING
    if found.rank == "SLURM_PROCID" and found.world_size not in os.environ and _number(found.rank):
        # Outside a step, task 0 is the batch script, which runs alone. Any other was started by something else.
        return found._replace(world_size="SLURM_NTASKS")
    return found


def _agrees(launcher: _Launcher, innermost: _Launcher) -> bool:
    size = _number(innermost.world_size)
    return _number(launcher.rank) == _number(innermost.rank) and size in (None, _number(launcher.world_size))


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None  # some trainers export RANK=-1 for "not distributed"
