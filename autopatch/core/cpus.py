"""How many CPUs this process may keep busy."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cpus() -> int:
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    own = Path()
    with suppress(OSError):
        own = Path(_OWN_CGROUPS.read_text().rpartition("0::/")[2].partition("\n")[0])
    # A quota and its period: in version 2 of cgroups, where any level above ours may have one, and in version 1.
    quotas = [[level / "cpu.max"] for level in (own, *own.parents)]
    for files in (*quotas, [Path("cpu/cpu.cfs_quota_us"), Path("cpu/cpu.cfs_period_us")]):
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = (int(word) for file in files for word in (_CGROUPS / file).read_text().split())
            counts += [math.ceil(quota / period)] if quota > 0 else []
    return min(counts)
