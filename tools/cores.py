"""Counts the cores that this process may really use, and so the workers that its router gets."""

import os
import sys
from contextlib import suppress
from math import inf
from pathlib import Path

_MOST_WORKERS = 4


def default_workers(engines_cores: int = 0) -> int:
    """Returns one worker for each core that the engines and the scheduler leave, from 1 to 4."""
    if sys.platform != "linux":
        return 1
    cores = min(len(usable_cores()), cpu_quota(Path("/")))
    return max(1, min(_MOST_WORKERS, int(cores) - engines_cores - 1))


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cpu_quota(root: Path) -> float:
    """Returns the lowest quota, in cores, of this process's cgroup and those above it.

    Docker's --cpus sets such a quota.
    """
    quotas = [inf]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if "cpu" in (controllers or "cpu").split(","):  # cgroup v2 lists no controllers
                mount = root / "sys/fs/cgroup" / controllers
                path = Path(group.lstrip("/"))
                quotas += (_quota_in(mount / each) for each in (path, *path.parents))
    return min(quotas)


def _quota_in(folder: Path) -> float:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((folder / name).read_text() for name in files).split()
            return int(quota) / int(period) if quota.isdigit() else inf
    return inf
