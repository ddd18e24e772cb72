"""How many CPUs this process may keep busy."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from . import ranks

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def usable() -> int:
    return min(_allowed(0), *_quotas())


def for_this_rank() -> int:
    """Divide the host's CPUs among its ranks. CPUs that the launcher has bound to this rank are not divided again."""
    together = _allowed(os.getppid()) if ranks.starts_ranks_as_its_children() else os.cpu_count() or 1
    together = max(together, _allowed(0))
    if ranks.stated_on_host():  # otherwise each rank may have a container with a quota of its own
        together = min(together, *_quotas())
    return max(1, min(usable(), together // ranks.on_host()))


def _allowed(pid: int) -> int:
    with suppress(AttributeError, OSError):  # not Linux, or the parent is gone
        return len(os.sched_getaffinity(pid))
    return os.cpu_count() or 1


def _quotas() -> Iterator[int]:
    """Yield the CPU quota of our control group, and of each group above it."""
    yield 2**31
    lines = ["0::/", "1:cpu:/"]
    with suppress(OSError):
        lines += _OWN_CGROUPS.read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:  # version 2
                yield from _quota(_CGROUPS / level / "cpu.max")
            elif "cpu" in controllers.split(","):
                folder = _CGROUPS / controllers / level
                yield from _quota(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")


def _quota(*files: Path) -> Iterator[int]:
    with suppress(OSError, ValueError):  # no such file, or "max"
        quota, period = (int(word) for file in files for word in file.read_text().split())
        if quota > 0:
            yield math.ceil(quota / period)
